//! Puts independent jobs that leave the GPU underfilled on separate streams.

use super::flow::{Flow, Job, JobId};
use super::{StepId, StreamId};
use crate::cost::{Costs, LAUNCH, Work};
use crate::schedule::{Call, Skeleton};

const MAX_STREAMS: usize = 8;
/// A library call that should take less than this many seconds cannot be filling the GPU.
const BRIEF: f64 = 8e-6;
/// A kernel that keeps this share of the GPU busy leaves nothing worth having.
const FULL: f64 = 0.95;
/// About how many rows a factorisation or a substitution gets through in the time of a launch.
const ROWS_PER_LAUNCH: f64 = 8.0;
/// What a kernel loses by waiting for another stream: it cannot start early, and nor can those after it.
pub const CROSSING: f64 = 3.0 * LAUNCH;
/// The most bytes that a kernel is likely to move for each of its threads, and for each multiply-add of its loops.
const BYTES_PER_THREAD: f64 = 64.0;
const BYTES_PER_MULTIPLY_ADD: f64 = 8.0;

/// For each stream, how many steps of the whole order are known to have finished on it.
type Clock = [usize; MAX_STREAMS];

/// A job's place in the plan.
#[derive(Clone)]
pub struct Slot {
    pub job: JobId,
    pub stream: StreamId,
    pub waits: Vec<StepId>,
    /// When it should start and finish, in seconds.
    pub span: (f64, f64),
    clock: Clock,
}

/// The jobs in order, on their streams.
pub struct Timeline {
    pub slots: Vec<Slot>,
    pub streams: usize,
    /// For each job, its position in `slots`.
    steps: Vec<usize>,
}

impl Timeline {
    /// The position of `job` in the order.
    pub fn step(&self, job: JobId) -> usize {
        self.steps[job.index()]
    }

    /// When the last job should finish.
    pub fn seconds(&self) -> f64 {
        self.slots.iter().map(|slot| slot.span.1).fold(0.0, f64::max)
    }

    /// Whether `first` is sure to have finished before `second` starts.
    pub fn precedes(&self, first: JobId, second: JobId) -> bool {
        let stream = self.slots[self.step(first)].stream;
        first != second && self.slots[self.step(second)].clock[stream.index()] > self.step(first)
    }
}

/// Which streams a job may be given.
#[derive(Clone, Copy)]
pub enum Streams<'a> {
    First,
    Any,
    /// The one that it has in another timeline of the same order.
    AsIn(&'a Timeline),
}

/// Gives each job the stream on which it can start soonest, by the cost model's clock. The second job of each of
/// `handovers` waits for the first, besides those that it reads from.
pub fn assign(
    flow: &Flow<'_>,
    order: &[JobId],
    handovers: &[(JobId, JobId)],
    costs: Costs<'_>,
    streams: Streams<'_>,
) -> Timeline {
    let mut timeline = Timeline { slots: Vec::new(), streams: 1, steps: vec![0; order.len()] };
    let mut last: [Option<usize>; MAX_STREAMS] = [None; MAX_STREAMS];
    let mut also = vec![Vec::new(); order.len()];
    handovers.iter().for_each(|&(before, after)| also[after.index()].push(before));
    order.iter().enumerate().for_each(|(step, job)| timeline.steps[job.index()] = step);
    let needed = |&job: &JobId| {
        let jobs = flow.predecessors(job).chain(also[job.index()].iter().copied());
        Vec::from_iter(jobs.map(|earlier| timeline.step(earlier)))
    };
    let needs = Vec::from_iter(order.iter().map(needed));
    let appraisals = Vec::from_iter(order.iter().map(|&job| appraise(flow, job, costs)));
    let (asides, after) = asides(&needs, &appraisals);
    for (step, (&job, mut needed)) in order.iter().zip(needs).enumerate() {
        needed.sort_by(|a, b| b.cmp(a));
        let start = |stream: usize| {
            let crossing =
                |earlier: usize| if timeline.slots[earlier].stream.index() == stream { 0.0 } else { CROSSING };
            let ready =
                needed.iter().chain(&last[stream]).map(|&earlier| timeline.slots[earlier].span.1 + crossing(earlier));
            ready.fold(if stream == 0 { 0.0 } else { CROSSING }, f64::max)
        };
        let (seconds, fills) = appraisals[step];
        let gives_way = asides[step] && last[0].is_some_and(|first| seconds + after[step] < after[first]);
        let choices = usize::from(gives_way)..(timeline.streams + 1).min(MAX_STREAMS);
        let stream = match streams {
            Streams::Any if !fills => choices.min_by(|&a, &b| start(a).total_cmp(&start(b))).unwrap_or(0),
            Streams::AsIn(other) => other.slots[step].stream.index(),
            Streams::First | Streams::Any => 0,
        };
        let span = (start(stream), start(stream) + seconds);

        let mut clock = last[stream].map_or([0; MAX_STREAMS], |previous| timeline.slots[previous].clock);
        let mut waits = Vec::new();
        for earlier in needed {
            let other = &timeline.slots[earlier];
            if clock[other.stream.index()] <= earlier {
                waits.push(StepId::new(earlier));
                clock = std::array::from_fn(|stream| clock[stream].max(other.clock[stream]));
            }
        }
        clock[stream] = step + 1;
        last[stream] = Some(step);
        timeline.streams = timeline.streams.max(stream + 1);
        timeline.slots.push(Slot { job, stream: StreamId::new(stream), waits, span, clock });
    }
    timeline
}

