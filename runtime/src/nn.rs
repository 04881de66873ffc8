//! Layers that own their parameters.
//!
//! A layer declares its parameters when it is first applied, with the sizes of that input, and uses the same ones each time after.
//! They have PyTorch's names and initial distributions. They are `F32` variables, which are cast to the dtype of the input: to
//! train in mixed precision, give the layers halves.
//!
//! ```
//! # use symfuse::prelude::*;
//! let g = Graph::new();
//! let encoder = nn::linear("encoder", 64);
//! let [a, b] = ["a", "b"].map(|name| encoder.apply(g.input(name, BF16, [32, 784])));
//! g.output("similarity", (a * b).sum(-1));
//! assert_eq!(Vec::from_iter(g.variables().iter().flat_map(|it| it.name())), ["encoder.weight", "encoder.bias"]);
//! ```

use std::cell::OnceCell;

use crate::{Attention, Conv, DType, Dim, Graph, Init, Shape, Tensor};

/// A layer of the kind `K`, which this module's functions make.
#[derive(Clone, Debug)]
pub struct Layer<'g, K> {
    name: String,
    kind: K,
    has_bias: bool,
    /// The dtype of its parameters, if they are weights.
    frozen: Option<DType>,
    /// Room for those of any kind.
    parameters: [OnceCell<Tensor<'g>>; 8],
}

/// The kind of a [`linear`] layer.
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    outputs: usize,
}

/// The kind of a [`conv`] layer.
#[derive(Clone, Debug)]
pub struct Convolution {
    outputs: usize,
    kernel: Vec<usize>,
    groups: usize,
    options: Conv,
}

/// The kind of a norm.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    over: Over,
    eps: f64,
}

#[derive(Clone, Copy, Debug)]
enum Over {
    Layer,
    Rms,
    Groups(usize),
    Batch,
}

/// The kind of an [`embedding`].
#[derive(Clone, Copy, Debug)]
pub struct Embedding {
    shape: [usize; 2],
}

/// The kind of an [`attention`] layer.
#[derive(Clone, Copy, Debug)]
pub struct MultiHead {
    heads: usize,
}

/// A linear layer along the last axis, with a `weight` and a `bias`.
pub fn linear<'g>(name: impl Into<String>, outputs: usize) -> Layer<'g, Linear> {
    Layer::new(name, Linear { outputs })
}

/// A convolution of `[batch, channels, ..]`, with a `weight` and a `bias`. `kernel` has a side for each further axis.
pub fn conv<'g>(
    name: impl Into<String>,
    outputs: usize,
    kernel: impl Into<Vec<usize>>,
    options: Conv,
) -> Layer<'g, Convolution> {
    Layer::new(name, Convolution { outputs, kernel: kernel.into(), groups: 1, options })
}

/// A layer norm along the last axis, with a `weight` and a `bias`.
pub fn layer_norm<'g>(name: impl Into<String>) -> Layer<'g, Norm> {
    Layer::new(name, Norm { over: Over::Layer, eps: 1e-5 })
}

/// An RMS norm along the last axis, with a `weight`.
pub fn rms_norm<'g>(name: impl Into<String>) -> Layer<'g, Norm> {
    Layer::new(name, Norm { over: Over::Rms, eps: 1e-6 }).without_bias()
}

/// A group norm of `[batch, channels, ..]`, with a `weight` and a `bias`.
pub fn group_norm<'g>(name: impl Into<String>, groups: usize) -> Layer<'g, Norm> {
    Layer::new(name, Norm { over: Over::Groups(groups), eps: 1e-5 })
}

/// A batch norm, which also has a `running_mean` and a `running_var`. Its first application updates them, unless it is frozen or
/// the graph is [for evaluation](Graph::for_evaluation).
pub fn batch_norm<'g>(name: impl Into<String>) -> Layer<'g, Norm> {
    Layer::new(name, Norm { over: Over::Batch, eps: 1e-5 })
}

