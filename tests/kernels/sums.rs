//! The sm_90 instructions that the reduction kernel spends on each number that it adds.

use std::ops::Range;

use selvedge::{Op, World};
use selvedge_test_support::{gpu, sim};

use crate::sass::Code;

fn count(code: &Code, range: &Range<usize>, opcode: &str) -> usize {
    code.instructions[range.clone()].iter().filter(|it| it.opcode.join(".").starts_with(opcode)).count()
}

/// What a thread issues for one tile with so many sources and one destination, if it has no division to make.
fn issued(code: &Code, tile: &Range<usize>, source: &Range<usize>, sources: usize) -> usize {
    let (mut at, mut issued) = (tile.start, (sources - 2) * source.len());
    while at < tile.end {
        let skips = code.target(at).filter(|&to| to > at && count(code, &(at..to), "MUFU") > 0);
        (at, issued) = (skips.unwrap_or(at + 1), issued + 1);
    }
    issued
}

pub fn instructions_for_each_number_added() {
    let stream = gpu::stream();
    let endpoint = World::init().unwrap().endpoint(&stream).unwrap();
    let (send, mut receive) = (stream.clone_htod(&[1_f32]).unwrap(), stream.clone_htod(&[0_f32]).unwrap());
    let launches = sim::submissions(|| endpoint.allreduce(&send, &mut receive, Op::Sum).unwrap());
    let code = Code::of(&launches[0].ptx);
    assert_eq!(count(&code, &(0..code.instructions.len()), "STL"), 0, "a spill");

    let mut loops = Vec::from_iter(
        (0..code.instructions.len()).filter_map(|at| code.target(at).filter(|&to| to < at).map(|to| to..at + 1)),
    );
    loops.sort_by_key(Range::len);
    for (name, adds, rounds) in [("f32", 16, None), ("bf16", 32, Some("F2FP.BF16")), ("f16", 32, Some("F2FP.F16"))] {
        let is_source = |body: &&Range<usize>| {
            [("LDG.E.128", 4), ("FADD", adds)].iter().all(|&(it, n)| count(&code, body, it) == n)
        };
        let with_tile = |source: &'_ Range<usize>| {
            let tile = loops.iter().find(|outer| outer.start < source.start && source.end < outer.end)?;
            rounds.is_none_or(|opcode| count(&code, tile, opcode) > 0).then(|| (source.clone(), tile.clone()))
        };
        let (source, tile) = loops.iter().filter(is_source).find_map(with_tile).unwrap();
        let each = [2, 3, 8].map(|ranks| issued(&code, &tile, &source, ranks) as f64 / (adds * (ranks - 1)) as f64);
        let further = source.len() as f64 / adds as f64;
        println!("{name}: {further:.1} for each further rank; all told {each:.1?} with 2, 3 and 8 ranks");
        assert!(further <= 3.0 && each[2] <= 3.0 && each[1] <= 4.0 && each[0] <= 5.0);
    }
}
