//! onnxruntime's spellings of attention. Queries, keys and values are `[batch, heads, length, width]` here.

use symfuse_compiler::dtype::DType::{F32, I64};
use symfuse_compiler::error::{Error, Result};
use symfuse_compiler::graph::{Attention, Dim, Tensor};

use crate::node::Node;
use crate::ops::attention::{rotated, scores, share_heads, split_heads};
use crate::ops::{along, ensure, wide};

fn heads<'g>(n: &Node<'_, 'g>, name: &str) -> Result<Dim<'g>> {
    let heads = n.required(name, Node::try_int)?;
    ensure(heads > 0, format!("{name} cannot be {heads}")).map(|()| n.g.dim(heads))
}

/// Of `[batch, length, heads * width]`.
fn by_heads<'g>(x: Tensor<'g>, heads: Dim<'g>) -> Tensor<'g> {
    split_heads(x, heads).transpose(1, 2)
}

fn merged(y: Tensor<'_>) -> Tensor<'_> {
    y.transpose(1, 2).flatten_axes(2, 3)
}

/// An input that is added to the scores. It is never narrowed, since the least `F32` would become -inf.
fn score_bias<'g>(n: &Node<'_, 'g>, at: usize) -> Result<Option<Tensor<'g>>> {
    n.has(at).then(|| n.value(at)?.tensor(n.g)).transpose()
}

/// A scale of 0 stands for the usual one.
fn scale(n: &Node<'_, '_>) -> Option<f64> {
    n.try_float("scale").filter(|&scale| scale != 0.0)
}

fn options<'g>(n: &Node<'_, 'g>) -> Attention<'g> {
    scale(n).map_or(Attention::new(), |scale| Attention::new().scale(scale))
}

pub fn rotary_embedding<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    n.accept(&["scale"]);
    ensure(!n.flag("is_packed_batching", false), "is_packed_batching is not supported")?;
    let [given, positions, cos, sin] = n.xs()?;
    let width = match n.int("rotary_embedding_dim", 0) {
        0 => cos.dim(1) * 2,
        width => n.g.dim(width),
    };
    let x = match (given.rank(), n.int("num_heads", 0)) {
        (4, _) => given,
        (_, 0) => by_heads(given, given.dim(-1) / width),
        (_, heads) => by_heads(given, n.g.dim(heads)),
    };
    // One number is the position of every sequence's first token.
    let positions =
        if positions.rank() < 2 { (positions.cast(I64) + n.g.arange(x.dim(2))).unsqueeze(0) } else { positions };
    let [cos, sin] = [cos, sin].map(|table| table.narrow(1, 0, width / 2).take(positions, 0).unsqueeze(1));
    let turned = rotated(x, cos, sin, width, n.flag("interleaved", false));
    Ok(if given.rank() == 4 { turned } else { merged(turned) })
}