/// A table with a `weight` of `width` elements for each of `count` ids.
pub fn embedding<'g>(name: impl Into<String>, count: usize, width: usize) -> Layer<'g, Embedding> {
    Layer::new(name, Embedding { shape: [count, width] })
}

/// Multi-head attention, with the linear layers `q_proj`, `k_proj`, `v_proj` and `out_proj`.
pub fn attention<'g>(name: impl Into<String>, heads: usize) -> Layer<'g, MultiHead> {
    Layer::new(name, MultiHead { heads })
}

impl<'g, K> Layer<'g, K> {
    fn new(name: impl Into<String>, kind: K) -> Self {
        Layer { name: name.into(), kind, has_bias: true, frozen: None, parameters: Default::default() }
    }

    /// Gives it a bias or none.
    pub fn bias(self, has_bias: bool) -> Self {
        Layer { has_bias, ..self }
    }

    /// Leaves out the bias.
    pub fn without_bias(self) -> Self {
        self.bias(false)
    }

    /// Makes its parameters weights of `dtype`, which have to be supplied and are never trained.
    pub fn frozen(self, dtype: DType) -> Self {
        Layer { frozen: Some(dtype), ..self }
    }

    /// The parameter in `slot`, which is declared if this is its first use.
    #[track_caller]
    fn parameter(&self, g: &'g Graph, slot: usize, part: &str, shape: impl Into<Shape>, init: Init) -> Tensor<'g> {
        if let Some(&declared) = self.parameters[slot].get() {
            return declared;
        }
        let name = format!("{}.{part}", self.name);
        let declared = match self.frozen {
            Some(dtype) => g.weight(name, dtype, shape),
            None => g.variable(name, DType::F32, shape).init(init),
        };
        *self.parameters[slot].get_or_init(|| declared)
    }

    /// The weight of `shape` and the bias of a product with `x`, in its dtype. They take the slots from `slot` on.
    #[track_caller]
    fn affine(
        &self,
        x: Tensor<'g>,
        slot: usize,
        prefix: &str,
        shape: Vec<Dim<'g>>,
    ) -> (Tensor<'g>, Option<Tensor<'g>>) {
        let fan_in: i64 = shape[1..].iter().map(|extent| extent.as_constant().unwrap_or(1)).product();
        let high = (fan_in.max(1) as f64).sqrt().recip();
        let init = Init::Uniform { low: -high, high, seed: 0 };
        let weight = self.parameter(x.graph(), slot, &format!("{prefix}weight"), &shape[..], init.clone());
        let mut bias = None;
        if self.has_bias {
            bias =
                Some(self.parameter(x.graph(), slot + 1, &format!("{prefix}bias"), &shape[..1], init).cast(x.dtype()));
        }
        (weight.cast(x.dtype()), bias)
    }
}

impl<'g> Layer<'g, Linear> {
    /// Applies it.
    #[track_caller]
    pub fn apply(&self, x: Tensor<'g>) -> Tensor<'g> {
        let (weight, bias) = self.affine(x, 0, "", vec![x.graph().dim(self.kind.outputs), x.dim(-1)]);
        x.linear(weight, bias).named(&self.name)
    }
}

impl<'g> Layer<'g, Convolution> {
    /// Divides the channels into groups that do not mix.
    pub fn groups(mut self, groups: usize) -> Self {
        self.kind.groups = groups;
        self.kind.options = self.kind.options.groups(groups);
        self
    }

    /// Applies it.
    #[track_caller]
    pub fn apply(&self, x: Tensor<'g>) -> Tensor<'g> {
        let Convolution { outputs, kernel, groups, options } = &self.kind;
        let sides = kernel.iter().map(|&side| x.graph().dim(side));
        let (weight, bias) =
            self.affine(x, 0, "", [x.graph().dim(*outputs), x.dim(1) / *groups].into_iter().chain(sides).collect());
        x.conv(weight, bias, options.clone()).named(&self.name)
    }
}

impl<'g> Layer<'g, Norm> {
    /// Sets what is added to the variance or the mean square.
    pub fn eps(mut self, eps: f64) -> Self {
        self.kind.eps = eps;
        self
    }

