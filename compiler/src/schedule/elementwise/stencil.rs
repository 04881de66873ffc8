//! Schedules a stencil: each warp moves down a strip of the last two axes, with every stage's window in registers.

use crate::fuse::{Pipeline, STENCIL_LANES as LANES};
use crate::lower::Place;
use crate::schedule::{
    Argument, Builder, COLUMN, ELEMENT, INNER, Instance, Job, PART, ROW, Skeleton, Slot, Task, WARP, fills,
};
use crate::size::{Shape, Size};

const THREADS: u32 = 128;
/// How many rows ahead of its loads a warp prefetches.
const AHEAD: i64 = 6;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    /// How many warps should share the work for each that the GPU holds at once.
    waves: u32,
}

/// There are none for maps that share too little, which the caches serve as well.
pub fn candidates(job: Job<'_>) -> Vec<Variant> {
    let shifts = |pipeline: Pipeline| pipeline.0.values().flat_map(|it| &it.reads).filter(|it| it.1 != [0, 0]).count();
    let is_stencil = job.fusion.kind == crate::fuse::FusionKind::Stencil;
    let width = || job.head().1.ty.shape.last().map_or(0.0, |it| job.costs.count(it));
    let is_large =
        || job.costs.count(&job.fusion.domain.rows) >= 16.0 * job.costs.target.threads() as f64 && width() >= 256.0;
    let suits = is_stencil || (is_large() && job.fusion.pipeline(&job.fused.core).map_or(0, shifts) >= 4);
    [2, 1, 4, 8].into_iter().filter(|_| suits).map(|waves| Variant { waves }).collect()
}

pub fn build(mut builder: Builder<'_>, variant: &Variant) -> Task {
    let (job, core) = (builder.job, builder.core());
    let pipeline = job.fusion.pipeline(core).expect("only a pipeline is scheduled as a stencil");
    let shape = builder.lowering.shape(job.head().0);
    let outer: Shape = shape[..shape.len().saturating_sub(2)].iter().collect();
    let (rows, columns) =
        (if shape.len() > 1 { shape[shape.len() - 2].clone() } else { Size::ONE }, &shape[shape.len() - 1]);
    let index = |[down, right]: [i64; 2], column: &Size| {
        let row = (shape.len() > 1).then(|| Size::index(ROW, &rows) + down);
        outer
            .unflatten(&Size::index(PART, &outer.elements()))
            .into_iter()
            .chain(row)
            .chain([column + right])
            .collect::<Vec<_>>()
    };
    // Where the lanes do not divide a row, the spare ones load its last element and each stores for itself.
    let (vectors, whole) = (columns.ceil_div(&LANES.into()), columns.exact_div(&LANES.into()).is_some());
    let column = Size::index(COLUMN, &vectors) * LANES + Size::index(ELEMENT, &LANES.into());
    let column = if whole { column } else { column.minimum(&(columns - 1)) };
    let (here, single) = (index([0, 0], &column), index([0, 0], &Size::index(INNER, columns)));

    let names: Vec<_> = pipeline.0.keys().collect();
    let window = |node, age: i64, right: i64| {
        format!(
            "window{}[{age}][element + {}]",
            names.partition_point(|&&it| it < node),
            pipeline.0[&node].reach[0] + right
        )
    };
    let stages = pipeline.0.iter().map(|(&node, stage)| {
        let (ty, own) = (&core[node].ty, window(node, 0, 0));
        builder.lowering.forget_members();
        for &(read, shift) in &stage.reads {
            builder.lowering.provide(read, index(shift, &column), window(read, pipeline.age(stage, read, shift[0]), shift[1]));
        }
        let (mut store, mut loaded) = (Slot::new(if whole { LANES as u32 } else { 1 }), String::new());
        let value = if job.fusion.member(node).is_some() {
            let value = builder.lowering.compute(node, &here);
            if job.fused.is_stored(node) {
                let kept = builder.lowering.provide(node, here.clone(), &own);
                store.stores.push(builder.store(Place::Node(node), ty, shape.flatten(if whole { &here } else { &single }), kept));
            }
            builder.lowering.define(node, value)
        } else {
            loaded = builder.reads(Place::Node(node), ty).to_string();
            builder.lowering.read(node, &here)
        };
        fills! {
            element: ty.dtype.computed_as(), lag: stage.lag, depth: stage.depth, left: stage.reach[0], right: stage.reach[1],
            work: Slot::new(LANES as u32).assign(own, value), store, loaded,
        }
    });
    let stages: Argument = stages.collect();

    let members = || job.fusion.members.iter().map(|member| &pipeline.0[&member.node]);
    let first_tick = members().map(|stage| stage.lag - stage.warm_up).min().unwrap_or(0);
    let last_tick = members().map(|stage| stage.lag).max().unwrap_or(0);
    let [skipped, dropped] = pipeline.margins().map(|margin| (margin + LANES - 1) / LANES);
    let useful = i64::from(WARP) - skipped - dropped;
    // Bands are as tall as filling the GPU allows, since each spends its first ticks warming up.
    let strips = vectors.ceil_div(&useful.into());
    let wanted = Size::from(job.costs.target.multiprocessors * 16 * variant.waves);
    let bands = wanted.floor_div(&(outer.elements() * &strips).maximum(&Size::ONE)).maximum(&Size::ONE);
    let band = rows.ceil_div(&bands).maximum(&(last_tick - first_tick).max(1).into());
    let warps = outer.elements() * &strips * rows.ceil_div(&band);
    let fills = fills! {
        stages, whole, first_tick, last_tick, skipped, useful, strips, band, columns, vectors,
        rows: &rows, warps: &warps, vector_width: LANES, ahead: AHEAD,
        unroll: pipeline.0.values().map(|stage| stage.depth).filter(|&depth| depth <= 3).max().unwrap_or(1),
    };
    let blocks = warps.ceil_div(&(THREADS / WARP).into());
    builder.finish(
        Skeleton::Instance(Instance::new("elementwise/stencil", fills)),
        blocks,
        THREADS,
        &job.fusion.domain.rows,
    )
}
