//! Static memory allocation: gives each live range an offset in the arena, by greedy best fit.
//!
//! Live ranges that may overlap in time interfere, and must not overlap in memory. Each in turn takes the smallest gap
//! that it fits among those that interfere with it, or else goes after them all. In a chain of kernels `a -> b -> c`
//! with results of one size, `a` and `c` get offset 0 and `b` lies after them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::dataflow::{Dataflow, JobId};
use super::liveness::{Definition, LiveRange, definitions, live_ranges};
use super::streams::{Dependency, Timeline};
use super::{Buffer, ValueId};
use crate::error::{Error, Result};

/// An arena within this factor of another size is not worth improving on.
const TOLERANCE: f64 = 1.03;
/// Best fit compares every pair of live ranges, so more than this many are only placed by a linear scan.
const MAX_COMPARED: usize = 8192;

/// Where every value lies.
#[derive(Clone)]
pub struct Arena {
    pub bytes: u64,
    /// The most bytes that are in use at once, which no arena can be smaller than.
    pub live_bytes: u64,
    /// For each value, its buffer: its own, the arena, or an output that will be written over it.
    pub buffers: Vec<Buffer>,
    /// For each value, where it starts. That is 0 outside the arena.
    pub offsets: Vec<u64>,
}

/// When a value may reuse the memory of another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reuse {
    Never,
    /// If the timeline's streams and waits already put every use of the other first.
    WhenOrdered,
    /// Also if those uses should be long over, by the estimated times. The plan is then only right once it waits as
    /// [`Arena::reuse_dependencies`] says.
    WhenLikelyFree,
}

/// Which live ranges are placed first.
#[derive(Clone, Copy)]
enum Heuristic {
    Largest,
    /// By the product of size and lifetime.
    LargestArea,
    LatestEnd,
    EarliestStart,
}

impl Heuristic {
    fn priority(self, range: &LiveRange) -> u128 {
        let lifetime = (range.last_position - range.first_position + 1) as u128;
        match self {
            Heuristic::Largest => range.bytes.into(),
            Heuristic::LargestArea => u128::from(range.bytes) * lifetime,
            Heuristic::LatestEnd => range.last_position as u128,
            Heuristic::EarliestStart => (usize::MAX - range.first_position) as u128,
        }
    }
}

/// Tries each heuristic until one comes close to the lower bound, and keeps the smallest arena.
pub fn pack(flow: &Dataflow<'_>, timeline: &Timeline, reuse: Reuse) -> Result<Arena> {
    let mut buffers = Vec::from_iter(flow.values.iter().map(|value| value.external.unwrap_or(Buffer::Arena)));
    let mut ranges = Vec::new();
    for range in live_ranges(flow, timeline, reuse != Reuse::Never) {
        match range.values.last().and_then(|&last| flow[last].external) {
            Some(output) => range.values.iter().for_each(|value| buffers[value.index()] = output),
            None => ranges.push(range),
        }
    }
    let peak_by_order = peak_bytes(&ranges, |range| range.first_position as f64..range.last_position as f64 + 1.0);
    let live_bytes = peak_by_order.max(peak_bytes(&ranges, |range| range.start..range.end));
    let empty = Arena { bytes: 0, live_bytes, buffers, offsets: vec![0; flow.values.len()] };

    let is_linear_scan = ranges.len() > MAX_COMPARED || reuse == Reuse::Never;
    let pack_by = |heuristic: Heuristic| {
        let mut queue = Vec::from_iter(&ranges);
        queue.sort_by_key(|range| Reverse(heuristic.priority(range)));
        empty.clone().with(&queue, timeline, reuse, is_linear_scan)
    };
    if is_linear_scan {
        return pack_by(Heuristic::EarliestStart);
    }
    let mut best = pack_by(Heuristic::Largest)?;
    for heuristic in [Heuristic::LargestArea, Heuristic::LatestEnd, Heuristic::EarliestStart] {
        if !best.is_about_as_small_as(live_bytes) {
            best = std::cmp::min_by_key(best, pack_by(heuristic)?, |arena| arena.bytes);
        }
    }
    Ok(best)
}

/// A live range at its offset.
struct Placed<'a> {
    offset: u64,
    range: &'a LiveRange,
}

impl Arena {
    pub fn is_about_as_small_as(&self, bytes: u64) -> bool {
        self.bytes as f64 <= bytes as f64 * TOLERANCE
    }

