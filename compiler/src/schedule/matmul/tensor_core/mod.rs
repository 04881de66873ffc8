//! Schedules products of halves and of TF32 on the tensor cores, with any views of their operands and any epilogue.

mod feed;
mod shapes;

use feed::{Feed, Way};
pub use shapes::Variant;
use shapes::{Facts, LINE_BYTES};

use crate::dtype::DType;
use crate::scalar::{Expr, ValueId};
use crate::schedule::matmul::dots::Dots;
use crate::schedule::matmul::split_k::Partials;
use crate::schedule::matmul::tiles::{CHUNK, vector_width};
use crate::schedule::{Argument, Builder, ELEMENT, Instance, PART, Skeleton, Slot, Task, fills};
use crate::size::Size;

/// The adjacent results that a thread's epilogue has.
const LANES: u32 = 8;

/// The variants that are worth trying, and the seconds that the first is likely to take. There is no time if threads
/// would have to compute an operand's elements one by one.
pub fn candidates(builder: &Builder<'_>, dots: &Dots) -> (Vec<Variant>, Option<f64>) {
    let (costs, feeds) = (builder.job.costs, Feed::all(builder, dots));
    let facts = Facts {
        extents: dots.typical(costs),
        products: dots.nodes.len() as u32,
        depth: 8 * vector_width(dots.dtype),
        least_columns: if feeds[1].turned { CHUNK } else { CHUNK / 2 },
        is_copied: feeds.iter().all(|feed| feed.way == Way::Copied),
        line_cycles: [&feeds[0], &feeds[1]].map(|feed| match feed.way {
            Way::Copied => 0.0,
            Way::Gathered => 7.0,
            Way::Computed => 40.0,
        }),
        epilogue: builder.job.analysis.instructions,
    };
    let variants = shapes::candidates(&facts, &dots.likely_rows(costs), costs.target);
    let is_quick = feeds.iter().all(|feed| feed.way != Way::Computed);
    let seconds = variants.first().filter(|_| is_quick).map(|best| best.seconds(&facts, costs.target));
    (variants, seconds)
}

pub fn build(mut builder: Builder<'_>, variant: &Variant) -> Vec<Task> {
    let dots = Dots::of(&builder).expect("only what the tensor cores take is scheduled on them");
    let (job, feeds, [batch, m, n, k]) = (builder.job, Feed::all(&builder, &dots), &dots.extents);
    let (&Variant { groups, turns, rows, columns, cluster, splits }, target) = (variant, job.costs.target);
    let (hopper, width) = (target.arch == 90, columns / dots.nodes.len() as u32);

    let (mut maps, mut offset) = (Vec::new(), 0);
    let sources = feeds.iter().enumerate().map(|(at, feed)| {
        let (side, share) = if at == 0 { (rows, 1) } else { (width, cluster) };
        let start = offset;
        offset += side * LINE_BYTES;
        (feed.way, side, [feed.fills(&mut builder, &dots, (side, share), &mut maps), fills! { offset: start }].concat())
    });
    let sources: Vec<_> = sources.collect();
    let bytes = |way| sources.iter().filter(|it| it.0 == way).map(|it| it.1 * LINE_BYTES).sum::<u32>();
    builder.share_reads();

    let partials = Partials::new(DType::F32, splits, batch * m * n);
    let stored = job.fusion.members.iter().filter(|member| job.fused.is_stored(member.node)).count();
    let tensors = job.fusion.inputs().len().saturating_sub(feeds.len()) + stored;
    let is_copied = feeds.iter().all(|feed| feed.way == Way::Copied);
    let spans = variant.spans(dots.nodes.len() as u32, tensors as u32, is_copied);
    let epilogue = epilogue(&mut builder, &dots, spans, partials.as_ref());
    let prefetches = Slot { prefetches: streamed(&mut builder), ..Slot::new(LANES) };
    let (resident, fetchers) = (variant.resident(target), if hopper { 128 } else { 32 });
    let fills = fills! {
        hopper, groups, turns, rows, columns, cluster, splits, width, spans, batch, m, n, k, epilogue, resident, fetchers,
        prefetches,
        element: dots.dtype,
        vector_width: vector_width(dots.dtype),
        products: dots.nodes.len(),
        strips: if turns { rows } else { rows / groups } / 64,
        stages: variant.stages(target),
        stage_bytes: variant.stage_bytes(),
        copied_bytes: bytes(Way::Copied),
        gathers: bytes(Way::Gathered) > 0,
        computes: bytes(Way::Computed) > 0,
        turn_a: u32::from(feeds[0].turned),
        turn_b: u32::from(feeds[1].turned),
        wgmmas: Argument::from_iter([fills! { n: columns, from_registers: false, element: dots.dtype }]),
        sources: sources.iter().map(|it| it.2.clone()).collect::<Argument>(),
    };
    let filled = Instance {
        shared_bytes: variant.shared_bytes(target),
        tensor_maps: maps,
        pointwise: splits == 1,
        ..Instance::new("matmul/tensor_core", fills)
    };
    let items = batch * m.ceil_div(&(rows * cluster).into()) * n.ceil_div(&width.into()) * splits;
    let blocks = items.minimum(&(target.multiprocessors * resident / cluster).into()) * cluster;
    builder.lowering.computed.extend(&dots.nodes);
    let summing = partials.map(|it| it.summing(builder.restarted(), &dots.nodes));
    builder.flops = dots.flops();
    let task = builder.finish(Skeleton::Instance(filled), blocks, groups * 128 + fetchers, &job.fusion.domain.rows);
    [task].into_iter().chain(summing).collect()
}

