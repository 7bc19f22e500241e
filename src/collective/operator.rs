//! Reduction operators, built in or the program's own, like `MPI_Op`.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use crate::copy::{Combine, CudaOperator, Element, Located, Number, Op, Pick, Scalar};
use crate::error::{Error, Result};

/// As much of an operator as ranks compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum OperatorKind {
    BuiltIn(Op),
    Pick(Pick),
    Mean,
    Commutative,
    Ordered,
    /// By its digest.
    Cuda(u64),
}

impl OperatorKind {
    /// What the pack engine does for it, which is nothing for an operator of the program's.
    #[inline]
    pub fn combine(self, element: Element) -> Combine {
        match (self, element.scalar()) {
            (OperatorKind::BuiltIn(op), Some(scalar)) => Combine::Reduce(op, scalar),
            (OperatorKind::Mean, Some(scalar)) => Combine::Reduce(Op::Sum, scalar),
            (OperatorKind::Pick(pick), _) => Combine::Pick(pick),
            _ => Combine::Replace,
        }
    }

    /// Whether its operands must stay in order of rank.
    #[inline]
    pub fn is_ordered(self) -> bool {
        matches!(self, OperatorKind::Ordered | OperatorKind::Cuda(_))
    }

    /// Checks that it has a meaning for `scalar`.
    #[inline]
    pub fn check(self, scalar: Scalar) -> Result<()> {
        match self {
            OperatorKind::BuiltIn(op) => op.check(scalar),
            OperatorKind::Mean if scalar.is_integer() => {
                Err(Error::invalid(format!("the mean needs floating-point numbers, but the elements are {scalar:?}")))
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Display for OperatorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            OperatorKind::Commutative => f.write_str("a commutative operator of the program's"),
            OperatorKind::Ordered => f.write_str("an ordered operator of the program's"),
            OperatorKind::Cuda(digest) => write!(f, "the CUDA operator whose source has the hash {digest:016x}"),
            OperatorKind::Mean => f.write_str("Mean"),
            OperatorKind::BuiltIn(op) => write!(f, "{op:?}"),
            OperatorKind::Pick(Pick { greatest, value, index }) => {
                write!(f, "{}_location of {value:?} at {index:?}", if *greatest { "max" } else { "min" })
            }
        }
    }
}

/// As `MPI_User_function`, but it leaves the result in the first slice.
pub(super) type UserFunction = Arc<dyn Fn(&mut [u8], &[u8]) + Send + Sync>;

#[derive(Clone)]
pub(super) enum UserCode {
    Host(UserFunction),
    Cuda(Arc<CudaOperator>),
}

/// A reduction operator for elements of type `T`.
///
/// Reductions take an [`Op`], an operator, or a reference to one. Every operator must be associative. A call keeps its
/// operator alive, so it can be dropped at any time.
///
/// The program's closures run on the host, on any thread of the process, and device data is staged through them. Its
/// [CUDA source](Self::cuda) runs on the device.
///
/// ```
/// use selvedge::{Operator, World};
///
/// // Composes the maps x -> a x + b, in order of rank.
/// let compose = Operator::ordered(|[a, b]: [i64; 2], [c, d]| [c * a, c * b + d]);
/// let endpoints = World::init()?.host_endpoints(2)?;
/// let first = endpoints[0].start_allreduce_in_place(vec![[2, 1]], &compose)?;
/// let second = endpoints[1].start_allreduce_in_place(vec![[10, 0]], compose)?;
/// assert_eq!([first.finish()?, second.finish()?], [[[20, 10]]; 2]);
/// # Ok::<(), selvedge::Error>(())
/// ```
pub struct Operator<T> {
    pub(super) kind: OperatorKind,
    pub(super) element: Element,
    /// Only an operator of the program's has one.
    pub(super) code: Option<UserCode>,
    typed: PhantomData<fn(T)>,
}

impl<T: Pod> Operator<T> {
    /// An operator for which the order of the ranks does not matter.
    pub fn commutative(combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Self::elementwise(OperatorKind::Commutative, combine)
    }

    /// An operator whose first argument always comes from lower ranks than its second.
    pub fn ordered(combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Self::elementwise(OperatorKind::Ordered, combine)
    }

    fn elementwise(kind: OperatorKind, combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        let function = move |into: &mut [u8], from: &[u8]| {
            for (into, from) in into.chunks_exact_mut(size_of::<T>()).zip(from.chunks_exact(size_of::<T>())) {
                let combined = combine(bytemuck::pod_read_unaligned(into), bytemuck::pod_read_unaligned(from));
                into.copy_from_slice(bytemuck::bytes_of(&combined));
            }
        };
        Self::new(kind, Element::of::<T>(), Some(UserCode::Host(Arc::new(function))))
    }

