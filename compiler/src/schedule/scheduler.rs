//! The tasks of a whole graph at one set of sizes.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, PoisonError};

use super::{FusionAnalysis, Job, Task, Variant, elementwise, horizontal, offsets};
use crate::cost::Costs;
use crate::error::Result;
use crate::fuse::FusedGraph;
use crate::ir::NodeId;
use crate::options::Options;

/// Which candidate to take, where not the first, for the fusions with each signature.
pub type Choices = BTreeMap<u64, usize>;

/// Schedules the groups of one graph, and remembers the variants that it has built.
pub struct Scheduler {
    /// The graph.
    pub fused: FusedGraph,
    /// The scheduler of each loop's body.
    pub bodies: BTreeMap<NodeId, Scheduler>,
    pub(super) analyses: Vec<FusionAnalysis>,
    /// For each fusion, the tasks of its variants.
    built: Mutex<Vec<HashMap<Variant, Vec<Task>>>>,
    /// For each fusion that shares a launch, by position, the tasks that stand in its place at any sizes.
    pub(super) sharing: BTreeMap<usize, Vec<Task>>,
    /// The shared launches that come after every fusion.
    batches: Vec<Task>,
}

impl Scheduler {
    /// Studies each fusion of `fused`, at the sizes' hints.
    pub fn new(mut fused: FusedGraph, costs: Costs<'_>, options: &Options) -> Scheduler {
        let bodies = std::mem::take(&mut fused.bodies).into_iter();
        let bodies = bodies.map(|(id, body)| (id, Scheduler::new(body, costs, options))).collect();
        let analyses = fused.fusions.iter().map(|fusion| FusionAnalysis::new(&fused, fusion, costs)).collect();
        let built = Mutex::new(vec![HashMap::new(); fused.fusions.len()]);
        let mut scheduler = Scheduler { fused, bodies, analyses, built, sharing: BTreeMap::new(), batches: Vec::new() };
        if options.fuse {
            let jobs: Vec<_> = scheduler.jobs(costs).collect();
            let ((batches, batched), mut sharing) =
                (elementwise::multi_tensor_apply::batches(&jobs), horizontal::tasks(&jobs));
            sharing.extend(batched.into_iter().map(|at| (at, Vec::new())));
            (scheduler.sharing, scheduler.batches) = (sharing, batches);
        }
        scheduler
    }

    fn jobs<'a>(&'a self, costs: Costs<'a>) -> impl Iterator<Item = Job<'a>> {
        let groups = self.fused.fusions.iter().zip(&self.analyses);
        groups.map(move |(fusion, analysis)| Job { fused: &self.fused, fusion, analysis, costs })
    }

    /// The tasks that compute the graph at the sizes in `costs`, each after those that it reads from.
    pub fn tasks(&self, costs: Costs<'_>, choices: &Choices) -> Result<Vec<Task>> {
        let mut built = self.built.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut tasks, mut products) = (Vec::new(), HashMap::new());
        for (at, job) in self.jobs(costs).enumerate() {
            if let Some(shared) = self.sharing.get(&at) {
                tasks.extend_from_slice(shared);
                continue;
            }
            let mut candidates = job.cached_candidates(&mut products)?;
            let chosen = choices.get(&job.analysis.signature).copied().filter(|&chosen| chosen < candidates.len());
            let variant = candidates.swap_remove(chosen.unwrap_or(0));
            tasks.extend_from_slice(built[at].entry(variant).or_insert_with_key(|variant| job.build(variant)));
        }
        tasks.extend_from_slice(&self.batches);
        Ok(offsets::share_kernels(tasks))
    }

    /// The signature of the first fusion that computes `node`.
    pub fn signature(&self, node: NodeId) -> Option<u64> {
        let at = self.fused.fusions.iter().position(|it| it.members.iter().any(|member| member.node == node))?;
        Some(self.analyses[at].signature)
    }

    /// For each signature of a fusion here or in a loop, a description of each of its candidates.
    pub fn candidates(&self, costs: Costs<'_>) -> Result<BTreeMap<u64, Vec<String>>> {
        let mut all = BTreeMap::new();
        for (_, job) in self.jobs(costs).enumerate().filter(|(at, _)| !self.sharing.contains_key(at)) {
            all.insert(
                job.analysis.signature,
                job.candidates()?.iter().map(|it| format!("{:?}", it.strategy)).collect(),
            );
        }
        for body in self.bodies.values() {
            all.extend(body.candidates(costs)?);
        }
        Ok(all)
    }
}
