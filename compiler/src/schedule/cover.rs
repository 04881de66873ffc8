//! Tells which sets of sizes need the same kernels.

use std::collections::HashSet;

use indexmap::IndexMap;

use super::{Choices, FusionVariant, Scheduler};
use crate::cost::Costs;
use crate::error::Result;

/// The variants that the sizes seen so far have called for.
pub struct Cover<'a> {
    /// One fusion of each kind, as its scheduler and its position there.
    fusions: Vec<(&'a Scheduler, usize)>,
    /// For each of those, the variants seen.
    seen: Vec<HashSet<FusionVariant>>,
}

impl<'a> Cover<'a> {
    /// Starts on the fusions of `scheduler` and of its loops. Those are of a kind that have one signature, and the same
    /// candidates at the sizes of `costs`.
    pub fn new(scheduler: &'a Scheduler, costs: Costs<'_>) -> Result<Cover<'a>> {
        let mut kinds = IndexMap::new();
        let mut cache = Default::default();
        for (scheduler, position) in scheduler.variable_fusions() {
            let job = scheduler.job(position, costs);
            kinds.insert((job.analysis.signature, job.cached_candidates(&mut cache)?), (scheduler, position));
        }
        Ok(Cover { seen: vec![HashSet::new(); kinds.len()], fusions: kinds.into_values().collect() })
    }

    /// The variant of each kind of fusion at the sizes of `costs`.
    pub fn variants(&self, costs: Costs<'_>, choices: &Choices) -> Result<Vec<FusionVariant>> {
        let mut cache = Default::default();
        self.fusions
            .iter()
            .map(|&(scheduler, position)| scheduler.job(position, costs).chosen(choices, &mut cache))
            .collect()
    }

    /// Whether the sizes of `costs` call for a variant that no earlier ones did.
    pub fn extend(&mut self, costs: Costs<'_>) -> Result<bool> {
        let variants = self.variants(costs, &Choices::new())?;
        Ok(variants
            .into_iter()
            .zip(&mut self.seen)
            .fold(false, |is_new, (variant, seen)| seen.insert(variant) | is_new))
    }
}
