//! Products on the tensor cores get rows that are whole vectors, where that pays.

use symfuse_compiler::Explanation;
use symfuse_compiler::dtype::DType::{self, *};
use symfuse_compiler::graph::{Conv, Graph, Tensor};

use crate::{explain, explain_with, graph};

/// The report with every product generated, so that its source shows how its operands are fetched.
fn generated<const N: usize>(build: impl for<'g> FnOnce(&'g Graph) -> [Tensor<'g>; N]) -> Explanation {
    explain_with(&graph(build), |options| options.libraries = false)
}

fn computes_operands(report: &Explanation) -> bool {
    report.sources.iter().any(|source| source.text.contains("< length ? elements[element] : 0"))
}

fn stores(report: &Explanation, tensor: &str) -> usize {
    report.boundaries.iter().filter(|boundary| boundary.tensor == tensor).count()
}

/// The loss of a classifier with `classes`, and its gradients.
fn classifier(g: &Graph, classes: usize) -> [Tensor<'_>; 3] {
    let (x, w) = (g.input("x", BF16, [4096, 512]), g.variable("w", F32, [classes, 512]));
    let loss = x.linear(w.cast(BF16), None).cast(F32).cross_entropy(g.input("labels", I64, [4096]));
    let gradients = loss.grads(vec![x, w]);
    [loss, gradients[0], gradients[1]]
}

fn of_inputs(g: &Graph, dtype: DType, [m, n, k]: [usize; 3]) -> [Tensor<'_>; 1] {
    [g.input("a", dtype, [m, k]).matmul(g.input("b", dtype, [n, k]).t())]
}

#[test]
fn ragged_logits_take_the_kernels_and_the_memory_of_aligned_ones() {
    for arch in [80, 90] {
        let [ragged, aligned] = [30001, 30016].map(|classes| {
            let g = graph(|g| classifier(g, classes));
            explain_with(&g, |options| (options.libraries, options.architecture) = (false, Some(arch)))
        });
        assert!(!computes_operands(&ragged), "{ragged}");
        assert_eq!(stores(&ragged, "bf16[4096, 30016]"), 2, "{ragged}");
        assert_eq!((ragged.launches, ragged.arena_bytes), (aligned.launches, aligned.arena_bytes), "{ragged}");
    }
}

#[test]
fn a_ragged_hidden_layer_needs_no_kernel_of_its_own() {
    let report = generated(|g| {
        let hidden =
            g.input("x", F16, [4096, 512]).linear(g.weight("up", F16, [1365, 512]), g.weight("b", F16, [1365]));
        [hidden.gelu().linear(g.weight("down", F16, [512, 1365]), None)]
    });
    assert!(!computes_operands(&report), "{report}");
    assert_eq!((report.launches, stores(&report, "f16[4096, 1376]")), (2, 1), "{report}");
}

#[test]
fn large_ragged_inputs_are_copied() {
    let report = generated(|g| of_inputs(g, BF16, [1500, 1500, 1001]));
    assert!(!computes_operands(&report), "{report}");
    assert_eq!((report.launches, stores(&report, "bf16[1500, 1024]")), (3, 2), "{report}");
    assert_eq!(stores(&explain(|g| of_inputs(g, BF16, [1500, 1500, 1001])), "bf16[1500, 1024]"), 2);
}

#[test]
fn small_ragged_inputs_are_not() {
    assert_eq!(generated(|g| of_inputs(g, BF16, [64, 64, 101])).launches, 1);
}

#[test]
fn rows_of_f32_are_padded_only_for_the_tensor_cores() {
    let launches = |change, k| explain_with(&graph(|g| of_inputs(g, F32, [2048, 2048, k])), change).launches;
    let [tf32, strict]: [fn(&mut symfuse_compiler::options::Options); 2] =
        [|options| options.tf32 = true, |options| options.strict = true];
    assert_eq!([launches(tf32, 1001), launches(tf32, 1004), launches(strict, 1001)], [3, 1, 1]);
}

#[test]
fn ragged_weights_are_copied_once() {
    let report = generated(|g| [g.input("x", BF16, [2048, 1024]).matmul(g.weight("w", BF16, [1024, 3001]))]);
    assert!(!computes_operands(&report), "{report}");
    assert_eq!((report.launches, report.folded_bytes), (1, 2 * 1024 * 3001), "{report}");
}

#[test]
fn weights_that_were_folded_are_kept_only_with_their_padding() {
    let report = generated(|g| {
        let w = g.weight("w", F32, [2048, 1001]).cast(BF16);
        [g.input("x", BF16, [2048, 1001]).linear(w, None)]
    });
    assert_eq!((report.launches, report.folded_bytes), (2, 2 * 2048 * 1024), "{report}");
}

#[test]
fn windows_are_copied_as_far_as_a_run_reaches() {
    for (channels, side, copy) in [(3, 7, "bf16[32, 224, 112, 24]"), (64, 3, "bf16[32, 224, 224, 64]")] {
        let report = generated(|g| {
            let (x, w) =
                (g.input("x", BF16, [32, channels, 224, 224]), g.weight("w", BF16, [64, channels, side, side]));
            [x.conv(w, None, Conv::new().stride(2).padding(side / 2)).permute([0, 2, 3, 1])]
        });
        assert!(!computes_operands(&report), "{report}");
        assert_eq!((report.launches, stores(&report, copy)), (2, 1), "{report}");
    }
}

#[test]
fn the_gradient_of_a_filter_copies_its_windows_alike() {
    let report = generated(|g| {
        let w = g.input("w", BF16, [64, 3, 7, 7]);
        let y = g.input("x", BF16, [32, 3, 224, 224]).conv(w, None, Conv::new().stride(2).padding(3));
        [y.permute([0, 2, 3, 1]).vjp([w], g.input("dy", BF16, [32, 112, 112, 64]))[0]]
    });
    assert!(!computes_operands(&report) && stores(&report, "bf16[32, 224, 112, 24]") == 1, "{report}");
}

#[test]
fn without_fusion_unaligned_operands_are_loaded_element_by_element() {
    let g = graph(|g| [g.input("a", BF16, [4096, 4099]).matmul(g.input("b", BF16, [4096, 4099]).t())]);
    assert!(computes_operands(&explain_with(&g, |options| (options.libraries, options.fuse) = (false, false))));
}

#[test]
fn rows_of_a_symbolic_length_stay_as_they_are() {
    let report = generated(|g| {
        let k = g.size("k");
        [g.input("a", BF16, (4096, k)).matmul(g.input("b", BF16, (4096, k)).t())]
    });
    assert_eq!((report.launches, report.arena_bytes), (1, 0));
}
