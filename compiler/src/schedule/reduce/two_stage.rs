//! Reductions in two kernels. The first leaves partial results in scratch tensors, and the second reduces those in a
//! fixed order, so no atomics are needed and every run gives the same bits.
//!
//! - **A split reduction** has too few rows to fill the GPU, as the sum of a long vector has. Several blocks share each
//!   row, and each leaves a partial result for it.
//! - **Column totals** come from a fusion that reduces both ways, as the gradient of a layer norm does. Teams take the
//!   rows in turn, and each leaves a partial result for every column.

use super::grid::Grid;
use super::{ColumnTotal, Direction, THREADS, Tiling};
use crate::fuse::{Domain, Level, Member};
use crate::ir::{Kind, Type};
use crate::lower::Place;
use crate::scalar::{Expr, Reducer, Store, ValueId};
use crate::schedule::{Builder, PART, Task, WARP};
use crate::size::{Shape, Size};

/// A split row leaves each thread at least this many vectors.
const MIN_VECTORS_PER_THREAD: u32 = 8;
/// Or this many, where that would leave fewer than [`FEW_BLOCKS`] to a multiprocessor. Only latency counts then.
const MIN_VECTORS_IF_FEW: u32 = 2;
const FEW_BLOCKS: u32 = 4;
/// With more parts than this, the second kernel gives each result four warps.
const MANY_PARTS: i64 = 4096;
/// Fewer parts than this are not worth a second kernel.
const MIN_PARTS: f64 = 4.0;

/// Whether several blocks should share each row. They cannot if a later pass needs a row's total.
pub fn should_split(blank: &Builder<'_>, tiling: &Tiling) -> bool {
    let can_split = !blank.job.analysis.is_multi_pass && tiling.columns_per_thread.is_none();
    can_split && blank.job.costs.count(&parts_to_fill_gpu(blank, tiling)) >= MIN_PARTS
}

/// How many blocks should share each row for the GPU to be full.
fn parts_to_fill_gpu(builder: &Builder<'_>, tiling: &Tiling) -> Size {
    parts(builder, tiling, builder.job.costs.target.threads() / u64::from(tiling.threads()), MIN_VECTORS_PER_THREAD)
}

/// How many should share each row to make `wanted_blocks`, as far as each thread keeps `min_vectors`.
fn parts(builder: &Builder<'_>, tiling: &Tiling, wanted_blocks: u64, min_vectors: u32) -> Size {
    let Domain { rows, columns } = tiling.extents(&builder.domain());
    let unsplit_blocks = rows.ceil_div(&tiling.block_rows.into()).maximum(&Size::ONE);
    let most = columns.floor_div(&(tiling.team_size * min_vectors).into());
    Size::from(wanted_blocks).floor_div(&unsplit_blocks).minimum(&most).maximum(&Size::ONE)
}

pub fn build_split(mut builder: Builder<'_>, mut grid: Grid) -> Vec<Task> {
    let fusion = builder.job.fusion;
    let tiling = grid.reduction.tiling;
    grid.reduction.parts = parts_to_fill_gpu(&builder, &tiling);
    if tiling.direction == Direction::Row {
        let few = u64::from(builder.job.per_multiprocessor(FEW_BLOCKS));
        grid.reduction.parts = grid.reduction.parts.maximum(&parts(&builder, &tiling, few, MIN_VECTORS_IF_FEW));
    }
    let partials = Partials {
        domain: Domain { rows: builder.domain().rows, columns: grid.reduction.parts.clone() },
        direction: tiling.direction,
        are_column_totals: false,
    };

    let deferred: Vec<_> = fusion.after_reductions(builder.core()).map(|member| member.node).collect();
    for member in fusion.members.iter().filter(|member| !deferred.contains(&member.node)) {
        if let Some(reducer) = reducer_of(&builder, member) {
            let term = lower_term(&mut builder, member, &grid);
            let dtype = builder.core()[member.node].ty.dtype.computed_as();
            let partial = builder.lowering.body.add(Expr::Reduce(reducer, term), dtype);
            grid.reduction.row_stores.push(partials.store(&mut builder, member, &grid.row, partial));
        } else if member.level == Level::Element {
            grid.lower(&mut builder, member);
        } else {
            // The elements may need a row's value, but it is the second kernel that stores it.
            let index = builder.index(member, &grid.row, &grid.column);
            let value = builder.lowering.compute(member.node, &index);
            builder.lowering.define(member.node, value);
        }
    }
    let second = partials.reduce(builder.restarted());
    vec![grid.finish(builder), second]
}

