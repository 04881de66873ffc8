//! Learning-rate schedules, as formulas of a count of the steps.

use std::f64::consts::PI;

use crate::dtype::DType::F64;
use crate::graph::Tensor;

/// The share of an [`Optimizer`](super::Optimizer)'s learning rate that each step gets, as in
/// `Schedule::cosine(1000).warmup(50).floor(0.1)`. Steps count from 0, as in Transformers' schedules.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    decay: Decay,
    warmup: usize,
    floor: f64,
}

#[derive(Clone, Copy, Debug)]
enum Decay {
    None,
    Linear { end: usize },
    Cosine { end: usize },
    Stepwise { every: usize, factor: f64 },
    InverseSqrt,
}

impl Schedule {
    fn new(decay: Decay) -> Schedule {
        Schedule { decay, warmup: 0, floor: 0.0 }
    }

    /// The whole rate, after any warm-up.
    pub fn constant() -> Schedule {
        Schedule::new(Decay::None)
    }

    /// Falls along a line, to the floor at step `end`.
    pub fn linear(end: usize) -> Schedule {
        Schedule::new(Decay::Linear { end })
    }

    /// Falls along half a cosine, to the floor at step `end`.
    pub fn cosine(end: usize) -> Schedule {
        Schedule::new(Decay::Cosine { end })
    }

    /// Is multiplied by `factor` after `every` so many steps. With `every` as 1 it is exponential.
    pub fn stepwise(every: usize, factor: f64) -> Schedule {
        Schedule::new(Decay::Stepwise { every, factor })
    }

    /// Falls as the inverse of the root of the step, from the end of the warm-up.
    pub fn inverse_sqrt() -> Schedule {
        Schedule::new(Decay::InverseSqrt)
    }

    /// First rises along a line from 0, over so many `steps`.
    pub fn warmup(self, steps: usize) -> Schedule {
        Schedule { warmup: steps, ..self }
    }

    /// Falls towards this share of the rate, and not towards 0.
    pub fn floor(self, share: f64) -> Schedule {
        Schedule { floor: share, ..self }
    }

    /// The share at `step`, an integer tensor, in `F64`.
    #[track_caller]
    pub fn share(self, step: Tensor<'_>) -> Tensor<'_> {
        let step = step.cast(F64);
        let since = (step - self.warmup).maximum(0);
        let progress = |end: usize| (since / end.saturating_sub(self.warmup).max(1)).minimum(1);
        let decayed = match self.decay {
            Decay::None => step.graph().ones(F64, ()),
            Decay::Linear { end } => 1.0 - progress(end),
            Decay::Cosine { end } => 0.5 + 0.5 * (PI * progress(end)).cos(),
            Decay::Stepwise { every, factor } => step.graph().full(F64, (), factor).pow((since / every.max(1)).floor()),
            Decay::InverseSqrt => (1.0 + since / self.warmup.max(1)).rsqrt(),
        };
        step.lt(self.warmup).select(step / self.warmup.max(1), self.floor + (1.0 - self.floor) * decayed)
    }
}
