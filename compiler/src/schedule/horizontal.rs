//! Gives one launch to small kernels that the same fusion waits for, such as those that prepare a step of decoding.
//!
//! Nothing else reads their results, so they are independent of each other and can all go where the last of them was.
//! Only groups of fixed sizes take part, so that no new size makes a new combination to compile.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};

use super::map::THREADS;
use super::{Call, Guest, Instance, Job, Kernel, MAX_PARAMETERS, Skeleton, Task};
use crate::fuse::FusionKind;
use crate::ir::{Kind, NodeId, Type};
use crate::lower::Place;
use crate::scalar::Body;
use crate::size::Size;

/// The most kernels in one launch.
const MAX_PARTS: usize = 8;
/// The most elements of a tensor that counts as small.
const SMALL: i64 = 1 << 16;

/// A fusion whose last task can share a launch.
struct Part {
    at: usize,
    /// Its other tasks, which stay where they are.
    before: Vec<Task>,
    /// The last, which launches `blocks` of `kernel` with `symbols`.
    task: Task,
    kernel: Arc<Kernel>,
    blocks: u32,
    symbols: Vec<Size>,
}

/// The tasks of those `jobs` that share a launch, by position. The last job of each set has the launch.
pub fn tasks(jobs: &[Job<'_>]) -> BTreeMap<usize, Vec<Task>> {
    let build = |at: usize| {
        let mut before = jobs[at].build(jobs[at].candidates().ok()?.first()?);
        before.pop().map(|last| ((at, before), last))
    };
    let sets: Vec<_> = siblings(jobs).filter(|siblings| siblings.len() > 1).collect();
    let (others, last): (Vec<_>, Vec<_>) = sets.iter().flatten().copied().filter_map(build).unzip();
    let built = others.into_iter().zip(super::offsets::share_kernels(last));
    let mut parts: BTreeMap<_, _> =
        built.filter_map(|((at, before), last)| Some((at, Part::of(at, jobs[at], before, last)?))).collect();
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for siblings in sets {
        let parts: Vec<_> = siblings.iter().filter_map(|at| parts.remove(at)).collect();
        for parts in parts.chunks(MAX_PARTS).filter(|parts| parts.len() > 1) {
            all.extend(parts.iter().map(|part| (part.at, part.before.clone())));
            all.entry(parts[parts.len() - 1].at).or_default().push(launch(parts));
        }
    }
    all
}

/// For each fusion, the positions of the simple ones that it alone reads.
fn siblings(jobs: &[Job<'_>]) -> impl Iterator<Item = Vec<usize>> {
    let mut readers = BTreeMap::<NodeId, Vec<usize>>::new();
    for (at, job) in jobs.iter().enumerate() {
        job.fusion.inputs().into_iter().for_each(|input| readers.entry(input).or_default().push(at));
    }
    let mut siblings = BTreeMap::<usize, Vec<usize>>::new();
    for (at, &job) in jobs.iter().enumerate().filter(|(_, job)| is_simple(**job)) {
        let read_by = job.fusion.members.iter().filter_map(|member| readers.get(&member.node));
        if let [&reader] = Vec::from_iter(BTreeSet::from_iter(read_by.flatten()))[..] {
            siblings.entry(reader).or_default().push(at);
        }
    }
    siblings.into_values()
}

/// Whether `job` is a small map or a small assignment, whose kernel is the same at any sizes.
fn is_simple(job: Job<'_>) -> bool {
    let (core, (_, head)) = (&job.fused.core, job.head());
    let elements = match head.kind {
        _ if job.fusion.kind == FusionKind::Elementwise => job.fusion.domain.rows.clone(),
        Kind::Scatter(None, _) => core[head.args[1]].ty.shape.elements(),
        _ => return false,
    };
    is_small(&elements) && job.analysis.extents.iter().all(|extent| extent.as_constant().is_some())
}

fn is_small(elements: &Size) -> bool {
    elements.as_constant().is_some_and(|elements| (1..=SMALL).contains(&elements))
}

impl Part {
    fn of(at: usize, job: Job<'_>, before: Vec<Task>, task: Task) -> Option<Part> {
        let Task { call: Call::Kernel { kernel, blocks, symbols }, reads, writes, .. } = &task else {
            return None;
        };
        // These have no shared memory, helpers or launch bounds of their own.
        let is_plain = matches!(
            kernel.skeleton,
            Skeleton::Map(_)
                | Skeleton::Instance(Instance { template: super::Template { has_independent_threads: true, .. }, .. })
        );
        // Waiting for the others would keep a large value alive, or a large variable from being updated in place.
        let core = &job.fused.core;
        let can_wait = |(place, ty): &(Place, Type)| match place {
            Place::Node(node) if let Kind::Source(source, _) = core[*node].kind => {
                is_small(&ty.shape.elements()) || core.updates.iter().all(|(updated, _)| *updated != source)
            }
            _ => is_small(&ty.shape.elements()),
        };
        let fits = reads.len() + writes.len() + symbols.len() < MAX_PARAMETERS / MAX_PARTS;
        (is_plain && fits && kernel.threads == THREADS && !kernel.wide && reads.iter().all(can_wait)).then_some(())?;
        let (kernel, blocks, symbols) = (kernel.clone(), blocks.as_constant()?.try_into().ok()?, symbols.clone());
        Some(Part { at, before, task, kernel, blocks, symbols })
    }
}

/// The task that does the work of the last one of each of `parts`.
fn launch(parts: &[Part]) -> Task {
    let alone: Vec<_> = parts.iter().map(|part| part.task.clone()).collect();
    let reads: IndexMap<_, _> = alone.iter().flat_map(|task| task.reads.clone()).collect();
    let guest = |part: &Part| Guest {
        kernel: part.kernel.clone(),
        blocks: part.blocks,
        reads: part.task.reads.iter().filter_map(|(place, _)| reads.get_index_of(place)).collect(),
    };
    let kernels = || parts.iter().map(|part| &part.kernel);
    let labels: IndexSet<_> = kernels().map(|kernel| kernel.label.as_str()).collect();
    let kernel = Kernel {
        label: Vec::from_iter(labels.into_iter().take(2)).join("_beside_"),
        skeleton: Skeleton::Horizontal(parts.iter().map(guest).collect()),
        body: Body::default(),
        threads: THREADS,
        wide: false,
        reads: reads.values().map(|ty| ty.dtype).collect(),
        writes: kernels().flat_map(|kernel| kernel.writes.clone()).collect(),
        symbols: kernels().flat_map(|kernel| kernel.symbols.clone()).collect(),
        faults: kernels().any(|kernel| kernel.faults),
    };
    let call = Call::Kernel {
        kernel: Arc::new(kernel),
        blocks: parts.iter().map(|part| part.blocks).sum::<u32>().into(),
        symbols: parts.iter().flat_map(|part| part.symbols.clone()).collect(),
    };
    let writes = alone.iter().flat_map(|task| task.writes.clone()).collect();
    Task::for_all(&alone, call, [reads.into_iter().collect(), writes])
}
