//! The cases in Selvedge's calls.

use anyhow::Result;
use selvedge::{Endpoint, Owned, RawBuffer, wait_all};

use super::{Rank, Side};
use crate::bench::measure::Method;
use crate::bench::report::OURS;

pub fn method<'a>(rank: &'a Rank) -> Result<Method<'a>> {
    let (endpoint, buffers) = (rank.endpoint, |set| [Side::Sent, Side::Received].map(|side| rank.buffer(side, set, 0)));
    let (first, other) = (endpoint.rank() == 0, 1 - endpoint.rank());
    match (rank.case.window, rank.case.layout()?) {
        (None, None) => rank.method(OURS, move |set| {
            let [sent, mut received] = buffers(set);
            ping_pong(first, || endpoint.send(&sent, other, 0), || endpoint.receive(&mut received, other, 0).map(drop))
        }),
        (None, Some(layout)) => rank.method(OURS, move |set| {
            let [sent, mut received] = buffers(set);
            let receive = || endpoint.receive((&mut received, &layout), other, 0).map(drop);
            ping_pong(first, || endpoint.send((&sent, &layout), other, 0), receive)
        }),
        (Some(window), None) => rate(rank, window, |buffer| buffer),
        (Some(window), Some(layout)) => rate(rank, window, move |buffer| (buffer, layout.clone())),
    }
}

#[inline]
fn ping_pong(
    first: bool,
    send: impl FnOnce() -> selvedge::Result<()>,
    receive: impl FnOnce() -> selvedge::Result<()>,
) -> Result<()> {
    Ok(if first { send().and_then(|()| receive()) } else { receive().and_then(|()| send()) }?)
}

/// Each message has a new request, as in MPI's version.
fn rate<'a, D>(rank: &'a Rank, window: usize, lay_out: impl Fn(RawBuffer<u64>) -> D + 'a) -> Result<Method<'a>>
where
    D: Owned<Buffer = RawBuffer<u64>>,
{
    let (endpoint, mut requests): (&Endpoint, _) = (rank.endpoint, Vec::with_capacity(window));
    let sends = endpoint.rank() == 0;
    rank.method(OURS, move |set| {
        for message in 0..window {
            requests.push(match sends {
                true => endpoint.start_send(lay_out(rank.buffer(Side::Sent, set, message)), 1, 0)?,
                false => endpoint.start_receive(lay_out(rank.buffer(Side::Received, set, message)), 0, 0)?,
            });
        }
        wait_all(&mut requests)?;
        requests.clear();
        Ok(if sends { endpoint.receive(&mut [0u8; 0], 1, 1).map(drop) } else { endpoint.send(&[0u8; 0], 0, 1) }?)
    })
}
