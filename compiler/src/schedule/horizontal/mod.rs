//! Horizontal fusion: one launch for several small fusions that are independent of each other.
//!
//! Fusions are *siblings* if the same one fusion reads all their results, or if none does. No sibling can depend on
//! another, so they can all run where the last of them was. A step of decoding rotates its query and writes a key and a
//! value to their caches, and only the attention reads the three. An optimiser's updates are read by nothing. Maps of
//! nothing but sources are siblings too if their results are kept for long, as the casts of a model's weights are for its
//! backward pass. Those run where the first of them was.
//!
//! The shared kernel takes one of two forms:
//!
//! - [`multi_tensor_apply`] for maps with the same arithmetic: one body, and each block picks its tensors.
//! - [`side_by_side`] for the rest: each block picks one of several bodies.
//!
//! Only fusions of fixed sizes take part, so that no new size makes a new combination to compile.

mod multi_tensor_apply;
mod side_by_side;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use indexmap::IndexMap;

use super::map::THREADS;
use super::{Call, Instance, Job, Kernel, Task, Tensor, offsets};
use crate::cost::Work;
use crate::fuse::FusionKind;
use crate::ir::{Kind, NodeId, Type};
use crate::lower::Place;
use crate::scalar::{Body, Func};
use crate::size::Size;

/// The most elements of a tensor that is small enough to wait for its siblings.
const MAX_SMALL_ELEMENTS: i64 = 1 << 16;
/// A map that nothing reads may be larger, but one that takes longer than this many launches has nothing to gain.
const MAX_UNREAD_LAUNCHES: f64 = 50.0;
const MAX_UNREAD_ELEMENTS: i64 = (1 << 24) - 1;

/// The tasks of a graph's horizontally fused fusions, which hold at any sizes.
#[derive(Default)]
pub struct HorizontalFusions {
    /// By position, the tasks that stand in the place of each. The last of a launch's siblings has the launch.
    pub replacements: BTreeMap<usize, Vec<Task>>,
    /// The launches that nothing reads, which come after every fusion.
    pub trailing: Vec<Task>,
}

/// What siblings have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Family {
    Unread,
    /// By the fusion at this position alone.
    ReadBy(usize),
    OfSources,
}

/// A fusion whose last task can share a launch.
struct Sibling<'a> {
    job: Job<'a>,
    position: usize,
    /// Its other tasks, which stay where they are.
    earlier: Vec<Task>,
    /// The last, which launches `blocks` of `kernel` with `symbols`.
    task: Task,
    kernel: Arc<Kernel>,
    blocks: u32,
    symbols: Vec<Size>,
}

/// What the two forms make differently.
struct SharedKernel {
    label: String,
    instance: Instance,
    body: Body,
    blocks: Size,
    /// The kernel's symbols, with their values.
    symbols: BTreeMap<Arc<str>, Size>,
}

impl HorizontalFusions {
    pub fn find(jobs: &[Job<'_>]) -> HorizontalFusions {
        let mut found = HorizontalFusions::default();
        for (family, siblings) in families(jobs) {
            let (batches, others) = multi_tensor_apply::batches(siblings);
            for batch in batches {
                let launch = merge(&batch.maps, |tensors| batch.kernel(tensors));
                found.add(batch.maps, launch, family);
            }
            // What nothing waits for is off the critical path, and is not worth compiling a new kernel for.
            if let Family::ReadBy(_) = family {
                for set in side_by_side::sets(others) {
                    let launch = merge(&set, |tensors| side_by_side::kernel(&set, tensors));
                    found.add(set, launch, family);
                }
            }
        }
        found
    }

    fn add(&mut self, siblings: Vec<Sibling<'_>>, launch: Task, family: Family) {
        let (first, last) = (siblings[0].position, siblings[siblings.len() - 1].position);
        self.replacements.extend(siblings.into_iter().map(|sibling| (sibling.position, sibling.earlier)));
        match family {
            Family::Unread => self.trailing.push(launch),
            Family::ReadBy(_) => self.replacements.entry(last).or_default().push(launch),
            Family::OfSources => self.replacements.entry(first).or_default().push(launch),
        }
    }
}

/// The sets of siblings, each in order.
fn families<'a>(jobs: &[Job<'a>]) -> BTreeMap<Family, Vec<Sibling<'a>>> {
    let mut readers = BTreeMap::<NodeId, Vec<usize>>::new();
    for (position, job) in jobs.iter().enumerate() {
        job.fusion.inputs().into_iter().for_each(|input| readers.entry(input).or_default().push(position));
    }
    let mut sets = BTreeMap::<Family, Vec<usize>>::new();
    for (position, &job) in jobs.iter().enumerate() {
        let own = job.fusion.members.iter().filter_map(|member| readers.get(&member.node));
        let own: BTreeSet<_> = own.flatten().copied().collect();
        let family = match own.first() {
            None => is_brief_map(job).then_some(Family::Unread),
            Some(_) if is_kept_cast_of_source(job, own.len()) => is_brief_map(job).then_some(Family::OfSources),
            Some(&reader) => (own.len() == 1 && is_small(job)).then_some(Family::ReadBy(reader)),
        };
        if let Some(family) = family.filter(|_| !job.fused.slices.are_touched_by(job.fusion)) {
            sets.entry(family).or_default().push(position);
        }
    }

    // Kernels are shared across the sets before they are merged, since the steps of an unrolled loop each have a set.
    let mut candidates = Vec::new();
    let mut last_tasks = Vec::new();
    for (family, positions) in sets.into_iter().filter(|(_, positions)| positions.len() > 1) {
        for position in positions {
            // A fusion that cannot be scheduled is left for planning to report.
            let Ok(variants) = jobs[position].candidates() else { continue };
            let mut tasks = jobs[position].build(&variants[0]);
            let Some(last) = tasks.pop() else { continue };
            candidates.push((family, position, tasks));
            last_tasks.push(last);
        }
    }
    let mut siblings = BTreeMap::<_, Vec<_>>::new();
    for ((family, position, earlier), task) in candidates.into_iter().zip(offsets::share_kernels(last_tasks)) {
        let can_wait = || task.reads.iter().all(|(place, ty)| can_be_read_later(jobs[position], *place, ty));
        if !matches!(family, Family::ReadBy(_)) || can_wait() {
            siblings.entry(family).or_default().extend(Sibling::new(jobs[position], position, earlier, task));
        }
    }
    siblings
}

