//! One step of training: each layer's gradient is summed over the replicas while earlier layers' are worked out.

use anyhow::Result;
use selvedge::{Endpoint, Op};

use super::model::{LAYERS, Model};
use super::processor::Processor;

/// `buckets` has room for each layer's gradient. The endpoints are one replica's, each on a stream of its own.
pub fn step<P: Processor>(model: &mut Model<P>, buckets: &mut Vec<P::Array>, endpoints: &[Endpoint]) -> Result<()> {
    let endpoint_of = |layer: usize| &endpoints[layer % endpoints.len()];
    model.forward()?;
    let mut sums = Vec::new();
    for (layer, mut bucket) in buckets.drain(..).enumerate().rev() {
        model.backward(layer, &mut bucket)?;
        model.processor.precede(endpoint_of(layer))?;
        sums.push(endpoint_of(layer).start_allreduce_in_place(bucket, Op::Sum)?);
    }
    for (layer, sum) in (0..LAYERS).rev().zip(sums) {
        buckets.insert(0, sum.finish()?);
        model.processor.follow(endpoint_of(layer))?;
        model.update(layer, &buckets[0])?;
    }
    Ok(())
}
