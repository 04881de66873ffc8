//! The ways to lay the threads of a reduction that is bound by memory over its rows and columns.
//!
//! A team is sized so that each thread has a few vectors to load. A row of 4096 halves is 512 vectors, and so gets a team
//! of 128. Neighbouring sizes are offered too, for tuning to time.

use super::{Direction, RowCache, THREADS, Tiling, bucketed};
use crate::fuse::Domain;
use crate::schedule::{Job, ROW, WARP};
use crate::size::Size;

const MAX_THREADS: u32 = 1024;
/// The vectors that a thread should have to load, so that enough are in flight and the team's exchange is amortised.
const VECTORS_PER_THREAD: u32 = 4;
/// The most of a row that a thread caches in registers.
const THREAD_CACHE_BYTES: u32 = 128;
const THREAD_CACHE_VECTORS: u32 = 32;
/// The bytes of a row that a block can cache in registers while the other blocks of its multiprocessor load.
const BLOCK_CACHE_BYTES: u32 = 32 << 10;
/// The bytes of a longer row that a thread does best with.
const LONG_ROW_THREAD_BYTES: u32 = 224;
/// The shared memory that is left for a team's exchanges.
const EXCHANGE_BYTES: u32 = 4 << 10;
/// The values that a thread may keep throughout: column totals, or the operands of its rows in a broadcast.
pub const REGISTER_BUDGET: u32 = 64;

/// The tilings that suit a fusion, the likeliest to be quickest first. `domain` shows the known factors of its sizes.
pub fn candidates(job: Job<'_>, domain: &Domain) -> Vec<Tiling> {
    let direction = job.analysis.direction;
    let widest = job.analysis.vector_width;
    let length = if direction == Direction::Row { &domain.columns } else { &domain.rows };
    let divides = |&width: &u32| width <= widest && length.exact_div(&width.into()).is_some();
    // A long row is peeled to keep its vectors wide. Anything else makes do with narrower ones.
    let is_long_row = direction == Direction::Row && job.costs.count(length) >= f64::from(WARP * widest);
    // A row that is padded as it is read has a length that says nothing of where the next one starts.
    let starts_aligned = |&width: &u32| {
        let walked = job.analysis.loads.iter().filter(|load| job.fusion.domain.is_walked_by(&load.offset));
        let mut strides = walked.filter_map(|load| load.offset.split_off(ROW)?.1.as_constant());
        direction == Direction::Column
            || is_long_row
            || strides.all(|stride| stride <= 1 || stride % i64::from(width) == 0)
    };
    let aligned_width = [8, 4, 2].into_iter().filter(divides).find(starts_aligned).unwrap_or(1);
    let is_unaligned = is_long_row && aligned_width < widest;
    let vector_width = if is_unaligned { widest } else { aligned_width };

    let base = Tiling { is_unaligned, ..Tiling::plain(direction, vector_width, 1, 1) };
    let Domain { rows, columns } = base.extents(domain);
    let tiler = Tiler { job, base, rows, columns: bucketed(&columns, job).max(1) };
    let column_totals = job.fusion.column_reductions(&job.fused.core).count() as u32;
    match direction {
        Direction::Column => tiler.column_reduction(),
        Direction::Row if column_totals > 0 => tiler.with_column_totals(column_totals),
        Direction::Row if job.analysis.is_multi_pass => tiler.multi_pass_row_reduction(),
        Direction::Row => tiler.row_reduction(),
    }
}

fn powers_of_two(least: u32, most: u32) -> impl Iterator<Item = u32> {
    (least.ilog2()..=most.ilog2()).map(|bits| 1 << bits)
}

/// `team_size`, half of it and twice it.
fn neighbours(team_size: u32) -> [u32; 3] {
    [team_size, team_size.div_ceil(2), team_size * 2]
}

/// What the tilings of one fusion have in common.
struct Tiler<'a> {
    job: Job<'a>,
    base: Tiling,
    /// The extent of `ROW`.
    rows: Size,
    /// No fewer than the extent of `COLUMN`.
    columns: u32,
}