    /// Applies it. Beside halves its parameters stay in `F32`.
    #[track_caller]
    pub fn apply(&self, x: Tensor<'g>) -> Tensor<'g> {
        let (g, Norm { over, eps }) = (x.graph(), self.kind);
        let shape = [x.dim(if let Over::Layer | Over::Rms = over { -1 } else { 1 })];
        let dtype = if x.dtype().is_half() { self.frozen.unwrap_or(DType::F32) } else { x.dtype() };
        let weight = self.parameter(g, 0, "weight", shape, Init::Ones).cast(dtype);
        let bias =
            if self.has_bias { Some(self.parameter(g, 1, "bias", shape, Init::Zeros).cast(dtype)) } else { None };
        let normalised = match over {
            Over::Layer => x.layer_norm(weight, bias, eps),
            Over::Rms => bias.into_iter().fold(x.rms_norm(weight, eps), |y, bias| y + bias.cast(y.dtype())),
            Over::Groups(groups) => x.group_norm(groups, weight, bias, eps),
            Over::Batch => {
                let is_first = self.parameters[2].get().is_none();
                let mean = self.parameter(g, 2, "running_mean", shape, Init::Zeros);
                let variance = self.parameter(g, 3, "running_var", shape, Init::Ones);
                if self.frozen.is_some() {
                    return x.batch_norm(mean.cast(dtype), variance.cast(dtype), weight, bias, eps).named(&self.name);
                }
                let [y, next_mean, next_variance] =
                    x.batch_norm_training(mean.cast(dtype), variance.cast(dtype), weight, bias, 0.1, eps);
                if is_first {
                    g.update(mean, next_mean.cast(mean.dtype()));
                    g.update(variance, next_variance.cast(variance.dtype()));
                }
                y
            }
        };
        normalised.named(&self.name)
    }
}

impl<'g> Layer<'g, Embedding> {
    /// The whole table, as a head that is tied to it needs it.
    #[track_caller]
    pub fn table(&self, g: &'g Graph) -> Tensor<'g> {
        self.parameter(g, 0, "weight", self.kind.shape, Init::Normal { mean: 0.0, std: 1.0, seed: 0 })
    }

    /// The row of each of `ids`, in the table's dtype.
    #[track_caller]
    pub fn apply(&self, ids: Tensor<'g>) -> Tensor<'g> {
        self.table(ids.graph()).embedding(ids).named(&self.name)
    }
}

impl<'g> Layer<'g, MultiHead> {
    /// Lets `x` attend to `context`, which may be itself. Both are `[batch, length, width]`.
    #[track_caller]
    pub fn apply(&self, x: Tensor<'g>, context: Tensor<'g>, options: Attention<'g>) -> Tensor<'g> {
        let [batch, length, width] = x.dims();
        let mut heads = Vec::new();
        for (at, (prefix, input)) in
            [("q_proj.", x), ("k_proj.", context), ("v_proj.", context)].into_iter().enumerate()
        {
            let (weight, bias) = self.affine(input, 2 * at, prefix, vec![width, input.dim(-1)]);
            heads.push(
                input
                    .linear(weight, bias)
                    .reshape((batch, input.dim(1), self.kind.heads, width / self.kind.heads))
                    .transpose(1, 2),
            );
        }
        let mixed =
            heads[0].attention_with(heads[1], heads[2], options).transpose(1, 2).reshape([batch, length, width]);
        let (weight, bias) = self.affine(mixed, 6, "out_proj.", vec![width, width]);
        mixed.linear(weight, bias).named(&self.name)
    }
}
