//! Schedules maps: one vector of adjacent elements to a thread.

use super::transpose::CACHED_BYTES;
use crate::ir::{Core, Kind, NodeId, Type};
use crate::lower::Place;
use crate::scalar::{Expr, Load, Store};
use crate::schedule::analysis::stride;
use crate::schedule::{Builder, ELEMENT, ROW, Skeleton, Span, Task, WARP};
use crate::size::{Shape, Size, Var};

pub const THREADS: u32 = 256;
/// Runs of adjacent bytes shorter than this waste the bandwidth that reordering would gain.
const MIN_RUN_BYTES: f64 = 128.0;

/// The kernel for a fusion of maps, or for the maps after a library call.
pub fn build(builder: Builder<'_>) -> Task {
    let walk = Walk::choose(&builder);
    let count = walk.shape.elements();
    // A reduction that is spelled out evaluates its terms at more places than the fusion has.
    let (core, fusion) = (builder.core(), builder.job.fusion);
    let sum = fusion.members.iter().map(|member| &core[member.node]).find(|node| matches!(node.kind, Kind::Reduce(..)));
    let elements = sum.map_or(fusion.domain.rows.clone(), |sum| core[sum.args[0]].ty.shape.elements());
    spans(builder, &count, &elements, |builder, position| {
        walk.positions(position).iter().flat_map(|row| builder.stores_at(row)).collect()
    })
}

/// A kernel that writes all of `node` to `place`.
pub fn build_copy(builder: Builder<'_>, node: NodeId, place: Place) -> Task {
    let ty = &builder.core()[node].ty;
    build_part(builder, node, place, ty, |shape, index| shape.flatten(&index))
}

/// Where `node` is in memory, in row-major order. If it is nowhere yet, adds the task that writes it to `scratch`.
pub fn in_memory(mut builder: Builder<'_>, node: NodeId, scratch: Place, tasks: &mut Vec<Task>) -> (Place, Type) {
    let (ty, shape) = (builder.core()[node].ty.clone(), builder.lowering.shape(node));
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

/// One kernel for each piece of a concat. Where a piece starts is a parameter, so like pieces share a kernel.
pub fn build_pieces<'a>(builder: impl Fn() -> Builder<'a>) -> Vec<Task> {
    let job = builder().job;
    let ((id, node), mut start) = (job.head(), Size::ZERO);
    let Kind::Concat(axis) = node.kind else { return Vec::new() };
    let mut tasks = Vec::new();
    for &piece in &node.args {
        let mut builder = builder();
        let vector_width = Size::from(job.analysis.vector_width);
        let unit = if start.exact_div(&vector_width).is_some() { vector_width } else { Size::ONE };
        let units = builder.parameter("start", start.floor_div(&unit));
        builder.lowering.computed.insert(id);
        let whole = builder.lowering.shape(id);
        tasks.push(build_part(builder, piece, Place::Node(id), &node.ty, |_, mut index| {
            index[axis] = &index[axis] + &units * &unit;
            whole.flatten(&index)
        }));
        start = start + &job.fused.core[piece].ty.shape[axis];
    }
    tasks
}

