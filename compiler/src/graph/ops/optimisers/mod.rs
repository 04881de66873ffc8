//! Optimisers: updates of variables by their gradients, with PyTorch's formulas.
//!
//! Whatever the variables have in common is a scalar, so that each one's update is a single elementwise map.

#![allow(clippy::too_many_arguments)]

mod builder;
mod pacing;
mod schedule;

pub use builder::Optimizer;
use pacing::Pacing;
pub use schedule::Schedule;

use super::gradient::local_gradients;
use crate::dtype::DType::{F32, I64};
use crate::error::{Error, Result};
use crate::graph::data_parallel::data_axis;
use crate::graph::op::operations;
use crate::graph::param::Value;
use crate::graph::tensor::TensorId;
use crate::graph::{Graph, Operand, State, Tensor};
use crate::ir::{Init, Role, Source};

type List<'g> = Option<Vec<Tensor<'g>>>;

operations! {
    impl Graph {
        /// A step of gradient descent on the scalar `loss`, with no result. `rate` is a number or a scalar tensor. It
        /// updates `variables`, or else each float variable that `loss` depends on and that has no other update.
        /// `gradients` may take the place of `loss`. They are scaled together to a norm of at most `clip_norm`, and then
        /// each element is held within `clip_value` of 0. A step takes the mean of the gradients of `accumulate` runs. With a
        /// `loss_scale`, the loss is multiplied by a factor that starts as that, and a run that overflows only halves it. In Rust, `Optimizer::sgd(rate).minimize(loss)`.
        Sgd: pub(super) fn new_sgd(
            g, loss: Option<Tensor<'g>> = None, rate: Operand<'g> = 0.001, momentum: f64 = 0.0, nesterov: bool = false,
            weight_decay: f64 = 0.0, clip_norm: Option<f64> = None, clip_value: Option<f64> = None,
            variables: List<'g> = None, gradients: List<'g> = None, accumulate: i64 = 1, loss_scale: Option<f64> = None,
        ) -> () {
            check_ranges(&[("momentum", momentum)], &[("weight_decay", weight_decay)])?;
            for it in trainees(g, loss, rate, [clip_norm, clip_value], variables, gradients, Pacing { accumulate, loss_scale })? {
                let gradient = it.penalised(weight_decay);
                let velocity = it.with_momentum("sgd", momentum, gradient);
                it.descend(if nesterov { gradient + velocity * momentum } else { velocity });
            }
            Ok(())
        }

        /// As `Sgd`, but divides each gradient by `eps` plus the root of a running mean of its squares, which keeps
        /// `alpha` of itself in each step. In Rust, `Optimizer::rms_prop(rate)`.
        RmsProp: pub(super) fn new_rms_prop(
            g, loss: Option<Tensor<'g>> = None, rate: Operand<'g> = 0.01, alpha: f64 = 0.99, eps: f64 = 1e-8,
            momentum: f64 = 0.0, weight_decay: f64 = 0.0, clip_norm: Option<f64> = None, clip_value: Option<f64> = None,
            variables: List<'g> = None, gradients: List<'g> = None, accumulate: i64 = 1, loss_scale: Option<f64> = None,
        ) -> () {
            check_ranges(&[("alpha", alpha), ("momentum", momentum)], &[("eps", eps), ("weight_decay", weight_decay)])?;
            for it in trainees(g, loss, rate, [clip_norm, clip_value], variables, gradients, Pacing { accumulate, loss_scale })? {
                let gradient = it.penalised(weight_decay);
                let square = it.running_mean("rmsprop.square", alpha, gradient.square());
                it.descend(it.with_momentum("rmsprop", momentum, gradient / (square.sqrt() + eps)));
            }
            Ok(())
        }

        /// As `Sgd`, by Adam's running means of the gradients and of their squares. `weight_decay` times the variable
        /// is added to its gradient. In Rust, `Optimizer::adam(rate)`.
        Adam: pub(super) fn new_adam(
            g, loss: Option<Tensor<'g>> = None, rate: Operand<'g> = 0.001, beta1: f64 = 0.9, beta2: f64 = 0.999,
            eps: f64 = 1e-8, weight_decay: f64 = 0.0, clip_norm: Option<f64> = None, clip_value: Option<f64> = None,
            variables: List<'g> = None, gradients: List<'g> = None, accumulate: i64 = 1, loss_scale: Option<f64> = None,
        ) -> () {
            let trainees = trainees(g, loss, rate, [clip_norm, clip_value], variables, gradients, Pacing { accumulate, loss_scale })?;
            adam(g, &trainees, [beta1, beta2], eps, weight_decay, false)
        }

        /// As `Adam`, but each step shrinks the variable itself by `rate * weight_decay`. In Rust,
        /// `Optimizer::adam_w(rate)`.
        AdamW: pub(super) fn new_adam_w(
            g, loss: Option<Tensor<'g>> = None, rate: Operand<'g> = 0.001, beta1: f64 = 0.9, beta2: f64 = 0.999,
            eps: f64 = 1e-8, weight_decay: f64 = 0.01, clip_norm: Option<f64> = None, clip_value: Option<f64> = None,
            variables: List<'g> = None, gradients: List<'g> = None, accumulate: i64 = 1, loss_scale: Option<f64> = None,
        ) -> () {
            let trainees = trainees(g, loss, rate, [clip_norm, clip_value], variables, gradients, Pacing { accumulate, loss_scale })?;
            adam(g, &trainees, [beta1, beta2], eps, weight_decay, true)
        }
    }
}

