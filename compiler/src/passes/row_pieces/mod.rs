//! Row pieces: cuts a chain of row-wise work into pieces of its rows, where its intermediates are far larger than its ends.
//!
//! A linear layer, its cross-entropy and their gradients are such a chain. Each piece computes some rows of the logits, and all
//! that follows from them, before the next piece starts. What keeps its rows, such as the gradient of the layer's input, is the
//! concat of the pieces. What sums over the rows, such as the gradient of its weight, is their total.

mod piece;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use self::piece::{Piece, RowAxes};
use super::Graph;
use crate::error::Result;
use crate::ir::{Core, Kind, NodeId, Users};
use crate::patterns::unrolled_length;
use crate::scalar::{Func, Reducer};
use crate::size::{Shape, Size};

/// A piece of the largest matmul is to be at most this many times the size of the L2 cache. Its kernels are then still long.
const CACHES_IN_A_PIECE: f64 = 5.0;
/// Beyond this many, the pieces grow instead.
const MAX_PIECES: f64 = 64.0;
/// A node is large, and so exists only in pieces, if it has more than this share of that matmul's elements.
const LARGE_SHARE: f64 = 1.0 / 16.0;
/// That matmul's result is at least this many times as large as each of its operands.
const MIN_GROWTH: f64 = 2.0;
/// Each node of a chain is copied for each piece.
const MAX_NODES: usize = 256;
/// The rows of a piece are a multiple of this, so that its matmuls have whole tiles.
const TILE_ROWS: u32 = 128;

struct Chain {
    /// The nodes that each piece computes for itself, and where the rows are in those that follow from the matmul.
    members: BTreeSet<NodeId>,
    axes: BTreeMap<NodeId, RowAxes>,
    /// The matmuls and sums over the rows of large members.
    totals: BTreeSet<NodeId>,
    rows: Size,
    pieces: u32,
}

/// The shapes of the matmuls of `core`.
pub fn matmul_shapes(core: &Core) -> HashSet<Shape> {
    core.nodes().iter().filter(|node| node.kind.is_matmul()).map(|node| node.ty.shape.clone()).collect()
}

/// Cuts the first chain that can be cut. Its matmul has one of the shapes of the `uncut` graph, so no piece is cut again.
pub fn run(graph: &Graph<'_>, uncut: &HashSet<Shape>) -> Result<Option<Core>> {
    let core = &graph.core;
    let piece_bytes = CACHES_IN_A_PIECE * graph.costs.target.cache_bytes as f64;
    let is_start = |&id: &NodeId| {
        core[id].kind.is_matmul()
            && core[id].ty.shape.len() == 2
            && uncut.contains(&core[id].ty.shape)
            && graph.bytes(id) > 2.0 * piece_bytes
            && core[id].args.iter().all(|&operand| MIN_GROWTH * graph.bytes(operand) <= graph.bytes(id))
    };
    let starts = Vec::from_iter(core.ids().filter(is_start));
    if starts.is_empty() {
        return Ok(None);
    }
    let (users, never_stored) = (core.users(), graph.flash_attentions().interior());
    let chains = starts.into_iter().filter_map(|start| Chain::of(graph, &users, start, piece_bytes));
    Ok(chains.filter(|chain| chain.members.is_disjoint(&never_stored)).find_map(|chain| chain.cut(core, &users)))
}

impl Graph<'_> {
    fn bytes(&self, id: NodeId) -> f64 {
        self.costs.bytes(self.core[id].ty.dtype, &self.core[id].ty.shape.elements())
    }
}

impl Chain {
    fn of(graph: &Graph<'_>, users: &Users, start: NodeId, piece_bytes: f64) -> Option<Chain> {
        let core = &graph.core;
        let elements = |id: NodeId| graph.costs.count(&core[id].ty.shape.elements());
        let most_of_small = elements(core[start].args[0]).max(elements(start) * LARGE_SHARE);
        let is_large = |id: NodeId| elements(id) > most_of_small;
        let rows = core[start].ty.shape[0].clone();
        let mut axes = row_wise_from(core, start);

        let (mut members, mut totals) = (BTreeSet::new(), BTreeSet::new());
        for large in axes.keys().copied().filter(|&id| is_large(id)) {
            (!users.is_result(large)).then_some(())?;
            members.insert(large);
            for &user in users.of(large) {
                let is_sum = matches!(core[user].kind, Kind::Matmul(_) | Kind::Reduce(Reducer::Sum, _));
                match axes.contains_key(&user) {
                    true => members.insert(user),
                    false => totals.insert(is_sum.then_some(user)?),
                };
            }
        }
        // The chain has what lies between its large nodes, and whatever else is large and serves nothing but it.
        for id in core.ids().rev() {
            let is_in_chain = |user: &NodeId| members.contains(user) || totals.contains(user);
            let is_private = is_large(id) && !users.is_result(id) && users.of(id).iter().all(is_in_chain);
            let lies_between = axes.contains_key(&id) && users.of(id).iter().any(is_in_chain);
            if lies_between || (is_private && matches!(core[id].kind, Kind::Map(_) | Kind::View(_) | Kind::Matmul(_))) {
                members.insert(id);
            }
        }
        axes.retain(|id, _| members.contains(id));

        // Reductions compute a thin matmul for themselves, so it is only stored if another matmul needs what follows from it.
        let feeds_matmul = axes.keys().chain(&totals).any(|&id| id != start && core[id].kind.is_matmul());
        (feeds_matmul || unrolled_length(core, start).is_none()).then_some(())?;

        // Each piece reads and writes every total, which is to cost no more than the matmul's result does.
        let total_bytes = |&id: &NodeId| elements(id) * core[id].ty.dtype.computed_as().bytes() as f64;
        let affordable = graph.bytes(start) / totals.iter().map(total_bytes).fold(1.0, |sum, bytes| sum + bytes);
        let wanted = (graph.bytes(start) / piece_bytes).log2().ceil().exp2();
        let most = affordable.min(graph.costs.count(&rows) / f64::from(TILE_ROWS)).min(MAX_PIECES);
        let pieces = wanted.min(most.log2().floor().exp2()) as u32;
        (pieces > 1 && members.len() <= MAX_NODES).then_some(Chain { members, axes, totals, rows, pieces })
    }

