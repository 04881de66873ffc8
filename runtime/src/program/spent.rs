//! Where in the arena values die, so that the emulator can poison them.

use std::collections::HashMap;

use symfuse_compiler::plan::{Arg, Buffer, Plan, Range, Step};

/// For each step, the ranges of the arena that it is the last to read. Those of a value that several streams read are
/// left out, since any of them may be the last.
pub(super) fn ranges(plan: &Plan) -> Vec<Vec<Range>> {
    // For each value, the last step to touch it and the stream that reads it, if there is just one.
    let (mut last, mut readers) = (HashMap::new(), HashMap::new());
    for (at, step) in plan.steps.iter().enumerate() {
        let [reads, writes] = accesses(step);
        last.extend(reads.iter().chain(&writes).map(|range| (range.value, at)));
        for range in reads {
            let stream = readers.entry(range.value).or_insert(Some(step.stream));
            *stream = stream.filter(|&stream| stream == step.stream);
        }
    }
    let spent = |(at, step)| {
        let [mut reads, writes] = accesses(step);
        let is_overwritten = |range: &Range| {
            writes.iter().any(|it| it.offset < range.offset + range.bytes && range.offset < it.offset + it.bytes)
        };
        reads.retain(|range| last[&range.value] == at && readers[&range.value].is_some() && !is_overwritten(range));
        reads
    };
    plan.steps.iter().enumerate().map(spent).collect()
}

/// What `step` reads and what it writes of the arena.
fn accesses(step: &Step) -> [Vec<Range>; 2] {
    let mut accesses = [Vec::new(), Vec::new()];
    for arg in step.action.args() {
        match arg {
            Arg::Read(range) if range.buffer == Buffer::Arena => accesses[0].push(range),
            Arg::Write(range) if range.buffer == Buffer::Arena => accesses[1].push(range),
            _ => {}
        }
    }
    accesses
}

#[cfg(test)]
mod tests {
    use crate::{DType, Graph, Options, Sizes, Target};

    #[test]
    fn a_value_is_spent_by_its_last_reader() {
        let g = Graph::new();
        let x = g.input("x", DType::F32, [64, 64]);
        let a = x.matmul(x).tanh();
        g.output("y", a.matmul(x).tanh().matmul(a));
        let compiled = symfuse_compiler::compile(&g.core().unwrap(), &Options::default(), &Target::emulated()).unwrap();
        let spent = super::ranges(&compiled.plan(&Sizes::new()).unwrap().plan);
        assert_eq!(spent.iter().map(Vec::len).collect::<Vec<_>>(), [0, 0, 2]);
    }
}
