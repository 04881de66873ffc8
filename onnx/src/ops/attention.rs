//! Attention, and the rotation of its queries and keys.

use symfuse_compiler::dtype::DType::{Bool, F32, I64};
use symfuse_compiler::error::{Error, Result};
use symfuse_compiler::graph::{Attention, Dim, Loop, Tensor};

use super::{along, ensure, operators, wide};
use crate::node::Node;

operators! {
    /// The softmax is in `F32` or wider, whatever `softmax_precision` says.
    "Attention" Product => |n| attention(n)?;
    "ai.onnx.preview.FlexAttention" Unfolded => |n| flex_attention(n)?;
    /// A loop over the tokens.
    "LinearAttention" => |n| linear_attention(n)?;
    "RotaryEmbedding" => |n| rotary_embedding(n)?;
}

/// `[batch, length, heads * width]` as `[batch, length, heads, width]`.
pub fn split_heads<'g>(x: Tensor<'g>, heads: Dim<'g>) -> Tensor<'g> {
    let [batch, length, hidden] = x.dims();
    x.reshape([batch, length, heads, hidden / heads])
}

/// `x` with each head along `axis` repeated, so that there are `heads`.
pub fn share_heads<'g>(x: Tensor<'g>, axis: usize, heads: Dim<'g>) -> Tensor<'g> {
    if x.dim(axis) == heads { x } else { x.repeat(axis, heads / x.dim(axis)) }
}

/// `q @ k.T * scale`, of `[batch, heads, length, width]`.
pub fn scores<'g>(q: Tensor<'g>, k: Tensor<'g>, scale: Option<f64>) -> Tensor<'g> {
    let product = wide(q).matmul(wide(share_heads(k, 1, q.dim(1))).t());
    match scale {
        Some(scale) => product * scale,
        None => product / q.graph().size_value(product.dtype(), q.dim(-1)).sqrt(),
    }
}

fn attention<'g>(n: &Node<'_, 'g>) -> Result<Vec<Tensor<'g>>> {
    n.accept(&["softmax_precision", "q_num_heads", "kv_num_heads"]);
    let packed = n.ty(0)?.1.len() == 3;
    let input = |at: usize, heads: &str, past: usize| {
        let x = n.x(at)?;
        let x = if packed { split_heads(x, n.g.dim(n.required(heads, Node::try_int)?)).transpose(1, 2) } else { x };
        Ok::<_, Error>(n.optional(past)?.map_or(x, |past| n.g.concat([past, x], 2)))
    };
    let q = input(0, "q_num_heads", usize::MAX)?;
    let k = input(1, "kv_num_heads", 4)?;
    let v = input(2, "kv_num_heads", 5)?;
    let softcap = n.float("softcap", 0.0);
    let shown = n.int("qk_matmul_output_mode", 0);
    let whole = softcap <= 0.0 && n.outputs() < 4;
    // Where the last query goes with the last key, being causal means what it does in the DSL.
    let causal = n.flag("is_causal", false);
    let native = causal && whole && !n.has(6) && n.ty(1)?.1.get(if packed { 1 } else { 2 }) == Some(&q.dim(2));
    let masks = Masks::new(n, q.dim(2), k.dim(2), causal && !native)?;
    let merged = |y: Tensor<'g>| if packed { y.transpose(1, 2).flatten_axes(2, 3) } else { y };

    if whole {
        let mut options = if q.dim(1) == k.dim(1) { Attention::new() } else { Attention::new().grouped() };
        options = n.try_float("scale").map_or(options, |scale| options.scale(scale));
        options = if native { options.causal() } else { options };
        options = match masks {
            Masks { keep: Some(keep), bias: Some(bias) } => options.mask(keep.select(bias, f64::NEG_INFINITY)),
            Masks { keep, bias } => keep.or(bias).map_or(options, |mask| options.mask(mask)),
        };
        return Ok(vec![merged(q.attention_with(k, v, options)), k, v]);
    }
    let plain = scores(q, k, n.try_float("scale"));
    let capped = if softcap > 0.0 { (plain / softcap).tanh() * softcap } else { plain };
    let biased = masks.bias.map_or(capped, |bias| capped + bias.cast(capped.dtype()));
    let masked = masks.keep.map_or(biased, |keep| keep.select(biased, f64::NEG_INFINITY));
    let weights = masked.max(-1).unsqueeze(-1).eq(f64::NEG_INFINITY).select(0, masked.softmax(-1));
    let shown = usize::try_from(shown).ok().and_then(|shown| [plain, capped, masked, weights].get(shown).copied());
    let shown = shown.ok_or_else(|| Error::new("qk_matmul_output_mode must be from 0 to 3"))?;
    let y = weights.matmul(share_heads(v, 1, q.dim(1)).cast(weights.dtype())).cast(v.dtype());
    Ok(vec![merged(y), k, v, shown.cast(q.dtype())])
}

