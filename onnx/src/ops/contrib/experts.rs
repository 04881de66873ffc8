//! Mixtures of experts. Each token's matrices are gathered, which the compiler makes a grouped matmul.

use symfuse_compiler::error::{Error, Result};
use symfuse_compiler::graph::Tensor;

use super::weights::{bits, dequantised};
use crate::node::Node;
use crate::ops::{ensure, wide};
use crate::sub_byte::unpacked;

/// One layer of all the experts.
#[derive(Clone, Copy)]
struct Layer<'g> {
    /// `[experts, outputs, inputs]`.
    weights: Tensor<'g>,
    bias: Option<Tensor<'g>>,
}

pub fn plain<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let layer = |at: usize| Ok::<_, Error>(Layer { weights: n.x(at)?, bias: n.optional(at + 1)? });
    mixture(n, layer(2)?, layer(4)?, n.has(6).then(|| layer(6)).transpose()?)
}

pub fn quantised<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    n.accept(&["accuracy_level", "block_size"]);
    n.choice("quant_type", &["int"]);
    let ambiguous = "onnxruntime's providers each read such a QMoE in their own way";
    ensure(n.int("weights_prepacked", -1) == 0, format!("weights_prepacked must be 0: {ambiguous}"))?;
    ensure(n.flag("normalize_routing_weights", false), format!("normalize_routing_weights must be 1: {ambiguous}"))?;
    let bits = bits(n, "expert_weight_bits")?;
    let layer = |number: usize| {
        let at = 2 + 3 * number;
        let (codes, scales, zeros) = (unpacked(n.x(at)?, bits), n.x(at + 1)?, n.optional(11 + number)?);
        ensure(scales.rank() == 3 || zeros.is_none(), "zero points are supported only for blocks of a row")?;
        let scales = if scales.rank() == 2 { scales.unsqueeze(-1) } else { scales };
        let spread = |part: Tensor<'g>| part.repeat(-1, codes.dim(-1) / part.dim(-1));
        let weights = dequantised(codes, bits, scales.cast(n.x(0)?.dtype()), zeros, spread);
        Ok::<_, Error>(Layer { weights, bias: n.optional(at + 2)? })
    };
    mixture(n, layer(0)?, layer(1)?, n.has(8).then(|| layer(2)).transpose()?)
}

/// `gate` is activated, and multiplied by `up` if there is one.
fn mixture<'g>(n: &Node<'_, 'g>, gate: Layer<'g>, down: Layer<'g>, up: Option<Layer<'g>>) -> Result<Tensor<'g>> {
    ensure(!n.flag("use_sparse_mixer", false), "use_sparse_mixer is not supported")?;
    let [given, logits] = n.xs()?;
    let x = given.reshape((-1, given.dim(-1)));
    let [shares, choices] = wide(logits).softmax(-1).top_k(n.int("k", 1), -1);
    let shares = if n.flag("normalize_routing_weights", false) { shares / shares.sum_keepdims(-1) } else { shares };
    let apply = |equation: &str, x: Tensor<'g>, layer: Layer<'g>| {
        let y = wide(n.g.einsum(equation, [x, layer.weights.take(choices, 0)]));
        layer.bias.map_or(y, |bias| y + wide(bias.take(choices, 0)))
    };
    let widened = |layer| apply("td,tkfd->tkf", x, layer);
    let hidden = activated(n, widened(gate), up.map(widened))?.cast(x.dtype());
    Ok((apply("tkf,tkdf->tkd", hidden, down) * shares.unsqueeze(-1)).sum(1).cast(x.dtype()).reshape(given.shape()))
}

fn activated<'g>(n: &Node<'_, 'g>, gate: Tensor<'g>, up: Option<Tensor<'g>>) -> Result<Tensor<'g>> {
    let (alpha, beta) = (n.float("activation_alpha", 1.0), n.float("activation_beta", 0.0));
    let (fusion, limit) = (n.int("swiglu_fusion", 0), n.float("swiglu_limit", f32::INFINITY));
    let plain = match n.choice("activation_type", &["relu", "gelu", "silu", "identity", "swiglu"]) {
        "relu" => gate.relu(),
        "gelu" => gate.gelu_tanh(),
        "silu" => gate.silu(),
        "identity" => gate,
        _ => {
            let [tokens, choices, width] = gate.dims();
            let [gate, up] = match (fusion, up) {
                (0, Some(up)) => [gate, up],
                (1, None) => [0, 1].map(|at| gate.reshape((tokens, choices, width / 2, 2)).at(3, at)),
                (2, None) => [0, 1].map(|at| gate.reshape((tokens, choices, 2, width / 2)).at(2, at)),
                _ => return Err(Error::new("swiglu needs either a third matrix or a swiglu_fusion of 1 or 2")),
            };
            let gate = gate.minimum(limit);
            return Ok(gate * (gate * alpha).sigmoid() * (up.clip(-limit, limit) + beta));
        }
    };
    Ok(up.map_or(plain, |up| plain * up))
}
