//! A loop in a plan: its body, which is planned once, and where each iteration finds its tensors.
//!
//! A state is computed into a *ring* of buffers, so nothing is copied from one iteration to the next. For `(a, b) = (b, f(a, b))`
//! the ring has the results `a` and `b` and a spare buffer `t`, and it is turned so that the last iterations fill the results:
//!
//! ```text
//! t = f(a0, b0)
//! a = f(b0, t)
//! b = f(t, a)
//! ```
//!
//! If `f` may write over `a`, there is no spare buffer. A short loop is unrolled like this when it is recorded. A long one
//! repeats a *block* of such iterations on the device, and copies each block's slices to and from staging buffers. A `while`
//! loop has blocks of one iteration, and keeps its state in its results.

use serde::{Deserialize, Serialize};

use super::liveness::ALIGNMENT;
use super::{Plan, Range};
use crate::ir::{Core, Kind, Loop, LoopKind};
use crate::patterns::VECTOR_BYTES;

/// The most launches that a loop is unrolled to.
const MAX_UNROLLED_LAUNCHES: u64 = 1024;
/// A block has about this many, which hide the decision to repeat it, unless its slices would take more than these bytes.
const BLOCK_LAUNCHES: u64 = 128;
const MAX_STAGED_BYTES: u64 = 32 << 20;
/// The counter of a loop's blocks, and its decision.
const CONTROL_BYTES: u64 = 16;

/// A loop, with the memory that it works in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoopCall {
    /// The plan of one iteration.
    pub body: Plan,
    /// How the iterations use the memory.
    pub layout: LoopLayout,
    /// The first state, the sliced tensors and the captures.
    pub arguments: Vec<Range>,
    /// The last state and the stacked results.
    pub results: Vec<Range>,
    /// The body's arena, and then the buffers of the layout.
    pub workspace: Range,
}

/// All that the sizes decide about a loop. Its offsets are into the workspace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoopLayout {
    /// The number of iterations, or the most.
    pub trips: u64,
    /// Whether it ends once its first state, one `Bool`, is false.
    pub is_while: bool,
    /// Each state is in one.
    pub rings: Vec<Ring>,
    reverse: bool,
    slices: Vec<Slices>,
    /// How many blocks there are, after the iterations that are unrolled, and how many iterations each has.
    blocks: u64,
    block: u64,
    control: u64,
    pub(super) workspace_bytes: u64,
}

/// States that hold the latest values of one computed state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ring {
    /// From the one that the body computes to the oldest. Each but the first is what the one before it was an iteration ago.
    pub states: Vec<usize>,
    /// Whether the body writes the first over the last.
    pub is_in_place: bool,
    spare: u64,
}

/// A sliced argument or a stacked result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Slices {
    position: usize,
    is_result: bool,
    /// Those of one slice.
    bytes: u64,
    /// Where a slice is copied if it would be misaligned where it lies.
    aligned: Option<u64>,
    /// Where a block's slices are staged.
    staged: u64,
}

/// One thing that a device does for a loop.
#[derive(Clone, Debug)]
pub enum LoopCommand {
    /// Runs the body.
    Iterate {
        /// Where its sources are.
        inputs: Vec<Range>,
        /// Where its outputs go.
        outputs: Vec<Range>,
    },
    /// Copies, unless the two ranges are the same.
    Copy {
        /// What is read.
        from: Range,
        /// What is written.
        to: Range,
    },
    /// Fills with zeros.
    Clear(Range),
    /// Copies the slices of the current block.
    CopyBlock {
        /// What is read for the first block.
        from: Range,
        /// What is written for it.
        to: Range,
        /// The bytes by which each of those moves on with each block.
        strides: [i64; 2],
    },
    /// Repeats `commands`, with [`LoopCall::control`] counting from 0, while the `flag` is true.
    Repeat {
        /// The most times.
        times: u64,
        /// One `Bool`.
        flag: Option<Range>,
        /// A block.
        commands: Vec<LoopCommand>,
    },
}

impl Ring {
    /// The rings of the state of `looped`, whose fused body is `body`. None is in place yet.
    pub(super) fn of(looped: &Loop, body: &Core) -> Vec<Ring> {
        let repeats = |state: usize| match body[body.outputs[state].1].kind {
            Kind::Source(source, _) if looped.kind == LoopKind::For => Some(source.index()),
            _ => None,
        };
        let follower = |&state: &usize| (0..looped.carried).find(|&other| repeats(other) == Some(state));
        let computed = (0..looped.carried).filter(|&state| repeats(state).is_none());
        let mut chains =
            Vec::from_iter(computed.map(|state| Vec::from_iter(std::iter::successors(Some(state), follower))));
        // The body copies what is left, such as two states that only trade places.
        let copied =
            Vec::from_iter((0..looped.carried).filter(|state| chains.iter().all(|chain| !chain.contains(state))));
        chains.extend(copied.into_iter().map(|state| vec![state]));
        chains.into_iter().map(|states| Ring { states, is_in_place: false, spare: 0 }).collect()
    }