/// Each sequence has its own length, and its new tokens follow its cached ones. A first prompt is padded on the right.
pub fn group_query<'g>(n: &Node<'_, 'g>) -> Result<Vec<Tensor<'g>>> {
    ensure(n.int("qk_output", 0) == 0, "qk_output of GroupQueryAttention is not supported")?;
    let (q_heads, k_heads) = (heads(n, "num_heads")?, heads(n, "kv_num_heads")?);
    let [mut q, mut k, v] = if n.has(1) {
        let [q, k, v] = n.xs()?;
        [by_heads(q, q_heads), by_heads(k, k_heads), by_heads(v, k_heads)]
    } else {
        let all = by_heads(n.x(0)?, q_heads + k_heads * 2);
        [all.narrow(1, 0, q_heads), all.narrow(1, q_heads, k_heads), all.narrow(1, q_heads + k_heads, k_heads)]
    };
    let lengths = n.x(5)?.cast(I64).reshape((-1, 1)) + 1;
    let cached = (lengths - n.g.size_value(I64, q.dim(2))).maximum(0);
    let positions = cached + n.g.arange(q.dim(2));

    let epsilon = n.float("qk_norm_epsilon", 1e-6);
    for (x, at, own) in [(&mut q, 14, "q_norm_epsilon"), (&mut k, 15, "k_norm_epsilon")] {
        let epsilon = n.try_float(own).unwrap_or(epsilon);
        *x = n.optional(at)?.map_or(*x, |weight| x.rms_norm(weight, epsilon));
    }
    let (tables, given) = (n.optional(7)?.zip(n.optional(8)?), n.optional(9)?);
    let is_interleaved = n.flag("rotary_interleaved", false);
    if n.flag("do_rotary", false) {
        let (cos, sin) = tables.ok_or_else(|| Error::new("do_rotary needs the tables of cosines and sines"))?;
        let [cos, sin] = [cos, sin].map(|table| table.take(given.unwrap_or(positions), 0).unsqueeze(1));
        [q, k] = [q, k].map(|x| rotated(x, cos, sin, cos.dim(-1) * 2, is_interleaved));
    }

    let total = n.size(6)?;
    let [k, v] = [appended(n.optional(3)?, k, cached, total), appended(n.optional(4)?, v, cached, total)];
    let key = n.g.arange(k.dim(2));
    let behind = positions.unsqueeze(1).unsqueeze(-1) - key;
    let window = n.int("local_window_size", -1);
    let mut seen = key.lt(along(lengths, 0, 3));
    seen = if n.flag("causal", true) { seen & behind.ge(0) } else { seen };
    seen = if window >= 0 { seen & behind.lt(window) } else { seen };
    let bias = score_bias(n, 10)?.map(|bias| bias.pad(-1, 0, (k.dim(2) - bias.dim(-1)).max(0)).narrow(-1, 0, k.dim(2)));

    let [y, total_score] = match n.float("softcap", 0.0) {
        0.0 => {
            let mask = bias.map_or(seen, |bias| seen.select(bias, f64::NEG_INFINITY));
            q.attention_with_logsumexp(k, v, options(n).mask(mask).grouped())
        }
        cap => {
            let capped = (scores(q, k, scale(n)) / cap).tanh() * cap;
            let masked = seen.select(bias.map_or(capped, |bias| capped + wide(bias)), f64::NEG_INFINITY);
            let weights = masked.max(-1).unsqueeze(-1).eq(f64::NEG_INFINITY).select(0, masked.softmax(-1));
            [weights.matmul(wide(share_heads(v, 1, q_heads))), masked.logsumexp(-1)]
        }
    };
    // A sink is one more key, whose value is zero.
    let is_smooth = n.int("smooth_softmax", 0) == 1;
    let sinks = n.optional(11)?.or_else(|| is_smooth.then(|| n.g.zeros(F32, [1])));
    let kept = sinks.map(|sinks| (total_score - sinks.cast(total_score.dtype()).unsqueeze(-1)).sigmoid().unsqueeze(-1));
    Ok(vec![merged(kept.map_or(y, |kept| wide(y) * kept).cast(v.dtype())), k, v])
}

/// A cache with room for `total` tokens: each sequence's `cached` ones from the `past`, its `new` ones, and then zeros.
fn appended<'g>(past: Option<Tensor<'g>>, new: Tensor<'g>, cached: Tensor<'g>, total: Dim<'g>) -> Tensor<'g> {
    let g = new.graph();
    let room = past.map_or(total, |past| total.max(past.dim(2)));
    let place = (g.arange(room) - cached).unsqueeze(1).unsqueeze(-1);
    let is_new = place.ge(0) & place.lt(g.size_value(I64, new.dim(2)));
    let added = is_new.select(new.take_along_axis(is_new.select(place, 0), 2), 0);
    past.map_or(added, |past| place.lt(0).select(past.pad(2, 0, room - past.dim(2)), added))
}

