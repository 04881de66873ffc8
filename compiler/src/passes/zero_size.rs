//! Zero-size elimination: a reduction or a matmul that is known to have no terms reads a fill, and not its operands.
//!
//! In `sum(x[:, 0:0], 1)` the index along the empty axis simplifies to the constant 0. A kernel would hoist that load out
//! of the loop which never runs, and so read an element that does not exist.

use super::Graph;
use crate::error::Result;
use crate::ir::{Core, Kind, Type};
use crate::passes::NodeId;
use crate::size::Size;

pub fn run(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    let has_no_terms = |id: NodeId| {
        matches!(core[id].kind, Kind::Reduce(..) | Kind::Matmul(_))
            && core[core[id].args[0]].ty.shape.contains(&Size::ZERO)
    };
    graph.replace(
        |id| has_no_terms(id).then_some(()),
        |builder, mut site, ()| {
            for arg in &mut site.args {
                let Type { dtype, shape } = builder[*arg].ty.clone();
                *arg = builder.fill(dtype, shape, 0)?;
            }
            builder.add(site.node.kind.clone(), &site.args)
        },
    )
}
