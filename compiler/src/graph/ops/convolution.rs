//! Convolution and its transpose.
//!
//! A convolution is the product of a view, in which each row is one window, with the weights. Product kernels read
//! through the view, so the windows are never stored.

use super::normalise::per_channel;
use super::window::{PerAxis, Slide, Spacing, counts, spatial, tapped, taps};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::Tensor;
use crate::graph::expand::{common_dtype, wrong_dtype};
use crate::graph::op::operations;
use crate::ir::{Kind, View};
use crate::scalar::Reducer;
use crate::size::{Shape, Size};

operations! {
    impl Tensor {
        /// PyTorch's `conv1d`, `conv2d` and so on: `x` is `[batch, inputs, spatial..]` and `weight` is
        /// `[outputs, inputs / groups, kernel..]`. A spacing is one number, or one for each spatial axis. `padding`
        /// zeros go before each axis, and as many after it unless `padding_after` is given. In Rust,
        /// `x.conv(weight, bias, Conv::new().stride(2))`.
        Conv: fn new_conv(
            x: Tensor<'g>, weight: Tensor<'g>, bias: Option<Tensor<'g>> = None, stride: PerAxis = 1,
            padding: PerAxis = 0, dilation: PerAxis = 1, groups: Size = 1, padding_after: Option<PerAxis> = None,
        ) {
            let [outputs, inputs] = filters(x, weight, &groups)?;
            let slides = Spacing { stride, padding, padding_after, dilation }.slides(x, &kernel(weight))?;
            let x = with_channels(x, inputs * &groups, weight, "[outputs, inputs / groups, kernel..]")?;
            let bias = bias.map(|bias| per_channel(bias, "bias", x, &(outputs * &groups))).transpose()?;
            let windows = counts(x, &slides, false)?;
            Ok(correlate(x, weight, bias, &slides, &windows, &groups, Gradient::Own))
        }

        /// The transpose of the `Conv` with the same `weight`, which here is `[inputs, outputs / groups, kernel..]`. The
        /// padding is cut from the result, and `output_padding` is added at the end of each axis. In Rust,
        /// `x.conv_transpose(weight, bias, Conv::new().stride(2))`.
        ConvTranspose: fn new_conv_transpose(
            x: Tensor<'g>, weight: Tensor<'g>, bias: Option<Tensor<'g>> = None, stride: PerAxis = 1,
            padding: PerAxis = 0, dilation: PerAxis = 1, groups: Size = 1, padding_after: Option<PerAxis> = None,
            output_padding: PerAxis = 0,
        ) {
            let [inputs, outputs] = filters(x, weight, &groups)?;
            let slides = Spacing { stride, padding, padding_after, dilation }.slides(x, &kernel(weight))?;
            let x = with_channels(x, inputs * &groups, weight, "[inputs, outputs / groups, kernel..]")?;
            let bias = bias.map(|bias| per_channel(bias, "bias", x, &(outputs * &groups))).transpose()?;
            let windows = spatial(x)?;
            let extra = output_padding.along(x, "output padding", 0)?;
            let lengths = slides.iter().zip(windows.iter()).zip(extra).map(|((slide, windows), extra)| {
                (windows - 1) * slide.stride + slide.span() + extra - &slide.before - &slide.after
            });
            let lengths: Shape = lengths.collect();
            x.graph.require_shape(&lengths).map_err(|error| error.help("use less padding"))?;
            Ok(spread(x, weight, bias, &slides, &lengths, &groups, Gradient::Own))
        }
    }
}

/// The options of [`Tensor::conv`] and [`Tensor::conv_transpose`], as in `Conv::new().stride(2).padding([1, 0])`.
#[derive(Clone, Debug)]
pub struct Conv {
    spacing: Spacing,
    groups: Size,
    output_padding: PerAxis,
}

impl Default for Conv {
    fn default() -> Self {
        let spacing = Spacing { stride: 1.into(), padding: 0.into(), padding_after: None, dilation: 1.into() };
        Self { spacing, groups: Size::ONE, output_padding: 0.into() }
    }
}

