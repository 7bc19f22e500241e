//! Ranks that disagree or err: all get the same error, no buffer is written, and the communicator goes on.

use selvedge::{Endpoint, Layout, Op, Operator, Result, World};
use selvedge_test_support::Case;

use crate::job::{Array, on_threads};
use crate::{on_all, on_jobs};

pub fn cases() -> Vec<Case> {
    let mut cases =
        on_jobs("faults", &["local-host", "local-gpus", "local-mixed", "shm-host", "mpi-host", "two-hosts"], faults);
    // Two ranks have a core each on any machine, so their blocking calls poll before they wait.
    cases.push(Case::new("faults::two_threads", || {
        on_threads(World::init().unwrap().host_endpoints(2).unwrap(), faults)
    }));
    cases.push(Case::new("a_communicator_is_dropped_under_a_call", deserted));
    cases.push(Case::new("a_refused_call_hands_its_buffers_back", refused));
    cases
}

fn refused() {
    on_threads(World::init().unwrap().host_endpoints(2).unwrap(), |endpoint| {
        let values = Vec::from_iter(0..3 + endpoint.rank());
        let mut sum = endpoint.start_allreduce_in_place(values.clone(), Op::Sum).unwrap();
        assert!(sum.wait().unwrap_err().to_string().contains("ranks disagree"));
        assert_eq!(sum.finish().unwrap(), values);
        assert!(endpoint.start_allreduce_in_place(values, Op::Sum).unwrap().finish().is_err());
        let mut sum = endpoint.start_allreduce_in_place(vec![2, 3], Op::Sum).unwrap();
        sum.wait().unwrap();
        assert_eq!(sum.finish().unwrap(), [4, 6]);
    });
}

fn faults(endpoint: &Endpoint) {
    for (odd_rank, len) in [(0, 2), (endpoint.size() - 1, 2), (1, 9000)] {
        let trial = Trial { endpoint, len, is_odd: endpoint.rank() == odd_rank };
        trial.disagreements();
        trial.local_faults(&format!("on rank {odd_rank}: "));
    }
}

/// Calls on buffers of `len` elements, in which one rank is the odd one out.
struct Trial<'a> {
    endpoint: &'a Endpoint,
    len: usize,
    is_odd: bool,
}

