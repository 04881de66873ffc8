//! Some consecutive rows of each node of a chain, computed from the same rows of its arguments.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use crate::ir::{Core, Kind, Node, NodeId, Pick, View};
use crate::scalar::Reducer;
use crate::size::{Shape, Size};

/// The adjacent axes of a tensor that count the rows, as the first two of `[batch, time, classes]` do. A piece has one in their place.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct RowAxes(Range<usize>);

impl RowAxes {
    pub fn only(axis: usize) -> RowAxes {
        RowAxes(axis..axis + 1)
    }

    /// The fewest axes of `shape` that have these many `rows`, and put the element at `index` in this `row`.
    pub fn find(shape: &Shape, index: &[Size], rows: &Size, row: &Size) -> Option<RowAxes> {
        let of_length = |length: usize| (0..=shape.len() - length).map(move |first| RowAxes(first..first + length));
        (1..=shape.len()).flat_map(of_length).find(|axes| axes.rows(shape) == *rows && axes.row(shape, index) == *row)
    }

    pub fn first(&self) -> usize {
        self.0.start
    }

    /// The row of the element at `index`.
    pub fn row(&self, shape: &Shape, index: &[Size]) -> Size {
        self.extents(shape).flatten(&index[self.0.clone()])
    }

    fn rows(&self, shape: &Shape) -> Size {
        self.extents(shape).elements()
    }

    fn extents(&self, shape: &Shape) -> Shape {
        shape[self.0.clone()].into()
    }

    /// `all`, which has an item for each axis, with `one` in the place of these.
    fn merged<T: Clone>(&self, all: &[T], one: T) -> Vec<T> {
        [&all[..self.0.start], &[one], &all[self.0.end..]].concat()
    }

    /// Where `axis`, which is not one of these, is in a piece.
    fn moved(&self, axis: usize) -> usize {
        if axis < self.0.start { axis } else { axis + 1 - self.0.len() }
    }
}

pub fn can_be_cut(node: &Node) -> bool {
    match node.kind {
        Kind::Matmul(_) => node.ty.shape.len() == 2,
        Kind::Map(_) | Kind::View(_) | Kind::Reduce(..) | Kind::Gather(_) => true,
        _ => false,
    }
}

/// Adds one piece to a graph. Its methods give `None` if that would take all the rows of something that exists only in pieces.
pub struct Piece<'a> {
    old: &'a Core,
    pub new: &'a mut Core,
    /// The counterparts of the nodes that do not depend on the chain.
    wholes: &'a [Option<NodeId>],
    members: &'a BTreeSet<NodeId>,
    start: Size,
    rows: Size,
    added: HashMap<(NodeId, RowAxes), NodeId>,
}

