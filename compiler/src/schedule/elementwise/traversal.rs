//! The order in which the threads of a map take its elements. It is row-major, with two exceptions.
//!
//! - **Broadcast axes move inwards.** In `x[head, position, :] * cos[position, :]` with a large `cos`, the threads go
//!   through the heads before the positions, so that one block's threads share the row of `cos` that they load.
//! - **A concat of equal pieces is unrolled.** In `concat([a * c - b * s, b * c + a * s])` a thread computes one element
//!   of each piece. It never has to ask which piece it is in, and what the pieces have in common is loaded once.

use crate::fuse::MAX_PIECES;
use crate::ir::{Core, Kind, NodeId};
use crate::patterns::{VECTOR_BYTES, stride};
use crate::schedule::Builder;
use crate::schedule::analysis::L1_RESIDENT_BYTES;
use crate::size::{Shape, Size, Var};

/// Runs of adjacent bytes shorter than this waste the bandwidth that reordering would gain.
const MIN_RUN_BYTES: f64 = 128.0;

pub struct Traversal {
    /// The fusion's domain, as the axes of one of its members.
    domain: Shape,
    /// Those axes from the slowest to the fastest.
    order: Vec<usize>,
    /// What the threads are spread over: the domain in that order, with only one piece along the unrolled axis.
    shape: Shape,
    unrolled: Option<Pieces>,
}

/// An axis that is made of equal pieces.
#[derive(Clone, Copy)]
struct Pieces {
    axis: usize,
    count: usize,
}

impl Traversal {
    pub fn choose(builder: &Builder<'_>) -> Traversal {
        let members = &builder.job.fusion.members;
        let concat = members.iter().find_map(|member| Some((member, equal_pieces(builder.core(), member.node)?)));
        let lead = concat.map_or(&members[members.len() - 1], |(member, _)| member);
        let domain = builder.lowering.shape(lead.node).select(&lead.order);
        let unrolled = concat.and_then(|(_, Pieces { axis, count })| {
            let axis = lead.order.iter().position(|&other| other == axis)?;
            domain[axis].exact_div(&count.into()).map(|_| Pieces { axis, count })
        });
        let piece = match unrolled {
            Some(Pieces { axis, count }) => domain.with(axis, domain[axis].floor_div(&count.into())),
            None => domain.clone(),
        };
        let order = order_by_reuse(builder, &domain);
        Traversal { shape: piece.select(&order), domain, order, unrolled }
    }

    /// The number of steps, each of which is one element of each piece.
    pub fn steps(&self) -> Size {
        self.shape.elements()
    }

    /// The positions in the domain of the elements of `step`.
    pub fn positions(&self, step: &Size) -> Vec<Size> {
        if self.unrolled.is_none() && self.order.is_sorted() {
            return vec![step.clone()];
        }
        let mut index = vec![Size::ZERO; self.order.len()];
        for (&axis, coordinate) in self.order.iter().zip(self.shape.unflatten(step)) {
            index[axis] = coordinate;
        }
        let Pieces { axis, count } = self.unrolled.unwrap_or(Pieces { axis: 0, count: 1 });
        let length = self.domain[axis].floor_div(&count.into());
        let in_piece = |piece: usize| {
            let mut index = index.clone();
            index[axis] = &index[axis] + &length * piece;
            self.domain.flatten(&index)
        };
        (0..count).map(in_piece).collect()
    }
}

/// The pieces of a concat of equal pieces that `node` is, or is a function of.
fn equal_pieces(core: &Core, mut node: NodeId) -> Option<Pieces> {
    while let (Kind::Map(_), [first, ..]) = (&core[node].kind, &core[node].args[..]) {
        node = *first;
    }
    let Kind::Concat(axis) = core[node].kind else { return None };
    let pieces = &core[node].args;
    let are_equal = pieces.iter().all(|&piece| core[piece].ty == core[pieces[0]].ty);
    (are_equal && pieces.len() <= MAX_PIECES).then_some(Pieces { axis, count: pieces.len() })
}

/// The axes of `domain`, with those that large tensors are broadcast along moved inwards. The last stays where it is.
fn order_by_reuse(builder: &Builder<'_>, domain: &Shape) -> Vec<usize> {
    let analysis = builder.job.analysis;
    let hints = builder.core().interface.hints();
    let mut order: Vec<_> = (0..domain.len()).collect();
    let Some(last) = domain.len().checked_sub(1) else { return order };
    let run_vectors = domain[last].eval(&hints).unwrap_or(0) as f64 / f64::from(analysis.vector_width);
    if run_vectors * f64::from(VECTOR_BYTES) < MIN_RUN_BYTES {
        return order;
    }

    // The bytes for each element that large tensors have read once, and read again along each outer axis.
    let mut streamed = 0;
    let mut reused = vec![0; last];
    for load in analysis.loads.iter().filter(|load| load.bytes > L1_RESIDENT_BYTES) {
        let offset = load.offset.at(&[domain.flatten(&domain.indices())]);
        let broadcast: Vec<_> = (0..last).filter(|&axis| domain[axis] != 1 && !offset.uses(Var::new(axis))).collect();
        if broadcast.is_empty() {
            streamed += load.dtype.bytes();
        } else if stride(&offset, Var::new(last), &hints) == Some(1) {
            broadcast.into_iter().for_each(|axis| reused[axis] += load.dtype.bytes());
        }
    }
    // Moving an axis inwards cuts short the long runs of every other tensor, which only pays if more is shared.
    order[..last].sort_by_key(|&axis| reused[axis] > streamed);
    order
}
