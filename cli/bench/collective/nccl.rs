//! The device cases in NCCL's calls.
#![allow(unsafe_code)]

use anyhow::{Result, bail};

use super::{Kind, Rank};
use crate::bench::measure::Method;
use crate::bench::peers::nccl::{FLOAT, NAME, Nccl, SUM};

/// It reduces the whole buffer in one call, however many streams the case has.
pub fn method<'a>(rank: &'a Rank, nccl: &'a Nccl) -> Result<Method<'a>> {
    let (kind, n) = (rank.case.kind, rank.case.count);
    rank.method(NAME, move |set, root| {
        let ([send, receive], root) = (rank.addresses(set), root as i32);
        // SAFETY: the arrays are as long as the call needs, and outlive the stream's work.
        unsafe {
            match kind {
                Kind::Broadcast => nccl.call(|f, comm, on| (f.broadcast)(receive, receive, n, FLOAT, root, comm, on)),
                Kind::Reduce => nccl.call(|f, comm, on| (f.reduce)(send, receive, n, FLOAT, SUM, root, comm, on)),
                Kind::Allreduce => nccl.call(|f, comm, on| (f.allreduce)(send, receive, n, FLOAT, SUM, comm, on)),
                Kind::ReduceScatter => {
                    nccl.call(|f, comm, on| (f.reduce_scatter)(send, receive, n, FLOAT, SUM, comm, on))
                }
                Kind::Allgather => nccl.call(|f, comm, on| (f.allgather)(send, receive, n, FLOAT, comm, on)),
                Kind::Alltoall => nccl.group(|| {
                    (0..rank.blocks.len()).try_for_each(|peer| {
                        nccl.send(send + rank.case.block(peer), n, peer)?;
                        nccl.receive(receive + rank.case.block(peer), n, peer)
                    })
                }),
                _ => bail!("NCCL has no call for {}", rank.case.name),
            }
        }
    })
}
