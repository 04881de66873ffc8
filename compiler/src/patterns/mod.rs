//! Read-only analyses of the core graph, which the passes, fusion and scheduling share.

mod unrolled;

pub use unrolled::{is_over_windows, unrolled_length};

use crate::dtype::DType;
use crate::ir::{Core, Kind, NodeId};
use crate::scalar::Func;

/// The half that holds every element of `node` exactly, if there is one: `node` is a half, or views or widens one.
pub fn half_of(core: &Core, mut node: NodeId) -> Option<DType> {
    while !core[node].ty.dtype.is_half() {
        let (Kind::View(_) | Kind::Map(Func::Cast(DType::F32))) = core[node].kind else { return None };
        node = core[node].args[0];
    }
    Some(core[node].ty.dtype)
}
