//! Schedules row and column reductions, with the maps before and after them.
//!
//! A team of threads reduces each row: [`tiling`] and [`broadcast`] choose how large it is, and where a row waits that
//! is needed twice. Some fusions need [a second kernel](two_stage) to finish what the teams of the first leave.

mod broadcast;
mod grid;
mod reduction;
mod tiling;
mod two_stage;

pub use reduction::{ColumnTile, ColumnTotal, Direction, Reduction, RowCache, Tiling};

use self::grid::Grid;
use super::{Builder, Job, Task};
use crate::size::Size;

/// The threads of a block, unless a team has more or few teams are wanted.
const THREADS: u32 = 256;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ReduceStrategy {
    tiling: Tiling,
    /// Whether several blocks share each row.
    is_split: bool,
    column_tile: Option<ColumnTile>,
}

impl ReduceStrategy {
    fn new(blank: &Builder<'_>, tiling: Tiling) -> ReduceStrategy {
        ReduceStrategy { tiling, is_split: two_stage::should_split(blank, &tiling), column_tile: None }
    }
}

pub fn candidates(blank: &Builder<'_>) -> Vec<ReduceStrategy> {
    if blank.job.analysis.reduces_broadcast {
        return broadcast::candidates(blank);
    }
    tiling::candidates(blank.job, &blank.domain())
        .into_iter()
        .map(|tiling| ReduceStrategy::new(blank, tiling))
        .collect()
}

pub fn build(mut builder: Builder<'_>, strategy: &ReduceStrategy) -> Vec<Task> {
    let mut grid = Grid::new(strategy.tiling, &builder.domain());
    if builder.job.fusion.column_reductions(builder.core()).next().is_some() {
        return two_stage::build_with_column_totals(builder, grid);
    }
    if strategy.is_split {
        return two_stage::build_split(builder, grid);
    }
    grid.lower_members(&mut builder);
    grid.reduction.column_tile = strategy.column_tile.clone();
    vec![grid.finish(builder)]
}

/// The value of `size`. If it is symbolic that is rounded up, so that nearby sizes share a variant: to 32, 128 or 512,
/// and then to a power of two.
fn bucketed(size: &Size, job: Job<'_>) -> u32 {
    let value = job.costs.count(size).min(f64::from(1 << 28)) as u32;
    let bits = value.max(32).next_power_of_two().ilog2();
    if size.symbols().is_empty() { value } else { 1 << if bits < 9 { bits | 1 } else { bits } }
}
