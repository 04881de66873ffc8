//! Mixed-precision matmuls: one in `f32` of two widened halves takes the halves themselves, as the tensor cores do.
//!
//! ```text
//! f32(a) @ f32(b).T   becomes   matmul_f32(a, b.T)
//! ```
//!
//! The stages before this one see only matmuls whose operands have the dtype of their result.

use super::Graph;
use crate::error::Result;
use crate::ir::{Builder, Core, Kind, Node, NodeId};
use crate::patterns::half_of;

pub fn run(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    let widens_halves = |node: &Node| {
        let (Kind::Matmul(_), &[left, right]) = (&node.kind, &node.args[..]) else { return false };
        let Some(half) = half_of(core, left).filter(|&half| half != core[left].ty.dtype) else { return false };
        half_of(core, right) == Some(half) && graph.costs.instruction_family(half).is_some()
    };
    if !core.nodes().iter().any(widens_halves) {
        return Ok(None);
    }
    let mixed = core.transform(|new, node, args| {
        let mut builder = new.builder(node.origin);
        if !widens_halves(node) {
            return builder.add(node.kind.clone(), args);
        }
        let halves = [unwidened(&mut builder, args[0])?, unwidened(&mut builder, args[1])?];
        builder.add(node.kind.clone(), &halves)
    });
    mixed.map(Some)
}

/// The elements of `widened`, which is views and casts of a half, as that half.
pub fn unwidened(builder: &mut Builder<'_>, widened: NodeId) -> Result<NodeId> {
    let Node { kind, args, ty, origin, .. } = builder[widened].clone();
    if ty.dtype.is_half() {
        return Ok(widened);
    }
    let half = unwidened(builder, args[0])?;
    if let Kind::View(_) = kind { builder.core.add(kind, &[half], origin) } else { Ok(half) }
}
