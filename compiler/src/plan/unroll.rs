//! Spells out a loop as its body's steps over and over, each time with other addresses.
//!
//! The body is planned once, as a graph of its own. Its inputs and outputs are then pointed at slices of the loop's
//! tensors, and its state at two buffers in turn. So a device needs to know nothing of loops, and the checker sees
//! every step.

use super::arena::ALIGNMENT;
use super::{Action, Buffer, Plan, Range, Step, StreamId, ValueId};
use crate::error::{Error, Result};
use crate::ir::{Kind, Loop};
use crate::limits::LOOP_STEPS;

/// A loop at one set of sizes.
pub struct Unrolling<'a> {
    it: &'a Loop,
    body: &'a Plan,
    trips: u64,
    /// For each of the loop's arguments and then each of its parts, its own range of the workspace if it needs one.
    /// That is the state's second buffer, or an aligned copy of a slice.
    spare: Vec<Option<(u64, u64)>>,
    /// The memory that the loop needs while it runs: the body's arena, then the spare ranges.
    pub workspace_bytes: u64,
}

impl<'a> Unrolling<'a> {
    /// `reads` and `writes` are the sizes in bytes of the loop's arguments and parts.
    pub fn new(it: &'a Loop, body: &'a Plan, trips: u64, reads: &[u64], writes: &[u64]) -> Result<Unrolling<'a>> {
        // A plan is held in memory and captured step by step, which limits its length.
        LOOP_STEPS.check(body.steps.len().max(1).saturating_mul(trips as usize)).map_err(|error| Error {
            message: format!("{trips} iterations of {} steps make {}", body.steps.len(), error.message),
            ..error
        })?;
        if it.body.nodes().iter().any(|node| matches!(node.kind, Kind::Constant(_))) {
            return Err(Error::internal("the body of a loop has a constant of its own"));
        }
        // Kernels move whole vectors, so a slice can be used where it lies only if no vector is misaligned.
        let staged = |whole: &u64| {
            Some(whole / trips.max(1)).filter(|bytes| !bytes.is_multiple_of(16) && !bytes.is_power_of_two())
        };
        let sliced = it.carried..it.carried + it.sliced;
        let inputs = reads.iter().enumerate().map(|(at, bytes)| staged(bytes).filter(|_| sliced.contains(&at)));
        let outputs =
            writes.iter().enumerate().map(|(at, bytes)| if at < it.carried { Some(*bytes) } else { staged(bytes) });
        let mut end = body.arena_bytes;
        let mut reserve = |bytes: u64| {
            let start = end.next_multiple_of(ALIGNMENT);
            end = start.saturating_add(bytes);
            (start, bytes)
        };
        let spare = inputs.chain(outputs).map(|bytes| bytes.map(&mut reserve)).collect();
        Ok(Unrolling { it, body, trips, spare, workspace_bytes: end })
    }

    /// Appends the steps, all on stream 0. `values` is the number of value ids in use, and grows.
    pub fn write(
        &self,
        reads: &[Range],
        writes: &[Range],
        workspace: Range,
        values: &mut usize,
        steps: &mut Vec<Step>,
    ) {
        let Loop { carried, sliced, reverse, .. } = *self.it;
        if self.trips == 0 {
            return steps.extend(reads.iter().zip(&writes[..carried]).filter_map(|(from, to)| copy(*from, *to)));
        }
        let ranges =
            self.body.steps.iter().flat_map(|step| {
                step.action.clone().ranges_mut().into_iter().map(|range| range.value).collect::<Vec<_>>()
            });
        let inner_values = ranges.flatten().map(|value| value.index() + 1).max().unwrap_or(0);
        let mut sources = reads.to_vec();
        for step in 0..self.trips {
            let (at, left) = (if reverse { self.trips - 1 - step } else { step }, self.trips - 1 - step);
            let first = std::mem::replace(values, *values + inner_values + self.spare.len());
            let slice = |whole: Range| Range {
                offset: whole.offset + at * (whole.bytes / self.trips),
                bytes: whole.bytes / self.trips,
                ..whole
            };
            let fresh = |position: usize| Some(ValueId::new(first + inner_values + position));
            let spare = |position: usize| {
                self.spare[position].map(|(start, bytes)| Range {
                    offset: workspace.offset + start,
                    bytes,
                    value: fresh(position),
                    ..workspace
                })
            };

            for position in carried..carried + sliced {
                sources[position] = spare(position).unwrap_or(slice(reads[position]));
                steps.extend(spare(position).and_then(|to| copy(slice(reads[position]), to)));
            }
            let output = |(position, &whole): (usize, &Range)| match spare(reads.len() + position) {
                _ if position < carried && left == 0 => whole,
                _ if position < carried && left.is_multiple_of(2) => {
                    Range { value: fresh(reads.len() + position), ..whole }
                }
                spare => spare.unwrap_or(slice(whole)),
            };
            let outputs: Vec<_> = writes.iter().enumerate().map(output).collect();
            for mut step in self.body.steps.iter().cloned() {
                for range in step.action.ranges_mut() {
                    let inner =
                        Range { value: range.value.map(|value| ValueId::new(first + value.index())), ..workspace };
                    let base = match range.buffer {
                        Buffer::Source(source) => sources[source.index()],
                        Buffer::Output(position) => outputs[position],
                        Buffer::Arena | Buffer::Constant(_) => inner,
                    };
                    *range = Range { offset: base.offset + range.offset, bytes: range.bytes, ..base };
                }
                steps.push(step);
            }
            for (position, &whole) in writes.iter().enumerate().skip(carried) {
                steps.extend(spare(reads.len() + position).and_then(|from| copy(from, slice(whole))));
            }
            sources[..carried].copy_from_slice(&outputs[..carried]);
        }
    }
}

fn copy(from: Range, to: Range) -> Option<Step> {
    let (action, stream) = (Action::Copy { from, to }, StreamId::new(0));
    (to.bytes > 0).then(|| Step {
        action,
        stream,
        waits: Vec::new(),
        origins: Vec::new(),
        flops: 0,
        bytes: 2 * to.bytes,
        provenance: Default::default(),
    })
}
