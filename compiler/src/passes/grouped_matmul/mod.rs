//! Grouped matmul: rows that each choose their matrix from a table are sorted by their choice, so that a matrix serves whole tiles.
//!
//! ```text
//! x[:, None] @ experts.take(choices)   becomes   (x.take(rows) @ experts.take(choices.take(rows[::tile]))).take(slots)
//! ```
//!
//! Each expert's last tile is filled up with copies of some row, so no row is dropped. The matrices may be any formula of what
//! one index gathers. Maps between two grouped matmuls stay in the sorted order, and so can be the first one's epilogue.

mod routing;

use std::cell::LazyCell;
use std::collections::BTreeSet;

use routing::{Routing, take};

use super::{Graph, Site};
use crate::cost::{Costs, GEMV_ROWS};
use crate::error::Result;
use crate::ir::{Builder, Casts, Core, Element, Kind, NodeId, Pick, View};
use crate::patterns::digits_of;
use crate::scalar::Func;
use crate::size::{Shape, Size, Var};

/// The most elements that are followed from an operand.
const MAX_VISITS: usize = 256;
/// A matrix with fewer elements than this is as quick to read again as a row is to move.
const MIN_ELEMENTS: f64 = 1024.0;
/// Sorting pays from this many matrices for each expert.
const MIN_USES: f64 = 2.0;
/// The most maps between two grouped matmuls that stay in the sorted order.
const MAX_MAPS: u32 = 12;

/// A matmul with gathered matrices, as `[batch, m, k] @ [batch, k, n]` with those on the right.
struct Gathered {
    /// Whether the user has them on the left.
    is_transposed: bool,
    /// The runs of columns in the user's matrix, each of which has its own choice and so is a matrix here.
    runs: Size,
    /// The choice of each matrix, in the frame of the user's batch and its runs.
    choice: Element,
    experts: Size,
}

pub fn run(graph: &Graph<'_>) -> Result<Option<Core>> {
    let in_attention = LazyCell::new(|| graph.flash_attentions().matched());
    let gathered = |id: NodeId| {
        graph.core[id].kind.is_matmul().then_some(())?;
        let found = [false, true].into_iter().find_map(|side| Gathered::of(&graph.core, id, side, graph.costs));
        found.filter(|_| !in_attention.contains(&id))
    };
    graph.replace(gathered, |builder, site, gathered| gathered.add(builder, &site, graph.costs))
}

impl Gathered {
    fn of(core: &Core, matmul: NodeId, is_transposed: bool, costs: Costs<'_>) -> Option<Gathered> {
        let operand = core[matmul].args[usize::from(!is_transposed)];
        let shape = &core[operand].ty.shape;
        let rank = shape.len();
        let [inner, outer] = if is_transposed { [rank - 1, rank - 2] } else { [rank - 2, rank - 1] };
        let (choice, _) = Chooser::new(core, BTreeSet::new()).only_choice(core.element(operand))?;

        // An einsum makes one matrix of all those that a row has chosen.
        let is_by_column = choice.index.iter().any(|at| at.uses(Var::new(outer)));
        let digits =
            if is_by_column { digits_of(&shape[outer], Var::new(outer), &choice.index)? } else { [Size::ONE].into() };
        let runs = digits[..digits.len() - usize::from(is_by_column)].iter().product::<Size>();
        let columns = shape[outer].exact_div(&runs)?;
        let rows = costs.count(&core[matmul].ty.shape[if is_transposed { rank - 1 } else { rank - 2 }]);
        let is_large = costs.count(&(&columns * &shape[inner])) >= MIN_ELEMENTS;
        (is_large && rows <= GEMV_ROWS && rows < costs.count(&columns)).then_some(())?;

        let frame: Shape = shape[..rank - 2].iter().chain([&runs, &shape[inner], &columns]).collect();
        let at = frame.indices();
        let mut index = at[..rank].to_vec();
        index[inner] = at[rank - 1].clone();
        index[outer] = &at[rank - 2] * &columns + &at[rank];
        let batch = (0..rank - 1).map(Var::new).collect();
        let (choice, experts) = Chooser::new(core, batch).only_choice(Element { node: operand, index })?;
        let is_of_matrices = choice.index.iter().flat_map(Size::vars).all(|var| var.index() < rank - 1);
        is_of_matrices.then_some(Gathered { is_transposed, runs, choice, experts })
    }

