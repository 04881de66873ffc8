//! Adds nodes to a core graph on behalf of one operation of the user's.

use std::ops::Index;

use super::{Core, Kind, Node, NodeId, OriginId, View};
use crate::dtype::DType;
use crate::error::Result;
use crate::scalar::{Func, Number, Reducer, Scalar};
use crate::size::{Shape, Size};

/// The way that passes add nodes. Each method fails as [`Core::add`] does, and adds nothing where nothing is needed.
///
/// ```
/// # use symfuse_compiler::{dtype::DType, ir::*, scalar::Reducer, size::Shape};
/// let mut core = Core::default();
/// let mut b = core.builder(OriginId::new(0));
/// let ones = b.fill(DType::F16, Shape::from([2, 3]), 1.0)?;
/// let wide = b.cast(ones, DType::F32)?;
/// let sums = b.reduce(Reducer::Sum, wide, [1])?;
/// assert_eq!(core[sums].ty.to_string(), "f32[2]");
/// # Ok::<(), symfuse_compiler::error::Error>(())
/// ```
pub struct Builder<'a> {
    /// The graph.
    pub core: &'a mut Core,
    /// The operation that new nodes are part of.
    pub origin: OriginId,
}

impl Core {
    /// A builder whose nodes are part of the operation `origin`.
    pub fn builder(&mut self, origin: OriginId) -> Builder<'_> {
        Builder { core: self, origin }
    }
}

impl Builder<'_> {
    /// A node of any kind.
    pub fn add(&mut self, kind: Kind, args: &[NodeId]) -> Result<NodeId> {
        self.core.add(kind, args, self.origin)
    }

    /// A node that is a tuple. Returns its elements.
    pub fn tuple(&mut self, kind: Kind, args: &[NodeId]) -> Result<Vec<NodeId>> {
        let tuple = self.add(kind, args)?;
        (0..self[tuple].element_types.len()).map(|position| self.element(tuple, position)).collect()
    }

    /// The element at `position` of `tuple`.
    pub fn element(&mut self, tuple: NodeId, position: usize) -> Result<NodeId> {
        self.add(self[tuple].element(position), &[tuple])
    }

    /// `left @ right`, in the dtype of both.
    pub fn matmul(&mut self, left: NodeId, right: NodeId) -> Result<NodeId> {
        self.add(Kind::Matmul(self[left].ty.dtype), &[left, right])
    }

    /// `value` everywhere.
    pub fn fill(&mut self, dtype: DType, shape: Shape, value: impl Into<Number>) -> Result<NodeId> {
        self.add(Kind::Fill(Scalar::new(dtype, value), shape), &[])
    }

    /// An elementwise function.
    pub fn map(&mut self, func: Func, args: &[NodeId]) -> Result<NodeId> {
        self.add(Kind::Map(func), args)
    }

    /// `x` in `dtype`.
    pub fn cast(&mut self, x: NodeId, dtype: DType) -> Result<NodeId> {
        if self[x].ty.dtype == dtype { Ok(x) } else { self.map(Func::Cast(dtype), &[x]) }
    }

    /// `x`, written to memory in its own row-major order, whatever it is a view of.
    pub fn copy(&mut self, x: NodeId) -> Result<NodeId> {
        self.map(Func::Copy, &[x])
    }

    /// `x` with `axes` reduced away. They are in ascending order, and there may be none.
    pub fn reduce(&mut self, reducer: Reducer, x: NodeId, axes: impl IntoIterator<Item = usize>) -> Result<NodeId> {
        let axes = Vec::from_iter(axes);
        if axes.is_empty() { Ok(x) } else { self.add(Kind::Reduce(reducer, axes), &[x]) }
    }

    /// The elements of `x`, rearranged.
    pub fn view(&mut self, x: NodeId, view: View) -> Result<NodeId> {
        self.add(Kind::View(view), &[x])
    }

    /// `x` broadcast to `shape`.
    pub fn broadcast(&mut self, x: NodeId, shape: Shape) -> Result<NodeId> {
        self.view(x, View::broadcast(&self[x].ty.shape, shape))
    }

    /// The same elements in the same order, in another shape.
    pub fn reshape(&mut self, x: NodeId, shape: Shape) -> Result<NodeId> {
        self.view(x, View::reshape(&self[x].ty.shape, shape))
    }

    /// The `length` positions of `axis` from `start` on.
    pub fn slice(&mut self, x: NodeId, axis: usize, start: &Size, length: &Size) -> Result<NodeId> {
        self.view(x, View::slice(&self[x].ty.shape, axis, start, length.clone(), 1))
    }

    /// `x` with its axes in this order.
    pub fn permute(&mut self, x: NodeId, axes: &[usize]) -> Result<NodeId> {
        self.view(x, View::permute(&self[x].ty.shape, axes))
    }

    /// `x` with its last two axes swapped.
    pub fn transpose(&mut self, x: NodeId) -> Result<NodeId> {
        let rank = self[x].ty.shape.len();
        self.permute(x, &Vec::from_iter((0..rank - 2).chain([rank - 1, rank - 2])))
    }
}

impl Index<NodeId> for Builder<'_> {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.core[id]
    }
}
