//! Cuts a plan into phases, for a caller that allocates and frees between them, as the PyTorch back end does.
//!
//! A backward pass reads the saved activations one by one, and writes the gradients one by one. Run whole, it holds all
//! of both and the arena at once. In phases, a buffer is allocated just before the first phase that touches it, and
//! freed after the last. Each phase has an arena of its own, and the temporaries that outlive one lie in further outputs.
//! The steps, their order and their streams stay as they are, but all streams join where a phase ends.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::RangeInclusive;

use super::liveness::ALIGNMENT;
use super::{Arg, Buffer, Plan, Range, StepId, ValueId};
use crate::ir::SourceId;

/// A phase may hold this share more than the least possible, and at least these bytes more.
const SLACK_DIVISOR: u64 = 128;
const MIN_SLACK_BYTES: u64 = 8 << 20;
/// Each phase costs the host a call, and the GPU a join of its streams.
const MAX_PHASES: usize = 32;

/// A plan in phases.
pub struct Phases {
    /// In order. There is at least one.
    pub phases: Vec<Phase>,
    /// The size of each output that they have after those of the plan, for the temporaries that cross phases.
    pub crossing_bytes: Vec<u64>,
    /// The most bytes of outputs, temporaries and transient sources that are held at once.
    pub peak_bytes: u64,
}

/// Consecutive steps of a plan, which may start once those before them have all ended.
pub struct Phase {
    /// The steps, and an arena for the temporaries that no other phase touches.
    pub plan: Plan,
    /// The outputs that no earlier phase touches.
    pub allocated: Vec<usize>,
    /// The transient sources and the crossing outputs that no later phase touches.
    pub released: Vec<Buffer>,
}

/// Memory that is held from one step to another.
struct Lifetime {
    /// Of the arena, or a whole buffer.
    range: Range,
    first: usize,
    last: usize,
}

struct Lifetimes {
    all: Vec<Lifetime>,
    /// The position there of each temporary. Those that are written over each other in place have the same.
    of_temporary: HashMap<Option<ValueId>, usize>,
}

impl Plan {
    /// As few phases as hold about the least memory. The caller frees the `transient` sources once they have been read.
    pub fn phases(&self, transient: &BTreeSet<SourceId>) -> Phases {
        let lifetimes = Lifetimes::of(self, transient);
        let least = lifetimes.peak_bytes(self.steps.len()).max(self.arena_bytes);
        let mut slack = (least / SLACK_DIVISOR).max(MIN_SLACK_BYTES);
        loop {
            match lifetimes.cut(self.steps.len(), least.saturating_add(slack)) {
                Some(spans) => return lifetimes.phases(self, &spans),
                None => slack = slack.saturating_mul(2),
            }
        }
    }
}

impl Lifetime {
    fn is_temporary_within(&self, steps: &RangeInclusive<usize>) -> bool {
        self.range.buffer == Buffer::Arena && steps.contains(&self.first) && steps.contains(&self.last)
    }

    fn bytes(&self) -> u64 {
        self.range.bytes.next_multiple_of(ALIGNMENT)
    }
}

impl Lifetimes {
    fn of(plan: &Plan, transient: &BTreeSet<SourceId>) -> Lifetimes {
        let mut lifetimes = Lifetimes { all: Vec::new(), of_temporary: HashMap::new() };
        let Lifetimes { all, of_temporary } = &mut lifetimes;
        let mut of_buffer = HashMap::new();
        for (position, step) in plan.steps.iter().enumerate() {
            let mut at_offset = HashMap::new();
            for range in step.action.args().iter().filter_map(Arg::range).filter(|range| range.bytes > 0) {
                let (at, first, last) = match range.buffer {
                    Buffer::Arena => {
                        let overwritten = at_offset.get(&range.offset).copied();
                        let at = *of_temporary.entry(range.value).or_insert(overwritten.unwrap_or(all.len()));
                        at_offset.insert(range.offset, at);
                        (at, position, position)
                    }
                    Buffer::Output(_) => {
                        (*of_buffer.entry(range.buffer).or_insert(all.len()), position, plan.steps.len() - 1)
                    }
                    Buffer::Source(source) if transient.contains(&source) => {
                        (*of_buffer.entry(range.buffer).or_insert(all.len()), 0, position)
                    }
                    Buffer::Source(_) | Buffer::Constant(_) => continue,
                };
                if at == all.len() {
                    all.push(Lifetime { range, first, last });
                }
                all[at].last = last;
                all[at].range.bytes = all[at].range.bytes.max(range.bytes);
            }
        }
        lifetimes
    }

