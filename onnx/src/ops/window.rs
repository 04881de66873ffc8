//! Windows that slide over the spatial axes of `[batch, channels, spatial..]`.

use symfuse_compiler::dtype::DType::{Bool, I64};
use symfuse_compiler::error::Result;
use symfuse_compiler::graph::{Combine, Conv, Dim, Pool, Tensor};

use super::{along, elements, ensure, operators, wide, widely};
use crate::node::Node;

operators! {
    "Conv" Product => |n| conv(n, n.x(0)?, n.x(1)?, n.optional(2)?)?;
    "ConvTranspose" Product => |n| conv_transpose(n)?;
    "CausalConvWithState" Product => |n| causal_conv(n)?;
    "MaxPool" Keeps => |n| max_pool(n)?;
    /// With `ceil_mode` and `count_include_pad`, the part of a window beyond the padding is not counted, as in PyTorch
    /// and onnxruntime. In a dilated window, which PyTorch lacks, it is counted, as in ONNX's reference evaluator.
    "AveragePool" => |n| average_pool(n)?;
    "LpPool" => |n| lp_pool(n)?;
    "GlobalMaxPool" Keeps => |n| global(n.x(0)?, |x, axes| x.max_keepdims(axes));
    "GlobalAveragePool" => |n| global(n.x(0)?, |x, axes| x.mean_keepdims(axes));
    "GlobalLpPool" => |n| global(n.x(0)?, |x, axes| x.norm_with(axes, true, n.int("p", 2) as f64));
    /// The output's shape must be known.
    "MaxUnpool" => |n| max_unpool(n)?;
    /// The two shapes must be known.
    "Col2Im" => |n| col2im(n)?;
}

/// The attributes that space the windows, with an entry for each spatial axis.
struct Windows<'g> {
    kernel: Vec<Dim<'g>>,
    strides: Vec<Dim<'g>>,
    dilations: Vec<Dim<'g>>,
    before: Vec<Dim<'g>>,
    after: Vec<Dim<'g>>,
}

impl<'g> Windows<'g> {
    /// The windows of `kernel`, padded as `pads` says.
    fn new(n: &Node<'_, 'g>, kernel: Vec<Dim<'g>>) -> Result<Self> {
        let rank = kernel.len();
        let strides = list(n, "strides", rank, 1)?;
        let dilations = list(n, "dilations", rank, 1)?;
        let mut before = list(n, "pads", 2 * rank, 0)?;
        Ok(Windows { after: before.split_off(rank), before, kernel, strides, dilations })
    }

    /// The windows of `kernel` over `x`, padded as `pads` or `auto_pad` says.
    fn over(n: &Node<'_, 'g>, x: Tensor<'g>, kernel: Vec<Dim<'g>>) -> Result<Self> {
        ensure(x.rank() == kernel.len() + 2, format!("a kernel of {kernel:?} does not fit {x:?}"))?;
        let mut windows = Windows::new(n, kernel)?;
        let mode = auto_pad(n);
        for axis in (0..x.rank() - 2).filter(|_| mode.starts_with("SAME")) {
            let length = x.dim(axis + 2);
            let stride = windows.strides[axis];
            windows.share(axis, ((length.div_ceil(stride) - 1) * stride + windows.span(axis) - length).max(0), mode);
        }
        Ok(windows)
    }

    fn pooling(n: &Node<'_, 'g>) -> Result<Self> {
        Windows::over(n, n.x(0)?, n.required("kernel_shape", Node::dims)?)
    }

