//! The cases in Selvedge's calls.
#![allow(unsafe_code)]

use anyhow::Result;
use half::{bf16, f16};
use selvedge::{Endpoint, Number, Op, RawBuffer};

use super::{Element, Kind, Rank};
use crate::bench::measure::Method;

pub fn method<'a>(rank: &'a Rank, name: &'static str, element: Element) -> Result<Method<'a>> {
    match element {
        Element::F32 if rank.case.streams > 1 => rank.method(name, |set, _| on_several_streams(rank, set)),
        Element::F32 => rank.method(name, |set, root| Ok(call::<f32>(rank, set, root)?)),
        Element::F16 => rank.method(name, |set, root| Ok(call::<f16>(rank, set, root)?)),
        Element::Bf16 => rank.method(name, |set, root| Ok(call::<bf16>(rank, set, root)?)),
    }
}

/// One of so many equal parts of the send and the receive buffer.
#[inline]
fn buffers<T: Number>(rank: &Rank, set: usize, part: usize, parts: usize) -> [RawBuffer<T>; 2] {
    let addresses = rank.addresses(set);
    [0, 1].map(|array| {
        let bytes = rank.lengths[array] * size_of::<f32>() / parts;
        // SAFETY: the part lies in the array, and every call has ended before that is read or dropped.
        unsafe {
            RawBuffer::new(addresses[array] + (part * bytes) as u64, bytes / size_of::<T>(), rank.endpoints[0].memory())
        }
    })
}

#[inline]
fn call<T: Number>(rank: &Rank, set: usize, root: usize) -> selvedge::Result<()> {
    let [send, receive] = &mut buffers::<T>(rank, set, 0, 1);
    let (endpoint, send) = (&rank.endpoints[0], &*send);
    match rank.case.kind {
        Kind::Barrier => endpoint.barrier(),
        Kind::Broadcast => endpoint.broadcast(receive, root),
        Kind::Reduce => endpoint.reduce(send, receive, Op::Sum, root),
        Kind::Allreduce => endpoint.allreduce(send, receive, Op::Sum),
        Kind::ReduceScatter => endpoint.reduce_scatter_block(send, receive, Op::Sum),
        Kind::Scan => endpoint.scan(send, receive, Op::Sum),
        Kind::Gather => endpoint.gather(send, receive, root),
        Kind::Scatter => endpoint.scatter(send, receive, root),
        Kind::Allgather => endpoint.allgather(send, receive),
        Kind::Alltoall => endpoint.alltoall(send, receive),
        Kind::Alltoallv => endpoint.alltoallv(send, receive, &rank.blocks, &rank.blocks),
    }
}

fn on_several_streams(rank: &Rank, set: usize) -> Result<()> {
    let start = |(part, endpoint): (usize, &Endpoint)| {
        let [send, receive] = buffers::<f32>(rank, set, part, rank.endpoints.len());
        endpoint.start_allreduce(send, receive, Op::Sum)
    };
    let sums = Vec::from_iter(rank.endpoints.iter().enumerate().map(start));
    Ok(sums.into_iter().try_for_each(|sum| sum?.finish().map(drop))?)
}
