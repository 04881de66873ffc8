//! Mixed-precision matmuls: one in `f32` of two widened halves takes the halves themselves, as the tensor cores do.
//!
//! ```text
//! f32(a) @ f32(b).T   becomes   matmul_f32(a, b.T)
//! ```
//!
//! The stages before this one see only matmuls whose operands have the dtype of their result.

use super::Graph;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Builder, Core, Kind, Node, NodeId};
use crate::patterns::half_of;
use crate::scalar::Func;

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

/// Lets a gradient that is a result, and is widened from a matmul of halves, leave that matmul wide. No user wrote that cast.
pub fn widen_gradients(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    if !core.results().any(|result| core[result].origin.is_gradient()) {
        return Ok(None);
    }
    let users = core.users();
    let matmul_behind = |id: NodeId| {
        let is_widened = core[id].kind == Kind::Map(Func::Cast(DType::F32)) && core[id].origin.is_gradient();
        let half = *core[id].args.first().filter(|_| is_widened && users.is_result(id))?;
        let is_private = matches!(core[half].kind, Kind::Matmul(dtype) if dtype.is_half()) && users.count(half) == 1;
        graph.costs.instruction_family(core[half].ty.dtype).filter(|_| is_private).and(Some(half))
    };
    graph.replace(matmul_behind, |builder, site, half| {
        builder.origin = core[half].origin;
        builder.add(Kind::Matmul(DType::F32), &builder[site.args[0]].args.clone())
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
