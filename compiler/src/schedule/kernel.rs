//! A generated kernel, before it is spelled in CUDA: its parameters, its arithmetic and its structure.

use std::sync::Arc;

use super::{Instance, Reduction, TensorMap, Unit};
use crate::dtype::DType;
use crate::scalar::{Body, Store};
use crate::size::{Size, Var};
pub use crate::target::WARP;

pub use crate::patterns::{COLUMN, INNER, PART, ROW};

/// The variable that runs over a vector: the adjacent elements which one thread handles together.
pub const ELEMENT: Var = Var::new(2);

/// A kernel's parameters must fit in 4 KiB.
pub(super) const MAX_PARAMETERS: usize = 480;

/// A kernel, before it is spelled in CUDA. It names no node, so the layers of a model share their kernels.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// A few words for what it computes, fit for an identifier.
    pub label: String,
    /// Its structure.
    pub skeleton: Skeleton,
    /// Its arithmetic.
    pub body: Body,
    /// The threads in a block.
    pub threads: u32,
    /// Whether indices need 64 bits.
    pub wide_indices: bool,
    /// The first parameters: the tensors that it reads.
    pub reads: Vec<DType>,
    /// The next parameters: the tensors that it writes.
    pub writes: Vec<DType>,
    /// The next parameters: the symbols in its polynomials.
    pub symbols: Vec<Arc<str>>,
    /// Whether it may report a fault, through the next parameter. Only tensor maps or a texture come after that.
    pub faults: bool,
}

/// The structure of a kernel: which thread handles which elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Skeleton {
    /// A template with its arguments.
    Instance(Instance),
    /// A row or column reduction. Its passes follow from the body, so the emitter works out its template's arguments.
    Reduce(Reduction),
}

impl From<Instance> for Skeleton {
    fn from(instance: Instance) -> Skeleton {
        Skeleton::Instance(instance)
    }
}

/// The index of an arbitrary element of an arbitrary vector, where `var` runs over `vectors` of `vector_width` each.
pub fn vector_element(var: Var, vectors: &Size, vector_width: u32) -> Size {
    Size::index(var, vectors) * vector_width + Size::index(ELEMENT, &vector_width.into())
}

impl Skeleton {
    fn instance(&self) -> Option<&Instance> {
        match self {
            Skeleton::Instance(instance) => Some(instance),
            Skeleton::Reduce(_) => None,
        }
    }

    /// Whether its matmuls run on the tensor cores.
    pub fn uses_tensor_cores(&self) -> bool {
        self.instance().is_some_and(|instance| instance.template.uses_tensor_cores)
    }

    /// Whether it can be fused horizontally.
    pub(super) fn has_independent_threads(&self) -> bool {
        self.instance().is_some_and(|instance| instance.template.has_independent_threads)
    }

    /// Whether a thread has no loop to run, and so can have all its loads in flight at once.
    pub fn is_straight_line(&self) -> bool {
        self.instance().is_some_and(|instance| instance.template.is_straight_line)
    }

    /// The tensor maps among the parameters.
    pub fn tensor_maps(&self) -> &[TensorMap<Size>] {
        self.instance().map_or(&[], |instance| &instance.tensor_maps)
    }

    /// What it is compiled with.
    pub fn unit(&self) -> &Unit {
        self.instance().map_or(&Unit::Shared, |instance| &instance.unit)
    }

    /// The dynamic shared memory of a block, in bytes.
    pub fn shared_bytes(&self) -> u32 {
        match self {
            Skeleton::Instance(instance) => instance.shared_bytes,
            Skeleton::Reduce(reduction) => reduction.tiling.shared_bytes(),
        }
    }

    /// The stores that no load from the read tensor in `slot` can follow at the same offset, in any thread.
    pub(super) fn stores_that_may_overwrite(&self, slot: usize, body: &Body) -> Vec<&Store> {
        match self {
            Skeleton::Instance(instance) if instance.pointwise => instance.stores(),
            Skeleton::Instance(_) => Vec::new(),
            Skeleton::Reduce(reduction) => reduction.stores_that_may_overwrite(slot, body),
        }
    }

    /// Every polynomial of the kernel that its body does not hold.
    pub(super) fn sizes(&self) -> Vec<&Size> {
        match self {
            Skeleton::Instance(instance) => instance.sizes(),
            Skeleton::Reduce(reduction) => reduction.sizes(),
        }
    }

    /// Those of them that are positions in the graph's tensors.
    pub(super) fn positions_mut(&mut self) -> Vec<&mut Size> {
        match self {
            Skeleton::Instance(instance) => instance.positions_mut(),
            Skeleton::Reduce(reduction) => reduction.positions_mut(),
        }
    }
}