impl Conv {
    /// A stride of 1, no padding, no dilation and one group.
    pub fn new() -> Self {
        Self::default()
    }

    /// The distance from one window to the next.
    pub fn stride(mut self, stride: impl Into<PerAxis>) -> Self {
        self.spacing.stride = stride.into();
        self
    }

    /// The zeros at both ends of each spatial axis.
    pub fn padding(mut self, padding: impl Into<PerAxis>) -> Self {
        self.spacing.padding = padding.into();
        self
    }

    /// The zeros at the far end, where they differ from those at the start.
    pub fn padding_after(mut self, padding: impl Into<PerAxis>) -> Self {
        self.spacing.padding_after = Some(padding.into());
        self
    }

    /// The distance between the elements of a window.
    pub fn dilation(mut self, dilation: impl Into<PerAxis>) -> Self {
        self.spacing.dilation = dilation.into();
        self
    }

    /// Splits the channels into groups that do not mix.
    pub fn groups(self, groups: impl Into<Size>) -> Self {
        Self { groups: groups.into(), ..self }
    }

    /// Lengthens each spatial axis of a transposed convolution's result.
    pub fn output_padding(self, padding: impl Into<PerAxis>) -> Self {
        Self { output_padding: padding.into(), ..self }
    }
}

impl<'g> Tensor<'g> {
    /// Convolves `[batch, inputs, spatial..]` with `[outputs, inputs / groups, kernel..]`, as PyTorch does.
    #[track_caller]
    pub fn conv(self, weight: Tensor<'g>, bias: impl Into<Option<Tensor<'g>>>, options: Conv) -> Tensor<'g> {
        let Conv { spacing: Spacing { stride, padding, padding_after, dilation }, groups, output_padding } = options;
        if output_padding.0.iter().any(|extra| *extra != 0) {
            self.graph.fail(Error::new("only a transposed convolution has output padding").help("use `padding`"));
        }
        self.new_conv(weight, bias, stride, padding, dilation, groups, padding_after)
    }

    /// The transpose of [`conv`](Self::conv) with the same weight, which here is `[inputs, outputs / groups, kernel..]`.
    #[track_caller]
    pub fn conv_transpose(self, weight: Tensor<'g>, bias: impl Into<Option<Tensor<'g>>>, options: Conv) -> Tensor<'g> {
        let Conv { spacing: Spacing { stride, padding, padding_after, dilation }, groups, output_padding } = options;
        self.new_conv_transpose(weight, bias, stride, padding, dilation, groups, padding_after, output_padding)
    }
}

/// Checks that `weight` can be applied to `x`, and returns one group's share of its first two axes.
fn filters(x: Tensor<'_>, weight: Tensor<'_>, groups: &Size) -> Result<[Size; 2]> {
    if common_dtype(&[x, weight])? == DType::Bool {
        return Err(wrong_dtype("a convolution", x, "numbers", DType::I32));
    }
    let axes = spatial(x)?.len() + 2;
    let shape = weight.extents();
    if shape.len() != axes {
        let error = Error::new(format!("cannot convolve {} with the weight {shape}", x.extents()));
        return Err(error.help(format!("the weight needs {axes} axes too: two of channels, and then the kernel's")));
    }
    let uneven = || {
        Error::new(format!("cannot split the weight {shape} into {groups} groups"))
            .help("the number of groups must divide its first size")
    };
    x.graph.require_at_most(&Size::ONE, groups, uneven)?;
    let (share, left) = shape[0].div_mod(groups);
    x.graph.require_equal(&left, &Size::ZERO, uneven)?;
    Ok([share, shape[1].clone()])
}

fn kernel(weight: Tensor<'_>) -> PerAxis {
    weight.extents()[2..].to_vec().into()
}

fn with_channels<'g>(x: Tensor<'g>, channels: Size, weight: Tensor<'g>, layout: &str) -> Result<Tensor<'g>> {
    let shape = x.extents();
    let x = x.conform(&shape.with(1, channels.clone()), || {
        Error::new(format!("the weight {} takes {channels} channels, but {shape} has {}", weight.extents(), shape[1]))
            .help(format!("the input must be [batch, inputs, spatial..], and the weight {layout}"))
    })?;
    x.graph.check().map(|()| x)
}

