//! One tensor from many, and many from one.

use crate::error::{Error, Result};
use crate::graph::expand::common_dtype;
use crate::graph::op::{Results, operations};
use crate::graph::{Axis, Graph, Tensor};
use crate::ir::Kind;
use crate::limits;
use crate::size::{Shape, Size};

operations! {
    impl Tensor {
        /// Cuts `x` along `axis` into parts of the given sizes, each a result. In Rust, `x.split(axis, sizes)`.
        Split: fn new_split(x: Tensor<'g>, axis: Axis, sizes: Shape) -> Vec<Tensor<'g>> {
            let shape = x.extents();
            let n = &shape[axis.of(&shape)?];
            let total = sizes.iter().sum::<Size>();
            x.graph.require_equal(n, &total, || {
                Error::new(format!("cannot split axis {} of {shape} into {sizes}, which add up to {total}", axis.0))
                    .help(format!("make them add up to {n}"))
            })?;
            let mut end = Size::ZERO;
            let parts = sizes.iter().map(|size| {
                end = &end + size;
                x.narrow(axis, &end - size, size)
            });
            Ok(parts.collect())
        }

        /// Cuts `x` along `axis` into `count` equal parts, each a result. In Rust, `let [q, k, v] = x.chunk(axis)`.
        Chunk: fn new_chunk(x: Tensor<'g>, axis: Axis, count: i64) -> Vec<Tensor<'g>> {
            let shape = x.extents();
            let error = || Error::new(format!("cannot cut axis {} of {shape} into {count} equal parts", axis.0));
            if count < 1 {
                return Err(error().help("ask for at least one"));
            }
            limits::CHUNKS.check(count as usize)?;
            let (size, left) = shape[axis.of(&shape)?].div_mod(&count.into());
            x.graph.require_equal(&left, &Size::ZERO, || error().help("`split` makes parts of any sizes"))?;
            Ok((0..count).map(|part| x.narrow(axis, &size * part, &size)).collect())
        }
    }

    impl Graph {
        /// Joins tensors along an axis that they have. Their other sizes must match.
        Concat: pub fn concat(g, tensors: Vec<Tensor<'g>>, axis: Axis = 0) {
            let first = first_of(&tensors)?.extents();
            let axis = axis.of(&first)?;
            let parts = tensors.iter().map(|x| {
                let shape = x.extents();
                let error = || {
                    Error::new(format!("cannot join {first} and {shape} along axis {axis}"))
                        .help("every other size must match")
                };
                x.conform(&first.with(axis, shape.get(axis).ok_or_else(error)?.clone()), error)
            });
            let parts = parts.collect::<Result<Vec<_>>>()?;
            Ok(if let [only] = parts[..] { only } else { g.node(Kind::Concat(axis), &parts) })
        }

        /// Joins tensors of one shape along a new axis.
        Stack: pub fn stack(g, tensors: Vec<Tensor<'g>>, axis: Axis = 0) {
            let first = first_of(&tensors)?.extents();
            axis.added_to(&first)?;
            let parts = tensors.iter().map(|x| {
                let shape = x.extents();
                let error = || Error::new(format!("cannot stack {first} and {shape}")).help("the shapes must match");
                Ok(x.conform(&first, error)?.unsqueeze(axis))
            });
            Ok(g.concat(parts.collect::<Result<Vec<_>>>()?, axis))
        }
    }
}

impl<'g> Tensor<'g> {
    /// Cuts the tensor along `axis` into one part for each of `sizes`, which must add up to the axis.
    #[track_caller]
    pub fn split(self, axis: impl Into<Axis>, sizes: impl Into<Shape>) -> Vec<Tensor<'g>> {
        let sizes = sizes.into();
        self.graph.exactly(sizes.len(), self.new_split(axis, sizes))
    }

    /// Cuts the tensor along `axis` into `N` equal parts: `let [q, k, v] = x.chunk(-1);`.
    #[track_caller]
    pub fn chunk<const N: usize>(self, axis: impl Into<Axis>) -> [Tensor<'g>; N] {
        Results::from_list(self.graph, self.new_chunk(axis, N as i64))
    }
}

/// The first of the tensors to be joined, which must share a dtype.
fn first_of<'g>(tensors: &[Tensor<'g>]) -> Result<Tensor<'g>> {
    let first =
        tensors.first().ok_or_else(|| Error::new("there is nothing to join").help("give at least one tensor"))?;
    common_dtype(tensors)?;
    Ok(*first)
}
