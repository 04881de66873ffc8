//! Gives one launch to many small maps that do the same arithmetic, such as an optimiser's updates.
//!
//! Only maps that nothing waits for are batched, so they can all go last and are independent of each other.

use std::collections::BTreeSet;

use indexmap::IndexMap;

use crate::cost::{LAUNCH, Work};
use crate::fuse::FusionKind;
use crate::scalar::Expr;
use crate::schedule::{
    Argument, Builder, COLUMN, ELEMENT, Instance, Job, MAX_PARAMETERS, ROW, Skeleton, Slot, Task, Variant, fills, map,
};
use crate::size::Size;

const THREADS: u32 = 256;
/// Fewer maps than this run as well side by side on streams.
const MIN_MAPS: usize = 4;
/// A map that takes longer than this many launches gains nothing.
const MAX_LAUNCHES: f64 = 50.0;

/// The batched tasks for some of `jobs`, and the positions of those.
pub fn batches(jobs: &[Job<'_>]) -> (Vec<Task>, BTreeSet<usize>) {
    let variant = Variant {
        strategy: crate::schedule::strategy::Strategy::Elementwise(
            crate::schedule::elementwise::ElementwiseStrategy::Map,
        ),
        wide: false,
        multiples: BTreeSet::new(),
    };
    let mut alike = IndexMap::<_, Vec<usize>>::new();
    let eligible: Vec<_> = jobs.iter().enumerate().filter(|(_, job)| is_eligible(job)).collect();
    for &(at, &job) in eligible.iter().filter(|_| eligible.len() >= MIN_MAPS) {
        let mut builder = Builder::new(job, &variant);
        if let Some(holes) = holes(&mut builder) {
            let reads: Vec<_> = builder.lowering.reads.values().map(|ty| ty.dtype).collect();
            alike.entry((builder.lowering.body, holes, reads)).or_default().push(at);
        }
    }
    let (mut tasks, mut batched) = (Vec::new(), BTreeSet::new());
    for ((_, [work, _], reads), maps) in alike.into_iter().filter(|(_, maps)| maps.len() >= MIN_MAPS) {
        let launches = maps.len().div_ceil(MAX_PARAMETERS / (reads.len() + work.stores.len() + 1));
        for chunk in maps.chunks(maps.len().div_ceil(launches)) {
            tasks.push(build(&chunk.iter().map(|&at| jobs[at]).collect::<Vec<_>>(), &variant));
        }
        batched.extend(maps);
    }
    (tasks, batched)
}

fn is_eligible(job: &Job<'_>) -> bool {
    let Job { fused, fusion, analysis, costs } = job;
    let bytes = 2.0 * analysis.loads.iter().map(|(.., bytes)| bytes).sum::<f64>();
    fusion.kind == FusionKind::Elementwise
        && fusion.domain.rows.as_constant().is_some_and(|count| count > 0 && count < 1 << 24)
        && costs.seconds(Work { bytes, ..Work::default() }) < MAX_LAUNCHES * LAUNCH
        && fusion.members.iter().all(|member| !fused.boundaries.contains_key(&member.node))
}

/// The work for a whole vector and for one element, if it does not depend on the map's shape.
fn holes(builder: &mut Builder<'_>) -> Option<[Slot; 2]> {
    let (vector_width, unknown) = (builder.job.analysis.vector_width, Size::symbol("#count"));
    let vector = Size::index(ROW, &unknown) * vector_width + Size::index(ELEMENT, &vector_width.into());
    let positions = [(vector, vector_width), (Size::index(COLUMN, &unknown), 1)];
    let holes = positions
        .each_ref()
        .map(|(position, vector_width)| Slot::new(*vector_width).store(builder.stores_at(position)));
    let is_flat = |offset: &Size| *offset == 0 || positions.iter().any(|(position, _)| position == offset);
    let is_shapeless = builder.lowering.body.iter().all(|(_, value)| match &value.expr {
        Expr::Load(load) => is_flat(&load.offset),
        other => other.sizes().is_empty(),
    });
    let covers = |hole: &Slot| hole.stores.iter().all(|store| store.offset != 0 && is_flat(&store.offset));
    (is_shapeless && holes.iter().all(covers)).then_some(holes)
}

/// The first map's tensors are the first parameters, so its body names the right dtypes for them all.
fn build(jobs: &[Job<'_>], variant: &Variant) -> Task {
    let mut builder = Builder::new(jobs[0], variant);
    let [work, rest] = holes(&mut builder).expect("only maps that have holes are batched");
    let alone: Vec<_> = jobs.iter().map(|&job| map::build(Builder::new(job, variant))).collect();
    let vector_width = work.vector_width;
    let mut blocks = Size::ZERO;
    let maps = jobs.iter().zip(&alone).enumerate().map(|(at, (job, task))| {
        let mut tensors: Vec<_> = task.reads.iter().map(|(place, ty)| builder.reads(*place, ty)).collect();
        tensors.extend(task.writes.iter().map(|(place, ty)| builder.writes(*place, ty)));
        let count = builder.parameter(&format!("count{at}"), &job.fusion.domain.rows);
        blocks = &blocks + job.fusion.domain.rows.ceil_div(&(THREADS * vector_width).into());
        fills! { count, tensors: tensors.into_iter().collect::<Argument>() }
    });
    let maps: Argument = maps.collect();
    let reads = (0..alone[0].reads.len()).map(|slot| format!("in{slot}"));
    let names: Argument = reads.chain((0..alone[0].writes.len()).map(|slot| format!("out{slot}"))).collect();
    let filled = Instance::new("elementwise/multi_tensor_apply", fills! { maps, names, vector_width, work, rest });
    let Task { call, reads, writes, .. } = builder.finish(Skeleton::Instance(filled), blocks, THREADS, &Size::ZERO);
    Task::for_all(&alone, call, [reads, writes])
}
