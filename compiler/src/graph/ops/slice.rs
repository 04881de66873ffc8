//! Parts of a tensor, and borders around it.

use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::expand::fit;
use crate::graph::op::operations;
use crate::graph::{Axes, Axis, Span, Tensor};
use crate::ir::View;
use crate::limits::ELEMENTS;
use crate::scalar::Number;
use crate::size::Size;

operations! {
    impl Tensor {
        /// NumPy's `x[start:stop:step]` along `axis`: negative ends count from the end, and ends out of range are
        /// clamped. In Rust, `x.slice(axis, 1..)` or `x.slice_step(axis, .., -2)`.
        Slice: fn new_slice(
            x: Tensor<'g>, axis: Axis, start: Option<Size> = None, stop: Option<Size> = None, step: i64 = 1,
        ) {
            let shape = x.extents();
            let axis = axis.of(&shape)?;
            let n = &shape[axis];
            // Each end is clamped on one side only. Past the other the slice is empty anyway, and this way `x[1:]` and
            // `x[:-1]` get the same polynomial for their length.
            let (floor, ceiling) = if step >= 0 { (Size::ZERO, n.clone()) } else { (Size::from(-1), n - 1) };
            let (low, high) = if step >= 0 { (start, stop) } else { (stop, start) };
            let low = low.filter(|end| !end.at_most(&-Size::from(ELEMENTS.most + 1)));
            let low = low.map_or(floor.clone(), |end| from_end(&end, n));
            let high = high.map_or(ceiling.clone(), |end| from_end(&end, n).minimum(&ceiling));
            // Spelled so, `x[-5:]` has `min(n, 5)` elements, and names `n` once.
            let span = (&high - &low).minimum(&(&high - &floor));
            let start = if step >= 0 { low.maximum(&floor) } else { high };
            // A step that is longer than any axis takes no more than the first element.
            let (length, step) = match step.unsigned_abs() >= ELEMENTS.most as u64 {
                true => (span.maximum(&Size::ZERO).minimum(&Size::ONE), 1),
                false => (steps(&Size::ZERO, &span, step.abs())?, step),
            };
            Ok(x.view(View::slice(&shape, axis, &start, length, step)))
        }

        /// Exactly `length` elements along `axis`, from `start`. It is a mistake if they are not all there.
        Narrow: pub fn narrow(x: Tensor<'g>, axis: Axis, start: Size, length: Size) {
            let shape = x.extents();
            let axis = axis.of(&shape)?;
            let error = || {
                Error::new(format!("cannot take {length} elements from position {start} of axis {axis} of {shape}"))
                    .help("they must lie within the axis")
            };
            let first = if start.at_most(&Size::from(-1)) { &start + &shape[axis] } else { start.clone() };
            x.graph.require_at_most(&Size::ZERO, &first, error)?;
            x.graph.require_at_most(&(&first + &length), &shape[axis], error)?;
            Ok(x.view(View::slice(&shape, axis, &first, length, 1)))
        }

        /// The elements at `index` along `axis`, without that axis. A negative number counts from the end.
        At: pub fn at(x: Tensor<'g>, axis: Axis, index: Size) { Ok(x.narrow(axis, index, 1).squeeze(axis)) }

        /// Reverses the order along `axes`.
        Flip: pub fn flip(x: Tensor<'g>, axes: Axes = None) {
            Ok(axes.of(&x.extents())?.into_iter().fold(x, |x, axis| x.slice_step(axis, .., -1)))
        }

        /// Adds `before` and `after` copies of `value` along `axis`. In Rust, `x.pad(axis, before, after)` or
        /// `x.pad_with(axis, before, after, value)`.
        Pad: fn new_pad(x: Tensor<'g>, axis: Axis, before: Size = 0, after: Size = 0, value: Number = 0) {
            let shape = x.extents();
            require_borders(x, [&before, &after])?;
            let view = View::pad(&shape, axis.of(&shape)?, &before, &after);
            if fit(value, x.dtype())?.bits() == 0 {
                return Ok(x.view(view));
            }
            let inside = x.graph.ones(DType::Bool, shape).view(view.clone());
            Ok(inside.select(x.view(view), value))
        }
    }
}

impl<'g> Tensor<'g> {
    /// NumPy's `x[start:stop]` along `axis`: negative ends count from the end, and ends out of range are clamped.
    #[track_caller]
    pub fn slice(self, axis: impl Into<Axis>, span: impl Into<Span>) -> Tensor<'g> {
        self.slice_step(axis, span, 1)
    }

    /// NumPy's `x[start:stop:step]` along `axis`. A negative step runs backwards from `start`.
    #[track_caller]
    pub fn slice_step(self, axis: impl Into<Axis>, span: impl Into<Span>, step: i64) -> Tensor<'g> {
        let Span { start, stop } = span.into();
        self.new_slice(axis, start, stop, step)
    }

    /// Adds `before` and `after` zeros along `axis`.
    #[track_caller]
    pub fn pad(self, axis: impl Into<Axis>, before: impl Into<Size>, after: impl Into<Size>) -> Tensor<'g> {
        self.new_pad(axis, before, after, 0)
    }

    /// Adds `before` and `after` copies of `value` along `axis`.
    #[track_caller]
    pub fn pad_with(
        self,
        axis: impl Into<Axis>,
        before: impl Into<Size>,
        after: impl Into<Size>,
        value: impl Into<Number>,
    ) -> Tensor<'g> {
        self.new_pad(axis, before, after, value)
    }
}

/// Demands that neither of the `widths` of padding be negative.
pub(super) fn require_borders(x: Tensor<'_>, widths: [&Size; 2]) -> Result<()> {
    widths.into_iter().try_for_each(|width| {
        x.graph.require_at_most(&Size::ZERO, width, || {
            Error::new(format!("cannot pad {} by {width}, which is negative", x.extents()))
                .help("`slice` removes elements")
        })
    })
}

/// `position`, plus `n` where it is negative.
fn from_end(position: &Size, n: &Size) -> Size {
    let negative = (-position.clone()).maximum(&Size::ZERO).minimum(&Size::ONE);
    position + n * negative
}

/// How many numbers there are from `start` up to but not including `stop`, `step` apart.
pub(super) fn steps(start: &Size, stop: &Size, step: i64) -> Result<Size> {
    if step == 0 {
        return Err(Error::new("a step cannot be 0").help("use 1 for every element, or -1 to run backwards"));
    }
    // `ceil_div` would add the step, which may be the greatest `i64`.
    let span = ((stop - start) * step.signum()).maximum(&Size::ZERO);
    Ok((span - 1).floor_div(&step.unsigned_abs().into()) + 1)
}
