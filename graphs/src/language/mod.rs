//! Language models: generating text from a cache of keys and values, and fine-tuning.
//!
//! A model says only how to get from tokens to logits, for one [`Pass`]. One graph serves a prompt of any length, a second serves
//! a step of every sequence, and [`logits`] gives those of whole texts, to train on.

mod batch;
mod generator;
mod pass;
mod sampling;
mod weights;

use std::path::Path;

use anyhow::{Result, bail};
use serde_json::Value;
use symfuse::files::Tensors;
use symfuse::prelude::*;

pub use batch::{Batch, Request, SequenceId, Token};
pub use generator::{Generator, Next, graphs};
pub use pass::{Lora, Pass, Scores, Tuning};
pub use weights::Weights;

use crate::quantised::Quantisation;
use crate::{checkpoint, gpt2, llama};

/// A model that predicts the next token.
pub trait LanguageModel {
    /// What a checkpoint may put before the names of the weights, such as `model.`.
    fn prefix(&self) -> &str;

    /// The most tokens in a text.
    fn context(&self) -> usize;

    /// The name of the table of tokens, if the model's config says that it gives the logits too.
    fn tied_table(&self) -> Option<&str> {
        None
    }

    /// The tensors of a checkpoint, without their prefix, as the model's graph reads them.
    fn arrange(&self, stored: Tensors) -> Result<Tensors> {
        Ok(stored)
    }

    /// Whether the weight `name` is a matrix of [`Pass::linear`] that may be quantised as it loads.
    fn quantises(&self, _name: &str) -> bool {
        false
    }

    /// The logits, `[batch, places, vocabulary]`, at the places that [`Pass::wanted`] keeps.
    fn logits<'g>(&self, pass: Pass<'g>) -> Tensor<'g>;
}

/// The model that a `config.json` describes.
pub fn model(config: &Path) -> Result<Box<dyn LanguageModel>> {
    match &checkpoint::config::<Value>(config)?["model_type"] {
        Value::Null => bail!("cannot use {}: it has no \"model_type\"", config.display()),
        family if family == "gpt2" => Ok(Box::new(checkpoint::config::<gpt2::Config>(config)?)),
        _ => Ok(Box::new(checkpoint::config::<llama::Config>(config)?)),
    }
}

/// The logits of the token after each of `ids`, which is `[batch, length]`, with matmuls in `dtype`.
///
/// It declares the model's weights in the graph of `ids`, and as variables what `tuning` trains. [`Weights::load`] supplies them.
pub fn logits<'g>(
    model: &dyn LanguageModel,
    weights: &'g Weights,
    ids: Tensor<'g>,
    dtype: DType,
    tuning: Tuning,
) -> Tensor<'g> {
    let positions = ids.graph().arange(ids.dim(1)).unsqueeze(0);
    model.logits(Pass::new(ids, positions, dtype, weights, tuning, None))
}

/// How a [`Generator`] computes, and chooses tokens.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The dtype of the matmuls and of the cache.
    pub dtype: DType,
    /// The tokens that the cache has room for, in each sequence.
    pub capacity: usize,
    /// The sequences that a [`Batch`] can have at once.
    pub sequences: usize,
    /// What the logits are divided by before a token is drawn. At 0, the default, the likeliest is taken.
    pub temperature: f64,
    /// Draws only among so many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Draws only among the fewest of those that have this share of their probability. The default is 1.
    pub top_p: f64,
    /// Chooses the draws of [`Generator::feed`].
    pub seed: i64,
    /// What the matrices of a checkpoint of floats are rounded to.
    pub quantisation: Option<Quantisation>,
    /// The adapters that the checkpoint has beside the model's own weights.
    pub adapters: Option<Lora>,
}

impl Settings {
    /// Greedy decoding of one sequence of at most `capacity` tokens, the prompt included.
    pub fn new(dtype: DType, capacity: usize) -> Settings {
        Settings {
            dtype,
            capacity,
            sequences: 1,
            temperature: 0.0,
            top_k: None,
            top_p: 1.0,
            seed: 0,
            quantisation: None,
            adapters: None,
        }
    }

    /// The options for the graph of a step. With the capacity pinned, a layer's writes to its cache share a launch.
    pub fn step_options(&self) -> Options {
        let mut options = Options::default();
        options.pinned.insert("capacity".into(), self.capacity as u64);
        options
    }
}