pub fn build_with_column_totals(mut builder: Builder<'_>, mut grid: Grid) -> Vec<Task> {
    let Domain { rows, columns } = builder.domain();
    let tiling = grid.reduction.tiling;
    // The teams are a multiple of the vector width, so that all of one team's rows are aligned alike.
    let resident_teams = builder.job.per_multiprocessor(tiling.resident_blocks().max(1) * tiling.block_rows);
    let unit = Size::from(tiling.block_rows.max(tiling.vector_width));
    grid.reduction.parts = rows.minimum(&resident_teams.into()).ceil_div(&unit) * unit;
    let partials = Partials {
        domain: Domain { rows: columns, columns: grid.reduction.parts.minimum(&rows) },
        direction: Direction::Column,
        are_column_totals: true,
    };

    for member in &builder.job.fusion.members {
        if !member.is_deferred(builder.core()) {
            grid.lower(&mut builder, member);
        } else if let Some(reducer) = reducer_of(&builder, member) {
            let term = lower_term(&mut builder, member, &grid);
            let store = partials.store(&mut builder, member, &grid.column, term);
            grid.reduction.column_totals.push(ColumnTotal { reducer, store });
        }
    }
    let second = partials.reduce(builder.restarted());
    vec![grid.finish(builder), second]
}

fn reducer_of(builder: &Builder<'_>, member: &Member) -> Option<Reducer> {
    let Kind::Reduce(reducer, _) = builder.core()[member.node].kind else { return None };
    member.reduces(builder.core()).then_some(reducer)
}

/// What the reduction `member` takes in at a thread's element.
fn lower_term(builder: &mut Builder<'_>, member: &Member, grid: &Grid) -> ValueId {
    builder.lowering.computed.insert(member.node);
    let index = builder.index(member, &grid.row, &grid.column);
    builder.lowering.read(member.walked(builder.core()), &index)
}

/// The scratch tensors between the two kernels, one for each reduction.
struct Partials {
    /// The second kernel's domain, which has a row for each result and a column for each of its parts.
    domain: Domain,
    /// The second kernel's direction, which is the way that the tensors run.
    direction: Direction,
    are_column_totals: bool,
}

impl Partials {
    fn ty(&self, builder: &Builder<'_>, member: &Member) -> Type {
        let shape = Shape::from_iter([&self.domain.rows * &self.domain.columns]);
        Type { dtype: builder.core()[member.node].ty.dtype.computed_as(), shape }
    }

    fn offset(&self, result: &Size, part: &Size) -> Size {
        match self.direction {
            Direction::Row => result * &self.domain.columns + part,
            Direction::Column => part * &self.domain.rows + result,
        }
    }

    /// The write of `value` as part [`PART`] of `member`'s `result`.
    fn store(&self, builder: &mut Builder<'_>, member: &Member, result: &Size, value: ValueId) -> Store {
        let offset = self.offset(result, &Size::index(PART, &self.domain.columns));
        builder.store(Place::Scratch(member.node, 0), &self.ty(builder, member), offset, value)
    }

    /// The second kernel, which finishes the reductions and computes all that is needed for each of their results.
    fn reduce(&self, mut builder: Builder<'_>) -> Task {
        let (block_rows, team_size) = match self.direction {
            Direction::Row => (1, THREADS),
            Direction::Column if self.domain.columns.as_constant() > Some(MANY_PARTS) => (THREADS / WARP, 4 * WARP),
            Direction::Column => (THREADS / WARP, WARP),
        };
        let mut grid = Grid::new(Tiling::plain(self.direction, 1, block_rows, team_size), &self.domain);
        for member in builder.job.fusion.members.iter().filter(|member| member.is_transposed == self.are_column_totals)
        {
            let store = if let Some(reducer) = reducer_of(&builder, member) {
                let ty = self.ty(&builder, member);
                let offset = self.offset(&grid.row, &grid.column);
                let partial = builder.lowering.load(Place::Scratch(member.node, 0), &ty, offset, None);
                let dtype = builder.core()[member.node].ty.dtype;
                let total = builder.lowering.body.add(Expr::Reduce(reducer, partial), dtype);
                builder.define(member.node, total, grid.row.clone())
            } else if member.level == Level::Element {
                None
            } else if self.are_column_totals {
                builder.member(member, &Size::ZERO, &grid.row)
            } else {
                builder.member(member, &grid.row, &Size::ZERO)
            };
            grid.reduction.row_stores.extend(store);
        }
        grid.finish(builder)
    }
}