pub fn multi_head<'g>(n: &Node<'_, 'g>) -> Result<Vec<Tensor<'g>>> {
    let heads = heads(n, "num_heads")?;
    let unstacked = |x: Tensor<'g>, at: usize| x.at(3, at).transpose(1, 2);
    let split = |x: Tensor<'g>| if x.rank() == 4 { x } else { by_heads(x, heads) };
    let (q, k, v) = (n.x(0)?, n.optional(1)?, n.optional(2)?);
    // Keys and values that come by heads were projected earlier, and have their bias.
    let biased = if k.is_some_and(|k| k.rank() == 4) { 1 } else { 3 };
    let mut parts = match (k, v) {
        (None, _) => [0, 1, 2].map(|at| unstacked(q, at)),
        (Some(both), None) => [split(q), unstacked(both, 0), unstacked(both, 1)],
        (Some(k), Some(v)) => [q, k, v].map(split),
    };
    if let Some(bias) = n.optional(3)? {
        let mut start = n.g.dim(0);
        for part in &mut parts[..biased] {
            let width = part.dim(3);
            *part += bias.narrow(0, start, heads * width).reshape((heads, 1, width));
            start = start + heads * width;
        }
    }
    let [q, k, v] = parts;
    let [k, v] =
        [(n.optional(6)?, k), (n.optional(7)?, v)].map(|(past, x)| past.map_or(x, |past| n.g.concat([past, x], 2)));
    Ok(vec![padded_attention(n, [q, k, v], n.optional(4)?, score_bias(n, 5)?)?, k, v])
}

/// Attention that projects its own queries, keys and values.
pub fn projecting<'g>(n: &Node<'_, 'g>) -> Result<Vec<Tensor<'g>>> {
    let unsupported = n.flag("do_rotary", false) | n.flag("past_present_share_buffer", false);
    ensure(!unsupported, "do_rotary and past_present_share_buffer of Attention are not supported")?;
    let heads = heads(n, "num_heads")?;
    let all = n.x(0)?.linear(n.x(1)?.t(), n.optional(2)?);
    let widths = n.dims("qkv_hidden_sizes").unwrap_or_else(|| vec![all.dim(-1) / 3; 3]);
    let [q, k, v] = all.split(-1, widths)[..] else { return Err(Error::new("qkv_hidden_sizes must have three sizes")) };
    let [q, mut k, mut v] = [q, k, v].map(|x| by_heads(x, heads));
    if let Some(past) = n.optional(4)? {
        [k, v] = [n.g.concat([past.at(0, 0), k], 2), n.g.concat([past.at(0, 1), v], 2)];
    }
    let y = padded_attention(n, [q, k, v], n.optional(3)?, score_bias(n, 5)?)?;
    Ok(if n.outputs() > 1 { vec![y, n.g.stack([k, v], 0)] } else { vec![y] })
}

/// The scores of keys that are `padding` are lowered by a finite amount. It is a mask, or each sequence's end and perhaps its start.
fn padded_attention<'g>(
    n: &Node<'_, 'g>,
    [q, k, v]: [Tensor<'g>; 3],
    padding: Option<Tensor<'g>>,
    bias: Option<Tensor<'g>>,
) -> Result<Tensor<'g>> {
    let (batch, key) = (q.dim(0), n.g.arange(k.dim(2)));
    let bound = |bounds: Tensor<'g>, start: Dim<'g>| along(bounds.narrow(0, start, batch).cast(I64), 0, 4);
    let seen = padding.map(|padding| match padding.rank() {
        1 if padding.dim(0) == batch * 2 => Ok(key.lt(bound(padding, n.g.dim(0))) & key.ge(bound(padding, batch))),
        1 if padding.dim(0) == batch * 3 + 2 => Ok(key.lt(bound(padding, n.g.dim(0)))),
        1 => Ok(key.lt(along(padding.reshape([batch]).cast(I64), 0, 4))),
        2 => Ok(padding.gt(0).unsqueeze(1).unsqueeze(1)),
        3 => Ok(padding.gt(0).unsqueeze(1)),
        rank => Err(Error::new(format!("a padding mask of {rank} axes is not supported"))),
    });
    let filter = n.float("mask_filter_value", -10000.0);
    let lowered = seen.transpose()?.map(|seen| (!seen).cast(F32) * filter);
    let mask = [lowered, bias].into_iter().flatten().reduce(|lowered, bias| lowered + bias.cast(F32));
    let options = mask.map_or(options(n), |mask| options(n).mask(mask));
    Ok(merged(q.attention_with(k, v, if n.flag("unidirectional", false) { options.causal() } else { options })))
}
