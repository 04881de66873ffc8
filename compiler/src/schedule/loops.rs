//! Schedules a loop. Its body has a scheduler of its own, so all that is left is to have its arguments in memory.

use std::sync::Arc;

use super::{Builder, Call, Task, map};
use crate::ir::Loop;
use crate::lower::Place;
use crate::size::Size;

/// The tasks are a map for each argument that is not in memory yet, and then the loop.
pub fn build(builder: Builder<'_>, definition: &Arc<Loop>) -> Vec<Task> {
    let (id, node) = builder.job.head();
    let writes: Vec<_> =
        definition.element_types().enumerate().map(|(at, ty)| (builder.job.tuple_element(at), ty)).collect();
    let mut tasks = Vec::new();
    let mut reads = Vec::new();
    for (at, &argument) in node.args.iter().enumerate() {
        reads.push(map::in_memory(builder.restarted(), argument, Place::Scratch(id, writes.len() + at), &mut tasks));
    }
    let call = Call::Loop { node: id, of: definition.clone() };
    tasks.push(Task { call, reads, writes, in_place: Vec::new(), flops: Size::ZERO, origins: vec![node.origin] });
    tasks
}
