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
    let of_widened_halves = |id: NodeId| {
        let (Kind::Matmul(dtype), &[left, right]) = (&core[id].kind, &core[id].args[..]) else { return None };
        let half =
            half_of(core, left).filter(|&half| half != core[left].ty.dtype && half_of(core, right) == Some(half))?;
        graph.costs.instruction_family(half).and(Some(*dtype))
    };
    graph.replace(of_widened_halves, |builder, site, dtype| {
        let halves = [unwidened(builder, site.args[0])?, unwidened(builder, site.args[1])?];
        builder.add(Kind::Matmul(dtype), &halves)
    })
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
