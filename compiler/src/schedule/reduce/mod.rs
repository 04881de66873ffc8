//! Schedules reductions: a team of threads to a row, and several blocks to a row if there are too few to fill the GPU.

use std::collections::BTreeSet;
use std::sync::Arc;

mod tiling;

use self::tiling::THREADS;
use super::{Builder, COLUMN, Direction, ELEMENT, Hold, Job, PART, ROW, Reduction, Skeleton, Task, Tiling, WARP};
use crate::fuse::{Domain, Level, Member};
use crate::ir::{Kind, NodeId, Type};
use crate::lower::Place;
use crate::scalar::{Expr, Reducer, Store};
use crate::size::{Shape, Size};

/// A split row leaves each thread at least this many vectors.
const MIN_SPLIT_VECTORS: u32 = 8;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    tiling: Tiling,
    split: bool,
}

pub fn candidates(job: Job<'_>, multiples: &BTreeSet<Arc<str>>) -> Vec<Variant> {
    let mut lowering = job.fused.lowering(job.fusion);
    lowering.assume_multiples(multiples, job.analysis.vector_width);
    let (rows, columns) = (lowering.size(&job.fusion.domain.rows), lowering.size(&job.fusion.domain.columns));
    let variant = |tiling: Tiling| {
        let (rows, columns) = tiling.extents(&rows, &columns);
        let can_split = !job.analysis.chained && tiling.items.is_none();
        let split = can_split && job.costs.count(&parts(&tiling, &rows, &columns, job)) >= 4.0;
        Variant { tiling: if split { Tiling { hold: Hold::Nowhere, ..tiling } } else { tiling }, split }
    };
    tiling::candidates(job, &rows, &columns).into_iter().map(variant).collect()
}

/// How many blocks should share each row for the GPU to be full.
fn parts(tiling: &Tiling, rows: &Size, columns: &Size, job: Job<'_>) -> Size {
    let wanted = Size::from(job.costs.target.threads() / u64::from(tiling.rows * tiling.team));
    let most = columns.floor_div(&(tiling.team * MIN_SPLIT_VECTORS).into());
    wanted.floor_div(&rows.ceil_div(&tiling.rows.into()).maximum(&Size::ONE)).minimum(&most).maximum(&Size::ONE)
}

pub fn build<'a>(builder: impl Fn() -> Builder<'a>, &Variant { tiling, split }: &Variant) -> Vec<Task> {
    let mut first = builder();
    let (job, Domain { rows, columns }) = (first.job, first.domain());
    let mut grid = Grid::new(tiling, &rows, &columns);
    // Partial results go to scratch tensors, and a second kernel reduces those.
    let (partials, parts, stores) = if job.fusion.column_reductions(&job.fused.core).next().is_some() {
        let teams = teams(&tiling, &rows, job);
        let partials =
            Partials { rows: columns, parts: teams.minimum(&rows), direction: Direction::Column, across: true };
        let stores = partials.write_across(&mut first, &mut grid);
        (partials, teams, stores)
    } else if split {
        let parts = parts(&tiling, &grid.rows, &grid.columns, job);
        let partials = Partials { rows, parts: parts.clone(), direction: tiling.direction, across: false };
        let stores = partials.write(&mut first, &grid);
        (partials, parts, stores)
    } else {
        let stores = first.members(&grid.row, &grid.column);
        return vec![grid.finish(first, Size::ONE, stores)];
    };
    let team = if partials.direction == Direction::Row { THREADS } else { WARP };
    let gather = Grid::new(Tiling::plain(partials.direction, 1, THREADS / team, team), &partials.rows, &partials.parts);
    let mut second = builder();
    let results = partials.read(&mut second, &gather);
    vec![grid.finish(first, parts, stores), gather.finish(second, Size::ONE, results)]
}

/// How many teams take the rows in turn. It is a multiple of the lanes, so all of a team's rows are aligned alike.
fn teams(tiling: &Tiling, rows: &Size, job: Job<'_>) -> Size {
    let resident = job.costs.target.multiprocessors * (tiling.resident / tiling.threads()).max(1) * tiling.rows;
    let unit = Size::from(tiling.rows.max(tiling.vector_width));
    rows.minimum(&resident.into()).ceil_div(&unit) * unit
}

/// A tiling laid over a domain.
struct Grid {
    tiling: Tiling,
    /// The extents of [`ROW`] and [`COLUMN`].
    rows: Size,
    columns: Size,
    /// The element that a thread is at.
    row: Size,
    column: Size,
    length: Size,
    across: Vec<(Reducer, Store)>,
}

impl Grid {
    fn new(tiling: Tiling, all_rows: &Size, all_columns: &Size) -> Grid {
        let (rows, columns) = tiling.extents(all_rows, all_columns);
        let (mut row, mut column) = (Size::index(ROW, &rows), Size::index(COLUMN, &columns));
        let (vector, var, length) = match tiling.direction {
            Direction::Row => (&mut column, COLUMN, all_columns),
            Direction::Column => (&mut row, ROW, all_rows),
        };
        let whole = &*vector * tiling.vector_width + Size::index(ELEMENT, &tiling.vector_width.into());
        *vector = if tiling.ragged { Size::index(var, length) } else { whole };
        Grid { tiling, rows, columns, row, column, length: length.clone(), across: Vec::new() }
    }

