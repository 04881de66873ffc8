//! Tests of the front end. Values come from the reference evaluator.

mod bind;
mod compose;
mod docs;
pub(super) mod failures;
mod formulas;
mod limits;
mod loops;
mod mistakes;
mod misuse;
mod owned;
mod ron;
mod sizes;
mod values;

use super::{Graph, Tensor};
use crate::array::Array;
use crate::error::Result;
use crate::ir::SourceId;
use crate::reference::evaluate;
use crate::size::Sizes;

/// The outputs of `g` on one array for each of its sources.
fn run(g: &Graph, sources: &[Array]) -> Result<Vec<Array>> {
    let core = crate::differentiate::differentiate(&g.core()?)?;
    let shapes: Vec<_> = sources.iter().enumerate().map(|(at, array)| (SourceId::new(at), array.shape())).collect();
    let sizes = core.interface.bind(&Sizes::new(), &shapes)?;
    Ok(evaluate(&core, &sizes, sources).map_err(|error| crate::error::Error::new(error.to_string()))?.outputs)
}

/// `g` after saving and loading, which must have changed nothing that it computes.
fn reloaded(g: &Graph) -> Graph {
    let text = g.to_ron().unwrap();
    let loaded = Graph::from_ron(&text, "saved.ron").unwrap_or_else(|error| panic!("{error}\n{text}"));
    assert_eq!(loaded.to_ron().unwrap(), text);
    loaded
}

/// Checks that a file with the input `x` on line 2 and then `nodes` is refused at `place` with `part` in the message.
fn assert_refused(nodes: &str, place: &str, part: &str) {
    let text = format!("(format: 1, outputs: [\"y\"], nodes: {{\n\"x\": Input(F32, [\"n\", 3]),\n{nodes}\n}})");
    let error = Graph::from_ron(&text, "g.ron").expect_err(nodes).to_string();
    assert!(error.contains(&format!("g.ron:{place}")) && error.contains(part), "{nodes}: {error}");
}

fn floats(array: &Array) -> Vec<f64> {
    array.scalars().map(|scalar| scalar.number().to_f64()).collect()
}

/// An `F32` constant.
fn matrix<'g>(g: &'g Graph, shape: &[usize], values: &[f32]) -> Tensor<'g> {
    g.constant(Array::new(shape, values).unwrap())
}