impl Tiler<'_> {
    /// Adjacent threads own adjacent rows. If the columns are needed again, narrow blocks let them fit in registers.
    fn column_reduction(&self) -> Vec<Tiling> {
        let is_multi_pass = self.job.analysis.is_multi_pass;
        let rows = bucketed(&self.rows, self.job).next_power_of_two();
        let tiling = |min_block_rows: u32| {
            let team_size = self.team_size().min(THREADS / rows.min(min_block_rows));
            let tiling = Tiling { block_rows: THREADS / team_size, team_size, ..self.base };
            self.cached_in_registers(tiling).filter(|_| is_multi_pass).unwrap_or(tiling)
        };
        if is_multi_pass { [WARP / 4, WARP / 8, WARP] } else { [WARP, WARP / 4, WARP * 4] }.map(tiling).into()
    }

    fn row_reduction(&self) -> Vec<Tiling> {
        neighbours(self.row_team_size().min(THREADS)).map(|team_size| self.with_teams_of(team_size)).into()
    }

    /// A row that is needed again is cached in registers or, if it is long, in shared memory. It is spread over a cluster
    /// if two rows would not fit on a multiprocessor, or if rows are too few to fill the GPU. The last resort reads it again.
    fn multi_pass_row_reduction(&self) -> Vec<Tiling> {
        let teams = neighbours(self.row_team_size()).map(|team_size| self.with_teams_of(team_size.min(MAX_THREADS)));
        let uncached = teams[0];
        let row_bytes = self.thread_bytes(&self.base);
        if row_bytes <= BLOCK_CACHE_BYTES {
            return teams.into_iter().filter_map(|tiling| self.cached_in_registers(tiling)).chain([uncached]).collect();
        }

        let target = self.job.costs.target;
        let largest_cluster = target.architecture().largest_cluster;
        let to_fit = row_bytes.div_ceil(target.shared_bytes / 2 - EXCHANGE_BYTES);
        let to_fill = (2.0 * f64::from(target.multiprocessors) / self.job.costs.count(&self.rows).max(1.0)) as u32;
        let wanted_cluster =
            to_fit.max(to_fill.min(row_bytes / BLOCK_CACHE_BYTES)).next_power_of_two().min(largest_cluster);

        let mut tilings = Vec::new();
        for cluster_size in powers_of_two(1, largest_cluster) {
            let team_sizes = powers_of_two(THREADS / 2, MAX_THREADS).map(|threads| threads * cluster_size);
            for team_size in team_sizes.filter(|&team_size| team_size <= self.columns) {
                let tiling = Tiling { team_size, cluster_size, ..self.base };
                tilings.extend(self.cached_in_registers(tiling));
                tilings.extend(self.cached_in_shared_memory(tiling));
            }
        }
        tilings.sort_by_key(|tiling| {
            let distance = self.thread_bytes(tiling).abs_diff(LONG_ROW_THREAD_BYTES);
            (tiling.cluster_size < wanted_cluster, tiling.cluster_size, distance)
        });
        tilings.push(uncached);
        tilings
    }

    /// A thread keeps `totals` for each of its columns, so it has few of them. A team of one warp needs no barriers, and
    /// may spend the whole budget to stay one.
    fn with_column_totals(&self, totals: u32) -> Vec<Tiling> {
        let most = (REGISTER_BUDGET / (totals * self.base.vector_width)).max(1);
        let columns_per_thread = if self.columns <= WARP * most { most } else { most.div_ceil(2) };
        let smallest = self.columns.next_power_of_two().min(WARP);
        let team_size = self.columns.div_ceil(columns_per_thread).next_power_of_two().clamp(smallest, MAX_THREADS / 2);
        let tiling = |team_size: u32, resident_threads: u32| {
            let tiling = Tiling { resident_threads: Some(resident_threads), ..self.with_teams_of(team_size) };
            self.cached_in_registers(tiling).unwrap_or(self.with_cache(tiling, RowCache::None))
        };
        vec![
            tiling(team_size, 512),
            tiling(team_size * 2, 1024),
            tiling(team_size * 2, 768),
            tiling(team_size.div_ceil(2), 256),
            tiling(team_size, 384),
        ]
    }

    /// The team that gives each thread a few vectors.
    fn team_size(&self) -> u32 {
        self.columns.div_ceil(VECTORS_PER_THREAD).next_power_of_two()
    }

    /// The same for a row reduction. If rows are few, only latency counts, and each vector gets a thread. That is given up
    /// if the rows and their length are both symbolic, where it would double the variants.
    fn row_team_size(&self) -> u32 {
        let are_few = self.job.costs.count(&self.rows) < f64::from(self.job.per_multiprocessor(2));
        let is_one_fixed = self.rows.symbols().is_empty() || self.job.fusion.domain.columns.symbols().is_empty();
        if are_few && is_one_fixed { self.columns.next_power_of_two() } else { self.team_size() }
    }

    /// A row reduction by teams of `team_size`, or of enough threads for the edges of a peeled row.
    fn with_teams_of(&self, team_size: u32) -> Tiling {
        let team_size = team_size.max(if self.base.is_unaligned { 2 * self.base.vector_width } else { 1 });
        let block_rows = match team_size {
            ..WARP => THREADS / team_size,
            WARP => THREADS / 2 / team_size,
            _ => 1,
        };
        Tiling { block_rows, team_size, ..self.base }
    }

    fn columns_per_thread(&self, tiling: &Tiling) -> u32 {
        self.columns.div_ceil(tiling.team_size)
    }

    /// The bytes that a thread of `tiling` has of its row.
    fn thread_bytes(&self, tiling: &Tiling) -> u32 {
        self.columns_per_thread(tiling).saturating_mul(tiling.vector_width * self.job.analysis.element_bytes as u32)
    }

    /// `tiling` with `row_cache`, and a fixed number of columns to a thread.
    fn with_cache(&self, tiling: Tiling, row_cache: RowCache) -> Tiling {
        Tiling { columns_per_thread: Some(self.columns_per_thread(&tiling)), row_cache, ..tiling }
    }

    fn cached_in_registers(&self, tiling: Tiling) -> Option<Tiling> {
        let fits = self.thread_bytes(&tiling) <= THREAD_CACHE_BYTES
            && self.columns_per_thread(&tiling) <= THREAD_CACHE_VECTORS;
        fits.then(|| self.with_cache(tiling, RowCache::Registers))
    }

    fn cached_in_shared_memory(&self, tiling: Tiling) -> Option<Tiling> {
        let bytes = self.thread_bytes(&tiling).saturating_mul(tiling.threads());
        let fits = (1..=self.job.costs.target.shared_bytes - EXCHANGE_BYTES).contains(&bytes);
        fits.then(|| self.with_cache(tiling, RowCache::Shared(bytes)))
    }
}
