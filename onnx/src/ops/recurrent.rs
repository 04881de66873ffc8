//! Recurrent layers. The inputs of all steps are projected in one product, and the rest is a loop.

use std::vec::IntoIter;

use symfuse_compiler::dtype::DType::I64;
use symfuse_compiler::error::{Error, Result};
use symfuse_compiler::graph::{Loop, Tensor};

use super::{ensure, move_axis, operators, wide};
use crate::node::Node;

operators! {
    "RNN" => |n| layer(n, &["Tanh"], 1, rnn)?;
    "GRU" => |n| layer(n, &["Sigmoid", "Tanh"], 1, gru)?;
    "LSTM" => |n| layer(n, &["Sigmoid", "Tanh", "Tanh"], 2, lstm)?;
}

type Activation<'g> = Box<dyn Fn(Tensor<'g>) -> Tensor<'g>>;

/// The parameters of one direction.
struct Cell<'c, 'g> {
    weight: Tensor<'g>,
    bias: Option<Tensor<'g>>,
    peepholes: Option<Tensor<'g>>,
    activations: &'c [Activation<'g>],
    clip: Option<f64>,
}

impl<'g> Cell<'_, 'g> {
    fn activate(&self, which: usize, x: Tensor<'g>) -> Tensor<'g> {
        self.activations[which](self.clip.map_or(x, |limit| x.clip(-limit, limit)))
    }
}

