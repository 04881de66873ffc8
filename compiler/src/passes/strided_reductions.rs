//! Transposes a large view before a reduction whose threads would each load it from a sector of their own.
//!
//! A reduction has adjacent threads along its axes or along the last of the others. In `softmax(x.transpose(2, 3), 1)` neither
//! is adjacent in memory, whereas a map transposes through shared memory at full speed.

use std::collections::BTreeSet;

use super::Graph;
use crate::error::Result;
use crate::ir::{Core, Kind, NodeId};
use crate::patterns::SECTOR_BYTES;

/// A smaller tensor is served by the caches in about the time of a launch.
const MIN_BYTES: f64 = 1e6;
/// The most nodes that are searched for what a reduction's terms are computed from.
const MAX_SEARCHED: usize = 16;

pub fn run(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    let mut views = BTreeSet::new();
    for node in core.nodes() {
        let (Kind::Reduce(_, axes), &[terms]) = (&node.kind, &node.args[..]) else { continue };
        let mut pending = BTreeSet::from([terms]);
        for _ in 0..MAX_SEARCHED {
            let Some(id) = pending.pop_last() else { break };
            if let Kind::Map(_) = core[id].kind {
                pending.extend(&core[id].args);
            }
            views.extend(is_scattered_for(graph, id, axes).then_some(id));
        }
    }
    graph.replace(
        |id| views.contains(&id).then_some(()),
        |builder, site, ()| {
            let view = builder.add(site.node.kind.clone(), &site.args)?;
            builder.copy(view)
        },
    )
}

/// Whether `id` is a large permutation of a tensor, and a reduction over `axes` has no way to read it in whole sectors.
fn is_scattered_for(graph: &Graph<'_>, id: NodeId, axes: &[usize]) -> bool {
    let (core, costs) = (&graph.core, graph.costs);
    let (Kind::View(view), &[viewed]) = (&core[id].kind, &core[id].args[..]) else { return false };
    let stored = &core[viewed].ty;
    let Some((_, strides)) = stored.shape.flatten(&view.index).as_strided(view.shape.len()) else { return false };
    let long = Vec::from_iter((0..view.shape.len()).filter(|&axis| view.shape[axis] != 1));
    let last_kept = long.iter().rfind(|axis| !axes.contains(axis));
    let mut walked = long.iter().filter(|axis| axes.contains(axis)).chain(last_kept);
    stored.shape.elements() == view.shape.elements()
        && costs.bytes(stored.dtype, &stored.shape.elements()) >= MIN_BYTES
        && strides.iter().any(|stride| *stride == 1)
        && walked.all(|&axis| costs.bytes(stored.dtype, &strides[axis]) >= SECTOR_BYTES)
}
