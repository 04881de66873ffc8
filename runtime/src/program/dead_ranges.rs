//! Where in the arena values die, so that the emulator can poison them.

use std::collections::HashMap;

use symfuse_compiler::plan::{Arg, Buffer, Plan, Range, Step};

/// For each step, the ranges of the arena that it is the last to read. Those of a value that several streams read are
/// left out, since any of them may be the last.
pub(super) fn find(plan: &Plan) -> Vec<Vec<Range>> {
    let mut last_use = HashMap::new();
    // For each value, the stream that reads it, if there is just one.
    let mut only_reader = HashMap::new();
    for (index, step) in plan.steps.iter().enumerate() {
        let ArenaAccesses { reads, writes } = ArenaAccesses::of(step);
        last_use.extend(reads.iter().chain(&writes).map(|range| (range.value, index)));
        for range in reads {
            let stream = only_reader.entry(range.value).or_insert(Some(step.stream));
            *stream = stream.filter(|&stream| stream == step.stream);
        }
    }
    let dead_after = |(index, step)| {
        let ArenaAccesses { mut reads, writes } = ArenaAccesses::of(step);
        let overlap = |a: &Range, b: &Range| a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes;
        reads.retain(|read| last_use[&read.value] == index && only_reader[&read.value].is_some());
        reads.retain(|read| !writes.iter().any(|write| overlap(read, write)));
        reads
    };
    plan.steps.iter().enumerate().map(dead_after).collect()
}

#[derive(Default)]
struct ArenaAccesses {
    reads: Vec<Range>,
    writes: Vec<Range>,
}

impl ArenaAccesses {
    fn of(step: &Step) -> ArenaAccesses {
        let mut accesses = ArenaAccesses::default();
        for arg in step.action.args() {
            match arg {
                Arg::Read(range) if range.buffer == Buffer::Arena => accesses.reads.push(range),
                Arg::Write(range) if range.buffer == Buffer::Arena => accesses.writes.push(range),
                _ => {}
            }
        }
        accesses
    }
}

#[cfg(test)]
mod tests {
    use crate::{DType, Graph, Options, Sizes, Target};

    #[test]
    fn a_value_is_dead_after_its_last_reader() {
        let g = Graph::new();
        let x = g.input("x", DType::F32, [64, 64]);
        let a = x.matmul(x).tanh();
        g.output("y", a.matmul(x).tanh().matmul(a));
        let compiled = symfuse_compiler::compile(&g.core().unwrap(), &Options::default(), &Target::emulated()).unwrap();
        let dead = super::find(&compiled.plan(&Sizes::new()).unwrap().plan);
        assert_eq!(dead.iter().map(Vec::len).collect::<Vec<_>>(), [0, 0, 2]);
    }
}
