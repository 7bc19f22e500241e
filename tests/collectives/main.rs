//! Dense collectives and communicators, against a plain oracle and against MPI.

mod arithmetic;
#[path = "../common/capture.rs"]
mod capture;
mod captured;
mod communicators;
mod costs;
mod cuda_operators;
mod device_costs;
mod faults;
#[path = "../common/job.rs"]
mod job;
mod late;
#[cfg(feature = "mpi")]
mod mpi_peer;
mod operators;
mod oracle;
mod ours;
mod random;
mod streams;

use selvedge::{Endpoint, Pending, Result};
use selvedge_test_support::{Case, allocations};

use job::{Job, Placement, on_threads};

#[global_allocator]
static ALLOCATOR: allocations::Counting = allocations::Counting;

fn main() {
    let mut cases = Vec::new();
    for more in [random::cases, operators::cases, faults::cases, streams::cases, costs::cases, communicators::cases] {
        cases.extend(more());
    }
    for more in [late::cases, arithmetic::cases, captured::cases, cuda_operators::cases, device_costs::cases] {
        cases.extend(more());
    }
    #[cfg(feature = "mpi")]
    cases.push(Case::new("agrees_with_mpi", mpi_peer::agrees).ranks(9));
    selvedge_test_support::main(cases);
}

/// Jobs with all their data on devices: those of the routes, and some with more ranks.
fn device_jobs(names: &[&str]) -> Vec<Job> {
    let like = |model, name, endpoints| {
        Job::named(model).map(|job| Job { name, endpoints, placement: Placement::AllGpus, ..job })
    };
    let more = [like("local-gpus", "local-five", &[5]), like("two-hosts", "two-hosts-gpus", &[2, 1, 1, 1])];
    job::jobs().into_iter().chain(more.into_iter().flatten()).filter(|job| names.contains(&job.name)).collect()
}

/// A case for each of these jobs that this build has, in which every endpoint runs `body` on a thread.
fn on_jobs(prefix: &str, names: &[&str], body: fn(&Endpoint)) -> Vec<Case> {
    let jobs = names.iter().filter_map(|name| Job::named(name));
    jobs.map(|job| job.case(prefix, move |_, endpoints| on_threads(endpoints, body))).collect()
}

/// Starts a call on every endpoint, and then finishes them all.
fn on_all<T>(endpoints: &[Endpoint], start: impl Fn(&Endpoint) -> Result<Pending<T>>) -> Vec<T> {
    let started = Vec::from_iter(endpoints.iter().map(|endpoint| start(endpoint).unwrap()));
    started.into_iter().map(|pending| pending.finish().unwrap()).collect()
}