/// `y` plus the element of `bias` that `channel` finds for each index, in the dtype of `y`.
fn add_bias<'g>(y: Tensor<'g>, bias: Tensor<'g>, channel: impl FnOnce(Vec<Size>) -> Size) -> Tensor<'g> {
    // After a mistake `y` is a placeholder, which has no channels.
    if y.rank() == 0 { y } else { y + bias.cast(y.dtype()).view(View::new(y.extents(), |index| vec![channel(index)])) }
}

/// How a convolution finds the gradient of its input.
#[derive(Clone, Copy, PartialEq)]
enum Gradient {
    /// As a transposed convolution, so that the gradient of the windows is never stored.
    Own,
    /// From its nodes. That transposed convolution takes this way, or its expansion would never end.
    Derived,
}

/// The convolution with `windows` windows along each spatial axis, wherever they lie.
fn correlate<'g>(
    x: Tensor<'g>,
    weight: Tensor<'g>,
    bias: Option<Tensor<'g>>,
    slides: &[Slide],
    windows: &Shape,
    groups: &Size,
    gradient: Gradient,
) -> Tensor<'g> {
    let from = x.extents();
    let filters = weight.extents();
    let ([batch, ..], [channels, inputs, ..]) = (&*from, &*filters) else { return x.graph.placeholder() };
    let outputs = channels.floor_div(groups);
    let kernel = taps(slides);
    let result: Shape = [batch, channels].into_iter().chain(windows.iter()).collect();

    // With one input to a group there is nothing for a matrix product to reuse.
    if *inputs == 1 && *groups != 1 {
        let terms: Shape = result.iter().chain(kernel.iter()).collect();
        let index = terms.indices();
        let (window, tap) = index[2..].split_at(slides.len());
        let read = tapped(&from, slides, terms.clone(), [index[0].clone(), index[1].floor_div(&outputs)], window, tap);
        let factor = View::new(terms.clone(), |_| [&[index[1].clone(), Size::ZERO], tap].concat());
        let wide = x.dtype().computed_as();
        let patches = x.view(read).cast(wide);
        let products = patches * weight.view(factor).cast(wide);
        let mut sums = products.reduce(Reducer::Sum, &Vec::from_iter(result.len()..terms.len()), false);
        if gradient == Gradient::Own {
            sums = sums.own_gradient([x, weight], |dy, _| {
                let dx = spread(dy.cast(x.dtype()), weight, None, slides, &from[2..].into(), groups, Gradient::Derived);
                let by_tap = patches * dy.view(View::new(terms.clone(), |index| index[..result.len()].to_vec()));
                let pixels = Vec::from_iter([0].into_iter().chain(2..result.len()));
                [dx, by_tap.reduce(Reducer::Sum, &pixels, false).unsqueeze(1).cast(x.dtype())]
            });
        }
        return bias.map_or(sums, |bias| add_bias(sums, bias, |index| index[1].clone())).cast(x.dtype());
    }

    let rows: Shape = [batch].into_iter().chain(windows.iter()).collect();
    let inner: Shape = kernel.iter().chain([inputs]).collect();
    // A single group needs no batch axis.
    let matrix = |group: Size, row: Size, column: Size| [group, row, column][usize::from(*groups == 1)..].to_vec();
    let parts = |index: &[Size]| match index {
        [group, row, column] => [group.clone(), row.clone(), column.clone()],
        _ => [Size::ZERO, index[0].clone(), index[1].clone()],
    };

    let shape = Shape::from(matrix(groups.clone(), rows.elements(), inner.elements()));
    let [group, row, term] = parts(&shape.indices());
    let row = rows.unflatten(&row);
    let term = inner.unflatten(&term);
    let plane = [row[0].clone(), group * inputs + &term[slides.len()]];
    let patches = x.view(tapped(&from, slides, shape, plane, &row[1..], &term));

    let weights = weight.view(View::new(matrix(groups.clone(), inner.elements(), outputs.clone()).into(), |index| {
        let [group, term, output] = parts(&index);
        let mut term = inner.unflatten(&term);
        term.rotate_right(1);
        [vec![group * &outputs + output], term].concat()
    }));

    let images = View::new(result, |index| {
        let (group, output) = index[1].div_mod(&outputs);
        matrix(group, rows.flatten(&[&index[..1], &index[2..]].concat()), output)
    });
    let mut product = x.graph.node(Kind::Matmul(x.dtype()), &[patches, weights]);
    if gradient == Gradient::Own {
        // The cotangent comes as images. Windows over its matrices would lose their axes on the way through the padding.
        let matrices = View::new(matrix(groups.clone(), rows.elements(), outputs.clone()).into(), |index| {
            let [group, row, output] = parts(&index);
            let mut index = rows.unflatten(&row);
            index.insert(1, group * &outputs + output);
            index
        });
        let marked = product.view(images.clone()).own_gradient([x, weights], |dy, _| {
            let dx = spread(dy, weight, None, slides, &from[2..].into(), groups, Gradient::Derived);
            [dx, patches.t().matmul(dy.view(matrices.clone()))]
        });
        product = marked.view(matrices);
    }
    let channel = |index: Vec<Size>| {
        let [group, _, output] = parts(&index);
        group * &outputs + output
    };
    bias.map_or(product, |bias| add_bias(product, bias, channel)).view(images)
}