    /// `core` with the chain in pieces, unless a piece turns out to need all the rows of something in it.
    fn cut(&self, core: &Core, users: &Users) -> Option<Core> {
        let depends = core.dependents(self.axes.keys().copied());
        let last = *self.members.iter().chain(&self.totals).max()?;
        let mut new = core.emptied();
        let mut moved = vec![None; core.nodes().len()];
        let copy = |new: &mut Core, moved: &[Option<NodeId>], id: NodeId| {
            let args = core[id].args.iter().map(|arg| moved[arg.index()]).collect::<Option<Vec<_>>>()?;
            new.add(core[id].kind.clone(), &args, core[id].origin).ok()
        };
        for id in core.live().filter(|&id| id < last && !depends[id.index()]) {
            moved[id.index()] = Some(copy(&mut new, &moved, id)?);
        }

        let is_inner = |user: &NodeId| self.members.contains(user) || self.totals.contains(user);
        let leaves = |id: NodeId| users.is_result(id) || !users.of(id).iter().all(is_inner);
        let mut joined = BTreeMap::from_iter(self.axes.keys().filter(|&&id| leaves(id)).map(|&id| (id, Vec::new())));
        let mut sums = BTreeMap::new();
        for (start, rows) in self.spans() {
            let mut piece = Piece::new(core, &mut new, &moved, &self.members, start, rows);
            for (id, pieces) in &mut joined {
                let rows = piece.of(*id, &self.axes[id])?;
                pieces.push(piece.stored(rows)?);
            }
            for &total in &self.totals {
                let mut sum = piece.share_of(total, &self.axes)?;
                if let Some(&before) = sums.get(&total) {
                    sum = piece.new.builder(core[total].origin).map(Func::Add, &[before, sum]).ok()?;
                }
                sums.insert(total, piece.stored(sum)?);
            }
        }
        for (id, pieces) in joined {
            let mut b = new.builder(core[id].origin);
            let whole = b.add(Kind::Concat(self.axes[&id].first()), &pieces).ok()?;
            moved[id.index()] = Some(b.reshape(whole, core[id].ty.shape.clone()).ok()?);
        }
        for (id, sum) in sums {
            moved[id.index()] = Some(new.builder(core[id].origin).cast(sum, core[id].ty.dtype).ok()?);
        }

        for id in core.live().filter(|id| !self.members.contains(id)) {
            moved[id.index()] = moved[id.index()].or_else(|| copy(&mut new, &moved, id));
        }
        core.results().all(|result| moved[result.index()].is_some()).then_some(())?;
        new.adopt_results(core, |result| moved[result.index()].unwrap_or(result));
        Some(new)
    }

    /// The first row of each piece, and how many it has. The last piece takes what is left over.
    fn spans(&self) -> impl Iterator<Item = (Size, Size)> {
        let share = self.rows.floor_div(&(self.pieces * TILE_ROWS).into()) * TILE_ROWS;
        (0..self.pieces).map(move |piece| {
            let start = &share * piece;
            (start.clone(), if piece + 1 < self.pieces { share.clone() } else { &self.rows - start })
        })
    }
}

/// The nodes that follow from `start` without mixing its rows, and the axes that those rows lie along.
fn row_wise_from(core: &Core, start: NodeId) -> BTreeMap<NodeId, RowAxes> {
    let rows = &core[start].ty.shape[0];
    let mut found = BTreeMap::from([(start, RowAxes::only(0))]);
    for id in core.ids().skip(start.index() + 1).filter(|&id| piece::can_be_cut(&core[id])) {
        let row_of = |arg: NodeId| Some(found.get(&arg)?.row(&core[arg].ty.shape, &core[arg].ty.shape.indices()));
        let shape = &core[id].ty.shape;
        let axes = core.coordinate(id, row_of).and_then(|row| RowAxes::find(shape, &shape.indices(), rows, &row));
        found.extend(axes.map(|axes| (id, axes)));
    }
    found
}
