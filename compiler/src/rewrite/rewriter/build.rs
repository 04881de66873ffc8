//! Adding nodes to the graph that is being rewritten. Each method gives `None` for a node that is not legal.

use super::Rewriter;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Casts, Condition, Constraint, Core, Element, Kind, NodeId, OriginId, View};
use crate::scalar::{Func, Scalar};
use crate::size::{Shape, Size};

impl Rewriter<'_> {
    /// Lends the graph to a helper that adds nodes.
    pub fn build<T>(&mut self, helper: impl FnOnce(&mut Core, OriginId) -> Result<T>) -> Option<T> {
        let built = helper(&mut self.core, self.origin).ok();
        self.analyse_new_nodes();
        built
    }

    pub fn add(&mut self, kind: Kind, args: &[NodeId]) -> Option<NodeId> {
        self.build(|core, origin| core.add(kind, args, origin))
    }

    pub fn map(&mut self, func: Func, args: &[NodeId]) -> Option<NodeId> {
        self.add(Kind::Map(func), args)
    }

    /// `value` in the type of `like`.
    pub fn fill(&mut self, value: f64, like: NodeId) -> Option<NodeId> {
        let ty = &self[like].ty;
        self.add(Kind::Fill(Scalar::new(ty.dtype, value), ty.shape.clone()), &[])
    }

    pub fn cast(&mut self, node: NodeId, dtype: DType) -> Option<NodeId> {
        if self[node].ty.dtype == dtype { Some(node) } else { self.map(Func::Cast(dtype), &[node]) }
    }

    /// The tensor that has the element `at` at each index of `frame`.
    pub fn tensor(&mut self, at: &Element, frame: &Shape) -> Option<NodeId> {
        self.add(Kind::View(View { shape: frame.clone(), index: at.index.clone(), mask: Vec::new() }), &[at.node])
    }

    /// As [`Rewriter::tensor`], for a frame that lacks some of the axes, `whole`, that `at` was found among. If one of those
    /// is empty the index may be anything, so either that must be ruled out or the index proved to be in range.
    pub fn excerpt(&mut self, at: &Element, frame: &Shape, whole: &[Size]) -> Option<NodeId> {
        let is_nonnegative = |size: &Size| {
            let implies =
                |it: &Constraint| matches!(&it.condition, Condition::NonNegative(known) if known.at_most(size));
            size.is_nonnegative() || self.core.interface.constraints.iter().any(implies)
        };
        let is_occupied = |extent: &Size| match extent.as_constant() {
            Some(extent) => extent > 0,
            None => frame.elements().exact_div(extent).is_some() || is_nonnegative(&(extent - 1)),
        };
        let is_in_range =
            |(index, extent): (&Size, &Size)| is_nonnegative(index) && is_nonnegative(&(extent - index - 1));
        let is_safe =
            whole.iter().all(is_occupied) || at.index.iter().zip(self[at.node].ty.shape.iter()).all(is_in_range);
        is_safe.then(|| self.tensor(at, frame))?
    }

    /// The elements `at` along one axis of `frame`. They must not [vary](Self::varies) along the others.
    pub fn vector(&mut self, at: &Element, frame: &Shape, axis: usize) -> Option<NodeId> {
        let line = frame.select(&[axis]);
        let mut values = vec![Size::ZERO; frame.len()];
        values[axis] = line.indices().remove(0);
        // The other axes may be empty, so it is what was broadcast that has an element at their start.
        let vector = self.excerpt(&self.peel(at.clone(), Casts::Widening).at(&values), &line, frame)?;
        self.cast(vector, self[at.node].ty.dtype)
    }

    /// `node` with its last two axes swapped.
    pub fn transposed(&mut self, node: NodeId) -> Option<NodeId> {
        self.build(|core, origin| core.builder(origin).transpose(node))
    }

    /// The matmul of `left` and `right`, in the dtype of both.
    pub fn matmul(&mut self, [left, right]: [NodeId; 2]) -> Option<NodeId> {
        self.build(|core, origin| core.builder(origin).matmul(left, right))
    }
}
