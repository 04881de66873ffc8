//! The optimisers as Rust spells them. Their formulas are in the parent module.

use super::Schedule;
use crate::dtype::DType::I64;
use crate::error::Error;
use crate::graph::{Graph, Operand, Tensor};

/// The variable that counts the runs, for schedules.
const RUNS: &str = "schedule.runs";

/// A rule that updates variables by their gradients in each run, and declares the state that it needs. The formulas and
/// the defaults are PyTorch's. The learning rate is a number, or a scalar tensor such as an input.
///
/// ```
/// # use symfuse_compiler::{dtype::DType::*, graph::{Graph, Optimizer}, ir::Init};
/// let g = Graph::new();
/// let w = g.variable("w", F32, [10, 784]).init(Init::xavier_uniform());
/// let loss = g.input("x", F32, [32, 784]).linear(w, None).cross_entropy(g.input("labels", I64, [32]));
/// Optimizer::adam_w(g.input("rate", F32, ())).clip_norm(1.0).minimize(loss);
/// assert!(g.check().is_ok());
/// ```
#[derive(Clone, Debug)]
#[must_use = "an optimiser does nothing until `minimize` or `apply`"]
pub struct Optimizer<'g> {
    rule: Rule,
    rate: Operand<'g>,
    momentum: Option<f64>,
    nesterov: bool,
    alpha: Option<f64>,
    betas: Option<[f64; 2]>,
    eps: Option<f64>,
    weight_decay: Option<f64>,
    clip_norm: Option<f64>,
    clip_value: Option<f64>,
    variables: Option<Vec<Tensor<'g>>>,
    schedule: Option<Schedule>,
    accumulate: i64,
    loss_scale: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Rule {
    Sgd,
    RmsProp,
    Adam,
    AdamW,
}

impl<'g> Optimizer<'g> {
    fn new(rule: Rule, rate: Operand<'g>) -> Self {
        Optimizer {
            rule,
            rate,
            momentum: None,
            nesterov: false,
            alpha: None,
            betas: None,
            eps: None,
            weight_decay: None,
            clip_norm: None,
            clip_value: None,
            variables: None,
            schedule: None,
            accumulate: 1,
            loss_scale: None,
        }
    }

    /// Gradient descent.
    pub fn sgd(rate: impl Into<Operand<'g>>) -> Self {
        Self::new(Rule::Sgd, rate.into())
    }

    /// RMSprop.
    pub fn rms_prop(rate: impl Into<Operand<'g>>) -> Self {
        Self::new(Rule::RmsProp, rate.into())
    }

    /// Adam.
    pub fn adam(rate: impl Into<Operand<'g>>) -> Self {
        Self::new(Rule::Adam, rate.into())
    }

    /// Adam with a weight decay that bypasses the running means, and is 0.01 unless given.
    pub fn adam_w(rate: impl Into<Operand<'g>>) -> Self {
        Self::new(Rule::AdamW, rate.into())
    }

