//! The tasks of a whole graph at one set of sizes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Mutex, PoisonError};

use super::horizontal::HorizontalFusions;
use super::matmul::CandidateCache;
use super::{FusionAnalysis, FusionVariant, Job, Task, offsets};
use crate::cost::Costs;
use crate::error::Result;
use crate::fuse::FusedGraph;
use crate::ir::NodeId;
use crate::lower::Place;
use crate::options::Options;

/// Which candidate to take, where not the first, for the fusions with each signature.
pub type Choices = BTreeMap<u64, usize>;

/// Schedules the fusions of one graph, and remembers the variants that it has built.
pub struct Scheduler {
    /// The graph.
    pub fused: FusedGraph,
    /// The scheduler of each loop's body.
    pub bodies: BTreeMap<NodeId, Scheduler>,
    analyses: Vec<FusionAnalysis>,
    /// For each fusion, the tasks of its variants.
    built: Mutex<Vec<HashMap<FusionVariant, Vec<Task>>>>,
    horizontal: HorizontalFusions,
}

impl Scheduler {
    /// Analyses each fusion of `fused`, at the sizes' hints.
    pub fn new(mut fused: FusedGraph, costs: Costs<'_>, options: &Options) -> Scheduler {
        let bodies = std::mem::take(&mut fused.bodies).into_iter();
        let mut scheduler = Scheduler {
            bodies: bodies.map(|(id, body)| (id, Scheduler::new(body, costs, options))).collect(),
            analyses: fused.fusions.iter().map(|fusion| FusionAnalysis::new(&fused, fusion, costs)).collect(),
            built: Mutex::new(vec![HashMap::new(); fused.fusions.len()]),
            horizontal: HorizontalFusions::default(),
            fused,
        };
        if options.fuse {
            scheduler.horizontal = HorizontalFusions::find(&Vec::from_iter(scheduler.jobs(costs)));
        }
        scheduler
    }

    /// The fusion at `position`, to be scheduled at the sizes in `costs`.
    pub(super) fn job<'a>(&'a self, position: usize, costs: Costs<'a>) -> Job<'a> {
        Job { fused: &self.fused, fusion: &self.fused.fusions[position], analysis: &self.analyses[position], costs }
    }

    fn jobs<'a>(&'a self, costs: Costs<'a>) -> impl Iterator<Item = Job<'a>> {
        (0..self.analyses.len()).map(move |position| self.job(position, costs))
    }

    /// The tasks that compute the graph at the sizes in `costs`, each after those that it reads from.
    pub fn tasks(&self, costs: Costs<'_>, choices: &Choices) -> Result<Vec<Task>> {
        let mut built = self.built.lock().unwrap_or_else(PoisonError::into_inner);
        let mut tasks = Vec::new();
        let mut cache = Default::default();
        let mut by_products = BTreeSet::new();
        for (position, job) in self.jobs(costs).enumerate() {
            if let Some(replacement) = self.horizontal.replacements.get(&position) {
                tasks.extend_from_slice(replacement);
                continue;
            }
            if job.fusion.members.iter().all(|member| by_products.contains(&member.node)) {
                continue;
            }
            let variant = job.chosen(choices, &mut cache)?;
            let own = built[position].entry(variant).or_insert_with_key(|variant| job.build(variant));
            let is_written =
                |sum: &NodeId| own.iter().flat_map(|task| &task.writes).any(|it| it.0 == Place::Node(*sum));
            by_products.extend(self.fused.by_products(job.fusion).map(|(sum, _)| sum).filter(is_written));
            tasks.extend_from_slice(own);
        }
        tasks.extend_from_slice(&self.horizontal.trailing);
        Ok(offsets::share_kernels(tasks))
    }

    /// The signature of the first fusion that computes `node`.
    pub fn signature(&self, node: NodeId) -> Option<u64> {
        let position = self.fused.fusions.iter().position(|fusion| fusion.member(node).is_some())?;
        Some(self.analyses[position].signature)
    }

    /// For each signature of a fusion here or in a loop, a description of each of its candidates.
    pub fn candidates<'a>(&'a self, costs: Costs<'_>) -> Result<BTreeMap<u64, Vec<String>>> {
        let mut descriptions = BTreeMap::new();
        let by_signature = |(scheduler, position): (&'a Scheduler, usize)| {
            (scheduler.analyses[position].signature, (scheduler, position))
        };
        for (signature, (scheduler, position)) in
            BTreeMap::from_iter(self.variable_fusions().into_iter().map(by_signature))
        {
            let candidates = scheduler.job(position, costs).candidates()?;
            descriptions
                .insert(signature, candidates.iter().map(|variant| format!("{:?}", variant.strategy)).collect());
        }
        Ok(descriptions)
    }

    /// Each fusion here or in a loop, as its scheduler and its position there. Horizontally fused ones are left out, since
    /// their kernels are the same at any sizes.
    pub(super) fn variable_fusions(&self) -> Vec<(&Scheduler, usize)> {
        let positions =
            (0..self.analyses.len()).filter(|position| !self.horizontal.replacements.contains_key(position));
        positions
            .map(|position| (self, position))
            .chain(self.bodies.values().flat_map(Scheduler::variable_fusions))
            .collect()
    }
}

impl Job<'_> {
    /// The candidate that `choices` name, or else the first.
    pub(super) fn chosen(self, choices: &Choices, cache: &mut CandidateCache) -> Result<FusionVariant> {
        let mut candidates = self.cached_candidates(cache)?;
        let chosen = choices.get(&self.analysis.signature).copied().filter(|&chosen| chosen < candidates.len());
        Ok(candidates.swap_remove(chosen.unwrap_or(0)))
    }
}
