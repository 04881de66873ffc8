//! The tiles that a product on the tensor cores can have, and the time that each is likely to take.

use crate::cost::LAUNCH;
use crate::target::Target;

/// What a stage has of each row and column.
pub const LINE_BYTES: u32 = 128;
/// The shared memory in which a warp turns its results into vectors.
pub const STAGING_BYTES: u32 = 8 * 40 * 4;
const SPARE_BYTES: u32 = 1024 + 256;
/// The registers of a thread that multiplies, those that it has where other threads fetch, and those that hold no data.
const REGISTERS: u32 = 232;
const REGISTERS_BESIDE_FETCHERS: u32 = 208;
const ADDRESS_REGISTERS: u32 = 30;
const CLOCK: f64 = 1.7e9;
/// The bytes that one multiprocessor gets from the cache in a cycle.
const FETCH_RATE: f64 = 48.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    /// The groups of four warps that compute.
    pub groups: u32,
    /// Whether they take turns, each with a tile of its own, so that one multiplies while the other does its epilogue.
    pub turns: bool,
    /// The rows of a tile.
    pub rows: u32,
    /// Its columns, in all the products together.
    pub columns: u32,
    /// The blocks of a cluster, which have the same columns and fetch them together.
    pub cluster: u32,
    /// The parts of the inner axis that different blocks sum.
    pub splits: u32,
}

/// What the choice of a tile depends on.
pub struct Facts {
    /// `[batch, m, n, k]`.
    pub extents: [f64; 4],
    pub products: u32,
    /// The steps of the inner axis in a stage.
    pub depth: u32,
    /// The fewest columns that a product can have in a tile.
    pub least_columns: u32,
    /// Whether the copy engine fetches every operand.
    pub is_copied: bool,
    /// The cycles that a block's threads take to fetch a stage's part of one row on the left, and of one column on the right.
    pub line_cycles: [f64; 2],
    /// The instructions that the epilogue has for each result.
    pub epilogue: f64,
}

impl Variant {
    pub fn stage_bytes(&self) -> u32 {
        (self.rows + self.columns) * LINE_BYTES
    }

    /// The blocks that share a multiprocessor.
    pub fn resident(&self, target: &Target) -> u32 {
        if self.groups == 1 && target.shared_bytes / 2 > 2 * self.stage_bytes() + 8 * STAGING_BYTES { 2 } else { 1 }
    }

    pub fn stages(&self, target: &Target) -> u32 {
        let room = target.shared_bytes / self.resident(target) - 2 * SPARE_BYTES - 4 * self.groups * STAGING_BYTES;
        (room / self.stage_bytes()).min(12)
    }

    pub fn shared_bytes(&self, target: &Target) -> u32 {
        self.stages(target) * self.stage_bytes() + 4 * self.groups * STAGING_BYTES + SPARE_BYTES
    }

    /// The runs of 32 columns that an epilogue which reads and writes `tensors` has at once: two, if registers allow.
    pub fn spans(&self, products: u32, tensors: u32, is_copied: bool) -> u32 {
        let sums = self.rows * self.columns / if self.turns { 128 } else { 128 * self.groups };
        let room = if is_copied || self.groups == 1 { REGISTERS } else { REGISTERS_BESIDE_FETCHERS };
        let fits = sums + 32 * products + 13 * tensors + ADDRESS_REGISTERS <= room;
        if fits { (self.columns / products / 32).min(2) } else { 1 }
    }

    pub fn seconds(&self, facts: &Facts, target: &Target) -> f64 {
        let ([batch, m, n, k], [rows, columns, cluster, splits]) =
            (facts.extents, [self.rows, self.columns, self.cluster, self.splits].map(f64::from));
        let products = f64::from(facts.products);
        let tiles = batch * (m / rows / cluster).ceil() * cluster * (n * products / columns).ceil() * splits;
        let waves = (tiles / f64::from(target.multiprocessors)).ceil();
        // Shared memory is the bound. It moves a line in a cycle: each once to fill a stage, and again for every 64 rows.
        let multiply = rows + columns + rows / 64.0 * (64.0 + columns);
        let fetchers = if waves > 1.0 { f64::from(self.resident(target)) } else { 1.0 };
        let fetch = (rows + columns / cluster) * f64::from(LINE_BYTES) / FETCH_RATE;
        let fetch = fetch.max((rows * facts.line_cycles[0] + columns * facts.line_cycles[1]) / fetchers);
        let main = (k / splits / f64::from(facts.depth)).ceil() * (multiply.max(fetch) + 0.15 * multiply.min(fetch));
        let instructions = if self.splits > 1 { 4.0 } else { 4.0 + facts.epilogue / products };
        let last = match self.turns || self.groups == 1 {
            true => 600.0 + rows * columns * instructions / 64.0,
            false => 1500.0 + rows * columns * instructions / 56.0,
        };
        let cycles = match self.turns || self.groups == 1 {
            true => main + last + (waves - 1.0) * main.max((main + last) / 2.0),
            false => waves * (main + last),
        };
        let summing = 2.5 * LAUNCH + 8.0 * splits * batch * m * n * products / target.bandwidth;
        cycles / CLOCK + if self.splits > 1 { summing } else { 0.0 }
    }
}

/// The best few variants, by how far each is likely to fall behind the quickest, on average over `likely_rows`.
pub fn candidates(facts: &Facts, likely_rows: &[f64], target: &Target) -> Vec<Variant> {
    let mut tiles = vec![(1, false, 128, 128), (1, false, 128, 64), (1, false, 64, 128), (1, false, 64, 64)];
    tiles.extend([(1, false, 64, 32), (1, false, 64, 192), (1, false, 64, 256)]);
    if target.arch == 90 {
        tiles = vec![
            (2, false, 128, 256),
            (2, false, 128, 128),
            (2, true, 128, 128),
            (2, true, 128, 64),
            (2, true, 64, 256),
        ];
        tiles.extend([
            (2, true, 64, 128),
            (2, true, 64, 64),
            (1, false, 64, 64),
            (1, false, 64, 32),
            (2, false, 128, 192),
        ]);
    }
    let mut all = Vec::new();
    for (groups, turns, rows, columns) in tiles {
        let variant = |(cluster, splits)| Variant { groups, turns, rows, columns, cluster, splits };
        let pairs = target.arch == 90 && facts.is_copied && groups == 2 && facts.extents[1] > f64::from(rows);
        let splits = [1, 2, 4, 8, 16, 32, 64]
            .into_iter()
            .filter(|&splits| splits == 1 || facts.extents[3] >= f64::from(splits * 4 * facts.depth));
        let ways = splits.map(|splits| (1, splits)).chain(pairs.then_some((2, 1)));
        let fits = |it: &Variant| columns % (facts.products * facts.least_columns) == 0 && it.stages(target) >= 2;
        all.extend(ways.map(variant).filter(fits));
    }
    let mut lags = vec![0.0; all.len()];
    for &m in likely_rows {
        let [batch, _, n, k] = facts.extents;
        let facts = Facts { extents: [batch, m, n, k], ..*facts };
        let seconds = Vec::from_iter(all.iter().map(|it| it.seconds(&facts, target)));
        let least = seconds.iter().copied().fold(f64::INFINITY, f64::min);
        lags.iter_mut().zip(seconds).for_each(|(lag, seconds)| *lag += seconds / least);
    }
    let mut ranked = Vec::from_iter(lags.into_iter().zip(all));
    ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
    ranked.into_iter().take(6).map(|(_, variant)| variant).collect()
}
