//! The norms of `[batch, channels, ..]`, which have a weight and a bias for each channel.

use crate::error::{Error, Result};
use crate::graph::Tensor;
use crate::graph::expand::{common_dtype, without};
use crate::graph::op::operations;
use crate::ir::View;
use crate::size::{Shape, Size};

operations! {
    impl Tensor {
        /// `(x - mean) / sqrt(var + eps) * weight + bias`, where `x` is `[batch, channels, ..]` and the others are
        /// `[channels]`. Beside halves they may be `F32`.
        BatchNorm: pub fn batch_norm(
            x: Tensor<'g>, mean: Tensor<'g>, var: Tensor<'g>,
            weight: Option<Tensor<'g>> = None, bias: Option<Tensor<'g>> = None, eps: f64 = 1e-5,
        ) {
            let centred = x.widened("batch_norm")? - along_channels(mean, "mean", x)?;
            affine(x, centred * (along_channels(var, "variance", x)? + eps).rsqrt(), weight, bias, along_channels)
        }

        /// `BatchNorm` with the mean and variance of each channel of `x` itself. The second and third results are the
        /// next running statistics, to update their variables with: `running * (1 - momentum) + new * momentum`, where
        /// the new variance is the unbiased one.
        BatchNormTraining: pub fn batch_norm_training(
            x: Tensor<'g>, running_mean: Tensor<'g>, running_var: Tensor<'g>, weight: Option<Tensor<'g>> = None,
            bias: Option<Tensor<'g>> = None, momentum: f64 = 0.1, eps: f64 = 1e-5,
        ) -> [Tensor<'g>; 3] {
            let wide = x.widened("batch_norm_training")?;
            let channels = channels(x)?;
            let count = without(&x.extents(), &[1]).iter().product::<Size>();
            x.graph.require_at_most(&2.into(), &count, || {
                Error::new(format!("cannot estimate a variance from {}", x.extents()))
                    .help("each channel needs two elements or more; use a larger batch")
            })?;
            let others = without(&Vec::from_iter(0..x.rank()), &[1]);
            let mean = wide.mean(&others[..]);
            let var = wide.var(&others[..]);
            let [all, free] = [count.clone(), count - 1].map(|count| x.graph.size_value(wide.dtype(), count));
            let next = |running: Tensor<'g>, what: &str, new: Tensor<'g>| {
                let old = per_channel(running, what, x, &channels)?.cast(wide.dtype());
                Ok::<_, Error>((old * (1.0 - momentum) + new * momentum).cast(running.dtype()))
            };
            Ok([
                x.batch_norm(mean, var, weight, bias, eps),
                next(running_mean, "running mean", mean)?,
                next(running_var, "running variance", var * (all / free))?,
            ])
        }

        /// Splits the channels of `[batch, channels, ..]` into `groups`, gives each group of each example mean 0 and
        /// variance 1, and applies a `weight` and a `bias` of `[channels]`.
        GroupNorm: pub fn group_norm(
            x: Tensor<'g>, groups: Size,
            weight: Option<Tensor<'g>> = None, bias: Option<Tensor<'g>> = None, eps: f64 = 1e-5,
        ) {
            let shape = x.extents();
            let (share, left) = channels(x)?.div_mod(&groups);
            let uneven = || {
                Error::new(format!("cannot split the channels of {shape} into {groups} groups"))
                    .help(format!("the number of groups must divide {}", shape[1]))
            };
            x.graph.require_at_most(&Size::ONE, &groups, uneven)?;
            x.graph.require_equal(&left, &Size::ZERO, uneven)?;
            let rows = x.widened("group_norm")?.reshape((&shape[0], groups, share * shape[2..].iter().product::<Size>()));
            affine(x, rows.layer_norm(None, None, eps).reshape(shape), weight, bias, along_channels)
        }

        /// `GroupNorm` with each channel as a group of its own.
        InstanceNorm: pub fn instance_norm(
            x: Tensor<'g>, weight: Option<Tensor<'g>> = None, bias: Option<Tensor<'g>> = None, eps: f64 = 1e-5,
        ) {
            Ok(x.group_norm(channels(x)?, weight, bias, eps))
        }
    }
}

fn channels(x: Tensor<'_>) -> Result<Size> {
    x.extents().get(1).cloned().ok_or_else(|| {
        Error::new(format!("expected [batch, channels, ..], but was given {x:?}")).help("`unsqueeze` adds an axis")
    })
}

/// `parameter`, which must be `[channels]` in the dtype of `x` or the one that `x` is computed in.
pub(super) fn per_channel<'g>(parameter: Tensor<'g>, what: &str, x: Tensor<'g>, channels: &Size) -> Result<Tensor<'g>> {
    if parameter.dtype() != x.dtype().computed_as() {
        common_dtype(&[x, parameter])?;
    }
    parameter.conform(&[channels].into(), || {
        Error::new(format!("the {what} {} does not fit {channels} channels", parameter.extents()))
            .help(format!("its shape must be [{channels}]"))
    })
}

/// `parameter` in the dtype that `x` is computed in, and in a shape that broadcasts along its channels.
fn along_channels<'g>(parameter: Tensor<'g>, what: &str, x: Tensor<'g>) -> Result<Tensor<'g>> {
    let channels = channels(x)?;
    let shape = Shape::from(vec![1; x.rank() - 1]).with(0, channels.clone());
    let parameter = per_channel(parameter, what, x, &channels)?.cast(x.dtype().computed_as());
    Ok(parameter.view(View::new(shape, |index| index[..1].to_vec())))
}

/// `normalised * weight + bias`, in the dtype of `x`. `along` checks each parameter and fits it to `x`.
pub(super) fn affine<'g>(
    x: Tensor<'g>,
    mut normalised: Tensor<'g>,
    weight: Option<Tensor<'g>>,
    bias: Option<Tensor<'g>>,
    along: fn(Tensor<'g>, &str, Tensor<'g>) -> Result<Tensor<'g>>,
) -> Result<Tensor<'g>> {
    if let Some(weight) = weight {
        normalised *= along(weight, "weight", x)?;
    }
    if let Some(bias) = bias {
        normalised += along(bias, "bias", x)?;
    }
    Ok(normalised.cast(x.dtype()))
}
