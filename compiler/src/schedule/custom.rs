//! Schedules the kernels that need all of CUDA: the user's own, and the one that samples a texture.

use super::{Argument, Builder, Instance, ROW, Skeleton, Slot, Task, Unit, fills, map};
use crate::ir::{Custom, Node, Type};
use crate::lower::Place;
use crate::size::Size;

const THREADS: u32 = 256;

/// A map for each input that is not in memory yet and for each output that is started, then the launch.
pub fn build(mut builder: Builder<'_>, it: &Custom) -> Vec<Task> {
    let (job, mut tasks) = (builder.job, Vec::new());
    let (id, Node { args, .. }) = job.head();
    let (inputs, starts) = args.split_at(it.inputs(args.len()).unwrap_or(0));

    // Every size is a parameter of its own, so the kernel is the same whatever they are.
    let parameter =
        |builder: &mut Builder<'_>, size: &Size| builder.parameter(&format!("{:04}", builder.locals.len()), size);
    let tensor = |builder: &mut Builder<'_>, data: String, ty: &Type| {
        let shape: Argument = ty.shape.iter().map(|extent| parameter(builder, extent)).collect();
        fills! { data, shape }
    };
    let (mut tensors, mut declared) = (Vec::new(), Vec::new());
    for (at, &input) in inputs.iter().enumerate() {
        let scratch = Place::Scratch(id, it.outputs.len() + at);
        let (place, ty) = map::in_memory(builder.restarted(), input, scratch, &mut tasks);
        let data = builder.reads(place, &ty);
        tensors.push(tensor(&mut builder, data.to_string(), &ty));
        declared.push(format!("symfuse::Tensor<const {}, {}> in{at}", ty.dtype, ty.shape.len()));
    }
    for (at, (ty, _)) in it.outputs.iter().enumerate() {
        let data = builder.writes(job.part(at), ty);
        tensors.push(tensor(&mut builder, data.to_string(), ty));
        declared.push(format!("symfuse::Tensor<{}, {}> out{at}", ty.dtype, ty.shape.len()));
    }
    for ((at, _), &start) in it.started().zip(starts) {
        tasks.push(map::build_copy(builder.restarted(), start, job.part(at)));
    }
    let given: Argument = it.sizes.iter().map(|size| parameter(&mut builder, size)).collect();
    declared.extend((0..it.sizes.len()).map(|at| format!("i64 size{at}")));

    let (tensors, declared) = (Argument::from_iter(tensors), declared.join(", "));
    let fills = fills! { tensors, given, declared, source: it.source.as_str(), call: it.call.as_str() };
    let filled = Instance { unit: Unit::Users(it.grid.clone()), ..Instance::new("custom/kernel", fills) };
    builder.lowering.computed.insert(id);
    let (blocks, threads) = (it.grid.blocks.iter().product(), it.grid.threads.iter().product());
    tasks.push(builder.finish(Skeleton::Instance(filled), blocks, threads, &Size::ZERO));
    tasks
}

/// A map for the table if it is not in memory yet, then a thread for each result, which computes its own position.
pub fn build_sample(mut builder: Builder<'_>) -> Vec<Task> {
    let (job, mut tasks) = (builder.job, Vec::new());
    let (id, node) = job.head();
    let (table, ty) = map::in_memory(builder.restarted(), node.args[0], Place::Scratch(id, 0), &mut tasks);
    builder.reads(table, &ty);

    let shape = builder.lowering.shape(id);
    let (count, axes) = (shape.elements(), ty.shape.len());
    let row = Size::index(ROW, &count);
    let mut locate = Slot::new(1);
    for (&position, axis) in node.args[1..].iter().rev().zip(["x", "y", "z"]) {
        locate = locate.assign(axis, builder.lowering.read(position, &shape.unflatten(&row)));
    }
    let sampled = builder.given("sampled", node.ty.dtype);
    let store = Slot::new(1).store([builder.store(Place::Node(id), &node.ty, row, sampled)]);

    let fills = fills! { axes, count: &count, locate, store };
    let filled = Instance { unit: Unit::Sampling(ty.shape), ..Instance::new("custom/sample", fills) };
    builder.lowering.computed.insert(id);
    tasks.push(builder.finish(Skeleton::Instance(filled), count.ceil_div(&THREADS.into()), THREADS, &count));
    tasks
}
