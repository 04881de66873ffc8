//! The tasks of a whole graph at one set of sizes.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, PoisonError};

use super::{Job, Profile, Task, Variant, abreast, batch};
use crate::cost::Costs;
use crate::error::Result;
use crate::fuse::Fused;
use crate::ir::NodeId;
use crate::options::Options;

/// Which candidate to take, where not the first, for the groups with each signature.
pub type Choices = BTreeMap<u64, usize>;

/// Schedules the groups of one graph, and remembers the variants that it has built.
pub struct Scheduler {
    /// The graph.
    pub fused: Fused,
    /// The scheduler of each loop's body.
    pub bodies: BTreeMap<NodeId, Scheduler>,
    pub(super) profiles: Vec<Profile>,
    /// For each group, the tasks of its variants.
    built: Mutex<Vec<HashMap<Variant, Vec<Task>>>>,
    /// For each group that shares a launch, by position, the tasks that stand in its place at any sizes.
    pub(super) sharing: BTreeMap<usize, Vec<Task>>,
    /// The shared launches that come after every group.
    batches: Vec<Task>,
}

impl Scheduler {
    /// Studies each group of `fused`, at the sizes' hints.
    pub fn new(mut fused: Fused, costs: Costs<'_>, options: &Options) -> Scheduler {
        let bodies = std::mem::take(&mut fused.bodies).into_iter();
        let bodies = bodies.map(|(id, body)| (id, Scheduler::new(body, costs, options))).collect();
        let profiles = fused.groups.iter().map(|group| Profile::new(&fused, group, costs)).collect();
        let built = Mutex::new(vec![HashMap::new(); fused.groups.len()]);
        let mut scheduler = Scheduler { fused, bodies, profiles, built, sharing: BTreeMap::new(), batches: Vec::new() };
        if options.fuse {
            let jobs: Vec<_> = scheduler.jobs(costs).collect();
            let ((batches, batched), mut sharing) = (batch::batches(&jobs), abreast::tasks(&jobs));
            sharing.extend(batched.into_iter().map(|at| (at, Vec::new())));
            (scheduler.sharing, scheduler.batches) = (sharing, batches);
        }
        scheduler
    }

    fn jobs<'a>(&'a self, costs: Costs<'a>) -> impl Iterator<Item = Job<'a>> {
        let groups = self.fused.groups.iter().zip(&self.profiles);
        groups.map(move |(group, profile)| Job { fused: &self.fused, group, profile, costs })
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
            let mut candidates = job.candidates_given(&mut products)?;
            let chosen = choices.get(&job.profile.signature).copied().filter(|&chosen| chosen < candidates.len());
            let variant = candidates.swap_remove(chosen.unwrap_or(0));
            tasks.extend_from_slice(built[at].entry(variant).or_insert_with_key(|variant| job.build(variant)));
        }
        tasks.extend_from_slice(&self.batches);
        Ok(tasks)
    }

    /// For each signature of a group here or in a loop, a description of each of its candidates.
    pub fn candidates(&self, costs: Costs<'_>) -> Result<BTreeMap<u64, Vec<String>>> {
        let mut all = BTreeMap::new();
        for (_, job) in self.jobs(costs).enumerate().filter(|(at, _)| !self.sharing.contains_key(at)) {
            all.insert(job.profile.signature, job.candidates()?.iter().map(|it| format!("{:?}", it.shape)).collect());
        }
        for body in self.bodies.values() {
            all.extend(body.candidates(costs)?);
        }
        Ok(all)
    }
}
