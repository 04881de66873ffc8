//! The flow of values between jobs, and the buffers that the graph's results must end up in.

use std::collections::{BTreeMap, HashMap};

use petgraph::algo::{DfsSpace, has_path_connecting};
use petgraph::graph::{DiGraph, NodeIndex};

use super::unroll::Unrolling;
use super::{Buffer, Plan, ValueId};
use crate::error::{Error, Result};
use crate::ir::{Core, Kind, NodeId, SourceId, Type};
use crate::lower::Place;
use crate::schedule::{Call, Task};
use crate::size::{Size, Sizes};

pub type JobId = NodeIndex;

/// A tensor in memory.
#[derive(Default)]
pub struct Value {
    pub bytes: u64,
    /// The buffer that it fills. Without one it lives in the arena.
    pub home: Option<Buffer>,
    /// The jobs that write it, in order. There are none if it is there before the run.
    pub writers: Vec<JobId>,
    pub readers: Vec<JobId>,
}

/// A step that has no place in the plan yet.
pub struct Job<'a> {
    /// What it does. A job without a task copies its one read to its one write.
    pub task: Option<&'a Task>,
    pub reads: Vec<ValueId>,
    pub writes: Vec<ValueId>,
    /// If it is a loop, how to spell it out. Its last write is then its workspace.
    pub unrolling: Option<Unrolling<'a>>,
}

impl Job<'_> {
    /// Whether the job may write `new` over `old`.
    pub fn may_overwrite(&self, old: ValueId, new: ValueId) -> bool {
        let pairs = self.task.into_iter().flat_map(|task| &task.in_place);
        pairs.into_iter().any(|&(read, write)| self.reads[read] == old && self.writes[write] == new)
    }
}

pub struct Flow<'a> {
    /// An edge leads from a job to one that must wait for it.
    pub jobs: DiGraph<Job<'a>, ()>,
    pub values: Vec<Value>,
    /// Whether an output's buffer may hold other values first. Those of a loop's body may be states that are still read.
    pub lends_outputs: bool,
    core: &'a Core,
    sizes: &'a Sizes,
    places: HashMap<Place, ValueId>,
}

/// The value of `size`, which the planner needs to be a modest count.
pub fn count(size: &Size, sizes: &Sizes) -> Result<u64> {
    let value = size.eval(sizes).and_then(|value| u64::try_from(value).ok());
    value.ok_or_else(|| Error::new(format!("the size {size} is negative or too large at {sizes:?}")))
}

