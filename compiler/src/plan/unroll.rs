//! Unrolls a loop: repeats its body's steps for each iteration, each time with other addresses.
//!
//! The body is planned once, as a graph of its own. Its inputs and outputs are then pointed at slices of the loop's
//! tensors, and its state is double-buffered. So a device needs to know nothing of loops, and the checker sees every step.
//!
//! For `h = f(h, x[i])` over three iterations, with the result `y` and a second buffer `t` in the workspace:
//!
//! ```text
//! y = f(h0, x[0])
//! t = f(y,  x[1])
//! y = f(t,  x[2])
//! ```

use super::liveness::ALIGNMENT;
use super::{Action, Buffer, Plan, Range, Step, ValueId};
use crate::error::{Error, Result};
use crate::ir::{Kind, Loop};
use crate::limits::LOOP_STEPS;
use crate::patterns::VECTOR_BYTES;

/// A loop at one set of sizes.
pub struct Unrolling<'a> {
    node: &'a Loop,
    body: &'a Plan,
    trips: u64,
    /// For each of the loop's arguments and then each of its results, a buffer of its own if it needs one. That is the
    /// second buffer of a state, or a staging buffer for a slice that would be misaligned where it lies.
    scratch: Vec<Option<Scratch>>,
    /// The memory that the loop needs while it runs: the body's arena, then the scratch buffers.
    pub workspace_bytes: u64,
}

/// Some bytes of a loop's workspace.
#[derive(Clone, Copy)]
struct Scratch {
    offset: u64,
    bytes: u64,
}

impl<'a> Unrolling<'a> {
    /// `reads` and `writes` are the sizes in bytes of the loop's arguments and results.
    pub fn new(node: &'a Loop, body: &'a Plan, trips: u64, reads: &[u64], writes: &[u64]) -> Result<Unrolling<'a>> {
        // A plan is held in memory and captured step by step, which limits its length.
        LOOP_STEPS.check(body.steps.len().max(1).saturating_mul(trips as usize)).map_err(|error| Error {
            message: format!("{trips} iterations of {} steps make {}", body.steps.len(), error.message),
            ..error
        })?;
        if node.body.nodes().iter().any(|node| matches!(node.kind, Kind::Constant(_))) {
            return Err(Error::internal("the body of a loop has a constant of its own"));
        }
        // Kernels move whole vectors, so a slice can be used where it lies only if no vector is misaligned.
        let staging = |whole: u64| {
            Some(whole / trips.max(1))
                .filter(|slice| !slice.is_multiple_of(VECTOR_BYTES.into()) && !slice.is_power_of_two())
        };
        let sliced = node.carried..node.carried + node.sliced;
        let for_arguments =
            reads.iter().enumerate().map(|(at, &bytes)| staging(bytes).filter(|_| sliced.contains(&at)));
        let for_results =
            writes.iter().enumerate().map(|(at, &bytes)| if at < node.carried { Some(bytes) } else { staging(bytes) });
        let mut workspace_bytes = body.arena_bytes;
        let mut reserve = |bytes: u64| {
            let offset = workspace_bytes.next_multiple_of(ALIGNMENT);
            workspace_bytes = offset.saturating_add(bytes);
            Scratch { offset, bytes }
        };
        let scratch = for_arguments.chain(for_results).map(|bytes| bytes.map(&mut reserve)).collect();
        Ok(Unrolling { node, body, trips, scratch, workspace_bytes })
    }

    /// The steps of all the iterations, on stream 0. Each iteration takes ids for its values from `next_value`.
    pub fn steps(&self, arguments: &[Range], results: &[Range], workspace: Range, next_value: &mut usize) -> Vec<Step> {
        let Loop { carried, sliced, reverse, .. } = *self.node;
        if self.trips == 0 {
            return arguments.iter().zip(&results[..carried]).filter_map(|(&from, &to)| copy(from, to)).collect();
        }
        let body_ranges = self.body.steps.iter().flat_map(|step| step.action.args()).filter_map(|arg| arg.range());
        let body_values = body_ranges.filter_map(|range| range.value).map(|value| value.index() + 1).max().unwrap_or(0);
        let mut steps = Vec::new();
        let mut inputs = arguments.to_vec();
        for iteration in 0..self.trips {
            let remaining = self.trips - 1 - iteration;
            let slice = |whole: Range| {
                let bytes = whole.bytes / self.trips;
                Range { offset: whole.offset + bytes * if reverse { remaining } else { iteration }, bytes, ..whole }
            };
            // Values that are new in each iteration let the checker notice a read of another iteration's.
            let first_value = *next_value;
            *next_value += body_values + self.scratch.len();
            let new_value = |position: usize| Some(ValueId::new(first_value + body_values + position));
            let scratch = |position: usize| {
                let Scratch { offset, bytes } = self.scratch[position]?;
                Some(Range { offset: workspace.offset + offset, bytes, value: new_value(position), ..workspace })
            };

            for position in carried..carried + sliced {
                let slice = slice(arguments[position]);
                inputs[position] = scratch(position).unwrap_or(slice);
                steps.extend(scratch(position).and_then(|staging| copy(slice, staging)));
            }
            // A state alternates between its two buffers, such that the last iteration writes the result.
            let output = |(position, &result): (usize, &Range)| match position < carried {
                true if remaining == 0 => result,
                true if remaining.is_multiple_of(2) => Range { value: new_value(arguments.len() + position), ..result },
                _ => scratch(arguments.len() + position).unwrap_or(slice(result)),
            };
            let outputs = Vec::from_iter(results.iter().enumerate().map(output));
            for mut step in self.body.steps.iter().cloned() {
                for range in step.action.ranges_mut() {
                    let base = match range.buffer {
                        Buffer::Source(source) => inputs[source.index()],
                        Buffer::Output(position) => outputs[position],
                        Buffer::Arena | Buffer::Constant(_) => {
                            Range { value: range.value.map(|id| ValueId::new(first_value + id.index())), ..workspace }
                        }
                    };
                    *range = Range { offset: base.offset + range.offset, bytes: range.bytes, ..base };
                }
                steps.push(step);
            }
            for (position, &result) in results.iter().enumerate().skip(carried) {
                steps.extend(scratch(arguments.len() + position).and_then(|staging| copy(staging, slice(result))));
            }
            inputs[..carried].copy_from_slice(&outputs[..carried]);
        }
        steps
    }
}

/// A step that copies, unless there is nothing to copy.
fn copy(from: Range, to: Range) -> Option<Step> {
    (to.bytes > 0).then(|| Step::new(Action::Copy { from, to }, 2 * to.bytes))
}
