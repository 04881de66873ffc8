//! Norms, softmax and the losses on classes.

use symfuse_compiler::dtype::DType::F32;
use symfuse_compiler::error::Result;
use symfuse_compiler::graph::{ClassLoss, Pool, Reduction, Tensor};

use super::{along, axis_of, elements, ensure, move_axis, operators, shape, wide, widely};
use crate::node::Node;

operators! {
    "Softmax" => |n| rows(n, |x, axis| x.softmax(axis))?;
    "LogSoftmax" => |n| rows(n, |x, axis| x.log_softmax(axis))?;
    "Hardmax" => |n| rows(n, hardmax)?;
    "LayerNormalization" => |n| layer_norm(n)?;
    "RMSNormalization" => |n| rms_norm(n)?;
    /// Before opset 14, not in training.
    "BatchNormalization" => |n| batch_norm(n)?;
    "InstanceNormalization" => |n| n.x(0)?.instance_norm(n.x(1)?, n.x(2)?, n.float("epsilon", 1e-5));
    "GroupNormalization" => |n| group_norm(n)?;
    "MeanVarianceNormalization" => |n| widely(n.x(0)?, |x| mean_variance(n, x));
    "LpNormalization" => |n| widely(n.x(0)?, |x| lp_normalise(n, x));
    "LRN" => |n| local_response(n)?;
    "NegativeLogLikelihoodLoss" => |n| class_loss(n, n.x(0)?)?;
    "SoftmaxCrossEntropyLoss" => |n| cross_entropy(n)?;
}

/// `function` along one axis. Before opset 13 that stood for itself and all the later ones.
fn rows<'g>(n: &Node<'_, 'g>, function: impl FnOnce(Tensor<'g>, usize) -> Tensor<'g>) -> Result<Tensor<'g>> {
    let x = n.x(0)?;
    let old = n.opset() < 13;
    let axis = axis_of(n.int("axis", if old { 1 } else { -1 }), x.rank())?;
    if old && axis + 1 < x.rank() {
        return Ok(function(shape::flatten(x, axis as i64)?, 1).reshape(x.shape()));
    }
    Ok(function(x, axis))
}

fn hardmax(x: Tensor<'_>, axis: usize) -> Tensor<'_> {
    x.argmax_keepdims(axis).eq(along(x.graph().arange(x.dim(axis)), axis, x.rank())).cast(x.dtype())
}

/// The input in the dtype of its statistics, and the axes from `axis` on.
fn trailing<'g>(n: &Node<'_, 'g>) -> Result<(Tensor<'g>, Vec<usize>)> {
    let x = wide(n.x(0)?);
    let stash = n.dtype("stash_type")?;
    let x = stash.filter(|stash| stash.bytes() > x.dtype().bytes()).map_or(x, |stash| x.cast(stash));
    Ok((x, (axis_of(n.int("axis", -1), x.rank())?..x.rank()).collect()))
}

fn layer_norm<'g>(n: &Node<'_, 'g>) -> Result<Vec<Tensor<'g>>> {
    let (x, axes) = trailing(n)?;
    let mean = x.mean_keepdims(&axes[..]);
    let centred = x - mean;
    let factor = (centred.square().mean_keepdims(axes) + n.float("epsilon", 1e-5)).rsqrt();
    let scaled = centred * factor * n.x(1)?.cast(x.dtype());
    let y = n.optional(2)?.map_or(scaled, |bias| scaled + bias.cast(x.dtype())).cast(n.ty(0)?.0);
    let stash = n.dtype("stash_type")?.unwrap_or(F32);
    Ok(vec![y, mean.cast(stash), factor.cast(stash)])
}

pub fn rms_norm<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let (x, axes) = trailing(n)?;
    let weight = n.x(1)?;
    let unit = x * (x.square().mean_keepdims(axes) + n.float("epsilon", 1e-5)).rsqrt();
    Ok((unit * weight.cast(x.dtype())).cast(weight.dtype()))
}