    fn buffers(&self) -> u64 {
        self.states.len() as u64 + u64::from(!self.is_in_place)
    }
}

impl LoopLayout {
    /// `reads` and `writes` are the sizes in bytes of the loop's arguments and results.
    pub(super) fn new(
        looped: &Loop,
        body: &Plan,
        rings: &[Ring],
        trips: u64,
        reads: &[u64],
        writes: &[u64],
    ) -> LoopLayout {
        let is_while = looped.kind == LoopKind::While;
        let sliced =
            (looped.carried..looped.carried + looped.sliced).map(|position| (position, false, reads[position]));
        let stacked = (looped.carried..writes.len()).map(|position| (position, true, writes[position]));
        let mut slices = Vec::from_iter(sliced.chain(stacked).map(|(position, is_result, whole)| Slices {
            position,
            is_result,
            bytes: whole / trips.max(1),
            aligned: None,
            staged: 0,
        }));
        let (blocks, block) = blocks(body, is_while, rings, &slices, trips);

        let mut workspace_bytes = body.arena_bytes;
        let mut reserve = |bytes: u64| {
            let offset = workspace_bytes.next_multiple_of(ALIGNMENT);
            workspace_bytes = offset.saturating_add(bytes);
            offset
        };
        let mut rings = rings.to_vec();
        rings.iter_mut().filter(|ring| !ring.is_in_place).for_each(|ring| ring.spare = reserve(writes[ring.states[0]]));
        for it in &mut slices {
            // Kernels move whole vectors, so a slice can be used where it lies only if no vector is misaligned.
            let is_aligned = is_while || it.bytes.is_multiple_of(VECTOR_BYTES.into()) || it.bytes.is_power_of_two();
            it.aligned = (!is_aligned).then(|| reserve(it.bytes));
            it.staged = if blocks > 0 { reserve(it.bytes * block) } else { 0 };
        }
        let control = if blocks > 0 || looped.trips.as_constant().is_none() { reserve(CONTROL_BYTES) } else { 0 };
        LoopLayout { trips, is_while, rings, reverse: looped.reverse, slices, blocks, block, control, workspace_bytes }
    }

    /// Whether the first value of `state` may lie where its last one will.
    pub fn may_overwrite(&self, state: usize) -> bool {
        self.rings.iter().any(|ring| ring.is_in_place && ring.states == [state])
    }

    /// Whether the device repeats some of it.
    pub fn repeats(&self) -> bool {
        self.blocks > 0
    }
}

/// How many blocks of how many iterations a loop has. Each turns all the rings a whole number of times.
fn blocks(body: &Plan, is_while: bool, rings: &[Ring], slices: &[Slices], trips: u64) -> (u64, u64) {
    if is_while {
        return (trips, 1);
    }
    let launches = body.recorded_launches();
    let slice_bytes = slices.iter().map(|it| it.bytes).fold(0, u64::saturating_add);
    let multiple =
        |period: u64, ring: &Ring| (1..).map(|n| n * period).find(|it| it % ring.buffers() == 0).unwrap_or(period);
    let period = rings.iter().fold(1, multiple);
    let block =
        (BLOCK_LAUNCHES / launches.max(1)).min(MAX_STAGED_BYTES / slice_bytes.max(1)).max(1).next_multiple_of(period);
    // The first iterations read the arguments, and so are like no others.
    let first = rings.iter().map(|ring| ring.states.len() as u64).max().unwrap_or(0);
    let blocks = trips.saturating_sub(first) / block;
    let is_long = trips.saturating_mul(launches.max(1)) > MAX_UNROLLED_LAUNCHES && blocks > 1;
    (if is_long { blocks } else { 0 }, block)
}

impl LoopCall {
    /// Changes the number of trips. If it has slices, they must be no more than it was laid out for.
    pub(super) fn set_trips(&mut self, trips: u64) {
        let layout = &mut self.layout;
        layout.blocks = blocks(&self.body, layout.is_while, &layout.rings, &layout.slices, trips).0;
        layout.trips = trips;
    }

