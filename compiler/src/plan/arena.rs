//! Gives each value without a buffer of its own a range of the arena.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::flow::{Flow, JobId};
use super::streams::{CROSSING, Timeline};
use super::{Buffer, ValueId};
use crate::error::{Error, Result};

/// Every range starts on a multiple of this, which is what the libraries like best.
pub const ALIGNMENT: u64 = 256;
/// An arena within this factor of the least possible is not worth improving.
pub const SLACK: f64 = 1.03;
/// Packing compares every pair of ranges, so more than this many are simply handed out as they are needed.
const MAX_PACKED: usize = 8192;

pub struct Arena {
    pub bytes: u64,
    /// The most bytes that are in use at once.
    pub live_bytes: u64,
    /// For each value, its buffer: its home, the arena, or an output that will be written over it.
    pub buffers: Vec<Buffer>,
    /// For each value, where it starts. Only those in the arena do not start at 0.
    pub offsets: Vec<u64>,
}

/// When one value may have the memory that another had.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    Never,
    /// If the timeline makes sure that the other is finished with.
    Ordered,
    /// Or if, by the clock, waiting for that should cost nothing. The [handovers](Arena::handovers) must then be made to wait.
    Expected,
}

/// Values that take turns in one range, each written over the one before.
struct Tenancy {
    values: Vec<ValueId>,
    bytes: u64,
    first_writer: JobId,
    /// The jobs that use the last value.
    last_users: Vec<JobId>,
    /// The first and the last step that use it.
    steps: (usize, usize),
    /// When its use should start and end.
    span: (f64, f64),
}

/// Tries a few orders of placing the values, and keeps the one that needs the least memory.
pub fn pack(flow: &Flow<'_>, timeline: &Timeline, sharing: Sharing) -> Result<Arena> {
    let reuse = sharing != Sharing::Never;
    let mut buffers: Vec<_> = flow.values.iter().map(|value| value.home.unwrap_or(Buffer::Arena)).collect();
    let mut tenancies = tenancies(flow, timeline, reuse);
    tenancies.retain(|tenancy| {
        let Some(home) = tenancy.values.last().and_then(|&last| flow[last].home) else { return true };
        tenancy.values.iter().for_each(|value| buffers[value.index()] = home);
        false
    });
    let by_step = peak(&tenancies, |it| (it.steps.0 as f64, it.steps.1 as f64 + 1.0));
    let live_bytes = by_step.max(peak(&tenancies, |it| it.span));

    let priorities: [fn(&Tenancy) -> u128; 4] = [
        |it| it.bytes.into(),
        |it| u128::from(it.bytes) * (it.steps.1 - it.steps.0 + 1) as u128,
        |it| it.steps.1 as u128,
        |it| (usize::MAX - it.steps.0) as u128,
    ];
    let is_long = tenancies.len() > MAX_PACKED || !reuse;
    let mut best: Option<Arena> = None;
    for priority in &priorities[if is_long { 3 } else { 0 }..] {
        let mut queue: Vec<_> = tenancies.iter().collect();
        queue.sort_by_key(|tenancy| Reverse(priority(tenancy)));
        let mut arena = Arena { bytes: 0, live_bytes, buffers: buffers.clone(), offsets: vec![0; flow.values.len()] };
        arena.place(&queue, timeline, sharing, is_long)?;
        best = best.into_iter().chain([arena]).min_by_key(|arena| arena.bytes);
        if best.as_ref().is_some_and(|best| best.bytes as f64 <= live_bytes as f64 * SLACK) {
            break;
        }
    }
    best.ok_or_else(|| Error::internal("no packing was tried"))
}

impl Arena {
    /// Puts each of `queue` into the tightest gap among those that may be alive at the same time. If the queue
    /// `is_in_order` of time, one that has ended is not looked at again.
    fn place(&mut self, queue: &[&Tenancy], timeline: &Timeline, sharing: Sharing, is_in_order: bool) -> Result<()> {
        let reuse = sharing != Sharing::Never;
        let ends_before = |a: &Tenancy, b: &Tenancy| {
            let is_done = |&user: &JobId| {
                let is_long_over = || timeline.slots[timeline.step(user)].span.1 + CROSSING <= b.span.0;
                timeline.precedes(user, b.first_writer) || sharing == Sharing::Expected && is_long_over()
            };
            a.steps.1 < b.steps.0 && (timeline.streams == 1 || a.last_users.iter().all(is_done))
        };
        let mut placed: Vec<(u64, &Tenancy)> = Vec::new();
        for &tenancy in queue {
            if is_in_order && timeline.streams == 1 {
                placed.retain(|(_, other)| !ends_before(other, tenancy));
            }
            let rivals =
                placed.iter().filter(|(_, other)| !ends_before(other, tenancy) && !ends_before(tenancy, other));
            let (mut free, mut tightest) = (if reuse { 0 } else { self.bytes }, None);
            for &(start, rival) in rivals {
                if start.saturating_sub(free) >= tenancy.bytes {
                    tightest = tightest.into_iter().chain([(start - free, free)]).min();
                }
                free = free.max(start + rival.bytes);
            }
            let offset = tightest.map_or(free, |(_, offset)| offset);
            let end = offset
                .checked_add(tenancy.bytes)
                .ok_or_else(|| Error::new("the graph needs more memory than can be addressed"))?;
            self.bytes = self.bytes.max(end);
            tenancy.values.iter().for_each(|value| self.offsets[value.index()] = offset);
            if reuse {
                placed.insert(placed.partition_point(|(start, _)| *start <= offset), (offset, tenancy));
            }
        }
        Ok(())
    }

