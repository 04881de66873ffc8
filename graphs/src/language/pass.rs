//! One pass through a language model: its weights however they are stored, and its attention with or without a cache.

use symfuse::Shape;
use symfuse::prelude::*;

use super::Weights;
use crate::quantised;

/// What a graph trains.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Tuning {
    /// Nothing.
    Frozen,
    /// Low-rank adapters.
    Lora(Lora),
    /// Every weight that is not quantised, as an `F32` variable.
    Full,
}

/// Adapters beside the linear layers, which add `x @ A.T @ B.T * alpha / rank`. They are `F32` variables, named and initialised as
/// PEFT's are.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Lora {
    /// The width between `A` and `B`.
    pub rank: usize,
    /// The numerator of their scale.
    pub alpha: f64,
    /// How the names of the layers that get one end. The default is `q_proj` and `v_proj`.
    pub targets: &'static [&'static str],
}

impl Lora {
    /// Adapters of this `rank` and `alpha` for the queries and the values.
    pub fn new(rank: usize, alpha: f64) -> Lora {
        Lora { rank, alpha, targets: &["q_proj", "v_proj"] }
    }
}

/// How a layer scores its keys.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scores {
    /// What the products are multiplied by, if not the inverse root of a head's width.
    pub scale: Option<f64>,
    /// How many places a token sees, its own included, if not all those before.
    pub window: Option<usize>,
    /// The value at which scores level off.
    pub cap: Option<f64>,
}

/// Where a pass keeps its keys and values.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cache<'g> {
    /// The sequences that it holds, and the places of each.
    pub shape: [Dim<'g>; 2],
    /// For a pass over one of several sequences, which it is, and the place to write each token at.
    pub places: Option<[Tensor<'g>; 2]>,
    /// Which of the new tokens is to be continued, if not the last.
    pub last: Option<Tensor<'g>>,
}

/// One pass through a model, over the tokens that follow any in the cache.
#[derive(Clone, Copy, Debug)]
pub struct Pass<'g> {
    /// The graph.
    pub g: &'g Graph,
    /// The dtype of the matmuls and of the cache.
    pub dtype: DType,
    /// The dtype of the residuals, the norms and the logits, for which halves are too coarse.
    pub wide: DType,
    /// The new tokens, `[batch, length]`.
    pub ids: Tensor<'g>,
    /// The place of each in its text, which broadcasts to the same shape. That of padding may lie past the context.
    pub positions: Tensor<'g>,
    /// Whether the checkpoint stores an `lm_head.weight` that differs from the [tied table](super::LanguageModel::tied_table).
    /// As in Transformers, that then gives the logits.
    pub has_own_head: bool,
    weights: &'g Weights,
    tuning: Tuning,
    cache: Option<Cache<'g>>,
}

