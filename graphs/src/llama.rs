//! Llama, and models of its shape such as SmolLM2. Weights have the names that Hugging Face checkpoints give them.

use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use symfuse::prelude::*;

use crate::Activation;
use crate::fields::{self, vetted};
use crate::language::{LanguageModel, Pass};

/// The parts of a checkpoint's `config.json` that decide the graph. Reading refuses any other that would change it.
#[derive(Clone, Debug, Deserialize)]
#[serde(remote = "Self")]
#[non_exhaustive]
pub struct Config {
    /// The number of distinct tokens.
    pub vocab_size: usize,
    /// The most tokens in a text.
    pub max_position_embeddings: usize,
    /// The width of a token's vector.
    pub hidden_size: usize,
    /// The width inside a feed-forward block.
    pub intermediate_size: usize,
    /// The number of layers.
    pub num_hidden_layers: usize,
    /// The number of heads of queries in each layer.
    pub num_attention_heads: NonZeroUsize,
    /// The number of heads of keys and values, if there are fewer.
    pub num_key_value_heads: Option<usize>,
    /// The width of a head, if the heads do not simply divide a token's vector.
    pub head_dim: Option<usize>,
    /// What the norms add to the mean square.
    pub rms_norm_eps: f64,
    /// The activation of the gates.
    pub hidden_act: Activation,
    /// The base of the rotations' wavelengths, in older files.
    pub rope_theta: Option<f64>,
    /// How positions become rotations.
    pub rope_parameters: Option<Rope>,
    /// Whether attention's projections have biases.
    #[serde(default)]
    pub attention_bias: bool,
    /// Whether those of the feed-forward blocks do.
    #[serde(default)]
    pub mlp_bias: bool,
    /// Whether the table of tokens gives the logits too.
    #[serde(default)]
    pub tie_word_embeddings: bool,
}

vetted!(Config by vet);

fn vet(config: &mut Value) -> Result<()> {
    fields::plain(config, "llama")?;
    fields::only(config, "is_causal", json!(true))?;
    fields::only(config, "partial_rotary_factor", json!(1))?;
    // Transformers' cache forgets the tokens that lie outside a window.
    for window in ["sliding_window", "attention_chunk_size"] {
        if config[window].as_u64() < config["max_position_embeddings"].as_u64() {
            fields::unset(config, &[window])?;
        }
    }
    if config["layer_types"].as_array().is_some_and(|types| types.iter().any(|it| it != "full_attention")) {
        fields::unset(config, &["layer_types"])?;
    }

    // The older name wins where a file has both.
    let is_older = config["rope_scaling"].as_object().is_some_and(|fields| !fields.is_empty());
    let name = if is_older { "rope_scaling" } else { "rope_parameters" };
    vet_rope(&config[name]).with_context(|| format!("{name:?}"))?;
    config["rope_parameters"] = config[name].take();
    Ok(())
}

fn vet_rope(rope: &Value) -> Result<()> {
    fields::only(rope, "rope_type", json!("default"))?;
    fields::only(rope, "type", json!("default"))?;
    fields::only(rope, "partial_rotary_factor", json!(1))?;
    // These are the parameters of one type of layer.
    let mut nested = rope.as_object().into_iter().flatten().filter(|(_, value)| value.is_object());
    nested.try_for_each(|(name, _)| fields::unset(rope, &[name]))
}

/// The rotary position embedding.
#[derive(Clone, Copy, Debug, Deserialize)]
#[non_exhaustive]
pub struct Rope {
    /// Stretched rotations compute something else, so reading this refuses them.
    #[serde(default)]
    pub rope_type: RopeType,
    /// The base of the wavelengths.
    pub rope_theta: Option<f64>,
}

/// The values of [`Rope::rope_type`] that this module builds.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RopeType {
    /// Wavelengths in a geometric series.
    #[default]
    Default,
}

impl LanguageModel for Config {
    fn prefix(&self) -> &str {
        "model."
    }

    fn context(&self) -> usize {
        self.max_position_embeddings
    }

