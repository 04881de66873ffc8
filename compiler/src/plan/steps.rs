//! Writes the plan down, with every size evaluated and every value at its address.

use std::sync::Arc;

use indexmap::IndexSet;

use super::arena::Arena;
use super::flow::{Flow, count};
use super::streams::Timeline;
use super::{
    Action, Arg, Convolution, Gemm, KernelId, Launch, Matrix, Plan, Provenance, Range, Solver, Step, StepId, TensorMap,
    ValueId,
};
use crate::error::{Error, Result};
use crate::ir::Core;
use crate::schedule::{Call, Kernel, Strided, Task, TensorMapAxis, Unit};
use crate::size::Sizes;

pub fn write(
    core: &Core,
    flow: &Flow<'_>,
    timeline: &Timeline,
    arena: &Arena,
    sizes: &Sizes,
    kernels: &mut IndexSet<Arc<Kernel>>,
) -> Result<Plan> {
    let range = |&id: &ValueId| Range {
        buffer: arena.buffers[id.index()],
        offset: arena.offsets[id.index()],
        bytes: flow[id].bytes,
        value: (!flow[id].writers.is_empty()).then_some(id),
    };
    let (mut steps, mut values) = (Vec::new(), flow.values.len());
    // For each slot, its last step.
    let mut ends: Vec<StepId> = Vec::new();
    for slot in &timeline.slots {
        let (job, first) = (&flow.jobs[slot.job], steps.len());
        let [reads, writes] = [&job.reads, &job.writes].map(|values| values.iter().map(range).collect::<Vec<_>>());
        if let (Some(unrolling), [parts @ .., workspace]) = (&job.unrolling, &writes[..]) {
            unrolling.write(&reads, parts, *workspace, &mut values, &mut steps);
        } else {
            steps.push(Step {
                action: action(job.task, &reads, &writes, kernels, sizes)?,
                stream: slot.stream,
                waits: Vec::new(),
                origins: job.task.map(|task| task.origins.clone()).unwrap_or_default(),
                flops: job.task.map_or(0, |task| count(&task.flops, sizes).unwrap_or(u64::MAX)),
                bytes: flow.traffic(slot.job),
                provenance: Arc::new(job.task.map(provenance).unwrap_or_default()),
            });
        }
        let Some(opening) = steps.get_mut(first) else { return Err(Error::internal("a job has no steps")) };
        opening.waits = slot.waits.iter().map(|wait| ends[wait.index()]).collect();
        steps[first..].iter_mut().for_each(|step| step.stream = slot.stream);
        ends.push(StepId::new(steps.len() - 1));
    }
    let shape = |node| core[node].ty.shape.iter().map(|size| Ok(count(size, sizes)? as usize)).collect::<Result<_>>();
    let output_shapes = core.outputs.iter().map(|&(_, node)| shape(node)).collect::<Result<_>>()?;
    Ok(Plan { steps, streams: timeline.streams, arena_bytes: arena.bytes, live_bytes: arena.live_bytes, output_shapes })
}

fn provenance(task: &Task) -> Provenance {
    let [reads, writes] = [&task.reads, &task.writes].map(|all| all.iter().map(|(place, _)| *place).collect());
    Provenance { loops: Vec::new(), reads, writes }
}

fn action(
    task: Option<&Task>,
    reads: &[Range],
    writes: &[Range],
    kernels: &mut IndexSet<Arc<Kernel>>,
    sizes: &Sizes,
) -> Result<Action> {
    let copy = || Action::Copy { from: reads[0], to: writes[0] };
    let Some(task) = task else { return Ok(copy()) };
    let dtype = task.writes[0].1.dtype;
    let matrix = |whole: Range, strided: &Strided| -> Result<Matrix> {
        let skipped = count(&(&strided.start * dtype.bytes()), sizes)?;
        Ok(Matrix {
            range: Range { offset: whole.offset + skipped, bytes: whole.bytes.saturating_sub(skipped), ..whole },
            transposed: strided.transposed,
            leading: count(&strided.leading, sizes)?,
            batch_stride: count(&strided.batch_stride, sizes)?,
        })
    };
    Ok(match &task.call {
        Call::Copy => copy(),
        Call::Loop { .. } => return Err(Error::internal("a loop is not one step")),
        Call::Kernel { kernel, blocks, symbols } => {
            let mut args: Vec<_> =
                reads.iter().copied().map(Arg::Read).chain(writes.iter().copied().map(Arg::Write)).collect();
            for symbol in symbols {
                args.push(Arg::Int(count(symbol, sizes)? as i64));
            }
            args.extend(kernel.faults.then_some(Arg::Status));
            let too_many = |_| Error::new(format!("`{}` needs more blocks than a GPU can launch", kernel.label));
            let map = |map: &TensorMap<_>| {
                let axes = map.axes.iter().map(|axis| {
                    Ok(TensorMapAxis {
                        extent: count(&axis.extent, sizes)?,
                        stride: count(&axis.stride, sizes)?,
                        box_extent: axis.box_extent,
                    })
                });
                Ok(TensorMap { slot: map.slot, element_bytes: map.element_bytes, axes: axes.collect::<Result<_>>()? })
            };
            let (mut extents, mut texture, mut shared_bytes) = (None, None, kernel.skeleton.shared_bytes());
            // The graph's constraints keep all of these within a GPU's limits.
            match kernel.skeleton.unit() {
                Unit::Shared => {}
                Unit::Users(grid) => {
                    let [x, y, z] = grid.blocks.each_ref().map(|extent| count(extent, sizes));
                    extents = Some([[x?, y?, z?].map(|extent| extent as u32), grid.threads]);
                    shared_bytes = count(&grid.shared_bytes, sizes)? as u32;
                }
                Unit::Sampling(shape) => texture = shape.eval(sizes),
            }
            Action::Launch(Launch {
                tensor_maps: kernel.skeleton.tensor_maps().iter().map(map).collect::<Result<_>>()?,
                blocks: i32::try_from(count(blocks, sizes)?).map_err(too_many)? as u32,
                kernel: KernelId::new(kernels.insert_full(kernel.clone()).0),
                threads: kernel.threads,
                extents,
                texture,
                shared_bytes,
                args,
                in_place: task.in_place.iter().map(|&(read, write)| (read, reads.len() + write)).collect(),
            })
        }
        Call::Solver { routine, extents, triangles } => {
            let [batch, n, k] = extents.each_ref().map(|extent| count(extent, sizes));
            let triangles = triangles.as_ref().map(|strided| matrix(reads[0], strided)).transpose()?;
            Action::Solver(Solver {
                routine: *routine,
                dtype,
                batch: batch?,
                n: n?,
                k: k?,
                triangles,
                writes: writes.to_vec(),
            })
        }
        Call::Gemm { extents, operands: [a, b], epilogue, tf32 } => {
            let [batch, m, n, k] = extents.each_ref().map(|extent| count(extent, sizes));
            let (batch, m, n, k) = (batch?, m?, n?, k?);
            let c = Matrix { range: writes[0], transposed: false, leading: n, batch_stride: m * n };
            let (a, b) = (matrix(reads[0], a)?, matrix(reads[1], b)?);
            Action::Gemm(Gemm { dtype, batch, m, n, k, a, b, c, epilogue: epilogue.map(|&at| reads[at]), tf32: *tf32 })
        }
        Call::Convolution(geometry) => {
            let geometry = geometry.evaluated(|size| count(size, sizes))?;
            Action::Convolution(Convolution { dtype, geometry, image: reads[0], filters: reads[1], result: writes[0] })
        }
    })
}