/// A kernel that writes each element of `node` into `place`, at the `offset` of its shape and index.
fn build_part(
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

/// The kernel that does `stores` at each of `count` positions: whole vectors first, then what is left over.
pub fn spans<'a>(
    mut builder: Builder<'a>,
    count: &Size,
    elements: &Size,
    mut stores: impl FnMut(&mut Builder<'a>, &Size) -> Vec<Store>,
) -> Task {
    let vector_width = builder.job.analysis.vector_width;
    let (element, mut spare) = (Size::index(ELEMENT, &vector_width.into()), builder.restarted());
    let mut vectors = count.floor_div(&vector_width.into());
    let mut spans = Vec::new();
    if vectors != 0 {
        let mut written = stores(&mut builder, &(Size::index(ROW, &vectors) * vector_width + &element));
        let is_vector = |store: &Store| {
            store
                .offset
                .split_off(ELEMENT)
                .is_some_and(|(start, step)| step == 1 && start.exact_div(&vector_width.into()).is_some())
        };
        let warps = vectors.floor_div(&WARP.into());
        // Where no store is a whole vector, adjacent threads take adjacent elements instead.
        if vector_width > 1 && warps != 0 && !written.iter().any(is_vector) {
            (spare.finished, spare.locals) = (builder.finished, builder.locals);
            builder = spare;
            vectors = warps * WARP;
            let (warp, member) = Size::index(ROW, &vectors).div_mod(&WARP.into());
            written = stores(&mut builder, &((warp * vector_width + element) * WARP + member));
        }
        spans.push(Span { stores: written, count: vectors.clone(), vector_width });
    }
    let rest = if vectors == count.floor_div(&vector_width.into()) {
        count.modulo(&vector_width.into())
    } else {
        count.modulo(&(vector_width * WARP).into())
    };
    if rest != 0 {
        spans.push(Span {
            stores: stores(&mut builder, &(vectors * vector_width + Size::index(ROW, &rest))),
            count: rest,
            vector_width: 1,
        });
    }
    let blocks = spans.iter().map(|span| &span.count).sum::<Size>().ceil_div(&THREADS.into());
    builder.finish(Skeleton::Map(spans), blocks, THREADS, elements)
}

/// The order in which threads take the elements of a fusion.
struct Walk {
    /// The domain, as the axes of one of the members.
    domain: Shape,
    /// Those axes from the slowest to the fastest.
    order: Vec<usize>,
    /// What the threads are spread over: the domain in that order, with only one piece along the unrolled axis.
    shape: Shape,
    /// An axis made of equal pieces, and their number. A thread computes an element of each, so it never has to ask
    /// which piece it is in, and what the pieces have in common is loaded once.
    unrolled: Option<(usize, usize)>,
}

impl Walk {
    fn choose(builder: &Builder<'_>) -> Walk {
        let (core, members) = (builder.core(), &builder.job.fusion.members);
        let pieces = members.iter().find_map(|member| Some((member, equal_pieces(core, member.node)?)));
        let lead = pieces.map_or(&members[members.len() - 1], |(member, _)| member);
        let domain = builder.lowering.shape(lead.node).select(&lead.order);
        let unrolled = pieces.and_then(|(_, (axis, count))| {
            let axis = lead.order.iter().position(|&other| other == axis)?;
            domain[axis].exact_div(&count.into()).map(|_| (axis, count))
        });
        let order = by_reuse(builder, &domain);
        let piece = match unrolled {
            Some((axis, count)) => domain.with(axis, domain[axis].floor_div(&count.into())),
            None => domain.clone(),
        };
        Walk { shape: piece.select(&order), domain, order, unrolled }
    }

    /// The positions in the domain of the elements that belong to `position` in the walk.
    fn positions(&self, position: &Size) -> Vec<Size> {
        if self.unrolled.is_none() && self.order.is_sorted() {
            return vec![position.clone()];
        }
        let mut index = vec![Size::ZERO; self.order.len()];
        self.order.iter().zip(self.shape.unflatten(position)).for_each(|(&axis, at)| index[axis] = at);
        let (axis, count) = self.unrolled.unwrap_or((0, 1));
        let length = self.domain[axis].floor_div(&count.into());
        let in_piece = |piece: usize| {
            let mut index = index.clone();
            index[axis] = &index[axis] + &length * piece;
            self.domain.flatten(&index)
        };
        (0..count).map(in_piece).collect()
    }
}

/// The axis and number of pieces of a concat of equal pieces that `node` is, or is a function of.
fn equal_pieces(core: &Core, mut node: NodeId) -> Option<(usize, usize)> {
    while let (Kind::Map(_), [first, ..]) = (&core[node].kind, &core[node].args[..]) {
        node = *first;
    }
    let (Kind::Concat(axis), pieces) = (&core[node].kind, &core[node].args) else { return None };
    let alike = pieces.iter().all(|&piece| core[piece].ty == core[pieces[0]].ty);
    (alike && pieces.len() <= crate::fuse::MAX_PIECES).then_some((*axis, pieces.len()))
}

/// The axes of `domain`, with those that large tensors are broadcast along moved inwards, so that the threads of one
/// block share what they load. The innermost axis stays where it is.
fn by_reuse(builder: &Builder<'_>, domain: &Shape) -> Vec<usize> {
    let (analysis, sizes) = (builder.job.analysis, &builder.core().interface.hints());
    let mut order: Vec<_> = (0..domain.len()).collect();
    let Some((_, outer)) = order.split_last_mut() else { return order };
    let run = domain[outer.len()].eval(sizes).unwrap_or(0) as f64 * 16.0 / f64::from(analysis.vector_width);
    let large = analysis.loads.iter().filter(|(.., bytes)| *bytes > CACHED_BYTES && run >= MIN_RUN_BYTES);
    let position = [domain.flatten(&domain.indices())];
    let loads: Vec<_> = large.map(|(offset, dtype, _)| (offset.at(&position), dtype.bytes())).collect();
    let reuse = |&axis: &usize| -> usize {
        let repeated = |offset: &Size| {
            !offset.uses(Var::new(axis)) && stride(offset, Var::new(domain.len() - 1), sizes) == Some(1)
        };
        loads.iter().filter(|(offset, _)| domain[axis] != 1 && repeated(offset)).map(|(_, bytes)| bytes).sum()
    };
    // Moving the outermost axis inwards would cut long runs of every other tensor short, which only pays if there
    // is much to share: more bytes for each element than the tensors that are read once.
    let once: usize = loads
        .iter()
        .filter(|(offset, _)| outer.iter().all(|&axis| domain[axis] == 1 || offset.uses(Var::new(axis))))
        .map(|(_, bytes)| bytes)
        .sum();
    outer.sort_by_key(|axis| reuse(axis) > once);
    order
}
