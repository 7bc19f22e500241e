//! Dense collectives on arrays. A fault in an argument goes into the call, which hands it to all ranks.

use selvedge::{Endpoint, Op, Operator, Result, Scalar};

use crate::array::Array;
use crate::data::Data;
use crate::error::invalid;
use crate::operator::Reduction;

/// The array to send, and another to receive into, which holds the same type.
pub type Pair = Result<(Array, Array)>;

fn whole(array: Result<Array>) -> Data {
    array.and_then(|array| array.data(None)).unwrap_or_else(Data::from)
}

fn both(pair: Pair) -> (Data, Data) {
    let pair = pair.and_then(|(send, recv)| Ok((send.data(None)?, recv.data(None)?)));
    pair.unwrap_or_else(|fault| (fault.clone().into(), fault.into()))
}

/// Without an array to send, it works in place.
pub fn allreduce(endpoint: &Endpoint, arguments: &Result<(Option<Array>, Array, &Reduction)>) -> Result<()> {
    let checked = arguments.as_ref().map_err(Clone::clone).and_then(|(send, recv, op)| {
        let (operator, element) = op.on(send.as_ref(), recv)?;
        let send = send.as_ref().map(|send| send.data(None)).transpose()?;
        Ok((operator, send, Data { element: Some(element.0), ..recv.data(None)? }))
    });
    match checked {
        Ok((operator, None, mut recv)) => endpoint.allreduce_in_place(&mut recv, operator),
        Ok((operator, Some(send), mut recv)) => endpoint.allreduce(&send, &mut recv, operator),
        Err(fault) => endpoint.allreduce_in_place(&mut Data::from(fault), Operator::untyped(Op::Sum, Scalar::U8)),
    }
}

pub fn broadcast(endpoint: &Endpoint, array: Result<Array>, root: usize) -> Result<()> {
    endpoint.broadcast(&mut whole(array), root)
}

pub fn allgather(endpoint: &Endpoint, pair: Pair) -> Result<()> {
    let (send, mut recv) = both(pair);
    endpoint.allgather(&send, &mut recv)
}

pub fn alltoall(endpoint: &Endpoint, pair: Pair) -> Result<()> {
    let pair = pair.and_then(|pair| match (pair.0.shape.iter().product::<usize>(), endpoint.size()) {
        (len, ranks) if len.is_multiple_of(ranks) => Ok(pair),
        (len, ranks) => Err(invalid(format!("{len} elements cannot be shared evenly among {ranks} ranks"))),
    });
    let (send, mut recv) = both(pair);
    endpoint.alltoall(&send, &mut recv)
}
