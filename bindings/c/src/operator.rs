//! The operators of reductions over ranks: built in, the mean, or the program's own as CUDA source.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::sync::{Mutex, MutexGuard, PoisonError};

use selvedge::{Error, Op, Operator, Result, Scalar};

use crate::arguments::{given, is_null};
use crate::buffer::Array;
use crate::code::{guard, invalid, sv_code};
use crate::number::{FIRST_CREATED, SV_MEAN, SV_OP_NULL, op_from, scalar_from, sv_op, sv_type};
use crate::view::name_of;

/// The program's operators. No number is given out twice, so a copy of a freed one never names another.
struct Created {
    live: BTreeMap<sv_op, Operator<u8>>,
    next: sv_op,
}

fn created() -> MutexGuard<'static, Created> {
    static CREATED: Mutex<Created> = Mutex::new(Created { live: BTreeMap::new(), next: FIRST_CREATED });
    CREATED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Compiles an operator for `sv_allreduce`, which runs on the GPU. It is not collective, and any thread may use it.
///
/// `source` is CUDA C++ that defines an associative `__device__ E combine(E a, E b)`, for a type `E` of `element`
/// bytes. `a` comes from lower ranks than `b`. If it does not compile, `sv_last_error` has the compiler's message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sv_op_create(
    source: *const c_char,
    element: usize,
    result: Option<&mut MaybeUninit<sv_op>>,
) -> sv_code {
    guard(|| {
        let result = given("result", result)?.write(SV_OP_NULL);
        if source.is_null() {
            return Err(is_null("source"));
        }
        // SAFETY: the header's rules.
        let operator = Operator::untyped_cuda(element, &unsafe { CStr::from_ptr(source) }.to_string_lossy())?;
        let Created { live, next } = &mut *created();
        *next = next.checked_add(1).ok_or_else(|| Error::invalid("every sv_op has been given out"))?;
        *result = *next - 1;
        live.insert(*result, operator);
        Ok(())
    })
}

/// Frees an operator of `sv_op_create`, and sets it to `SV_OP_NULL`. Calls and graphs that use it are not affected.
#[unsafe(no_mangle)]
pub extern "C" fn sv_op_free(op: Option<&mut sv_op>) -> sv_code {
    guard(|| {
        let op = given("op", op)?;
        if *op != SV_OP_NULL {
            created().live.remove(op).ok_or_else(|| not_created(*op))?;
        }
        *op = SV_OP_NULL;
        Ok(())
    })
}

#[cold]
fn not_created(op: sv_op) -> Error {
    Error::invalid(format!("{op} is not an sv_op that sv_op_create has made, or it has been freed"))
}

/// The operator for a reduction of these arrays, whose type may be `stated`.
#[inline(always)]
pub fn operator_from(op: sv_op, stated: sv_type, send: &Array, receive: &Array) -> Result<Operator<u8>> {
    if op >= FIRST_CREATED {
        return own_operator(op, stated, send, receive);
    }
    // The library refuses every type that has no mean.
    let op = if op == SV_MEAN { None } else { Some(op_from(op)?) };
    let scalar = numbers(send, receive, stated, op)?;
    Ok(op.map_or_else(|| Operator::untyped_mean(scalar), |op| Operator::untyped(op, scalar)))
}

#[cold]
fn own_operator(op: sv_op, stated: sv_type, send: &Array, receive: &Array) -> Result<Operator<u8>> {
    let operator = created().live.get(&op).cloned().ok_or_else(|| not_created(op))?;
    let size = operator.element_size();
    let unlike = |other: String| invalid(format!("the operator takes elements of {size} bytes, but {other}"));
    if stated != 0 {
        let scalar = numbers(send, receive, stated, None)?;
        if scalar.size() != size {
            return unlike(format!("the stated type, {}, has {}", name_of(scalar), scalar.size()));
        }
    }
    for (name, array) in named(send, receive) {
        if let Some(view) = array.view.filter(|view| view.element != size) {
            return unlike(format!("{name} holds {}", view.type_name()));
        }
    }
    Ok(operator)
}

/// What a reduction takes both arrays for.
#[inline(always)]
fn numbers(send: &Array, receive: &Array, stated: sv_type, op: Option<Op>) -> Result<Scalar> {
    let scalar = match (stated, receive.view.or(send.view)) {
        (0, Some(view)) => view.numbers()?,
        (0, None) => return invalid("the type of the numbers must be stated, since neither buffer has one"),
        _ => scalar_from(stated)?,
    };
    for (name, array) in named(send, receive) {
        array.view.iter().try_for_each(|view| view.check_type(&name, scalar, op))?;
    }
    Ok(scalar)
}

#[inline]
fn named<'a, 'b>(send: &'a Array<'b>, receive: &'a Array<'b>) -> [(&'static str, &'a Array<'b>); 2] {
    [("the send array", send), ("the receive array", receive)]
}
