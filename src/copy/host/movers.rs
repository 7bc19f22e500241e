//! Ways to move one run, each for a range of lengths, and the choice of a loop built around one of them.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;

use super::arithmetic::{self, Apply, has_wide_vectors};
use super::ends::Ends;
use crate::copy::{Combine, Op, Scalar};

pub(super) const CACHE_LINE: usize = 64;
/// The longest run that is moved without a loop.
pub(super) const SHORT: usize = 128;
/// Runs above this go to the C library, which knows when to bypass the cache.
const LONG: usize = 16 << 10;

/// What all the runs of one loop have in common.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    pub bytes: usize,
    pub apply: Apply,
}

impl Run {
    pub fn new(bytes: usize, combine: Combine) -> Self {
        Run { bytes, apply: arithmetic::select(combine) }
    }

    /// Moves some bytes of the run at `at`.
    ///
    /// # Safety
    /// Both ends must be valid for those bytes.
    #[inline]
    pub unsafe fn part(self, at: Ends, bytes: Range<usize>) {
        // SAFETY: the caller's promise.
        unsafe { Called::go(at + Ends::both(bytes.start), Run { bytes: bytes.len(), ..self }) }
    }
}

pub(super) trait Mover {
    /// Whether it is so little code that loops should take several runs a turn.
    const UNROLL: bool = false;

    /// Moves the run at `at`.
    ///
    /// # Safety
    /// Both ends must be valid for the run, whose length must suit this mover.
    unsafe fn go(at: Ends, run: Run);
}

#[inline(always)]
unsafe fn block<const BYTES: usize>(at: Ends) {
    // SAFETY: the caller's promise that both ends are valid for so many bytes.
    unsafe { at.destination().copy_from_nonoverlapping(at.source(), BYTES) }
}

/// Runs of just `BYTES`.
struct Exact<const BYTES: usize>;

impl<const BYTES: usize> Mover for Exact<BYTES> {
    const UNROLL: bool = true;

    #[inline(always)]
    unsafe fn go(at: Ends, _: Run) {
        // SAFETY: the caller's promise.
        unsafe { block::<BYTES>(at) }
    }
}

/// Runs of `BYTES` to twice as many, as two moves that may overlap.
struct Twice<const BYTES: usize>;

impl<const BYTES: usize> Mover for Twice<BYTES> {
    const UNROLL: bool = BYTES <= 16;

    #[inline(always)]
    unsafe fn go(at: Ends, run: Run) {
        // SAFETY: both blocks lie in the run.
        unsafe {
            block::<BYTES>(at);
            block::<BYTES>(at + Ends::both(run.bytes - BYTES));
        }
    }
}

/// Runs longer than [`SHORT`], in vectors of at most half that.
struct Looped<const VECTOR: usize>;

impl<const VECTOR: usize> Mover for Looped<VECTOR> {
    #[inline(always)]
    unsafe fn go(at: Ends, run: Run) {
        let last = run.bytes - 2 * VECTOR;
        // SAFETY: every block lies in the run.
        let vector = |offset| unsafe { block::<VECTOR>(at + Ends::both(offset)) };
        vector(0);
        // Stores that straddle two cache lines cost double, so those in the loop are aligned.
        let mut done = VECTOR - at.to as usize % VECTOR;
        while done < last {
            vector(done);
            vector(done + VECTOR);
            done += 2 * VECTOR;
        }
        if done < last + VECTOR {
            vector(done);
        }
        vector(last + VECTOR);
    }
}

/// Any run and any way to combine, by a call.
struct Called;

impl Mover for Called {
    #[inline(always)]
    unsafe fn go(at: Ends, run: Run) {
        // SAFETY: the caller's promise.
        unsafe { (run.apply)(at.destination(), at.source(), run.bytes) }
    }
}

/// Sums of single floats, as in assembly on a mesh, where a call would cost more than the sum.
struct Sum<T>(PhantomData<T>);

impl<T: Copy + std::ops::Add<Output = T>> Mover for Sum<T> {
    #[inline(always)]
    unsafe fn go(at: Ends, _: Run) {
        // SAFETY: the caller's promise.
        unsafe { arithmetic::each::<T>(at.destination(), at.source(), size_of::<T>(), |a, b| a + b) }
    }
}

