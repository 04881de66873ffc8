//! Reading a table between its points.

use serde::{Deserialize, Serialize};

use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::Tensor;
use crate::graph::expand::{common_dtype, wrong_dtype};
use crate::graph::op::operations;
use crate::graph::param::data_params;
use crate::ir::{Kind, MOST_TEXELS, Mark};
use crate::size::Size;

/// The most axes to interpolate along. Each doubles the points that are read.
const MAX_AXES: usize = 6;

/// What a table holds between its points.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Between {
    /// A straight line along each axis.
    Linear,
    /// The value of the nearest point to the left.
    Left,
}

/// What a table holds outside its ranges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Outside {
    /// The value at the nearest edge.
    Edge,
    /// 0.
    Zero,
}

/// The coordinates of the first and last points along each axis.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
struct Ranges(Vec<(f64, f64)>);

data_params!(Between, Outside, Ranges);

operations! {
    impl Tensor {
        /// The values of `table` at the coordinates `at`, one tensor for each of its first axes. They broadcast with each
        /// other, and the table's other axes follow theirs. Its points are spread evenly over `ranges`, such as
        /// `[(0, 1), (-5, 5)]`, or lie at 0, 1, 2 and so on. `between` is `Linear` or `Left`, and `outside` is `Edge` or
        /// `Zero`. In Rust, `table.interpolate(at, ranges)` or `table.interpolate_with(at, ranges, between, outside)`.
        /// With `texture`, or by `table.interpolate_by_texture(at, ranges, outside)`, a GPU's texture unit blends the
        /// points, and rounds each weight to a multiple of 1/256.
        Interpolate: fn new_interpolate(
            table: Tensor<'g>, at: Vec<Tensor<'g>>, ranges: Ranges = [], between: Between = Linear,
            outside: Outside = Edge, texture: bool = false,
        ) {
            check(table, &at, &ranges.0)?;
            let g = table.graph;
            let shape = table.extents();
            let wanted = g.common_shape(&at)?;
            let spots = at.iter().zip(shape.iter()).enumerate();
            let spots = spots.map(|(axis, (x, n))| Spot::new(x.stretch(&wanted), n, ranges.0.get(axis).copied()));
            let spots: Vec<_> = spots.collect();
            let per_value = |x: Tensor<'g>| (at.len()..shape.len()).fold(x, |x, _| x.unsqueeze(-1));
            let anywhere = |test: fn(&Spot<'g>) -> Tensor<'g>| spots.iter().map(test).reduce(|a, b| a | b).map(per_value);

            let mut value = match between {
                Between::Linear => blend(table, &spots, &[], &per_value),
                Between::Left => {
                    let value = table.gather(spots.iter().map(|spot| spot.left).collect::<Vec<_>>(), 0);
                    anywhere(|spot| spot.fraction.isnan()).map_or(value, |lost| lost.select(f64::NAN, value))
                }
            };
            if texture {
                value = sampled(table, &spots, between, value)?;
            }
            if outside == Outside::Zero {
                value = anywhere(|spot| spot.beyond).map_or(value, |beyond| beyond.select(0, value));
            }
            Ok(value.cast(table.dtype()))
        }
    }
}

impl<'g> Tensor<'g> {
    /// The values of this table at the coordinates `at`, one tensor for each of its first axes: linear between its
    /// points, and those of the edge outside them.
    ///
    /// `ranges` gives the coordinates of the first and last points along each axis. With `[]` they lie at 0, 1, 2 and
    /// so on.
    #[track_caller]
    pub fn interpolate(self, at: impl Into<Vec<Tensor<'g>>>, ranges: impl Into<Vec<(f64, f64)>>) -> Tensor<'g> {
        self.interpolate_with(at, ranges, Between::Linear, Outside::Edge)
    }

    /// As [`interpolate`](Self::interpolate), with other values between the points or outside them.
    #[track_caller]
    pub fn interpolate_with(
        self,
        at: impl Into<Vec<Tensor<'g>>>,
        ranges: impl Into<Vec<(f64, f64)>>,
        between: Between,
        outside: Outside,
    ) -> Tensor<'g> {
        self.new_interpolate(at, Ranges(ranges.into()), between, outside, false)
    }

    /// As [`interpolate`](Self::interpolate), by a GPU's texture unit, which rounds each weight to a multiple of 1/256.
    ///
    /// The table holds `F32` or halves, and has a coordinate for each of its one to three axes. Every run copies it
    /// into a texture. The gradient is that of exact interpolation.
    #[track_caller]
    pub fn interpolate_by_texture(
        self,
        at: impl Into<Vec<Tensor<'g>>>,
        ranges: impl Into<Vec<(f64, f64)>>,
        outside: Outside,
    ) -> Tensor<'g> {
        self.new_interpolate(at, Ranges(ranges.into()), Between::Linear, outside, true)
    }
}

