//! Losses. Halves are compared and reduced in `F32`.

use super::index::as_indices;
use super::matmul::per_feature;
use super::network::log_partition;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::args::Axis;
use crate::graph::expand::{common_dtype, without};
use crate::graph::op::operations;
use crate::graph::param::{Form, Param, Value};
use crate::graph::{Graph, Tensor};
use crate::scalar::Reducer;

operations! {
    impl Tensor {
        /// `(x - target)^2`, where the two have one shape. Every loss takes a `reduction`: `"mean"`, `"sum"`,
        /// `"batchmean"` (the sum, divided by the first size) or `"none"`. In Rust, `x.mse_loss(target)` or
        /// `x.mse_loss_with(target, reduction)`, and likewise for the next four.
        MseLoss: fn new_mse_loss(x: Tensor<'g>, target: Tensor<'g>, reduction: Reduction = "mean") {
            compare("mse_loss", x, target, reduction, |x, target| (x - target).square())
        }

        /// `abs(x - target)`.
        L1Loss: fn new_l1_loss(x: Tensor<'g>, target: Tensor<'g>, reduction: Reduction = "mean") {
            compare("l1_loss", x, target, reduction, |x, target| (x - target).abs())
        }

        /// Half the squared difference up to a difference of `delta`, and a straight line from there on.
        HuberLoss: fn new_huber_loss(
            x: Tensor<'g>, target: Tensor<'g>, reduction: Reduction = "mean", delta: f64 = 1.0,
        ) {
            if delta.is_nan() || delta <= 0.0 {
                return Err(Error::new(format!("delta cannot be {delta}")).help("it must be positive"));
            }
            compare("huber_loss", x, target, reduction, |x, target| {
                let error = x - target;
                let distance = (x - target).abs();
                distance.le(delta).select(error.square() * 0.5, (distance - 0.5 * delta) * delta)
            })
        }

        /// `-(pos_weight * target * log(p) + (1 - target) * log(1 - p))` where `p = sigmoid(logits)`, without overflow.
        BinaryCrossEntropyWithLogits: fn new_binary_cross_entropy_with_logits(
            logits: Tensor<'g>, target: Tensor<'g>, reduction: Reduction = "mean", pos_weight: Option<Tensor<'g>> = None,
        ) {
            pos_weight.map(|weight| common_dtype(&[logits, weight])).transpose()?;
            compare("binary_cross_entropy_with_logits", logits, target, reduction, |x, target| {
                let weigh = |weight: Tensor<'g>| target * weight.cast(x.dtype()).broadcast_to(x.extents());
                pos_weight.map_or(target, weigh) * (-x).softplus() + (1.0 - target) * x.softplus()
            })
        }

        /// `target * (log(target) - x)`, and 0 where `target` is. `x` holds log-probabilities and `target`
        /// probabilities, so with `"batchmean"` it is the mean Kullback-Leibler divergence of a matrix's rows.
        KlDiv: fn new_kl_div(x: Tensor<'g>, target: Tensor<'g>, reduction: Reduction = "mean") {
            compare("kl_div", x, target, reduction, |x, target| target.eq(0.0).select(0.0, target * (target.log() - x)))
        }

        /// `-x` at `labels`, where `x` holds log-probabilities. The classes are its last axis, and `labels` are integers
        /// in the shape of the others. A row counts by the `weight` of its label, in the mean too, and not at all if
        /// that is `ignore_index`. Any other label that is negative or too large fails the run. `label_smoothing` moves
        /// that share of each label evenly onto all classes. In Rust, `x.nll_loss(labels)` or
        /// `x.nll_loss_with(labels, ClassLoss::new().ignore_index(-100))`.
        NllLoss: fn new_nll_loss(
            x: Tensor<'g>, labels: Tensor<'g>, reduction: Reduction = "mean", ignore_index: Option<i64> = None,
            label_smoothing: f64 = 0.0, weight: Option<Tensor<'g>> = None,
        ) {
            x.widened("nll_loss")?;
            ClassLoss { reduction, ignore_index, label_smoothing, weight }.of(x, labels, |x| -x)
        }

        /// `NllLoss` of `log_softmax(logits)`. In Rust, `logits.cross_entropy(labels)` or
        /// `logits.cross_entropy_with(labels, options)`.
        CrossEntropy: fn new_cross_entropy(
            logits: Tensor<'g>, labels: Tensor<'g>, reduction: Reduction = "mean", ignore_index: Option<i64> = None,
            label_smoothing: f64 = 0.0, weight: Option<Tensor<'g>> = None,
        ) {
            let x = logits.widened("cross_entropy")?;
            let axis = Axis(-1).of(&logits.extents())?;
            let top = x.reduce(Reducer::Max, &[axis], true).stop_gradient();
            let partition = log_partition(x - top, axis);
            ClassLoss { reduction, ignore_index, label_smoothing, weight }.of(logits, labels, |x| partition - (x - top))
        }
    }
}

