//! The control plane of a collective call: reductions and sparse exchanges of serialised values, for set-up and errors.
//!
//! Each step costs a rank its degree plus the logarithm of the size. A step that fails for the user's reasons fails
//! alike on every rank, so ranks stay in step and can go on.

use std::fmt::Debug;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Comm;
use super::agreement::{Agreement, SECOND_ROUND};
use crate::error::{Error, ErrorKind, Result};
use crate::p2p::{ContextId, encode};

/// The one signature that all calls of this kind agree on. Their names tell them apart.
const SIGNATURE: u64 = 1;

pub(crate) struct Call {
    pub comm: Comm,
    pub name: &'static str,
    context_id: ContextId,
    steps: u32,
    /// The call's number, until it has made its agreement round.
    unopened: Option<u64>,
    has_compared: bool,
}

/// A value on its way up or down the tree. It is encoded twice, so that ranks in different calls can still say so.
#[derive(Serialize, Deserialize)]
struct Partial {
    call: String,
    value: Result<Vec<u8>>,
}

/// Merges the value of rank `other`, which stands for some ranks after it too, into that of the ranks before.
type Merge<'a> = dyn FnMut(Vec<u8>, usize, Vec<u8>) -> Result<Vec<u8>> + Send + 'a;

impl Comm {
    /// Begins the next collective call, which every rank must name alike.
    pub fn call(&self, name: &'static str) -> Result<Call> {
        Ok(Call::new(self.clone(), name, self.count_call(name)?))
    }
}

impl Call {
    fn new(comm: Comm, name: &'static str, number: u64) -> Self {
        Call {
            context_id: comm.context.part(number),
            comm,
            name,
            steps: 0,
            unopened: Some(number),
            has_compared: false,
        }
    }

    /// Goes on with a call that has had its agreement round: to set something up, or to explain a disagreement.
    pub fn after_agreement(comm: Comm, name: &'static str, number: u64) -> Self {
        Call { unopened: None, ..Call::new(comm, name, number) }
    }

    /// A new context id, the same on all ranks as long as they take the same steps.
    pub fn step(&mut self) -> ContextId {
        self.steps += 1;
        self.context_id.part(self.steps)
    }

    /// A context id of this call that is no step of it, so that a rank may leave it out.
    pub fn context_for(&self, purpose: &str) -> ContextId {
        self.context_id.part((self.steps, purpose))
    }

    /// A communicator of the same ranks with its own packets and calls.
    pub fn duplicate(&mut self) -> Comm {
        let context = self.step();
        self.comm.in_context(context)
    }

    /// A communicator of these (valid, distinct) ranks in this order, with its own packets and calls, unless this rank
    /// is not among them. It takes one step and no packet. Ranks may name different groups that do not overlap.
    pub fn subgroup(&mut self, members: &[usize]) -> Option<Comm> {
        self.duplicate().among(members.iter().map(|&member| self.comm.address(member)).collect())
    }

    /// Up a binomial tree and down again. The error of the lowest rank that has one wins. Unlike the communicator's own
    /// tree, this one ignores nodes, so an error names the same ranks wherever they run.
    async fn reduce(&mut self, mut value: Result<Vec<u8>>, merge: &mut Merge<'_>) -> Result<Vec<u8>> {
        if let Some(number) = self.unopened.take() {
            // Whatever its verdict, the names are compared next.
            for round in [number, number | SECOND_ROUND] {
                let opened = Agreement::new(&self.comm, self.name, round, SIGNATURE).run().await;
                if opened.map_err(|error| self.comm.runtime().fail(error))? {
                    break;
                }
            }
        }
        // Ranks in different calls may have taken different steps so far.
        let context_id =
            if std::mem::replace(&mut self.has_compared, true) { self.step() } else { self.context_id.part("first") };
        let (comm, rank, size) = (&self.comm, self.comm.rank, self.comm.size());
        let span = if rank == 0 { size.next_power_of_two() } else { 1 << rank.trailing_zeros() };
        let children = (0..span.trailing_zeros()).map(|bit| rank + (1 << bit)).filter(|&child| child < size);
        let (parent, children) = (rank.checked_sub(span), Vec::from_iter(children));
        for &other in &children {
            let theirs: Partial = comm.receive_control(other, context_id, self.name).await?;
            value = value.and_then(|value| {
                // A rank that declines a call does not know its name.
                let shared = theirs.value?;
                if theirs.call != self.name {
                    let (what, has) = ("which collective comes next".into(), self.name.into());
                    return Err(ErrorKind::Mismatch { what, rank, has, other, other_has: theirs.call }.into());
                }
                merge(value, other, shared)
            });
        }
        let mut partial = Partial { call: self.name.into(), value };
        if let Some(parent) = parent {
            comm.send_control(parent, context_id, &partial)?;
            partial = comm.receive_control(parent, context_id, self.name).await?;
        }
        children.iter().rev().try_for_each(|&child| comm.send_control(child, context_id, &partial))?;
        partial.value
    }

