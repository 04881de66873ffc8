//! Split-K: blocks share the inner axis of a matmul whose results are too few to fill the GPU.
//!
//! `[64, 100000] @ [100000, 64]` is a single tile. Split 64 ways, each block writes the sums over its own 1,563 terms, and a
//! second kernel adds those up and does the epilogue. No atomics are used, so the result repeats bit for bit.

use crate::dtype::DType;
use crate::fuse::MatmulProblem;
use crate::ir::{NodeId, Type};
use crate::lower::Place;
use crate::scalar::{Expr, Func, Store, ValueId};
use crate::schedule::{Builder, INNER, Task, map};
use crate::size::Size;

/// The sums over each part of the inner axis, for every result of each matmul.
pub struct Partials<'a> {
    problem: &'a MatmulProblem,
    /// That of one matmul's: `[splits, results]`.
    ty: Type,
    splits: u32,
}

impl<'a> Partials<'a> {
    /// There are none unless the axis is split.
    pub fn new(problem: &'a MatmulProblem, dtype: DType, splits: u32) -> Option<Partials<'a>> {
        let results = &problem.extents.batch * &problem.extents.m * &problem.extents.n;
        (splits > 1).then(|| Partials { problem, ty: Type { dtype, shape: [splits.into(), results].into() }, splits })
    }

    /// The write of `sum`, for the result of `matmul` at `position`. The template's `inner` says which part it is over.
    pub fn store(&self, builder: &mut Builder<'_>, matmul: NodeId, position: &Size, sum: ValueId) -> Store {
        let offset = Size::index(INNER, &self.ty.shape[0]) * &self.ty.shape[1] + position;
        builder.store(Place::Scratch(matmul, 0), &self.ty, offset, sum)
    }

    /// The kernel that adds up the parts, and does the epilogue.
    pub fn reduction(&self, builder: Builder<'_>) -> Task {
        let count = &self.ty.shape[1];
        map::spans(builder, count, count, |builder, position| {
            let total =
                |&matmul: &NodeId| sum_of_parts(builder, Place::Scratch(matmul, 0), &self.ty, self.splits, position);
            builder.accumulators = self.problem.nodes.iter().map(total).collect();
            builder.stores_at(position)
        })
    }
}

/// The sum of the elements at `position` of the `parts` rows of the matrix in `place`, in their order.
pub fn sum_of_parts(builder: &mut Builder<'_>, place: Place, ty: &Type, parts: u32, position: &Size) -> ValueId {
    let lowering = &mut builder.lowering;
    let terms = Vec::from_iter((0..parts).map(|part| lowering.load(place, ty, &ty.shape[1] * part + position, None)));
    let add = |sum, &term| lowering.body.add(Expr::Apply(Func::Add, vec![sum, term]), ty.dtype);
    terms[1..].iter().fold(terms[0], add)
}
