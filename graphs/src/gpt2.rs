//! GPT-2. Weights have the names that Hugging Face checkpoints give them.

use serde::Deserialize;
use serde_json::{Value, json};
use symfuse::prelude::*;

use crate::Activation;
use crate::fields::{self, vetted};
use crate::language::{LanguageModel, Pass, Scores};

/// The parts of a checkpoint's `config.json` that decide the graph. Reading refuses any other that would change it.
#[derive(Clone, Debug, Deserialize)]
#[serde(remote = "Self")]
#[non_exhaustive]
pub struct Config {
    /// The number of distinct tokens.
    pub vocab_size: usize,
    /// The most tokens in a text.
    pub n_positions: usize,
    /// The width of a token's vector.
    pub n_embd: usize,
    /// The width inside a feed-forward block, if it is not four times that.
    pub n_inner: Option<usize>,
    /// The number of layers.
    pub n_layer: usize,
    /// The number of heads in each layer.
    pub n_head: usize,
    /// What the norms add to the variance.
    pub layer_norm_epsilon: f64,
    /// The activation of the feed-forward blocks.
    pub activation_function: Activation,
    /// Whether scores are divided by the square root of a head's width.
    #[serde(default = "yes")]
    pub scale_attn_weights: bool,
    /// Whether they are also divided by the layer's number, counting from 1.
    #[serde(default)]
    pub scale_attn_by_inverse_layer_idx: bool,
    /// Whether the table of tokens gives the logits too.
    #[serde(default = "yes")]
    pub tie_word_embeddings: bool,
}

vetted!(Config by vet);

fn vet(config: &mut Value) -> anyhow::Result<()> {
    fields::plain(config, "gpt2")?;
    fields::only(config, "is_causal", json!(true))?;
    // Transformers lets its general names override GPT-2's own.
    let synonyms = [
        ("hidden_size", "n_embd"),
        ("max_position_embeddings", "n_positions"),
        ("num_attention_heads", "n_head"),
        ("num_hidden_layers", "n_layer"),
    ];
    synonyms.into_iter().try_for_each(|(general, own)| fields::only(config, general, config[own].clone()))
}

fn yes() -> bool {
    true
}

impl LanguageModel for Config {
    fn prefix(&self) -> &str {
        "transformer."
    }

    fn context(&self) -> usize {
        self.n_positions
    }

    fn tied_table(&self) -> Option<&str> {
        self.tie_word_embeddings.then_some("wte.weight")
    }

    fn logits<'g>(&self, p: Pass<'g>) -> Tensor<'g> {
        let _blame = p.g.blame_model("the GPT-2 model");
        let table = |name: &str, rows: usize| p.weight(format!("{name}.weight"), [rows, self.n_embd]);
        let (tokens, places) = (table("wte", self.vocab_size), table("wpe", self.n_positions));

        let mut x = tokens.embedding(p.ids).cast(p.wide)
            + places.embedding(p.positions.minimum(self.n_positions.saturating_sub(1))).cast(p.wide);
        for layer in 0..self.n_layer {
            x += self.attention(p, layer, self.norm(p, &format!("h.{layer}.ln_1"), x)).cast(p.wide);
            x += self.feed_forward(p, layer, self.norm(p, &format!("h.{layer}.ln_2"), x)).cast(p.wide);
        }
        let head = if self.tie_word_embeddings && !p.has_own_head { tokens } else { table("lm_head", self.vocab_size) };
        p.scores(self.norm(p, "ln_f", p.wanted(x)), head)
    }
}

impl Config {
    fn attention<'g>(&self, p: Pass<'g>, layer: usize, x: Tensor<'g>) -> Tensor<'g> {
        let name = format!("h.{layer}.attn");
        let qkv = linear(p, &format!("{name}.c_attn"), x, 3 * self.n_embd).chunk(-1);
        let qkv = qkv.map(|part| part.reshape((x.dim(0), x.dim(1), self.n_head, p.g.dim(self.n_embd) / self.n_head)));

        let by_width = if self.scale_attn_weights { (self.n_head as f64 / self.n_embd as f64).sqrt() } else { 1.0 };
        let depth = if self.scale_attn_by_inverse_layer_idx { layer + 1 } else { 1 };
        let mixed = p.attend(&name, qkv, Scores { scale: Some(by_width / depth as f64), ..Scores::default() });
        linear(p, &format!("{name}.c_proj"), mixed, self.n_embd)
    }

    fn feed_forward<'g>(&self, p: Pass<'g>, layer: usize, x: Tensor<'g>) -> Tensor<'g> {
        let inner = linear(p, &format!("h.{layer}.mlp.c_fc"), x, self.n_inner.unwrap_or(4 * self.n_embd));
        linear(p, &format!("h.{layer}.mlp.c_proj"), self.activation_function.apply(inner), self.n_embd)
    }

    fn norm<'g>(&self, p: Pass<'g>, name: &str, x: Tensor<'g>) -> Tensor<'g> {
        let [weight, bias] =
            ["weight", "bias"].map(|part| p.parameter(format!("{name}.{part}"), p.wide, [self.n_embd]));
        x.layer_norm(weight, bias, self.layer_norm_epsilon).cast(p.dtype).named(name)
    }
}

/// GPT-2 stores its matrices as `[inputs, outputs]`, the other way round from most models.
fn linear<'g>(p: Pass<'g>, name: &str, x: Tensor<'g>, outputs: usize) -> Tensor<'g> {
    let weight = p.weight(format!("{name}.weight"), (x.dim(-1), outputs));
    x.linear(weight.t(), p.weight(format!("{name}.bias"), [outputs])).named(name)
}
