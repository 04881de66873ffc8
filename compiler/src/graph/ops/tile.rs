//! Elements that come round again. All of these are views, and copy nothing.

use crate::error::{Error, Result};
use crate::graph::op::operations;
use crate::graph::{Axis, Tensor};
use crate::ir::View;
use crate::size::{Shape, Size};

operations! {
    impl Tensor {
        /// Moves the elements `shift` places along `axis`. Those that leave at one end come back at the other.
        Roll: pub fn roll(x: Tensor<'g>, axis: Axis, shift: Size) {
            let shape = x.extents();
            let axis = axis.of(&shape)?;
            let n = &shape[axis];
            Ok(remapped(x, axis, n.clone(), |at| (at - shift).modulo(n)))
        }

        /// The whole of `x`, `counts[k]` times over along axis `k`. The two are lined up at their last axes.
        Tile: pub fn tile(x: Tensor<'g>, counts: Shape) {
            counts.iter().try_for_each(|count| require_count(x, count))?;
            let x = (x.rank()..counts.len()).fold(x, |x, _| x.unsqueeze(0));
            let shape = x.extents();
            let tiled = shape.iter().enumerate().rev().zip(counts.iter().rev());
            Ok(tiled.fold(x, |x, ((axis, n), count)| remapped(x, axis, n * count, |at| at.modulo(n))))
        }

        /// Each element `count` times in a row along `axis`: NumPy's `repeat` and PyTorch's `repeat_interleave`.
        Repeat: pub fn repeat(x: Tensor<'g>, axis: Axis, count: Size) {
            let shape = x.extents();
            let axis = axis.of(&shape)?;
            require_count(x, &count)?;
            Ok(remapped(x, axis, &shape[axis] * &count, |at| at.floor_div(&count)))
        }

        /// Pads `axis` with copies of its first and last elements: `a a | a b c | c c`.
        PadEdge: pub fn pad_edge(x: Tensor<'g>, axis: Axis, before: Size = 0, after: Size = 0) {
            padded(x, axis, [&before, &after], |at, n| at.maximum(&Size::ZERO).minimum(&(n - 1)))
        }

        /// Pads `axis` with its mirror image about the first and last elements: `c b | a b c | b a`.
        PadReflect: pub fn pad_reflect(x: Tensor<'g>, axis: Axis, before: Size = 0, after: Size = 0) {
            padded(x, axis, [&before, &after], |at, n| {
                let period = n * 2 - 2;
                // A border that is reflected only once needs no division.
                let once = before.at_most(&(n - 1)) && after.at_most(&(n - 1));
                let phase = if once { at.maximum(&-at.clone()) } else { at.modulo(&period.maximum(&Size::ONE)) };
                phase.minimum(&(period - &phase))
            })
        }

        /// Pads `axis` with its mirror image about its ends: `b a | a b c | c b`.
        PadSymmetric: pub fn pad_symmetric(x: Tensor<'g>, axis: Axis, before: Size = 0, after: Size = 0) {
            padded(x, axis, [&before, &after], |at, n| {
                let phase = at.modulo(&(n * 2));
                phase.minimum(&(n * 2 - 1 - &phase))
            })
        }

        /// Pads each end of `axis` with the elements at the other: `b c | a b c | a b`.
        PadWrap: pub fn pad_wrap(x: Tensor<'g>, axis: Axis, before: Size = 0, after: Size = 0) {
            padded(x, axis, [&before, &after], |at, n| at.modulo(n))
        }
    }
}

/// `length` elements along `axis`, each from the position that `source` gives for its own.
fn remapped(x: Tensor<'_>, axis: usize, length: Size, source: impl FnOnce(&Size) -> Size) -> Tensor<'_> {
    let shape = x.extents();
    if axis >= shape.len() {
        // A placeholder, after a mistake.
        return x;
    }
    x.view(View::new(shape.with(axis, length), |mut index| {
        index[axis] = source(&index[axis]);
        index
    }))
}

/// `x` with borders of its own elements. `source` is given a position, which may be outside the axis, and its size.
fn padded<'g>(
    x: Tensor<'g>,
    axis: Axis,
    [before, after]: [&Size; 2],
    source: impl FnOnce(Size, &Size) -> Size,
) -> Result<Tensor<'g>> {
    let shape = x.extents();
    let axis = axis.of(&shape)?;
    let n = &shape[axis];
    super::slice::require_borders(x, [before, after])?;
    x.graph.require_any_zero(&[before + after, n.minimum(&Size::ONE) - 1], || {
        Error::new(format!("cannot pad axis {axis} of {shape} with its own elements, as it has none"))
            .help("`pad` adds a constant")
    })?;
    Ok(remapped(x, axis, before + n + after, |at| source(at - before, n)))
}

fn require_count(x: Tensor<'_>, count: &Size) -> Result<()> {
    x.graph.require_at_most(&Size::ZERO, count, || {
        Error::new(format!("cannot repeat {} {count} times", x.extents())).help("a count cannot be negative")
    })
}
