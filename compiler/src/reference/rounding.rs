//! Makes the reference evaluator round a matmul of halves where a GPU does.

use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Core, Kind, NodeId};
use crate::scalar::Func;

/// `core` with each matmul of halves that only an addition uses rounded after that addition, as in a kernel's epilogue
/// and as PyTorch adds a bias. In `f16`, `a @ b + c` becomes `f16(f32(a) @ f32(b) + f32(c))`.
pub fn with_fused_bias(core: &Core) -> Result<Core> {
    let users = core.users();
    let is_lone_matmul = |id: NodeId| core[id].kind.is_matmul() && users.count(id) == 1;
    let is_lone_view = |id: NodeId| matches!(core[id].kind, Kind::View(_)) && users.count(id) == 1;
    let is_fusable = |id: NodeId| is_lone_matmul(if is_lone_view(id) { core[id].args[0] } else { id });
    core.transform(|new, node, args| {
        let mut b = new.builder(node.origin);
        if node.kind != Kind::Map(Func::Add) || !node.ty.dtype.is_half() || !is_fusable(node.args[0]) {
            return b.add(node.kind.clone(), args);
        }
        let view = Some(b[args[0]].kind.clone()).filter(|kind| !kind.is_matmul());
        let matmul = b[if view.is_some() { b[args[0]].args[0] } else { args[0] }].clone();
        let operands = [b.cast(matmul.args[0], DType::F32)?, b.cast(matmul.args[1], DType::F32)?];
        let bias = b.cast(args[1], DType::F32)?;
        let wide = b.core.builder(matmul.origin).matmul(operands[0], operands[1])?;
        let wide = view.map_or(Ok(wide), |view| b.add(view, &[wide]))?;
        let sum = b.map(Func::Add, &[wide, bias])?;
        b.cast(sum, node.ty.dtype)
    })
}