    /// This arena with each of `queue` placed in turn. In a linear scan they come in the order in which they start, so
    /// one that has ended need not be looked at again.
    fn with(mut self, queue: &[&LiveRange], timeline: &Timeline, reuse: Reuse, is_linear_scan: bool) -> Result<Arena> {
        let ends_before = |a: &LiveRange, b: &LiveRange| {
            let is_done = |&user: &JobId| {
                timeline.happens_before(user, b.first_writer)
                    || reuse == Reuse::WhenLikelyFree
                        && timeline.slot(user).end + timeline.cross_stream_latency <= b.start
            };
            a.last_position < b.first_position && (timeline.streams == 1 || a.last_users.iter().all(is_done))
        };
        // Sorted by offset.
        let mut placed: Vec<Placed<'_>> = Vec::new();
        for &range in queue {
            if is_linear_scan && timeline.streams == 1 {
                placed.retain(|other| !ends_before(other.range, range));
            }
            let interferes = |other: &&Placed<'_>| !ends_before(other.range, range) && !ends_before(range, other.range);
            let offset = if reuse == Reuse::Never {
                self.bytes
            } else {
                best_fit(range.bytes, placed.iter().filter(interferes))
            };
            let end = offset
                .checked_add(range.bytes)
                .ok_or_else(|| Error::new("the graph needs more memory than can be addressed"))?;
            self.bytes = self.bytes.max(end);
            range.values.iter().for_each(|value| self.offsets[value.index()] = offset);
            if reuse != Reuse::Never {
                placed.insert(placed.partition_point(|other| other.offset <= offset), Placed { offset, range });
            }
        }
        Ok(self)
    }

    /// The dependencies that make this arena safe on any streams: a job that writes over a value's memory comes after
    /// each user of that value. Of two values in the same memory, the earlier is that which is earlier in `timeline`.
    pub fn reuse_dependencies(&self, flow: &Dataflow<'_>, timeline: &Timeline) -> Vec<Dependency> {
        // The arena as segments, each from its key to the next, with the value that was last written there.
        let mut segments: BTreeMap<u64, Option<ValueId>> = BTreeMap::from([(0, None)]);
        let mut last_in_output = BTreeMap::new();
        let mut dependencies = Vec::new();
        for Definition { value, writer } in definitions(flow, timeline) {
            let overwrite = |old: ValueId| {
                let others = flow[old].users().filter(|&user| user != writer);
                dependencies.extend(others.map(|user| Dependency { before: user, after: writer }));
            };
            let buffer = self.buffers[value.index()];
            if buffer != Buffer::Arena {
                last_in_output.insert(buffer, value).into_iter().for_each(overwrite);
                continue;
            }
            let start = self.offsets[value.index()];
            let end = start + flow[value].bytes;
            for cut in [start, end] {
                segments.insert(cut, segments.range(..=cut).next_back().and_then(|(_, old)| *old));
            }
            segments.extract_if(start..end, |_, _| true).filter_map(|(_, old)| old).for_each(overwrite);
            segments.insert(start, Some(value));
        }
        dependencies
    }
}

/// The offset of the smallest gap among `neighbours` that holds `bytes`, or else their end. They are sorted by offset.
fn best_fit<'a>(bytes: u64, neighbours: impl Iterator<Item = &'a Placed<'a>>) -> u64 {
    let mut end = 0;
    let mut best = None;
    let mut smallest_gap = u64::MAX;
    for neighbour in neighbours {
        let gap = neighbour.offset.saturating_sub(end);
        if (bytes..smallest_gap).contains(&gap) {
            best = Some(end);
            smallest_gap = gap;
        }
        end = end.max(neighbour.offset + neighbour.range.bytes);
    }
    best.unwrap_or(end)
}

/// The most bytes that are live at once, if each of `ranges` lasts for its `lifetime`.
fn peak_bytes(ranges: &[LiveRange], lifetime: impl Fn(&LiveRange) -> std::ops::Range<f64>) -> u64 {
    struct Event {
        time: f64,
        growth: i128,
    }
    let allocations = ranges.iter().map(|range| Event { time: lifetime(range).start, growth: range.bytes.into() });
    let frees = ranges.iter().map(|range| Event { time: lifetime(range).end, growth: -i128::from(range.bytes) });
    let mut events = Vec::from_iter(allocations.chain(frees));
    // What is freed at some time is free for what is allocated then.
    events.sort_by(|a, b| a.time.total_cmp(&b.time).then(a.growth.cmp(&b.growth)));
    let mut live = 0;
    let mut peak = 0;
    for event in events {
        live += event.growth;
        peak = peak.max(live);
    }
    u64::try_from(peak).unwrap_or(u64::MAX)
}
