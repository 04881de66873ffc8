//! What backward passes are made of, and the memory that they need.

use symfuse_compiler::differentiate::differentiate;
use symfuse_compiler::dtype::DType::*;
use symfuse_compiler::graph::{Attention, Conv, Graph, Loop, Pool, Tensor};
use symfuse_compiler::options::Options;

use super::{compiled, explain, graph};

/// The nodes of the backward pass of `f`, and of what it needs of the forward pass.
fn backward<const N: usize>(shape: [usize; N], f: impl Fn(Tensor<'_>) -> Tensor<'_>) -> String {
    let g = graph(|g| {
        let x = g.input("x", F32, shape);
        let y = f(x);
        [y.vjp([x], g.input("dy", y.dtype(), y.shape()))[0]]
    });
    differentiate(&g.core().unwrap()).unwrap().to_string()
}

#[track_caller]
fn assert_counts<const N: usize>(nodes: &str, counts: [(&str, usize); N]) {
    assert_eq!(counts.map(|(kind, _)| (kind, nodes.matches(&format!("= {kind}")).count())), counts, "{nodes}");
}

#[test]
fn a_graph_without_a_derivative_has_no_marks() {
    let g = graph(|g| {
        let x = g.input("x", F32, [4, 8]);
        [x.sigmoid().layer_norm(None, None, 1e-5).stop_gradient().with_gradient([x], |dy| [dy]).recomputed_from([x])]
    });
    assert!(!g.core().unwrap().has_derivatives());
}

#[test]
fn views_are_transposed_without_scatters() {
    let heads = backward([2, 5, 24], |x| {
        let [q, k, v] = x.chunk(-1).map(|part| part.reshape([2, 5, 2, 4]).transpose(1, 2));
        q * k * v
    });
    assert_counts(&heads, [("concat", 1), ("add", 0), ("scatter", 0), ("sum", 0)]);
    assert!(!heads.contains(" if "), "{heads}");
    let pooled = backward([1, 2, 9, 9], |x| x.avg_pool(Pool::new(3).stride(2).padding(1)));
    assert_counts(&pooled, [("scatter", 0)]);
    assert!(pooled.contains("f32[1, 2, 9, 9, 2, 2]"), "each element is in at most two windows each way:\n{pooled}");
    let convolved = backward([1, 2, 9, 9], |x| {
        x.conv(x.graph().weight("w", F32, [4, 2, 3, 3]), None, Conv::new().stride(2).padding(1))
    });
    assert_counts(&convolved, [("scatter", 0)]);
}

#[test]
fn softmaxes_and_norms_have_short_gradients_without_guards() {
    assert_counts(&backward([4, 8], |x| x.softmax(-1)), [("sum", 2), ("lt", 0), ("select", 0)]);
    assert_counts(&backward([4, 8], |x| x.layer_norm(None, None, 1e-5)), [("sum", 4), ("select", 0)]);
    assert_counts(&backward([4, 8], |x| x.gelu_tanh().silu().sigmoid()), [("select", 0)]);
    let entropy = backward([4, 8], |x| x.cross_entropy(x.graph().input("labels", I64, [4])));
    assert_counts(&entropy, [("scatter", 0), ("amax", 1), ("ne ", 0)]);
    let attention = backward([2, 6, 4], |x| {
        let x = x.layer_norm(None, None, 1e-5);
        x.attention_with(x, x, Attention::new().causal())
    });
    assert_counts(&attention, [("attention", 1), ("matmul", 5), ("ne ", 0)]);
}

#[test]
fn the_forward_loop_runs_once_and_stacks_only_what_is_needed() {
    let nodes = backward([3], |x| {
        let [h] = x.graph().repeat(10, |step| {
            let (h, idle) = (step.carry(x), step.carry(x.graph().zeros(F32, [7])));
            step.next(h, h.sin());
            step.next(idle, idle + 1.0);
            [step.last(h)]
        });
        h * h
    });
    assert_counts(&nodes, [("loop", 2)]);
    assert!(!nodes.contains("7]"), "{nodes}");
}

#[test]
fn a_recomputed_loop_keeps_about_twice_the_root_of_its_states() {
    const STATE: u64 = 4096;
    let states = |recompute: bool, named: bool| {
        let g = graph(|g| {
            let x = g.input("x", F32, [STATE / 4]);
            let trips = if named { g.size("n") } else { g.dim(10_000) };
            let [last] = g.repeat(Loop::times(trips).recompute(recompute), |step| {
                let h = step.carry(x);
                step.next(h, (h * x).sin());
                [step.last(h)]
            });
            [last.square().sum(..).grad(x)]
        });
        let sizes = named.then(|| ("n".into(), 10_000)).into_iter().collect();
        compiled(&g, &Options::default()).explain(&sizes).unwrap().arena_bytes / STATE
    };
    let counts = [states(false, false), states(true, false), states(true, true)];
    assert!(counts[0] >= 10_000 && counts[1] < 220 && counts[2] < 220, "{counts:?}");
}

#[test]
fn a_recomputed_block_keeps_only_its_input() {
    let arena = |recompute: bool| {
        let plan = explain(|g| {
            let x = g.input("x", F32, [512, 64]);
            let y = (0..8).fold(x, |h, layer| {
                let [up, down] = [("up", [64, 1024]), ("down", [1024, 64])]
                    .map(|(name, shape)| g.weight(format!("{name}{layer}"), F32, shape));
                let y = h + h.matmul(up).tanh().matmul(down);
                if recompute { y.recomputed_from([h]) } else { y }
            });
            [y.square().sum(..).grad(x)]
        });
        plan.arena_bytes
    };
    let (kept, recomputed) = (arena(false), arena(true));
    assert!(2 * recomputed < kept, "{recomputed} bytes against {kept}");
}

#[test]
fn no_sweep_recurses_on_depth_or_walks_a_shared_node_twice() {
    assert_counts(&backward([2], |x| (0..10_000).fold(x, |x, _| x.log())), [("div", 10_000)]);
    assert_counts(&backward([2], |x| (0..100).fold(x, |x, _| x + x)), [("add", 100)]);
}

#[test]
fn mistakes_are_explained() {
    let refused = |part: &str, build: &dyn for<'g> Fn(Tensor<'g>) -> Tensor<'g>| {
        let core = graph(|g| [build(g.input("x", F32, [3]))]).core();
        let error = core.and_then(|core| differentiate(&core)).unwrap_err().to_string();
        assert!(error.contains(part) && error.contains("differentiate.rs"), "{error}");
    };
    refused("needs a scalar, but this is f32[3]", &|x| x.exp().grad(x));
    refused("needs floats, but was given i32[3]", &|x| x.sum(..).grad(x.cast(I32)));
    refused("the cotangent of f32[3] cannot be f32[]", &|x| x.vjp([x], x.sum(..))[0]);
    refused("the number of tangents is 2", &|x| x.jvp([x], [x, x]));
    refused("the gradient of f32[3] cannot be f64[3]", &|x| x.with_gradient([x], |dy| [dy.cast(F64)]));
    refused("not linear in its cotangent", &|x| x.with_gradient([x], |dy| [dy.clip(0.0, 1.0)]).jvp([x], [x]));
    refused("a cotangent has no value outside", &|x| {
        let mut escaped = x;
        x.with_gradient([x], |dy| {
            escaped = dy;
            [dy]
        });
        escaped
    });
    let text = r#"(format: 1, outputs: ["y"], nodes: {"x": Input(F32, [3]), "y": WithGradient("x", "x", "x", "x")})"#;
    assert!(Graph::from_ron(text, "g.ron").unwrap_err().message.contains("is not the cotangent"));
}