/// Whether `job` is a map of a fixed size, whose launch is a noticeable part of its time.
fn is_brief_map(job: Job<'_>) -> bool {
    let bytes = 2.0 * job.analysis.loads.iter().map(|load| load.bytes).sum::<f64>();
    job.fusion.kind == FusionKind::Elementwise
        && is_at_most(&job.fusion.domain.rows, MAX_UNREAD_ELEMENTS)
        && job.costs.seconds(Work { bytes, ..Work::default() }) < MAX_UNREAD_LAUNCHES * job.costs.launch()
}

/// Whether `job` only casts a source, for several `readers` or for the caller too. Running it early then takes little more memory.
fn is_kept_cast_of_source(job: Job<'_>, readers: usize) -> bool {
    let core = &job.fused.core;
    let (id, head) = job.head();
    job.fusion.members.len() == 1
        && matches!(head.kind, Kind::Map(Func::Cast(_)))
        && matches!(core[head.args[0]].kind, Kind::Source(..))
        && (readers > 1 || core.results().any(|result| result == id))
}

/// Whether `job` is a small map or a small assignment, whose kernel is the same at any sizes.
fn is_small(job: Job<'_>) -> bool {
    let (_, head) = job.head();
    let elements = match head.kind {
        _ if job.fusion.kind == FusionKind::Elementwise => job.fusion.domain.rows.clone(),
        Kind::Scatter(None, _) => job.fused.core[head.args[1]].ty.shape.elements(),
        _ => return false,
    };
    is_at_most(&elements, MAX_SMALL_ELEMENTS)
        && job.analysis.extents.iter().all(|extent| extent.as_constant().is_some())
}

/// Whether `elements` is a constant from 1 to `most`.
fn is_at_most(elements: &Size, most: i64) -> bool {
    elements.as_constant().is_some_and(|elements| (1..=most).contains(&elements))
}

/// Reading a large value later would keep it alive, or keep a large variable from being updated in place.
fn can_be_read_later(job: Job<'_>, place: Place, ty: &Type) -> bool {
    let core = &job.fused.core;
    if let Place::Node(node) = place
        && let Kind::Source(source, _) = core[node].kind
        && core.updates.iter().all(|(updated, _)| *updated != source)
    {
        return true;
    }
    is_at_most(&ty.shape.elements(), MAX_SMALL_ELEMENTS)
}

impl<'a> Sibling<'a> {
    fn new(job: Job<'a>, position: usize, earlier: Vec<Task>, task: Task) -> Option<Sibling<'a>> {
        let Call::Kernel { kernel, blocks, symbols } = task.call.clone() else { return None };
        let blocks = blocks.as_constant()?.try_into().ok()?;
        let can_share = kernel.skeleton.has_independent_threads() && kernel.threads == THREADS && !kernel.wide_indices;
        can_share.then_some(Sibling { job, position, earlier, task, kernel, blocks, symbols })
    }
}

/// The one task that does the work of `siblings`. `form` is given, for each of them, the parameters of the shared kernel
/// that are its read tensors and then its written ones.
fn merge(siblings: &[Sibling<'_>], form: impl FnOnce(Vec<Vec<Tensor>>) -> SharedKernel) -> Task {
    let tasks = || siblings.iter().map(|sibling| &sibling.task);
    let reads: IndexMap<_, _> = tasks().flat_map(|task| task.reads.clone()).collect();
    let has_one_reader = |place| tasks().flat_map(|task| &task.reads).filter(|(read, _)| *read == place).count() == 1;

    let mut writes = Vec::new();
    let mut in_place = Vec::new();
    let mut tensors = Vec::new();
    for task in tasks() {
        let read_slots: Vec<_> = task.reads.iter().filter_map(|(place, _)| reads.get_index_of(place)).collect();
        let first_write = writes.len();
        writes.extend_from_slice(&task.writes);
        let pairs = task.in_place.iter().filter(|(read, _)| has_one_reader(task.reads[*read].0));
        in_place.extend(pairs.map(|&(read, write)| (read_slots[read], first_write + write)));
        let written = (first_write..writes.len()).map(Tensor::Written);
        tensors.push(read_slots.into_iter().map(Tensor::Read).chain(written).collect());
    }

    let SharedKernel { label, instance, body, blocks, symbols } = form(tensors);
    let kernel = Kernel {
        label,
        skeleton: instance.into(),
        body,
        threads: THREADS,
        wide_indices: false,
        reads: reads.values().map(|ty| ty.dtype).collect(),
        writes: writes.iter().map(|(_, ty)| ty.dtype).collect(),
        symbols: symbols.keys().cloned().collect(),
        faults: siblings.iter().any(|sibling| sibling.kernel.faults),
    };
    let origins: BTreeSet<_> = tasks().flat_map(|task| &task.origins).copied().collect();
    Task {
        call: Call::Kernel { kernel: Arc::new(kernel), blocks, symbols: symbols.into_values().collect() },
        reads: reads.into_iter().collect(),
        writes,
        in_place,
        flops: tasks().map(|task| &task.flops).sum(),
        origins: origins.into_iter().collect(),
    }
}
