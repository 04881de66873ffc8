//! The graph that evaluates what another one trains.

use super::param::Value;
use super::{Graph, Op, State, Tensor};
use crate::error::{Error, Result};

/// The operations that change variables.
const UPDATES: [&str; 5] = ["Update", "Sgd", "RmsProp", "Adam", "AdamW"];

impl Graph {
    /// A graph with the same outputs, in evaluation mode: it updates no variable, drops nothing out, and normalises batches by
    /// their running statistics. It leaves out the inputs and variables that only training needs, such as a learning rate.
    ///
    /// Its program can `share` the variables of this one's.
    pub fn for_evaluation(&self) -> Result<Graph> {
        let evaluation = Graph::new();
        let from = self.state.borrow();
        let given = from.core.interface.symbols.iter().filter(|symbol| symbol.measured_by.is_none());
        evaluation.state.borrow_mut().core.interface.symbols = given.cloned().collect();
        evaluation.state.borrow_mut().weights_file = from.weights_file.clone();

        let is_needed = needed_for_outputs(&from);
        let mut position = 0;
        let moved = evaluation.replay(self, |op, mut args, origin| {
            let (entry, is_needed) = (&from.log[position], is_needed[position]);
            position += 1;
            let given = |value: &Value| match value {
                Value::Tensor(id) => Tensor { graph: &evaluation, id: *id },
                _ => evaluation.placeholder(),
            };
            let location = Some(origin.location.clone());
            Ok(match op.name {
                _ if !is_needed => vec![evaluation.placeholder(); entry.results.len()],
                "Dropout" => vec![given(&args[0])],
                "AttentionDropout" => {
                    let rate = op.fields().iter().position(|field| field.name == "rate");
                    args[rate.ok_or_else(|| Error::internal("AttentionDropout has no rate"))?] =
                        Value::Number(0.0.into());
                    evaluation.apply(op, args, location)
                }
                "BatchNormTraining" => {
                    let running = [given(&args[1]), given(&args[2])];
                    let momentum = op.fields().iter().position(|field| field.name == "momentum");
                    args.remove(momentum.ok_or_else(|| Error::internal("BatchNormTraining has no momentum"))?);
                    let plain = Op::find("BatchNorm", [])?;
                    [evaluation.apply(plain, args, location), running.into()].concat()
                }
                _ => evaluation.apply(op, args, location),
            })
        })?;
        from.outputs
            .iter()
            .for_each(|(name, id)| evaluation.output(name, Tensor { graph: &evaluation, id: moved[id] }));
        evaluation.check()?;
        Ok(evaluation)
    }
}

/// For each logged operation, whether evaluation needs it. Bodies are kept whole.
fn needed_for_outputs(state: &State) -> Vec<bool> {
    let mut is_needed = vec![false; state.log.len()];
    let in_regions = state.regions.iter().flat_map(|region| &region.results);
    state.outputs.values().chain(in_regions).for_each(|id| is_needed[state.tensors[id.index()].origin.index()] = true);
    for (position, entry) in state.log.iter().enumerate().rev() {
        let is_statement = entry.results.is_empty() && !UPDATES.contains(&entry.op.name);
        let leaves = || entry.args.iter().flat_map(Value::leaves);
        is_needed[position] |=
            is_statement || entry.region.is_some() || leaves().any(|leaf| matches!(leaf, Value::Region(_)));
        let read = leaves().take(if entry.op.name == "Dropout" { 1 } else { usize::MAX });
        for leaf in read.filter(|_| is_needed[position]).collect::<Vec<_>>() {
            if let Value::Tensor(id) = leaf {
                is_needed[state.tensors[id.index()].origin.index()] = true;
            }
        }
    }
    is_needed
}