/// For each step, whether it may give way to others on the first stream: it is small, longer work is yet to come, and
/// only such steps need it. Then for each step, the seconds of the longest chain that waits for it.
fn asides(needs: &[Vec<usize>], appraisals: &[(f64, bool)]) -> (Vec<bool>, Vec<f64>) {
    let (mut asides, mut after, mut longest) = (vec![true; needs.len()], vec![0.0; needs.len()], 0.0);
    for (step, &(seconds, fills)) in appraisals.iter().enumerate().rev() {
        let tail = seconds + after[step];
        asides[step] &= !fills && tail + CROSSING <= longest;
        longest = f64::max(longest, tail);
        for &earlier in &needs[step] {
            (asides[earlier], after[earlier]) = (asides[earlier] && asides[step], tail.max(after[earlier]));
        }
    }
    (asides, after)
}

/// The seconds that `job` takes, and whether it keeps the whole GPU busy.
fn appraise(flow: &Flow<'_>, job: JobId, costs: Costs<'_>) -> (f64, bool) {
    let task = flow.jobs[job].task;
    let flops = task.map_or(0.0, |task| costs.count(&task.flops) / 2.0);
    let uses_tensor_cores = task.is_some_and(|task| match &task.call {
        Call::Gemm { .. } | Call::Convolution(_) => task.writes[0].1.dtype.is_half(),
        Call::Kernel { kernel, .. } => kernel.skeleton.uses_tensor_cores(),
        _ => false,
    });
    let flops = if uses_tensor_cores { flops / costs.half_speedup() } else { flops };
    // A kernel is never done within its launch: it waits for memory at least once.
    let work = Work { bytes: flow.traffic(job) as f64, flops, launches: 2.0 };
    match task.map(|task| &task.call) {
        Some(Call::Kernel { kernel, blocks, .. }) => {
            let (blocks, target) = (costs.count(blocks), costs.target);
            // Such a block keeps its multiprocessor busy with few threads.
            let share = if uses_tensor_cores { target.threads_per_multiprocessor / 2 } else { kernel.threads };
            let threads = blocks * f64::from(share);
            // A thread's first loads are made together. Those of its loops wait their turn, so few threads are slow.
            let looped = match kernel.skeleton {
                Skeleton::Map(_) | Skeleton::Horizontal(_) => 0.0,
                _ if uses_tensor_cores => work.bytes,
                _ => BYTES_PER_MULTIPLY_ADD * flops,
            };
            // A gather or a scatter touches little of its table.
            let at_most = |bytes: f64| Work { bytes: work.bytes.min(bytes), ..work };
            let seconds = costs.seconds(at_most(BYTES_PER_THREAD * threads + looped));
            (seconds.max(costs.seconds_on(at_most(looped), threads)), 2.0 * threads >= FULL * target.threads() as f64)
        }
        // It is a chain of kernels, each a step down the diagonal, and most of them are small.
        Some(Call::Solver { extents: [batch, n, _], .. }) => {
            (costs.seconds(Work { launches: costs.count(&(batch * n)) / ROWS_PER_LAUNCH, ..work }), false)
        }
        Some(Call::Loop { of, .. }) => (costs.seconds(Work { launches: costs.count(&of.trips), ..work }), false),
        Some(Call::Copy) if is_likely_in_place(flow, job) => (0.0, true),
        _ => (costs.seconds(work), costs.seconds(work) > BRIEF),
    }
}

/// Whether `copy` is the only reader of a value that it may write over.
fn is_likely_in_place(flow: &Flow<'_>, copy: JobId) -> bool {
    let Job { reads, writes, .. } = &flow.jobs[copy];
    reads.iter().zip(writes).all(|(&from, &to)| {
        flow[from].readers.len() == 1 && flow[from].home.is_none_or(|home| flow[to].home == Some(home))
    })
}
