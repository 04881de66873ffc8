//! Stage 6: the order of the steps, their streams, and the memory of their values.
//!
//! | File | Does |
//! | --- | --- |
//! | `dataflow` | builds the dependency graph of the jobs, and binds outputs and updates to their buffers |
//! | `collectives` | chains the jobs that need other ranks, in the same order on each |
//! | `order` | sorts the jobs topologically, for a low peak of memory |
//! | `streams` | assigns streams and waits, by the times from `estimate` |
//! | `liveness` | finds the live range of each temporary, and coalesces those that are updated in place |
//! | `arena` | gives each live range an offset in the arena |
//! | `loops` | lays out the buffers of each loop, whose body is a plan of its own |
//! | `steps` | writes the [`Plan`], which `tree` walks |
//! | `parametric` | keeps the formulas of its numbers, so that it serves other sizes too |
//! | `trips` | keeps such a plan for sizes that only count the trips of loops |
//! | `phases` | cuts it where a caller that allocates for itself can free memory |
//! | `check` | proves the plan free of races, knowing nothing of how it was made |

mod arena;
mod check;
mod collectives;
mod data;
mod dataflow;
mod estimate;
mod liveness;
mod loops;
mod order;
mod parametric;
mod phases;
mod steps;
mod streams;
mod tree;
mod trips;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use check::check;
pub use data::*;
use indexmap::IndexSet;
pub use loops::{LoopCall, LoopCommand, LoopLayout, Ring};
pub use parametric::{ParametricPlan, Scope};
pub use phases::{Phase, Phases};
pub use tree::Visit;
pub use trips::PlansByTrips;

use self::arena::{Arena, Reuse};
use self::dataflow::Dataflow;
use self::streams::{StreamPolicy, Timeline};
use crate::cost::Costs;
use crate::error::Result;
use crate::ir::{Kind, Loop, NodeId};
use crate::options::Options;
use crate::schedule::{Choices, Kernel, Scheduler, Task};

/// The estimated speedup that justifies more than one stream.
const MIN_SPEEDUP: f64 = 1.03;
/// The estimated speedup that justifies a larger arena.
const MIN_SPEEDUP_FOR_MEMORY: f64 = 1.1;
/// A plan of more jobs than this stays on one stream, since packing the arena for several takes quadratic time.
const MAX_CONCURRENT_JOBS: usize = 8192;

/// The plan that runs a graph at the sizes in `costs`, and the kernels that its [`KernelId`]s stand for.
pub fn plan(
    scheduler: &Scheduler,
    costs: Costs<'_>,
    options: &Options,
    choices: &Choices,
) -> Result<(Plan, Vec<Arc<Kernel>>)> {
    let mut planner = Planner { costs, options, choices, kernels: IndexSet::new() };
    let plan = planner.plan(scheduler, None, &[], |draft| Ok(draft.plan))?;
    check(&plan, &scheduler.fused.core.interface)?;
    Ok((plan, planner.kernels.into_iter().collect()))
}

/// As [`plan`], for all the sizes in the scope that call for the same variants of the kernels.
pub fn parametric_plan(
    scheduler: &Scheduler,
    costs: Costs<'_>,
    options: &Options,
    choices: &Choices,
) -> Result<(ParametricPlan, Scope, Vec<Arc<Kernel>>)> {
    let mut planner = Planner { costs, options, choices, kernels: IndexSet::new() };
    let (plan, scope) = planner.plan(scheduler, None, &[], |Draft { plan, tasks, flow, timeline }| {
        check(&plan, &scheduler.fused.core.interface)?;
        Ok((ParametricPlan::new(plan, &flow, &timeline), Scope::of(&flow, tasks)?))
    })?;
    Ok((plan, scope, planner.kernels.into_iter().collect()))
}

/// A plan, with what it was written from.
struct Draft<'a> {
    plan: Plan,
    tasks: &'a [Task],
    flow: Dataflow<'a>,
    timeline: Timeline,
}

/// A loop's body that has been planned.
struct Planned {
    plan: Plan,
    /// Those of the loop's state.
    rings: Vec<Ring>,
}

impl Planned {
    fn of(draft: Draft<'_>) -> Result<Planned> {
        Ok(Planned { plan: draft.plan, rings: draft.flow.rings })
    }
}

struct Planner<'a> {
    costs: Costs<'a>,
    options: &'a Options,
    choices: &'a Choices,
    /// The distinct kernels so far, which a graph shares with the bodies of its loops.
    kernels: IndexSet<Arc<Kernel>>,
}

