//! Which operations, rules and skeletons the graphs that agreed have reached.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use symfuse::KernelSource;
use symfuse_compiler::graph::Op;
use symfuse_compiler::ir::{Core, Kind};
use symfuse_compiler::rewrite::rule_names;
use symfuse_tests::skeletons;

#[derive(Default)]
pub struct Coverage {
    /// How often each name was reached, by its kind.
    reached: BTreeMap<(&'static str, String), usize>,
    /// How often a step was dropped, by the reason.
    pub refusals: BTreeMap<String, usize>,
}

/// A name, spelled alike in RON and in Rust.
fn plain(name: &str) -> String {
    name.replace('_', "").to_lowercase()
}

/// Marks the origin of each node that a result depends on.
fn mark_live(core: &Core, origins: &mut [bool]) {
    for (node, _) in core.nodes().iter().zip(core.reachable(core.results())).filter(|(_, is_live)| *is_live) {
        origins[node.origin.index()] = true;
        if let Kind::Loop(it) = &node.kind {
            mark_live(&it.body, origins);
        }
    }
}

impl Coverage {
    pub fn add(&mut self, core: &Core, rules: &[&str], kernels: &[Arc<KernelSource>]) {
        // An operation counts unless it has nodes and no result depends on any of them.
        let mut counts = vec![true; core.interface.origins.len()];
        let nodes = core.nodes().iter().filter(|node| !matches!(node.kind, Kind::Parameter(..)));
        nodes.for_each(|node| counts[node.origin.index()] = false);
        mark_live(core, &mut counts);
        let origins = core.interface.origins.iter().zip(counts).filter(|(_, counts)| *counts);
        let operations = origins.map(|(origin, _)| ("operations", origin.op.as_str()));
        let rules = rules.iter().map(|&rule| ("rules", rule));
        let skeletons = kernels.iter().map(|kernel| ("skeletons", kernel.skeleton));
        for (kind, name) in operations.chain(rules).chain(skeletons) {
            *self.reached.entry((kind, plain(name))).or_default() += 1;
        }
    }

    pub fn refuse(&mut self, reason: &str) {
        // The place in the step's source says most, and sizes would make every reason another.
        let place = reason.lines().find(|line| line.contains("-->")).unwrap_or("");
        let words: String = reason.chars().take_while(|letter| !letter.is_ascii_digit() && *letter != '[').collect();
        *self.refusals.entry(format!("{}{place}", words.lines().next().unwrap_or(""))).or_default() += 1;
    }

    pub fn merge(&mut self, other: Coverage) {
        other.reached.into_iter().for_each(|(key, count)| *self.reached.entry(key).or_default() += count);
        other.refusals.into_iter().for_each(|(key, count)| *self.refusals.entry(key).or_default() += count);
    }
}

/// The alternate form gives every count.
impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operations = Op::all().map(|op| op.name).collect();
        let rules = Vec::from_iter(BTreeSet::from_iter(rule_names().map(|(name, _)| name)));
        for (kind, all) in [("operations", operations), ("rules", rules), ("skeletons", skeletons())] {
            let count = |name: &str| self.reached.get(&(kind, plain(name))).copied().unwrap_or(0);
            let (reached, missed): (Vec<&str>, Vec<&str>) = all.iter().partition(|name| count(name) > 0);
            let but = if missed.is_empty() { String::new() } else { format!(", but not {}", missed.join(", ")) };
            writeln!(f, "reached {} of {} {kind}{but}", reached.len(), all.len())?;
            if f.alternate() {
                writeln!(f, "  {}", Vec::from_iter(reached.iter().map(|it| format!("{it} {}", count(it)))).join(", "))?;
            }
        }
        if f.alternate() {
            self.refusals.iter().try_for_each(|(reason, count)| writeln!(f, "dropped {count} steps: {reason}"))?;
        }
        Ok(())
    }
}
