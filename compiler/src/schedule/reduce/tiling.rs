//! The ways to lay a reduction's threads over its rows and columns.

use crate::schedule::{COLUMN, Direction, Hold, Job, Tiling, WARP};
use crate::size::Size;

pub const THREADS: u32 = 256;
const MAX_THREADS: u32 = 1024;
/// The vectors that a thread should have to load, so that enough are in flight and the team's exchange is amortised.
const VECTORS_PER_THREAD: u32 = 4;
/// The bytes of a row that a thread can hold in registers.
const HELD_BYTES: u32 = 128;
/// The bytes of a row that a block can hold in registers while others beside it load.
const BLOCK_BYTES: u32 = 32 << 10;
/// The shared memory that is left for a team's exchanges.
const RESERVED_BYTES: u32 = 4 << 10;
/// The values that a thread keeps for its own rows in a reduction over a broadcast, or as totals across the rows.
const KEPT_VALUES: u32 = 64;

/// About the most instructions in the loop of a reduction over a broadcast.
const UNROLLED_INSTRUCTIONS: f64 = 1500.0;
/// The most of its columns that a block shares at a time.
const TILE_BYTES: u32 = 16 << 10;
const TILE_COLUMNS: u32 = 1024;

impl Tiling {
    /// Teams of `team` threads, `rows` of them to a block, and nothing else.
    pub(super) fn plain(direction: Direction, vector_width: u32, rows: u32, team: u32) -> Tiling {
        Tiling {
            direction,
            vector_width,
            rows,
            team,
            cluster: 1,
            items: None,
            hold: Hold::Nowhere,
            ragged: false,
            unroll: 0,
            resident: 0,
        }
    }

    /// The extents of `ROW` and `COLUMN` in a domain of this many elements.
    pub(super) fn extents(&self, rows: &Size, columns: &Size) -> (Size, Size) {
        match self.direction {
            Direction::Row => (rows.clone(), columns.floor_div(&self.vector_width.into())),
            Direction::Column => (rows.ceil_div(&self.vector_width.into()), columns.clone()),
        }
    }
}

/// The tilings that suit a fusion, the likeliest to be quickest first. `rows` and `columns` show their known factors.
pub fn candidates(job: Job<'_>, rows: &Size, columns: &Size) -> Vec<Tiling> {
    let (analysis, costs) = (job.analysis, job.costs);
    let totals = job.fusion.column_reductions(&job.fused.core).count() as u32;
    if let Some(values) = analysis.row_values {
        return over_broadcast(job, values as u32, rows, columns);
    }
    let length = if analysis.direction == Direction::Row { columns } else { rows };
    let divides = |vector_width: &u32| {
        *vector_width <= analysis.vector_width && length.exact_div(&(*vector_width).into()).is_some()
    };
    let whole = [8, 4, 2].into_iter().find(divides).unwrap_or(1);
    let is_long = costs.count(length) >= f64::from(WARP * analysis.vector_width);
    let ragged = whole < analysis.vector_width && is_long && analysis.direction == Direction::Row;
    let vector_width = if ragged { analysis.vector_width } else { whole };
    let base = Tiling { ragged, ..Tiling::plain(analysis.direction, vector_width, 1, 1) };
    let (rows, columns) = base.extents(rows, columns);
    let layout = Layout { job, base, vectors: rounded(&columns, job).max(1) };
    match analysis.direction {
        Direction::Column => layout.down_columns(rounded(&rows, job)),
        Direction::Row if totals > 0 => layout.across_rows(totals),
        Direction::Row if analysis.chained => layout.holding_rows(&rows),
        Direction::Row => layout.along_rows(&rows),
    }
}

/// The value of `size`. If it is symbolic that is rounded up, so that nearby sizes share a variant: to 32, 128 or 512,
/// and then to a power of two.
fn rounded(size: &Size, job: Job<'_>) -> u32 {
    let value = job.costs.count(size).min(f64::from(1 << 28)) as u32;
    let bits = value.max(32).next_power_of_two().ilog2();
    if size.symbols().is_empty() { value } else { 1 << if bits < 9 { bits | 1 } else { bits } }
}

fn powers_of_two(least: u32, most: u32) -> impl Iterator<Item = u32> + Clone {
    (0..16).map(|bits| 1 << bits).filter(move |value| (least..=most).contains(value))
}

