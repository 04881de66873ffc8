//! Windows that slide over the spatial axes of `[batch, channels, spatial..]`: what convolution and pooling share.

use crate::error::{Error, Result};
use crate::graph::param::{Form, Param, Value};
use crate::graph::{Graph, Tensor};
use crate::ir::View;
use crate::limits::SPATIAL_AXES;
use crate::size::{Shape, Size};

/// A size for each spatial axis, given as an array or a vector, or as one size for all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PerAxis(pub(super) Vec<Size>);

impl<T: Into<Size>> From<T> for PerAxis {
    fn from(size: T) -> PerAxis {
        PerAxis(vec![size.into()])
    }
}

impl<T: Into<Size>, const N: usize> From<[T; N]> for PerAxis {
    fn from(sizes: [T; N]) -> PerAxis {
        Vec::from(sizes).into()
    }
}

impl<T: Into<Size>> From<Vec<T>> for PerAxis {
    fn from(sizes: Vec<T>) -> PerAxis {
        PerAxis(sizes.into_iter().map(Into::into).collect())
    }
}

impl<'g> Param<'g> for PerAxis {
    const FORM: Form = Form::Size;

    fn into_value(self, g: &'g Graph) -> Value {
        if let [only] = &self.0[..] { only.clone().into_value(g) } else { self.0.into_value(g) }
    }

    fn from_value(g: &'g Graph, value: &Value) -> Result<Self> {
        Param::from_value(g, value).map(PerAxis)
    }
}

impl PerAxis {
    /// One size for each spatial axis of `x`, none of them below `least`.
    pub(super) fn along(&self, x: Tensor<'_>, what: &str, least: i64) -> Result<Vec<Size>> {
        let axes = spatial(x)?.len();
        let given = &self.0;
        if given.len() != 1 && given.len() != axes {
            let error = Error::new(format!("the {what} {given:?} does not fit {}", x.extents()));
            return Err(error.help(format!("give one number, or one for each of the {axes} spatial axes")));
        }
        for size in given {
            x.graph.require_at_most(&least.into(), size, || {
                Error::new(format!("the {what} cannot be {size}")).help(format!("it must be at least {least}"))
            })?;
        }
        Ok(given.iter().cycle().take(axes).cloned().collect())
    }

    /// As [`PerAxis::along`], for a distance that must be a positive number.
    fn steps(&self, x: Tensor<'_>, what: &str) -> Result<Vec<i64>> {
        let step = |size: &Size| {
            let error = || Error::new(format!("the {what} cannot be {size}")).help("it must be a number below 2^31");
            size.as_constant().filter(|&step| step <= i32::MAX.into()).ok_or_else(error)
        };
        self.along(x, what, 1)?.iter().map(step).collect()
    }
}

/// The sizes of `x` after its batch and its channels.
pub(super) fn spatial(x: Tensor<'_>) -> Result<Shape> {
    match &*x.extents() {
        [_, _, spatial @ ..] if !spatial.is_empty() => SPATIAL_AXES.check(spatial.len()).map(|()| spatial.into()),
        _ => Err(Error::new(format!("expected [batch, channels, spatial..], but was given {x:?}"))
            .help("`unsqueeze` adds a batch or a channel axis")),
    }
}

/// How windows are spaced, as the user gave it.
#[derive(Clone, Debug)]
pub(super) struct Spacing {
    pub stride: PerAxis,
    pub padding: PerAxis,
    /// The same as `padding` unless given.
    pub padding_after: Option<PerAxis>,
    pub dilation: PerAxis,
}

/// Windows along one axis. Tap `k` of window `i` is at `i * stride + k * dilation - before`.
#[derive(Clone, Debug)]
pub(super) struct Slide {
    pub taps: Size,
    pub stride: i64,
    pub dilation: i64,
    pub before: Size,
    pub after: Size,
}

impl Spacing {
    /// Windows of `kernel` along each spatial axis of `x`.
    pub fn slides(&self, x: Tensor<'_>, kernel: &PerAxis) -> Result<Vec<Slide>> {
        let strides = self.stride.steps(x, "stride")?;
        let dilations = self.dilation.steps(x, "dilation")?;
        let before = self.padding.along(x, "padding", 0)?;
        let after = self.padding_after.as_ref().unwrap_or(&self.padding).along(x, "padding", 0)?;
        let slide = |(axis, taps): (usize, Size)| Slide {
            taps,
            stride: strides[axis],
            dilation: dilations[axis],
            before: before[axis].clone(),
            after: after[axis].clone(),
        };
        Ok(kernel.along(x, "kernel", 1)?.into_iter().enumerate().map(slide).collect())
    }
}

impl Slide {
    /// The distance from a window's first tap to just past its last.
    pub fn span(&self) -> Size {
        (&self.taps - 1) * self.dilation + 1
    }

    pub fn position(&self, window: &Size, tap: &Size) -> Size {
        window * self.stride + tap * self.dilation - &self.before
    }

    /// How many windows fit in `length` and its padding. With `ceil` one more may hang over the end, provided that it
    /// starts before the padding.
    fn count(&self, g: &Graph, length: &Size, ceil: bool) -> Result<Size> {
        let padded = length + &self.before + &self.after;
        let span = self.span();
        let stride = Size::from(self.stride);
        let reach = if ceil { &padded + &stride - 1 } else { padded.clone() };
        g.require_at_most(&span, &reach, || {
            Error::new(format!("a window of {span} does not fit an axis of {length}, which is {padded} with padding"))
                .help("use more padding or a smaller kernel")
        })?;
        let room = padded - span;
        let starts = (length + &self.before).ceil_div(&stride);
        let whole = room.floor_div(&stride) + 1;
        Ok(if ceil { (room.ceil_div(&stride) + 1).minimum(&starts).maximum(&whole) } else { whole })
    }
}

/// The number of windows along each spatial axis of `x`.
pub(super) fn counts(x: Tensor<'_>, slides: &[Slide], ceil: bool) -> Result<Shape> {
    slides.iter().zip(spatial(x)?.iter()).map(|(slide, length)| slide.count(x.graph, length, ceil)).collect()
}

/// The number of taps along each axis.
pub(super) fn taps(slides: &[Slide]) -> Shape {
    slides.iter().map(|slide| &slide.taps).collect()
}

/// The view of `shape` that reads tap `tap` of window `window` from one image and channel of `from`, or 0 from its
/// padding. The four are polynomials of `shape`'s indices.
pub(super) fn tapped(
    from: &Shape,
    slides: &[Slide],
    shape: Shape,
    plane: [Size; 2],
    window: &[Size],
    tap: &[Size],
) -> View {
    let positions = slides.iter().zip(window).zip(tap).map(|((slide, window), tap)| slide.position(window, tap));
    let index: Vec<_> = plane.into_iter().chain(positions).collect();
    let mask = index.iter().zip(from.iter()).skip(2).flat_map(|(at, length)| [at.clone(), length - 1 - at]).collect();
    View::masked(shape, index, mask)
}
