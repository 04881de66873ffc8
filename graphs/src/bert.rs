//! BERT, and sentence embeddings from it. Weights have the names that Hugging Face checkpoints give them.

use serde::Deserialize;
use serde_json::Value;
use symfuse::prelude::*;

use crate::Activation;
use crate::fields::{self, vetted};
use crate::pooling::{Pooling, unit};

/// The parts of a checkpoint's `config.json` that decide the graph. Reading refuses any other that would change it.
#[derive(Clone, Debug, Deserialize)]
#[serde(remote = "Self")]
#[non_exhaustive]
pub struct Config {
    /// Other encoders have the same fields but compute something else, so reading this refuses them.
    pub model_type: ModelType,
    /// The number of distinct tokens.
    pub vocab_size: usize,
    /// The width of a token's vector.
    pub hidden_size: usize,
    /// The width inside a feed-forward block.
    pub intermediate_size: usize,
    /// The number of layers.
    pub num_hidden_layers: usize,
    /// The number of heads in each layer.
    pub num_attention_heads: usize,
    /// The most tokens in a text.
    pub max_position_embeddings: usize,
    /// The number of segments that a text may have.
    pub type_vocab_size: usize,
    /// What the norms add to the variance.
    pub layer_norm_eps: f64,
    /// The activation of the feed-forward blocks.
    pub hidden_act: Activation,
    /// How positions are told apart.
    #[serde(default)]
    pub position_embedding_type: Positions,
    /// Whether a token attends only to itself and those before it.
    #[serde(default)]
    pub is_decoder: bool,
}

vetted!(Config by vet);

fn vet(config: &mut Value) -> anyhow::Result<()> {
    fields::plain(config, "bert")?;
    fields::unset(config, &["is_causal"])
}

/// The values of [`Config::model_type`] that this module builds.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ModelType {
    /// BERT and the models distilled from it, such as MiniLM.
    Bert,
}

/// The values of [`Config::position_embedding_type`] that this module builds.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Positions {
    /// A learned vector for each position.
    #[default]
    Absolute,
}

/// The [`pooled_embeddings`] that are the mean of the tokens' vectors, at unit length.
///
/// A model's own files may ask for another pooling, which `sentences::Model` reads.
pub fn sentence_embeddings(config: &Config, dtype: DType) -> Graph {
    pooled_embeddings(config, &Pooling::default(), dtype)
}

/// A graph that embeds a batch of texts, of any size and length.
///
/// It takes `input_ids` and `attention_mask`, both `I64` and `[batch, length]`. It gives the vectors `embeddings` and
/// their `cosine` matrix, in `F32` whatever the model's `dtype`.
pub fn pooled_embeddings(config: &Config, pooling: &Pooling, dtype: DType) -> Graph {
    let g = Graph::new();
    let blame = g.blame_model("the BERT model");
    let shape = [g.size("batch").hint(8), g.size("length").hint(32)];
    let ids = g.input("input_ids", I64, shape).range(0, config.vocab_size as f64);
    let real = g.input("attention_mask", I64, shape).range(1, 2).cast(Bool);

    let tokens = Bert { g: &g, config, dtype }.encode(ids, real).cast(F32);
    let embeddings = pooling.apply(tokens, real);
    let is_unit = pooling.normalize && pooling.truncate_dim.is_none();
    let directions = if is_unit { embeddings } else { unit(embeddings) };

    g.output("embeddings", embeddings);
    g.output("cosine", directions.matmul(directions.t()));
    drop(blame);
    g
}

/// Declares BERT's weights in a graph as it uses them.
#[derive(Clone, Copy, Debug)]
pub struct Bert<'g> {
    /// The graph.
    pub g: &'g Graph,
    /// The model's sizes.
    pub config: &'g Config,
    /// The dtype of the weights and of the vectors between layers.
    pub dtype: DType,
}

impl<'g> Bert<'g> {
    /// A vector for each of `ids`, which is `[batch, length]` and all of the first segment. `real` is false at padding.
    pub fn encode(self, ids: Tensor<'g>, real: Tensor<'g>) -> Tensor<'g> {
        let _blame = self.g.blame_model("the BERT model");
        let config = self.config;
        let table = |name: &str, rows: usize| {
            self.g.weight(format!("embeddings.{name}_embeddings.weight"), self.dtype, [rows, config.hidden_size])
        };
        let words = table("word", config.vocab_size).embedding(ids);
        let segment = table("token_type", config.type_vocab_size).at(0, 0);
        let positions = table("position", config.max_position_embeddings).narrow(0, 0, ids.dim(1));

        let x = self.norm("embeddings", words + segment + positions);
        (0..config.num_hidden_layers).fold(x, |x, layer| self.layer(&format!("encoder.layer.{layer}"), x, real))
    }

    fn layer(self, name: &str, x: Tensor<'g>, real: Tensor<'g>) -> Tensor<'g> {
        let attended = self.attention(&format!("{name}.attention.self"), x, real);
        let x = self.residual(&format!("{name}.attention.output"), x, attended);

        let wide = self.linear(&format!("{name}.intermediate.dense"), x, self.config.intermediate_size);
        self.residual(&format!("{name}.output"), x, self.config.hidden_act.apply(wide))
    }

    fn attention(self, name: &str, x: Tensor<'g>, real: Tensor<'g>) -> Tensor<'g> {
        let [batch, length, width] = x.dims();
        let heads = self.config.num_attention_heads;
        let [q, k, v] = ["query", "key", "value"].map(|part| {
            let projected = self.linear(&format!("{name}.{part}"), x, self.config.hidden_size);
            projected.reshape((batch, length, heads, width / heads)).transpose(1, 2)
        });
        let options = Attention::new().mask(real.reshape((batch, 1, 1, length)));
        let options = if self.config.is_decoder { options.causal() } else { options };
        q.attention_with(k, v, options).transpose(1, 2).reshape([batch, length, width])
    }

    /// Projects `branch` to the width of `x`, adds the two, and normalises the sum.
    fn residual(self, name: &str, x: Tensor<'g>, branch: Tensor<'g>) -> Tensor<'g> {
        self.norm(name, x + self.linear(&format!("{name}.dense"), branch, self.config.hidden_size))
    }

    fn linear(self, name: &str, x: Tensor<'g>, outputs: usize) -> Tensor<'g> {
        nn::linear(name, outputs).frozen(self.dtype).apply(x)
    }

    fn norm(self, name: &str, x: Tensor<'g>) -> Tensor<'g> {
        nn::layer_norm(format!("{name}.LayerNorm")).eps(self.config.layer_norm_eps).frozen(self.dtype).apply(x)
    }
}
