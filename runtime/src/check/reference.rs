//! What `cpu` makes of a graph, at its own precision and at a higher one.

use symfuse_compiler::ir::Core;
use symfuse_compiler::program::Oracle;
use symfuse_compiler::reference::evaluate;

use super::{Verdict, results};
use crate::{Array, Feed, Program, Result, Sizes};

/// The answers that results are judged by: the outputs, and then the updates. It is public for the fuzzer alone.
pub struct Reference {
    /// The graph, with its derivatives spelled out.
    pub core: Core,
    /// The results at the graph's own precision.
    pub own: Vec<Array>,
    /// The results one precision higher.
    pub wide: Vec<Array>,
    sizes: Sizes,
    sources: Vec<Array>,
}

impl Reference {
    /// Evaluates `core`, which has the interface of the feed's graph.
    pub fn new(feed: &Feed, core: &Core) -> Result<Reference> {
        let sources = feed.values()?;
        let sizes = feed.sizes()?;
        let oracle = Oracle::new(core)?;
        let mut reference = Reference { core: oracle.own, own: Vec::new(), wide: Vec::new(), sizes, sources };
        reference.own = reference.evaluate(&reference.core)?;
        reference.wide = reference.evaluate(&oracle.wide)?;
        Ok(reference)
    }

    /// The results of another graph on the same data.
    pub fn evaluate(&self, core: &Core) -> Result<Vec<Array>> {
        Ok(evaluate(core, &self.sizes, &self.sources).map(|all| [all.outputs, all.updates].concat())?)
    }

    /// The results of `program`, which is compiled from the same graph.
    pub fn run(&self, feed: &Feed, program: &mut Program) -> Result<Vec<Array>> {
        results(feed, &self.core, program)
    }

    /// The verdict on each of `got`.
    pub fn judge(&self, got: &[Array]) -> Vec<Verdict> {
        self.judge_beside(got, &self.own)
    }

    /// As [`Reference::judge`], with `own` for the results at the graph's own precision.
    pub fn judge_beside(&self, got: &[Array], own: &[Array]) -> Vec<Verdict> {
        let variables = self.core.updates.iter().map(|(id, _)| Some(&self.sources[id.index()]));
        let before = self.core.outputs.iter().map(|_| None).chain(variables);
        before.enumerate().map(|(at, before)| Verdict::of(&got[at], &own[at], &self.wide[at], before)).collect()
    }
}
