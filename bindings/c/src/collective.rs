//! Collectives over all ranks.
#![allow(unsafe_code)]

use std::ffi::c_int;

use selvedge::Endpoint;

use crate::aliasing::{overlap, refuse};
use crate::arguments::{given, together};
use crate::buffer::{Data, sv_buffer};
use crate::code::{guard, invalid, sv_code};
use crate::number::{sv_op, sv_type};
use crate::operator::operator_from;
use crate::rank::rank_from;

/// Returns once every rank has called it. It orders hosts, not streams.
#[unsafe(no_mangle)]
pub extern "C" fn sv_barrier(endpoint: Option<&Endpoint>) -> sv_code {
    guard(|| given("endpoint", endpoint)?.barrier())
}

/// Copies `root`'s buffer to every rank's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sv_broadcast(endpoint: Option<&Endpoint>, buffer: sv_buffer, root: c_int) -> sv_code {
    guard(|| {
        let endpoint = given("endpoint", endpoint)?;
        // SAFETY: the header's rules.
        let read = unsafe { buffer.plain("buffer") }
            .and_then(|array| Ok((array.locate("buffer", None)?, array, rank_from("root", root)?)));
        let (layout, mut array, root) = together(endpoint, read)?;
        endpoint.broadcast(Data(&mut array, layout.as_deref()), root)
    })
}

/// Merges all ranks' `send`, element by element, into every rank's `receive`. They may be the same buffer.
/// With a `scalar` of 0, the type is that of their views, or the element of an operator from `sv_op_create`.
/// Such an operator needs an endpoint with a stream, and host buffers are staged through its GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sv_allreduce(
    endpoint: Option<&Endpoint>,
    send: sv_buffer,
    receive: sv_buffer,
    scalar: sv_type,
    op: sv_op,
) -> sv_code {
    guard(|| {
        let endpoint = given("endpoint", endpoint)?;
        let read = || {
            // Open MPI's and MPICH's.
            if matches!(send.data.addr(), 1 | usize::MAX) && send.bytes > 0 {
                return invalid("`send` is MPI_IN_PLACE: pass the receive buffer twice instead");
            }
            // SAFETY: the header's rules.
            let (from, to) = unsafe { (send.plain("send")?, receive.plain("receive")?) };
            let operator = operator_from(op, scalar, &from, &to)?;
            let (sent, received) = (from.locate("send", None)?, to.locate("receive", None)?);
            let in_place = from.span == to.span && !from.span.is_empty() && sent == received;
            if !in_place && overlap((&from, sent.as_deref()), (&to, received.as_deref())) {
                return refuse("send", "receive");
            }
            Ok((operator, in_place, (from, sent), (to, received)))
        };
        let (operator, in_place, (from, sent), (mut to, received)) = together(endpoint, read())?;
        let result = Data(&mut to, received.as_deref());
        if in_place {
            endpoint.allreduce_in_place(result, operator)
        } else {
            endpoint.allreduce(Data(&from.bytes, sent.as_deref()), result, operator)
        }
    })
}