    /// All that a device does for it, in order. Their number does not grow with the trips.
    pub fn commands(&self) -> Vec<LoopCommand> {
        let LoopLayout { trips, is_while, blocks, block, .. } = self.layout;
        let carried = self.layout.rings.iter().map(|ring| ring.states.len()).sum();
        let mut commands = Vec::new();
        if is_while {
            commands.extend(
                (0..carried).map(|state| LoopCommand::Copy { from: self.arguments[state], to: self.results[state] }),
            );
            commands.extend(self.results[carried..].iter().copied().map(LoopCommand::Clear));
        }
        let unrolled = trips - blocks * block;
        for iteration in 0..unrolled {
            self.iterate(
                iteration,
                &|it| self.slice_of(self.whole(it), it, iteration..iteration + 1, trips),
                &mut commands,
            );
        }
        if blocks > 0 {
            let flag = is_while.then(|| self.results[0]);
            commands.push(LoopCommand::Repeat { times: blocks, flag, commands: self.block_from(unrolled) });
        }
        // A loop may end before the first values of its states have left their ring.
        for ring in self.layout.rings.iter().filter(|_| !is_while) {
            let pairs = ring.states.iter().zip(ring.states.iter().skip(trips.try_into().unwrap_or(usize::MAX)));
            commands.extend(
                pairs.map(|(&from, &to)| LoopCommand::Copy { from: self.arguments[from], to: self.results[to] }),
            );
        }
        commands
    }

    /// Two `i64`s: the number of the block that is running, and whether one is to run.
    pub fn control(&self) -> Range {
        self.scratch(self.layout.control, CONTROL_BYTES)
    }

    /// The commands of a block, if the first one starts at the iteration `start`.
    fn block_from(&self, start: u64) -> Vec<LoopCommand> {
        let LoopLayout { trips, block, reverse, .. } = self.layout;
        let staged = |it: &Slices| self.scratch(it.staged, it.bytes * block);
        let copy = |it: &Slices| {
            let first = self.slice_of(self.whole(it), it, start..start + block, trips);
            let stride = first.bytes as i64 * if reverse { -1 } else { 1 };
            match it.is_result {
                true => LoopCommand::CopyBlock { from: staged(it), to: first, strides: [0, stride] },
                false => LoopCommand::CopyBlock { from: first, to: staged(it), strides: [stride, 0] },
            }
        };
        let mut commands = Vec::from_iter(self.layout.slices.iter().filter(|it| !it.is_result).map(copy));
        for turn in 0..block {
            self.iterate(start + turn, &|it| self.slice_of(staged(it), it, turn..turn + 1, block), &mut commands);
        }
        commands.extend(self.layout.slices.iter().filter(|it| it.is_result).map(copy));
        commands
    }

    /// Adds one iteration, whose slices lie where `slice` says.
    fn iterate(&self, iteration: u64, slice: &dyn Fn(&Slices) -> Range, commands: &mut Vec<LoopCommand>) {
        let mut inputs = self.arguments.clone();
        let mut outputs = self.results.clone();
        for ring in &self.layout.rings {
            for (age, &state) in (0..).zip(&ring.states) {
                inputs[state] = self.state_before(iteration, ring, age);
                outputs[state] = self.state_before(iteration + 1, ring, age);
            }
        }
        let mut after = Vec::new();
        for it in &self.layout.slices {
            let aligned = it.aligned.map(|offset| self.scratch(offset, it.bytes));
            if it.is_result {
                outputs[it.position] = aligned.unwrap_or(slice(it));
                after.extend(aligned.map(|from| LoopCommand::Copy { from, to: slice(it) }));
            } else {
                inputs[it.position] = aligned.unwrap_or(slice(it));
                commands.extend(aligned.map(|to| LoopCommand::Copy { from: slice(it), to }));
            }
        }
        commands.push(LoopCommand::Iterate { inputs, outputs });
        commands.extend(after);
    }

    /// Where the state of `ring` that is `age` iterations older than its first one lies, when `iteration` starts.
    fn state_before(&self, iteration: u64, ring: &Ring, age: u64) -> Range {
        if age >= iteration && !self.layout.is_while {
            return self.arguments[ring.states[(age - iteration) as usize]];
        }
        let buffer = (self.layout.trips - iteration + age) % ring.buffers();
        let spare = self.scratch(ring.spare, self.results[ring.states[0]].bytes);
        ring.states.get(buffer as usize).map_or(spare, |&state| self.results[state])
    }

    fn whole(&self, it: &Slices) -> Range {
        if it.is_result { self.results[it.position] } else { self.arguments[it.position] }
    }

    /// The part of `whole`, which has `count` slices, that these of as many iterations work on.
    fn slice_of(&self, whole: Range, it: &Slices, iterations: std::ops::Range<u64>, count: u64) -> Range {
        let first = if self.layout.reverse { count - iterations.end } else { iterations.start };
        Range {
            offset: whole.offset + first * it.bytes,
            bytes: (iterations.end - iterations.start) * it.bytes,
            ..whole
        }
    }

    fn scratch(&self, offset: u64, bytes: u64) -> Range {
        Range { offset: self.workspace.offset + offset, bytes, ..self.workspace }
    }
}
