//! Schedules maps and copies: one vector of adjacent elements to a thread.
//!
//! The threads form up to two *spans*. For 1030 elements in vectors of 4, threads 0 to 256 each take a vector, and
//! threads 257 and 258 each take one of the two elements that are left over. A small map with a long body, such as a
//! rotary embedding of one token or the sum of a split-K's parts, has a thread for each element instead.

use super::traversal::Traversal;
use crate::ir::{Kind, NodeId, Type};
use crate::lower::Place;
use crate::patterns::vector_start;
use crate::scalar::{Expr, Load, Store};
use crate::schedule::analysis::instructions;
use crate::schedule::{Builder, ELEMENT, Instance, ROW, Slot, Task, Template, WARP, parameters, vector_element};
use crate::size::{Shape, Size};

pub const THREADS: u32 = 256;
/// From this many instructions for each element, a small map is quicker with a thread for each.
const LONG_BODY: f64 = 32.0;

parameters! {
    struct Map for Template::new("elementwise/map").with_independent_threads().straight_line() => {
        /// Each takes the threads after those of the one before.
        spans: Vec<Span>,
    }

    /// Threads that do the same work, each for its own `row`.
    struct Span => {
        threads: Size,
        vector_width: u32,
        /// Computes and stores the elements of thread `row`.
        work: Slot,
    }
}

impl Span {
    fn new(threads: Size, vector_width: u32, stores: Vec<Store>) -> Span {
        Span { threads, vector_width, work: Slot::new(vector_width).store(stores) }
    }
}

/// The kernel for a fusion of maps, or for the maps after a library call.
pub fn build(builder: Builder<'_>) -> Task {
    let points = evaluated_points(&builder);
    let traversal = Traversal::choose(&builder);
    spans(builder, &traversal.steps(), &points, |builder, step| {
        traversal.positions(step).iter().flat_map(|position| builder.stores_at(position)).collect()
    })
}

/// A kernel that writes all of `node` to `place`.
pub fn build_copy(builder: Builder<'_>, node: NodeId, place: Place) -> Task {
    let ty = &builder.core()[node].ty;
    copy_into(builder, node, place, ty, |shape, index| shape.flatten(&index))
}

/// Where `node` is in memory, in row-major order. If it is nowhere yet, adds the task that writes it to `scratch`.
pub fn in_memory(mut builder: Builder<'_>, node: NodeId, scratch: Place, tasks: &mut Vec<Task>) -> (Place, Type) {
    let ty = builder.core()[node].ty.clone();
    let shape = builder.lowering.shape(node);
    let value = builder.lowering.read(node, &shape.indices());
    if let Expr::Load(Load { slot, offset, guard: None }) = &builder.lowering.body[value].expr
        && let Some((place, whole)) = builder.lowering.reads.get_index(*slot)
        && whole.shape.elements() == ty.shape.elements()
        && whole.dtype == ty.dtype
        && *offset == shape.flatten(&shape.indices())
    {
        return (*place, ty);
    }
    tasks.push(build_copy(builder.restarted(), node, scratch));
    (scratch, ty)
}

/// One kernel for each piece of a concat along `axis` that is not in place.
///
/// Where a piece starts is a parameter, so like pieces share one.
pub fn build_concat(blank: Builder<'_>, axis: usize) -> Vec<Task> {
    let (id, node) = blank.job.head();
    let vector_width = Size::from(blank.job.analysis.vector_width);
    let mut end = Size::ZERO;
    let mut tasks = Vec::new();
    for (position, &piece) in node.args.iter().enumerate() {
        let start = end.clone();
        end = end + &blank.core()[piece].ty.shape[axis];
        if !blank.job.fused.slices.needs_copy(id, position) {
            continue;
        }
        let mut builder = blank.restarted();
        builder.lowering.computed.insert(id);
        let alignment = if start.exact_div(&vector_width).is_some() { &vector_width } else { &Size::ONE };
        let shift = builder.parameter("start", start.floor_div(alignment)) * alignment;
        let (ty, _) = blank.lowering.locate(id, &node.ty.shape.indices());
        tasks.push(copy_into(builder, piece, Place::Node(id), ty, |_, mut index| {
            index[axis] = &index[axis] + &shift;
            blank.lowering.locate(id, &index).1
        }));
    }
    tasks
}