    fn add(&self, b: &mut Builder<'_>, site: &Site<'_>, costs: Costs<'_>) -> Result<NodeId> {
        let [left, right] = match self.is_transposed {
            true => [b.transpose(site.args[1])?, b.transpose(site.args[0])?],
            false => [site.args[0], site.args[1]],
        };
        let (outer, [m, k]) =
            b[left].ty.shape.split_last_chunk().map(|(it, last)| (it.to_vec(), last.clone())).expect("a matrix");
        let all_columns = b[right].ty.shape[outer.len() + 1].clone();
        let n = all_columns.floor_div(&self.runs);
        let batch: Shape = outer.iter().chain([&self.runs]).collect();
        let matrices = batch.elements();

        let of_matrix = |matrix: &Size, position: &dyn Fn(Size) -> [Size; 2]| {
            let mut index = batch.unflatten(matrix);
            let run = index.pop().unwrap_or_default();
            [index, position(run).to_vec()].concat()
        };
        let lefts = View::new([&matrices, &m, &k].into_iter().collect(), |at| {
            of_matrix(&at[0], &|_| [at[1].clone(), at[2].clone()])
        });
        let rights = View::new([&matrices, &k, &n].into_iter().collect(), |at| {
            of_matrix(&at[0], &|run| [at[1].clone(), run * &n + &at[2]])
        });
        let operands = [b.view(left, lefts)?, b.view(right, rights)?];

        let product = match self.tile_rows(&matrices, &m, costs) {
            None => b.add(site.node.kind.clone(), &operands)?,
            Some(tile_rows) => {
                let rows = Shape::from([&matrices * &m]);
                let choice = self.choice.at(&batch.unflatten(&rows.indices()[0].floor_div(&m)));
                let choices = site.add_element(b, &choice, &rows)?;
                let routing = Routing::new(b, choices, &self.experts, tile_rows)?;
                add_grouped(b, &site.node.kind, operands, &routing, tile_rows)?
            }
        };

        let product = b.reshape(product, [&matrices, &m, &n].into_iter().collect())?;
        let whole = View::new(outer.iter().chain([&m, &all_columns]).collect(), |at| {
            let (run, column) = at[outer.len() + 1].div_mod(&n);
            vec![batch.flatten(&[&at[..outer.len()], &[run]].concat()), at[outer.len()].clone(), column]
        });
        let whole = b.view(product, whole)?;
        if self.is_transposed { b.transpose(whole) } else { Ok(whole) }
    }

    /// The rows of a tile, if so many `matrices` of `m` rows are worth sorting.
    fn tile_rows(&self, matrices: &Size, m: &Size, costs: Costs<'_>) -> Option<u32> {
        let uses = costs.count(matrices) / costs.count(&self.experts).max(1.0);
        let is_symbolic = !matrices.symbols().is_empty();
        let pays = (uses >= MIN_USES || is_symbolic) && m.as_constant() > Some(0);
        pays.then(|| match uses * costs.count(m) {
            192.0.. => 128,
            rows if rows >= 16.0 || is_symbolic => 64,
            _ => 16,
        })
    }
}

/// The matmul of `operands`, with one row for each of theirs.
fn add_grouped(
    b: &mut Builder<'_>,
    matmul: &Kind,
    [left, right]: [NodeId; 2],
    routing: &Routing,
    tile_rows: u32,
) -> Result<NodeId> {
    let [matrices, m, k] = <[Size; 3]>::try_from(b[left].ty.shape.to_vec()).expect("a batch of matrices");
    let rows = b.reshape(left, [&matrices * &m, k.clone()].into())?;
    let frame = b[rows].ty.shape.clone();
    let sorted = match in_sorted_order(b, b.core.element(rows), &frame, routing, MAX_MAPS)? {
        Some(sorted) => sorted,
        None => take(b, rows, routing.rows)?,
    };
    let tiles = b.reshape(sorted, [routing.tiles.clone(), tile_rows.into(), k].into())?;

    // All of a tile's rows have the matrix of its first.
    let first_rows = b.view(routing.rows, View::new([routing.tiles.clone()].into(), |at| vec![&at[0] * tile_rows]))?;
    let of_rows = b[right].ty.shape.with(0, &matrices * &m);
    let by_row = b.view(right, View::new(of_rows, |at| vec![at[0].floor_div(&m), at[1].clone(), at[2].clone()]))?;
    let chosen = take(b, by_row, first_rows)?;

    let product = b.add(matmul.clone(), &[tiles, chosen])?;
    let product = b.reshape(product, [&routing.tiles * tile_rows, b[right].ty.shape[2].clone()].into())?;
    take(b, product, routing.slots)
}