fn adam(g: &Graph, trainees: &[Trainee<'_>], betas: [f64; 2], eps: f64, decay: f64, decoupled: bool) -> Result<()> {
    check_ranges(&[("beta1", betas[0]), ("beta2", betas[1])], &[("eps", eps), ("weight_decay", decay)])?;
    // No variable has two optimisers, so its name tells this count from that of another.
    let first = trainees.iter().map(|it| it.name.as_str()).min().unwrap_or_default();
    let before = g.variable(format!("adam.steps.{first}"), I64, ()).init(Init::Zeros);
    let steps = before + 1;
    trainees.iter().take(1).for_each(|any| any.update(before, steps));

    for it in trainees {
        let gradient = if decoupled { it.gradient } else { it.penalised(decay) };
        let mean = it.running_mean("adam.m", betas[0], gradient);
        let square = it.running_mean("adam.v", betas[1], gradient.square());
        // The means start at 0, and so have only this share of their weight.
        let [mean_share, square_share] = betas.map(|beta| -(steps.cast(it.value.dtype()) * beta.ln()).expm1());
        let kept = if decoupled { it.value * (1.0 - it.rate * decay) } else { it.value };
        it.assign(kept - mean * (it.rate / mean_share) / ((square / square_share).sqrt() + eps));
    }
    Ok(())
}

/// A variable that is being trained. The other tensors have the dtype that it is computed in: `F32` for a half. If its state is
/// sharded, they are this rank's shards.
struct Trainee<'g> {
    name: String,
    variable: Tensor<'g>,
    /// For a half, the variable that holds its value before rounding, in which small steps add up.
    master: Option<Tensor<'g>>,
    value: Tensor<'g>,
    gradient: Tensor<'g>,
    rate: Tensor<'g>,
    /// Whether this run takes a step, unless all do.
    is_step: Option<Tensor<'g>>,
}

impl<'g> Trainee<'g> {
    /// Updates `variable`, in a run that takes a step.
    fn update(&self, variable: Tensor<'g>, next: Tensor<'g>) {
        variable.graph.update(variable, self.is_step.map_or(next, |is_step| is_step.select(next, variable)));
    }