/// The next state, from a step's projected input and the state, whose first tensor is the output.
type Advance<'g> = fn(&Node<'_, 'g>, &Cell<'_, 'g>, Tensor<'g>, &[Tensor<'g>]) -> Vec<Tensor<'g>>;

fn rnn<'g>(_: &Node<'_, 'g>, cell: &Cell<'_, 'g>, x: Tensor<'g>, state: &[Tensor<'g>]) -> Vec<Tensor<'g>> {
    vec![cell.activate(0, x + state[0].linear(cell.weight, cell.bias))]
}

fn gru<'g>(n: &Node<'_, 'g>, cell: &Cell<'_, 'g>, x: Tensor<'g>, state: &[Tensor<'g>]) -> Vec<Tensor<'g>> {
    let h = state[0];
    let [update, reset, new] = x.chunk(-1);
    let [from_update, from_reset, from_new] = h.linear(cell.weight, cell.bias).chunk(-1);
    let update = cell.activate(0, update + from_update);
    let reset = cell.activate(0, reset + from_reset);
    let from_new = match n.flag("linear_before_reset", false) {
        true => reset * from_new,
        false => (reset * h).linear(cell.weight.chunk::<3>(0)[2], cell.bias.map(|bias| bias.chunk::<3>(0)[2])),
    };
    vec![(1.0 - update) * cell.activate(1, new + from_new) + update * h]
}

fn lstm<'g>(n: &Node<'_, 'g>, cell: &Cell<'_, 'g>, x: Tensor<'g>, state: &[Tensor<'g>]) -> Vec<Tensor<'g>> {
    let [input, output, forget, new] = (x + state[0].linear(cell.weight, cell.bias)).chunk(-1);
    let gate = |x: Tensor<'g>, which: usize, memory: Tensor<'g>| {
        cell.activate(0, cell.peepholes.map_or(x, |peepholes| x + peepholes.chunk::<3>(0)[which] * memory))
    };
    let input = gate(input, 0, state[1]);
    let forget = if n.flag("input_forget", false) { 1.0 - input } else { gate(forget, 2, state[1]) };
    let memory = forget * state[1] + input * cell.activate(1, new);
    vec![gate(output, 1, memory) * cell.activations[2](memory), memory]
}

/// The activation called `name`, which takes from `alphas` and `betas` only the parameters that it has.
fn activation<'g>(name: &str, alphas: &mut IntoIter<f64>, betas: &mut IntoIter<f64>) -> Result<Activation<'g>> {
    let mut alpha = |default: f32| alphas.next().unwrap_or(default.into());
    let mut beta = |default: f32| betas.next().unwrap_or(default.into());
    let (function, a, b): (fn(Tensor<'_>, f64, f64) -> Tensor<'_>, _, _) = match &*name.to_lowercase() {
        "sigmoid" => (|x, _, _| x.sigmoid(), 0.0, 0.0),
        "tanh" => (|x, _, _| x.tanh(), 0.0, 0.0),
        "relu" => (|x, _, _| x.relu(), 0.0, 0.0),
        "softsign" => (|x, _, _| x.softsign(), 0.0, 0.0),
        "softplus" => (|x, _, _| x.softplus(), 0.0, 0.0),
        "elu" => (|x, a, _| x.elu(a), alpha(1.0), 0.0),
        "leakyrelu" => (|x, a, _| x.leaky_relu(a), alpha(0.01), 0.0),
        "thresholdedrelu" => (|x, a, _| x.gt(a).select(x, 0), alpha(1.0), 0.0),
        "affine" => (|x, a, b| x * a + b, alpha(1.0), beta(0.0)),
        "hardsigmoid" => (|x, a, b| (x * a + b).clip(0, 1), alpha(0.2), beta(0.5)),
        "scaledtanh" => (|x, a, b| (x * b).tanh() * a, alpha(1.0), beta(1.0)),
        _ => return Err(Error::new(format!("the activation {name:?} is not supported"))),
    };
    Ok(Box::new(move |x| function(x, a, b)))
}

/// A layer with these default activations, whose state is `states` tensors.
fn layer<'g>(n: &Node<'_, 'g>, defaults: &[&str], states: usize, advance: Advance<'g>) -> Result<Vec<Tensor<'g>>> {
    let directions: &[bool] = match n.choice("direction", &["forward", "reverse", "bidirectional"]) {
        "forward" => &[false],
        "reverse" => &[true],
        _ => &[false, true],
    };
    let names = n.texts("activations").unwrap_or_else(|| defaults.repeat(2));
    let [mut alphas, mut betas] =
        ["activation_alpha", "activation_beta"].map(|name| n.floats(name).unwrap_or_default().into_iter());
    let activations = names.into_iter().map(|name| activation(name, &mut alphas, &mut betas));
    let activations = activations.collect::<Result<Vec<_>>>()?;
    ensure(activations.len() >= defaults.len() * directions.len(), "there are too few activations")?;

    // Time or the direction comes first, and then the batch.
    let batch_first = n.flag("layout", false);
    let standard = |x: Tensor<'g>| if batch_first { x.transpose(0, 1) } else { x };
    let dtype = n.ty(0)?.0;
    let [x, input_weights, weights] = n.xs()?.map(wide);
    let x = standard(x);
    let hidden = weights.dim(2);
    ensure(
        n.try_int("hidden_size").is_none_or(|stated| hidden.as_constant().is_none_or(|it| it == stated)),
        "hidden_size does not fit R",
    )?;
    let biases = n.optional(3)?.map(wide);
    let lengths = n.optional(4)?.map(|lengths| lengths.cast(I64).unsqueeze(1));
    let peepholes = if states == 2 { n.optional(7)?.map(wide) } else { None };
    let firsts = (5..5 + states).map(|at| n.optional(at)).collect::<Result<Vec<_>>>()?;

    let mut outputs = vec![Vec::new(); 1 + states];
    for ((at, &reverse), activations) in directions.iter().enumerate().zip(activations.chunks(defaults.len())) {
        let [input_bias, bias] = biases.map_or([None; 2], |biases| biases.at(0, at).chunk(0).map(Some));
        let weight = weights.at(0, at);
        let peepholes = peepholes.map(|peepholes| peepholes.at(0, at));
        let cell = Cell { weight, bias, peepholes, activations, clip: n.try_float("clip") };
        let projected = x.linear(input_weights.at(0, at), input_bias);
        let zeros = n.g.zeros(x.dtype(), [x.dim(1), hidden]);
        let first = |given: &Option<Tensor<'g>>| {
            given.map_or(zeros, |it| standard(wide(it)).at(0, at).broadcast_to(zeros.shape()))
        };
        let firsts: Vec<_> = firsts.iter().map(first).collect();
        let results = n.g.repeat(Loop::over_slices().reverse(reverse), |step| {
            let state: Vec<_> = firsts.iter().map(|&first| step.carry(first)).collect();
            let next = advance(n, &cell, step.each(projected, 0), &state);
            // Past its length, a sequence keeps its state and gives zeros.
            let live = lengths.map(|lengths| step.iteration().lt(lengths));
            for (&now, &next) in state.iter().zip(&next) {
                step.next(now, live.map_or(next, |live| live.select(next, now)));
            }
            let all = step.collect(live.map_or(next[0], |live| live.select(next[0], 0)), 0);
            [all].into_iter().chain(state.iter().map(|&now| step.last(now))).collect::<Vec<_>>()
        });
        outputs.iter_mut().zip(results).for_each(|(output, result)| output.push(result));
    }
    let all = n.g.stack(outputs.remove(0), 1);
    let lasts = outputs.into_iter().map(|last| standard(n.g.stack(last, 0)));
    Ok([if batch_first { move_axis(all, 2, 0) } else { all }].into_iter().chain(lasts).map(|x| x.cast(dtype)).collect())
}