    /// Pairs of a job that uses a value and the job that next writes over its memory, in the order of `timeline`.
    pub fn handovers(&self, flow: &Flow<'_>, timeline: &Timeline) -> Vec<(JobId, JobId)> {
        // Each run of bytes lasts from its key to the next, and holds a value or has never been used.
        let mut holders: BTreeMap<u64, Option<ValueId>> = BTreeMap::from([(0, None)]);
        let (mut pairs, mut tenants) = (Vec::new(), BTreeMap::new());
        for (writer, new) in births(flow, timeline) {
            let take_over = |old: ValueId| {
                let users = flow[old].readers.iter().chain(&flow[old].writers);
                pairs.extend(users.filter(|&&user| user != writer).map(|&user| (user, writer)));
            };
            let buffer = self.buffers[new.index()];
            if buffer != Buffer::Arena {
                tenants.insert(buffer, new).into_iter().for_each(take_over);
                continue;
            }
            let (start, end) = (self.offsets[new.index()], self.offsets[new.index()] + flow[new].bytes);
            for cut in [start, end] {
                holders.insert(cut, holders.range(..=cut).next_back().and_then(|(_, holder)| *holder));
            }
            let runs: Vec<_> = holders.range(start..end).map(|(&at, _)| at).collect();
            runs.into_iter().filter_map(|at| holders.remove(&at).flatten()).for_each(take_over);
            holders.insert(start, Some(new));
        }
        pairs
    }
}

/// The most bytes held at once, where `span` tells when each tenancy starts and ends.
fn peak(tenancies: &[Tenancy], span: impl Fn(&Tenancy) -> (f64, f64)) -> u64 {
    let changes = |it: &Tenancy| [(span(it).0, i128::from(it.bytes)), (span(it).1, -i128::from(it.bytes))];
    let mut changes: Vec<_> = tenancies.iter().flat_map(changes).collect();
    changes.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
    let (_, most) = changes.iter().fold((0, 0), |(held, most), (_, change)| (held + change, most.max(held + change)));
    u64::try_from(most).unwrap_or(u64::MAX)
}

/// Each value that has no home, or whose home others may use before it, with the job that first writes it, in order.
fn births(flow: &Flow<'_>, timeline: &Timeline) -> impl Iterator<Item = (JobId, ValueId)> {
    let writes = timeline.slots.iter().flat_map(|slot| flow.jobs[slot.job].writes.iter().map(|&new| (slot.job, new)));
    let is_shared = |home: Buffer| flow.lends_outputs && matches!(home, Buffer::Output(_));
    writes.filter(move |&(writer, new)| {
        flow[new].home.is_none_or(is_shared) && flow[new].bytes > 0 && flow[new].writers[0] == writer
    })
}

fn tenancies(flow: &Flow<'_>, timeline: &Timeline, reuse: bool) -> Vec<Tenancy> {
    let mut tenancies: Vec<Tenancy> = Vec::new();
    let mut occupied: Vec<Option<usize>> = vec![None; flow.values.len()];
    for (writer, new) in births(flow, timeline) {
        let (job, value) = (&flow.jobs[writer], &flow[new]);
        let is_spent = |old: &&ValueId| {
            let is_done = |&other: &JobId| other == writer || timeline.precedes(other, writer);
            occupied[old.index()].is_some() && job.may_overwrite(**old, new) && flow[**old].readers.iter().all(is_done)
        };
        // The oldest is likeliest to be a state, such as a residual stream, that ends up in an output.
        let oldest = job.reads.iter().filter(is_spent).min_by_key(|old| occupied[old.index()]);
        let inherited = oldest.filter(|_| reuse).and_then(|old| occupied[old.index()].take());
        let at = inherited.unwrap_or_else(|| {
            let (bytes, steps) = (value.bytes.next_multiple_of(ALIGNMENT), (timeline.step(writer), 0));
            let span = (timeline.slots[steps.0].span.0, 0.0);
            tenancies.push(Tenancy {
                values: Vec::new(),
                bytes,
                first_writer: writer,
                last_users: Vec::new(),
                steps,
                span,
            });
            tenancies.len() - 1
        });
        let tenancy = &mut tenancies[at];
        tenancy.values.push(new);
        tenancy.last_users = [&value.readers[..], &value.writers].concat();
        for step in tenancy.last_users.iter().map(|&user| timeline.step(user)) {
            (tenancy.steps.1, tenancy.span.1) =
                (tenancy.steps.1.max(step), tenancy.span.1.max(timeline.slots[step].span.1));
        }
        occupied[new.index()] = Some(at).filter(|_| value.home.is_none());
    }
    tenancies
}