    /// An operator that runs on the GPU. `source` is CUDA C++ that defines `__device__ E combine(E a, E b)`, for a type
    /// `E` that is laid out as `T` is. `a` always comes from lower ranks than `b`. Host data is staged through the GPU.
    ///
    /// ```no_run
    /// let largest = selvedge::Operator::<f32>::cuda(
    ///     "__device__ float combine(float a, float b) { return fabsf(b) > fabsf(a) ? b : a; }",
    /// )?;
    /// # Ok::<(), selvedge::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) with the compiler's message, or why NVRTC cannot be used.
    pub fn cuda(source: &str) -> Result<Self> {
        Self::compile(Element::of::<T>(), source)
    }
}

impl<T> Operator<T> {
    #[inline]
    fn new(kind: OperatorKind, element: Element, code: Option<UserCode>) -> Self {
        Operator { kind, element, code, typed: PhantomData }
    }

    fn compile(element: Element, source: &str) -> Result<Self> {
        let compiled = CudaOperator::compile(source, element.size())?;
        Ok(Self::new(OperatorKind::Cuda(compiled.digest), element, Some(UserCode::Cuda(Arc::new(compiled)))))
    }

    /// The bytes of one of its elements.
    pub fn element_size(&self) -> usize {
        self.element.size()
    }
}

impl<T: Number> Operator<T> {
    /// The sum over the number of its terms, like `ncclAvg`, for floating-point and complex numbers.
    #[inline]
    pub fn mean() -> Self {
        Self::new(OperatorKind::Mean, Element::Number(T::SCALAR), None)
    }
}

impl Operator<u8> {
    /// A built-in operator for buffers of bytes, whose real type is known only at run time.
    #[inline]
    pub fn untyped(op: Op, scalar: Scalar) -> Self {
        Self::new(OperatorKind::BuiltIn(op), Element::Number(scalar), None)
    }

    /// [`mean`](Self::mean) for buffers of bytes.
    #[inline]
    pub fn untyped_mean(scalar: Scalar) -> Self {
        Self::new(OperatorKind::Mean, Element::Number(scalar), None)
    }

    /// [`cuda`](Self::cuda) for buffers of bytes, whose elements have `size` bytes.
    pub fn untyped_cuda(size: usize, source: &str) -> Result<Self> {
        Self::compile(Element::Bytes(size), source)
    }

    /// An operator of the program's for buffers of bytes. `function` gets two slices of whole elements of `size` bytes,
    /// not always aligned, and leaves the result in the first. Unless it is `commutative`, that is from the lower
    /// ranks.
    pub fn untyped_with(
        size: usize,
        commutative: bool,
        function: impl Fn(&mut [u8], &[u8]) + Send + Sync + 'static,
    ) -> Self {
        let kind = if commutative { OperatorKind::Commutative } else { OperatorKind::Ordered };
        Self::new(kind, Element::Bytes(size), Some(UserCode::Host(Arc::new(function))))
    }
}

impl<V: Number + PartialOrd, I: Number + Ord> Operator<Located<V, I>> {
    /// The least value and the least index at which it is found, like `MPI_MINLOC`. A NaN counts as least.
    pub fn min_location() -> Self {
        Self::picking(false)
    }

    /// The greatest value and the least index at which it is found, like `MPI_MAXLOC`. A NaN counts as greatest.
    pub fn max_location() -> Self {
        Self::picking(true)
    }

    fn picking(greatest: bool) -> Self {
        let kind = OperatorKind::Pick(Pick { greatest, value: V::SCALAR, index: I::SCALAR });
        Self::new(kind, Element::of::<Located<V, I>>(), None)
    }
}

impl<T: Number> From<Op> for Operator<T> {
    #[inline]
    fn from(op: Op) -> Self {
        Self::new(OperatorKind::BuiltIn(op), Element::Number(T::SCALAR), None)
    }
}

impl<T> From<&Operator<T>> for Operator<T> {
    #[inline]
    fn from(operator: &Operator<T>) -> Self {
        Operator { code: operator.code.clone(), ..*operator }
    }
}

impl<T> Clone for Operator<T> {
    fn clone(&self) -> Self {
        self.into()
    }
}

impl<T> fmt::Debug for Operator<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.kind, self.element)
    }
}
