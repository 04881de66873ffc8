//! Which runs take a step: gradients may be accumulated over several, and one whose scaled loss overflows does not count.

use super::{declare_state, total};
use crate::dtype::DType::{F32, I64};
use crate::error::{Error, Result};
use crate::graph::{Graph, Tensor};
use crate::ir::Init;

/// The runs without an overflow after which the loss scale doubles, as in PyTorch.
const GROWTH_INTERVAL: i64 = 2000;
/// The scale stays finite, and so can always come back.
const SCALES: [f64; 2] = [1.0 / 16_777_216.0, 16_777_216.0];

/// An optimiser's fields.
pub struct Pacing {
    pub accumulate: i64,
    pub loss_scale: Option<f64>,
}

pub struct Pace<'g> {
    g: &'g Graph,
    /// The least name of the variables, which tells this optimiser's state from another's.
    owner: String,
    accumulate: i64,
    scale: Option<Tensor<'g>>,
}

impl Pacing {
    pub fn start<'g>(self, g: &'g Graph, owner: &str, has_loss: bool) -> Result<Pace<'g>> {
        if self.accumulate < 1 {
            return Err(Error::new(format!("cannot accumulate {} runs", self.accumulate)).help("give 1 or more"));
        }
        if let Some(scale) = self.loss_scale.filter(|scale| !has_loss || !(SCALES[0]..=SCALES[1]).contains(scale)) {
            let error = Error::new(format!("cannot scale the loss by {scale}"));
            return Err(error.help("give a `loss` rather than gradients, and a positive scale such as 65536"));
        }
        let scale = self.loss_scale.map(|scale| g.variable(format!("loss_scale.{owner}"), F32, ()).default(scale));
        Ok(Pace { g, owner: owner.into(), accumulate: self.accumulate, scale })
    }
}

impl<'g> Pace<'g> {
    pub fn scaled(&self, loss: Tensor<'g>) -> Tensor<'g> {
        let wide = loss.dtype().computed_as();
        self.scale.map_or(loss, |scale| loss.cast(wide) * scale.cast(wide))
    }

    fn counter(&self, kind: &str) -> Tensor<'g> {
        self.g.variable(format!("{kind}.{}", self.owner), I64, ()).init(Init::Zeros)
    }

    /// What a step descends, given this run's `gradients` of the scaled loss, and whether this run takes one unless all do.
    pub fn gradients(
        &self,
        names: &[String],
        variables: &[Tensor<'g>],
        mut gradients: Vec<Tensor<'g>>,
    ) -> (Vec<Tensor<'g>>, Option<Tensor<'g>>) {
        let g = self.g;
        let is_finite = self.scale.and_then(|scale| {
            gradients.iter_mut().for_each(|x| *x /= scale.cast(x.dtype()));
            let is_finite = total(variables, &gradients, |x| (!x.isfinite()).sum(..))?.eq(0);
            let calm = self.counter("loss_scale.runs");
            let grows = calm.eq(GROWTH_INTERVAL - 1);
            g.update(calm, (is_finite & !grows).select(calm + 1, 0));
            g.update(scale, is_finite.select(grows.select(scale * 2.0, scale), scale * 0.5).clip(SCALES[0], SCALES[1]));
            Some(is_finite)
        });
        if self.accumulate == 1 {
            return (gradients, is_finite);
        }

        let counted =
            |next: Tensor<'g>, now: Tensor<'g>| is_finite.map_or(next, |is_finite| is_finite.select(next, now));
        let before = self.counter("accumulated.runs");
        let runs = counted(before + 1, before);
        let is_step = runs.eq(self.accumulate);
        g.update(before, is_step.select(0, runs));
        for ((name, &variable), gradient) in names.iter().zip(variables).zip(&mut gradients) {
            let kept = declare_state(format!("accumulated.sum.{name}"), variable, *gradient);
            let sum = counted(kept + *gradient, kept);
            g.update(kept, is_step.select(0, sum));
            *gradient = sum / self.accumulate;
        }
        (gradients, Some(is_step))
    }
}
