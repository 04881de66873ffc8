//! Products whose inner axis is shared among blocks, because their results are too few to fill the GPU.

use crate::dtype::DType;
use crate::ir::{NodeId, Type};
use crate::lower::Place;
use crate::scalar::{Expr, Func, Store, ValueId};
use crate::schedule::{Builder, INNER, Task, map};
use crate::size::Size;

/// The sums over each part of the inner axis, for every result of each product.
pub struct Partials {
    ty: Type,
    splits: u32,
}

impl Partials {
    /// There are none unless the axis is split.
    pub fn new(dtype: DType, splits: u32, results: Size) -> Option<Partials> {
        (splits > 1).then(|| Partials { ty: Type { dtype, shape: [splits.into(), results].into() }, splits })
    }

    /// The write of `sum`, for the result of `dot` at `position`. The template's `inner` says which part it is over.
    pub fn store(&self, builder: &mut Builder<'_>, dot: NodeId, position: &Size, sum: ValueId) -> Store {
        let offset = Size::index(INNER, &self.ty.shape[0]) * &self.ty.shape[1] + position;
        builder.store(Place::Scratch(dot, 0), &self.ty, offset, sum)
    }

    /// The kernel that adds up the parts of `dots`, and does their epilogue.
    pub fn summing(&self, builder: Builder<'_>, dots: &[NodeId]) -> Task {
        let count = &self.ty.shape[1];
        map::spans(builder, count, count, |builder, position| {
            let total = |&dot: &_| {
                let lowering = &mut builder.lowering;
                let load = |part| lowering.load(Place::Scratch(dot, 0), &self.ty, count * part + position, None);
                let parts: Vec<_> = (0..self.splits).map(load).collect();
                let add = |sum, &part| lowering.body.add(Expr::Apply(Func::Add, vec![sum, part]), self.ty.dtype);
                parts[1..].iter().fold(parts[0], add)
            };
            builder.products = dots.iter().map(total).collect();
            builder.stores_at(position)
        })
    }
}
