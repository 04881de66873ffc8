//! The layers of neural networks.

use super::matmul::per_feature;
use super::normalise::affine;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::Tensor;
use crate::graph::args::Axis;
use crate::graph::expand::common_dtype;
use crate::graph::op::operations;
use crate::ir::{Kind, MaskedRow, Type, View};
use crate::scalar::Reducer;
use crate::size::Size;

operations! {
    impl Tensor {
        /// `exp(x)` divided by its sum along `axis`. A row that is all `-inf` gives NaN.
        Softmax: pub fn softmax(x: Tensor<'g>, axis: Axis = -1) {
            let axis = axis.of(&x.extents())?;
            x.widely("softmax", |x| {
                let e = (x - x.reduce(Reducer::Max, &[axis], true)).exp();
                e / e.sum_keepdims(axis)
            })
        }

        /// The logarithm of the softmax, accurate however near 0 or far from it.
        LogSoftmax: pub fn log_softmax(x: Tensor<'g>, axis: Axis = -1) {
            let axis = axis.of(&x.extents())?;
            x.widely("log_softmax", |x| {
                let shifted = x - x.reduce(Reducer::Max, &[axis], true).stop_gradient();
                shifted - log_partition(shifted, axis)
            })
        }

        /// `(x - mean) / sqrt(variance + eps) * weight + bias` along the last axis.
        LayerNorm: pub fn layer_norm(
            x: Tensor<'g>, weight: Option<Tensor<'g>> = None, bias: Option<Tensor<'g>> = None, eps: f64 = 1e-5,
        ) {
            let wide = x.widened("layer_norm")?;
            affine(x, unit_rms(wide, true, eps), weight, bias, along_features)
        }

        /// `x / sqrt(mean(x^2) + eps) * weight` along the last axis.
        RmsNorm: pub fn rms_norm(x: Tensor<'g>, weight: Option<Tensor<'g>> = None, eps: f64 = 1e-6) {
            affine(x, unit_rms(x.widened("rms_norm")?, false, eps), weight, None, along_features)
        }

        /// `softmax(q @ k.T * scale) @ v` over the last two axes, where `scale` is `1 / sqrt(width)` unless given. A
        /// `Bool` mask keeps the scores where it is true, and a float mask is added to them. With `causal` the last
        /// query sees every key, and each earlier query one fewer. A query that sees no key gives zeros. With
        /// `grouped`, the third axis from the end counts heads, and each head of `k` and `v` serves a run of heads of
        /// `q`. `factors`, such as `AttentionDropout`'s, multiply the probabilities. In Rust, `q.attention(k, v)` or
        /// `q.attention_with(k, v, options)`.
        Attention: fn new_attention(
            q: Tensor<'g>, k: Tensor<'g>, v: Tensor<'g>,
            mask: Option<Tensor<'g>> = None, causal: bool = false, scale: Option<f64> = None, grouped: bool = false,
            factors: Option<Tensor<'g>> = None,
        ) {
            Ok(attention([q, k, v], Attention { mask, causal, scale, grouped, factors })?[0])
        }

        /// Two results: `Attention`, and for each query the logarithm of the sum of the exponentials of its scores, or 0
        /// if it sees no key. With that, attentions over parts of the keys can be merged. In Rust,
        /// `q.attention_with_logsumexp(k, v, options)`.
        AttentionWithLogsumexp: fn new_attention_with_logsumexp(
            q: Tensor<'g>, k: Tensor<'g>, v: Tensor<'g>,
            mask: Option<Tensor<'g>> = None, causal: bool = false, scale: Option<f64> = None, grouped: bool = false,
            factors: Option<Tensor<'g>> = None,
        ) -> [Tensor<'g>; 2] {
            attention([q, k, v], Attention { mask, causal, scale, grouped, factors })
        }
    }
}

/// The options of [`Tensor::attention_with`], as in `Attention::new().mask(keep).causal()`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attention<'g> {
    mask: Option<Tensor<'g>>,
    causal: bool,
    scale: Option<f64>,
    grouped: bool,
    factors: Option<Tensor<'g>>,
}

impl<'g> Attention<'g> {
    /// Every query sees every key, and the scores are divided by the square root of the width.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps the scores where a `Bool` mask is true, or adds a float mask. It broadcasts to `[.., queries, keys]`.
    pub fn mask(self, mask: Tensor<'g>) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// Lets the last query see every key, and each earlier query one fewer.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// Multiplies the scores by `scale` instead of dividing them by the square root of the width.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Lets the keys and values have fewer heads than the queries, along the third axis from the end. Each then serves
    /// a run of the queries' heads, and is not copied.
    pub fn grouped(self) -> Self {
        Self { grouped: true, ..self }
    }

    /// Multiplies the probabilities by floats that broadcast to `[.., queries, keys]`, such as those of
    /// [`Graph::attention_dropout`](crate::graph::Graph::attention_dropout).
    pub fn factors(self, factors: Tensor<'g>) -> Self {
        Self { factors: Some(factors), ..self }
    }
}

impl<'g> Tensor<'g> {
    /// `softmax(self @ k.T / sqrt(width)) @ v`, where each is `[.., length, width]`.
    #[track_caller]
    pub fn attention(self, k: Tensor<'g>, v: Tensor<'g>) -> Tensor<'g> {
        self.attention_with(k, v, Attention::new())
    }

