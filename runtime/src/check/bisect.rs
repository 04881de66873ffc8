//! Finding where a wrong result first went wrong, in few runs.

use symfuse_compiler::ir::{Core, Kind, NodeId};

use crate::Result;

/// A node at or before `wrong` that differs, though what it is computed from does not.
pub(super) fn first_wrong(core: &Core, mut wrong: NodeId, differs: impl Fn(NodeId) -> Result<bool>) -> Result<NodeId> {
    // A view is judged with the node that reads it: alone, a broadcast could be too large to store.
    let has_value = |kind: &Kind| !matches!(kind, Kind::View(_)) && !kind.is_tuple();
    let computes = |id: NodeId| !core[id].args.is_empty() && has_value(&core[id].kind);
    let mut right = Vec::new();
    loop {
        let feeds = core.reachable(core[wrong].args.iter().copied());
        let cleared = core.reachable(right.iter().copied());
        let suspects: Vec<_> =
            core.ids().filter(|&id| feeds[id.index()] && !cleared[id.index()] && computes(id)).collect();
        match suspects.get(suspects.len() / 2) {
            None => return Ok(wrong),
            Some(&middle) if differs(middle)? => wrong = middle,
            Some(&middle) => right.push(middle),
        }
    }
}