/// When and where each job runs, and where each value lies.
struct Assignment {
    timeline: Timeline,
    arena: Arena,
}

impl Planner<'_> {
    /// Plans the graph, or the body of `looped`, which is the last of the `loops` that lie in each other.
    fn plan<T>(
        &mut self,
        scheduler: &Scheduler,
        looped: Option<&Loop>,
        loops: &[NodeId],
        finish: impl FnOnce(Draft<'_>) -> Result<T>,
    ) -> Result<T> {
        let bodies = self.plan_bodies(scheduler, loops)?;
        let tasks = scheduler.tasks(self.costs, self.choices)?;
        let flow = Dataflow::new(&scheduler.fused, &tasks, &bodies, self.costs.sizes, looped)?;
        let assignment = self.assign(&flow)?;
        let plan = steps::write(&flow, &assignment, loops, &mut self.kernels)?;
        finish(Draft { plan, tasks: &tasks, flow, timeline: assignment.timeline })
    }

    fn plan_bodies(&mut self, scheduler: &Scheduler, loops: &[NodeId]) -> Result<BTreeMap<NodeId, Planned>> {
        let mut bodies = BTreeMap::new();
        for (&node, body) in &scheduler.bodies {
            if let Kind::Loop(inner) = &scheduler.fused.core[node].kind {
                bodies.insert(node, self.plan(body, Some(inner), &[loops, &[node]].concat(), Planned::of)?);
            }
        }
        Ok(bodies)
    }

    /// Assigns streams and memory together, because they compete: jobs that run concurrently cannot share memory.
    ///
    /// Take two independent chains of kernels with a 1 MiB temporary each. On one stream they need 1 MiB, and on two
    /// they need 2 MiB. In between lie plans on two streams where a job waits for the memory that it reuses.
    fn assign(&self, flow: &Dataflow<'_>) -> Result<Assignment> {
        let order = order::for_low_memory(flow);
        let schedule = |policy, waits: &[_]| streams::assign(flow, &order, waits, self.costs, policy);
        let pack = |timeline: &Timeline, reuse| {
            arena::pack(flow, timeline, if self.options.reuse_memory { reuse } else { Reuse::Never })
        };

        let serial = schedule(StreamPolicy::Single, &[]);
        let serial_arena = pack(&serial, Reuse::WhenOrdered)?;
        // A whole loop is one job of the graph around it, so its body has one stream.
        let may_overlap = self.options.streams && !flow.is_body && order.len() <= MAX_CONCURRENT_JOBS;
        if may_overlap && !flow.chain.is_empty() {
            let timeline = schedule(StreamPolicy::Overlapped, &[]);
            return Ok(Assignment { arena: pack(&timeline, Reuse::WhenOrdered)?, timeline });
        }
        let timeline = may_overlap.then(|| schedule(StreamPolicy::EarliestStart, &[]));
        let Some(timeline) = timeline.filter(|timeline| timeline.is_faster_than(&serial, MIN_SPEEDUP)) else {
            return Ok(Assignment { timeline: serial, arena: serial_arena });
        };
        let concurrent = Assignment { arena: pack(&timeline, Reuse::WhenOrdered)?, timeline };
        if concurrent.arena.is_about_as_small_as(serial_arena.bytes) {
            return Ok(concurrent);
        }

        // The streams cost memory. Try the serial plan's arena, with a wait wherever memory is reused.
        let with_reuse_waits = |arena: Arena, policy| Assignment {
            timeline: schedule(policy, &arena.reuse_dependencies(flow, &serial)),
            arena,
        };
        let smallest = with_reuse_waits(serial_arena, StreamPolicy::EarliestStart);
        if !concurrent.timeline.is_faster_than(&smallest.timeline, MIN_SPEEDUP_FOR_MEMORY) {
            return Ok(smallest);
        }
        if concurrent.arena.is_about_as_small_as(concurrent.arena.live_bytes) {
            return Ok(concurrent);
        }

        // Those waits cost too much time. Keep the streams, and add only the waits that should cost nothing.
        let arena = pack(&concurrent.timeline, Reuse::WhenLikelyFree)?;
        let compromise = with_reuse_waits(arena, StreamPolicy::SameAs(&concurrent.timeline));
        let is_smaller = compromise.arena.bytes < concurrent.arena.bytes;
        let is_slower = concurrent.timeline.is_faster_than(&compromise.timeline, MIN_SPEEDUP);
        Ok(if is_smaller && !is_slower { compromise } else { concurrent })
    }
}
