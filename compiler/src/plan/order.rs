//! Sorts the jobs topologically, by list scheduling for a low peak of memory.
//!
//! If the user writes `a = exp(x); b = sin(x); s = cumsum(a)[-1]; t = cumsum(b)[-1]`, that order has `a` and `b` alive
//! together. Preferring the job that frees memory gives `a, s, b, t`, in which `b` can reuse the memory of `a`.
//!
//! What the next collective needs comes before all else, so that it can be sent while the rest is computed.

use std::collections::BTreeSet;

use super::dataflow::{Dataflow, JobId};
use super::{ValueId, collectives};

/// How many of the jobs that are ready are compared at each step.
const LOOKAHEAD: usize = 64;

struct Order {
    jobs: Vec<JobId>,
    /// The most bytes of temporaries that are alive at once.
    peak_bytes: i128,
}

/// The better of two orders: the user's own, and the one that always takes the job which frees the most.
pub fn for_low_memory(flow: &Dataflow<'_>) -> Vec<JobId> {
    let as_written = list_schedule(flow, 1);
    let greedy = list_schedule(flow, LOOKAHEAD);
    with_fills_last(flow, if greedy.peak_bytes < as_written.peak_bytes { greedy.jobs } else { as_written.jobs })
}

/// `order` with each job that reads nothing, such as the zeros that a scatter adds to, just before the first that waits for it.
fn with_fills_last(flow: &Dataflow<'_>, order: Vec<JobId>) -> Vec<JobId> {
    let can_wait = |&job: &JobId| {
        let is_free = flow.jobs[job].reads.is_empty() && flow.predecessors(job).count() == 0;
        is_free && flow.jobs.neighbors(job).count() > 0
    };
    let mut waiting = BTreeSet::from_iter(order.iter().copied().filter(can_wait));
    let mut later = Vec::new();
    for job in order.into_iter().filter(|job| !can_wait(job)) {
        later.extend(BTreeSet::from_iter(flow.predecessors(job)).into_iter().filter(|fill| waiting.remove(fill)));
        later.push(job);
    }
    later
}

/// Takes the jobs one by one, each time choosing among the first `lookahead` that are ready.
fn list_schedule(flow: &Dataflow<'_>, lookahead: usize) -> Order {
    let temporary_bytes = |id: ValueId| if flow[id].external.is_none() { i128::from(flow[id].bytes) } else { 0 };
    let allocated = |job: JobId| flow.defined_by(job).map(temporary_bytes).sum::<i128>();
    let mut waits_left = Vec::from_iter(flow.jobs.node_indices().map(|job| flow.predecessors(job).count()));
    let mut uses_left = Vec::from_iter(flow.values.iter().map(|value| value.users().count()));
    let deadlines = collectives::deadlines(flow);
    let by_deadline = |job: JobId| (deadlines[job.index()], job);
    let mut ready =
        BTreeSet::from_iter(flow.jobs.node_indices().filter(|job| waits_left[job.index()] == 0).map(by_deadline));
    let mut order = Order { jobs: Vec::new(), peak_bytes: 0 };
    let mut live_bytes = 0;
    loop {
        let growth = |job: JobId| {
            let last_uses = flow.jobs[job].operands().filter(|value| uses_left[value.index()] == 1);
            allocated(job) - last_uses.map(temporary_bytes).sum::<i128>()
        };
        let urgent = ready
            .iter()
            .take(lookahead)
            .take_while(|(deadline, _)| Some(deadline) == ready.first().map(|first| &first.0));
        // All jobs that need more memory than they free tie, so that they keep the order in which they were written.
        let Some(&(_, job)) = urgent.min_by_key(|&&(_, job)| growth(job).min(1)) else { return order };
        order.jobs.push(job);
        order.peak_bytes = order.peak_bytes.max(live_bytes + allocated(job));
        live_bytes += growth(job);
        flow.jobs[job].operands().for_each(|value| uses_left[value.index()] -= 1);
        ready.remove(&by_deadline(job));
        for successor in flow.jobs.neighbors(job) {
            waits_left[successor.index()] -= 1;
            if waits_left[successor.index()] == 0 {
                ready.insert(by_deadline(successor));
            }
        }
    }
}