    /// For SGD and RMSprop, the share of each step that goes on into the next. It is 0 unless given.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum: Some(momentum), ..self }
    }

    /// For SGD, makes the momentum Nesterov's.
    pub fn nesterov(self) -> Self {
        Self { nesterov: true, ..self }
    }

    /// For RMSprop, the share of the mean square that each step keeps. It is 0.99 unless given.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha: Some(alpha), ..self }
    }

    /// For Adam and AdamW, the shares of the mean and of the mean square that each step keeps: 0.9 and 0.999 unless given.
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self { betas: Some([beta1, beta2]), ..self }
    }

    /// For all but SGD, what is added to the root of the mean square. It is 1e-8 unless given.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps: Some(eps), ..self }
    }

    /// Pulls the variables towards 0.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay: Some(weight_decay), ..self }
    }

    /// Scales all the gradients together so that their norm is at most `limit`.
    pub fn clip_norm(self, limit: f64) -> Self {
        Self { clip_norm: Some(limit), ..self }
    }

    /// Holds each element of each gradient within `limit` of 0, after any [`clip_norm`](Self::clip_norm).
    pub fn clip_value(self, limit: f64) -> Self {
        Self { clip_value: Some(limit), ..self }
    }

    /// Multiplies the learning rate by the share that `schedule` gives each step.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule: Some(schedule), ..self }
    }

    /// Takes a step only in every `runs`th run, by the mean of those runs' gradients.
    pub fn accumulate(self, runs: usize) -> Self {
        Self { accumulate: runs.try_into().unwrap_or(i64::MAX), ..self }
    }

    /// Multiplies the loss by a factor that keeps gradients in `F16` from underflowing, and that starts as `initial`. A run whose
    /// gradients overflow changes nothing else, and halves it. After 2,000 runs that do not, it doubles.
    pub fn loss_scale(self, initial: f64) -> Self {
        Self { loss_scale: Some(initial), ..self }
    }

    /// Trains these variables and no others.
    pub fn variables(self, variables: impl Into<Vec<Tensor<'g>>>) -> Self {
        Self { variables: Some(variables.into()), ..self }
    }

    /// Makes each run a step down the gradient of the scalar `loss`. Unless [`variables`](Self::variables) are given, it
    /// trains each float variable that `loss` depends on and that has no update so far.
    #[track_caller]
    pub fn minimize(self, loss: Tensor<'g>) {
        self.add(loss.graph, Some(loss), None);
    }

    /// Makes each run a step of each of `variables` by its one of `gradients`.
    #[track_caller]
    pub fn apply(self, g: &'g Graph, variables: impl Into<Vec<Tensor<'g>>>, gradients: impl Into<Vec<Tensor<'g>>>) {
        self.variables(variables).add(g, None, Some(gradients.into()));
    }

    /// The optimisers of a graph share one count of its runs.
    #[track_caller]
    fn scheduled_rate(&self, g: &'g Graph) -> Operand<'g> {
        let Some(schedule) = self.schedule else { return self.rate };
        let is_count = |variable: &Tensor<'_>| variable.name().is_some_and(|name| name.ends_with(RUNS));
        let runs = g.variables().into_iter().find(is_count).unwrap_or_else(|| {
            let runs = g.variable(RUNS, I64, ()).default(0);
            g.update(runs, runs + 1);
            runs
        });
        let share = schedule.share(runs.floor_div(self.accumulate.max(1)));
        match self.rate {
            Operand::Tensor(rate) => share * rate.cast(share.dtype()),
            number => share * number,
        }
        .into()
    }

    #[track_caller]
    fn add(self, g: &'g Graph, loss: Option<Tensor<'g>>, gradients: Option<Vec<Tensor<'g>>>) {
        let rate = self.scheduled_rate(g);
        let Optimizer {
            rule,
            accumulate: runs,
            loss_scale: scale,
            nesterov,
            clip_norm: norm,
            clip_value: value,
            variables,
            ..
        } = self;
        let is_adam = matches!(rule, Rule::Adam | Rule::AdamW);
        let misplaced = [
            ("momentum", self.momentum.is_some() && is_adam),
            ("nesterov", nesterov && rule != Rule::Sgd),
            ("alpha", self.alpha.is_some() && rule != Rule::RmsProp),
            ("betas", self.betas.is_some() && !is_adam),
            ("eps", self.eps.is_some() && rule == Rule::Sgd),
        ];
        if let Some((option, _)) = misplaced.into_iter().find(|(_, is_misplaced)| *is_misplaced) {
            return g.fail(Error::new(format!("{rule:?} has no `{option}`")).help("leave it out"));
        }

        let momentum = self.momentum.unwrap_or(0.0);
        let alpha = self.alpha.unwrap_or(0.99);
        let [beta1, beta2] = self.betas.unwrap_or([0.9, 0.999]);
        let eps = self.eps.unwrap_or(1e-8);
        let decay = self.weight_decay.unwrap_or(if rule == Rule::AdamW { 0.01 } else { 0.0 });
        match rule {
            Rule::Sgd => {
                g.new_sgd(loss, rate, momentum, nesterov, decay, norm, value, variables, gradients, runs, scale)
            }
            Rule::RmsProp => {
                g.new_rms_prop(loss, rate, alpha, eps, momentum, decay, norm, value, variables, gradients, runs, scale)
            }
            Rule::Adam => {
                g.new_adam(loss, rate, beta1, beta2, eps, decay, norm, value, variables, gradients, runs, scale)
            }
            Rule::AdamW => {
                g.new_adam_w(loss, rate, beta1, beta2, eps, decay, norm, value, variables, gradients, runs, scale)
            }
        }
    }
}
