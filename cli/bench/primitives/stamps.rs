//! A stamp's round trip: a release and an acquire at system scope each way, inside running kernels.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, ensure};
use selvedge::cuda;
use selvedge::cudarc::driver::sys;

use super::{Bench, PTX};
use crate::array::Array;
use crate::bench::gpu::{self, Kernel, Module, Pinned, Stopwatch, Stream, pointer};
use crate::bench::measure::{Method, spin_until};
use crate::bench::report::OURS;

/// The bytes between two places in one allocation, so that they share no cache line.
const APART: u64 = 128;

/// The first and last stamps of one run.
type Stamps = [u64; 2];

pub(super) fn time(bench: &mut Bench) -> Result<()> {
    let (stream, kernel) = (&bench.streams[0], &bench.module.kernel("bounce")?);
    let place = |stream| Array::<u64>::zeros(Some(stream), 1, 1);

    // Blocks of one launch are sure to run at the same time, which those of two streams are not.
    let [own, other] = [place(stream)?, place(stream)?];
    let both = |stamps| bounce(kernel, stream, [own.address(), other.address()], 0..2, stamps);
    add(bench, "stamp-round-trip", both, |last| Ok(own.first_difference(&[last])?.is_none()))?;

    let pinned = Pinned::new(stream, 2 * APART as usize)?;
    // SAFETY: both are aligned and in `pinned`, where the kernel also uses them as atomics.
    let [there, here] =
        [0, APART].map(|offset| unsafe { AtomicU64::from_ptr((pinned.address() + offset) as *mut u64) });
    let mapped = pinned.on_device()?;
    let with_host = |stamps @ [first, last]: Stamps| {
        bounce(kernel, stream, [mapped, mapped + APART], 0..1, stamps)?;
        // SAFETY: the stream is alive. The query makes a driver that gathers launches submit this one.
        unsafe { sys::cuStreamQuery(stream.cu_stream()) };
        (first..=last).try_for_each(|stamp| {
            spin_until("a kernel's stamp", || here.load(Ordering::Acquire) == stamp)?;
            there.store(stamp, Ordering::Release);
            Ok(())
        })
    };
    add(bench, "stamp-round-trip-host", with_host, |last| Ok(there.load(Ordering::Acquire) == last))?;

    let case = "stamp-round-trip-peer";
    let Some(far) = &bench.wants(case).then(|| peer_stream(stream)).transpose()?.flatten() else {
        bench.report.note(&format!("{case} is skipped: it needs a second GPU with peer access"));
        return Ok(());
    };
    let (far_kernel, other, own) = (Module::load(far, PTX)?.kernel("bounce")?, place(far)?, place(stream)?);
    let with_peer = |stamps| {
        [(&far_kernel, far, 1..2), (kernel, stream, 0..1)].into_iter().try_for_each(|(kernel, stream, ends)| {
            stream.context().bind_to_thread()?;
            bounce(kernel, stream, [own.address(), other.address()], ends, stamps)
        })
    };
    add(bench, case, with_peer, |last| Ok(own.first_difference(&[last])?.is_none()))?;
    drop((other, far_kernel));
    Ok(stream.context().bind_to_thread()?)
}

fn bounce(
    kernel: &Kernel,
    stream: &Stream,
    places: [u64; 2],
    ends: std::ops::Range<u32>,
    stamps: Stamps,
) -> Result<()> {
    let arguments =
        &mut [pointer(&places[0]), pointer(&places[1]), pointer(&ends.start), pointer(&stamps[0]), pointer(&stamps[1])];
    // SAFETY: the arguments are the kernel's, and the caller keeps the places until its streams are idle.
    unsafe { kernel.launch(stream, [ends.len() as u32, 1], 1, arguments) }
}

/// `came_back` tells whether the last stamp did, which takes all those before it.
fn add(
    bench: &mut Bench,
    case: &str,
    run: impl Fn(Stamps) -> Result<()>,
    came_back: impl Fn(u64) -> Result<bool>,
) -> Result<()> {
    let (stopwatch, mut last) = (Stopwatch::new(&bench.streams[..1])?, 0);
    let method = Method::timing(OURS, |times| {
        last += times;
        let seconds = stopwatch.time(|| run([last + 1 - times, last]))?;
        ensure!(came_back(last)?, "{case}: stamp {last} did not come back");
        Ok(seconds)
    });
    bench.add(case, "stamps", None, method)
}

/// A stream on the next GPU, if there is one and the two can use each other's memory.
fn peer_stream(stream: &Stream) -> Result<Option<Stream>> {
    let (near, count) = (stream.context(), cuda::device_count()?);
    let far = cuda::device((near.ordinal() + 1) % count)?;
    let reaches = count > 1 && gpu::enable_peer_access(&far, near)? && gpu::enable_peer_access(near, &far)?;
    Ok(reaches.then(|| far.new_stream()).transpose()?)
}
