//! What the scheduler decides about the kernel of a reduction, and the emitter follows.
//!
//! The domain has rows and columns, and a row is reduced over its columns by a *team* of threads. Vectors run along
//! whichever of the two is adjacent in memory, and that one is counted in vectors.

use std::collections::BTreeSet;

use crate::scalar::{Body, Expr, Reducer, Store, ValueId};
use crate::size::Size;

/// Which way the elements that are adjacent in memory run, and with them the vectors and the lanes of a warp.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// Along what is reduced: a row reduction, such as the sum of each row of a row-major matrix.
    Row,
    /// Across what is reduced: a column reduction, such as the sum of each column of one.
    Column,
}

/// How the threads of a block are laid over rows and columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The way that the vectors run.
    pub direction: Direction,
    /// The extent of [`ELEMENT`](crate::schedule::ELEMENT).
    pub vector_width: u32,
    /// Whether the vector width may not divide the axis that the vectors run along. The body is then written for single
    /// elements. A row is peeled: what lies before its first aligned vector and after its last gets a thread for each
    /// element. In a column reduction, the spare elements of the last vector repeat the last row.
    pub is_unaligned: bool,
    /// The rows of a block, a power of two.
    pub block_rows: u32,
    /// The threads that share a row, a power of two.
    pub team_size: u32,
    /// The blocks of a cluster that those threads are divided among.
    pub cluster_size: u32,
    /// The most columns that a thread has, if that is fixed.
    pub columns_per_thread: Option<u32>,
    /// Where a row waits between passes.
    pub row_cache: RowCache,
    /// How many columns a thread loads before it uses the first, unless that is left to the size of the body.
    pub unroll: Option<u32>,
    /// How many threads must fit on a multiprocessor at once, which limits their registers.
    pub resident_threads: Option<u32>,
}

/// Where a row waits between the passes of a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RowCache {
    /// Nowhere: it is read again.
    None,
    /// In registers.
    Registers,
    /// In this many bytes of shared memory for each block.
    Shared(u32),
}

/// Values that every row reads for a column, and that a block therefore stages in shared memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ColumnTile {
    /// How many columns are staged at a time.
    pub columns: u32,
    /// The loads of one column.
    pub loads: Vec<ValueId>,
}

/// Passes over the columns of each row. A reduction's result can be used from the next pass on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reduction {
    /// The layout of a block.
    pub tiling: Tiling,
    /// What a block stages of the columns.
    pub column_tile: Option<ColumnTile>,
    /// The extent of [`ROW`](crate::schedule::ROW).
    pub rows: Size,
    /// The extent of [`COLUMN`](crate::schedule::COLUMN).
    pub columns: Size,
    /// The elements along the axis that the vectors run along.
    pub length: Size,
    /// The extent of [`PART`](crate::schedule::PART): how many blocks share a row, each reducing its own columns. If
    /// there are column totals it is the number of teams instead, and they take the rows in turn.
    pub parts: Size,
    /// What is written for each row and column, in the last pass.
    pub element_stores: Vec<Store>,
    /// What is written for each row, at the end.
    pub row_stores: Vec<Store>,
    /// What is reduced over the rows, in the last pass.
    pub column_totals: Vec<ColumnTotal>,
}

/// A value that a thread combines over all its team's rows, for each of its columns, and then stores.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ColumnTotal {
    /// How it is combined.
    pub reducer: Reducer,
    /// The value, and where its total goes.
    pub store: Store,
}

impl Tiling {
    /// Teams of `team_size` threads, `block_rows` of them to a block, and nothing else.
    pub(super) fn plain(direction: Direction, vector_width: u32, block_rows: u32, team_size: u32) -> Tiling {
        Tiling {
            direction,
            vector_width,
            is_unaligned: false,
            block_rows,
            team_size,
            cluster_size: 1,
            columns_per_thread: None,
            row_cache: RowCache::None,
            unroll: None,
            resident_threads: None,
        }
    }

    /// The threads in a block.
    pub fn threads(&self) -> u32 {
        self.block_rows * self.team_size / self.cluster_size
    }

    /// How many blocks must fit on a multiprocessor at once, or 0 for no limit.
    pub fn resident_blocks(&self) -> u32 {
        self.resident_threads.unwrap_or(0) / self.threads()
    }

    /// The dynamic shared memory of a block, in bytes.
    pub fn shared_bytes(&self) -> u32 {
        if let RowCache::Shared(bytes) = self.row_cache { bytes } else { 0 }
    }
}

impl Reduction {
    /// The stores whose values the last pass computes for each row and column.
    pub fn last_pass_stores(&self) -> impl Iterator<Item = &Store> {
        self.element_stores.iter().chain(self.column_totals.iter().map(|total| &total.store))
    }

    pub(in crate::schedule) fn stores_that_may_overwrite(&self, slot: usize, body: &Body) -> Vec<&Store> {
        // The values that all of a team computes in its passes.
        let mut in_passes: BTreeSet<_> = self.last_pass_stores().map(|store| store.value).collect();
        for (id, value) in body.iter().rev() {
            if in_passes.contains(&id) || matches!(value.expr, Expr::Reduce(..)) {
                in_passes.extend(value.expr.operands());
            }
        }
        // What no pass needs is read only by the thread that writes the row's results.
        let loads_slot = |id: ValueId| matches!(&body[id].expr, Expr::Load(load) if load.slot == slot);
        let has_one_reader = self.parts == 1 && !in_passes.into_iter().any(loads_slot);
        self.element_stores.iter().chain(self.row_stores.iter().filter(|_| has_one_reader)).collect()
    }

    pub(in crate::schedule) fn sizes(&self) -> Vec<&Size> {
        let offsets = self.last_pass_stores().chain(&self.row_stores).map(|store| &store.offset);
        offsets.chain([&self.rows, &self.columns, &self.length, &self.parts]).collect()
    }

    pub(in crate::schedule) fn positions_mut(&mut self) -> Vec<&mut Size> {
        self.element_stores.iter_mut().chain(&mut self.row_stores).map(|store| &mut store.offset).collect()
    }
}