    /// The most bytes that any one of these many steps needs held.
    fn peak_bytes(&self, steps: usize) -> u64 {
        let mut growth = vec![0; steps + 1];
        for lifetime in &self.all {
            growth[lifetime.first] += i128::from(lifetime.bytes());
            growth[lifetime.last + 1] -= i128::from(lifetime.bytes());
        }
        let (_, peak) =
            growth.into_iter().fold((0, 0), |(held, peak), growth| (held + growth, peak.max(held + growth)));
        u64::try_from(peak).unwrap_or(u64::MAX)
    }

    /// The longest spans of steps that each hold at most `limit` bytes, unless those are too many.
    fn cut(&self, steps: usize, limit: u64) -> Option<Vec<RangeInclusive<usize>>> {
        let fits = |span: RangeInclusive<usize>| self.held_bytes(&span) <= limit;
        let end = steps.saturating_sub(1);
        let mut spans = Vec::new();
        let mut first = 0;
        while spans.len() < MAX_PHASES {
            if first == end || fits(first..=end) {
                spans.push(first..=end);
                return Some(spans);
            }
            let more = Vec::from_iter(first + 1..end).partition_point(|&last| fits(first..=last));
            spans.push(first..=first + more);
            first += more + 1;
        }
        None
    }

    fn held_bytes(&self, steps: &RangeInclusive<usize>) -> u64 {
        let is_held = |it: &&Lifetime| it.first <= *steps.end() && it.last >= *steps.start();
        let others = self.all.iter().filter(is_held).filter(|it| !it.is_temporary_within(steps));
        others.map(Lifetime::bytes).fold(self.arena_of(steps).0, u64::saturating_add)
    }

    /// The size of an arena for the temporaries within `steps`, and their offsets. It is the plan's with the gaps closed,
    /// so two of them share memory only if they did there.
    fn arena_of(&self, steps: &RangeInclusive<usize>) -> (u64, Vec<(usize, u64)>) {
        let mut within = Vec::from_iter(self.all.iter().enumerate().filter(|(_, it)| it.is_temporary_within(steps)));
        within.sort_by_key(|(_, it)| it.range.offset);
        let (mut end, mut gaps) = (0, 0);
        let mut offsets = Vec::new();
        for (at, lifetime) in within {
            gaps += lifetime.range.offset.saturating_sub(end);
            end = end.max(lifetime.range.offset + lifetime.bytes());
            offsets.push((at, lifetime.range.offset - gaps));
        }
        (end - gaps, offsets)
    }

    fn phases(&self, whole: &Plan, spans: &[RangeInclusive<usize>]) -> Phases {
        let phase_of = |step: usize| spans.partition_point(|span| *span.end() < step);
        let outputs = whole.output_shapes.len();
        let mut phases = Vec::from_iter(spans.iter().map(|span| Phase::of(whole, span)));
        // Where each temporary lies. Those that cross the same phases share an output.
        let mut places = HashMap::new();
        let mut crossings = BTreeMap::new();
        let mut crossing_bytes = Vec::new();
        let mut untouched = BTreeSet::from_iter(0..outputs);
        for (at, lifetime) in self.all.iter().enumerate() {
            let (first, last) = (phase_of(lifetime.first), phase_of(lifetime.last));
            match lifetime.range.buffer {
                Buffer::Output(output) => phases[first].allocated.extend(untouched.take(&output)),
                Buffer::Arena if first == last => {}
                Buffer::Arena => {
                    let crossing = *crossings.entry((first, last)).or_insert_with(|| {
                        phases[first].allocated.push(outputs + crossing_bytes.len());
                        phases[last].released.push(Buffer::Output(outputs + crossing_bytes.len()));
                        crossing_bytes.push(0);
                        crossing_bytes.len() - 1
                    });
                    places.insert(at, (Buffer::Output(outputs + crossing), crossing_bytes[crossing]));
                    crossing_bytes[crossing] += lifetime.bytes();
                }
                source => phases[last].released.push(source),
            }
        }
        phases[0].allocated.extend(untouched);
        for (phase, span) in phases.iter_mut().zip(spans) {
            let (bytes, offsets) = self.arena_of(span);
            places.extend(offsets.into_iter().map(|(at, offset)| (at, (Buffer::Arena, offset))));
            (phase.plan.arena_bytes, phase.plan.live_bytes) = (bytes, bytes);
            let ranges = phase.plan.steps.iter_mut().flat_map(|step| step.action.ranges_mut());
            for range in ranges.filter(|range| range.buffer == Buffer::Arena && range.bytes > 0) {
                (range.buffer, range.offset) = places[&self.of_temporary[&range.value]];
            }
        }
        Phases { phases, crossing_bytes, peak_bytes: spans.iter().map(|span| self.held_bytes(span)).max().unwrap_or(0) }
    }
}

