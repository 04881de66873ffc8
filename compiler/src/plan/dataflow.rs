//! The dependency graph of the jobs, and the buffers that the graph's results must end up in.
//!
//! A job depends on the last writer of each value that it touches. Updates add write-after-read dependencies: with
//! `y = x @ w` and the update `w = w - g`, the subtraction writes straight over `w`, and so must wait for the matmul.

use std::collections::{BTreeMap, HashMap};
use std::ops::{Index, IndexMut};

use petgraph::algo::{DfsSpace, has_path_connecting};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::Visitable;

use super::{Buffer, LoopLayout, Plan, Planned, Ring, ValueId, collectives};
use crate::error::{Error, Result};
use crate::fuse::FusedGraph;
use crate::ir::{Core, Kind, Loop, LoopKind, NodeId, SourceId, Type};
use crate::lower::{Place, Slice};
use crate::schedule::{Call, Task};
use crate::size::{Size, Sizes};

pub type JobId = NodeIndex;
type Search<'a> = DfsSpace<JobId, <DiGraph<Job<'a>, ()> as Visitable>::Map>;

/// A tensor in memory.
#[derive(Default)]
pub struct TensorValue {
    pub bytes: u64,
    /// What those follow from, unless it is a loop's workspace.
    pub ty: Option<Type>,
    /// The source, constant or output that it fills. Without one it is a temporary.
    pub external: Option<Buffer>,
    /// The jobs that write it, in order. There are none if it is there before the run.
    pub writers: Vec<JobId>,
    pub readers: Vec<JobId>,
}

impl TensorValue {
    /// The jobs that read or write it.
    pub fn users(&self) -> impl Iterator<Item = JobId> {
        self.readers.iter().chain(&self.writers).copied()
    }
}

/// A task or a copy that has no stream and no addresses yet.
pub struct Job<'a> {
    /// What it does. A job without a task copies its one read to its one write.
    pub task: Option<&'a Task>,
    pub reads: Vec<ValueId>,
    pub writes: Vec<ValueId>,
    /// If it is a loop, its body and its layout. Its last write is then its workspace.
    pub looped: Option<(&'a Plan, LoopLayout)>,
    /// The bytes of its values that lie outside the slices which it reads and writes.
    outside_slices: u64,
}

impl Job<'_> {
    /// The values that it reads or writes.
    pub fn operands(&self) -> impl Iterator<Item = ValueId> {
        self.reads.iter().chain(&self.writes).copied()
    }

    /// Whether the job may write `new` over `old`.
    pub fn may_overwrite(&self, old: ValueId, new: ValueId) -> bool {
        if let Some((_, layout)) = &self.looped {
            let positions = Vec::from_iter((0..self.reads.len()).filter(|&position| self.reads[position] == old));
            return matches!(positions[..], [state] if layout.may_overwrite(state) && self.writes[state] == new);
        }
        let mut pairs = self.task.into_iter().flat_map(|task| &task.in_place);
        pairs.any(|&(read, write)| self.reads[read] == old && self.writes[write] == new)
    }
}

/// The jobs of a graph at one set of sizes, and the values that pass between them.
pub struct Dataflow<'a> {
    pub core: &'a Core,
    pub sizes: &'a Sizes,
    /// Whether it is a loop's body, and then the rings of that loop's state.
    pub is_body: bool,
    pub rings: Vec<Ring>,
    /// An edge leads from a job to one that must wait for it.
    pub jobs: DiGraph<Job<'a>, ()>,
    /// The jobs that need other ranks, each of which waits for the one before.
    pub chain: Vec<JobId>,
    pub values: Vec<TensorValue>,
    slices: &'a BTreeMap<NodeId, Slice>,
    value_of_place: HashMap<Place, ValueId>,
}

/// The values of a variable before and after the run, or of a loop's state before and after an iteration.
#[derive(Clone, Copy)]
struct Update {
    buffer: Buffer,
    /// `None` if the graph never reads it.
    old: Option<ValueId>,
    new: ValueId,
}