    fn finish(self, builder: Builder<'_>, parts: Size, stores: Vec<(Level, Store)>) -> Task {
        let Grid { tiling, rows, columns, length, across, .. } = self;
        let at = |level| stores.iter().filter(|(at, _)| *at == level).map(|(_, store)| store.clone()).collect();
        let blocks = match across.is_empty() {
            true => rows.ceil_div(&tiling.rows.into()) * &parts * tiling.cluster,
            false => parts.floor_div(&tiling.rows.into()),
        };
        let points = &length * if tiling.direction == Direction::Row { &rows } else { &columns };
        let (element_stores, row_stores) = (at(Level::Element), at(Level::Row));
        let reduction = Reduction { tiling, rows, columns, length, parts, element_stores, row_stores, across };
        builder.finish(Skeleton::Reduce(reduction), blocks, tiling.threads(), &points)
    }
}

/// The scratch tensors of reductions that a second kernel finishes, one for each.
struct Partials {
    rows: Size,
    parts: Size,
    direction: Direction,
    /// Whether they are those across the rows, rather than those of a split row.
    across: bool,
}

impl Partials {
    /// The type of a member's partial results and the position of one, laid out for the second kernel to read in runs.
    fn locate(&self, builder: &Builder<'_>, node: NodeId, row: &Size, part: &Size) -> (Type, Size) {
        let shape = Shape::from_iter([&self.rows * &self.parts]);
        let offset = if self.direction == Direction::Row { row * &self.parts + part } else { part * &self.rows + row };
        (Type { dtype: builder.core()[node].ty.dtype.computed_as(), shape }, offset)
    }

    fn reducer(builder: &Builder<'_>, member: &Member) -> Option<Reducer> {
        let Kind::Reduce(reducer, _) = builder.core()[member.node].kind else { return None };
        member.reduces(builder.core()).then_some(reducer)
    }

    /// Lowers every member that is not deferred, and gives `grid` the reductions across the rows.
    fn write_across(&self, builder: &mut Builder<'_>, grid: &mut Grid) -> Vec<(Level, Store)> {
        let (core, mut stores) = (builder.core(), Vec::new());
        for member in &builder.job.fusion.members {
            if !member.is_deferred(core) {
                stores.extend(builder.member(member, &grid.row, &grid.column));
            } else if let Some(reducer) = Partials::reducer(builder, member) {
                let (ty, offset) = self.locate(builder, member.node, &grid.column, &Size::index(PART, &self.parts));
                let index = builder.index(member, &grid.row, &grid.column);
                let element = builder.lowering.read(member.walked(core), &index);
                builder.lowering.computed.insert(member.node);
                grid.across.push((reducer, builder.store(Place::Scratch(member.node, 0), &ty, offset, element)));
            }
        }
        stores
    }

    /// Lowers all that is needed for each element. Rows' other members are lowered only for the elements' sake.
    fn write(&self, builder: &mut Builder<'_>, grid: &Grid) -> Vec<(Level, Store)> {
        let (job, mut stores) = (builder.job, Vec::new());
        let late: Vec<_> = job.fusion.after_reductions(&job.fused.core).map(|member| member.node).collect();
        for member in job.fusion.members.iter().filter(|member| !late.contains(&member.node)) {
            if let Some(reducer) = Partials::reducer(builder, member) {
                let (ty, offset) = self.locate(builder, member.node, &grid.row, &Size::index(PART, &self.parts));
                let index = builder.index(member, &grid.row, &grid.column);
                let element = builder.lowering.read(member.walked(&job.fused.core), &index);
                let partial = builder.lowering.body.add(Expr::Reduce(reducer, element), ty.dtype);
                builder.lowering.computed.insert(member.node);
                stores.push((Level::Row, builder.store(Place::Scratch(member.node, 0), &ty, offset, partial)));
            } else if member.level == Level::Element {
                stores.extend(builder.member(member, &grid.row, &grid.column));
            } else {
                let index = builder.index(member, &grid.row, &grid.column);
                let value = builder.lowering.compute(member.node, &index);
                builder.lowering.define(member.node, value);
            }
        }
        stores
    }

    /// Lowers all that is needed for each row.
    fn read(&self, builder: &mut Builder<'_>, grid: &Grid) -> Vec<(Level, Store)> {
        let mut stores = Vec::new();
        let (row, column) = if self.across { (&Size::ZERO, &grid.row) } else { (&grid.row, &Size::ZERO) };
        for member in builder.job.fusion.members.iter().filter(|member| member.is_transposed == self.across) {
            if let Some(reducer) = Partials::reducer(builder, member) {
                let (ty, offset) = self.locate(builder, member.node, &grid.row, &grid.column);
                let partial = builder.lowering.load(Place::Scratch(member.node, 0), &ty, offset, None);
                let total =
                    builder.lowering.body.add(Expr::Reduce(reducer, partial), builder.core()[member.node].ty.dtype);
                stores.extend(builder.define(member.node, total, grid.row.clone()).map(|store| (Level::Row, store())));
            } else if member.level == Level::Row {
                stores.extend(builder.member(member, row, column));
            }
        }
        stores
    }
}
