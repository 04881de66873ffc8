//! Weight prepacking: splits off what depends on weights alone, to be computed once when they are bound.
//!
//! In `x @ concat([wq, wk, wv])` the concat moves to a second graph, and the run reads its result as one more weight. A
//! view that its reader can follow for nothing stays in the run, and so does whatever would take much more memory than
//! the weights that it comes from.

use super::Graph;
use crate::cost::Costs;
use crate::error::Result;
use crate::ir::{Core, Kind, NodeId, OriginId, Output, Role, Source, SourceId, View};
use crate::patterns::MatrixLayout;
use crate::rewrite::cost_analysis::{CostAnalysis, CostInfo, Known};
use crate::scalar::Func;
use crate::size::Var;

/// How the run needs a node.
#[derive(Clone, Copy, Default)]
struct Need {
    /// Whether it is an operand of a matmul.
    is_operand: bool,
    is_right_operand: bool,
    /// Whether it is decoded together with quantised weights, as their scales are.
    is_decoded: bool,
    /// Whether the run reads it as a weight, and does not compute it.
    is_prepacked: bool,
}

/// Moves what it can from `graph` to `once`, which may hold the work of an earlier application.
pub fn run(graph: &Graph<'_>, once: &mut Option<Core>) -> Result<Option<Core>> {
    let core = &graph.core;
    let needs = needs(core, graph.costs);
    let is_prepacked = |id: &NodeId| needs[id.index()].is_some_and(|need| need.is_prepacked);
    if !core.ids().any(|id| is_prepacked(&id)) {
        return Ok(None);
    }

    let mut packing = once.take().unwrap_or_else(|| core.emptied());
    // The weights that were prepacked before are numbered afresh, since the run may no longer need them all.
    let earlier_outputs = std::mem::take(&mut packing.outputs);
    let user_sources = packing.interface.sources.len();
    let prepacked_earlier = |id: NodeId| match core[id].kind {
        Kind::Source(source, _) => source.index().checked_sub(user_sources).map(|at| earlier_outputs[at].1),
        _ => None,
    };
    let mut run = core.emptied();
    run.interface.sources.truncate(user_sources);

    let is_packing_work = core.reachable(core.ids().filter(is_prepacked));
    let mut in_packing = vec![NodeId::new(0); needs.len()];
    let mut in_run = in_packing.clone();
    for id in core.ids() {
        if let Some(earlier) = prepacked_earlier(id) {
            in_packing[id.index()] = earlier;
        } else if is_packing_work[id.index()] {
            in_packing[id.index()] = packing.add_like(&core[id], &in_packing)?;
        }
        let Some(need) = needs[id.index()] else { continue };
        in_run[id.index()] = if need.is_prepacked || prepacked_earlier(id).is_some() {
            // Matmuls read fastest along their inner axis.
            let is_transposed = need.is_prepacked && need.is_right_operand;
            add_weight(&mut run, &mut packing, in_packing[id.index()], is_transposed, core[id].origin)?
        } else {
            run.add_like(&core[id], &in_run)?
        };
    }
    run.adopt_results(core, |node| in_run[node.index()]);
    *once = Some(packing.pruned()?);
    Ok(Some(run))
}

/// For each node, how the run needs it, if it does.
fn needs(core: &Core, costs: Costs<'_>) -> Vec<Option<Need>> {
    let analysis = CostAnalysis::new(&core.interface, costs);
    let mut infos = Vec::<CostInfo>::new();
    for node in core.nodes() {
        let args: Vec<_> = node.args.iter().map(|arg| infos[arg.index()]).collect();
        infos.push(analysis.cost_info(&node.kind, &node.ty, &args));
    }
    let mut needs = vec![None; infos.len()];
    core.results().for_each(|node| needs[node.index()] = Some(Need::default()));
    for id in core.ids().rev() {
        let Some(need) = &mut needs[id.index()] else { continue };
        let node = &core[id];
        let info = infos[id.index()];
        need.is_prepacked = match &node.kind {
            Kind::View(view) if info.known == Known::Ahead && need.is_operand => {
                let viewed = node.args[0];
                info.elements <= infos[viewed.index()].elements && !is_readable_in_place(core, view, viewed)
            }
            // A copy is there for its layout, and whatever made it has weighed the memory of its padding.
            Kind::Map(Func::Copy) if info.known == Known::Ahead => true,
            Kind::Map(_) if need.is_decoded => false,
            _ => info.is_folded,
        };
        if need.is_prepacked {
            continue;
        }
        let is_decoded = need.is_decoded || info.known == Known::Coded;
        for (position, arg) in node.args.iter().enumerate() {
            let need = needs[arg.index()].get_or_insert_default();
            need.is_decoded |= is_decoded;
            need.is_operand |= node.kind.is_matmul();
            need.is_right_operand |= node.kind.is_matmul() && position == 1;
        }
    }
    needs
}

/// Whether the rows or the columns of `view` are contiguous in `viewed`, so that a matmul can read it where it is.
fn is_readable_in_place(core: &Core, view: &View, viewed: NodeId) -> bool {
    let rank = view.shape.len();
    let offset = core[viewed].ty.shape.flatten(&view.index);
    let axis = |axis: usize| (Var::new(axis), &view.shape[axis]);
    MatrixLayout::of(&offset, axis(rank - 2), axis(rank - 1)).is_some_and(|layout| {
        view.mask.is_empty()
            && layout.start.as_strided(rank).is_some()
            && (layout.rows.is_contiguous() || layout.columns.is_contiguous())
    })
}

/// Makes `value` an output of `packing`, and returns the node of `run` that reads it back.
fn add_weight(
    run: &mut Core,
    packing: &mut Core,
    value: NodeId,
    is_transposed: bool,
    origin: OriginId,
) -> Result<NodeId> {
    let stored = if is_transposed { packing.builder(origin).transpose(value)? } else { value };
    let name = format!("folded {}", packing.outputs.len());
    let ty = packing[stored].ty.clone();
    packing.outputs.push((Output::Named(name.clone()), stored));
    let weight = run.add(Kind::Source(SourceId::new(run.interface.sources.len()), ty.clone()), &[], origin)?;
    run.interface.sources.push(Source { name, role: Role::Weight, ty, init: None, range: None, origin });
    if is_transposed { run.builder(origin).transpose(weight) } else { Ok(weight) }
}
