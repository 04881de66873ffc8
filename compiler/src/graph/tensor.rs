//! The handle for a tensor, and what can be asked of it.

use std::fmt;

use super::{Axis, Dim, Graph, Slot};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::id::id;
use crate::ir::{NodeId, Type};
use crate::size::Shape;

id! {
    /// A tensor of a [`Graph`].
    TensorId
}

/// Stands for a tensor that could not be made, or that belongs to another graph.
const PLACEHOLDER: TensorId = TensorId(u32::MAX);

/// A tensor in a [`Graph`]. It has a dtype and a shape, but no elements until the graph runs.
///
/// Operations follow NumPy's names, broadcasting and negative axes, but never mix dtypes. A Rust number takes the
/// dtype of the tensor that it meets; on the left of an operator it must be an `f64` or an `i64`.
#[derive(Clone, Copy)]
pub struct Tensor<'g> {
    pub(super) graph: &'g Graph,
    pub(super) id: TensorId,
}

impl<'g> Tensor<'g> {
    /// The graph that it belongs to.
    pub fn graph(self) -> &'g Graph {
        self.graph
    }

    /// The type of its elements.
    pub fn dtype(self) -> DType {
        self.ty().dtype
    }

    /// The number of axes.
    pub fn rank(self) -> usize {
        self.extents().len()
    }

    /// The size of each axis. It is empty after a mistake, so prefer [`dims`](Self::dims) or [`dim`](Self::dim) to
    /// indexing it.
    pub fn shape(self) -> Vec<Dim<'g>> {
        self.extents().iter().map(|size| self.graph.dim(size)).collect()
    }

    /// The size of each axis, where there must be `N`: `let [batch, length, width] = x.dims();`.
    #[track_caller]
    pub fn dims<const N: usize>(self) -> [Dim<'g>; N] {
        if let Ok(dims) = self.shape().try_into() {
            return dims;
        }
        self.graph.fail(Error::new(format!("expected {N} axes, but the shape is {}", self.extents())));
        [self.graph.dim(1); N]
    }

    /// The size of one axis.
    #[track_caller]
    pub fn dim(self, axis: impl Into<Axis>) -> Dim<'g> {
        let shape = self.extents();
        match axis.into().of(&shape) {
            Ok(axis) => self.graph.dim(&shape[axis]),
            Err(error) => {
                self.graph.fail(error);
                self.graph.dim(1)
            }
        }
    }

    /// Gives it a name for messages, reports and saved graphs, unless it has one.
    pub fn named(self, name: impl Into<String>) -> Tensor<'g> {
        let state = &mut *self.graph.state.borrow_mut();
        if let Some(slot) = state.tensors.get_mut(self.id.index()).filter(|_| state.expanding.is_none()) {
            let name = slot.name.get_or_insert_with(|| state.prefix.clone() + &name.into());
            state.core.interface.origins[slot.origin.index()].name.get_or_insert_with(|| name.clone());
        }
        self
    }

    /// The name that it was declared with or [given](Self::named), with the prefixes of its layers.
    pub fn name(self) -> Option<String> {
        self.graph.state.borrow().tensors.get(self.id.index())?.name.clone()
    }

    /// The dtype and shape. A placeholder is an `F32` scalar.
    pub(super) fn ty(self) -> Type {
        match self.graph.node_of(self.id) {
            Ok(node) => self.graph.state.borrow().core[node].ty.clone(),
            Err(_) => Type { dtype: DType::F32, shape: Shape::default() },
        }
    }

    /// The shape as polynomials.
    pub(super) fn extents(self) -> Shape {
        self.ty().shape
    }

    pub(super) fn id_in(self, graph: &Graph) -> TensorId {
        if std::ptr::eq(self.graph, graph) { self.id } else { PLACEHOLDER }
    }
}

impl Graph {
    /// What an operation returns after a mistake.
    pub(super) fn placeholder(&self) -> Tensor<'_> {
        Tensor { graph: self, id: PLACEHOLDER }
    }

    /// `count` results, even after a mistake.
    pub(super) fn exactly<'g>(&'g self, count: usize, mut results: Vec<Tensor<'g>>) -> Vec<Tensor<'g>> {
        results.resize(count, self.placeholder());
        results
    }

    /// A new handle for `node`, made by the operation that is being expanded.
    pub(super) fn tensor_for(&self, node: NodeId) -> Tensor<'_> {
        let mut state = self.state.borrow_mut();
        let origin = state.origin();
        let node = state.marked(node, origin);
        state.tensors.push(Slot { node, origin, name: None });
        Tensor { graph: self, id: TensorId::new(state.tensors.len() - 1) }
    }

    pub(super) fn node_of(&self, id: TensorId) -> Result<NodeId> {
        let node = self.state.borrow().tensors.get(id.index()).map(|slot| slot.node);
        node.ok_or_else(|| {
            Error::new("the tensor belongs to another graph, or is a sum of no tensors")
                .help("build it again in this one")
        })
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.ty())
    }
}