/// Where coordinates fall along one axis of a table.
struct Spot<'g> {
    /// Where they are, counted in points and kept within the table.
    position: Tensor<'g>,
    /// The points on either side, which are always in the table.
    left: Tensor<'g>,
    right: Tensor<'g>,
    /// How far they are from the left to the right. It is exactly 0 on a point, and NaN for NaN.
    fraction: Tensor<'g>,
    /// Whether they are outside the range.
    beyond: Tensor<'g>,
}

impl<'g> Spot<'g> {
    fn new(x: Tensor<'g>, points: &Size, range: Option<(f64, f64)>) -> Spot<'g> {
        let x = x.cast(x.dtype().computed_as());
        let [end, last] = [x.dtype(), DType::I64].map(|dtype| x.graph.size_value(dtype, points - 1));
        let (position, beyond) = match range {
            None => (x, x.lt(0) | x.gt(end)),
            // Dividing by the spacing lands exactly on a point wherever the spacing is exact, and the ends always do.
            Some((low, high)) => {
                let inside = (x.maximum(low) - low) / ((high - low) / end);
                (x.ge(high).select(end, inside), x.lt(low) | x.gt(high))
            }
        };
        let position = position.clip(0, end);
        let whole = position.floor();
        // A clipped index needs no check in the kernel.
        let left = whole.cast(DType::I64).clip(0, last);
        Spot { position, left, right: (left + 1).clip(0, last), fraction: position - whole, beyond }
    }
}

/// The table, interpolated along the axes of `spots` at the points already `chosen` along those before.
fn blend<'g>(
    table: Tensor<'g>,
    spots: &[Spot<'g>],
    chosen: &[Tensor<'g>],
    per_value: &impl Fn(Tensor<'g>) -> Tensor<'g>,
) -> Tensor<'g> {
    let Some((spot, later)) = spots.split_first() else {
        return table.gather(chosen, 0).cast(table.dtype().computed_as());
    };
    let [left, right] =
        [spot.left, spot.right].map(|point| blend(table, later, &[chosen, &[point]].concat(), per_value));
    left + per_value(spot.fraction) * (right - left)
}

/// The table as a texture gives it at `spots`, with the gradient of `exact`.
fn sampled<'g>(table: Tensor<'g>, spots: &[Spot<'g>], between: Between, exact: Tensor<'g>) -> Result<Tensor<'g>> {
    let g = table.graph;
    let shape = table.extents();
    let fits = between == Between::Linear && shape.len() == spots.len() && table.dtype() != DType::F64;
    let most = MOST_TEXELS.get(spots.len() - 1).filter(|_| fits).ok_or_else(|| {
        Error::new(format!("a texture cannot interpolate {table:?} at {} coordinates, {between:?}", spots.len()))
            .help("it is Linear, in F32 or halves, with a coordinate for each of one to three axes")
    })?;
    for (points, &most) in shape.iter().zip(*most) {
        let error = || Error::new(format!("a texture cannot hold {shape}: {points} points are more than {most}"));
        g.require_at_most(points, &most.into(), error)?;
    }
    let args = [table.cast(DType::F32)].into_iter().chain(spots.iter().map(|spot| spot.position));
    let value = g.node(Kind::Sample, &args.collect::<Vec<_>>());
    // Only a graph with a gradient takes marks, and only that pays for the exact value, which adds 0.
    let stopped = value.mark(Mark::Stop, &[]);
    let zero = || exact.isfinite().select(exact - exact.mark(Mark::Stop, &[]), 0);
    Ok(if stopped.id == value.id { value } else { stopped + zero() })
}

fn check<'g>(table: Tensor<'g>, at: &[Tensor<'g>], ranges: &[(f64, f64)]) -> Result<()> {
    let shape = table.extents();
    let count = at.len();
    let most = shape.len().min(MAX_AXES);
    if !(1..=most).contains(&count) {
        let error = Error::new(format!("cannot interpolate {shape} at {count} coordinates"));
        return Err(error.help(format!("give one tensor for each of the table's first axes, at most {most}")));
    }
    if !common_dtype(&[&[table], at].concat())?.is_float() {
        return Err(wrong_dtype("interpolation", table, "floats", DType::F32));
    }
    if !ranges.is_empty() && ranges.len() != count {
        let error = Error::new(format!("there are {count} coordinates, but {} ranges", ranges.len()));
        return Err(error.help("give a range for each, or none at all"));
    }
    if let Some((low, high)) = ranges.iter().find(|(low, high)| !(low < high && (high - low).is_finite())) {
        let error = Error::new(format!("a table cannot span the range from {low} to {high}"));
        return Err(error.help("give two finite numbers, the lower first; `flip` reverses an axis"));
    }
    shape[..count].iter().try_for_each(|points| {
        table.graph.require_at_most(&Size::ONE, points, || Error::new(format!("the table {shape} has no points")))
    })
}
