//! Pooling: a reduction over a view whose last axes run within a window.

use super::window::{PerAxis, Slide, Spacing, counts, spatial, tapped, taps};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::Tensor;
use crate::graph::op::operations;
use crate::ir::View;
use crate::scalar::Reducer;
use crate::size::{Shape, Size};

operations! {
    impl Tensor {
        /// The greatest element of each window of `[batch, channels, spatial..]`; the padding never wins. The windows
        /// are spaced as in `Conv`, except that `stride` is `kernel` unless given. With `ceil_mode` the last may hang
        /// over the end. In Rust, `x.max_pool(Pool::new(3).stride(2))`.
        MaxPool: fn new_max_pool(
            x: Tensor<'g>, kernel: PerAxis, stride: Option<PerAxis> = None, padding: PerAxis = 0, dilation: PerAxis = 1,
            ceil_mode: bool = false, padding_after: Option<PerAxis> = None,
        ) {
            let stride = stride.unwrap_or_else(|| kernel.clone());
            let slides = Spacing { stride, padding, padding_after, dilation }.slides(x, &kernel)?;
            Ok(greatest(x, windows(x, &slides, &counts(x, &slides, ceil_mode)?)))
        }

        /// The mean of each window, with the fields of `MaxPool`. The padding counts as zeros if `count_include_pad`,
        /// and otherwise not at all. In Rust, `x.avg_pool(Pool::new(2))`.
        AvgPool: fn new_avg_pool(
            x: Tensor<'g>, kernel: PerAxis, stride: Option<PerAxis> = None, padding: PerAxis = 0, dilation: PerAxis = 1,
            ceil_mode: bool = false, padding_after: Option<PerAxis> = None, count_include_pad: bool = true,
        ) {
            let stride = stride.unwrap_or_else(|| kernel.clone());
            let slides = Spacing { stride, padding, padding_after, dilation }.slides(x, &kernel)?;
            let lengths = spatial(x)?;
            let counts = counts(x, &slides, ceil_mode)?;
            let counted = slides.iter().zip(lengths.iter()).zip(counts.indices()).map(|((slide, length), window)| {
                match (count_include_pad, ceil_mode) {
                    (true, false) => slide.taps.clone(),
                    (true, true) => taps_before(slide, &window, &(length + &slide.after)),
                    (false, _) => taps_before(slide, &window, length) - taps_before(slide, &window, &Size::ZERO),
                }
            });
            average(x, windows(x, &slides, &counts), &counts, counted.collect())
        }

        /// The means over a grid of `size` cells that covers the spatial axes. Along an axis of `n`, cell `i` runs from
        /// `floor(i * n / size)` to `ceil((i + 1) * n / size)`.
        AdaptiveAvgPool: pub fn adaptive_avg_pool(x: Tensor<'g>, size: PerAxis) {
            let counts = size.along(x, "size", 1)?.into();
            let (view, widths) = cells(x, &counts)?;
            average(x, view, &counts, widths)
        }

        /// The greatest element of each cell of `AdaptiveAvgPool`.
        AdaptiveMaxPool: pub fn adaptive_max_pool(x: Tensor<'g>, size: PerAxis) {
            Ok(greatest(x, cells(x, &size.along(x, "size", 1)?.into())?.0))
        }
    }
}

/// The windows of [`Tensor::max_pool`] and [`Tensor::avg_pool`], as in `Pool::new(3).stride(2).padding(1)`.
#[derive(Clone, Debug)]
pub struct Pool {
    kernel: PerAxis,
    stride: Option<PerAxis>,
    padding: PerAxis,
    padding_after: Option<PerAxis>,
    dilation: PerAxis,
    ceil_mode: bool,
    count_include_pad: bool,
}

impl Pool {
    /// Windows of this size, side by side.
    pub fn new(kernel: impl Into<PerAxis>) -> Self {
        let kernel = kernel.into();
        let padding = 0.into();
        let dilation = 1.into();
        Self { kernel, stride: None, padding, padding_after: None, dilation, ceil_mode: false, count_include_pad: true }
    }

    /// The distance from one window to the next.
    pub fn stride(self, stride: impl Into<PerAxis>) -> Self {
        Self { stride: Some(stride.into()), ..self }
    }

    /// The padding at both ends of each spatial axis.
    pub fn padding(self, padding: impl Into<PerAxis>) -> Self {
        Self { padding: padding.into(), ..self }
    }

    /// The padding at the far end, where it differs from that at the start.
    pub fn padding_after(self, padding: impl Into<PerAxis>) -> Self {
        Self { padding_after: Some(padding.into()), ..self }
    }

    /// The distance between the elements of a window.
    pub fn dilation(self, dilation: impl Into<PerAxis>) -> Self {
        Self { dilation: dilation.into(), ..self }
    }