    /// Merges all ranks' values in order of rank. `merge` also gets the first rank that its last argument stands for.
    pub async fn allreduce<T: Serialize + DeserializeOwned>(
        &mut self,
        value: T,
        mut merge: impl FnMut(T, usize, T) -> Result<T> + Send,
    ) -> Result<T> {
        let comm = self.comm.clone();
        let mut merge = |ours: Vec<u8>, other, theirs: Vec<u8>| {
            encode(&merge(comm.decode(comm.rank, &ours)?, other, comm.decode(other, &theirs)?)?)
        };
        let merged = self.reduce(encode(&value), &mut merge).await?;
        comm.decode(0, &merged)
    }

    /// Every rank's value. Unlike the other steps, its cost grows with the communicator.
    pub async fn allgather<T: Serialize + DeserializeOwned>(&mut self, value: T) -> Result<Vec<T>> {
        let append = |mut ours: Vec<T>, _, theirs| {
            ours.extend(theirs);
            Ok(ours)
        };
        self.allreduce(vec![value], append).await
    }

    /// Gives `result` back if all ranks succeeded, and otherwise the same error on all of them.
    pub async fn agree<T>(&mut self, result: Result<T>) -> Result<T> {
        self.agree_with(result, None).await.map(|(value, _)| value)
    }

    /// [`agree`](Self::agree), which also gives all ranks the first `remark` that any has.
    pub async fn agree_with<T>(&mut self, result: Result<T>, remark: Option<String>) -> Result<(T, Option<String>)> {
        let outcome = result.as_ref().map(|_| remark.unwrap_or_default().into_bytes());
        let outcome = outcome.map_err(|error| self.blame(error.clone()));
        let remark =
            self.reduce(outcome, &mut |ours, _, theirs| Ok(if ours.is_empty() { theirs } else { ours })).await?;
        Ok((result?, (!remark.is_empty()).then(|| String::from_utf8_lossy(&remark).into_owned())))
    }

    /// Says on which rank an error arose, where that is not plain.
    fn blame(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Mismatch { .. }
            | ErrorKind::NoRoute { .. }
            | ErrorKind::Rank { .. }
            | ErrorKind::Failed { .. } => error,
            _ if self.comm.size() == 1 => error,
            _ => ErrorKind::Rank { rank: self.comm.rank, cause: error }.into(),
        }
    }

    /// Fails on all ranks, showing two sides, unless all have the same `value`.
    pub async fn same<T>(&mut self, what: &str, value: T) -> Result<T>
    where
        T: Serialize + DeserializeOwned + PartialEq + Debug,
    {
        let rank = self.comm.rank;
        let compare = |ours: T, other, theirs: T| match ours == theirs {
            true => Ok(ours),
            false => {
                let (has, other_has) = (format!("{ours:?}"), format!("{theirs:?}"));
                Err(ErrorKind::Mismatch { what: what.into(), rank, has, other, other_has }.into())
            }
        };
        self.allreduce(value, compare).await
    }

    /// Sends each value to its (valid) rank, and returns what others sent here, without knowing who will. They come by
    /// sender, and then in the order sent.
    pub async fn exchange<T: Serialize + DeserializeOwned>(
        &mut self,
        messages: Vec<(usize, T)>,
    ) -> Result<Vec<(usize, T)>> {
        let context_id = self.step();
        let mut addressees = Vec::with_capacity(messages.len());
        for (to, message) in messages {
            self.comm.send_encoded(to, context_id, &encode(&message)?, true);
            addressees.push(to);
        }
        for to in addressees {
            self.comm.receive_control::<()>(to, context_id.receipts(), self.name).await?;
        }
        self.agree(Ok(())).await?;
        self.comm.take_control(context_id)
    }

    /// Waits until all the program's messages on this communicator have reached their ranks, then throws away those
    /// that this rank has not received, and counts them.
    pub async fn close_messages(&mut self) -> Result<usize> {
        // A control message follows every packet before it.
        self.exchange(self.comm.ranks_written_to().into_iter().map(|rank| (rank, ())).collect()).await?;
        Ok(self.comm.discard_messages(self.comm.context))
    }
}
