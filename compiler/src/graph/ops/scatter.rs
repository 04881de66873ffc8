//! Writing at positions that are known only at run time. Each operation gives a changed copy of its tensor.
//!
//! For the last of several values to win, the places first hold a contest of their positions. Then each writes its
//! winner's value, and it does not matter which comes last.

use serde::{Deserialize, Serialize};

use super::index::Places;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::expand::{common_dtype, wrong_dtype};
use crate::graph::op::operations;
use crate::graph::param::data_params;
use crate::graph::{Axis, Operand, Tensor};
use crate::ir::Kind;
use crate::scalar::Reducer;
use crate::size::Shape;

/// What a scatter does with a value and the element that it goes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Combine {
    /// Replaces the element. Of several values for one element, the last wins.
    Assign,
    /// Adds to it.
    Add,
    /// Multiplies it.
    Mul,
    /// Keeps the lesser, or NaN if either is.
    Min,
    /// Keeps the greater, or NaN if either is.
    Max,
}

data_params!(Combine);

operations! {
    impl Tensor {
        /// `x` with `values` put where `Gather` would read them from. They broadcast to its shape. `combine` is `Assign`,
        /// where the last value for an element wins, or `Add`, `Mul`, `Min` or `Max`, where all take part. In Rust,
        /// `x.scatter_add([i, j], values)` and the like start from axis 0.
        Scatter: pub fn scatter(
            x: Tensor<'g>, indices: Vec<Tensor<'g>>, values: Operand<'g>, axis: Axis = 0, combine: Combine = Assign,
        ) {
            let places = Places::listed(x, &indices, axis)?;
            let values = places.fitted(x, values)?;
            let g = x.graph;
            let first = axis.of(&x.extents())?;
            let listed = x.graph.common_shape(&indices)?;
            if combine != Combine::Assign || listed.elements() == 1 {
                return places.write(x, values, combine);
            }
            // Whole slices win or lose together, so the contest needs only the axes that are indexed.
            let slots = &x.extents()[first..first + indices.len()];
            let turns = g.iota(&listed, |at| listed.flatten(&at));
            let nobody = g.full(DType::I64, slots, -1);
            let winners = Places::listed(nobody, &indices, Axis(0))?.last(nobody, turns)?;
            let queue = [&places.shape[..first], &[listed.elements()], &places.shape[first + listed.len()..]].concat();
            places.write(x, values.reshape(queue).take(winners, first), combine)
        }

        /// `x` with `values` put where `TakeAlongAxis` would read them from. This is PyTorch's `scatter`.
        ScatterAlongAxis: pub fn scatter_along_axis(
            x: Tensor<'g>, indices: Tensor<'g>, values: Operand<'g>, axis: Axis = -1, combine: Combine = Assign,
        ) {
            let g = x.graph;
            let table = x.extents();
            let axis = axis.of(&table)?;
            let shape = table.with(axis, Places::along(x, indices, axis)?.shape[axis].clone());
            let places = Places::along(x, indices.broadcast_to(shape.clone()), axis)?;
            let values = places.fitted(x, values)?;
            if combine != Combine::Assign || shape[axis] == 1 {
                return places.write(x, values, combine);
            }
            let turns = g.iota(&shape, |index| index[axis].clone());
            let winners = places.last(g.full(DType::I64, table, -1), turns)?;
            places.write(x, values.take_along_axis(winners, axis), combine)
        }

        /// `x` with `values` put where `ReadSlice` would read them from. They have as many axes as `x`, and the others
        /// broadcast. Updating a variable with this touches only the slice.
        WriteSlice: pub fn write_slice(x: Tensor<'g>, axis: Axis, start: Tensor<'g>, values: Tensor<'g>) {
            if values.rank() != x.rank() {
                let error = Error::new(format!("cannot write {values:?} as a slice of {x:?}"));
                return Err(error.help("they need the same number of axes; `unsqueeze` adds one"));
            }
            let places = Places::run(x, axis, start, values.dim(axis).into())?;
            places.write(x, places.fitted(x, values.into())?, Combine::Assign)
        }
    }
}

macro_rules! from_first_axis {
    ($($what:literal: $method:ident => $combine:ident;)*) => {
        impl<'g> Tensor<'g> {$(
            #[doc = concat!("The tensor after NumPy's `", $what, "`, where `indices` is `[i, j, ...]`.")]
            #[track_caller]
            pub fn $method(self, indices: impl Into<Vec<Tensor<'g>>>, values: impl Into<Operand<'g>>) -> Tensor<'g> {
                self.scatter(indices, values, 0, Combine::$combine)
            }
        )*}
    };
}
from_first_axis! {
    "x[indices] = values": scatter_assign => Assign;
    "add.at(x, indices, values)": scatter_add => Add;
    "minimum.at(x, indices, values)": scatter_min => Min;
    "maximum.at(x, indices, values)": scatter_max => Max;
}

impl<'g> Places<'g> {
    /// `values` for these places of `table`, one to each.
    fn fitted(&self, table: Tensor<'g>, values: Operand<'g>) -> Result<Tensor<'g>> {
        let shape: Shape = self.shape.clone();
        match values {
            Operand::Number(number) => Ok(table.graph.full(table.dtype(), shape, number)),
            Operand::Tensor(values) => common_dtype(&[table, values]).map(|_| values.broadcast_to(shape)),
        }
    }

    /// For each place, the greatest of the `turns` that go to the same element of `nobody`, which is all -1.
    fn last(&self, nobody: Tensor<'g>, turns: Tensor<'g>) -> Result<Tensor<'g>> {
        Ok(self.read(self.write(nobody, turns, Combine::Max)?))
    }

    /// `table` with `values` put there. To assign, the values for one element must be equal.
    fn write(&self, table: Tensor<'g>, values: Tensor<'g>, combine: Combine) -> Result<Tensor<'g>> {
        let dtype = table.dtype();
        let reducer = match combine {
            Combine::Add | Combine::Mul if dtype == DType::Bool => {
                return Err(wrong_dtype("a scatter that adds or multiplies", table, "numbers", DType::I32));
            }
            Combine::Assign => None,
            Combine::Add => Some(Reducer::Sum),
            Combine::Mul => Some(Reducer::Prod),
            Combine::Min => Some(Reducer::Min),
            Combine::Max => Some(Reducer::Max),
        };
        // Atomics need 32 bits. Narrow integers wrap on the way back to what they would have all along.
        let wide = match dtype {
            _ if reducer.is_none() || dtype.bytes() >= 4 => dtype,
            _ if dtype.is_float() => DType::F32,
            _ => DType::I32,
        };
        let args = [&[table.cast(wide), values.cast(wide)], &self.indices[..]].concat();
        Ok(table.graph.node(Kind::Scatter(reducer, self.picks.clone()), &args).cast(dtype))
    }
}
