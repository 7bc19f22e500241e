//! Operators that the program gives as CUDA source.

use selvedge::{Endpoint, ErrorKind, Layout, Operator, World};
use selvedge_test_support::{Case, Need};

use crate::device_jobs;
use crate::job::{Array, on_threads};

/// Maps x -> a x + b with a count, composed in order. Its names are also the kernel's own.
const COMPOSE: &str = "#define MAX(a, b) ((a) > (b) ? (a) : (b))\n\
    typedef unsigned u32;\n\
    struct Job { u32 a, b, count; };\n\
    __device__ uint32_t add(u32 a, u32 b) { return a + b; }\n\
    __device__ Job combine(const Job& f, Job g) { return {g.a * f.a, add(g.a * f.b, g.b), f.count + g.count}; } // end";

pub fn cases() -> Vec<Case> {
    let jobs = device_jobs(&["local-five", "two-hosts-gpus"]).into_iter();
    let mut cases = Vec::from_iter(jobs.map(|job| job.case("cuda_operator", |_, all| on_threads(all, composes))));
    cases.push(Case::new("cuda_operator::faults", faults).needs(Need::Gpu));
    cases.into_iter().map(|case| case.needs(Need::Nvrtc)).collect()
}

fn composes(endpoint: &Endpoint) {
    let (operator, rank, size) = (Operator::untyped_cuda(12, COMPOSE).unwrap(), endpoint.rank(), endpoint.size());
    let map = |rank: usize, at: usize| [2 * (rank + at) as u32 + 3, (rank * rank + at) as u32, 1];
    let compose =
        |[a, b, m]: [u32; 3], [c, d, n]: [u32; 3]| [c.wrapping_mul(a), c.wrapping_mul(b).wrapping_add(d), m + n];
    let total = |ranks: std::ops::Range<usize>, len: usize| {
        let maps = (0..len).map(|at| ranks.clone().map(|rank| map(rank, at)).reduce(compose).unwrap());
        bytemuck::cast_slice::<_, u8>(&Vec::from_iter(maps)).to_vec()
    };
    // The last is long enough for two rounds.
    for (len, offset, is_on_host) in [(5, 0, false), (50, 1, false), (5, 0, rank == 1), (20_000, 0, false)] {
        let home = if is_on_host { &endpoint.on_host() } else { endpoint };
        let mut array = Array::new(home, [vec![0; offset], total(rank..rank + 1, len)].concat());
        let layout = Layout::bytes(12 * len as u64).shifted(offset as i64).unwrap();
        endpoint.allreduce_in_place((&mut array, &layout), &operator).unwrap();
        assert!(array.to_vec()[offset..] == total(0..size, len), "{len} at {offset}");
    }
    let (own, prefix) = (Array::new(endpoint, total(rank..rank + 1, 7)), Array::new(endpoint, [0; 84]));
    let (_, prefix) = endpoint.start_scan(own, prefix, operator).unwrap().finish().unwrap();
    assert_eq!(prefix.to_vec(), total(0..rank + 1, 7));
}

fn faults() {
    let sum = |name: &str| format!("__device__ float {name}(float a, float b) {{\n    return a + b;\n}}");
    for (source, part) in [
        (sum("combine").replace("+ b", "+ c"), "operator.cu(2): error: identifier \"c\" is undefined"),
        (sum("combine").replace("float", "double"), "combine must return the buffers' element, which has 4 bytes"),
        (sum("plus"), "must define `__device__ E combine(E a, E b)`"),
        (sum("combine").replace("return", ""), "no return statement"),
        (sum("combine").replace("(float a, float b)", "(int a, int b)"), "must define `__device__ E combine"),
        (format!("__device__ float f(float);\n{}", sum("combine").replace("+ b", "+ f(b)")), "but does not define it"),
    ] {
        let error = Operator::<f32>::cuda(&source).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::Invalid(_)) && error.to_string().contains(part), "{error}");
    }
    assert!(matches!(Operator::untyped_cuda(1 << 20, "").unwrap_err().kind(), ErrorKind::Limit { .. }));

    let operators = [sum("combine"), sum("combine").replace('+', "*")].map(|it| Operator::<f32>::cuda(&it).unwrap());
    on_threads(World::init().unwrap().endpoints(&[0, 0].map(crate::job::untracked_stream)).unwrap(), |endpoint| {
        let mut array = Array::new(endpoint, [3.0]);
        let error = endpoint.allreduce_in_place(&mut array, &operators[endpoint.rank()]).unwrap_err();
        assert!(error.to_string().contains("the CUDA operator whose source has the hash"), "{error}");
        let error = endpoint.on_host().allreduce_in_place(&mut [1.0], &operators[0]).unwrap_err();
        assert!(error.to_string().contains("a CUDA operator needs an endpoint that is bound to a stream"), "{error}");
        endpoint.allreduce_in_place(&mut array, &operators[1]).unwrap();
        assert_eq!(array.to_vec(), [9.0]);
    });
}