/// The value of `size`, which must be neither negative nor too large to count.
pub fn evaluate(size: &Size, sizes: &Sizes) -> Result<u64> {
    let value = size.eval(sizes).and_then(|value| u64::try_from(value).ok());
    value.ok_or_else(|| Error::new(format!("the size {size} is negative or too large at {sizes:?}")))
}

impl<'a> Dataflow<'a> {
    /// `bodies` has the plan of the body of each loop among `tasks`. The graph itself may be the body of `looped`.
    pub fn new(
        fused: &'a FusedGraph,
        tasks: &'a [Task],
        bodies: &'a BTreeMap<NodeId, Planned>,
        sizes: &'a Sizes,
        looped: Option<&Loop>,
    ) -> Result<Dataflow<'a>> {
        let core = &fused.core;
        let mut flow = Dataflow {
            core,
            sizes,
            is_body: looped.is_some(),
            rings: Vec::new(),
            jobs: DiGraph::new(),
            chain: Vec::new(),
            values: Vec::new(),
            slices: &fused.slices.of,
            value_of_place: HashMap::new(),
        };
        let constants = core.ids().filter(|&id| matches!(core[id].kind, Kind::Constant(_)));
        for (position, constant) in constants.enumerate() {
            let value = flow.node_value(constant)?;
            flow[value].external = Some(Buffer::Constant(position));
        }
        for task in tasks {
            flow.add_task(task, bodies)?;
        }
        flow.chain = collectives::chain(&flow);
        for pair in flow.chain.windows(2) {
            flow.jobs.add_edge(pair[0], pair[1], ());
        }
        for (position, (_, node)) in core.outputs.iter().enumerate().skip(looped.map_or(0, |it| it.carried)) {
            let value = flow.node_value(*node)?;
            flow.bind(value, Buffer::Output(position));
        }
        match looped {
            Some(looped) if looped.kind == LoopKind::For => flow.bind_rings(Ring::of(looped, core))?,
            Some(looped) => {
                let states = (0..looped.carried)
                    .map(|state| (SourceId::new(state), Buffer::Output(state), core.outputs[state].1));
                flow.bind_updates(states.collect())?;
                flow.rings = Ring::of(looped, core);
                flow.rings.iter_mut().for_each(|ring| ring.is_in_place = true);
            }
            None => flow.bind_updates(
                core.updates.iter().map(|&(variable, node)| (variable, Buffer::Source(variable), node)).collect(),
            )?,
        }
        Ok(flow)
    }

    /// The jobs that `job` must wait for.
    pub fn predecessors(&self, job: JobId) -> impl Iterator<Item = JobId> {
        self.jobs.neighbors_directed(job, petgraph::Incoming)
    }

    /// The values that `job` is the first to write. Each comes once, though the job may write several of its slices.
    pub fn defined_by(&self, job: JobId) -> impl Iterator<Item = ValueId> {
        let writes = &self.jobs[job].writes;
        let distinct = writes.iter().enumerate().filter(|(position, value)| !writes[..*position].contains(value));
        distinct.map(|(_, &value)| value).filter(move |&value| self[value].writers[0] == job)
    }

    /// The memory traffic of `job`, if it touches all of each of its tensors once.
    pub fn traffic(&self, job: JobId) -> u64 {
        let whole = self.jobs[job].operands().map(|value| self[value].bytes).fold(0, u64::saturating_add);
        whole.saturating_sub(self.jobs[job].outside_slices)
    }

    /// Adds a job for `task`, unless its grid or its results are empty at these sizes.
    fn add_task(&mut self, task: &'a Task, bodies: &'a BTreeMap<NodeId, Planned>) -> Result<()> {
        let mut values = |tensors: &[(Place, Type)]| -> Result<Vec<_>> {
            tensors.iter().map(|(place, ty)| self.place_value(*place, ty)).collect()
        };
        let mut job = Job {
            task: Some(task),
            reads: values(&task.reads)?,
            writes: values(&task.writes)?,
            looped: None,
            outside_slices: 0,
        };
        job.outside_slices =
            task.reads.iter().chain(&task.writes).map(|(place, whole)| self.outside(*place, whole)).sum();
        let has_empty_grid = matches!(&task.call, Call::Kernel { blocks, .. } if evaluate(blocks, self.sizes)? == 0);
        if has_empty_grid || job.writes.iter().all(|&value| self[value].bytes == 0) {
            return Ok(());
        }
        if let Call::Loop { node, of } = &task.call {
            let bytes = |values: &[ValueId]| Vec::from_iter(values.iter().map(|&value| self[value].bytes));
            let trips = evaluate(&of.trips, self.sizes)?;
            let Planned { plan, rings } = &bodies[node];
            let layout = LoopLayout::new(of, plan, rings, trips, &bytes(&job.reads), &bytes(&job.writes));
            job.writes.push(self.add_value(layout.workspace_bytes, None, None));
            job.looped = Some((plan, layout));
        }
        self.add_job(job);
        Ok(())
    }

    /// Puts `value` in `buffer`, or a copy of it if it has a place already.
    fn bind(&mut self, value: ValueId, buffer: Buffer) {
        let value = if self[value].external.is_some() { self.add_copy(value) } else { value };
        self[value].external = Some(buffer);
    }

    /// Has the body compute the first state of each ring, over the last one if every other read of that can come first.
    fn bind_rings(&mut self, mut rings: Vec<Ring>) -> Result<()> {
        let sources = self.source_nodes();
        let mut updates = Vec::new();
        // All the copies come first, since they read too.
        for ring in &rings {
            let oldest = SourceId::new(ring.states[ring.states.len() - 1]);
            let old = sources.get(&oldest).map(|&old| self.node_value(old)).transpose()?;
            let new = self.node_value(self.core.outputs[ring.states[0]].1)?;
            let is_taken = self[new].external.is_some() || updates.iter().any(|other: &Update| other.new == new);
            updates.push(Update {
                buffer: Buffer::Output(ring.states[0]),
                old,
                new: if is_taken { self.add_copy(new) } else { new },
            });
        }
        let mut search = DfsSpace::default();
        for (ring, update) in rings.iter_mut().zip(updates) {
            ring.is_in_place = self.can_overwrite(update, &mut search);
            self.overwrite(Update { old: update.old.filter(|_| ring.is_in_place), ..update });
        }
        self.rings = rings;
        Ok(())
    }

    /// Has each node written straight over its source, which lies in that buffer, if every other read of the source can come
    /// first. Otherwise it is computed elsewhere and copied there at the end.
    fn bind_updates(&mut self, wanted: Vec<(SourceId, Buffer, NodeId)>) -> Result<()> {
        let sources = self.source_nodes();
        let mut updates = Vec::new();
        for (source, buffer, node) in wanted.into_iter().filter(|(source, _, node)| sources.get(source) != Some(node)) {
            let old = sources.get(&source).map(|&old| self.node_value(old)).transpose()?;
            let new = self.node_value(node)?;
            // A value that is another source is set aside first, since that one may be updated too.
            let new = if matches!(self.core[node].kind, Kind::Source(..)) { self.add_copy(new) } else { new };
            updates.push(Update { buffer, old, new });
        }
        let mut search = DfsSpace::default();
        let mut to_copy = Vec::new();
        for update in updates {
            if self[update.new].external.is_none() && self.can_overwrite(update, &mut search) {
                self.overwrite(update);
            } else {
                to_copy.push(update);
            }
        }
        for update in to_copy {
            let new = self.add_copy(update.new);
            self.overwrite(Update { new, ..update });
        }
        Ok(())
    }

    fn source_nodes(&self) -> HashMap<SourceId, NodeId> {
        let source =
            |node: NodeId| if let Kind::Source(source, _) = self.core[node].kind { Some((source, node)) } else { None };
        self.core.ids().filter_map(source).collect()
    }

    /// Whether every read of the old value can come before the new one is written.
    fn can_overwrite(&self, Update { old, new, .. }: Update, search: &mut Search<'a>) -> bool {
        let writers = &self[new].writers;
        let mut can_come_first = |old: ValueId, reader: JobId| match writers[..] {
            [first, ..] if first == reader => self.jobs[reader].may_overwrite(old, new),
            _ => !writers.iter().any(|&writer| has_path_connecting(&self.jobs, writer, reader, Some(search))),
        };
        old.is_none_or(|old| self[old].readers.iter().all(|&reader| can_come_first(old, reader)))
    }

    /// Puts the new value in its buffer, and has its writer wait for every reader of the old one.
    fn overwrite(&mut self, Update { buffer, old, new }: Update) {
        self[new].external = Some(buffer);
        if let Some(old) = old
            && let Some(&writer) = self[new].writers.first()
        {
            for &reader in self.values[old.index()].readers.iter().filter(|&&reader| reader != writer) {
                self.jobs.add_edge(reader, writer, ());
            }
        }
    }

    fn node_value(&mut self, node: NodeId) -> Result<ValueId> {
        self.place_value(Place::Node(node), &self.core[node].ty)
    }

    /// The bytes of `whole` that are no part of `place`, if that is a slice of it.
    fn outside(&self, place: Place, whole: &Type) -> u64 {
        let bytes = |ty: &Type| ty.bytes(self.sizes).unwrap_or(0);
        match place {
            Place::Node(node) if self.slices.contains_key(&node) => {
                bytes(whole).saturating_sub(bytes(&self.core[node].ty))
            }
            _ => 0,
        }
    }

    fn place_value(&mut self, place: Place, ty: &Type) -> Result<ValueId> {
        if let Place::Node(node) = place
            && let Some(slice) = self.slices.get(&node)
        {
            return self.node_value(slice.whole);
        }
        if let Some(&value) = self.value_of_place.get(&place) {
            return Ok(value);
        }
        let external = match place {
            Place::Node(node) if let Kind::Source(source, _) = self.core[node].kind => Some(Buffer::Source(source)),
            _ => None,
        };
        let too_large = || Error::new(format!("the size of {ty} is negative or too large at {:?}", self.sizes));
        let value = self.add_value(ty.bytes(self.sizes).ok_or_else(too_large)?, Some(ty.clone()), external);
        self.value_of_place.insert(place, value);
        Ok(value)
    }

    fn add_value(&mut self, bytes: u64, ty: Option<Type>, external: Option<Buffer>) -> ValueId {
        self.values.push(TensorValue { bytes, ty, external, ..TensorValue::default() });
        ValueId::new(self.values.len() - 1)
    }

    /// Adds a temporary that is a copy of `from`.
    fn add_copy(&mut self, from: ValueId) -> ValueId {
        let to = self.add_value(self[from].bytes, self[from].ty.clone(), None);
        if self[from].bytes > 0 {
            self.add_job(Job { task: None, reads: vec![from], writes: vec![to], looped: None, outside_slices: 0 });
        }
        to
    }

    fn add_job(&mut self, job: Job<'a>) {
        let last_writers = Vec::from_iter(job.operands().filter_map(|value| self[value].writers.last().copied()));
        // A slice is written after those who have read the rest of its concat, since the last write.
        let is_recent =
            |value: ValueId, reader: &JobId| self[value].writers.last().is_some_and(|writer| reader > writer);
        let recent =
            |&value: &ValueId| self[value].readers.iter().copied().filter(move |reader| is_recent(value, reader));
        let recent_readers = Vec::from_iter(job.writes.iter().flat_map(recent));
        let id = self.jobs.add_node(job);
        self.jobs[id].reads.iter().for_each(|value| self.values[value.index()].readers.push(id));
        self.jobs[id].writes.iter().for_each(|value| self.values[value.index()].writers.push(id));
        for earlier in last_writers.into_iter().chain(recent_readers) {
            self.jobs.add_edge(earlier, id, ());
        }
    }
}

impl Index<ValueId> for Dataflow<'_> {
    type Output = TensorValue;

    fn index(&self, id: ValueId) -> &TensorValue {
        &self.values[id.index()]
    }
}

impl IndexMut<ValueId> for Dataflow<'_> {
    fn index_mut(&mut self, id: ValueId) -> &mut TensorValue {
        &mut self.values[id.index()]
    }
}