/// What is done to the scores of an `Attention`. Each broadcasts to `[batch, heads, queries, keys]`.
#[derive(Clone, Copy)]
struct Masks<'g> {
    keep: Option<Tensor<'g>>,
    bias: Option<Tensor<'g>>,
}

impl<'g> Masks<'g> {
    fn new(n: &Node<'_, 'g>, queries: Dim<'g>, keys: Dim<'g>, causal: bool) -> Result<Self> {
        let mut keep = Vec::new();
        let mut bias = None;
        if n.has(3) {
            // It is never narrowed, since the least `F32` would become -inf. Keys beyond its end are masked.
            let mask = n.value(3)?.tensor(n.g)?;
            let missing = if mask.dim(-1) == 1 && n.opset() < 24 { n.g.dim(0) } else { (keys - mask.dim(-1)).max(0) };
            let fitted = |value: f64| match missing.as_constant() {
                Some(0) => mask,
                _ => mask.pad_with(-1, 0, missing, value).narrow(-1, 0, keys),
            };
            if mask.dtype() == Bool { keep.push(fitted(0.0)) } else { bias = Some(fitted(f64::NEG_INFINITY)) }
        }
        let key = n.g.arange(keys);
        let lengths = n.optional(6)?.map(|lengths| along(lengths, 0, 4));
        keep.extend(lengths.map(|lengths| key.lt(lengths)));
        // How far each key lies behind the query, which follows the cached keys.
        let cached = match lengths {
            Some(lengths) => lengths - n.g.size_value(I64, queries),
            None => n.g.size_value(I64, n.optional(4)?.map_or(n.g.dim(0), |past| past.dim(2))),
        };
        let behind = n.g.arange(queries).unsqueeze(1) + cached - key;
        let [left, right] = ["left_window_size", "right_window_size"].map(|name| n.int(name, -1));
        keep.extend(causal.then(|| behind.ge(0)));
        keep.extend((left >= 0).then(|| behind.le(left)));
        keep.extend((right >= 0).then(|| behind.ge(-right)));
        Ok(Masks { keep: keep.into_iter().reduce(|a, b| a & b), bias })
    }
}

fn flex_attention<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let [q, k, v] = n.xs()?;
    let modified = |name: &str, x: Tensor<'g>| {
        let Some(graph) = n.graph(name) else { return Ok(x) };
        let outputs = n.scope.inner()?.subgraph(graph, vec![x.into()])?;
        outputs.first().ok_or_else(|| Error::new(format!("{name} has no output")))?.tensor(n.g)
    };
    let scores = scores(q, k, n.try_float("scale"));
    let scores = scores.cast(n.dtype("softmax_precision")?.unwrap_or(scores.dtype()));
    let weights = modified("prob_mod", modified("score_mod", scores)?.softmax(-1))?;
    Ok(weights.matmul(share_heads(v, 1, q.dim(1)).cast(weights.dtype())).cast(v.dtype()))
}