    /// [`attention_with`](Self::attention_with), and the log-sum-exp of each query's scores.
    #[track_caller]
    pub fn attention_with_logsumexp(self, k: Tensor<'g>, v: Tensor<'g>, options: Attention<'g>) -> [Tensor<'g>; 2] {
        let Attention { mask, causal, scale, grouped, factors } = options;
        self.new_attention_with_logsumexp(k, v, mask, causal, scale, grouped, factors)
    }

    /// [`attention`](Self::attention) with a mask, another scale or shared heads. A query that sees no key gives zeros.
    #[track_caller]
    pub fn attention_with(self, k: Tensor<'g>, v: Tensor<'g>, options: Attention<'g>) -> Tensor<'g> {
        let Attention { mask, causal, scale, grouped, factors } = options;
        self.new_attention(k, v, mask, causal, scale, grouped, factors)
    }
}

/// An attention's result, and the log-sum-exp of each query's scores.
fn attention<'g>([q, k, v]: [Tensor<'g>; 3], options: Attention<'g>) -> Result<[Tensor<'g>; 2]> {
    let Attention { mask, causal, scale, grouped, factors } = options;
    let g = q.graph;
    let dtype = common_dtype(&[q, k, v])?;
    if [q, k, v].iter().any(|x| x.rank() < 2) {
        let error = Error::new(format!("attention needs matrices, but was given {q:?}, {k:?} and {v:?}"));
        return Err(error.help("each must be [.., length, width]"));
    }
    let shared = if grouped { [share_heads(k, q)?, share_heads(v, q)?] } else { [k, v] };
    // With one query each, the heads that share keys become the rows of one product, which reads them once.
    let run = if grouped { single_queries(q, k, v) } else { 1 };
    let [k, v] = if run > 1 { [k, v] } else { shared };
    let wide = dtype.computed_as();
    let scores = as_heads(as_rows(q.widened("attention")?, run).matmul(k.cast(wide).t()), run);
    let mut scores = match scale {
        Some(scale) => scores * scale,
        None => scores / g.size_value(wide, Size::from(q.dim(-1)).maximum(&Size::ONE)).sqrt(),
    };
    if let Some(mask) = mask {
        let fitted = mask.broadcast_to(scores.extents());
        scores = match mask.dtype() {
            DType::Bool => fitted.select(scores, f64::NEG_INFINITY),
            other if other.is_float() => scores + fitted.cast(wide),
            _ => {
                let error = Error::new(format!("a mask must be bool or floats, but this is {mask:?}"));
                return Err(error.help("`cast` a mask of ones and zeros to Bool"));
            }
        };
    }
    if causal {
        let [queries, keys] = [q, k].map(|x| Size::from(x.dim(-2)));
        let lead = g.iota(&[&queries, &keys].into(), |index| &index[0] - &queries + &keys - &index[1]);
        scores = lead.ge(0).select(scores, f64::NEG_INFINITY);
    }
    let fitted = |factors: Tensor<'g>| match factors.dtype().is_float() {
        true => Ok(as_rows(factors.cast(wide).broadcast_to(scores.extents()), run)),
        false => Err(Error::new(format!("the factors must be floats, but these are {factors:?}"))),
    };
    let [mixed, logsumexp] = attend(as_rows(scores, run), v, factors.map(fitted).transpose()?)?;
    Ok([as_heads(mixed, run), as_heads(logsumexp.unsqueeze(-1), run).squeeze(-1)])
}

/// The view of `x` in which each head is repeated, so that there are as many as `q` has.
fn share_heads<'g>(x: Tensor<'g>, q: Tensor<'g>) -> Result<Tensor<'g>> {
    let shape = x.extents();
    let queries = q.extents();
    let error = || {
        Error::new(format!("cannot share the heads of {shape} among those of {queries}"))
            .help("both must be [.., heads, length, width], and the queries' heads a multiple of the others")
    };
    let ([outer @ .., few, _, _], [.., many, _, _]) = (&*shape, &*queries) else { return Err(error()) };
    x.graph.require_at_most(&Size::ONE, few, error)?;
    let (run, left) = many.div_mod(few);
    x.graph.require_equal(&left, &Size::ZERO, error)?;
    Ok(x.view(View::new(shape.with(outer.len(), many.clone()), |mut index| {
        index[outer.len()] = index[outer.len()].floor_div(&run);
        index
    })))
}