/// As in a product, a thread keeps the values of several rows in registers, and uses each column's for them all.
fn over_broadcast(job: Job<'_>, row_values: u32, rows: &Size, columns: &Size) -> Vec<Tiling> {
    let most =
        powers_of_two(1, (KEPT_VALUES / row_values.max(1)).min(rounded(rows, job) / 8).clamp(1, 8)).last().unwrap_or(1);
    let most_unrolled = (UNROLLED_INSTRUCTIONS / job.analysis.instructions.max(1.0) / f64::from(most)).max(1.0) as u32;
    let tiling = |vector_width: u32, (scale, unroll): (f64, u32)| {
        let wanted =
            scale * job.costs.target.threads() as f64 / 2.0 * f64::from(vector_width) / f64::from(rounded(rows, job));
        let team = (wanted as u32).min(rounded(columns, job) / 8).clamp(1, THREADS);
        let team = 1 << team.ilog2();
        Tiling {
            ragged: true,
            unroll: unroll.min(most_unrolled),
            resident: if vector_width < most { 1024 } else { 512 },
            ..Tiling::plain(Direction::Column, vector_width, THREADS / team, team)
        }
    };
    let direct = [most, most.div_ceil(2)]
        .into_iter()
        .flat_map(|vector_width| [(1.0, 4), (1.0, 8), (2.0, 4), (2.0, 1)].map(|it| tiling(vector_width, it)));
    tiled(job, tiling(most, (1.0, 8)), columns).into_iter().chain(direct).collect()
}

/// `tiling` with the columns in shared memory, if a block has rows enough to gain by that. One wide read then stands for
/// several loads, and never waits for the cache.
fn tiled(job: Job<'_>, tiling: Tiling, columns: &Size) -> Option<Tiling> {
    let of_columns = job.analysis.loads.iter().filter(|(at, ..)| at.uses(COLUMN));
    let bytes = of_columns.map(|(_, dtype, _)| dtype.bytes().max(4) as u32).sum::<u32>().next_power_of_two();
    let tile = (TILE_BYTES / bytes).min(TILE_COLUMNS).min(rounded(columns, job).next_power_of_two());
    // Columns of more than one vector make short tiles, whose reads meet in the same banks.
    let least_rows = if bytes <= 16 { 8 } else { 64 };
    (tile >= THREADS && tiling.rows >= least_rows).then_some(Tiling { hold: Hold::Tiles(tile), ..tiling })
}

/// What the tilings of one fusion have in common.
struct Layout<'a> {
    job: Job<'a>,
    base: Tiling,
    /// No fewer than the extent of `COLUMN`.
    vectors: u32,
}