    /// Whether a last window may hang over the end.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// Whether an average counts the padding as zeros, as it does unless told otherwise.
    pub fn count_include_pad(self, count_include_pad: bool) -> Self {
        Self { count_include_pad, ..self }
    }
}

impl<'g> Tensor<'g> {
    /// The greatest element of each window of `[batch, channels, spatial..]`.
    #[track_caller]
    pub fn max_pool(self, pool: Pool) -> Tensor<'g> {
        self.new_max_pool(pool.kernel, pool.stride, pool.padding, pool.dilation, pool.ceil_mode, pool.padding_after)
    }

    /// The mean of each window of `[batch, channels, spatial..]`.
    #[track_caller]
    pub fn avg_pool(self, pool: Pool) -> Tensor<'g> {
        let Pool { kernel, stride, padding, padding_after, dilation, ceil_mode, count_include_pad } = pool;
        self.new_avg_pool(kernel, stride, padding, dilation, ceil_mode, padding_after, count_include_pad)
    }
}

/// The view of `x` as `[batch, channels, windows.., taps..]`.
fn windows(x: Tensor<'_>, slides: &[Slide], counts: &Shape) -> View {
    // Windows alone have a gradient that gathers. Merged with a view before them, they might need a scatter.
    x.distinguish();
    let from = x.extents();
    let shape: Shape = from[..2].iter().chain(counts.iter()).chain(taps(slides).iter()).collect();
    let index = shape.indices();
    let (window, tap) = index[2..].split_at(slides.len());
    tapped(&from, slides, shape, [index[0].clone(), index[1].clone()], window, tap)
}

/// How many taps of `window` lie before `position`.
fn taps_before(slide: &Slide, window: &Size, position: &Size) -> Size {
    let distance = position - slide.position(window, &Size::ZERO);
    distance.ceil_div(&slide.dilation.into()).maximum(&Size::ZERO).minimum(&slide.taps)
}

/// The view of `x` as `[batch, channels, cells.., taps..]`, and the cells' widths as polynomials of `counts`' indices.
fn cells(x: Tensor<'_>, counts: &Shape) -> Result<(View, Vec<Size>)> {
    let from = x.extents();
    let lengths = spatial(x)?;
    for length in lengths.iter() {
        x.graph.require_at_most(&Size::ONE, length, || Error::new(format!("cannot pool {from}, which is empty")))?;
    }
    let start = |axis: usize, cell: &Size| (cell * &lengths[axis]).floor_div(&counts[axis]);
    let even = |axis: usize| lengths[axis].exact_div(&counts[axis]);
    let width = |axis: usize, cell: &Size| {
        even(axis).unwrap_or_else(|| ((cell + 1) * &lengths[axis]).ceil_div(&counts[axis]) - start(axis, cell))
    };
    let widest = |axis: usize| even(axis).unwrap_or_else(|| lengths[axis].ceil_div(&counts[axis]) + 1);

    let axes = 0..lengths.len();
    let shape: Shape = from[..2].iter().chain(counts.iter()).cloned().chain(axes.clone().map(widest)).collect();
    let index = shape.indices();
    let (cell, tap) = index[2..].split_at(lengths.len());
    let at = index[..2].iter().cloned().chain(axes.clone().map(|axis| start(axis, &cell[axis]) + &tap[axis]));
    let mask = axes.map(|axis| width(axis, &cell[axis]) - 1 - &tap[axis]);
    let widths = counts.indices().iter().enumerate().map(|(axis, cell)| width(axis, cell)).collect();
    Ok((View::masked(shape, at.collect(), mask.collect()), widths))
}

/// The greatest of the elements of `x` in each of `windows`.
fn greatest(x: Tensor<'_>, windows: View) -> Tensor<'_> {
    let taps = Vec::from_iter(x.rank()..windows.shape.len());
    let mut elements = x.view(windows.clone());
    if !windows.mask.is_empty() {
        let inside = x.graph.ones(DType::Bool, x.extents()).view(windows);
        elements = inside.select(elements, Reducer::Max.identity(x.dtype()).number());
    }
    elements.reduce(Reducer::Max, &taps, false)
}

/// The sum of each of `windows`, divided by the product of `widths`, which are polynomials of `counts`' indices.
fn average<'g>(x: Tensor<'g>, windows: View, counts: &Shape, widths: Vec<Size>) -> Result<Tensor<'g>> {
    let g = x.graph;
    let taps = Vec::from_iter(x.rank()..windows.shape.len());
    let elements = widths.iter().product::<Size>();
    x.view(windows).widely("pooling", |x| {
        let elements = match elements.vars().is_empty() {
            true => g.size_value(x.dtype(), elements),
            false => g.iota(counts, |_| elements).cast(x.dtype()),
        };
        x.reduce(Reducer::Sum, &taps, false) / elements
    })
}
