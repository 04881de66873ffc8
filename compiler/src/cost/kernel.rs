//! The time of a kernel that has no sums for the tensor cores, as fusion estimates it.

use super::Costs;
use crate::target::KernelRates;

/// What one kernel asks of the GPU.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct KernelWork {
    /// It, and any that finishes its reductions.
    pub launches: f64,
    /// The traffic that it needs.
    pub bytes: f64,
    /// The rest of the sectors that it touches without coalescing.
    pub wasted_bytes: f64,
    /// The scalar expressions that it evaluates, each as often as it does, so that recomputation counts.
    pub expressions: f64,
    /// The most threads that it can occupy.
    pub threads: f64,
}

impl Costs<'_> {
    /// The seconds that `work` takes at these `rates`.
    pub fn kernel_seconds(&self, work: &KernelWork, rates: &KernelRates) -> f64 {
        let memory = (work.bytes + rates.wasted_byte * work.wasted_bytes) / self.target.bandwidth;
        let arithmetic = rates.flops_per_expression * work.expressions / self.target.flops;
        let share = (work.threads / self.target.threads() as f64 / rates.saturating_share).clamp(1e-6, 1.0);
        // Traffic and arithmetic overlap, but never wholly.
        work.launches * self.launch() + memory.hypot(arithmetic) / share
    }
}
