//! Writes the plan down, with every size evaluated and every value at its address.

use std::sync::Arc;

use indexmap::IndexSet;

use super::dataflow::{Dataflow, evaluate};
use super::{
    Action, Alias, Arg, Assignment, KernelId, Launch, LaunchDims, LibraryCall, Plan, Provenance, Range, Step, StepId,
    TensorMap, ValueId,
};
use crate::error::{Error, Result};
use crate::ir::{NodeId, Type};
use crate::lower::Place;
use crate::schedule::{Call, Kernel, Task, TensorMapAxis, Unit};
use crate::size::{Size, Sizes};

/// The plan of `flow`. The kernels that it launches are added to `kernels`, which gives them their ids.
pub fn write(flow: &Dataflow<'_>, assignment: &Assignment, kernels: &mut IndexSet<Arc<Kernel>>) -> Result<Plan> {
    let Assignment { timeline, arena } = assignment;
    let range = |&id: &ValueId| Range {
        buffer: arena.buffers[id.index()],
        offset: arena.offsets[id.index()],
        bytes: flow[id].bytes,
        value: (!flow[id].writers.is_empty()).then_some(id),
    };
    let mut steps = Vec::new();
    let mut next_value = flow.values.len();
    // The last step of each job so far, which is what a wait for that job names.
    let mut last_steps: Vec<StepId> = Vec::new();
    for slot in &timeline.slots {
        let job = &flow.jobs[slot.job];
        let reads = Vec::from_iter(job.reads.iter().map(range));
        let writes = Vec::from_iter(job.writes.iter().map(range));
        let mut own_steps = if let Some(unrolling) = &job.unrolling
            && let [results @ .., workspace] = &writes[..]
        {
            unrolling.steps(&reads, results, *workspace, &mut next_value)
        } else if let Some(task) = job.task {
            vec![Step {
                origins: task.origins.clone(),
                flops: evaluate(&task.flops, flow.sizes).unwrap_or(u64::MAX),
                provenance: Arc::new(provenance(task)),
                ..Step::new(action(task, &reads, &writes, kernels, flow.sizes)?, flow.traffic(slot.job))
            }]
        } else {
            vec![Step::new(Action::Copy { from: reads[0], to: writes[0] }, flow.traffic(slot.job))]
        };
        let first = own_steps.first_mut().ok_or_else(|| Error::internal("a job has no steps"))?;
        first.waits = slot.waits.iter().map(|&position| last_steps[position]).collect();
        steps.extend(own_steps.into_iter().map(|step| Step { stream: slot.stream, ..step }));
        last_steps.push(StepId::new(steps.len() - 1));
    }
    let shape = |node: NodeId| -> Result<Vec<_>> {
        flow.core[node].ty.shape.iter().map(|size| Ok(evaluate(size, flow.sizes)? as usize)).collect()
    };
    let output_shapes = flow.core.outputs.iter().map(|&(_, node)| shape(node)).collect::<Result<_>>()?;
    Ok(Plan { steps, streams: timeline.streams, arena_bytes: arena.bytes, live_bytes: arena.live_bytes, output_shapes })
}

fn provenance(task: &Task) -> Provenance {
    let places = |tensors: &[(Place, Type)]| tensors.iter().map(|(place, _)| *place).collect();
    Provenance { loops: Vec::new(), reads: places(&task.reads), writes: places(&task.writes) }
}

/// What `task` does when its tensors lie in `reads` and `writes`.
fn action(
    task: &Task,
    reads: &[Range],
    writes: &[Range],
    kernels: &mut IndexSet<Arc<Kernel>>,
    sizes: &Sizes,
) -> Result<Action> {
    Ok(match &task.call {
        Call::Copy => Action::Copy { from: reads[0], to: writes[0] },
        Call::Loop { .. } => return Err(Error::internal("a loop is not one step")),
        Call::Kernel { kernel, blocks, symbols } => {
            let mut args = Vec::from_iter(reads.iter().copied().map(Arg::Read));
            args.extend(writes.iter().copied().map(Arg::Write));
            for symbol in symbols {
                args.push(Arg::Int(evaluate(symbol, sizes)? as i64));
            }
            args.extend(kernel.faults.then_some(Arg::Status));
            let in_place = task.in_place.iter().map(|&(read, write)| Alias { read, write: reads.len() + write });
            let id = KernelId::new(kernels.insert_full(kernel.clone()).0);
            Action::Launch(launch(id, kernel, blocks, args, in_place.collect(), sizes)?)
        }
        Call::Library(routine) => Action::Library(LibraryCall {
            routine: routine.evaluated(&|size| evaluate(size, sizes))?,
            reads: reads.to_vec(),
            writes: writes.to_vec(),
        }),
    })
}

fn launch(
    id: KernelId,
    kernel: &Kernel,
    blocks: &Size,
    args: Vec<Arg>,
    in_place: Vec<Alias>,
    sizes: &Sizes,
) -> Result<Launch> {
    let too_many = |_| Error::new(format!("`{}` needs more blocks than a GPU can launch", kernel.label));
    let mut launch = Launch {
        kernel: id,
        blocks: i32::try_from(evaluate(blocks, sizes)?).map_err(too_many)? as u32,
        threads: kernel.threads,
        dims: None,
        texture: None,
        shared_bytes: kernel.skeleton.shared_bytes(),
        args,
        tensor_maps: kernel.skeleton.tensor_maps().iter().map(|map| tensor_map(map, sizes)).collect::<Result<_>>()?,
        in_place,
    };
    match kernel.skeleton.unit() {
        Unit::Shared => {}
        Unit::Users(grid) => {
            // The graph's constraints keep these within a GPU's limits.
            let blocks = evaluate_all(&grid.blocks, sizes)?.map(|extent| extent as u32);
            launch.dims = Some(LaunchDims { grid: blocks, block: grid.threads });
            launch.shared_bytes = evaluate(&grid.shared_bytes, sizes)? as u32;
        }
        Unit::Sampling(shape) => launch.texture = shape.eval(sizes),
    }
    Ok(launch)
}

fn tensor_map(map: &TensorMap<Size>, sizes: &Sizes) -> Result<TensorMap<u64>> {
    let axes = map.axes.iter().map(|axis| {
        let extent = evaluate(&axis.extent, sizes)?;
        Ok(TensorMapAxis { extent, stride: evaluate(&axis.stride, sizes)?, box_extent: axis.box_extent })
    });
    Ok(TensorMap { slot: map.slot, element_bytes: map.element_bytes, axes: axes.collect::<Result<_>>()? })
}

fn evaluate_all<const N: usize>(extents: &[Size; N], sizes: &Sizes) -> Result<[u64; N]> {
    let mut values = [0; N];
    for (value, extent) in values.iter_mut().zip(extents) {
        *value = evaluate(extent, sizes)?;
    }
    Ok(values)
}
