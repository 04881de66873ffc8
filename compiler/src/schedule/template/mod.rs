//! The boundary between the scheduler and the Tera templates.
//!
//! A template holds a kernel's structure. The scheduler gives it a struct of [`Parameters`]: tile sizes, extents,
//! tensors, and [`Slot`]s, which stand for the statements of whatever was fused around it. All of those are data, which
//! the emitter spells in CUDA.
//!
//! ```text
//! parameters! {                                    {% extends "kernel" %}
//!     struct Clear for Template::new("clear") => {  {% block body %}
//!         count: Size,                                const index row = blockIdx.x * {{ threads }} + threadIdx.x;
//!         flags: Tensor,                              if (row < {{ count }}) {{ flags }}[row] = 0;
//!     }                                             {% endblock %}
//! }
//! ```
//!
//! In debug builds the emitter checks that a struct's fields are exactly the variables that its template uses.

mod argument;
mod shared_memory;
mod slot;

pub(crate) use argument::parameters;
pub use argument::{Argument, Arguments, Atomic, Position, Tensor, UserSource};
pub use shared_memory::SharedMemory;
pub use slot::{Condition, Known, Slot};

use crate::ir::Grid;
use crate::scalar::Store;
use crate::size::{Shape, Size};

/// A template, and what the other stages need to know of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Template {
    /// Its path under `templates/src`, without the extension.
    pub name: &'static str,
    /// Whether its matmuls run on the tensor cores.
    pub uses_tensor_cores: bool,
    /// Whether it can be fused horizontally: its threads share no memory, and never wait for each other.
    pub has_independent_threads: bool,
    /// Whether a thread has no loop to run, and so can have all its loads in flight at once.
    pub is_straight_line: bool,
}

impl Template {
    /// The template at `name`, with none of the properties.
    pub const fn new(name: &'static str) -> Template {
        Template { name, uses_tensor_cores: false, has_independent_threads: false, is_straight_line: false }
    }

    /// Declares [`Template::uses_tensor_cores`].
    pub const fn on_tensor_cores(self) -> Template {
        Template { uses_tensor_cores: true, ..self }
    }

    /// Declares [`Template::has_independent_threads`].
    pub const fn with_independent_threads(self) -> Template {
        Template { has_independent_threads: true, ..self }
    }

    /// Declares [`Template::is_straight_line`].
    pub const fn straight_line(self) -> Template {
        Template { is_straight_line: true, ..self }
    }
}

/// The variables of one template.
pub trait Parameters: Into<Arguments> {
    /// That template.
    fn template(&self) -> Template;
}

/// A template with its arguments: all of a kernel's structure.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Instance {
    /// The template.
    pub template: Template,
    /// The value of each of its variables.
    pub arguments: Arguments,
    /// The dynamic shared memory of a block, in bytes.
    pub shared_bytes: u32,
    /// Whether a thread has made every read at an offset that it stores to before it stores there, and no other
    /// thread reads there. The kernel may then work in place.
    pub pointwise: bool,
    /// What it is compiled with.
    pub unit: Unit,
    /// The kernel's last parameters.
    pub tensor_maps: Vec<TensorMap<Size>>,
}

/// How the Tensor Memory Accelerator (TMA) sees one of a kernel's read tensors. It copies a box at a time to shared
/// memory, as rows of 128 bytes in the tensor cores' swizzled order, and gives zeros beyond the extents.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct TensorMap<N> {
    /// Which of the read tensors.
    pub slot: usize,
    /// The bytes of an element.
    pub element_bytes: u32,
    /// Its axes, from the contiguous one.
    pub axes: Vec<TensorMapAxis<N>>,
}

/// An axis of a [`TensorMap`], counted in elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct TensorMapAxis<N> {
    /// The length of the tensor along it.
    pub extent: N,
    /// The distance between neighbours along it.
    pub stride: N,
    /// The length of a box along it.
    pub box_extent: u32,
}

/// The translation unit of a kernel. One that is not shared has all of CUDA, and the helpers in the namespace `symfuse`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    /// One with any other generated kernels.
    Shared,
    /// Its own, since it is the user's and has this grid.
    Users(Grid),
    /// Its own, since its last parameter is a texture of its first tensor, which has this shape.
    Sampling(Shape),
}

impl Instance {
    /// The template of `parameters`, with no dynamic shared memory and no work in place.
    pub fn of(parameters: impl Parameters) -> Instance {
        Instance {
            template: parameters.template(),
            arguments: parameters.into(),
            shared_bytes: 0,
            pointwise: false,
            unit: Unit::Shared,
            tensor_maps: Vec::new(),
        }
    }

    /// The same for a template that extends another, whose variables are `base`.
    pub fn extending(base: impl Into<Arguments>, parameters: impl Parameters) -> Instance {
        let mut instance = Instance::of(parameters);
        instance.arguments.extend(base.into());
        instance
    }

    /// The arguments that hold no others.
    fn leaves(&self) -> Vec<&Argument> {
        let mut pending: Vec<_> = self.arguments.iter().map(|(_, argument)| argument).collect();
        let mut leaves = Vec::new();
        while let Some(argument) = pending.pop() {
            match argument {
                Argument::List(items) => pending.extend(items),
                Argument::Record(fields) => pending.extend(fields.iter().map(|(_, field)| field)),
                leaf => leaves.push(leaf),
            }
        }
        leaves
    }

    pub(super) fn stores(&self) -> Vec<&Store> {
        let stores = self.leaves().into_iter().flat_map(|argument| match argument {
            Argument::Slot(slot) => &slot.stores[..],
            _ => &[],
        });
        stores.collect()
    }

    pub(super) fn positions_mut(&mut self) -> Vec<&mut Size> {
        let mut pending: Vec<_> = self.arguments.iter_mut().map(|(_, argument)| argument).collect();
        let mut positions = Vec::new();
        while let Some(argument) = pending.pop() {
            match argument {
                Argument::List(items) => pending.extend(items),
                Argument::Record(fields) => pending.extend(fields.iter_mut().map(|(_, field)| field)),
                Argument::Position(Position(position)) => positions.push(position),
                Argument::Slot(slot) => {
                    positions.extend(slot.indices.iter_mut().map(|(_, index)| index));
                    positions.extend(slot.stores.iter_mut().map(|store| &mut store.offset));
                }
                _ => {}
            }
        }
        positions
    }

    pub(super) fn sizes(&self) -> Vec<&Size> {
        let sizes = self.leaves().into_iter().flat_map(|argument| match argument {
            Argument::Size(size) | Argument::Position(Position(size)) => vec![size],
            Argument::Slot(slot) => {
                let offsets = slot.stores.iter().map(|store| &store.offset);
                slot.indices.iter().map(|(_, index)| index).chain(offsets).collect()
            }
            _ => Vec::new(),
        });
        sizes.collect()
    }
}
