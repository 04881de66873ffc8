//! What a scheduled fusion is: tasks, each of which launches a kernel, calls a library, copies or loops.

use std::sync::Arc;

use super::{Builder, Kernel, Routine, Tensor};
use crate::ir::{Loop, NodeId, OriginId, Type};
use crate::lower::Place;
use crate::size::Size;

/// One launch or library call, at any sizes that suit its variant.
#[derive(Clone, Debug)]
pub struct Task {
    /// What is called.
    pub call: Call,
    /// The tensors read.
    pub reads: Vec<(Place, Type)>,
    /// The tensors written, perhaps only in part.
    pub writes: Vec<(Place, Type)>,
    /// Pairs of positions in `reads` and `writes` that may share memory.
    pub in_place: Vec<(usize, usize)>,
    /// Its arithmetic. A multiply-add counts 2.
    pub flops: Size,
    /// The user's operations that it computes.
    pub origins: Vec<OriginId>,
}

impl Task {
    /// A copy, which costs nothing if the planner can give both tensors the same range.
    pub(super) fn copy(from: Stored, to: Stored, origin: OriginId) -> Task {
        Task {
            call: Call::Copy,
            reads: vec![from.into()],
            writes: vec![to.into()],
            in_place: vec![(0, 0)],
            flops: Size::ZERO,
            origins: vec![origin],
        }
    }
}

/// A tensor in memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stored {
    /// Which.
    pub place: Place,
    /// Its type.
    pub ty: Type,
}

impl Stored {
    /// Makes it a parameter of a kernel whose template reads it.
    pub(super) fn read_by(&self, builder: &mut Builder<'_>) -> Tensor {
        builder.reads(self.place, &self.ty)
    }

    /// Makes it a parameter of a kernel whose template writes it, and perhaps reads it.
    pub(super) fn written_by(&self, builder: &mut Builder<'_>) -> Tensor {
        builder.writes(self.place, &self.ty)
    }
}

impl From<(Place, Type)> for Stored {
    fn from((place, ty): (Place, Type)) -> Stored {
        Stored { place, ty }
    }
}

impl From<Stored> for (Place, Type) {
    fn from(stored: Stored) -> (Place, Type) {
        (stored.place, stored.ty)
    }
}

/// What a [`Task`] calls.
#[derive(Clone, Debug)]
pub enum Call {
    /// A generated kernel.
    Kernel {
        /// The kernel.
        kernel: Arc<Kernel>,
        /// The number of blocks.
        blocks: Size,
        /// The value of each of its symbols.
        symbols: Vec<Size>,
    },
    /// A routine of one of NVIDIA's libraries.
    Library(Box<Routine<Size>>),
    /// A copy of the one read tensor to the one written, which is free if they share memory.
    Copy,
    /// A loop, which reads its arguments and writes the elements of its tuple.
    Loop {
        /// Its node, under which the scheduler keeps its body.
        node: NodeId,
        /// The loop.
        of: Arc<Loop>,
    },
}