/// The element `at` of a matrix of shape `frame` for each slot, if it follows by maps from a result that is sorted alike.
fn in_sorted_order(
    b: &mut Builder<'_>,
    at: Element,
    frame: &Shape,
    routing: &Routing,
    maps: u32,
) -> Result<Option<NodeId>> {
    let at = b.core.peel(at, Casts::None);
    let node = b[at.node].clone();
    let row = Var::new(0);
    let sorted_frame = frame.with(0, b[routing.rows].ty.shape[0].clone());
    match (&node.kind, &node.args[..]) {
        (Kind::Gather(picks), &[sorted, slots]) if *picks == [Pick::Index, Pick::Axis(1)] => {
            let own_slot = Element { node: routing.slots, index: frame.indices()[..1].to_vec() };
            let is_sorted_alike = b.core.peel(at.of(slots), Casts::None) == own_slot && !at.index[1].uses(row);
            let view = View::new(sorted_frame, |index| vec![index[0].clone(), at.index[1].at(&index)]);
            is_sorted_alike.then(|| b.view(sorted, view)).transpose()
        }
        (Kind::Map(func), args) if *func != Func::Copy && maps > 0 => {
            let found = args.iter().map(|&arg| in_sorted_order(b, at.of(arg), frame, routing, maps - 1));
            let found = found.collect::<Result<Vec<_>>>()?;
            if found.iter().all(Option::is_none) {
                return Ok(None);
            }
            let mut sorted = Vec::new();
            for (found, &arg) in found.into_iter().zip(args) {
                let other = b.core.peel(at.of(arg), Casts::None);
                let view = |shape: &Shape| View::new(shape.clone(), |index| other.at(&index).index);
                sorted.push(match found {
                    Some(found) => found,
                    None if !b.core.varies(&other, 0) => b.view(other.node, view(&sorted_frame))?,
                    None => b.view(other.node, view(frame)).and_then(|by_row| take(b, by_row, routing.rows))?,
                });
            }
            b.core.add(node.kind.clone(), &sorted, node.origin).map(Some)
        }
        _ => Ok(None),
    }
}

/// Finds the one index by which an element depends on the `batch` variables.
struct Chooser<'a> {
    core: &'a Core,
    batch: BTreeSet<Var>,
    seen: BTreeSet<Element>,
    /// Each with the length of the axis that it picks from.
    choices: BTreeSet<(Element, Size)>,
}

impl<'a> Chooser<'a> {
    fn new(core: &'a Core, batch: BTreeSet<Var>) -> Chooser<'a> {
        Chooser { core, batch, seen: BTreeSet::new(), choices: BTreeSet::new() }
    }

    fn only_choice(mut self, at: Element) -> Option<(Element, Size)> {
        self.visit(at)?;
        self.choices.pop_first().filter(|_| self.choices.is_empty())
    }

    /// Gives up if `at` depends on the batch in another way.
    fn visit(&mut self, at: Element) -> Option<()> {
        let core = self.core;
        let at = core.peel(at, Casts::None);
        if !self.seen.insert(at.clone()) {
            return Some(());
        }
        (self.seen.len() <= MAX_VISITS).then_some(())?;
        let is_shared = |size: &Size| size.vars().is_disjoint(&self.batch);
        let node = &core[at.node];
        match (&node.kind, &node.args[..]) {
            (Kind::Fill(..), _) => Some(()),
            (Kind::Iota(value, _), _) => is_shared(&value.at(&at.index)).then_some(()),
            (Kind::Gather(picks), &[table, index]) if matches!(&core[index].kind, Kind::View(view) if view.broadcasts()) =>
            {
                let is_straight =
                    picks.iter().all(|pick| !matches!(pick, Pick::Axis(axis) if !is_shared(&at.index[*axis])));
                let experts = core[table].ty.shape[picks.iter().position(|pick| *pick == Pick::Index)?].clone();
                self.choices.insert((core.peel(at.of(index), Casts::None), experts));
                is_straight.then_some(())
            }
            (Kind::Gather(picks), [_, indices @ ..]) if picks.len() == indices.len() => {
                indices.iter().try_for_each(|&index| self.visit(at.of(index)))
            }
            (Kind::Concat(axis), args) if is_shared(&at.index[*axis]) => {
                args.iter().try_for_each(|&arg| self.visit(at.of(arg)))
            }
            (Kind::Map(_), args) => args.iter().try_for_each(|&arg| self.visit(at.of(arg))),
            _ => at.index.iter().all(is_shared).then_some(()),
        }
    }
}
