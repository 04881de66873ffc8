//! Finding a few sets of sizes that between them need every kernel that many sets do.

use std::collections::{BTreeMap, HashSet};

use super::{Job, Scheduler, Variant};
use crate::cost::Costs;
use crate::error::Result;

/// The variants that the sizes seen so far have called for.
pub struct Cover<'a> {
    /// One fusion of each signature, as its scheduler and its position there.
    groups: Vec<(&'a Scheduler, usize)>,
    seen: HashSet<(usize, Variant)>,
}

impl<'a> Cover<'a> {
    /// Starts on the fusions of `scheduler` and of its loops.
    pub fn new(scheduler: &'a Scheduler) -> Cover<'a> {
        let (mut groups, mut pending) = (BTreeMap::new(), vec![scheduler]);
        while let Some(scheduler) = pending.pop() {
            let own = scheduler.analyses.iter().enumerate().filter(|(at, _)| !scheduler.sharing.contains_key(at));
            groups.extend(own.map(|(at, analysis)| (analysis.signature, (scheduler, at))));
            pending.extend(scheduler.bodies.values());
        }
        Cover { groups: groups.into_values().collect(), seen: HashSet::new() }
    }

    /// Whether the sizes of `costs` call for a variant that no earlier ones did.
    pub fn extend(&mut self, costs: Costs<'_>) -> Result<bool> {
        let known = self.seen.len();
        for (kind, &(Scheduler { fused, analyses, .. }, at)) in self.groups.iter().enumerate() {
            let job = Job { fused, fusion: &fused.fusions[at], analysis: &analyses[at], costs };
            self.seen.insert((kind, job.candidates()?.swap_remove(0)));
        }
        Ok(self.seen.len() > known)
    }
}
