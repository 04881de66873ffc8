//! Stage 5: the order of the steps, their streams, and the memory of their values.
//!
//! Each pass has a file: `flow` finds what depends on what and where results live, `order` puts the steps in
//! line, `streams` lets small ones run side by side, and `arena` packs the other values. `steps` writes the
//! plan down, with `unroll` for its loops. `check` then proves it right, knowing nothing of how it was made.

mod arena;
mod check;
mod data;
mod flow;
mod order;
mod steps;
mod streams;
mod unroll;

use std::sync::Arc;

pub use check::check;
pub use data::*;
use indexmap::IndexSet;

use self::arena::{Arena, SLACK, Sharing};
use self::flow::Flow;
use self::streams::{Streams, Timeline};
use crate::cost::Costs;
use crate::error::Result;
use crate::options::Options;
use crate::schedule::{Choices, Kernel, Scheduler};

/// How much faster streams must make a run, by the cost model, to be used at all and to be given more memory.
const MIN_SPEEDUP: f64 = 1.03;
const MIN_SPEEDUP_FOR_MEMORY: f64 = 1.1;
/// A plan of more jobs than this stays on one stream, since packing for several takes quadratic time.
const MAX_SPREAD: usize = 8192;

/// The plan that runs a graph at the sizes in `costs`, and the kernels that its [`KernelId`]s stand for.
pub fn plan(
    scheduler: &Scheduler,
    costs: Costs<'_>,
    options: &Options,
    choices: &Choices,
) -> Result<(Plan, Vec<Arc<Kernel>>)> {
    let mut kernels = IndexSet::new();
    let plan = plan_graph(scheduler, costs, options, choices, false, &mut kernels)?;
    check(&plan, &scheduler.fused.core.interface)?;
    Ok((plan, kernels.into_iter().collect()))
}

/// Plans a graph or the body of a loop.
fn plan_graph(
    scheduler: &Scheduler,
    costs: Costs<'_>,
    options: &Options,
    choices: &Choices,
    is_body: bool,
    kernels: &mut IndexSet<Arc<Kernel>>,
) -> Result<Plan> {
    // A loop is one job, on one stream.
    let in_line = Options { streams: false, ..options.clone() };
    let bodies = scheduler.bodies.iter().map(|(&node, body)| {
        let mut body = plan_graph(body, costs, &in_line, choices, true, kernels)?;
        body.steps.iter_mut().for_each(|step| Arc::make_mut(&mut step.provenance).loops.insert(0, node));
        Ok((node, body))
    });
    let bodies = bodies.collect::<Result<_>>()?;

    let (core, tasks) = (&scheduler.fused.core, scheduler.tasks(costs, choices)?);
    let mut flow = Flow::new(core, &tasks, &bodies, costs.sizes)?;
    flow.lends_outputs = !is_body;
    let (timeline, arena) = lay_out(&flow, costs, options)?;
    steps::write(core, &flow, &timeline, &arena, costs.sizes, kernels)
}

/// Settles the contest between streams and memory: jobs that run side by side cannot take turns in one range.
fn lay_out(flow: &Flow<'_>, costs: Costs<'_>, options: &Options) -> Result<(Timeline, Arena)> {
    let order = order::low_memory(flow);
    let pack = |timeline: &Timeline, sharing| {
        arena::pack(flow, timeline, if options.reuse_memory { sharing } else { Sharing::Never })
    };
    let in_line = streams::assign(flow, &order, &[], costs, Streams::First);
    let tight = pack(&in_line, Sharing::Ordered)?;
    let allowed = if options.streams && order.len() <= MAX_SPREAD { Streams::Any } else { Streams::First };
    let spread = streams::assign(flow, &order, &[], costs, allowed);
    if spread.seconds() >= in_line.seconds() / MIN_SPEEDUP {
        return Ok((in_line, tight));
    }
    let loose = pack(&spread, Sharing::Ordered)?;
    if loose.bytes as f64 <= tight.bytes as f64 * SLACK {
        return Ok((spread, loose));
    }
    // A smaller arena will do if each job waits for the memory that it takes over.
    let waiting_in = |arena: Arena, streams| {
        (streams::assign(flow, &order, &arena.handovers(flow, &in_line), costs, streams), arena)
    };
    let (waiting, tight) = waiting_in(tight, Streams::Any);
    if spread.seconds() >= waiting.seconds() / MIN_SPEEDUP_FOR_MEMORY {
        return Ok((waiting, tight));
    }
    if loose.bytes as f64 <= loose.live_bytes as f64 * SLACK {
        return Ok((spread, loose));
    }
    let (waiting, snug) = waiting_in(pack(&spread, Sharing::Expected)?, Streams::AsIn(&spread));
    let is_better = snug.bytes < loose.bytes && spread.seconds() >= waiting.seconds() / MIN_SPEEDUP;
    Ok(if is_better { (waiting, snug) } else { (spread, loose) })
}