impl Layout<'_> {
    /// The team that gives each thread a few vectors.
    fn team(&self) -> u32 {
        self.vectors.div_ceil(VECTORS_PER_THREAD).next_power_of_two()
    }

    /// The same along a row. One of few gets a thread for each vector, since latency is all that counts. That is given up
    /// if the rows and their length are both symbolic, where it would double the variants.
    fn row_team(&self, rows: &Size) -> u32 {
        let is_few = self.job.costs.count(rows) < 2.0 * f64::from(self.job.costs.target.multiprocessors);
        let is_settled = [rows, &self.job.fusion.domain.columns].iter().any(|size| size.symbols().is_empty());
        if is_few && is_settled { self.vectors.next_power_of_two() } else { self.team() }
    }

    fn of_rows(&self, team: u32) -> Tiling {
        let team = team.max(if self.base.ragged { 2 * self.base.vector_width } else { 1 });
        let rows = match team {
            ..WARP => THREADS / team,
            WARP => THREADS / 2 / team,
            _ => 1,
        };
        Tiling { rows, team, ..self.base }
    }

    /// The bytes that a thread of `tiling` has of its row.
    fn bytes(&self, tiling: &Tiling) -> u32 {
        self.vectors.div_ceil(tiling.team).saturating_mul(tiling.vector_width * self.job.analysis.element_bytes as u32)
    }

    /// `tiling` with its row in registers, if it fits.
    fn in_registers(&self, tiling: Tiling) -> Option<Tiling> {
        let items = self.vectors.div_ceil(tiling.team);
        (self.bytes(&tiling) <= HELD_BYTES && items <= 32).then_some(Tiling {
            items: Some(items),
            hold: Hold::Registers,
            ..tiling
        })
    }

    /// `tiling` with its row in shared memory, if it fits.
    fn in_shared(&self, tiling: Tiling) -> Option<Tiling> {
        let bytes = self.bytes(&tiling).saturating_mul(tiling.threads());
        let fits = bytes > 0 && bytes <= self.job.costs.target.shared_bytes - RESERVED_BYTES;
        fits.then_some(Tiling { items: Some(self.vectors.div_ceil(tiling.team)), hold: Hold::Shared(bytes), ..tiling })
    }

    fn down_columns(&self, rows: u32) -> Vec<Tiling> {
        let chained = self.job.analysis.chained;
        let tiling = |across: u32| {
            let team = self.team().min(THREADS / rows.next_power_of_two().min(across));
            let tiling = Tiling { rows: THREADS / team, team, ..self.base };
            self.in_registers(tiling).filter(|_| chained).unwrap_or(tiling)
        };
        if chained { [WARP / 4, WARP / 8, WARP] } else { [WARP, WARP / 4, WARP * 4] }.map(tiling).into()
    }

    fn along_rows(&self, rows: &Size) -> Vec<Tiling> {
        let team = self.row_team(rows).min(THREADS);
        [team, team.div_ceil(2), team * 2].map(|team| self.of_rows(team)).into()
    }

    /// A row that is walked again waits in registers or, if it is long, in shared memory: in a cluster's if two rows would
    /// not fit on a multiprocessor. Failing that it is read again.
    fn holding_rows(&self, rows: &Size) -> Vec<Tiling> {
        let (team, largest) = (self.row_team(rows), self.job.costs.target.architecture().largest_cluster);
        let bytes = self.bytes(&Tiling { team: 1, ..self.base });
        let streamed = self.of_rows(team.min(MAX_THREADS));
        if bytes <= BLOCK_BYTES {
            let teams = [team, team.div_ceil(2), team * 2].map(|team| self.of_rows(team.min(MAX_THREADS)));
            return teams.into_iter().filter_map(|tiling| self.in_registers(tiling)).chain([streamed]).collect();
        }
        let filling =
            (2.0 * f64::from(self.job.costs.target.multiprocessors) / self.job.costs.count(rows).max(1.0)) as u32;
        let shared = self.job.costs.target.shared_bytes / 2 - RESERVED_BYTES;
        let ideal = bytes.div_ceil(shared).max(filling.min(bytes / BLOCK_BYTES)).next_power_of_two().min(largest);
        let blocks = powers_of_two(1, largest).flat_map(|cluster| {
            powers_of_two(THREADS / 2, MAX_THREADS).map(move |threads| Tiling {
                team: threads * cluster,
                cluster,
                ..self.base
            })
        });
        let blocks = blocks.filter(|tiling| tiling.team <= self.vectors);
        let mut held: Vec<_> = blocks.flat_map(|it| [self.in_registers(it), self.in_shared(it)]).flatten().collect();
        held.sort_by_key(|it| (it.cluster < ideal, it.cluster, self.bytes(it).abs_diff(7 * HELD_BYTES / 4)));
        held.into_iter().chain([streamed]).collect()
    }

    /// A thread keeps `totals` for each of its columns, so it has few. A team of one warp needs no barriers.
    fn across_rows(&self, totals: u32) -> Vec<Tiling> {
        let most_items = (KEPT_VALUES / (totals * self.base.vector_width)).max(1);
        let team =
            self.vectors.div_ceil(if self.vectors <= WARP * most_items { most_items } else { most_items.div_ceil(2) });
        let team = team.next_power_of_two().clamp(self.vectors.next_power_of_two().min(WARP), MAX_THREADS / 2);
        let tiling = |(team, resident): (u32, u32)| {
            let tiling = Tiling { resident, ..self.of_rows(team) };
            self.in_registers(tiling).unwrap_or(Tiling { items: Some(self.vectors.div_ceil(tiling.team)), ..tiling })
        };
        [(team, 512), (team * 2, 1024), (team * 2, 768), (team.div_ceil(2), 256), (team, 384)].map(tiling).into()
    }
}
