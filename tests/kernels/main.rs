//! The CUDA executor, through the public API: its results, its memory traffic, its launches and its caches.

mod agreement;
mod assembly;
mod caching;
#[path = "../common/capture.rs"]
mod capture;
mod changeover;
mod halos;
mod launches;
#[path = "../common/random_layout.rs"]
mod random_layout;
mod rig;
mod sass;
mod shapes;
mod sums;
mod traffic;

use selvedge::copy::Kernel;
use selvedge_test_support::{Case, Need, allocations};

#[global_allocator]
static ALLOCATOR: allocations::Counting = allocations::Counting;

macro_rules! case {
    ($body:path $(, $need:ident)*) => {
        Case::new(stringify!($body), $body).env("SELVEDGE_KERNEL", "auto")$(.needs(Need::$need))*
    };
}

/// The body once for each build of the kernel.
macro_rules! both {
    ($body:path $(, $need:ident)*) => {
        [Kernel::Portable, Kernel::Specialised].map(|kernel| {
            let case = Case::new(format!("{}/{kernel}", stringify!($body)), move || $body(kernel));
            let case = case.env("SELVEDGE_KERNEL", kernel)$(.needs(Need::$need))*;
            if kernel == Kernel::Specialised { case.needs(Need::Nvrtc) } else { case }
        })
    };
}

fn main() {
    let with_a_gpu_a_rank = |case: Case| case.env("CUDA_SIM_DEVICES", 27).env("CUDA_SIM_NVLINK", 1);
    let for_both = [
        both!(agreement::random_layouts, Gpu),
        both!(agreement::permuted_axes, Gpu),
        both!(agreement::reverse_halo, Gpu),
        both!(agreement::unaligned_arithmetic, Gpu),
        both!(traffic::halo_regions, Sim),
        both!(launches::a_warm_run_is_one_launch, Sim),
        both!(launches::hard_layouts_take_one_launch, Sim),
        both!(launches::more_bases_than_the_parameters_hold, Sim),
        both!(launches::capture_and_replay, Gpu),
        both!(halos::the_way_to_the_first_load, Sim, Ptxas, Nvdisasm).map(with_a_gpu_a_rank),
        both!(halos::five_fields_stay_in_the_parameters, Sim).map(with_a_gpu_a_rank),
    ];
    let others = [
        case!(agreement::repeated_indices, Gpu),
        case!(agreement::offsets_past_32_bits, Gpu),
        case!(agreement::partly_overlapping_elements_are_refused, Gpu),
        case!(agreement::too_many_repeated_runs_are_refused, Gpu),
        case!(agreement::a_job_of_few_long_rows, Gpu),
        case!(agreement::a_job_past_4_gib, RealGpu),
        case!(assembly::every_kernel_assembles_without_spills, Gpu, Nvrtc, Ptxas),
        case!(sums::instructions_for_each_number_added, Sim, Ptxas, Nvdisasm),
        case!(traffic::application_shapes, Sim),
        case!(launches::tables_neither_wait_for_the_stream_nor_go_before_it, Sim),
        case!(launches::dropped_tables_are_taken_over_without_a_wait, Sim),
        case!(launches::spare_tables_are_bounded, Sim),
        case!(halos::a_table_in_device_memory_costs_no_event, Sim).env("SELVEDGE_KERNEL", "portable"),
        case!(changeover::a_plan_runs_before_across_and_after, Sim, Nvrtc),
        case!(changeover::captures_and_graphs_live_through_it, Sim, Nvrtc),
        case!(changeover::dropped_batches_are_skipped_by_the_one_thread, Sim, Nvrtc),
        case!(changeover::an_exit_finishes_one_compile_at_most, Sim, Nvrtc),
        case!(caching::equal_type_maps_and_lists_compile_nothing_new, Sim, Nvrtc),
        case!(caching::processes_share_entries_and_mend_them, Gpu, Nvrtc),
        case!(caching::entries_that_others_could_write_are_not_run, Gpu, Nvrtc),
        case!(caching::a_compile_that_fails, Sim, Nvrtc),
        case!(caching::a_folder_that_cannot_be_written, Gpu, Nvrtc),
        case!(caching::the_folder_is_bounded, Gpu, Nvrtc),
        case!(caching::without_nvrtc, Sim),
        case!(caching::nvrtc_newer_than_the_driver, Sim, Nvrtc).env("CUDA_SIM_DRIVER_VERSION", 12000),
        case!(caching::a_kernel_that_does_not_load, Sim, Nvrtc),
    ];
    selvedge_test_support::main(for_both.into_iter().flatten().chain(others).collect());
}