    /// The gradient, with that of a penalty on the variable's square.
    fn penalised(&self, decay: f64) -> Tensor<'g> {
        if decay == 0.0 { self.gradient } else { self.gradient + self.value * decay }
    }

    /// Declares a variable like this one that starts at 0, and returns its next value.
    fn state(&self, kind: &str, next: impl FnOnce(Tensor<'g>) -> Tensor<'g>) -> Tensor<'g> {
        let old = declare_state(format!("{kind}.{}", self.name), self.variable, self.value);
        let new = next(old);
        self.update(old, new);
        new
    }

    fn running_mean(&self, kind: &str, kept: f64, x: Tensor<'g>) -> Tensor<'g> {
        self.state(kind, |mean| mean * kept + x * (1.0 - kept))
    }

    fn with_momentum(&self, rule: &str, momentum: f64, x: Tensor<'g>) -> Tensor<'g> {
        if momentum == 0.0 { x } else { self.state(&format!("{rule}.momentum"), |velocity| velocity * momentum + x) }
    }

    fn descend(&self, direction: Tensor<'g>) {
        self.assign(self.value - direction * self.rate);
    }

    fn assign(&self, value: Tensor<'g>) {
        let rounded = value.cast(self.variable.dtype());
        let is_sharded = self.variable.has_sharded_state();
        self.update(self.variable, if is_sharded { rounded.unsharded(&self.variable.extents()) } else { rounded });
        if let Some(master) = self.master {
            self.update(master, value);
        }
    }
}

/// A variable of zeros with the type of `like`, which belongs to the trained `variable`.
fn declare_state<'g>(name: String, variable: Tensor<'g>, like: Tensor<'g>) -> Tensor<'g> {
    let state = like.graph.variable(name, like.dtype(), like.extents()).init(Init::Zeros);
    if let Some((id, _)) = state.source().filter(|_| variable.has_sharded_state()) {
        let whole = variable.extents();
        like.graph.state.borrow_mut().core.interface.sharded.insert(id, whole);
    }
    state
}

/// The variables that an optimiser with these fields trains, with their clipped gradients.
fn trainees<'g>(
    g: &'g Graph,
    loss: Option<Tensor<'g>>,
    rate: Operand<'g>,
    [clip_norm, clip_value]: [Option<f64>; 2],
    variables: List<'g>,
    gradients: List<'g>,
    pacing: Pacing,
) -> Result<Vec<Trainee<'g>>> {
    let variables = variables.or_else(|| loss.map(free_variables)).unwrap_or_default();
    let names = variables.iter().map(|variable| match variable.source() {
        Some((_, source)) if source.role == Role::Variable && source.ty.dtype.is_float() => Ok(source.name),
        _ => Err(Error::new(format!("cannot train {variable:?}")).help("list only variables that hold floats")),
    });
    let names = names.collect::<Result<Vec<_>>>()?;
    let pace = pacing.start(g, names.iter().min().map_or("", String::as_str), loss.is_some())?;
    let gradients = match (loss.map(|loss| pace.scaled(loss)), gradients) {
        (Some(_), None) if variables.is_empty() => {
            return Err(Error::new("there is nothing to train: the loss depends on no variable that lacks an update")
                .help("declare the parameters as variables, not as weights or inputs"));
        }
        (Some(loss), None) if g.is_replica() => local_gradients(loss, &variables)?,
        (Some(loss), None) => loss.grads(variables.clone()),
        (None, Some(gradients)) if gradients.len() == variables.len() && !variables.is_empty() => gradients,
        _ => return Err(Error::new("an optimiser needs either a `loss`, or `variables` and as many `gradients`")),
    };
    let widened = variables.iter().zip(gradients).map(|(variable, gradient)| {
        let value = variable.widened("an optimiser")?;
        let gradient = value.like(gradient.widened("an optimiser")?, "gradient")?;
        if variable.has_sharded_state() { gradient.shard_of_mean() } else { gradient.averaged("a gradient") }
    });
    let (gradients, is_step) = pace.gradients(&names, &variables, widened.collect::<Result<_>>()?);
    let gradients = clipped(&variables, gradients, clip_norm, clip_value)?;

    let trainee = |((name, variable), gradient): ((String, Tensor<'g>), Tensor<'g>)| {
        let dtype = gradient.dtype();
        let rate = match rate {
            Operand::Number(rate) => check_ranges(&[], &[("rate", rate.to_f64())]).map(|()| g.full(dtype, (), rate))?,
            Operand::Tensor(rate) if rate.rank() == 0 => rate.widened("a learning rate")?.cast(dtype),
            Operand::Tensor(rate) => return Err(Error::new(format!("a learning rate must be a scalar, not {rate:?}"))),
        };
        let master = variable
            .dtype()
            .is_half()
            .then(|| declare_state(format!("{}{name}", Source::MASTER_PREFIX), variable, gradient));
        let rounded = if variable.has_sharded_state() { variable.own_shard() } else { variable };
        // An element of the master copy counts only while it rounds to the variable's, which may have been set since.
        let own = rounded.cast(dtype);
        let value = master.map_or(own, |master| master.cast(variable.dtype()).eq(rounded).select(master, own));
        Ok(Trainee { name, variable, master, value, gradient, rate, is_step })
    };
    names.into_iter().zip(variables).zip(gradients).map(trainee).collect()
}