impl Phase {
    /// With its temporaries still where `whole` has them.
    fn of(whole: &Plan, span: &RangeInclusive<usize>) -> Phase {
        let mut steps = whole.steps.get(span.clone()).unwrap_or_default().to_vec();
        for step in &mut steps {
            let within = step.waits.iter().filter_map(|wait| wait.index().checked_sub(*span.start()));
            step.waits = within.map(StepId::new).collect();
        }
        let plan = Plan { steps, streams: whole.streams, ..Plan::default() };
        Phase { plan, allocated: Vec::new(), released: Vec::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dtype::DType;
    use crate::graph::Graph;
    use crate::options::Options;
    use crate::size::Sizes;
    use crate::target::Target;

    const LAYERS: usize = 12;
    const SIDE: usize = 4096;
    const MATRIX_BYTES: u64 = (SIDE * SIDE * 4) as u64;

    /// A backward pass, in which each layer reads one saved activation and writes one gradient.
    fn backward() -> Plan {
        let g = Graph::new();
        let saved = Vec::from_iter((0..LAYERS).map(|layer| g.input(format!("x{layer}"), DType::F32, [SIDE, SIDE])));
        let w = g.input("w", DType::F32, [SIDE, SIDE]);
        let mut dy = w.sin();
        for (layer, x) in saved.into_iter().enumerate() {
            g.output(format!("dw{layer}"), x.matmul(dy));
            dy = (dy.matmul(w) * x).tanh();
        }
        let compiled = crate::compile(&g.core().unwrap(), &Options::default(), &Target::emulated()).unwrap();
        compiled.plan(&Sizes::new()).unwrap().plan
    }

    #[test]
    fn gradients_take_the_place_of_saved_activations() {
        let Phases { phases, peak_bytes, .. } = backward().phases(&(0..LAYERS).map(SourceId::new).collect());
        assert!(phases.len() > 1);
        assert!(peak_bytes <= (LAYERS as u64 + 4) * MATRIX_BYTES, "{}", peak_bytes / MATRIX_BYTES);
    }

    #[test]
    fn each_read_finds_its_value_in_a_buffer_that_is_held() {
        let mut held = BTreeSet::from_iter((0..=LAYERS).map(|source| Buffer::Source(SourceId::new(source))));
        let mut written = HashMap::new();
        for Phase { plan, allocated, released } in backward().phases(&(0..LAYERS).map(SourceId::new).collect()).phases {
            assert!(allocated.into_iter().all(|output| held.insert(Buffer::Output(output))));
            for arg in plan.steps.iter().flat_map(|step| step.action.args()) {
                let Some(range) = arg.range() else { continue };
                match range.buffer {
                    Buffer::Arena => assert!(range.offset + range.bytes <= plan.arena_bytes),
                    buffer => assert!(held.contains(&buffer)),
                }
                match arg {
                    Arg::Write(_) => drop(written.insert((range.buffer, range.offset), range.value)),
                    _ => assert_eq!(written.get(&(range.buffer, range.offset)).copied().flatten(), range.value),
                }
            }
            assert!(released.iter().all(|buffer| held.remove(buffer)));
            written.retain(|(buffer, _), _| *buffer != Buffer::Arena);
        }
        assert_eq!(held.len(), LAYERS + 1, "only the gradients and the weight are left");
    }

    #[test]
    fn a_plan_with_little_to_free_is_one_phase() {
        let g = Graph::new();
        let x = g.input("x", DType::F32, [64, 64]);
        g.output("y", x.matmul(x).tanh().matmul(x));
        let compiled = crate::compile(&g.core().unwrap(), &Options::default(), &Target::emulated()).unwrap();
        let plan = compiled.plan(&Sizes::new()).unwrap().plan;
        let phases = plan.phases(&[SourceId::new(0)].into()).phases;
        assert_eq!(Vec::from_iter(phases.iter().map(|phase| &phase.plan.steps)), [&plan.steps]);
    }
}
