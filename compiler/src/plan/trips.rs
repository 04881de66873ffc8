//! Keeps a plan for other numbers of trips. A size that only counts those changes a few of its numbers, and nothing else.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use super::{ParametricPlan, Plan, Scope, check, parametric_plan, plan};
use crate::cost::Costs;
use crate::error::Result;
use crate::ir::{Core, Kind};
use crate::options::Options;
use crate::schedule::{Choices, Cover, FusionVariant, Kernel, Scheduler};
use crate::size::{Size, Sizes};

/// The planner of one graph, which remembers its last plan if the graph has such sizes.
pub struct PlansByTrips {
    counters: BTreeSet<Arc<str>>,
    last: Mutex<Option<Arc<Kept>>>,
}

struct Kept {
    /// All else that it was planned for.
    key: (Sizes, Vec<FusionVariant>, Options),
    plan: ParametricPlan,
    scope: Scope,
    kernels: Vec<Arc<Kernel>>,
}

impl PlansByTrips {
    /// For the graph `core`, after fusion.
    pub fn new(core: &Core) -> PlansByTrips {
        let trips = |kind: &Kind| if let Kind::Loop(it) = kind { it.trips.symbols() } else { BTreeSet::new() };
        let mut counters = BTreeSet::from_iter(core.nodes().iter().flat_map(|node| trips(&node.kind)));
        if !counters.is_empty() {
            let extents = core.nodes().iter().flat_map(|node| node.ty.shape.iter());
            extents.flat_map(Size::symbols).for_each(|symbol| _ = counters.remove(&symbol));
        }
        PlansByTrips { counters, last: Mutex::default() }
    }

    /// As [`plan`].
    pub fn plan(
        &self,
        scheduler: &Scheduler,
        costs: Costs<'_>,
        options: &Options,
        choices: &Choices,
    ) -> Result<(Plan, Vec<Arc<Kernel>>)> {
        if self.counters.is_empty() {
            return plan(scheduler, costs, options, choices);
        }
        let mut others = costs.sizes.clone();
        others.retain(|name, _| !self.counters.contains(name.as_str()));
        let key = (others, Cover::new(scheduler, costs)?.variants(costs, choices)?, options.clone());
        let last = || self.last.lock().unwrap_or_else(PoisonError::into_inner);
        let known = last().clone().filter(|kept| kept.key == key && kept.scope.contains(costs.sizes));
        let is_checked = known.is_none();
        let kept = match known {
            Some(kept) => kept,
            None => {
                let (plan, scope, kernels) = parametric_plan(scheduler, costs, options, choices)?;
                last().insert(Arc::new(Kept { key, plan, scope, kernels })).clone()
            }
        };
        let plan = kept.plan.at(costs.sizes)?;
        if !is_checked {
            check(&plan, &scheduler.fused.core.interface)?;
        }
        Ok((plan, kept.kernels.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dtype::DType;
    use crate::graph::Graph;
    use crate::target::Target;

    #[test]
    fn other_trips_get_the_same_plan_without_planning() {
        let g = Graph::new();
        let (x, w) = (g.input("x", DType::F32, [64, 300]), g.input("w", DType::F32, [300, 300]));
        let [y, z] = g.repeat(g.size("trips"), |step| {
            let (wide, narrow) = (step.carry(x), step.carry(x.sum(1)));
            step.next(wide, wide.matmul(w).tanh() - wide.mean(..));
            step.next(narrow, narrow + wide.max(1));
            [step.last(wide), step.last(narrow)]
        });
        g.output("y", y.sum(1) + z);
        let (options, target) = (Options::default(), Target::emulated());
        let compiled = crate::compile(&g.core().unwrap(), &options, &target).unwrap();
        let plans = PlansByTrips::new(&compiled.fused().core);
        let mut first = None;
        for trips in [5, 0, 1, 2, 1_000_001, 700, 6] {
            let sizes = Sizes::from([("trips".into(), trips)]);
            let (scheduler, costs, choices) = (compiled.scheduler(), compiled.costs(&sizes), Choices::new());
            let (reused, _) = plans.plan(scheduler, costs, &options, &choices).unwrap();
            assert_eq!(reused, plan(scheduler, costs, &options, &choices).unwrap().0);
            let kept = plans.last.lock().unwrap().clone().unwrap();
            assert!(Arc::ptr_eq(first.get_or_insert(kept.clone()), &kept), "{trips} trips were planned");
        }
    }
}