fn clipped<'g>(
    variables: &[Tensor<'g>],
    mut gradients: Vec<Tensor<'g>>,
    norm: Option<f64>,
    value: Option<f64>,
) -> Result<Vec<Tensor<'g>>> {
    if let Some(limit) = [norm, value].into_iter().flatten().find(|limit| limit.is_nan() || *limit <= 0.0) {
        return Err(Error::new(format!("cannot clip gradients to {limit}")).help("give a positive limit"));
    }
    let widest = gradients.iter().map(|x| x.dtype()).max_by_key(|dtype| dtype.bytes()).unwrap_or(F32);
    if let Some(limit) = norm
        && let Some(squares) = total(variables, &gradients, |x| x.square().sum(..).cast(widest))
    {
        let scale = (limit / (squares.sqrt() + 1e-6)).minimum(1.0);
        gradients.iter_mut().for_each(|x| *x *= scale.cast(x.dtype()));
    }
    if let Some(limit) = value {
        gradients.iter_mut().for_each(|x| *x = x.clip(-limit, limit));
    }
    Ok(gradients)
}

/// The sum of a scalar `measure` of each of `gradients`, with the other ranks' shards.
fn total<'g>(
    variables: &[Tensor<'g>],
    gradients: &[Tensor<'g>],
    measure: impl Fn(Tensor<'g>) -> Tensor<'g>,
) -> Option<Tensor<'g>> {
    let of = |are_shards: bool| {
        let chosen = variables.iter().zip(gradients).filter(|(variable, _)| variable.has_sharded_state() == are_shards);
        chosen.map(|(_, &x)| measure(x)).reduce(|a, b| a + b)
    };
    of(true).map(|own| own.all_reduce(data_axis())).into_iter().chain(of(false)).reduce(|a, b| a + b)
}

/// Each of `fractions` must be from 0 up to but not including 1, and each of `amounts` finite and not negative.
fn check_ranges(fractions: &[(&str, f64)], amounts: &[(&str, f64)]) -> Result<()> {
    for (fields, end, bound) in [(fractions, 1.0, "less than 1"), (amounts, f64::INFINITY, "finite")] {
        if let Some((field, value)) = fields.iter().find(|(_, value)| !(0.0..end).contains(value)) {
            let error = Error::new(format!("an optimiser's `{field}` cannot be {value}"));
            return Err(error.help(format!("it must be at least 0, and {bound}")));
        }
    }
    Ok(())
}

/// The float variables with no update yet that `loss` depends on, other than through `StopGradient`.
fn free_variables(loss: Tensor<'_>) -> Vec<Tensor<'_>> {
    let graph = loss.graph;
    let state = loss.graph.state.borrow();
    let is_free = |variable: &Tensor<'_>| {
        variable.source().is_some_and(|(id, source)| {
            source.ty.dtype.real().is_float() && state.core.updates.iter().all(|(updated, _)| *updated != id)
        })
    };
    let needed = state.log.iter().zip(needed_for(&state, loss.id));
    let declared = needed.filter(|(entry, needed)| *needed && entry.op.name == "Variable");
    declared.flat_map(|(entry, _)| &entry.results).map(|&id| Tensor { graph, id }).filter(is_free).collect()
}

/// For each logged operation, whether a gradient of `loss` can reach it. The log is asked, and not the core graph,
/// because it is the same when the graph is replayed with its marks.
fn needed_for(state: &State, loss: TensorId) -> Vec<bool> {
    let origin = |id: &TensorId| state.tensors[id.index()].origin.index();
    let mut needed = vec![false; state.log.len()];
    let mut waiting = vec![origin(&loss)];
    while let Some(at) = waiting.pop() {
        let Some(entry) = state.log.get(at) else { continue };
        if std::mem::replace(&mut needed[at], true) || entry.op.name == "StopGradient" {
            continue;
        }
        for arg in entry.args.iter().flat_map(Value::leaves) {
            match arg {
                Value::Tensor(id) => waiting.push(origin(id)),
                Value::Region(id) => {
                    let region = &state.regions[id.index()];
                    waiting.extend(region.results.iter().map(origin));
                    // What a loop carries on with is told by an operation that has no result.
                    waiting.extend(region.span.clone().filter(|&inner| state.log[inner].results.is_empty()));
                }
                _ => {}
            }
        }
    }
    needed
}