/// How the losses of the elements or rows become one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// Their sum, divided by the size of the first axis.
    BatchMean,
    /// They stay as they are.
    None,
}

impl Reduction {
    const NAMES: [(Reduction, &str); 4] =
        [(Self::Mean, "mean"), (Self::Sum, "sum"), (Self::BatchMean, "batchmean"), (Self::None, "none")];

    fn of(self, losses: Tensor<'_>) -> Tensor<'_> {
        match self {
            Reduction::Mean => losses.mean(..),
            Reduction::Sum => losses.sum(..),
            Reduction::BatchMean => losses.sum(..) / losses.graph.size_value(losses.dtype(), losses.dim(0)),
            Reduction::None => losses,
        }
    }
}

impl<'g> Param<'g> for Reduction {
    const FORM: Form = Form::Plain;

    fn into_value(self, _: &'g Graph) -> Value {
        Value::Text(Self::NAMES[self as usize].1.into())
    }

    fn from_value(g: &'g Graph, value: &Value) -> Result<Self> {
        let text = String::from_value(g, value)?;
        let found = Self::NAMES.iter().find(|(_, name)| *name == text).map(|(reduction, _)| *reduction);
        found.ok_or_else(|| Error::new(format!("must be one of {:?}, not {text:?}", Self::NAMES.map(|(_, name)| name))))
    }
}

/// The options of [`Tensor::cross_entropy_with`] and [`Tensor::nll_loss_with`].
#[derive(Clone, Copy, Debug, Default)]
pub struct ClassLoss<'g> {
    reduction: Reduction,
    ignore_index: Option<i64>,
    label_smoothing: f64,
    weight: Option<Tensor<'g>>,
}

impl<'g> ClassLoss<'g> {
    /// The mean over all rows, with every class counting alike.
    pub fn new() -> Self {
        Self::default()
    }

    /// How the rows' losses become one.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// Leaves out the rows with this label.
    pub fn ignore_index(self, label: i64) -> Self {
        Self { ignore_index: Some(label), ..self }
    }

    /// Moves this share of each label evenly onto all classes.
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self { label_smoothing, ..self }
    }

    /// How much each class counts.
    pub fn weight(self, weight: Tensor<'g>) -> Self {
        Self { weight: Some(weight), ..self }
    }

    /// The loss, where `surprise` turns all of each row of `scores`, or one element of each, into `-log(probability)`.
    fn of(
        self,
        scores: Tensor<'g>,
        labels: Tensor<'g>,
        surprise: impl Fn(Tensor<'g>) -> Tensor<'g>,
    ) -> Result<Tensor<'g>> {
        let g = scores.graph;
        let shape = scores.extents();
        let wide = scores.dtype().computed_as();
        let smoothing = self.label_smoothing;
        if !(0.0..=1.0).contains(&smoothing) {
            return Err(Error::new(format!("label smoothing cannot be {smoothing}")).help("it must be from 0 to 1"));
        }
        let axis = Axis(-1).of(&shape)?;
        let rows = without(&shape, &[axis]).into();
        let labels = as_indices(labels)?.conform(&rows, || {
            Error::new(format!("the labels {} do not fit the logits {shape}", labels.extents()))
                .help(format!("give one class for each row, in the shape {rows}"))
        })?;
        let weight =
            self.weight.map(|weight| per_feature(weight, "weight", scores)).transpose()?.map(|it| it.cast(wide));
        let kept = self.ignore_index.map(|ignored| labels.ne(ignored));
        let keep = |x: Tensor<'g>| kept.map_or(x, |kept| kept.select(x, 0));
        // Indexing would count a negative label from the end, and so silently take -100 for a class.
        let labels = keep(labels.lt(0).select(g.size_value(DType::I64, &shape[axis]), labels));

        let narrow = scores.dtype();
        let scores = scores.cast(wide);
        let shares = weight.map(|weight| weight.take(labels, 0));
        let chosen = surprise(scores.take_along_axis(labels.unsqueeze(-1), axis)).squeeze(-1);
        let mut losses = shares.map_or(chosen, |shares| chosen * shares);
        if smoothing > 0.0 {
            let all = weight.map_or(surprise(scores), |weight| surprise(scores) * weight);
            losses = losses * (1.0 - smoothing) + all.mean(-1) * smoothing;
        }
        let loss = match self.reduction {
            Reduction::Mean if kept.is_some() || shares.is_some() => {
                keep(losses).sum(..) / keep(shares.unwrap_or_else(|| g.ones(wide, rows))).sum(..)
            }
            reduction => reduction.of(keep(losses)),
        };
        Ok(loss.cast(narrow))
    }
}

