//! Kernels that differ only in constant offsets are compiled once.

use symfuse_compiler::dtype::DType::*;
use symfuse_compiler::graph::{Graph, Tensor};

use crate::explain_with;

#[test]
fn the_pieces_of_a_stack_share_a_kernel_that_loads_whole_vectors() {
    let g = Graph::new();
    let x = g.input("x", F32, (100, g.size("b"), 32));
    g.output("y", g.stack(Vec::from_iter((0..100).map(|at| x.at(0, at).tanh())), 0));
    let report = explain_with(&g, |_| ());
    assert_eq!((report.launches, report.kernels), (100, 1));
    assert!(report.sources[0].text.contains("load<4>"), "{}", report.sources[0].text);
}

#[test]
fn the_steps_of_every_skeleton_share_kernels() {
    type Step = for<'g> fn(&'g Graph, Tensor<'g>, i32) -> Tensor<'g>;
    let steps: [(&str, Step); 10] = [
        ("reduction", |_, x, at| x.at(0, at).softmax(1)),
        ("unaligned slice", |_, x, at| x.narrow(2, at, 128).exp()),
        ("transpose", |_, x, at| x.at(0, at).t().exp()),
        ("roll", |_, x, at| x.roll(1, at + 1).exp()),
        ("gather", |g, x, at| x.take(g.full(I64, (), at), 0).exp()),
        ("scan", |_, x, at| x.at(0, at).cumsum(1)),
        ("matmul", |_, x, at| x.at(0, at).cast(F32).matmul(x.at(0, at + 1).cast(F32).t().narrow(1, 0, 8))),
        ("tensor cores", |_, x, at| x.at(0, at).matmul(x.at(0, at + 1).t()).relu()),
        ("gemv", |_, x, at| x.at(0, at).narrow(0, 0, 1).matmul(x.at(0, at + 1).t())),
        ("horizontal", |_, x, at| {
            x.at(0, at).narrow(0, 0, 40).exp().matmul(x.at(0, at + 1).narrow(0, 0, 48).sin().t())
        }),
    ];
    for (name, step) in steps {
        let kernels = |count: i32| {
            let g = Graph::new();
            // Steps that read the same input could be fused, which would hide how many kernels they need.
            for at in 0..count {
                g.output(at.to_string(), step(&g, g.input(format!("x{at}"), F16, [100, 256, 512]), at));
            }
            explain_with(&g, |options| options.libraries = false).kernels
        };
        let count = kernels(80);
        assert!(count <= 4, "80 steps of a {name} have {count} kernels");
    }
}

#[test]
fn a_few_slices_keep_their_constants() {
    let passes_offsets = |slices: i32| {
        let g = Graph::new();
        let x = g.input("x", F32, (100, g.size("b"), 32));
        (0..slices).for_each(|at| g.output(at.to_string(), x.at(0, at).cumsum(1)));
        explain_with(&g, |_| ()).sources.iter().any(|source| source.text.contains("_offset"))
    };
    assert_eq!([3, 100].map(passes_offsets), [false, true]);
}