/// A kernel that writes each element of `node` into `place`, at the `offset` of its shape and index.
fn copy_into(
    builder: Builder<'_>,
    node: NodeId,
    place: Place,
    ty: &Type,
    offset: impl Fn(&Shape, Vec<Size>) -> Size,
) -> Task {
    let shape = builder.lowering.shape(node);
    spans(builder, &shape.elements(), &shape.elements(), |builder, position| {
        let index = shape.unflatten(position);
        let value = builder.lowering.read(node, &index);
        vec![builder.store(place, ty, offset(&shape, index), value)]
    })
}

/// How many places the fusion is evaluated at. An unrolled reduction, such as a window's taps, has more than its result.
pub fn evaluated_points(builder: &Builder<'_>) -> Size {
    let (core, fusion) = (builder.core(), builder.job.fusion);
    let mut nodes = fusion.members.iter().map(|member| &core[member.node]);
    let unrolled = nodes.find(|node| matches!(node.kind, Kind::Reduce(..)));
    unrolled.map_or(fusion.domain.rows.clone(), |node| core[node.args[0]].ty.shape.elements())
}

/// The kernel that makes the `stores` of each of `count` positions, and evaluates its body at `points` places in all.
pub fn spans<'a>(
    mut builder: Builder<'a>,
    count: &Size,
    points: &Size,
    mut stores: impl FnMut(&mut Builder<'a>, &Size) -> Vec<Store>,
) -> Task {
    let vector_width = builder.job.analysis.vector_width;
    let (mut vectors, mut rest) = count.div_mod(&vector_width.into());
    let mut spans = Vec::new();
    if vectors != 0 {
        let mut written = stores(&mut builder, &vector_element(ROW, &vectors, vector_width));
        if vector_width > 1 && is_latency_bound(&builder, &vectors) {
            builder.discard_body();
            let written = stores(&mut builder, &Size::index(ROW, count));
            return launch(builder, vec![Span::new(count.clone(), 1, written)], points);
        }
        let warps = vectors.floor_div(&WARP.into());
        // If no store is a whole vector, a thread's elements are a warp apart instead, so that the stores coalesce.
        if vector_width > 1
            && warps != 0
            && written.iter().all(|store| vector_start(&store.offset, ELEMENT, vector_width).is_none())
        {
            vectors = warps * WARP;
            rest = count.modulo(&(vector_width * WARP).into());
            let (warp, lane) = Size::index(ROW, &vectors).div_mod(&WARP.into());
            let element = Size::index(ELEMENT, &vector_width.into());
            builder.discard_body();
            written = stores(&mut builder, &((warp * vector_width + element) * WARP + lane));
        }
        spans.push(Span::new(vectors.clone(), vector_width, written));
    }
    if rest != 0 {
        let written = stores(&mut builder, &(vectors * vector_width + Size::index(ROW, &rest)));
        spans.push(Span::new(rest, 1, written));
    }
    launch(builder, spans, points)
}

/// Whether so many `vectors` leave half the multiprocessors idle, while the body is so long that one thread's time is the kernel's.
fn is_latency_bound(builder: &Builder<'_>, vectors: &Size) -> bool {
    vectors.as_constant().is_some_and(|vectors| vectors < builder.job.per_multiprocessor(THREADS / 2).into())
        && instructions(&builder.lowering.body) >= LONG_BODY
}

/// As [`spans`], with one position to a thread.
pub fn element_by_element<'a>(
    mut builder: Builder<'a>,
    count: &Size,
    stores: impl FnOnce(&mut Builder<'a>, &Size) -> Vec<Store>,
) -> Task {
    let written = stores(&mut builder, &Size::index(ROW, count));
    launch(builder, vec![Span::new(count.clone(), 1, written)], count)
}

fn launch(builder: Builder<'_>, spans: Vec<Span>, points: &Size) -> Task {
    let blocks = spans.iter().map(|span| &span.threads).sum::<Size>().ceil_div(&THREADS.into());
    builder.finish(Instance { pointwise: true, ..Instance::of(Map { spans }) }, blocks, THREADS, points)
}
