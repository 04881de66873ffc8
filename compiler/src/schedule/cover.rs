//! Finds a few sets of sizes that between them need every kernel that many sets do.

use std::collections::HashSet;

use super::{FusionVariant, Scheduler};
use crate::cost::Costs;
use crate::error::Result;

/// The variants that the sizes seen so far have called for.
pub struct Cover<'a> {
    /// One fusion of each signature, as its scheduler and its position there.
    fusions: Vec<(&'a Scheduler, usize)>,
    /// For each of those, the variants seen.
    seen: Vec<HashSet<FusionVariant>>,
}

impl<'a> Cover<'a> {
    /// Starts on the fusions of `scheduler` and of its loops.
    pub fn new(scheduler: &'a Scheduler) -> Cover<'a> {
        let fusions: Vec<_> = scheduler.representatives().into_values().collect();
        Cover { seen: vec![HashSet::new(); fusions.len()], fusions }
    }

    /// Whether the sizes of `costs` call for a variant that no earlier ones did.
    pub fn extend(&mut self, costs: Costs<'_>) -> Result<bool> {
        let mut is_new = false;
        for (&(scheduler, position), seen) in self.fusions.iter().zip(&mut self.seen) {
            is_new |= seen.insert(scheduler.job(position, costs).candidates()?.swap_remove(0));
        }
        Ok(is_new)
    }
}