    /// The distance from a window's first element to just past its last.
    fn span(&self, axis: usize) -> Dim<'g> {
        (self.kernel[axis] - 1) * self.dilations[axis] + 1
    }

    /// The length that `count` windows cover, with the padding.
    fn covered(&self, axis: usize, count: Dim<'g>) -> Dim<'g> {
        (count - 1) * self.strides[axis] + self.span(axis)
    }

    /// Shares `padding` between the two ends of `axis`.
    fn share(&mut self, axis: usize, padding: Dim<'g>, mode: &str) {
        self.before[axis] = if mode == "SAME_UPPER" { padding / 2 } else { padding - padding / 2 };
        self.after[axis] = padding - self.before[axis];
    }

    /// For `[windows, taps]`, the position in the padded axis.
    fn positions(&self, n: &Node<'_, 'g>, axis: usize, count: Dim<'g>) -> Tensor<'g> {
        let steps = |count: Dim<'g>, step: Dim<'g>| n.g.arange(count) * n.g.size_value(I64, step);
        steps(count, self.strides[axis]).unsqueeze(1) + steps(self.kernel[axis], self.dilations[axis])
    }

    fn conv(self, n: &Node<'_, 'g>) -> Conv {
        let conv = Conv::new().stride(self.strides).dilation(self.dilations).groups(n.int("group", 1));
        conv.padding(self.before).padding_after(self.after)
    }

    fn pool(&self, n: &Node<'_, 'g>) -> Pool {
        let pool = Pool::new(self.kernel.clone()).stride(self.strides.clone()).dilation(self.dilations.clone());
        pool.padding(self.before.clone()).padding_after(self.after.clone()).ceil_mode(n.flag("ceil_mode", false))
    }

    /// The same windows over `x`, with whatever hangs over the end as padding.
    fn whole(mut self, n: &Node<'_, 'g>, x: Tensor<'g>) -> Pool {
        let counts = x.max_pool(self.pool(n));
        for axis in 0..self.kernel.len() {
            self.after[axis] = (self.covered(axis, counts.dim(axis + 2)) - x.dim(axis + 2) - self.before[axis]).max(0);
        }
        self.pool(n).ceil_mode(false)
    }
}

/// An attribute of `count` integers, which are `default` if it is left out.
fn list<'g>(n: &Node<'_, 'g>, name: &str, count: usize, default: i64) -> Result<Vec<Dim<'g>>> {
    let list = n.dims(name).filter(|list| !list.is_empty()).unwrap_or_else(|| vec![n.g.dim(default); count]);
    ensure(list.len() == count, format!("{name} must have {count} entries, but is {list:?}")).map(|()| list)
}

fn auto_pad(n: &Node<'_, '_>) -> &'static str {
    n.choice("auto_pad", &["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"])
}

fn kernel<'g>(n: &Node<'_, 'g>, weight: Tensor<'g>) -> Result<Vec<Dim<'g>>> {
    let kernel: Vec<_> = weight.shape().into_iter().skip(2).collect();
    let stated = n.dims("kernel_shape").unwrap_or_else(|| kernel.clone());
    let agrees = |(own, stated): (&Dim<'g>, &Dim<'g>)| own == stated || own.as_constant().is_none();
    ensure(
        kernel.iter().zip(&stated).all(agrees),
        format!("kernel_shape is {stated:?}, but the weight is {weight:?}"),
    )?;
    Ok(kernel)
}

pub fn conv<'g>(n: &Node<'_, 'g>, x: Tensor<'g>, weight: Tensor<'g>, bias: Option<Tensor<'g>>) -> Result<Tensor<'g>> {
    Ok(x.conv(weight, bias, Windows::over(n, x, kernel(n, weight)?)?.conv(n)))
}

fn conv_transpose<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let [x, weight] = n.xs()?;
    let mut windows = Windows::new(n, kernel(n, weight)?)?;
    let rank = windows.kernel.len();
    let mode = auto_pad(n);
    let stated = n.dims("output_shape");
    let mut extra = list(n, "output_padding", rank, 0)?;
    for axis in 0..rank {
        let length = match &stated {
            Some(shape) if shape.len() >= rank => shape[shape.len() - rank + axis],
            _ if mode.starts_with("SAME") => x.dim(axis + 2) * windows.strides[axis],
            _ => continue,
        };
        // A result longer than the windows cover ends in zeros.
        let surplus = windows.covered(axis, x.dim(axis + 2)) + extra[axis] - length;
        windows.share(axis, surplus.max(0), mode);
        extra[axis] = extra[axis] - surplus.min(0);
    }
    Ok(x.conv_transpose(weight, n.optional(2)?, windows.conv(n).output_padding(extra)))
}

fn causal_conv<'g>(n: &Node<'_, 'g>) -> Result<Vec<Tensor<'g>>> {
    let [x, weight] = n.xs()?;
    let dilation = n.int("dilation", 1);
    let [_, channels, length] = x.dims();
    let history = (weight.dim(2) - 1) * dilation;
    let padded = n.optional(3)?.map_or_else(|| x.pad(2, history, 0), |past| n.g.concat([past, x], 2));
    let bias = n.optional(2)?;
    let silu = n.choice("activation", &["none", "silu", "swish"]) != "none";
    let options = Conv::new().groups(channels).dilation(dilation);
    let y = if length == 0 { x } else { wide(padded).conv(wide(weight), bias.map(wide), options) };
    Ok(vec![if silu { y.silu() } else { y }.cast(x.dtype()), padded.narrow(2, length, history)])
}

