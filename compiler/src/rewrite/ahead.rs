//! Splits off what depends on weights alone, to be computed once when they are bound.

use super::nature::{Known, Nature, Survey};
use crate::cost::Costs;
use crate::error::Result;
use crate::ir::{Core, Kind, NodeId, Role, Source, SourceId, View};
use crate::scalar::Func;

/// A graph in two parts.
pub struct Split {
    /// What each run computes. After the sources of the whole graph, it has a weight for each output of `ahead`.
    pub run: Core,
    /// What is computed from the weights, if anything is.
    pub ahead: Option<Core>,
}

/// Moves what it can from the run of `parts` to the graph ahead. Views that a reader can follow for nothing stay in the
/// run, and so does whatever would take much more memory than the weights that it comes from.
pub fn split(parts: Split, costs: Costs<'_>) -> Result<Split> {
    let Split { run: core, ahead } = parts;
    let (survey, mut natures) = (Survey::new(&core.interface, costs), Vec::<Nature>::new());
    for node in core.nodes() {
        let args: Vec<_> = node.args.iter().map(|arg| natures[arg.index()]).collect();
        natures.push(survey.nature(&node.kind, &node.ty, &args));
    }
    // For each node that the run needs, the operands of products that it is.
    let mut needed: Vec<Option<[bool; 2]>> = vec![None; natures.len()];
    core.results().for_each(|node| needed[node.index()] = Some([false; 2]));
    let mut is_folded = vec![false; natures.len()];
    for id in core.ids().rev() {
        let (Some(sides), nature, node) = (needed[id.index()], natures[id.index()], &core[id]) else { continue };
        is_folded[id.index()] = match &node.kind {
            Kind::View(view) if nature.known == Known::Ahead && sides.contains(&true) => {
                nature.elements <= natures[node.args[0].index()].elements && !is_matrix(&core, view, node.args[0])
            }
            // A copy is there for its layout, and whatever made it has weighed the memory of its padding.
            Kind::Map(Func::Cast(to)) if *to == core[node.args[0]].ty.dtype && nature.known == Known::Ahead => true,
            _ => nature.is_folded,
        };
        for (side, arg) in node.args.iter().enumerate().filter(|_| !is_folded[id.index()]) {
            needed[arg.index()].get_or_insert_default()[side % 2] |= node.kind == Kind::Matmul;
        }
    }
    if !is_folded.contains(&true) {
        return Ok(Split { run: core, ahead });
    }

    let (mut run, mut ahead) = (core.emptied(), ahead.unwrap_or_else(|| core.emptied()));
    // The weights that were folded before are numbered afresh, since the run may no longer need them all.
    let (own, earlier) = (ahead.interface.sources.len(), std::mem::take(&mut ahead.outputs));
    run.interface.sources.truncate(own);
    let folded_before = |id: NodeId| match core[id].kind {
        Kind::Source(source, _) => source.index().checked_sub(own).map(|at| earlier[at].1),
        _ => None,
    };
    let is_behind = core.reachable(core.ids().filter(|id| is_folded[id.index()]));
    let [mut moved, mut early] = [(); 2].map(|()| vec![NodeId::new(0); natures.len()]);
    for id in core.ids() {
        let node = &core[id];
        if let Some(known) = folded_before(id) {
            early[id.index()] = known;
        } else if is_behind[id.index()] {
            let args: Vec<_> = node.args.iter().map(|arg| early[arg.index()]).collect();
            early[id.index()] = ahead.add(node.kind.clone(), &args, node.origin)?;
        }
        let Some([_, is_right]) = needed[id.index()] else { continue };
        moved[id.index()] = if is_folded[id.index()] || folded_before(id).is_some() {
            // Products read fastest along their inner axis.
            let turned = |core: &mut Core, x: NodeId| match is_right && is_folded[id.index()] {
                true => core.add_transposed(x, node.origin),
                false => Ok(x),
            };
            let (kept, source) = (turned(&mut ahead, early[id.index()])?, SourceId::new(run.interface.sources.len()));
            let (name, ty, origin) = (format!("folded {}", ahead.outputs.len()), ahead[kept].ty.clone(), node.origin);
            let weight = run.add(Kind::Source(source, ty.clone()), &[], origin)?;
            ahead.outputs.push((name.clone(), kept));
            run.interface.sources.push(Source { name, role: Role::Weight, ty, init: None, range: None, origin });
            turned(&mut run, weight)?
        } else {
            let args: Vec<_> = node.args.iter().map(|arg| moved[arg.index()]).collect();
            run.add(node.kind.clone(), &args, node.origin)?
        };
    }
    run.adopt_results(&core, |node| moved[node.index()]);
    Ok(Split { run: run.pruned()?, ahead: Some(ahead.pruned()?) })
}

/// Whether the rows or the columns of `view` lie in the memory of `from` as a product can read them.
fn is_matrix(core: &Core, view: &View, from: NodeId) -> bool {
    let rank = view.shape.len();
    let strides = core[from].ty.shape.flatten(&view.index).as_strided(rank).filter(|_| view.mask.is_empty());
    strides.is_some_and(|(_, strides)| (rank - 2..rank).any(|axis| strides[axis] == 1 || view.shape[axis] == 1))
}
