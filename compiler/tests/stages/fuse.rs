use symfuse_compiler::dtype::DType::*;
use symfuse_compiler::graph::{Conv, Pool, Tensor};
use symfuse_compiler::{Explanation, StepReport};

use crate::{explain, explain_with, graph};

#[test]
fn a_norm_and_its_residual_are_one_kernel_with_two_outputs() {
    let report = explain(|g| {
        let shape = (g.size("batch"), g.size("length"), 768);
        let h = g.input("x", BF16, shape) + g.input("r", BF16, shape);
        [h, h.layer_norm(g.weight("w", BF16, [768]), g.weight("b", BF16, [768]), 1e-5)]
    });
    assert_eq!((report.launches, report.arena_bytes), (1, 0));
}

#[test]
fn softmax_is_one_kernel_along_any_axis() {
    for axis in 0..3 {
        assert_eq!(explain(|g| [g.input("x", F32, [40, 50, 60]).softmax(axis)]).launches, 1, "axis {axis}");
    }
}

#[test]
fn sibling_reductions_share_a_pass() {
    let report = explain(|g| {
        let x = g.input("x", F32, [4096, 1024]);
        [x.sum(1), x.max(1), x.square().mean(1)]
    });
    assert_eq!(report.launches, 1);
}

#[test]
fn reductions_along_different_axes_stay_apart() {
    let report = explain(|g| {
        let x = g.input("x", F32, [64, 64]);
        [x.sum(0), x.sum(1)]
    });
    assert_eq!(report.launches, 2);
}

#[test]
fn one_long_row_is_split_rather_than_left_to_one_block() {
    let report = explain(|g| {
        let x = g.input("x", F32, [1 << 26]);
        [x / x.sum(..)]
    });
    assert_eq!(report.launches, 3);
    assert!(report.boundaries[0].reason.ends_with("would be slower"), "{report}");
}

#[test]
fn few_long_rows_whose_elements_lie_apart_are_split_too() {
    for groups in [8, 32] {
        let report = explain(|g| {
            let image = g.input("x", F16, [2, 300, 212, 32]).permute([0, 3, 1, 2]);
            [image.tanh().group_norm(groups, None, None, 1e-5).permute([0, 2, 3, 1])]
        });
        let blocks = |step: &StepReport| step.extent.split(' ').next().unwrap().parse::<u32>().unwrap();
        assert!(report.steps.iter().all(|step| step.bytes < 1 << 20 || blocks(step) >= 132), "{report}");
    }
}

#[test]
fn a_cross_entropy_and_its_gradient_read_the_logits_in_one_kernel() {
    let report = explain(|g| {
        let logits = g.input("logits", BF16, [8192, 50257]);
        let loss = logits.cast(F32).cross_entropy(g.input("labels", I64, [8192]));
        [loss.grad(logits), loss]
    });
    assert_eq!(report.launches, 2, "{report}");
}

#[test]
fn a_sequence_keeps_its_features_last_after_a_grouped_convolution() {
    let report = explain(|g| {
        let x = g.input("x", F16, [8, 250, 768]);
        let positions = x.t().conv(g.weight("w", F16, [768, 48, 65]), None, Conv::new().padding(32).groups(16));
        let h = (x + positions.gelu().t()).layer_norm(None, None, 1e-5);
        [h + h.linear(g.weight("v", F16, [768, 768]), None)]
    });
    assert!(!report.to_string().contains("[8, 768, 250]"), "{report}");
}

fn direct_convolutions(report: &Explanation) -> usize {
    report.sources.iter().filter(|source| source.text.contains("// A direct convolution")).count()
}

#[test]
fn narrow_groups_are_direct_straight_after_other_convolutions() {
    let report = explain(|g| {
        let x = g.input("x", F16, [16, 28, 28, 64]).permute([0, 3, 1, 2]);
        let y = [64, 8, 8, 1].into_iter().enumerate().fold(x, |x, (layer, inputs)| {
            let w = g.weight(format!("w{layer}"), F16, [64, inputs, 3, 3]);
            x.conv(w, None, Conv::new().groups(64 / inputs).padding(1))
        });
        [y.permute([0, 2, 3, 1])]
    });
    assert_eq!((report.launches, report.sources.len(), direct_convolutions(&report)), (4, 3, 2), "{report}");
}

#[test]
fn the_gradients_of_a_depthwise_convolution_stay_direct_after_a_relu() {
    let report = explain(|g| {
        let (x, w) = (g.input("x", BF16, [16, 28, 28, 64]), g.input("w", BF16, [64, 1, 5, 5]));
        let y = x.permute([0, 3, 1, 2]).conv(w, None, Conv::new().groups(64).padding(2));
        let gradients = y.relu().sin().sum(..).grads([x, w]);
        [gradients[0], gradients[1]]
    });
    assert_eq!(direct_convolutions(&report), 3, "{report}");
}