fn batch_norm<'g>(n: &Node<'_, 'g>) -> Result<Vec<Tensor<'g>>> {
    let [given, weight, bias, old_mean, old_var] = n.xs()?;
    let x = wide(given);
    let eps = n.float("epsilon", 1e-5);
    let momentum = n.float("momentum", 0.9);
    ensure(n.flag("spatial", true), "BatchNormalization must have one mean for each channel")?;
    let [weight, bias, mean, var] = [weight, bias, old_mean, old_var].map(|it| it.cast(x.dtype()));
    let normalised = |mean: Tensor<'g>, var: Tensor<'g>| x.batch_norm(mean, var, weight, bias, eps).cast(given.dtype());
    if !n.flag("training_mode", false) {
        return Ok(vec![normalised(mean, var)]);
    }
    let axes: Vec<_> = (0..x.rank()).filter(|&axis| axis != 1).collect();
    let new_mean = x.mean(&axes[..]);
    let new_var = x.var(axes);
    let running = |old: Tensor<'g>, new: Tensor<'g>| (old * momentum + new * (1.0 - momentum)).cast(old_mean.dtype());
    Ok(vec![normalised(new_mean, new_var), running(mean, new_mean), running(var, new_var)])
}

fn group_norm<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    n.accept(&["stash_type"]);
    let [x, weight, bias] = n.xs()?;
    let groups = n.required("num_groups", Node::try_int)?;
    // In opset 18 there is one of each for a group.
    let [weight, bias] = [weight, bias].map(|it| if n.opset() < 21 { it.repeat(0, x.dim(1) / it.dim(0)) } else { it });
    Ok(x.group_norm(groups, weight, bias, n.float("epsilon", 1e-5)))
}

fn mean_variance<'g>(n: &Node<'_, 'g>, x: Tensor<'g>) -> Tensor<'g> {
    let axes = n.ints("axes").unwrap_or(vec![0, 2, 3]);
    let axes = if axes.is_empty() { (0..x.rank() as i64).collect() } else { axes };
    (x - x.mean_keepdims(&axes[..])) / (x.std_keepdims(axes) + n.float("epsilon", 1e-9))
}

/// Dividing by the greatest first keeps the powers from overflowing. A row of zeros stays that.
fn lp_normalise<'g>(n: &Node<'_, 'g>, x: Tensor<'g>) -> Tensor<'g> {
    let axis = n.int("axis", -1);
    let top = x.abs().max_with(axis, true, 0.0);
    let scaled = x / (top.gt(0) & top.isfinite()).select(top, 1);
    top.eq(0).select(0, scaled / scaled.norm_with(axis, true, n.int("p", 2) as f64))
}

fn local_response<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let size = n.g.dim(n.required("size", Node::try_int)?);
    let window = Pool::new(vec![size, n.g.dim(1)]).stride(1);
    let window = window.padding(vec![(size - 1) / 2, n.g.dim(0)]).padding_after(vec![size / 2, n.g.dim(0)]);
    Ok(widely(n.x(0)?, |x| {
        let plane = elements(x, x.shape().get(2..).unwrap_or_default());
        let mean = x.square().reshape((x.dim(0), 1, x.dim(1), plane)).avg_pool(window).reshape(x.shape());
        x / (mean * n.float("alpha", 1e-4) + n.float("bias", 1.0)).pow(n.float("beta", 0.75))
    }))
}

/// The loss of log-probabilities, whose classes are axis 1.
fn class_loss<'g>(n: &Node<'_, 'g>, x: Tensor<'g>) -> Result<Tensor<'g>> {
    let mut loss = ClassLoss::new().reduction(match n.choice("reduction", &["mean", "sum", "none"]) {
        "mean" => Reduction::Mean,
        "sum" => Reduction::Sum,
        _ => Reduction::None,
    });
    if let Some(label) = n.try_int("ignore_index") {
        loss = loss.ignore_index(label);
    }
    if let Some(weight) = n.optional(2)? {
        loss = loss.weight(weight.cast(x.dtype()));
    }
    Ok(move_axis(x, 1, x.rank().saturating_sub(1)).nll_loss_with(n.x(1)?, loss))
}

fn cross_entropy<'g>(n: &Node<'_, 'g>) -> Result<Vec<Tensor<'g>>> {
    let x = n.x(0)?;
    let log_probabilities = wide(x).log_softmax(1);
    Ok(vec![class_loss(n, log_probabilities)?.cast(x.dtype()), log_probabilities.cast(x.dtype())])
}
