//! What the schedules of scatters, scans, sorts and linear algebra have in common.
//!
//! Each of those nodes is opaque to fusion: it has an algorithm of its own, which takes a sequence of kernels that hand
//! scratch tensors to each other. Only the nodes that are inlined into its arguments are computed along the way.

mod monoid;
mod rows;
mod vectorisation;

pub use monoid::Monoid;
pub use rows::Rows;
pub use vectorisation::Vectorisation;

use super::{Builder, Instance, Job, Parameters, Skeleton, Stored, Task, map};
use crate::dtype::DType;
use crate::ir::{NodeId, Type};
use crate::lower::Place;
use crate::size::{Shape, Size};

/// The threads of a block, in every kernel that has no reason for another number.
pub const THREADS: u32 = 256;

/// The scratch positions below this are for the elements of the node's tuple that nothing reads. An LU has the most.
const FIRST_SCRATCH: usize = 3;

/// The tasks of one opaque node, while they are being built.
pub struct TaskSequence<'a> {
    blank: Builder<'a>,
    next_scratch: usize,
    /// The tasks so far, in order.
    pub tasks: Vec<Task>,
}

impl<'a> TaskSequence<'a> {
    pub fn new(blank: Builder<'a>) -> TaskSequence<'a> {
        TaskSequence { blank, next_scratch: FIRST_SCRATCH, tasks: Vec::new() }
    }

    pub fn job(&self) -> Job<'a> {
        self.blank.job
    }

    /// A builder for the next kernel, which reports will attribute to the node.
    pub fn builder(&self) -> Builder<'a> {
        let mut builder = self.blank.restarted();
        builder.lowering.computed.insert(self.job().head().0);
        builder
    }

    /// A new tensor that only these tasks see.
    pub fn scratch<const RANK: usize>(&mut self, dtype: DType, shape: [Size; RANK]) -> Stored {
        Stored { place: self.scratch_place(), ty: Type { dtype, shape: Shape::from_iter(shape) } }
    }

    /// A new place that only these tasks see.
    pub fn scratch_place(&mut self) -> Place {
        self.next_scratch += 1;
        Place::Scratch(self.job().head().0, self.next_scratch - 1)
    }

    /// Puts the elements of `node` in `place`, to be updated there. This costs nothing if `node` is in memory already
    /// and nothing else needs it, since the planner then gives both the same range.
    pub fn copy(&mut self, node: NodeId, place: Place) -> Stored {
        let from = Stored::from(map::in_memory(self.builder(), node, place, &mut self.tasks));
        let to = Stored { place, ty: from.ty.clone() };
        if from.place != place {
            self.tasks.push(Task::copy(from, to.clone(), self.job().head().1.origin));
        }
        to
    }

    /// Adds the launch of `blocks` of `threads`.
    pub fn launch(&mut self, builder: Builder<'_>, instance: Instance, blocks: Size, threads: u32) {
        // What is inlined into the node is computed once for each element of the node's last argument.
        let arguments = &self.job().head().1.args;
        let points = builder.core()[arguments[arguments.len() - 1]].ty.shape.elements();
        self.tasks.push(builder.finish(Skeleton::Instance(instance), blocks, threads, &points));
    }

    /// Adds a launch with one thread for each of `count` things.
    pub fn launch_for_each(&mut self, builder: Builder<'_>, parameters: impl Parameters, count: &Size) {
        self.launch(builder, Instance::of(parameters), count.ceil_div(&THREADS.into()), THREADS);
    }
}