#[test]
fn the_gradient_of_a_pool_never_stores_its_windows() {
    let report = explain(|g| {
        let x = g.input("x", F32, [16, 14, 14, 64]);
        let options = Conv::new().stride(2).padding(1);
        let y = x.permute([0, 3, 1, 2]).conv_transpose(g.weight("w", F32, [64, 64, 4, 4]), None, options);
        [y.max_pool(Pool::new(5).stride(1).padding(2)).sin().sum(..).grad(x)]
    });
    assert!(report.arena_bytes < 8 * 4 * 16 * 28 * 28 * 64, "{report}");
}

#[test]
fn quantised_projections_of_one_token_share_a_launch_and_those_of_many_make_no_copy() {
    for (tokens, matmuls, copied_rows) in [(1, 1, 1536), (100, 3, 0)] {
        let report = explain(|g| {
            let x = g.input("x", BF16, [tokens, 2048]);
            let projections = [("q", 1024), ("k", 256), ("v", 256)].map(|(name, rows)| {
                let scales = g.weight(format!("{name}.scales"), BF16, [rows, 1]);
                x.linear(g.weight(name, I8, [rows, 2048]).cast(BF16) * scales, None)
            });
            [g.concat(projections, 1).cumsum(1)]
        });
        let found = report.steps.iter().filter(|step| step.flops >= 2 * 256 * 2048).count();
        assert_eq!((found, report.folded_bytes), (matmuls, copied_rows * (2048 + 2)), "{report}");
    }
}

#[test]
fn a_sequence_keeps_its_features_last_when_its_tokens_are_mixed() {
    let report = explain(|g| {
        let x = g.input("x", F16, [32, 192, 512]).linear(g.weight("u", F16, [512, 512]), None);
        let mixed = x.t().linear(g.weight("w", F16, [192, 192]), g.weight("b", F16, [192])).t();
        [(x + mixed).layer_norm(None, None, 1e-5).linear(g.weight("v", F16, [512, 512]), None)]
    });
    assert!(!report.boundaries.iter().any(|it| it.reason.ends_with("would be slower")), "{report}");
}

#[test]
fn a_small_product_takes_its_epilogue_through_a_transpose() {
    let report = explain(|g| {
        let y = g.input("x", F32, [32, 64]).linear(g.weight("w", F32, [48, 64]), g.weight("b", F32, [48]));
        [y.gelu().t() + g.input("r", F32, [48, 32])]
    });
    assert_eq!((report.launches, report.arena_bytes), (1, 0));
}

#[test]
fn the_library_takes_batched_and_transposed_operands_without_a_copy() {
    let g =
        graph(|g| [g.input("a", F64, [8, 512, 256]).t().matmul(g.input("b", F64, [8, 640, 512]).slice(1, 128..).t())]);
    let report = explain_with(&g, |_| ());
    assert_eq!((report.launches, report.kernels, report.arena_bytes), (1, 0, 0));
    assert_eq!(explain_with(&g, |options| options.libraries = false).kernels, 1);
}

#[test]
fn a_read_of_other_threads_elements_is_a_boundary() {
    let report = explain(|g| {
        let y = g.input("x", F32, [1 << 20]).exp();
        [y, y.flip(0) + 1.0]
    });
    assert_eq!(report.launches, 2);
    let boundary = &report.boundaries[0];
    assert_eq!(boundary.reason, format!("{} needs elements of it that other threads compute", boundary.reader.op));
    assert!(report.to_string().contains("help: reduce along the same axis"), "{report}");
}

#[test]
fn fusion_can_be_turned_off() {
    let g = graph(|g| [g.input("x", F32, [100]).exp().sin().sum(0)]);
    assert_eq!(explain_with(&g, |_| ()).launches, 1);
    assert_eq!(explain_with(&g, |options| options.fuse = false).launches, 3);
}

#[test]
fn like_layers_share_their_kernels() {
    let report = explain(|g| {
        let layer = |h, at| Tensor::matmul(h, g.weight(format!("w{at}"), F32, [64, 64])).tanh();
        [(0..10).fold(g.input("x", F32, [8, 64]), layer)]
    });
    assert_eq!((report.launches, report.kernels), (10, 1));
}

#[test]
fn a_concat_is_allocated_once_though_one_kernel_writes_two_of_its_slices() {
    let report = explain(|g| {
        let [q, k, v, dy] = ["q", "k", "v", "dy"].map(|name| g.input(name, BF16, [64, 256, 64]));
        let gradients = g.stack(q.attention(k, v).vjp([q, k, v], dy), 0);
        [gradients.reshape([3 * 64 * 256, 64]).matmul(g.input("w", BF16, [64, 8]))]
    });
    let piece_bytes = 64 * 256 * 64 * 2;
    assert!(report.arena_bytes < 5 * piece_bytes, "{report}");
}
