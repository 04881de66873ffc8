//! Gives the products on the tensor cores operands that lie in whole vectors of 16 bytes, where that pays.
//!
//! An operand that lies otherwise is fetched element by element, at a tenth of the speed. `widen` lengthens the rows of
//! intermediate values, so that the kernels which make them anyway write aligned rows. `repack` then copies what is still
//! out of line. Both only rewrite the graph: padding is a masked view, and a copy is a cast to the same dtype.

mod operand;
mod product;
mod repack;
mod widen;

use std::collections::BTreeSet;

use super::chain::chains;
use crate::cost::Costs;
use crate::error::Result;
use crate::ir::{Core, Kind, Loop, NodeId};

/// The longest unit that rows are padded to, in vectors. It is a line of the cache.
const LINE_VECTORS: i64 = 8;
/// A row grows by at most one part in this many for a longer unit than a vector.
const SPARE_PARTS: i64 = 32;

/// The [prepared](super::prepare()) `core` and its loops with aligned operands, unless nothing gains. `folds` says whether
/// the copies of weights will be made once, ahead of the runs.
pub fn with_aligned_operands(core: &Core, costs: Costs<'_>, folds: bool) -> Result<Option<Core>> {
    if !costs.target.has_tensor_cores() {
        return Ok(None);
    }
    let mut best = with_aligned_bodies(core, costs)?;
    for pass in [widen::with_longer_rows, repack::with_copied_operands] {
        let core = best.as_ref().unwrap_or(core);
        let linked = chained(core, costs);
        // An attention is left as one only where a chain takes it, and padding may change what a chain takes for a score.
        best = pass(core, &linked, costs, folds)?.filter(|new| chained(new, costs).len() == linked.len()).or(best);
    }
    Ok(best)
}

fn with_aligned_bodies(core: &Core, costs: Costs<'_>) -> Result<Option<Core>> {
    if !core.nodes().iter().any(|node| matches!(node.kind, Kind::Loop(_))) {
        return Ok(None);
    }
    let mut has_changed = false;
    let new = core.transform(|new, node, args| match &node.kind {
        Kind::Loop(it) if let Some(body) = with_aligned_operands(&it.body, costs, false)? => {
            has_changed = true;
            new.add(Kind::Loop(Loop { body, ..(**it).clone() }.into()), args, node.origin)
        }
        kind => new.add(kind.clone(), args, node.origin),
    })?;
    Ok(has_changed.then_some(new))
}

/// The nodes that chains compute, which have their own ways with ragged lengths.
fn chained(core: &Core, costs: Costs<'_>) -> BTreeSet<NodeId> {
    chains(core, costs).into_iter().flat_map(|(end, chain)| chain.between.into_iter().chain([end])).collect()
}

/// `length` if it is whole vectors of `lanes`, and otherwise the length that it is padded to.
fn padded(length: i64, lanes: i64) -> i64 {
    let spare = |unit: i64| (-length).rem_euclid(unit);
    let units = (0..=LINE_VECTORS.ilog2()).rev().map(|bits| lanes << bits);
    let cheap = units.map(spare).find(|&it| it <= length / SPARE_PARTS && spare(lanes) != 0);
    length.saturating_add(cheap.unwrap_or(spare(lanes)))
}