    fn tied_table(&self) -> Option<&str> {
        self.tie_word_embeddings.then_some("embed_tokens.weight")
    }

    fn logits<'g>(&self, p: Pass<'g>) -> Tensor<'g> {
        let _blame = p.g.blame_model("the Llama model");
        let table = |name: &str| p.weight(format!("{name}.weight"), [self.vocab_size, self.hidden_size]);
        let (tokens, turns) = (table("embed_tokens"), self.turns(p));

        let mut x = tokens.embedding(p.ids).cast(p.wide);
        for layer in 0..self.num_hidden_layers {
            let name = |part: &str| format!("layers.{layer}.{part}");
            x += self.attention(p, &name("self_attn"), self.norm(p, &name("input_layernorm"), x), turns).cast(p.wide);
            x += self.feed_forward(p, &name("mlp"), self.norm(p, &name("post_attention_layernorm"), x)).cast(p.wide);
        }
        let head = if self.tie_word_embeddings && !p.has_own_head { tokens } else { table("lm_head") };
        p.scores(self.norm(p, "norm", x.at(0, -1)), head)
    }
}

impl Config {
    fn head_width(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// The cosine and sine of the angle by which each pair of a head's elements turns, `[length, 1, width / 2]`.
    fn turns<'g>(&self, p: Pass<'g>) -> [Tensor<'g>; 2] {
        let base = self.rope_parameters.and_then(|rope| rope.rope_theta).or(self.rope_theta).unwrap_or(10_000.0);
        let pairs = self.head_width() / 2;
        let speeds = Vec::from_iter((0..pairs).map(|pair| base.powf(-(pair as f64) / pairs as f64)));
        let angles = p.positions.cast(p.wide).reshape((p.ids.dim(0), 1, 1)) * p.g.constant(speeds).cast(p.wide);
        [angles.cos(), angles.sin()]
    }

    fn attention<'g>(&self, p: Pass<'g>, name: &str, x: Tensor<'g>, [cos, sin]: [Tensor<'g>; 2]) -> Tensor<'g> {
        let project = |part: &str, x, outputs| linear(p, &format!("{name}.{part}"), x, outputs, self.attention_bias);
        let (many, width) = (self.num_attention_heads.get(), self.head_width());
        let few = self.num_key_value_heads.unwrap_or(many);
        let [q, k, v] = [("q_proj", many), ("k_proj", few), ("v_proj", few)]
            .map(|(part, heads)| project(part, x, heads * width).reshape((x.dim(0), heads, width)));

        let rotate = |heads: Tensor<'g>| {
            let [a, b] = heads.cast(p.wide).chunk(-1);
            p.g.concat([a * cos - b * sin, b * cos + a * sin], -1).cast(p.dtype)
        };
        project("o_proj", p.attend(name, [rotate(q), rotate(k), v], Attention::new()), self.hidden_size)
    }

    fn feed_forward<'g>(&self, p: Pass<'g>, name: &str, x: Tensor<'g>) -> Tensor<'g> {
        let project = |part: &str, x, outputs| linear(p, &format!("{name}.{part}"), x, outputs, self.mlp_bias);
        let [gate, up] = ["gate_proj", "up_proj"].map(|part| project(part, x, self.intermediate_size));
        project("down_proj", self.hidden_act.apply(gate) * up, self.hidden_size)
    }

    fn norm<'g>(&self, p: Pass<'g>, name: &str, x: Tensor<'g>) -> Tensor<'g> {
        let weight = p.g.weight(format!("{name}.weight"), p.wide, [self.hidden_size]);
        x.rms_norm(weight, self.rms_norm_eps).cast(p.dtype).named(name)
    }
}

fn linear<'g>(p: Pass<'g>, name: &str, x: Tensor<'g>, outputs: usize, biased: bool) -> Tensor<'g> {
    let weight = p.weight(format!("{name}.weight"), (outputs, x.dim(-1)));
    x.linear(weight, biased.then(|| p.weight(format!("{name}.bias"), [outputs]))).named(name)
}
