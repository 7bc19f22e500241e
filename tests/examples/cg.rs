//! Conjugate gradients meet the exact solution, however the mesh is cut.

use selvedge_test_support::{Case, Need};

use crate::{Report, command};

const CPU: [&str; 2] = ["--device=cpu", "on the host"];
const GRAPH: [&str; 2] = ["--device=GPU", "replayed from a graph"];

pub fn cases() -> Vec<Case> {
    let on_gpu = |name, body: fn()| Case::new(name, body).env("SELVEDGE_KERNEL", "portable").needs(Need::Gpu);
    vec![
        Case::new("cg_endpoints", || [1, 3].iter().for_each(|&endpoints| solves(None, 20, endpoints, CPU))),
        // Four unknowns, so some ranks have none.
        Case::new("cg_empty_ranks", || solves(None, 4, 6, CPU)),
        on_gpu("cg_gpu", || {
            solves(None, 4, 6, GRAPH);
            solves(None, 14, 1, GRAPH);
            solves(None, 8, 2, ["--no-graph", "call by call"]);
        }),
        #[cfg(feature = "mpi")]
        Case::new("cg_ranks", || solves(Some(2), 20, 2, CPU)).needs(Need::Mpi),
        #[cfg(feature = "mpi")]
        on_gpu("cg_gpu_ranks", || solves(Some(2), 7, 2, GRAPH)).needs(Need::Mpi),
    ]
}

fn solves(ranks: Option<usize>, size: usize, endpoints: usize, [option, how]: [&str; 2]) {
    let options = [format!("--size={size}"), format!("--endpoints={endpoints}"), option.into()];
    let report = Report::of(command("cg", ranks).args(options));
    assert!(report.number("error") < 1e-10 && report.get("unknowns").ends_with(how), "{}", report.0);
    assert!((2.0..=8.0 * size as f64).contains(&report.number("iterations")));
}
