//! The cap on the blocks that can be waiting on a GPU, so that the work which they wait for always finds room.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::cuda::Stream;
use crate::error::Result;

/// One stream's part of its GPU's cap. A stream runs one kernel at a time, so all its plans use the same part.
pub(super) struct BlockQuota {
    /// The context and the stream.
    owner: (usize, usize),
    blocks: AtomicU32,
    /// What no stream of the context has taken.
    spare: Arc<AtomicU32>,
}

impl BlockQuota {
    pub fn of(stream: &Stream) -> Result<Arc<Self>> {
        static QUOTAS: Mutex<Vec<Weak<BlockQuota>>> = Mutex::new(Vec::new());
        let owner = (stream.context().id(), stream.raw().addr());
        let mut quotas = QUOTAS.lock();
        quotas.retain(|quota| quota.strong_count() > 0);
        let find =
            |fits: &dyn Fn(&BlockQuota) -> bool| quotas.iter().filter_map(Weak::upgrade).find(|quota| fits(quota));
        if let Some(quota) = find(&|quota| quota.owner == owner) {
            return Ok(quota);
        }
        let spare = match find(&|quota| quota.owner.0 == owner.0) {
            Some(other) => other.spare.clone(),
            // A quarter of the multiprocessors stay empty, for kernels that need a whole one.
            None => Arc::new(AtomicU32::new(stream.context().multiprocessors()? * 3 / 4)),
        };
        let quota = Arc::new(BlockQuota { owner, blocks: AtomicU32::new(0), spare });
        quotas.push(Arc::downgrade(&quota));
        Ok(quota)
    }

    /// Whether a grid of `blocks` may wait. What it takes is kept, since a graph may replay the grid at any time.
    #[inline]
    pub fn allows(&self, blocks: u32) -> bool {
        let more = blocks.saturating_sub(self.blocks.load(Relaxed));
        if more == 0 {
            return true;
        }
        let taken = self.spare.fetch_update(Relaxed, Relaxed, |spare| spare.checked_sub(more));
        taken.inspect(|_| _ = self.blocks.fetch_add(more, Relaxed)).is_ok()
    }
}

impl Drop for BlockQuota {
    fn drop(&mut self) {
        self.spare.fetch_add(*self.blocks.get_mut(), Relaxed);
    }
}