impl<'a> Piece<'a> {
    pub fn new(
        old: &'a Core,
        new: &'a mut Core,
        wholes: &'a [Option<NodeId>],
        members: &'a BTreeSet<NodeId>,
        start: Size,
        rows: Size,
    ) -> Piece<'a> {
        Piece { old, new, wholes, members, start, rows, added: HashMap::new() }
    }

    /// Its rows of `id`, which lie along `axes`.
    pub fn of(&mut self, id: NodeId, axes: &RowAxes) -> Option<NodeId> {
        if let Some(&added) = self.added.get(&(id, axes.clone())) {
            return Some(added);
        }
        let node = &self.old[id];
        let (kind, args) = match &node.kind {
            _ if !self.members.contains(&id) => {
                (Kind::View(self.slice(&node.ty.shape, axes)), vec![self.wholes[id.index()]?])
            }
            Kind::Map(_) => (node.kind.clone(), self.of_each(&node.args, axes)?),
            Kind::View(view) => self.view(view, node.args[0], axes)?,
            Kind::Reduce(reducer, reduced) => {
                let kept = (0..).filter(|axis| !reduced.contains(axis)).skip(axes.first()).take(axes.0.len());
                let inner = adjacent(&Vec::from_iter(kept))?;
                let reduced = reduced.iter().map(|&axis| inner.moved(axis)).collect();
                (Kind::Reduce(*reducer, reduced), vec![self.of(node.args[0], &inner)?])
            }
            Kind::Matmul(_) if can_be_cut(node) && axes.0.len() == 1 => {
                let side = axes.first();
                let mut operands = vec![self.wholes[node.args[1 - side].index()]?; 2];
                operands[side] = self.of(node.args[side], axes)?;
                (node.kind.clone(), operands)
            }
            Kind::Gather(picks) => {
                let picked = axes.0.clone().map(|axis| picks.iter().position(|&pick| pick == Pick::Axis(axis)));
                let of_table = adjacent(&picked.collect::<Option<Vec<_>>>()?)?;
                let moved =
                    |pick: &Pick| if let Pick::Axis(axis) = *pick { Pick::Axis(axes.moved(axis)) } else { *pick };
                let picks = of_table.merged(picks, Pick::Index);
                let mut picks = Vec::from_iter(picks.iter().map(moved));
                picks[of_table.first()] = Pick::Axis(axes.first());
                let table = self.of(node.args[0], &of_table)?;
                (Kind::Gather(picks), [vec![table], self.of_each(&node.args[1..], axes)?].concat())
            }
            _ => return None,
        };
        let added = self.new.add(kind, &args, node.origin).ok()?;
        self.added.insert((id, axes.clone()), added);
        Some(added)
    }

    /// What its rows add to `total`, in the dtype that they are summed in. `axes` has those of one argument at least.
    pub fn share_of(&mut self, total: NodeId, axes: &BTreeMap<NodeId, RowAxes>) -> Option<NodeId> {
        let node = &self.old[total];
        let (side, axes) = node.args.iter().enumerate().find_map(|(side, arg)| Some((side, axes.get(arg)?)))?;
        let wide = node.ty.dtype.computed_as();
        let (kind, args) = match &node.kind {
            Kind::Matmul(_) if can_be_cut(node) && *axes == RowAxes::only(1 - side) => {
                let left = self.of(node.args[0], &RowAxes::only(1))?;
                (Kind::Matmul(wide), vec![left, self.of(node.args[1], &RowAxes::only(0))?])
            }
            Kind::Reduce(Reducer::Sum, reduced) if axes.0.clone().all(|axis| reduced.contains(&axis)) => {
                let others = reduced.iter().filter(|axis| !axes.0.contains(axis)).map(|&axis| axes.moved(axis));
                let reduced = BTreeSet::from_iter(others.chain([axes.first()]));
                let terms = self.of(node.args[0], axes)?;
                let terms = self.new.builder(node.origin).cast(terms, wide).ok()?;
                (Kind::Reduce(Reducer::Sum, Vec::from_iter(reduced)), vec![terms])
            }
            _ => return None,
        };
        self.new.add(kind, &args, node.origin).ok()
    }

    /// `result` in memory. Were it computed where it is read, the piece's intermediates would have to last until then.
    pub fn stored(&mut self, result: NodeId) -> Option<NodeId> {
        let origin = self.new[result].origin;
        if self.new[result].kind.is_matmul() { Some(result) } else { self.new.builder(origin).copy(result).ok() }
    }

    fn of_each(&mut self, nodes: &[NodeId], axes: &RowAxes) -> Option<Vec<NodeId>> {
        nodes.iter().map(|&node| self.of(node, axes)).collect()
    }

    /// The view that takes its rows from a whole tensor.
    fn slice(&self, whole: &Shape, axes: &RowAxes) -> View {
        View::new(axes.merged(whole, self.rows.clone()).into_iter().collect(), |index| {
            let (before, after) = (&index[..axes.first()], &index[axes.first() + 1..]);
            [before, &axes.extents(whole).unflatten(&(&index[axes.first()] + &self.start)), after].concat()
        })
    }

    fn view(&mut self, view: &View, viewed: NodeId, axes: &RowAxes) -> Option<(Kind, Vec<NodeId>)> {
        let mut sliced = self.slice(&view.shape, axes).after(view)?;
        let row = axes.row(&view.shape, &view.shape.indices());
        let inner = RowAxes::find(&self.old[viewed].ty.shape, &view.index, &axes.rows(&view.shape), &row);
        let Some(inner) = inner.filter(|_| self.members.contains(&viewed)) else {
            return Some((Kind::View(sliced), vec![self.wholes[viewed.index()]?]));
        };
        sliced.index = inner.merged(&sliced.index, sliced.shape.indices().swap_remove(axes.first()));
        Some((Kind::View(sliced), vec![self.of(viewed, &inner)?]))
    }
}

fn adjacent(axes: &[usize]) -> Option<RowAxes> {
    let range = *axes.first()?..axes.last()? + 1;
    range.clone().eq(axes.iter().copied()).then_some(RowAxes(range))
}