impl<'a> Flow<'a> {
    pub fn new(
        core: &'a Core,
        tasks: &'a [Task],
        bodies: &'a BTreeMap<NodeId, Plan>,
        sizes: &'a Sizes,
    ) -> Result<Flow<'a>> {
        let mut flow = Flow {
            jobs: DiGraph::new(),
            values: Vec::new(),
            lends_outputs: false,
            core,
            sizes,
            places: HashMap::new(),
        };
        let constants = core.ids().filter(|&id| matches!(core[id].kind, Kind::Constant(_)));
        for (at, constant) in constants.enumerate() {
            let value = flow.node(constant)?;
            flow.values[value.index()].home = Some(Buffer::Constant(at));
        }
        for task in tasks {
            let mut values = |tensors: &[(Place, Type)]| -> Result<Vec<_>> {
                tensors.iter().map(|(place, ty)| flow.place(*place, ty)).collect()
            };
            let mut job =
                Job { task: Some(task), reads: values(&task.reads)?, writes: values(&task.writes)?, unrolling: None };
            let has_threads = !matches!(&task.call, Call::Kernel { blocks, .. } if count(blocks, sizes)? == 0);
            if !has_threads || job.writes.iter().all(|&value| flow[value].bytes == 0) {
                continue;
            }
            if let Call::Loop { node, of } = &task.call {
                let [reads, writes] =
                    [&job.reads, &job.writes].map(|all| all.iter().map(|&it| flow[it].bytes).collect::<Vec<_>>());
                let unrolling = Unrolling::new(of, &bodies[node], count(&of.trips, sizes)?, &reads, &writes)?;
                job.writes.push(flow.value(unrolling.workspace_bytes, None));
                job.unrolling = Some(unrolling);
            }
            flow.add(job);
        }
        for (at, (_, node)) in core.outputs.iter().enumerate() {
            let value = flow.node(*node)?;
            let value = if flow[value].home.is_some() { flow.copy(value) } else { value };
            flow.values[value.index()].home = Some(Buffer::Output(at));
        }
        flow.place_updates()?;
        Ok(flow)
    }

    /// Has each update written straight over its variable if every other read of the variable can come first.
    /// Otherwise it is copied there at the end.
    fn place_updates(&mut self) -> Result<()> {
        let core = self.core;
        let olds: HashMap<SourceId, NodeId> = core
            .ids()
            .filter_map(|id| match core[id].kind {
                Kind::Source(source, _) => Some((source, id)),
                _ => None,
            })
            .collect();
        let mut updates = Vec::new();
        for &(variable, node) in core.updates.iter().filter(|(variable, node)| olds.get(variable) != Some(node)) {
            let (old, new) = (olds.get(&variable).map(|&old| self.node(old)).transpose()?, self.node(node)?);
            // A value that is another variable is set aside first, since that one may be updated too.
            updates.push((
                variable,
                old,
                if matches!(core[node].kind, Kind::Source(..)) { self.copy(new) } else { new },
            ));
        }
        let mut search = DfsSpace::default();
        let mut copied = Vec::new();
        for (variable, old, new) in updates {
            let writers = &self[new].writers;
            let mut can_come_first = |old: ValueId, reader: JobId| match writers[..] {
                [first, ..] if first == reader => self.jobs[reader].may_overwrite(old, new),
                _ => !writers.iter().any(|&writer| has_path_connecting(&self.jobs, writer, reader, Some(&mut search))),
            };
            if self[new].home.is_none()
                && old.is_none_or(|old| self[old].readers.iter().all(|&job| can_come_first(old, job)))
            {
                self.overwrite(variable, old, new);
            } else {
                copied.push((variable, old, new));
            }
        }
        for (variable, old, new) in copied {
            let new = self.copy(new);
            self.overwrite(variable, old, new);
        }
        Ok(())
    }

    fn overwrite(&mut self, variable: SourceId, old: Option<ValueId>, new: ValueId) {
        self.values[new.index()].home = Some(Buffer::Source(variable));
        if let (Some(old), Some(&writer)) = (old, self[new].writers.first()) {
            for &reader in self.values[old.index()].readers.iter().filter(|&&reader| reader != writer) {
                self.jobs.add_edge(reader, writer, ());
            }
        }
    }

    fn node(&mut self, node: NodeId) -> Result<ValueId> {
        self.place(Place::Node(node), &self.core[node].ty)
    }

    fn place(&mut self, place: Place, ty: &Type) -> Result<ValueId> {
        if let Some(&value) = self.places.get(&place) {
            return Ok(value);
        }
        let home = match place {
            Place::Node(node) if let Kind::Source(source, _) = self.core[node].kind => Some(Buffer::Source(source)),
            _ => None,
        };
        let value = self.value(count(&(ty.shape.elements() * ty.dtype.bytes()), self.sizes)?, home);
        self.places.insert(place, value);
        Ok(value)
    }

    fn value(&mut self, bytes: u64, home: Option<Buffer>) -> ValueId {
        self.values.push(Value { bytes, home, ..Value::default() });
        ValueId::new(self.values.len() - 1)
    }

    fn copy(&mut self, from: ValueId) -> ValueId {
        let to = self.value(self[from].bytes, None);
        if self[from].bytes > 0 {
            self.add(Job { task: None, reads: vec![from], writes: vec![to], unrolling: None });
        }
        to
    }

    fn add(&mut self, job: Job<'a>) {
        let id = self.jobs.add_node(job);
        let Job { reads, writes, .. } = &self.jobs[id];
        let earlier: Vec<_> =
            reads.iter().chain(writes).filter_map(|&value| self[value].writers.last().copied()).collect();
        reads.iter().for_each(|value| self.values[value.index()].readers.push(id));
        writes.iter().for_each(|value| self.values[value.index()].writers.push(id));
        for writer in earlier {
            self.jobs.add_edge(writer, id, ());
        }
    }

    /// The jobs that `job` must wait for.
    pub fn predecessors(&self, job: JobId) -> impl Iterator<Item = JobId> {
        self.jobs.neighbors_directed(job, petgraph::Incoming)
    }

    /// The least traffic that `job` causes, taking each of its tensors to be touched whole.
    pub fn traffic(&self, job: JobId) -> u64 {
        let Job { reads, writes, .. } = &self.jobs[job];
        reads.iter().chain(writes).fold(0, |bytes, &value| self[value].bytes.saturating_add(bytes))
    }
}

impl std::ops::Index<ValueId> for Flow<'_> {
    type Output = Value;

    fn index(&self, id: ValueId) -> &Value {
        &self.values[id.index()]
    }
}
