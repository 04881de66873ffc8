//! Chains of two or three common layers on a batch of images, each made from a seed.

use std::cell::RefCell;

use anyhow::Result;
use symfuse::prelude::*;
use symfuse::split_mix;

/// `[batch, channels, height, width]`, from a few megabytes to a hundred.
const SHAPES: &[[usize; 4]] = &[
    [32, 64, 56, 56],
    [16, 256, 28, 28],
    [64, 512, 14, 14],
    [64, 1024, 7, 7],
    [4, 32, 256, 256],
    [1, 128, 192, 320],
    [8, 96, 75, 75],
    [2, 48, 300, 211],
    [128, 16, 32, 32],
    [24, 160, 35, 35],
];

/// What a layer is built with.
struct Site<'g, 's> {
    g: &'g Graph,
    x: Tensor<'g>,
    /// Its position in the chain, which its tensors are named after.
    depth: usize,
    /// In training, the parameters so far.
    trained: Option<&'s RefCell<Vec<Tensor<'g>>>>,
}

type Layer = for<'g> fn(&Site<'g, '_>) -> Tensor<'g>;

const LAYERS: &[(&str, Layer)] = &[
    ("conv1", |s| s.conv(s.channels(), 1, 1, Conv::new())),
    ("conv3", |s| s.conv(s.channels(), 1, 3, Conv::new().padding(1))),
    ("conv3_strided", |s| s.conv(2 * s.channels(), 1, 3, Conv::new().padding(1).stride(2))),
    ("conv3_dilated", |s| s.conv(s.channels(), 1, 3, Conv::new().padding(6).dilation(6))),
    ("conv3_narrowing", |s| s.conv(16, 1, 3, Conv::new().padding(1))),
    ("depthwise3", |s| s.conv(s.channels(), s.channels(), 3, Conv::new().padding(1))),
    ("depthwise5_strided", |s| s.conv(s.channels(), s.channels(), 5, Conv::new().padding(2).stride(2))),
    ("depthwise7", |s| s.conv(s.channels(), s.channels(), 7, Conv::new().padding(3))),
    ("grouped3", |s| s.conv(s.channels(), s.channels() / 8, 3, Conv::new().padding(1))),
    ("transposed4", |s| {
        let outputs = (s.channels() / 4).next_multiple_of(8);
        let weight = s.weight("w", &[s.channels(), outputs, 4, 4]);
        s.x.conv_transpose(weight, s.weight("b", &[outputs]), Conv::new().stride(2).padding(1))
    }),
    ("conv_1d", |s| {
        let weight = s.weight("w", &[s.channels(), s.channels(), 5]);
        s.x.flatten_axes(2, 3).conv(weight, None, Conv::new().padding(2)).reshape(s.x.shape())
    }),
    ("batch_norm_relu", |s| {
        let [mean, var] = ["mean", "var"].map(|name| s.frozen(name, &[s.channels()]));
        let [weight, bias] = ["w", "b"].map(|name| s.weight(name, &[s.channels()]));
        match s.trained {
            Some(_) => s.x.batch_norm_training(mean, var.abs(), weight, bias, 0.1, 1e-5)[0].relu(),
            None => s.x.batch_norm(mean, var.abs(), weight, bias, 1e-5).relu(),
        }
    }),
    ("group_norm_silu", |s| s.x.group_norm(8, s.weight("w", &[s.channels()]), None, 1e-5).silu()),
    ("instance_norm", |s| s.x.instance_norm(None, None, 1e-5)),
    ("layer_norm", |s| s.over_channels(|x| x.layer_norm(s.weight("w", &[s.channels()]), None, 1e-5))),
    ("softmax", |s| s.x.softmax(1)),
    ("linear_gelu", |s| s.over_channels(|x| x.linear(s.weight("w", &[s.channels(); 2]), None).gelu())),
    ("squeeze_excite", |s| {
        let gate = s.x.mean([2, 3]).linear(s.weight("w", &[s.channels(); 2]), None).sigmoid();
        s.x * gate.unsqueeze(-1).unsqueeze(-1)
    }),
    ("max_pool3", |s| s.x.max_pool(Pool::new(3).stride(2).padding(1))),
    ("max_pool5", |s| s.x.max_pool(Pool::new(5).stride(1).padding(2))),
    ("avg_pool2", |s| s.x.avg_pool(Pool::new(2).ceil_mode(true))),
    ("nearest", |s| {
        [2, 3].into_iter().fold(s.x, |x, axis| x.take((s.g.arange(x.dim(axis) * 3 / 2) * 2).floor_div(3), axis))
    }),
    ("linear_resize", |s| [2, 3].into_iter().fold(s.x, |x, axis| s.stretched(x, axis))),
    ("pad", |s| s.x.pad(2, 1, 1).pad(3, 1, 1)),
    ("concat", |s| s.g.concat([s.x, s.x.tanh()], 1)),
    ("transpose", |s| s.x.transpose(2, 3)),
    ("channel_shuffle", |s| {
        let [batch, channels, height, width] = s.x.dims();
        s.x.reshape([batch, s.g.dim(2), channels / 2, height, width]).transpose(1, 2).reshape(s.x.shape())
    }),
    ("gather", |s| s.x.take(s.g.input(format!("{}.rows", s.depth), I64, [s.x.dim(2)]), 2)),
    ("centre", |s| s.x - s.x.mean_keepdims(3)),
];

