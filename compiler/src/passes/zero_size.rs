//! Zero-size elimination: a reduction or a matmul that is known to have no terms reads a fill, and not its operands.
//!
//! In `sum(x[:, 0:0], 1)` the index along the empty axis simplifies to the constant 0. A kernel would hoist that load out
//! of the loop which never runs, and so read an element that does not exist.

use super::Graph;
use crate::error::Result;
use crate::ir::{Core, Kind, Node, Type};
use crate::scalar::Scalar;

pub fn run(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    let has_no_terms = |node: &Node| {
        matches!(node.kind, Kind::Reduce(..) | Kind::Matmul(_))
            && core[node.args[0]].ty.shape.iter().any(|size| *size == 0)
    };
    if !core.nodes().iter().any(has_no_terms) {
        return Ok(None);
    }
    let filled = core.transform(|new, node, args| {
        let mut args = args.to_vec();
        for arg in args.iter_mut().filter(|_| has_no_terms(node)) {
            let Type { dtype, shape } = new[*arg].ty.clone();
            *arg = new.add(Kind::Fill(Scalar::new(dtype, 0), shape), &[], node.origin)?;
        }
        new.add(node.kind.clone(), &args, node.origin)
    });
    filled.map(Some)
}
