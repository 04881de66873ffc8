//! Proves a plan free of races, from the plan alone.
//!
//! It shares no code with the planner. It replays the steps, keeping for each byte who wrote it last and who has read
//! it since, and demands that:
//! - two steps that touch the same bytes, one of them writing, are ordered by a stream or a wait;
//! - each read finds the value that it expects;
//! - a step writes over what it reads only where its kernel allows that;
//! - nothing is written outside the arena, or to an input, a weight or a constant.

use std::collections::BTreeMap;

use super::{Action, Arg, Buffer, Plan, Range, ValueId};
use crate::error::{Error, Result};
use crate::ir::{Interface, Role};

/// What has happened to a run of bytes.
#[derive(Clone, Default)]
struct History {
    value: Option<ValueId>,
    writer: Option<usize>,
    /// The last step on each stream to have read them since.
    readers: BTreeMap<usize, usize>,
}

/// Each run of bytes, by its buffer and its start. It lasts until the next run starts.
#[derive(Default)]
struct Memory(BTreeMap<(Buffer, u64), History>);

impl Memory {
    fn runs(&mut self, range: &Range) -> impl Iterator<Item = &mut History> {
        let [start, end] = [range.offset, range.offset.saturating_add(range.bytes)].map(|at| (range.buffer, at));
        for cut in [start, end] {
            let history = self.0.range((range.buffer, 0)..=cut).next_back().map(|(_, history)| history.clone());
            self.0.insert(cut, history.unwrap_or_default());
        }
        self.0.range_mut(start..end).map(|(_, history)| history)
    }
}

/// Fails with an internal error that names the first step at fault, if there is one.
pub fn check(plan: &Plan, interface: &Interface) -> Result<()> {
    let mut memory = Memory::default();
    // For each step and each stream, the last step there that is sure to have finished when this one has.
    let mut finished: Vec<Vec<Option<usize>>> = Vec::new();
    let mut last = vec![None; plan.streams];
    for (at, step) in plan.steps.iter().enumerate() {
        let refuse = |what: String| Err(Error::internal(format!("step {at} of the plan {what}")));
        let stream = step.stream.index();
        if stream >= plan.streams || step.waits.iter().any(|wait| wait.index() >= at) {
            return refuse("names a stream or a step that does not exist yet".into());
        }
        let earlier: Vec<usize> = step.waits.iter().map(|wait| wait.index()).chain(last[stream]).collect();
        let mut known: Vec<_> =
            (0..plan.streams).map(|on| earlier.iter().filter_map(|&it| finished[it][on]).max()).collect();
        known[stream] = Some(at);
        let races = |other: &usize| known[plan.steps[*other].stream.index()] < Some(*other);

        let (reads, writes) = accesses(&step.action);
        for (_, range) in &reads {
            for history in memory.runs(range) {
                if let Some(writer) = history.writer.filter(races) {
                    return refuse(format!("does not wait for step {writer}, which writes what it reads"));
                }
                if history.value != range.value || (range.value.is_none() && range.buffer == Buffer::Arena) {
                    return refuse(format!(
                        "expects value {:?} at {range:?} but finds {:?}",
                        range.value, history.value
                    ));
                }
                history.readers.insert(stream, at);
            }
        }
        for (position, range) in &writes {
            let is_writable = match range.buffer {
                Buffer::Arena => range.offset.saturating_add(range.bytes) <= plan.arena_bytes,
                Buffer::Source(source) => interface[source].role == Role::Variable,
                Buffer::Output(_) => true,
                Buffer::Constant(_) => false,
            };
            let clashes = |(other, with): &(usize, Range)| {
                let allowed = match &step.action {
                    Action::Launch(launch) => launch.in_place.contains(&(*other, *position)),
                    // The residual comes after the two operands.
                    Action::Gemm(gemm) => gemm.epilogue.residual.is_some() && *other == 2,
                    action => matches!(action, Action::Copy { .. }),
                };
                let same = (with.offset, with.bytes) == (range.offset, range.bytes);
                other != position && overlap(with, range) && !(allowed && same)
            };
            if !is_writable || reads.iter().chain(&writes).any(clashes) {
                return refuse(format!("may not write {range:?}"));
            }
            for history in memory.runs(range) {
                if let Some(other) = history.writer.iter().chain(history.readers.values()).find(|other| races(other)) {
                    return refuse(format!("does not wait for step {other}, which uses what it overwrites"));
                }
                *history = History { value: range.value, writer: Some(at), readers: BTreeMap::new() };
            }
        }
        finished.push(known);
        last[stream] = Some(at);
    }
    Ok(())
}

type Accesses = Vec<(usize, Range)>;

/// What an action reads and what it writes, each with its position among the arguments.
fn accesses(action: &Action) -> (Accesses, Accesses) {
    let args = match action {
        Action::Launch(launch) => launch.args.clone(),
        Action::Gemm(gemm) => {
            let reads = [gemm.a.range, gemm.b.range].into_iter().chain(gemm.epilogue.addends().copied());
            reads.map(Arg::Read).chain([Arg::Write(gemm.c.range)]).collect()
        }
        Action::Convolution(it) => vec![Arg::Read(it.image), Arg::Read(it.filters), Arg::Write(it.result)],
        Action::Solver(solver) => solver.args().collect(),
        Action::Copy { from, to } => vec![Arg::Read(*from), Arg::Write(*to)],
    };
    let (mut reads, mut writes) = (Vec::new(), Vec::new());
    for (position, arg) in args.into_iter().enumerate() {
        match arg {
            Arg::Read(range) => reads.push((position, range)),
            Arg::Write(range) => writes.push((position, range)),
            Arg::Int(_) | Arg::Status => {}
        }
    }
    (reads, writes)
}

fn overlap(a: &Range, b: &Range) -> bool {
    let end = |range: &Range| range.offset.saturating_add(range.bytes);
    a.buffer == b.buffer && a.offset.max(b.offset) < end(a).min(end(b))
}