/// How many heads of `q` share each of `k` and `v`, if that is known and they have one query each. Otherwise 1.
fn single_queries(q: Tensor<'_>, k: Tensor<'_>, v: Tensor<'_>) -> i64 {
    match [q, k, v].map(|x| Size::from(x.dim(-3)).as_constant()) {
        [Some(many), Some(few), values] if values == Some(few) && q.dim(-2) == 1 => (many / few).max(1),
        _ => 1,
    }
}

/// `[.., heads, 1, width]` as `[.., heads / run, run, width]`.
fn as_rows(x: Tensor<'_>, run: i64) -> Tensor<'_> {
    regrouped(x, run, |heads| [heads.floor_div(&run.into()), run.into()])
}

/// The inverse of [`as_rows`].
fn as_heads(x: Tensor<'_>, run: i64) -> Tensor<'_> {
    regrouped(x, run, |heads| [heads * run, Size::ONE])
}

fn regrouped(x: Tensor<'_>, run: i64, sizes: impl FnOnce(&Size) -> [Size; 2]) -> Tensor<'_> {
    let shape = x.extents();
    let ([outer @ .., heads, _, width], 2..) = (&*shape, run) else { return x };
    x.view(View::reshape(&shape, outer.iter().chain(&sizes(heads)).chain([width]).collect()))
}

/// `(softmax(logits) * factors) @ v` and `logsumexp(logits)`, with zeros for a row that is all `-inf`.
fn attend<'g>(logits: Tensor<'g>, v: Tensor<'g>, factors: Option<Tensor<'g>>) -> Result<[Tensor<'g>; 2]> {
    let g = v.graph;
    let scores = logits.extents();
    let values = v.extents();
    g.check()?;
    let ([outer @ .., queries, keys], [other @ .., _, width]) = (&*scores, &*values) else { return Ok([logits; 2]) };
    let error = || {
        Error::new(format!("the values {values} do not fit the scores {scores}"))
            .help("there must be one value for each key, and the other sizes must broadcast")
    };
    let batch = g.broadcast_shapes(&outer.into(), &other.into(), |_, _| error())?;
    let stacked = |rows: &Size, columns: &Size| batch.iter().chain([rows, columns]).collect();
    let v = v.conform(&values.with(other.len(), keys.clone()), error)?.stretch(&stacked(keys, width));
    let per_score = |x: Tensor<'g>| x.stretch(&stacked(queries, keys));
    let args = Vec::from_iter([per_score(logits), v].into_iter().chain(factors.map(per_score)));
    let whole = g.node(Kind::Attention(MaskedRow::Zero), &args);
    let mixed = g.node(Kind::TupleElement(0, Type { dtype: v.dtype(), shape: stacked(queries, width) }), &[whole]);
    let per_query = Type { dtype: logits.dtype(), shape: batch.iter().chain([queries]).collect() };
    let [greatest, log_sum] = [1, 2].map(|element| g.node(Kind::TupleElement(element, per_query.clone()), &[whole]));
    Ok([mixed, greatest + log_sum])
}

/// `log(sum(exp(shifted)))` along `axis`, where the greatest is 0. The 1 that it contributes is kept out of the sum,
/// which would otherwise lose everything below the rounding error of 1.
pub(super) fn log_partition(shifted: Tensor<'_>, axis: usize) -> Tensor<'_> {
    let greatest = shifted.eq(0.0);
    let ties = greatest.cast(shifted.dtype()).sum_keepdims(axis) - 1.0;
    let partition = (greatest.select(0.0, shifted.exp()).sum_keepdims(axis) + ties).log1p();
    partition.own_gradient([shifted], |dy, y| [dy * (shifted - y).exp()])
}

/// Each row of `x`, less its mean if `centre`, scaled to a root mean square of 1.
fn unit_rms<'g>(x: Tensor<'g>, centre: bool, eps: f64) -> Tensor<'g> {
    let centred = |x: Tensor<'g>| if centre { x - x.mean_keepdims(-1) } else { x };
    let rows = centred(x);
    let scale = (rows.square().mean_keepdims(-1) + eps).rsqrt();
    (rows * scale).own_gradient([x], |dy, y| [(centred(dy) - y * (dy * y).mean_keepdims(-1)) * scale])
}

/// `parameter`, with an element for each position along the last axis of `x`, in the dtype that `x` is computed in.
fn along_features<'g>(parameter: Tensor<'g>, what: &str, x: Tensor<'g>) -> Result<Tensor<'g>> {
    Ok(per_feature(parameter, what, x)?.cast(x.dtype().computed_as()))
}
