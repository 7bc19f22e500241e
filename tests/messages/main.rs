//! Point-to-point messages, on every route.

mod calls;
#[path = "../common/capture.rs"]
mod capture;
mod counts;
mod eager;
#[path = "../common/job.rs"]
mod job;
mod limits;
mod model;
#[cfg(feature = "mpi")]
mod neighborly;
mod scale;
mod streams;
mod support;

use selvedge::Endpoint;
use selvedge_test_support::Need;
use selvedge_test_support::allocations::Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

macro_rules! named {
    ($($check:path),* $(,)?) => { [$((stringify!($check), $check as fn(&Endpoint))),*] };
}

/// Each job runs the whole list, since starting a job costs more than any one check.
fn every_check(endpoint: &Endpoint) {
    let checks = named![
        calls::blocking_calls_around_a_ring,
        calls::layouts_differ_at_the_two_ends,
        calls::posted_receives_take_short_messages_through_their_layouts,
        calls::a_long_message_fails_and_a_short_one_is_counted,
        calls::a_synchronous_send_waits_for_its_receive,
        calls::a_synchronous_send_fails_without_its_communicator,
        calls::persistent_requests_carry_each_step,
        calls::any_and_all_are_waited_for_and_tested,
        calls::a_request_keeps_the_error_of_a_joint_wait,
        calls::unmatched_operations_are_cancelled,
        calls::dropped_and_forgotten_requests_are_harmless,
        calls::a_wanted_message_passes_unwanted_ones,
        eager::sizes_around_each_threshold,
        eager::an_unreceived_message_holds_up_no_later_one,
        eager::protocols_and_memories_keep_their_order,
        streams::a_send_waits_for_a_slow_writer,
        streams::a_receive_waits_for_a_slow_reader_and_a_queued_fill,
        streams::both_ranks_send_first,
        model::random_programs_follow_the_matching_rules,
    ];
    for (name, check) in checks {
        println!("rank {}: {name}", endpoint.rank());
        check(endpoint);
        support::barrier(endpoint);
    }
}

fn main() {
    let on_route = |job: &job::Job| job.case("routes", |_, endpoints| job::on_threads(endpoints, every_check));
    let mut cases: Vec<_> = job::jobs().iter().map(on_route).collect();
    let in_two_copies = job::Job::named("shm-host").map(|job| job::Job { name: "shm-host-two-copies", ..job });
    cases.extend(in_two_copies.iter().map(|job| on_route(job).env("SELVEDGE_SINGLE_COPY", "off")));
    // Stamps on a single queue, and in other orders of work.
    for (job, seed) in
        ["local-gpus", "ipc-gpus"].into_iter().filter_map(job::Job::named).flat_map(|job| [(job.clone(), 1), (job, 2)])
    {
        let case = job.case(&format!("routes::seed_{seed}"), |_, endpoints| job::on_threads(endpoints, every_check));
        let case = case.env("CUDA_SIM_SEED", seed).env("CUDA_SIM_DEVICES", 3).needs(Need::Sim);
        cases.push(if seed == 1 { case.env("CUDA_DEVICE_MAX_CONNECTIONS", 1) } else { case });
    }
    cases.extend(
        [counts::cases(), eager::cases(), limits::cases(), scale::cases(), streams::cases()].into_iter().flatten(),
    );
    #[cfg(feature = "mpi")]
    cases.extend(neighborly::cases());
    selvedge_test_support::main(cases);
}
