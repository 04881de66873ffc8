//! What a program has and does because it is one of several ranks.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, RwLock};

use symfuse_compiler::hash::stable_hash;
use symfuse_compiler::ir::{Core, SourceId};
use symfuse_compiler::plan::Plan;

use super::Program;
use crate::world::{Group, Meeting};
use crate::{Array, Device, Error, Graph, Mesh, Options, Result, Sizes, Value, World};

pub(crate) struct Ranks {
    mesh: Mesh,
    /// For each axis with several.
    groups: BTreeMap<String, Arc<Group>>,
    /// The size that each has a share of, which must then be equal.
    batch: Option<String>,
    are_replicas: bool,
    /// Of the graph, and of the values that it has been set, if they must be the same on every rank.
    digest: AtomicU64,
    pub world: World,
}

impl Ranks {
    /// Makes sure that every rank has this graph, and connects them.
    pub fn new(world: &World, device: &Device, core: &Core, options: &Options) -> Result<Ranks> {
        let nodes = Vec::from_iter(core.nodes().iter().map(|node| (&node.kind, &node.args)));
        let sources =
            Vec::from_iter(core.interface.sources.iter().map(|it| (&it.name, it.role, format!("{:?}", it.init))));
        let settings = (format!("{options:?}"), device.ordinal().is_some());
        let digest = stable_hash(&(nodes, sources, &core.outputs, &core.updates, settings));
        world.meet(Meeting::Compile(digest), &[])?;
        let mesh = options.mesh.clone();
        let group = |(axis, _): (&str, usize)| Ok((axis.into(), world.group(device, mesh.group(world.rank(), axis))?));
        let groups = mesh.axes().filter(|(_, extent)| *extent > 1).map(group).collect::<Result<_>>()?;
        let (batch, are_replicas) = (options.data_parallel.clone(), options.ranks_are_replicas());
        Ok(Ranks { mesh, groups, batch, are_replicas, digest: digest.into(), world: world.clone() })
    }

    pub fn group(&self, axis: &str) -> &Arc<Group> {
        &self.groups[axis]
    }

    /// Makes sure that every rank is about to run a plan with these `collectives`, which is their [digest](digest_of).
    pub fn announce(&self, collectives: u64, sizes: &Sizes) -> Result<()> {
        let batch = self.batch.as_ref().and_then(|batch| sizes.get(batch));
        self.world.announce_run(stable_hash(&(self.digest.load(Relaxed), collectives, batch)))
    }

    fn data_position(&self) -> usize {
        self.mesh.position(self.world.rank(), Mesh::DATA)
    }
}

/// Tells apart plans whose collectives differ, or their order.
pub(super) fn digest_of(plan: &Plan) -> u64 {
    let visits = plan.walk().into_iter().filter(|visit| visit.step.exchange().is_some());
    stable_hash(&Vec::from_iter(visits.map(|it| (it.step.exchange(), &it.step.provenance.writes, it.runs))))
}

pub(super) fn gate<'a>(device: &'a Device, ranks: Option<&'a Ranks>) -> &'a RwLock<()> {
    ranks.and_then(|ranks| ranks.world.variables()).unwrap_or(device.variables())
}

impl Program {
    /// Does `work`. If it fails, so do the other ranks.
    pub(super) fn together<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.ranks {
            Some(ranks) => ranks.world.together(work),
            None => work(),
        }
    }

    /// Refuses `what` if there are other ranks.
    pub(super) fn require_alone(&self, what: &str) -> Result<()> {
        let refusal = || Error::refused(format!("a program of several ranks cannot be {what}"), "do that on one rank");
        if self.ranks.is_some() { Err(refusal()) } else { Ok(()) }
    }

    /// What orders the runs that use variables.
    pub(super) fn gate(&self) -> &RwLock<()> {
        gate(&self.device, self.ranks.as_deref())
    }

    /// Notes that the source `id` is being set to `value`, and returns this rank's shard of that, if it keeps only one.
    pub(super) fn own_shard(&self, id: SourceId, value: Value<'_>) -> Result<Option<Array>> {
        let is_sharded = self.interface.sharded.contains_key(&id);
        let Some(ranks) = self.ranks.as_ref().filter(|ranks| is_sharded || ranks.are_replicas) else {
            return Ok(None);
        };
        let whole = value.to_array()?;
        if ranks.are_replicas {
            ranks.digest.store(stable_hash(&(ranks.digest.load(Relaxed), id, whole.as_bytes())), Relaxed);
        }
        let shard = || {
            let length = whole.len().div_ceil(ranks.mesh.extent(Mesh::DATA));
            let bytes = length * whole.dtype().bytes();
            let mut own = whole.as_bytes().chunks(bytes).nth(ranks.data_position()).unwrap_or_default().to_vec();
            own.resize(bytes, 0);
            Ok(Array::from_bytes(whole.dtype(), [length], own)?)
        };
        is_sharded.then(shard).transpose()
    }

    /// All of the variable `id`, of which this rank has `own`. If that is a shard, every rank must ask.
    pub(super) fn whole(&self, id: SourceId, own: Array) -> Result<Array> {
        let Some((ranks, shape)) = self.ranks.as_ref().zip(self.interface.sharded.get(&id)) else { return Ok(own) };
        let g = Graph::new();
        ranks.mesh.axes().for_each(|(axis, _)| _ = g.size(axis));
        g.output("all", g.input("own", own.dtype(), own.shape()).all_gather(g.size(Mesh::DATA), 0));
        let mut options = Options::default();
        options.mesh = ranks.mesh.clone();
        let all = ranks.world.compile(&self.device, &g, &options)?.run([("own", &own)])?.take("all")?;
        let shape = shape.eval(&Sizes::new()).expect("only a variable of a fixed shape has sharded state");
        let bytes = shape.iter().product::<usize>() * all.dtype().bytes();
        Ok(Array::from_bytes(all.dtype(), shape, all.as_bytes()[..bytes].to_vec())?)
    }

    /// Waits for every rank to reach the same point in a checkpoint, and returns the `attachment` of each.
    pub(super) fn meet_for_checkpoint(&self, attachment: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.ranks.as_ref().map_or(Ok(Vec::new()), |ranks| ranks.world.meet(Meeting::Checkpoint, attachment))
    }

    /// Whether this rank is the first of those that have the same checkpoint.
    pub(super) fn writes_checkpoints(&self) -> bool {
        self.ranks.as_ref().is_none_or(|ranks| ranks.batch.is_none() || ranks.data_position() == 0)
    }
}