/// The epilogue's loads that differ from row to row, and so are unlikely to be in the cache.
fn streamed(builder: &mut Builder<'_>) -> Vec<ValueId> {
    let rows = [0, 1].map(|side| builder.variable(format!("rows[{side}]"), DType::I64));
    let body = &builder.lowering.body;
    let is_streamed = |expr: &Expr| {
        let operands = expr.operands();
        matches!(expr, Expr::Load(_))
            && operands.iter().all(|&it| matches!(body[it].expr, Expr::Variable(_)) && body[it].dtype == DType::I64)
            && operands.iter().any(|it| rows.contains(it))
    };
    body.iter().filter(|(_, value)| is_streamed(&value.expr)).map(|(id, _)| id).collect()
}

/// The work on a thread's vectors in two rows and `spans` columns. It is one hole so that all its loads go first. They
/// are made whether or not the vector is inside the result, at the nearest place that is.
fn epilogue(builder: &mut Builder<'_>, dots: &Dots, spans: u32, partials: Option<&Partials>) -> Slot {
    let ([batch, m, n, _], vector_width) = (&dots.extents, Size::from(LANES));
    let (mut hole, is_whole) =
        (Slot { during_loads: Some("trade".into()), ..Slot::new(LANES) }, n.exact_div(&vector_width).is_some());
    for (side, span) in (0..2).flat_map(|side| (0..spans).map(move |span| (side, span))) {
        let mut index = |name: String, extent: &Size| Size::index(builder.variable(&name, DType::I64).as_var(), extent);
        let (row, vector) =
            (index(format!("rows[{side}]"), m), index(format!("vectors[{span}]"), &n.ceil_div(&vector_width)));
        let column = vector * LANES + Size::index(ELEMENT, &vector_width);
        let position =
            (Size::index(PART, batch) * m + row) * n + if is_whole { column } else { column.minimum(&(n - 1)) };
        let given = |at: usize| builder.variable(format!("product[{at}][{side}][{span}][element]"), DType::F32);
        builder.products = (0..dots.nodes.len()).map(given).collect();
        if let Some(partials) = partials {
            for (&dot, sum) in dots.nodes.iter().zip(builder.products.clone()) {
                hole.stores.push(partials.store(builder, dot, &position, sum));
            }
        } else {
            hole.stores.extend(builder.stores_at(&position));
        }
        let last = if is_whole { String::new() } else { format!(" && vectors[{span}] * {LANES} + element < n") };
        hole.predicates.resize(
            hole.stores.len(),
            crate::schedule::Condition::Is(format!("has_row[{side}] && has_vector[{span}]{last}").into(), true),
        );
    }
    hole
}