fn linear_attention<'g>(n: &Node<'_, 'g>) -> Result<Vec<Tensor<'g>>> {
    n.accept(&["chunk_size"]);
    let heads = |name| n.required(name, Node::try_int).map(|heads| n.g.dim(heads));
    let q_heads = heads("q_num_heads")?;
    let k_heads = heads("kv_num_heads")?;
    let v_heads = n.try_int("v_num_heads").filter(|&heads| heads > 0).map_or(k_heads, |heads| n.g.dim(heads));
    let rule = n.choice("update_rule", &["gated_delta", "linear", "gated", "delta"]);
    let [q, k, v] = n.xs()?;
    let dtype = q.dtype();
    let past = n.optional(3)?;
    let q = share_heads(split_heads(q.cast(F32), q_heads), 2, q_heads.max(v_heads));
    let k = share_heads(split_heads(k.cast(F32), k_heads), 2, v_heads);
    let v = split_heads(v.cast(F32), v_heads);
    let decay =
        rule.starts_with("gated").then(|| n.x(4)).transpose()?.map(|it| split_heads(it.cast(F32), v_heads).exp());
    let beta = rule.ends_with("delta").then(|| n.x(5)).transpose()?.map(|it| it.cast(F32).unsqueeze(-1));
    let first = past.map_or(n.g.zeros(F32, [q.dim(0), v_heads, k.dim(3), v.dim(3)]), |past| past.cast(F32));

    // The state is `[batch, heads, key width, value width]`.
    let read = |state: Tensor<'g>, with: Tensor<'g>| (state * with.unsqueeze(-1)).sum(-2);
    let mut results = n.g.repeat(Loop::over_slices(), |step| {
        let before = step.carry(first);
        let [q, k, v] = [q, k, v].map(|x| step.each(x, 1));
        let state = decay.map_or(before, |decay| before * step.each(decay, 1).unsqueeze(-1));
        let v = beta.map_or(v, |beta| step.each(beta, 1) * (v - read(state, k)));
        let state = state + k.unsqueeze(-1) * v.unsqueeze(-2);
        step.next(before, state);
        let mut results = vec![step.collect(read(share_heads(state, 1, q.dim(1)), q), 1), step.last(before)];
        results.extend((n.outputs() > 2).then(|| step.collect(state, 1)));
        results
    });
    let y = results.remove(0).flatten_axes(2, 3);
    let y = match n.float("scale", 0.0) {
        0.0 => y / n.g.size_value(F32, k.dim(3)).sqrt(),
        scale => y * scale,
    };
    let states = results.into_iter().map(|state| state.cast(past.map_or(dtype, Tensor::dtype)));
    Ok([y.cast(dtype)].into_iter().chain(states).collect())
}

fn rotary_embedding<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let [given, cos, sin] = n.xs()?;
    let heads = n.int("num_heads", 0);
    ensure(given.rank() == 4 || heads > 0, "RotaryEmbedding needs num_heads for an input of three axes")?;
    let (x, head_axis) = if given.rank() == 4 { (given, 1) } else { (split_heads(given, n.g.dim(heads)), 2) };
    let positions = n.optional(3)?;
    let [cos, sin] = [cos, sin].map(|it| positions.map_or(it, |at| it.take(at, 0)).unsqueeze(head_axis));
    let width =
        Some(n.int("rotary_embedding_dim", 0)).filter(|&width| width > 0).map_or(x.dim(3), |width| n.g.dim(width));
    Ok(rotated(x, cos, sin, width, n.flag("interleaved", false)).reshape(given.shape()))
}

/// `x`, of four axes, with the first `width` along the last turned in pairs. These are neighbours, or half of `width` apart.
pub fn rotated<'g>(
    x: Tensor<'g>,
    cos: Tensor<'g>,
    sin: Tensor<'g>,
    width: Dim<'g>,
    is_interleaved: bool,
) -> Tensor<'g> {
    let (g, cos, sin) = (x.graph(), wide(cos), wide(sin));
    // The two of a pair lie along `pair`.
    let (pair, pairs) = if is_interleaved { (4, [width / 2, g.dim(2)]) } else { (3, [g.dim(2), width / 2]) };
    let paired = wide(x).narrow(3, 0, width).reshape([x.dim(0), x.dim(1), x.dim(2), pairs[0], pairs[1]]);
    let real = paired.at(pair, 0);
    let imaginary = paired.at(pair, 1);
    let turned =
        g.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], pair).flatten_axes(3, 4).cast(x.dtype());
    if width == x.dim(3) { turned } else { g.concat([turned, x.slice(3, width..)], 3) }
}