impl Trial<'_> {
    fn pick<T>(&self, usual: T, odd: T) -> T {
        if self.is_odd { odd } else { usual }
    }

    /// `call` gets a send and a receive buffer of these lengths.
    #[track_caller]
    fn fails(&self, lengths: [usize; 2], words: &[&str], call: impl Fn(&Array<i64>, &mut Array<i64>) -> Result<()>) {
        let endpoint = self.endpoint;
        let (send, mut receive) =
            (Array::new(endpoint, vec![1; lengths[0]]), Array::new(endpoint, vec![7; lengths[1]]));
        let error = call(&send, &mut receive).unwrap_err().to_string();
        assert!(words.iter().all(|word| error.contains(word)), "{error:?} lacks one of {words:?}");
        assert_eq!(endpoint.allgather_value(error.clone()).unwrap(), vec![error; endpoint.size()]);
        assert_eq!(receive.to_vec(), vec![7; lengths[1]]);
        let mut ranks = [1];
        endpoint.allreduce_in_place(&mut ranks, Op::Sum).unwrap();
        assert_eq!(ranks, [endpoint.size()]);
    }

    fn disagreements(&self) {
        let (endpoint, len, size) = (self.endpoint, self.len, self.endpoint.size());
        self.fails([len; 2], &["allreduce", "broadcast"], |send, receive| match self.is_odd {
            true => endpoint.broadcast(receive, 0),
            false => endpoint.allreduce(send, receive, Op::Sum),
        });
        self.fails([len; 2], &["scan", "dist_graph"], |send, receive| match self.is_odd {
            true => endpoint.dist_graph(&[], &[]).map(drop),
            false => endpoint.scan(send, receive, Op::Sum),
        });
        self.fails([1; 2], &["barrier", "duplicate"], |_, _| match self.is_odd {
            true => endpoint.barrier(),
            false => endpoint.duplicate().map(drop),
        });
        let counts = [format!("of {len} I64"), "of 5 I64".into()];
        self.fails([self.pick(len, 5); 2], &[&counts[0], &counts[1]], |_, own| {
            endpoint.allreduce_in_place(own, Op::Sum)
        });
        self.fails([self.pick(len, 5); 2], &[&counts[0], &counts[1]], |_, own| endpoint.broadcast(own, 0));
        self.fails([len; 2], &["I64", "F64"], |_, own| match self.is_odd {
            true => endpoint.broadcast(&mut vec![0.0; len], 1),
            false => endpoint.broadcast(own, 1),
        });
        self.fails([len; 2], &["Sum", "Max"], |send, receive| {
            endpoint.allreduce(send, receive, self.pick(Op::Sum, Op::Max))
        });
        self.fails([len; 2], &["Sum", "ordered"], |send, receive| {
            endpoint.reduce(send, receive, self.pick(Op::Sum.into(), Operator::ordered(|a, _| a)), 0)
        });
        self.fails([len; 2], &["root 0", "root 1"], |_, own| endpoint.broadcast(own, self.pick(0, 1)));
        let blocks = |len| Vec::from_iter((0..size).map(|rank| rank * self.len..rank * self.len + len));
        let bytes = [format!("{} bytes to send", 8 * len), "8 bytes to receive".into()];
        self.fails([len * size; 2], &["alltoallv", &bytes[0], &bytes[1]], |send, receive| {
            endpoint.alltoallv(send, receive, &blocks(len), &blocks(self.pick(len, 1)))
        });
        self.fails(
            [self.pick(len, 1), len * size],
            &["allgatherv of [1, 1", &format!("[{len}, {len}")],
            |send, receive| endpoint.allgatherv(send, receive, &blocks(self.pick(len, 1))),
        );
    }

    fn local_faults(&self, blame: &str) {
        let (endpoint, len, size) = (self.endpoint, self.len, self.endpoint.size());
        let short =
            format!("the receive buffer has 8 bytes, but this allgather on {size} ranks needs {}", 8 * len * size);
        self.fails([len, self.pick(len * size, 1)], &[blame, &short], |send, receive| {
            endpoint.allgather(send, receive)
        });
        let layout = Layout::of::<i64>().vector(len, 1, self.pick(1, 2)).unwrap();
        self.fails([len; 2], &[blame, "its layout reaches"], |send, receive| {
            endpoint.scan((send, &layout), receive, Op::Min)
        });
        self.fails([len; 2], &[blame, "the root is rank 99"], |_, own| endpoint.broadcast(own, self.pick(0, 99)));
        self.fails([len; 2], &[blame, "needs integers"], |_, _| {
            endpoint.allreduce_in_place(&mut [1.0], self.pick(Op::Sum, Op::BitOr))
        });
        self.fails([size + self.pick(0, 1); 2], &[blame, "cannot cut"], |send, receive| {
            endpoint.alltoall(send, receive)
        });
        let apart = Vec::from_iter((0..size).map(|rank| rank..rank + 1));
        for (blocks, words) in [
            (vec![0..1; size], "overlap"),
            (vec![size..size + 1; size], "the block for rank 0"),
            (vec![], "0 receive blocks"),
        ] {
            self.fails([size; 2], &[blame, words], |send, receive| {
                endpoint.alltoallv(send, receive, &apart, self.pick(&apart, &blocks))
            });
        }
    }
}

fn deserted() {
    let endpoints = World::init().unwrap().host_endpoints(2).unwrap();
    let mut copies = on_all(&endpoints, Endpoint::start_duplicate);
    (0..20).for_each(|_| drop(on_all(&copies, Endpoint::start_barrier)));
    copies.pop();
    let error = copies[0].barrier().unwrap_err().to_string();
    assert!(error.contains("rank 1 dropped its communicator without taking part in barrier"), "{error}");
}
