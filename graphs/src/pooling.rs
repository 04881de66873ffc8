//! From the vectors of a text's tokens to one vector for the text, as Sentence Transformers does it.

use serde::Deserialize;
use symfuse::prelude::*;

/// How a text's embedding is made from its tokens' vectors. The default is their mean, at unit length.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pooling {
    /// The vectors that are joined end to end.
    pub modes: Vec<Mode>,
    /// Whether the result is scaled to unit length.
    pub normalize: bool,
    /// How many of its first elements are then kept, if not all.
    pub truncate_dim: Option<usize>,
}

/// One way to make a vector from those of the real tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Mode {
    /// The first token's.
    Cls,
    /// The greatest of each element.
    Max,
    /// Their mean.
    Mean,
    /// Their sum, divided by the square root of their number.
    MeanSqrtLenTokens,
    /// Their mean, with the weights 1, 2, 3 and so on.
    #[serde(rename = "weightedmean")]
    WeightedMean,
    /// The last token's.
    #[serde(rename = "lasttoken")]
    LastToken,
}

impl Default for Pooling {
    fn default() -> Pooling {
        Pooling { modes: vec![Mode::Mean], normalize: true, truncate_dim: None }
    }
}

impl Pooling {
    /// The embedding of each text. `tokens` is `[batch, length, width]`, and `real` is false at padding.
    pub fn apply<'g>(&self, tokens: Tensor<'g>, real: Tensor<'g>) -> Tensor<'g> {
        let parts: Vec<_> = self.modes.iter().map(|mode| mode.apply(tokens, real.unsqueeze(-1))).collect();
        let joined = tokens.graph().concat(parts, -1);
        let scaled = if self.normalize { unit(joined) } else { joined };
        self.truncate_dim.map_or(scaled, |width| scaled.slice(1, ..width))
    }
}

impl Mode {
    fn apply<'g>(self, tokens: Tensor<'g>, real: Tensor<'g>) -> Tensor<'g> {
        let sum_where = |chosen: Tensor<'g>, terms: Tensor<'g>| chosen.select(terms, 0).sum(1);
        let ones = real.cast(tokens.dtype());
        // Each real token's place among them, from 1.
        let (place, count) = (ones.cumsum(1) * ones, ones.sum(1));
        match self {
            Mode::Cls => sum_where(place.eq(1), tokens),
            Mode::Max => real.select(tokens, f64::NEG_INFINITY).max(1),
            Mode::Mean => sum_where(real, tokens) / count.maximum(1),
            Mode::MeanSqrtLenTokens => sum_where(real, tokens) / count.maximum(1).sqrt(),
            Mode::WeightedMean => sum_where(real, tokens * place) / place.sum(1).maximum(1),
            Mode::LastToken => sum_where(place.eq(count.maximum(1).unsqueeze(1)), tokens),
        }
    }
}

/// Each of `vectors` at unit length. One of zeros stays so.
pub(crate) fn unit(vectors: Tensor<'_>) -> Tensor<'_> {
    vectors / vectors.norm_keepdims(-1).maximum(1e-12)
}
