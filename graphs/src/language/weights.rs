//! A language model's tensors, as its graph reads them.

use anyhow::{Result, ensure};
use symfuse::files::Tensors;
use symfuse::prelude::*;

use super::LanguageModel;
use crate::checkpoint;
use crate::quantised::{self, Quantisation};

const HEAD: &str = "lm_head.weight";

/// The tensors of a checkpoint, which also tell the graph how each matrix is stored.
#[derive(Clone, Debug, Default)]
pub struct Weights {
    pub(super) tensors: Tensors,
    pub(super) has_own_head: bool,
}

impl Weights {
    /// Those of `model` in `stored`, with its matrices of floats rounded to any `quantisation`.
    pub fn new(model: &dyn LanguageModel, stored: &Tensors, quantisation: Option<Quantisation>) -> Result<Weights> {
        let unprefixed = |name: &str| name.strip_prefix(model.prefix()).unwrap_or(name).to_owned();
        let mut tensors =
            model.arrange(stored.iter().map(|(name, array)| (unprefixed(name), array.clone())).collect())?;
        let has_own_head = settle_head(model, &mut tensors);
        if let Some(quantisation) = quantisation {
            let chosen = Vec::from_iter(tensors.keys().filter(|name| model.quantises(name)).cloned());
            ensure!(!chosen.is_empty(), "there is nothing to quantise: the model is quantised already, or cannot be");
            chosen.iter().try_for_each(|name| quantisation.apply(name, &mut tensors))?;
        }
        Ok(Weights { tensors, has_own_head })
    }

    /// Gives `program`, which was compiled from `graph`, its weights, and each variable that the checkpoint has.
    pub fn load(&self, program: &mut Program, graph: &Graph) -> Result<()> {
        checkpoint::load(program, graph, &self.tensors, "")?;
        let is_stored = |name: &String| self.tensors.contains_key(name);
        let names = graph.variables().into_iter().filter_map(Tensor::name).filter(is_stored);
        let variables: Tensors = names.map(|name| (name.clone(), self.tensors[&name].clone())).collect();
        if !variables.is_empty() {
            program.load_base(&variables)?;
        }
        Ok(())
    }
}

/// Whether `stored` has a head that differs from the table that `model` ties it to. A head that is stored instead of the
/// table becomes the table.
fn settle_head(model: &dyn LanguageModel, stored: &mut Tensors) -> bool {
    let Some(name) = model.tied_table() else { return false };
    let Some(head) = stored.get(HEAD).cloned() else { return quantised::is_stored(HEAD, stored) };
    match stored.get(name) {
        Some(table) => (table.dtype(), table.as_bytes()) != (head.dtype(), head.as_bytes()),
        None if quantised::is_stored(name, stored) => true,
        None => {
            stored.insert(name.into(), head);
            false
        }
    }
}
