//! The tilings of a reduction over a broadcast, such as the n-body sum `force[i] = sum over j of f(x[i], x[j])`.
//!
//! Little is read, so it is bound by arithmetic and is tiled as a matmul is. A thread keeps the values of several rows in
//! registers, as the elements of its vector, and uses each column's values for them all. A block with many rows also
//! stages tiles of the columns in shared memory, where one wide read stands for several loads and never misses.

use super::grid::Grid;
use super::tiling::REGISTER_BUDGET;
use super::{ColumnTile, Direction, ReduceStrategy, THREADS, Tiling, bucketed};
use crate::fuse::Member;
use crate::ir::Kind;
use crate::scalar::{Expr, Reducer};
use crate::schedule::{Builder, COLUMN, ROW};

const MAX_ROWS_PER_THREAD: u32 = 8;
/// About the most instructions in the unrolled loop.
const UNROLLED_INSTRUCTIONS: f64 = 1500.0;
/// The most of its columns that a block stages at a time.
const TILE_BYTES: u32 = 16 << 10;
const TILE_COLUMNS: u32 = 1024;

pub fn candidates(blank: &Builder<'_>) -> Vec<ReduceStrategy> {
    let job = blank.job;
    let domain = blank.domain();
    let rows = bucketed(&domain.rows, job);
    let columns = bucketed(&domain.columns, job);
    let row_values = job.analysis.loads.iter().filter(|load| load.offset.uses(ROW)).count() as u32;
    let copies = (UNROLLED_INSTRUCTIONS / job.analysis.instructions.max(1.0)) as u32;
    let fitting = (REGISTER_BUDGET / row_values.max(1)).min(rows / 8).min(copies);
    let widest = 1 << fitting.clamp(1, MAX_ROWS_PER_THREAD).ilog2();
    let max_unroll = (copies / widest).max(1);

    // Teams are as small as they can be while the grid has `occupancy` of the threads that the GPU holds.
    let strategy = |rows_per_thread: u32, occupancy: f64, unroll: u32| {
        let wanted = occupancy * job.costs.target.threads() as f64 * f64::from(rows_per_thread) / f64::from(rows);
        let team_size = 1 << (wanted as u32).min(columns / 8).clamp(1, THREADS).ilog2();
        let tiling = Tiling {
            is_unaligned: true,
            unroll: Some(unroll.min(max_unroll)),
            resident_threads: Some(if rows_per_thread < widest { 1024 } else { 512 }),
            ..Tiling::plain(Direction::Column, rows_per_thread, THREADS / team_size, team_size)
        };
        ReduceStrategy::new(blank, tiling)
    };
    let mut candidates = Vec::from_iter(with_column_tile(blank, strategy(widest, 0.5, 8), columns));
    // A running maximum rises most often in a thread's first terms, so those threads are fewer.
    let is_online = |member: &Member| matches!(blank.core()[member.node].kind, Kind::Reduce(Reducer::LogSumExp, _));
    if job.fusion.members.iter().any(is_online) && !strategy(widest, 0.5, 4).is_split {
        candidates.push(ReduceStrategy { is_split: false, ..strategy(widest, 0.25, 8) });
    }
    for width in [widest, widest.div_ceil(2)] {
        candidates.extend([
            strategy(width, 0.5, 4),
            strategy(width, 0.5, 8),
            strategy(width, 1.0, 4),
            strategy(width, 1.0, 1),
        ]);
    }
    candidates
}

/// `strategy`, if a block has rows and `columns` enough to share tiles of them. It gets a tile if the kernel allows one.
fn with_column_tile(blank: &Builder<'_>, strategy: ReduceStrategy, columns: u32) -> Option<ReduceStrategy> {
    let column_loads = blank.job.analysis.loads.iter().filter(|load| load.offset.uses(COLUMN));
    let column_bytes = column_loads.map(|load| load.dtype.bytes().max(4) as u32).sum::<u32>().next_power_of_two();
    let columns = (TILE_BYTES / column_bytes).min(TILE_COLUMNS).min(columns.next_power_of_two());
    // Columns of more than one vector make short tiles, whose reads have bank conflicts.
    let min_block_rows = if column_bytes <= 16 { 8 } else { 64 };
    if columns < THREADS || strategy.tiling.block_rows < min_block_rows {
        return None;
    }

    let mut builder = blank.restarted();
    Grid::new(strategy.tiling, &builder.domain()).lower_members(&mut builder);
    let body = &builder.lowering.body;
    let is_of_column_alone = |expr: &Expr| match expr {
        Expr::Load(load) => load.guard.is_none() && load.offset.vars().into_iter().eq([COLUMN]),
        _ => false,
    };
    let loads: Vec<_> = body.iter().filter(|(_, value)| is_of_column_alone(&value.expr)).map(|(id, _)| id).collect();
    // The teams of a split row walk different columns. A check may keep a team from its pass, and so from the barriers.
    let is_allowed = !strategy.is_split && !loads.is_empty() && !body.iter().any(|(_, value)| value.expr.is_check());
    Some(ReduceStrategy { column_tile: is_allowed.then_some(ColumnTile { columns, loads }), ..strategy })
}
