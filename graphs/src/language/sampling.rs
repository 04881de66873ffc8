//! The choice of a token. Each sequence brings its own random number, so what it gets does not depend on its neighbours.

use symfuse::prelude::*;

use super::Settings;

/// The token for each row of `logits`, which is `[batch, vocabulary]`. If it is drawn, that is by the input `draws`.
pub fn choose(logits: Tensor<'_>, settings: Settings) -> Tensor<'_> {
    let Settings { temperature, top_k, top_p, .. } = settings;
    let [batch, vocabulary] = logits.dims();
    if temperature == 0.0 {
        return logits.argmax(1);
    }
    let draws = logits.graph().input("draws", F64, [batch]).range(0, 1).cast(logits.dtype()).unsqueeze(1);

    let ranked =
        (top_k.is_some() || top_p < 1.0).then(|| logits.top_k(top_k.map_or(vocabulary, |k| vocabulary.min(k)), 1));
    let candidates = ranked.map_or(logits, |[greatest, _]| greatest);
    let chances = ((candidates - candidates.max_keepdims(1)).cast(F64) / temperature).cast(logits.dtype()).softmax(1);
    let totals = chances.cumsum(1);
    let is_kept = if top_p < 1.0 { (totals - chances).lt(top_p) & chances.gt(0) } else { chances.gt(0) };

    // The first whose total passes the draw, or else the last that is kept.
    let reach = is_kept.select(totals, 0).max_keepdims(1);
    let place = (is_kept & (totals.gt(draws * reach) | totals.eq(reach))).cast(U8).argmax(1);
    ranked.map_or(place, |[_, tokens]| tokens.take_along_axis(place.unsqueeze(1), 1).squeeze(1))
}

/// A sequence's random numbers, by SplitMix64.
#[derive(Clone, Copy, Debug, Default)]
pub struct Draws {
    seed: u64,
    count: u64,
}

impl Draws {
    pub fn new(seed: i64) -> Draws {
        Draws { seed: symfuse::split_mix(seed as u64, 0), count: 0 }
    }

    /// The next, in `0..1`.
    pub fn next(&mut self) -> f64 {
        self.count += 1;
        (symfuse::split_mix(self.seed, self.count - 1) >> 11) as f64 / (1u64 << 53) as f64
    }
}