/// Declares a loss's two methods: one that takes the mean, and one with every option.
macro_rules! methods {
    ($($what:literal: $op:ident => $plain:ident, $with:ident $(, $option:ident: $type:ty = $default:expr)?;)*) => {
        impl<'g> Tensor<'g> {$(
            #[doc = concat!("The mean of ", $what, ". `target` has the same shape.")]
            #[track_caller]
            pub fn $plain(self, target: Tensor<'g>) -> Tensor<'g> {
                self.$op(target, Reduction::Mean $(, $default)?)
            }

            #[doc = concat!("As [`", stringify!($plain), "`](Self::", stringify!($plain), "), with PyTorch's options.")]
            #[track_caller]
            pub fn $with(self, target: Tensor<'g>, reduction: Reduction $(, $option: $type)?) -> Tensor<'g> {
                self.$op(target, reduction $(, $option)?)
            }
        )*}
    };
}
methods! {
    "`(self - target)^2`": new_mse_loss => mse_loss, mse_loss_with;
    "`abs(self - target)`": new_l1_loss => l1_loss, l1_loss_with;
    "half the squared differences, continued straight beyond 1": new_huber_loss =>
        huber_loss, huber_loss_with, delta: f64 = 1.0;
    "the cross-entropy of `target` and `sigmoid(self)`": new_binary_cross_entropy_with_logits =>
        binary_cross_entropy_with_logits, binary_cross_entropy_with_logits_with,
        pos_weight: impl Into<Option<Tensor<'g>>> = None;
    "`target * (log(target) - self)`": new_kl_div => kl_div, kl_div_with;
}

impl<'g> Tensor<'g> {
    /// The mean of `-log_softmax(self)` at `labels`. The classes are the last axis, and `labels` are integers in the
    /// shape of the others. A label that is negative or too large fails the run.
    #[track_caller]
    pub fn cross_entropy(self, labels: Tensor<'g>) -> Tensor<'g> {
        self.cross_entropy_with(labels, ClassLoss::new())
    }

    /// [`cross_entropy`](Self::cross_entropy) with ignored labels, smoothing, weights or another reduction.
    #[track_caller]
    pub fn cross_entropy_with(self, labels: Tensor<'g>, options: ClassLoss<'g>) -> Tensor<'g> {
        self.new_cross_entropy(labels, options.reduction, options.ignore_index, options.label_smoothing, options.weight)
    }

    /// As [`cross_entropy`](Self::cross_entropy), of log-probabilities rather than logits.
    #[track_caller]
    pub fn nll_loss(self, labels: Tensor<'g>) -> Tensor<'g> {
        self.nll_loss_with(labels, ClassLoss::new())
    }

    /// [`nll_loss`](Self::nll_loss) with ignored labels, smoothing, weights or another reduction.
    #[track_caller]
    pub fn nll_loss_with(self, labels: Tensor<'g>, options: ClassLoss<'g>) -> Tensor<'g> {
        self.new_nll_loss(labels, options.reduction, options.ignore_index, options.label_smoothing, options.weight)
    }
}

/// Reduces the `loss` of each element. Nothing broadcasts: `[n, 1]` against `[n]` would silently compare all pairs.
fn compare<'g>(
    function: &str,
    x: Tensor<'g>,
    target: Tensor<'g>,
    reduction: Reduction,
    loss: impl FnOnce(Tensor<'g>, Tensor<'g>) -> Tensor<'g>,
) -> Result<Tensor<'g>> {
    common_dtype(&[x, target])?;
    let target = target.conform(&x.extents(), || {
        Error::new(format!("the target {} does not fit {}", target.extents(), x.extents()))
            .help("the shapes must match; `squeeze` or `broadcast_to` one of them")
    })?;
    x.widely(function, |x| reduction.of(loss(x, target.cast(x.dtype()))))
}