fn max_pool<'g>(n: &Node<'_, 'g>) -> Result<Vec<Tensor<'g>>> {
    let x = n.x(0)?;
    let windows = Windows::pooling(n)?;
    let column_major = n.flag("storage_order", false);
    let y = x.max_pool(windows.pool(n));
    if n.outputs() < 2 {
        return Ok(vec![y]);
    }
    // Each spatial axis becomes two, of windows and of taps. The padding repeats the edge, and is marked as outside.
    let rank = x.rank();
    let count = elements(x, &x.shape());
    let numbered = |shape: Vec<Dim<'g>>| n.g.arange(count).reshape(shape);
    let mut taps = x;
    let mut numbers = numbered(x.shape());
    let mut inside = n.g.ones(Bool, ());
    let mut top = y;
    for axis in (2..rank).rev() {
        let at = windows.positions(n, axis - 2, y.dim(axis)) - n.g.size_value(I64, windows.before[axis - 2]);
        let held = at.clip(0, n.g.size_value(I64, x.dim(axis) - 1));
        (taps, numbers, top) = (taps.take(held, axis), numbers.take(held, axis), top.unsqueeze(axis + 1));
        inside &= along(held.eq(at), 2 * axis, 2 * rank - 1);
    }
    let found = (inside & (taps.eq(top) | taps.isnan())).select(numbers, n.g.size_value(I64, count - 1));
    let first = found.min((2..rank).map(|axis| 2 * axis - 1).collect::<Vec<_>>());
    if !column_major {
        return Ok(vec![y, first]);
    }
    let order: Vec<_> = (0..2).chain((2..rank).rev()).collect();
    Ok(vec![y, numbered(x.permute(&order[..]).shape()).permute(order).flatten().take(first, 0)])
}

fn average_pool<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let x = n.x(0)?;
    let windows = Windows::pooling(n)?;
    let with_padding = n.flag("count_include_pad", false);
    let dilated = windows.dilations.iter().any(|dilation| *dilation != 1);
    let pool = if with_padding && dilated { windows.whole(n, x) } else { windows.pool(n) };
    Ok(x.avg_pool(pool.count_include_pad(with_padding)))
}

fn lp_pool<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let x = n.x(0)?;
    let windows = Windows::pooling(n)?;
    let p = n.int("p", 2) as f64;
    let taps = elements(x, &windows.kernel);
    let pool = windows.whole(n, x);
    Ok(widely(x, |x| (x.abs().pow(p).avg_pool(pool) * n.g.size_value(x.dtype(), taps)).pow(1.0 / p)))
}

fn global<'g>(x: Tensor<'g>, reduce: impl FnOnce(Tensor<'g>, Vec<usize>) -> Tensor<'g>) -> Tensor<'g> {
    reduce(x, (2..x.rank()).collect())
}

fn max_unpool<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let [x, indices] = n.xs()?;
    let windows = Windows::pooling(n)?;
    let length = |axis| windows.covered(axis, x.dim(axis + 2)) - windows.before[axis] - windows.after[axis];
    let natural = [x.dim(0), x.dim(1)].into_iter().chain((0..windows.kernel.len()).map(length));
    let shape = if n.has(2) { n.sizes(2)? } else { natural.collect() };
    Ok(n.g.zeros(x.dtype(), [elements(x, &shape)]).scatter([indices], x, 0, Combine::Assign).reshape(shape))
}

fn col2im<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let x = n.x(0)?;
    let image = n.sizes(1)?;
    let windows = Windows::new(n, n.sizes(2)?)?;
    let rank = image.len();
    let [batch, rows, _] = x.dims();
    ensure(windows.kernel.len() == rank, "the image and the block must have equally many axes")?;
    let padded: Vec<_> = (0..rank).map(|axis| image[axis] + windows.before[axis] + windows.after[axis]).collect();
    let counts: Vec<_> =
        (0..rank).map(|axis| (padded[axis] - windows.span(axis)) / windows.strides[axis] + 1).collect();
    // The blocks are `[batch, channels, taps.., windows..]`.
    let position = |axis: usize| {
        let mut shape = vec![n.g.dim(1); 2 * rank];
        (shape[axis], shape[rank + axis]) = (windows.kernel[axis], counts[axis]);
        windows.positions(n, axis, counts[axis]).t().reshape(shape)
    };
    let planes = [batch, rows / elements(x, &windows.kernel)];
    let blocks = x.reshape([&planes[..], &windows.kernel, &counts].concat());
    let canvas = n.g.zeros(x.dtype(), [&planes[..], &padded].concat());
    let summed = canvas.scatter((0..rank).map(position).collect::<Vec<_>>(), blocks, 2, Combine::Add);
    Ok((0..rank).fold(summed, |x, axis| x.narrow(axis + 2, windows.before[axis], image[axis])))
}