/// Along one axis of a transposed convolution, some neighbouring phases that have equally many taps.
///
/// Input `i` and tap `k` reach position `i * stride + k * dilation` of the uncut result. Taps that are a `period` apart
/// reach the same positions, and are a *phase*. Phase `p` owns the positions `j * stride + p * dilation`, and its values
/// there are a convolution of the input with a stride of 1. So no zeros are ever inserted or multiplied.
#[derive(Clone)]
struct Phases {
    first: Size,
    count: Size,
    period: i64,
    /// The convolution that gives their values. Its taps are theirs from the last to the first.
    slide: Slide,
    /// The `j` of its window 0: the least that the result needs.
    least: Size,
    windows: Size,
}

impl Phases {
    /// The one or two kinds of phase of `slide`, for a result of `length`.
    fn of(slide: &Slide, length: &Size) -> Vec<Phases> {
        let (common, _) = euclid(slide.dilation, slide.stride);
        let period = slide.stride / common;
        let stride = Size::from(slide.stride);
        let (taps, longer) = slide.taps.div_mod(&period.into());
        let kinds = [(Size::ZERO, longer.clone(), &taps + 1), (longer.clone(), -longer + period, taps)];
        let phases =
            kinds.into_iter().filter(|(_, count, taps)| *count != 0 && *taps != 0).map(|(first, count, taps)| {
                let least = (&slide.before - (&first + &count - 1) * slide.dilation).ceil_div(&stride);
                let greatest = (&slide.before + length - 1 - &first * slide.dilation).floor_div(&stride);
                let windows =
                    if slide.stride == 1 { length.clone() } else { (greatest - &least + 1).maximum(&Size::ZERO) };
                let dilation = slide.dilation / common;
                let slide =
                    Slide { before: (&taps - 1) * dilation - &least, taps, stride: 1, dilation, after: Size::ZERO };
                Phases { first, count, period, slide, least, windows }
            });
        phases.collect()
    }

    /// Which of these phases and which window give element `at` of the result. The conditions for there being one go
    /// into `mask`.
    fn locate(&self, slide: &Slide, at: &Size, mask: &mut Vec<Size>) -> (Size, Size) {
        let (common, inverse) = euclid(slide.dilation, slide.stride);
        let uncut = at + &slide.before;
        let (steps, between) = uncut.div_mod(&common.into());
        let phase = (steps * inverse.rem_euclid(self.period)).modulo(&self.period.into());
        let window = (uncut - &phase * slide.dilation).floor_div(&slide.stride.into()) - &self.least;
        let phase = phase - &self.first;
        mask.extend([-between, phase.clone(), &self.count - 1 - &phase]);
        (if self.count == 1 { Size::ZERO } else { phase }, window)
    }
}

