//! What a warm device message costs: calls that put work on a stream, and copies of its bytes.

use std::time::Duration;

use selvedge::{Endpoint, Layout, Route};
use selvedge_test_support::sim::{self, Counters};
use selvedge_test_support::{Case, Need};

use crate::job::{Job, Placement, on_threads};
use crate::support::*;

pub fn cases() -> Vec<Case> {
    let layouts: [(_, &[usize], &[Route]); 6] = [
        ("local-2", &[2], &[Route::Local]),
        ("local-3", &[3], &[Route::Local]),
        ("local-8", &[8], &[Route::Local]),
        ("ipc-2", &[1; 2], &[Route::Ipc]),
        ("ipc-3", &[1; 3], &[Route::Ipc]),
        ("ipc-8", &[1; 8], &[Route::Ipc]),
    ];
    let case = |job: &Job, prefix, check: fn(&Meter)| {
        let body = move |_: &Job, endpoints: Vec<Endpoint>| {
            let here = Vec::from_iter(endpoints.iter().map(Endpoint::rank));
            on_threads(endpoints, |endpoint| check(&Meter { endpoint, here: &here }));
        };
        job.case(prefix, body).needs(Need::Sim).env("SELVEDGE_CHUNK", "32K").env("SELVEDGE_DIRECT_LIMIT", "8K")
    };
    let mut cases = Vec::new();
    for (name, endpoints, routes) in layouts.into_iter().filter(|job| cfg!(feature = "mpi") || job.1.len() == 1) {
        let job =
            Job { name, endpoints, placement: Placement::AllGpus, routes, env: &[], need: None, two_hosts: false };
        let both: fn(&Meter) = |meter| [short_messages, long_messages].into_iter().for_each(|check| check(meter));
        cases.push(case(&job, "counts", both).env("CUDA_SIM_DEVICES", endpoints.iter().sum::<usize>()));
    }
    let others = ["local-device", "local-no-peer-access", "shm-device", "mpi-device"].into_iter();
    cases.extend(others.filter_map(Job::named).map(|job| case(&job, "counts::long", long_messages)));
    cases
}

/// The simulator counts for a whole process, which has the ranks `here`.
struct Meter<'a> {
    endpoint: &'a Endpoint,
    here: &'a [usize],
}

impl Meter<'_> {
    /// What the process spends while all ranks run `act`.
    fn spent(&self, act: impl FnOnce()) -> Counters {
        barrier(self.endpoint);
        let before = sim::counters();
        barrier(self.endpoint);
        act();
        barrier(self.endpoint);
        let spent = sim::counters() - before;
        barrier(self.endpoint);
        spent
    }

    /// Asserts what each rank's `act` puts on streams, and that it neither waits for the device nor allocates.
    #[track_caller]
    fn assert_calls(&self, each: i64, act: impl FnOnce()) {
        let spent = self.spent(act);
        let found = (stream_calls(spent), spent.synchronizations(), spent.allocations());
        assert_eq!(found, (each * self.here.len() as i64, 0, 0), "{spent:?}");
    }
}

fn short_messages(meter @ Meter { endpoint, .. }: &Meter) {
    let (left, right) = neighbors(endpoint);
    let (mut sent, mut received) = (message(endpoint, 0, 1), room(endpoint, 1));
    endpoint.send_receive(&sent, right, 0, &mut received, left, 0).unwrap();
    for step in 1..4 {
        sent = message(endpoint, step, 1);
        meter.assert_calls(2, || endpoint.send(&sent, right, 0).unwrap());
        meter.assert_calls(2, || _ = endpoint.receive(&mut received, left, 0).unwrap());
        assert_same(&received.to_vec(), &words(step, left, 1));
    }
    meter.assert_calls(4, || _ = endpoint.send_receive(&sent, right, 0, &mut received, left, 0).unwrap());
    // A token goes round, so that the receives come before their sends.
    meter.assert_calls(4, || {
        if endpoint.rank() == 0 {
            std::thread::sleep(Duration::from_millis(20));
            endpoint.send(&sent, right, 0).unwrap();
        }
        endpoint.receive(&mut received, left, 0).unwrap();
        if endpoint.rank() != 0 {
            endpoint.send(&received, right, 0).unwrap();
        }
    });
    assert_same(&received.to_vec(), &words(3, 0, 1));

    let mut send = endpoint.persistent_send(message(endpoint, 4, 1), right, 0);
    let mut receive = endpoint.persistent_receive(received, left, 0);
    meter.assert_calls(1, || receive.start().unwrap());
    // The receive has the one event that the first message left, so this makes another.
    assert_eq!(
        stream_calls(meter.spent(|| _ = send.start().and_then(|()| send.wait()).unwrap())),
        5 * meter.here.len() as i64
    );
    meter.assert_calls(4, || _ = receive.wait().unwrap());
    assert_same(&receive.buffer().unwrap().to_vec(), &words(4, left, 1));

    meter.assert_calls(5 + 5, || {
        receive
            .start()
            .and_then(|()| endpoint.send_synchronous(&sent, right, 0))
            .and_then(|()| receive.wait())
            .unwrap();
    });
    assert_same(&receive.buffer().unwrap().to_vec(), &words(3, left, 1));
}

/// Each end copies a message once: by the copy engine if it is contiguous, and otherwise by a kernel.
fn long_messages(meter @ Meter { endpoint, here }: &Meter) {
    const LEN: usize = 32 << 10;
    let ((left, right), ends) = (neighbors(endpoint), 2 * here.len());
    let rows = Layout::of::<u64>().vector(LEN / 64, 64, 128).unwrap();
    let (sent, mut received) = (message(endpoint, 0, 2 * LEN), room(endpoint, 2 * LEN));
    let mut exchange = |layout: &Layout| {
        endpoint.send_receive((&sent, layout), right, 0, (&mut received, layout), left, 0).unwrap();
        endpoint.stream().unwrap().synchronize().unwrap();
    };
    exchange(&rows);
    barrier(endpoint);
    let mut copies = 0;
    if endpoint.rank() == here[0] {
        let launches = sim::sectors(|| copies = meter.spent(|| exchange(&rows)).copies);
        let traffic = launches.iter().flat_map(|launch| &launch.traffic);
        let stored = traffic.map(|row| row.stores).sum::<u64>() as usize;
        // Stamps and reports are the rest.
        assert_eq!((copies, stored / (LEN / 4)), (0, ends), "{stored} sectors were stored");
    } else {
        meter.spent(|| exchange(&rows));
    }

    let spent = meter.spent(|| exchange(&Layout::of::<u64>().contiguous(LEN).unwrap()));
    // Between GPUs that may map each other, a slot is four chunks.
    let is_never_mapped = std::env::var("SELVEDGE_ROUTES").is_ok();
    let chunks = 8 * LEN / if is_never_mapped { 32 << 10 } else { 128 << 10 };
    assert_eq!(spent.copies as usize, ends * chunks, "{spent:?}");
    assert_same(&received.to_vec()[..LEN], &words(0, left, LEN));
}
