//! Looking at values while a graph runs.

use crate::fault::Claim;
use crate::graph::Tensor;
use crate::graph::op::operations;
use crate::ir::{Kind, Output};

operations! {
    impl Tensor {
        /// `x`, but the run fails if it holds a NaN or an infinity, and reports the row-major position of the first. It is
        /// checked whether or not the result is used.
        CheckFinite: pub fn check_finite(x: Tensor<'g>) {
            let g = x.graph;
            let flags = g.node_of((!x.isfinite()).id)?;
            let name = x.name();
            let position = {
                let state = &mut *g.state.borrow_mut();
                let origin = state.origin();
                let blamed = &mut state.core.interface.origins[origin.index()];
                blamed.name = blamed.name.take().or(name);
                let position = state.core.builder(origin).first_position(flags)?;
                let checked = state.core.add(Kind::Assert(Claim::Finite), &[position, position], origin)?;
                state.core.outputs.push((Output::Check, checked));
                position
            };
            // Whatever uses the result waits for the check, so the first fault is the earliest.
            Ok(g.node(Kind::Assert(Claim::Finite), &[x, g.tensor_for(position)]))
        }

        /// `x`. Each run that succeeds waits for it and prints it to standard error with `label`, whether or not the
        /// result is used. Each loop around it adds a first axis, for its iterations.
        Print: pub fn print(x: Tensor<'g>, label: String) {
            let node = x.graph.node_of(x.id)?;
            x.graph.state.borrow_mut().core.outputs.push((Output::Print(label), node));
            Ok(x)
        }
    }
}
