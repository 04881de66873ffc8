//! A report as text.

use std::fmt;

use indexmap::{IndexMap, IndexSet};

use super::{BoundaryReport, Explanation, RuleUse, StepReport};
use crate::error::{Location, printable, quoted};
use crate::ir::Origin;

impl Explanation {
    /// The counts, in one line.
    pub fn summary(&self) -> String {
        let counted = |count: usize, one: &str, many: &str| format!("{count} {}", if count == 1 { one } else { many });
        let launches = counted(self.launches, "launch", "launches");
        let kernels = counted(self.kernels, "kernel", "kernels");
        let streams = counted(self.streams, "stream", "streams");
        format!("{launches}, {kernels}, {streams}, an arena of {} bytes, {} flops", self.arena_bytes, self.flops)
    }
}

/// The most operations that are named for one line of source.
const MAX_OPERATIONS_PER_LINE: usize = 8;

/// For each line of source among `operations`, where it is and what was written there, as in `mlp.ron:8: matmul "h", relu`.
pub fn source_lines<'a>(operations: impl IntoIterator<Item = &'a Origin>) -> Vec<String> {
    let mut lines: IndexMap<_, IndexSet<String>> = IndexMap::new();
    for origin in operations {
        let Location { file, line, .. } = &origin.location;
        lines.entry((file, line, origin.gradient)).or_default().insert(describe(origin));
    }
    let lines = lines.into_iter().map(|((file, &line, gradient), names)| {
        let place = printable(&if line == 0 { file.to_string() } else { format!("{file}:{line}") });
        let named = Vec::from_iter(names.iter().take(MAX_OPERATIONS_PER_LINE).map(String::as_str)).join(", ");
        let rest = if names.len() > MAX_OPERATIONS_PER_LINE { ", ..." } else { "" };
        format!("{place}: {}{named}{rest}", if gradient { "gradient of " } else { "" })
    });
    lines.collect()
}

/// An operation, with the name of its result if it has one.
pub fn describe(origin: &Origin) -> String {
    origin.name.as_ref().map_or_else(|| origin.op.clone(), |name| format!("{} {}", origin.op, quoted(name)))
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: String = self.sizes.iter().map(|(name, value)| format!(", {} = {value}", printable(name))).collect();
        write!(f, "plan for sm_{}{sizes}: {}", self.arch, self.summary())?;
        if self.folded_bytes > 0 {
            write!(f, "\n{} bytes are computed from the weights once", self.folded_bytes)?;
        }
        if !self.rewrites.is_empty() {
            write!(f, "\n\nrewrites:")?;
        }
        for RuleUse { rule, count, saved_microseconds: saved } in &self.rewrites {
            write!(f, "\n  {count} x {rule}")?;
            if *saved > 0.0 {
                write!(f, ", which saves about {saved} µs")?;
            }
        }
        write!(f, "\n\nsteps:")?;
        for (index, step) in self.steps.iter().enumerate() {
            let StepReport { name, extent, stream, waits, flops, bytes, operations, within, .. } = step;
            let depth = std::iter::successors(*within, |&outer| self.steps[outer].within).count();
            let indent = "    ".repeat(depth);
            let place = within.map_or(format!("on stream {stream}"), |outer| format!("in loop {outer}"));
            let waits = if waits.is_empty() { String::new() } else { format!(" after {waits:?}") };
            write!(f, "\n{indent}  {index}: {name} {place}{waits}\n{indent}     {extent}")?;
            if name != "loop" {
                write!(f, ", {bytes} bytes, {flops} flops")?;
            }
            source_lines(operations).iter().try_for_each(|line| write!(f, "\n{indent}     {line}"))?;
        }
        self.communication.iter().try_for_each(|communication| write!(f, "\n\n{communication}"))?;
        if !self.boundaries.is_empty() {
            write!(f, "\n\nwritten to memory:")?;
        }
        self.boundaries.iter().try_for_each(|BoundaryReport { operation, tensor, reason, advice, .. }| {
            let of = if operation.gradient { "of the gradient of" } else { "of" };
            write!(f, "\n  {tensor} {of} {} at {}: {reason}", describe(operation), operation.location)?;
            advice.iter().try_for_each(|advice| write!(f, "\n    help: {advice}"))
        })
    }
}
