//! Llama and the decoders of its shape: Mistral, Qwen 2 and 3 with their mixtures of experts, and Gemma 1 to 3. Weights have the
//! names that Hugging Face checkpoints give them.

mod config;
mod experts;
mod rope;

use anyhow::Result;
use symfuse::files::Tensors;
use symfuse::prelude::*;

pub use config::{Config, Family, LayerType, Mixture};
pub use rope::{Rope, RopeType};

use crate::language::{LanguageModel, Pass, Scores};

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

    fn arrange(&self, mut stored: Tensors) -> Result<Tensors> {
        self.quantization_config.iter().try_for_each(|scheme| scheme.unpack(&mut stored))?;
        self.mixture.iter().try_for_each(|mixture| experts::stack(&mut stored, mixture.num_experts))?;
        Ok(stored)
    }

    fn quantises(&self, name: &str) -> bool {
        name.ends_with("_proj.weight")
    }

    fn logits<'g>(&self, p: Pass<'g>) -> Tensor<'g> {
        let _blame = p.g.blame_model("the Llama model");
        let table = |name: &str| p.weight(format!("{name}.weight"), [self.vocab_size, self.hidden_size]);
        let tokens = table("embed_tokens");
        let mut x = tokens.embedding(p.ids).cast(p.wide);
        if self.model_type.is_gemma() {
            x *= (self.hidden_size as f64).sqrt();
        }
        for layer in 0..self.num_hidden_layers {
            x = self.layer(p, layer, x);
        }
        let head = if self.tie_word_embeddings && !p.has_own_head { tokens } else { table("lm_head") };
        let logits = p.scores(self.norm(p, "norm", p.wanted(x)).cast(p.dtype), head);
        self.final_logit_softcapping.map_or(logits, |cap| (logits / cap).tanh() * cap)
    }
}

impl Config {
    fn layer<'g>(&self, p: Pass<'g>, layer: usize, mut x: Tensor<'g>) -> Tensor<'g> {
        let norm = |part: &str, x| self.norm(p, &format!("layers.{layer}.{part}_layernorm"), x);
        let attend = |x: Tensor<'g>| self.attention(p, layer, x.cast(p.dtype)).cast(p.wide);
        let feed_forward = |x: Tensor<'g>| self.feed_forward(p, layer, x.cast(p.dtype)).cast(p.wide);
        if self.model_type.has_norms_after() {
            x += norm("post_attention", attend(norm("input", x)));
            x + norm("post_feedforward", feed_forward(norm("pre_feedforward", x)))
        } else {
            x += attend(norm("input", x));
            x + feed_forward(norm("post_attention", x))
        }
    }

    fn attention<'g>(&self, p: Pass<'g>, layer: usize, x: Tensor<'g>) -> Tensor<'g> {
        let name = format!("layers.{layer}.self_attn");
        let (many, width) = (self.num_attention_heads.get(), self.head_width());
        let few = self.num_key_value_heads.unwrap_or(many);
        let [q, k, v] = [("q", many), ("k", few), ("v", few)].map(|(part, heads)| {
            let projected =
                p.linear(&format!("{name}.{part}_proj"), x, heads * width, self.attention_bias || self.qkv_bias);
            projected.reshape((x.dim(0), x.dim(1), heads, width))
        });

        let is_local = self.layer_types.get(layer) == Some(&LayerType::SlidingAttention);
        let [cos, sin] = self.rope(is_local).turns(p, width);
        let [q, k] = [("q", q), ("k", k)].map(|(part, heads)| {
            let mut heads = heads.cast(p.wide);
            if self.model_type.has_head_norms() {
                heads = self.norm(p, &format!("{name}.{part}_norm"), heads);
            }
            let [a, b] = heads.chunk(-1);
            p.g.concat([a * cos - b * sin, b * cos + a * sin], -1).cast(p.dtype)
        });

        let scores = Scores {
            scale: self.query_pre_attn_scalar.map(|width| width.sqrt().recip()),
            window: self.sliding_window.filter(|_| is_local),
            cap: self.attn_logit_softcapping,
        };
        p.linear(&format!("{name}.o_proj"), p.attend(&name, [q, k, v], scores), self.hidden_size, self.attention_bias)
    }

    fn feed_forward<'g>(&self, p: Pass<'g>, layer: usize, x: Tensor<'g>) -> Tensor<'g> {
        let name = format!("layers.{layer}.mlp");
        match self.mixture.as_ref().filter(|mixture| mixture.has_layer(layer)) {
            Some(mixture) => self.mixture(p, &name, x.flatten_axes(0, 1), mixture).reshape(x.shape()),
            None => self.gated(p, &name, x, self.intermediate_size),
        }
    }

    fn gated<'g>(&self, p: Pass<'g>, name: &str, x: Tensor<'g>, width: usize) -> Tensor<'g> {
        let project = |part: &str, x, outputs| p.linear(&format!("{name}.{part}_proj"), x, outputs, self.mlp_bias);
        project("down", self.hidden_act.apply(project("gate", x, width)) * project("up", x, width), self.hidden_size)
    }

    /// Each row of `x` goes through the experts that the router likes best, and gets their mean by its weights.
    fn mixture<'g>(&self, p: Pass<'g>, name: &str, x: Tensor<'g>, mixture: &Mixture) -> Tensor<'g> {
        let &Mixture { num_experts, moe_intermediate_size: width, .. } = mixture;
        let router = p.weight(format!("{name}.gate.weight"), [num_experts, self.hidden_size]);
        let [mut shares, choices] = p.scores(x, router).softmax(-1).top_k(mixture.num_experts_per_tok, -1);
        if mixture.norm_topk_prob {
            shares /= shares.sum_keepdims(-1);
        }

        let chosen = |part: &str, outputs: usize, inputs: usize| {
            let stacked = p.weight(format!("{name}.experts.{part}_proj.weight"), [num_experts * outputs, inputs]);
            stacked.reshape([num_experts, outputs, inputs]).take(choices, 0)
        };
        let [gate, up] =
            ["gate", "up"].map(|part| p.g.einsum("td,tkfd->tkf", [x, chosen(part, width, self.hidden_size)]));
        let outputs =
            p.g.einsum("tkf,tkdf->tkd", [self.hidden_act.apply(gate) * up, chosen("down", self.hidden_size, width)]);
        let mixed = (outputs.cast(p.wide) * shares.unsqueeze(-1)).sum(1);

        let Some(width) = mixture.shared_expert_intermediate_size else { return mixed };
        let share = p.linear(&format!("{name}.shared_expert_gate"), x, 1, false).sigmoid();
        mixed + (share * self.gated(p, &format!("{name}.shared_expert"), x, width)).cast(p.wide)
    }

    /// Gemma stores what its gains differ from 1 by.
    fn norm<'g>(&self, p: Pass<'g>, name: &str, x: Tensor<'g>) -> Tensor<'g> {
        let weight = p.parameter(format!("{name}.weight"), p.wide, [x.dim(-1)]);
        x.rms_norm(if self.model_type.is_gemma() { weight + 1.0 } else { weight }, self.rms_norm_eps).named(name)
    }
}
