//! Gives each output of a loop's body a node of its own.
//!
//! A recurrence that both carries its state and stacks it has one node as two outputs. With a copy as the second, the
//! kernel that computes the state writes it to both places.

use crate::error::Result;
use crate::ir::Core;

pub fn make_distinct(body: &Core) -> Result<Core> {
    let mut body = body.clone();
    for at in 0..body.outputs.len() {
        let output = body.outputs[at].1;
        if body.outputs[..at].iter().any(|(_, earlier)| *earlier == output) {
            body.outputs[at].1 = body.builder(body[output].origin).copy(output)?;
        }
    }
    Ok(body)
}