impl<'g> Site<'g, '_> {
    fn channels(&self) -> usize {
        self.x.dim(1).as_constant().expect("the shapes are fixed") as usize
    }

    fn weight(&self, name: &str, shape: &[usize]) -> Tensor<'g> {
        let Some(trained) = self.trained else { return self.frozen(name, shape) };
        let parameter = self.g.variable(format!("{}.{name}", self.depth), self.x.dtype(), shape).range(-0.1, 0.1);
        trained.borrow_mut().push(parameter);
        parameter
    }

    fn frozen(&self, name: &str, shape: &[usize]) -> Tensor<'g> {
        self.g.weight(format!("{}.{name}", self.depth), self.x.dtype(), shape).range(-0.1, 0.1)
    }

    fn conv(&self, outputs: usize, groups: usize, taps: usize, options: Conv) -> Tensor<'g> {
        let weight = self.weight("w", &[outputs, self.channels() / groups, taps, taps]);
        self.x.conv(weight, self.weight("b", &[outputs]), options.groups(groups))
    }

    fn over_channels(&self, layer: impl FnOnce(Tensor<'g>) -> Tensor<'g>) -> Tensor<'g> {
        layer(self.x.permute([0, 2, 3, 1])).permute([0, 3, 1, 2])
    }

    /// `x`, linearly interpolated to one and a half times its length along `axis`.
    fn stretched(&self, x: Tensor<'g>, axis: usize) -> Tensor<'g> {
        let thirds = self.g.arange(x.dim(axis) * 3 / 2) * 2;
        let left = thirds.floor_div(3);
        let right = (left + 1).minimum(self.g.size_value(I64, x.dim(axis) - 1));
        let share = (axis + 1..4).fold((thirds % 3).cast(x.dtype()) / 3.0, |share, _| share.unsqueeze(-1));
        x.take(left, axis) * (1.0 - share) + x.take(right, axis) * share
    }
}

/// A chain of layers, with the type and the layout of its images.
pub struct Chain {
    layers: Vec<(&'static str, Layer)>,
    shape: [usize; 4],
    dtype: DType,
    /// Whether the input and the output have their channels last.
    channels_last: bool,
}

impl Chain {
    pub fn new(seed: u64) -> Chain {
        let choice = |which: u64, count: usize| split_mix(seed, which) as usize % count;
        Chain {
            layers: (0..2 + choice(0, 2) as u64).map(|depth| LAYERS[choice(4 + depth, LAYERS.len())]).collect(),
            shape: SHAPES[choice(1, SHAPES.len())],
            dtype: [F16, BF16, F32][choice(2, 3)],
            channels_last: choice(3, 2) == 0,
        }
    }

    /// The order of the axes of its input and its output.
    fn order(&self) -> [usize; 4] {
        if self.channels_last { [0, 2, 3, 1] } else { [0, 1, 2, 3] }
    }

    /// Random images in `[-1, 1]`. They repeat, since drawing each element would take longer than all else.
    pub fn images(&self) -> Result<Array> {
        let period = Array::from(Vec::from_iter((0..4099).map(|at| (split_mix(0, at) % 2001) as f32 / 1000.0 - 1.0)))
            .cast(self.dtype)?;
        let bytes = self.shape.iter().product::<usize>() * self.dtype.bytes();
        let mut repeated = period.as_bytes().repeat(bytes.div_ceil(period.as_bytes().len()));
        repeated.truncate(bytes);
        Ok(Array::from_bytes(self.dtype, self.order().map(|axis| self.shape[axis]), repeated)?)
    }

    /// With `gradients`, its outputs are those of half the sum of the squares, by the images and by each parameter.
    pub fn graph(&self, gradients: bool) -> Graph {
        let g = Graph::new();
        let order = self.order();
        let back = if self.channels_last { [0, 3, 1, 2] } else { [0, 1, 2, 3] };
        let images = g.input("x", self.dtype, order.map(|axis| self.shape[axis])).range(-1.0, 1.0);
        let (mut x, trained) = (images.permute(back), RefCell::new(vec![images]));
        for (depth, (_, layer)) in self.layers.iter().enumerate() {
            x = layer(&Site { g: &g, x, depth, trained: gradients.then_some(&trained) });
        }
        let y = x.permute(order);
        let outputs = if gradients { y.vjp(trained.into_inner(), y) } else { vec![y] };
        outputs.into_iter().enumerate().for_each(|(at, output)| g.output(format!("y{at}"), output));
        g
    }
}

impl std::fmt::Display for Chain {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let names = Vec::from_iter(self.layers.iter().map(|(name, _)| *name)).join(" ");
        write!(f, "{names} of {}{:?} {}", self.dtype, self.shape, if self.channels_last { "NHWC" } else { "NCHW" })
    }
}
