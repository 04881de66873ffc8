//! Schedules a loop: its body once, and a map for each argument that is not in memory yet.

use std::sync::Arc;

use super::{Builder, Call, Task, map};
use crate::ir::Loop;
use crate::lower::Place;
use crate::size::Size;

pub fn build<'a>(builder: impl Fn() -> Builder<'a>, it: &Arc<Loop>) -> Vec<Task> {
    let job = builder().job;
    let (id, node) = job.head();
    let mut tasks = Vec::new();
    let writes: Vec<_> = it.element_types().enumerate().map(|(at, ty)| (job.part(at), ty)).collect();
    let args = node.args.iter().enumerate();
    let reads =
        args.map(|(at, &arg)| map::in_memory(builder(), arg, Place::Scratch(id, writes.len() + at), &mut tasks));
    let (reads, origins) = (reads.collect(), vec![node.origin]);
    let call = Call::Loop { node: id, of: it.clone() };
    tasks.push(Task { call, reads, writes, in_place: Vec::new(), flops: Size::ZERO, origins });
    tasks
}