impl<'g> Pass<'g> {
    pub(super) fn new(
        ids: Tensor<'g>,
        positions: Tensor<'g>,
        dtype: DType,
        weights: &'g Weights,
        tuning: Tuning,
        cache: Option<Cache<'g>>,
    ) -> Pass<'g> {
        let wide = if dtype == F64 { F64 } else { F32 };
        Pass { g: ids.graph(), dtype, wide, ids, positions, has_own_head: weights.has_own_head, weights, tuning, cache }
    }

    /// Declares a weight in the model's dtype. A quantised one is decoded wherever it is read.
    #[track_caller]
    pub fn weight(self, name: impl AsRef<str>, shape: impl Into<Shape>) -> Tensor<'g> {
        let (name, shape) = (name.as_ref(), shape.into());
        match quantised::decoded(self.g, name, &self.weights.tensors, self.dtype) {
            Some(matrix) => matrix.expect_shape(shape, name),
            None => self.parameter(name, self.dtype, shape),
        }
    }

    /// Declares a weight that is never quantised, in `dtype`.
    #[track_caller]
    pub fn parameter(self, name: impl AsRef<str>, dtype: DType, shape: impl Into<Shape>) -> Tensor<'g> {
        match self.tuning {
            Tuning::Full => self.g.variable(name, self.wide, shape).cast(dtype),
            _ => self.g.weight(name, dtype, shape),
        }
    }

    /// The linear layer `name`, whose matrix is `[outputs, inputs]`, with its adapter if it has one.
    #[track_caller]
    pub fn linear(self, name: &str, x: Tensor<'g>, outputs: usize, has_bias: bool) -> Tensor<'g> {
        let matrix = format!("{name}.weight");
        let bias = has_bias.then(|| self.weight(format!("{name}.bias"), [outputs]));
        let ordered = quantised::in_order(x, &matrix, &self.weights.tensors);
        let y = ordered.linear(self.weight(matrix, (outputs, x.dim(-1))), bias).named(name);
        match self.tuning {
            Tuning::Lora(Lora { rank, alpha, targets }) if targets.iter().any(|target| name.ends_with(target)) => {
                let narrow = nn::linear(format!("{name}.lora_A"), rank).without_bias().apply(x);
                let widening = self.g.variable(format!("{name}.lora_B.weight"), F32, [outputs, rank]).init(Init::Zeros);
                y + narrow.linear(widening.cast(self.dtype), None) * (alpha / rank as f64)
            }
            _ => y,
        }
    }

    /// Adds `k` and `v` to any cache of the layer `name`, and lets each of `q` attend to its own place and those before.
    ///
    /// Each is `[batch, length, heads, width]`, where `k` and `v` may have fewer heads. It gives `[batch, length, heads * width]`.
    pub fn attend(self, name: &str, [q, k, v]: [Tensor<'g>; 3], scores: Scores) -> Tensor<'g> {
        let _blame = self.g.blame_model("the cached attention");
        let [k, v] = [("keys", k), ("values", v)].map(|(part, new)| self.cached(&format!("{name}.{part}"), new));
        let [q, k, v] = [q, k, v].map(|heads| heads.transpose(1, 2));

        let behind = self.positions.unsqueeze(1).unsqueeze(-1) - self.g.arange(k.dim(2));
        let seen = scores.window.map_or(behind.ge(0), |window| behind.ge(0) & behind.lt(window));
        let mixed = match scores {
            Scores { cap: Some(cap), .. } => {
                let [k, v] = [k, v].map(|few| few.repeat(1, q.dim(1) / few.dim(1)));
                let products = q.cast(self.wide).matmul(k.cast(self.wide).t());
                let width = q.dim(-1).as_constant().unwrap_or(1) as f64;
                let capped = (products * (scores.scale.unwrap_or(width.sqrt().recip()) / cap)).tanh() * cap;
                seen.select(capped, f64::NEG_INFINITY).softmax(-1).cast(self.dtype).matmul(v)
            }
            _ => {
                let options = Attention::new().mask(seen).grouped();
                q.attention_with(k, v, scores.scale.map_or(options, |scale| options.scale(scale)))
            }
        };
        mixed.transpose(1, 2).flatten_axes(2, 3)
    }

    /// All the keys or values of this pass's sequences, once the `new` ones are among them.
    fn cached(self, name: &str, new: Tensor<'g>) -> Tensor<'g> {
        let Some(Cache { shape: [sequences, places], places: own, .. }) = self.cache else { return new };
        let cache = self.g.variable(name, self.dtype, [sequences, places, new.dim(2), new.dim(3)]).init(Init::Zeros);
        let written = match own {
            Some([sequence, places]) => cache.scatter([sequence, places], new, 0, Combine::Assign),
            None => cache.write_slice(1, self.positions.at(1, 0), new),
        };
        self.g.update(cache, written);
        own.map_or(written, |[sequence, _]| written.take(sequence, 0))
    }

    /// The places of `x`, which is `[batch, length, width]`, whose logits are wanted: all of them, or with a cache the last.
    #[track_caller]
    pub fn wanted(self, x: Tensor<'g>) -> Tensor<'g> {
        match self.cache {
            None => x,
            Some(Cache { last: Some(last), .. }) => x.take(last.reshape([1]), 1),
            Some(_) => x.at(1, -1).unsqueeze(1),
        }
    }

    /// The product of each vector of `x` with each row of `table`. GPT-2's are near -130, where `BF16` counts in ones.
    #[track_caller]
    pub fn scores(self, x: Tensor<'g>, table: Tensor<'g>) -> Tensor<'g> {
        x.cast(self.wide).linear(table.cast(self.wide), None)
    }
}
