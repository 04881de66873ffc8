//! onnxruntime's own operators, as far as language models use them. That runtime's behaviour is their definition.

mod attention;
mod experts;
mod weights;

use symfuse_compiler::dtype::DType::{F32, I32};
use symfuse_compiler::error::Result;
use symfuse_compiler::graph::Tensor;

use super::{ensure, matmul, norm, operators, wide, widely};
use crate::node::Node;

operators! {
    /// Of 2, 4 or 8 bits, and not `weight_prepacked`. The input is never quantised, whatever `accuracy_level` allows.
    "com.microsoft.MatMulNBits" Product => |n| weights::matmul_n_bits(n)?;
    "com.microsoft.MatMulBnb4" Product => |n| weights::matmul_bnb4(n)?;
    "com.microsoft.GatherBlockQuantized" => |n| weights::gather(n)?;
    /// Not `use_sparse_mixer`.
    "com.microsoft.MoE" Product => |n| experts::plain(n)?;
    /// Integers of 2, 4 or 8 bits, with `weights_prepacked` 0 and `normalize_routing_weights` 1.
    "com.microsoft.QMoE" Product => |n| experts::quantised(n)?;

    /// Not a quantised or window-sized cache, `query_seqlens` or `qk_output`.
    "com.microsoft.GroupQueryAttention" Product => |n| attention::group_query(n)?;
    /// Not a cache that is shared between the past and the present, nor for beams.
    "com.microsoft.MultiHeadAttention" Product => |n| attention::multi_head(n)?;
    /// As `MultiHeadAttention`, and not `do_rotary`.
    "com.microsoft.Attention" Product => |n| attention::projecting(n)?;
    "com.microsoft.RotaryEmbedding" => |n| attention::rotary_embedding(n)?;

    "SimplifiedLayerNormalization" => |n| norm::rms_norm(n)?;
    "com.microsoft.SkipLayerNormalization" => |n| skip_norm(n, true)?;
    "com.microsoft.SkipSimplifiedLayerNormalization" => |n| skip_norm(n, false)?;
    "com.microsoft.EmbedLayerNormalization" => |n| embed(n)?;

    "com.microsoft.Gelu" => |n| n.x(0)?.gelu();
    "com.microsoft.BiasGelu" => |n| with_bias(n, Tensor::gelu)?;
    "com.microsoft.FastGelu" => |n| with_bias(n, Tensor::gelu_tanh)?;
    "com.microsoft.QuickGelu" => |n| widely(n.x(0)?, |x| x * (x * n.float("alpha", 1.702)).sigmoid());
    /// Not `transBatchA` or `transBatchB`.
    "com.microsoft.FusedMatMul" Product => |n| fused_matmul(n)?;
}

fn with_bias<'g>(n: &Node<'_, 'g>, activate: fn(Tensor<'g>) -> Tensor<'g>) -> Result<Tensor<'g>> {
    let bias = n.optional(1)?;
    Ok(widely(n.x(0)?, |x| activate(bias.map_or(x, |bias| x + wide(bias)))))
}

/// A norm of the sum of an input, a skip connection and a bias. Then its statistics, and that sum.
fn skip_norm<'g>(n: &Node<'_, 'g>, is_centred: bool) -> Result<Vec<Tensor<'g>>> {
    let [x, skip, weight] = n.xs()?;
    let shift = if is_centred { n.optional(3)? } else { None };
    let bias = n.optional(3 + usize::from(is_centred))?;
    let sum = bias.into_iter().fold(wide(x) + wide(skip), |sum, bias| sum + wide(bias));
    let mean = sum.mean_keepdims(-1);
    let centred = if is_centred { sum - mean } else { sum };
    let factor = (centred.square().mean_keepdims(-1) + n.float("epsilon", 1e-12)).rsqrt();
    let y = shift.into_iter().fold(centred * factor * wide(weight), |y, shift| y + wide(shift));
    Ok(vec![y.cast(x.dtype()), mean.cast(F32), factor.cast(F32), sum.cast(x.dtype())])
}

/// BERT's embeddings, the length of each sequence, and the embeddings before their norm.
fn embed<'g>(n: &Node<'_, 'g>) -> Result<Vec<Tensor<'g>>> {
    n.accept(&["mask_index_type"]);
    let (ids, words) = (n.x(0)?, n.x(2)?);
    let positions = n.optional(8)?.unwrap_or_else(|| n.g.arange(ids.dim(1)));
    let mut sum = wide(words.take(ids, 0)) + wide(n.x(3)?.take(positions, 0));
    if let Some(segments) = n.optional(1)? {
        sum += wide(n.x(4)?.take(segments, 0));
    }
    let y = sum.layer_norm(wide(n.x(5)?), wide(n.x(6)?), n.float("epsilon", 1e-12));
    let lengths = n.optional(7)?.map_or(n.g.zeros(I32, [ids.dim(0)]), |mask| mask.eq(1).cast(I32).sum(1).cast(I32));
    Ok(vec![y.cast(words.dtype()), lengths, sum.cast(words.dtype())])
}

fn fused_matmul<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let turns_batch = n.flag("transBatchA", false) | n.flag("transBatchB", false);
    ensure(!turns_batch, "transBatchA and transBatchB of FusedMatMul are not supported")?;
    let [a, b] = n.xs()?;
    let [a, b] =
        [(a, "transA"), (b, "transB")].map(|(x, name)| if n.flag(name, false) && x.rank() > 1 { x.t() } else { x });
    Ok((matmul::matmul(n, wide(a), wide(b)) * n.float("alpha", 1.0)).cast(a.dtype()))
}