/// The greatest common divisor of `a` and `b`, and a number that gives it when multiplied by `a` modulo `b`.
fn euclid(a: i64, b: i64) -> (i64, i64) {
    let mut this = (a, 1);
    let mut next = (b, 0);
    while next.0 != 0 {
        let quotient = this.0 / next.0;
        (this, next) = (next, (this.0 - quotient * next.0, this.1 - quotient * next.1));
    }
    this
}

/// The transposed convolution whose result has the spatial sizes `lengths`: one convolution for each combination of
/// [`Phases`], whose output channels are `[groups, phases.., outputs]`.
fn spread<'g>(
    x: Tensor<'g>,
    weight: Tensor<'g>,
    bias: Option<Tensor<'g>>,
    slides: &[Slide],
    lengths: &Shape,
    groups: &Size,
    gradient: Gradient,
) -> Tensor<'g> {
    let from = x.extents();
    let filters = weight.extents();
    let ([batch, ..], [inputs, outputs, ..]) = (&*from, &*filters) else { return x.graph.placeholder() };
    let inputs = inputs.floor_div(groups);
    let result: Shape = [batch, &(outputs * groups)].into_iter().chain(lengths.iter()).collect();

    let mut combinations = vec![Vec::new()];
    for (slide, length) in slides.iter().zip(lengths.iter()) {
        let kinds = Phases::of(slide, length);
        let extended =
            |earlier: Vec<Phases>| kinds.iter().map(move |kind| [&earlier[..], std::slice::from_ref(kind)].concat());
        combinations = combinations.into_iter().flat_map(extended).collect();
    }
    let pieces = combinations.iter().map(|phases| {
        let channels: Shape = [groups].into_iter().chain(phases.iter().map(|it| &it.count)).chain([outputs]).collect();
        let inner: Vec<_> = phases.iter().map(|it| it.slide.clone()).collect();
        let shape = [&channels.elements(), &inputs].into_iter().chain(taps(&inner).iter()).collect();
        let weight = weight.view(View::new(shape, |index| {
            let channel = channels.unflatten(&index[0]);
            let tap = |(axis, it): (usize, &Phases)| {
                &it.first + &channel[1 + axis] + (&it.slide.taps - 1 - &index[2 + axis]) * it.period
            };
            let plane = [&channel[0] * &inputs + &index[1], channel[1 + phases.len()].clone()];
            plane.into_iter().chain(phases.iter().enumerate().map(tap)).collect()
        }));
        // Each piece takes the bias itself, before its sums are rounded.
        let bias = bias.map(|bias| {
            bias.view(View::new([channels.elements()].into(), |index| {
                let channel = channels.unflatten(&index[0]);
                vec![&channel[0] * outputs + &channel[1 + phases.len()]]
            }))
        });
        let piece =
            correlate(x, weight, bias, &inner, &phases.iter().map(|it| &it.windows).collect(), groups, gradient);

        let index = result.indices();
        let mut mask = Vec::new();
        let located =
            phases.iter().zip(slides).zip(&index[2..]).map(|((it, slide), at)| it.locate(slide, at, &mut mask));
        let (phase, window): (Vec<_>, Vec<_>) = located.unzip();
        let (group, output) = index[1].div_mod(outputs);
        let channel = channels.flatten(&[vec![group], phase, vec![output]].concat());
        (piece, View::masked(result.clone(), [vec![index[0].clone(), channel], window].concat(), mask))
    });
    let Some(bias) = bias else {
        let placed = pieces.map(|(piece, place)| piece.view(place));
        return placed.reduce(|sum, piece| sum + piece).unwrap_or(x.graph.placeholder());
    };
    // What no piece reaches is the bias alone.
    let unreached = bias.cast(x.dtype()).view(View::new(result.clone(), |index| vec![index[1].clone()]));
    pieces.fold(unreached, |rest, (piece, place)| match place.mask.is_empty() {
        true => piece.view(place),
        false => x.graph.ones(DType::Bool, piece.extents()).view(place.clone()).select(piece.view(place), rest),
    })
}
