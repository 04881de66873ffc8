//! Why each value that passes through memory does so, and what to write instead.

use super::BoundaryReport;
use super::text::describe;
use crate::fuse::{Boundary, FusedGraph, FusionKind};
use crate::ir::{Interface, NodeId};

/// Those of `fused`, whose operations `interface` lists.
pub fn of<'a>(fused: &'a FusedGraph, interface: &'a Interface) -> impl Iterator<Item = (NodeId, BoundaryReport)> + 'a {
    let mut kinds = vec![&FusionKind::Opaque; fused.core.nodes().len()];
    for fusion in &fused.fusions {
        fusion.members.iter().for_each(|member| kinds[member.node.index()] = &fusion.kind);
    }
    fused.boundaries.iter().map(move |(&node, &(boundary, reader))| {
        let [operation, reading] = [node, reader].map(|it| interface.operation(fused.core[it].origin));
        let [writes, reads] = [node, reader].map(|it| kinds[it.index()]);
        let name = format!("{}{}", if reading.gradient { "the gradient of " } else { "" }, describe(&reading));
        let (reason, advice) = match boundary {
            Boundary::NoSkeleton if reads.is_contraction() => (
                format!("{name} loads it as an operand, in tiles that many blocks share"),
                None,
            ),
            Boundary::NoSkeleton if writes.is_contraction() && *reads == FusionKind::Reduction => (
                format!("{name} reduces it, and a matmul's block has only a tile of each row"),
                Some("if the result is large and only its reduction is needed, loop over slices of its rows"),
            ),
            Boundary::NoSkeleton => (
                format!("its kernel and that of {name} are of kinds that cannot be merged"),
                None,
            ),
            Boundary::Shapes => (
                format!("{name} runs over {}, and no one loop covers both shapes", fused.core[reader].ty),
                Some("slice or gather its inputs instead of it, or keep the axis that it is reduced along last"),
            ),
            Boundary::OtherThreads => (
                format!("{name} needs elements of it that other threads compute"),
                Some("reduce along the same axis throughout, and transpose, shift or gather before that work or after it"),
            ),
            Boundary::Between => (
                format!("{name} also needs the result of a later kernel that depends on it"),
                None,
            ),
            Boundary::TooLarge => (
                format!("one kernel with {name} would need too many registers"),
                Some("have fewer tensors and reductions alive at once"),
            ),
            Boundary::Slower => (format!("one kernel with {name} would be slower"), None),
            Boundary::Disabled => ("fusion is turned off".into(), Some("leave the option `fuse` on")),
        };
        let tensor = fused.core[node].ty.to_string();
        (node, BoundaryReport { operation, tensor, reason, reader: reading, advice: advice.map(String::from) })
    })
}