/// Replaces a run of any length, without a call if it is short.
///
/// # Safety
/// Both ends must be valid for the run.
#[inline(always)]
pub(super) unsafe fn replace(at: Ends, run: Run) {
    // SAFETY: the caller's promise, and each mover gets a length that suits it.
    unsafe {
        match run.bytes {
            8..=16 => Twice::<8>::go(at, run),
            17..=32 => Twice::<16>::go(at, run),
            4..=7 => Twice::<4>::go(at, run),
            33..=64 => Twice::<32>::go(at, run),
            2..=3 => Twice::<2>::go(at, run),
            1 => Exact::<1>::go(at, run),
            _ => Called::go(at, run),
        }
    }
}

/// Copies adjacent bytes, without a call if they are few.
///
/// # Safety
/// Both ends must be valid for them, and apart.
#[inline(always)]
pub(crate) unsafe fn copy_bytes(to: u64, from: u64, bytes: usize) {
    unsafe fn many(to: *mut u8, from: *const u8, bytes: usize) {
        if bytes > 0 {
            // SAFETY: as below.
            unsafe { to.copy_from_nonoverlapping(from, bytes) }
        }
    }
    // SAFETY: the caller's promise.
    unsafe { replace(Ends { from: from as i64, to: to as i64 }, Run { bytes, apply: many }) }
}

/// A loop over runs, compiled for one mover: `(table, at, twin, a, b)`. The table's type says what `a` and `b` count.
pub(super) type Loop<Table> = unsafe fn(&Table, Ends, Ends, usize, usize);

/// A kind of loop, before it has a mover.
pub(super) trait Walk {
    type Table;

    /// # Safety
    /// Every run that it visits must be valid, and suit the mover.
    unsafe fn walk<M: Mover>(table: &Self::Table, at: Ends, twin: Ends, a: usize, b: usize);
}

fn widest<W: Walk, M: Mover>() -> Loop<W::Table> {
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2"))]
    unsafe fn wide<W: Walk, M: Mover>(table: &W::Table, at: Ends, twin: Ends, a: usize, b: usize) {
        // SAFETY: the promise made for a `Loop`.
        unsafe { W::walk::<M>(table, at, twin, a, b) }
    }
    if has_wide_vectors() { wide::<W, M> } else { W::walk::<M> }
}

/// For runs longer than [`SHORT`].
fn long<W: Walk>(bytes: usize) -> Loop<W::Table> {
    #[cfg(target_arch = "x86_64")]
    if arithmetic::has_widest_vectors() {
        #[target_feature(enable = "avx512f")]
        unsafe fn lines<W: Walk, M: Mover>(table: &W::Table, at: Ends, twin: Ends, a: usize, b: usize) {
            // SAFETY: the promise made for a `Loop`.
            unsafe { W::walk::<M>(table, at, twin, a, b) }
        }
        return match bytes {
            ..=256 => lines::<W, Twice<128>>,
            257..=512 => lines::<W, Twice<256>>,
            // Their string instructions, which the C library uses, win sooner.
            513..=2048 => lines::<W, Looped<64>>,
            _ => W::walk::<Called>,
        };
    }
    if bytes <= LONG { widest::<W, Looped<32>>() } else { W::walk::<Called> }
}

/// The best loop of a kind for runs of `bytes`.
pub(super) fn select<W: Walk>(bytes: usize, combine: Combine) -> Loop<W::Table> {
    match (combine, bytes) {
        (Combine::Reduce(Op::Sum, Scalar::F32), 4) => W::walk::<Sum<f32>>,
        (Combine::Reduce(Op::Sum, Scalar::F64), 8) => W::walk::<Sum<f64>>,
        (Combine::Reduce(..) | Combine::Negate(_) | Combine::Pick(_), _) => W::walk::<Called>,
        (_, 1) => W::walk::<Exact<1>>,
        (_, 2..=3) => W::walk::<Twice<2>>,
        (_, 4) => W::walk::<Exact<4>>,
        (_, 5..=7) => W::walk::<Twice<4>>,
        (_, 8) => W::walk::<Exact<8>>,
        (_, 9..=15) => W::walk::<Twice<8>>,
        (_, 16) => W::walk::<Exact<16>>,
        (_, 17..=32) => W::walk::<Twice<16>>,
        (_, 33..=64) => widest::<W, Twice<32>>(),
        (_, 65..=SHORT) => widest::<W, Twice<64>>(),
        _ => long::<W>(bytes),
    }
}
