//! A decoder's `config.json`. Each family has defaults and spellings of its own, which are settled as Transformers settles them.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::rope::{self, Rope};
use crate::Activation;
use crate::fields::{self, vetted};
use crate::quantised::Scheme;

/// The parts of a checkpoint's `config.json` that decide the graph. Reading refuses any other that would change it.
#[derive(Clone, Debug, Deserialize)]
#[serde(remote = "Self")]
#[non_exhaustive]
pub struct Config {
    /// The family.
    #[serde(default)]
    pub model_type: Family,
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
    /// The same in the layers that have a window, if it differs.
    pub local_rope_parameters: Option<Rope>,
    /// Whether attention's projections have biases.
    #[serde(default)]
    pub attention_bias: bool,
    /// Whether those of the queries, keys and values do in any case.
    #[serde(default)]
    pub qkv_bias: bool,
    /// Whether those of the feed-forward blocks do.
    #[serde(default)]
    pub mlp_bias: bool,
    /// Whether the table of tokens gives the logits too.
    #[serde(default)]
    pub tie_word_embeddings: bool,
    /// Which layers have a window. One that is not listed has none.
    #[serde(default)]
    pub layer_types: Vec<LayerType>,
    /// The places that a token sees in those.
    pub sliding_window: Option<usize>,
    /// The number by whose root the scores are divided, if not a head's width.
    pub query_pre_attn_scalar: Option<f64>,
    /// The value at which the scores level off.
    pub attn_logit_softcapping: Option<f64>,
    /// The same for the logits.
    pub final_logit_softcapping: Option<f64>,
    /// The experts, if it has any.
    pub mixture: Option<Mixture>,
    /// How its matrices are quantised, if they are.
    pub quantization_config: Option<Scheme>,
}

/// The values of [`Config::model_type`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Family {
    #[default]
    Llama,
    Mistral,
    Qwen2,
    Qwen2Moe,
    Qwen3,
    Qwen3Moe,
    Gemma,
    Gemma2,
    Gemma3Text,
}

/// What a layer attends to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LayerType {
    /// Every place so far.
    FullAttention,
    /// The last [`Config::sliding_window`] places.
    SlidingAttention,
}

/// Feed-forward blocks that are mixtures of experts.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Mixture {
    /// The experts in a layer.
    pub num_experts: usize,
    /// Those that each token takes.
    pub num_experts_per_tok: usize,
    /// The width inside an expert.
    pub moe_intermediate_size: usize,
    /// That inside one more, which every token takes.
    pub shared_expert_intermediate_size: Option<usize>,
    /// Whether the weights of a token's experts are made to add up to 1.
    pub norm_topk_prob: bool,
    /// Every so many layers have experts.
    pub decoder_sparse_step: NonZeroUsize,
    /// Those that have none even so.
    pub mlp_only_layers: Option<Vec<usize>>,
}

impl Mixture {
    pub(super) fn has_layer(&self, layer: usize) -> bool {
        let is_dense = self.mlp_only_layers.iter().flatten().any(|&dense| dense == layer);
        self.num_experts > 0 && !is_dense && (layer + 1) % self.decoder_sparse_step == 0
    }
}

impl Config {
    pub(crate) fn head_width(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub(super) fn rope(&self, is_local: bool) -> Rope {
        let given = self.local_rope_parameters.as_ref().filter(|_| is_local).or(self.rope_parameters.as_ref());
        let rope = given.cloned().unwrap_or_default();
        Rope { rope_theta: rope.rope_theta.or(self.rope_theta), ..rope }
    }
}

impl Family {
    pub(crate) fn is_gemma(self) -> bool {
        matches!(self, Family::Gemma | Family::Gemma2 | Family::Gemma3Text)
    }

    /// Whether what each block adds is normalised too.
    pub(crate) fn has_norms_after(self) -> bool {
        matches!(self, Family::Gemma2 | Family::Gemma3Text)
    }

    /// Whether each head of the queries and keys is normalised.
    pub(super) fn has_head_norms(self) -> bool {
        matches!(self, Family::Qwen3 | Family::Qwen3Moe | Family::Gemma3Text)
    }

    /// The fields that only some families read: those of this one, with their defaults.
    fn own_fields(self) -> Value {
        let windows = json!({ "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28 });
        let experts = json!({ "decoder_sparse_step": 1, "norm_topk_prob": false });
        let gemma = json!({ "attention_bias": false, "head_dim": 256, "tie_word_embeddings": true });
        let later_gemma =
            json!({ "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "sliding_window": 4096 });
        let parts = match self {
            Family::Llama => vec![json!({ "attention_bias": false, "mlp_bias": false })],
            Family::Mistral => vec![json!({ "sliding_window": 4096 })],
            Family::Qwen2 => vec![windows, json!({ "qkv_bias": true })],
            Family::Qwen2Moe => {
                vec![windows, experts, json!({ "qkv_bias": true, "shared_expert_intermediate_size": 5632 })]
            }
            Family::Qwen3 => vec![windows, json!({ "attention_bias": false, "head_dim": 128 })],
            Family::Qwen3Moe => vec![windows, experts, json!({ "attention_bias": false })],
            Family::Gemma => vec![gemma, json!({ "hidden_act": "gelu_pytorch_tanh" })],
            Family::Gemma2 => {
                vec![gemma, later_gemma, json!({ "attn_logit_softcapping": 50, "final_logit_softcapping": 30 })]
            }
            Family::Gemma3Text => {
                vec![gemma, later_gemma, json!({ "final_logit_softcapping": null, "rope_theta": 1e6 })]
            }
        };
        parts.iter().flat_map(|part| part.as_object().cloned().unwrap_or_default()).collect()
    }
}

/// The fields that Transformers ignores in a family that does not have them.
const FAMILY_FIELDS: [&str; 9] = [
    "attention_bias",
    "qkv_bias",
    "mlp_bias",
    "query_pre_attn_scalar",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "shared_expert_intermediate_size",
    "local_rope_parameters",
    "mixture",
];
/// More layers than this are a mistake in the file.
const MAX_LAYERS: u64 = 1 << 12;

vetted!(Config by vet);

fn vet(config: &mut Value) -> Result<()> {
    fields::unset(config, &fields::GENERAL)?;
    fields::only(config, "is_causal", json!(true))?;
    fields::only(config, "use_bidirectional_attention", json!(false))?;
    fields::only(config, "partial_rotary_factor", json!(1))?;
    let family = Option::<Family>::deserialize(&config["model_type"]).context("\"model_type\"")?.unwrap_or_default();

    let own = family.own_fields();
    if let Some(all) = config.as_object_mut() {
        all.retain(|field, _| own.get(field).is_some() || !FAMILY_FIELDS.contains(&field.as_str()));
        own.as_object()
            .into_iter()
            .flatten()
            .for_each(|(field, default)| _ = all.entry(field).or_insert(default.clone()));
    }
    match family {
        Family::Gemma if config["hidden_act"] == "gelu" => config["hidden_act"] = json!("gelu_pytorch_tanh"),
        Family::Gemma2 | Family::Gemma3Text => config["hidden_act"] = config["hidden_activation"].clone(),
        Family::Qwen2Moe | Family::Qwen3Moe => {
            if let Some(experts) = config.get("num_local_experts").cloned() {
                config["num_experts"] = experts;
            }
            config["mixture"] = config.clone();
        }
        _ => {}
    }
    settle_windows(config, family)?;
    settle_ropes(config, family)
}

fn settle_windows(config: &mut Value, family: Family) -> Result<()> {
    // Transformers' cache forgets the tokens that lie outside a window, even in a family that has none.
    let windows = ["attention_chunk_size", "sliding_window"];
    let has_windows = !matches!(family, Family::Llama | Family::Gemma);
    for window in &windows[..if has_windows { 1 } else { 2 }] {
        if config[window].as_u64() < config["max_position_embeddings"].as_u64() {
            fields::unset(config, &[window])?;
        }
    }
    let takes_a_list = has_windows && !matches!(family, Family::Mistral | Family::Qwen3Moe);
    if !takes_a_list
        && config["layer_types"].as_array().is_some_and(|types| types.iter().any(|it| it != "full_attention"))
    {
        fields::unset(config, &["layer_types"])?;
    }
    if config["use_sliding_window"] == false && family.own_fields().get("use_sliding_window").is_some() {
        config["sliding_window"] = Value::Null;
    }

    let layers = config["num_hidden_layers"].as_u64().unwrap_or(0);
    ensure!(layers <= MAX_LAYERS, "\"num_hidden_layers\": {layers} are too many");
    let first_full = config["max_window_layers"].as_u64().unwrap_or(0);
    let period = config["sliding_window_pattern"].as_u64().unwrap_or(6);
    let slides = |layer: u64| match family {
        Family::Llama | Family::Gemma => false,
        Family::Mistral | Family::Qwen3Moe => true,
        Family::Qwen2 | Family::Qwen3 => layer >= first_full,
        Family::Qwen2Moe => layer.is_multiple_of(2) && layer < first_full,
        Family::Gemma2 => layer.is_multiple_of(2),
        Family::Gemma3Text => !(layer + 1).is_multiple_of(period),
    };
    if !takes_a_list || config["layer_types"].is_null() {
        config["layer_types"] =
            (0..layers).map(|layer| if slides(layer) { "sliding_attention" } else { "full_attention" }).collect();
    }
    Ok(())
}

fn settle_ropes(config: &mut Value, family: Family) -> Result<()> {
    let older = config["rope_scaling"].as_object().filter(|fields| !fields.is_empty()).cloned();
    let name = if older.is_some() { "rope_scaling" } else { "rope_parameters" };
    let mut rope = config["rope_parameters"].take();
    if family == Family::Gemma3Text {
        let part = |layers: &str| rope[layers].as_object().cloned().unwrap_or_default();
        let mut local = Value::from(part("sliding_attention"));
        if local["rope_theta"].is_null() {
            local["rope_theta"] = config["rope_local_base_freq"].as_f64().unwrap_or(10_000.0).into();
        }
        rope::vet(&mut local).context("\"rope_parameters\"")?;
        config["local_rope_parameters"] = local;
        rope = part("full_attention").into_iter().chain(older.unwrap_or_default()).collect();
    } else if let Some(older) = older {
        // The older name wins where a file has both.
        rope = older.into();
    }
    rope::vet(&mut rope).with_context(|| format!("{name:?}"))?;
    config["rope_parameters"] = rope;
    Ok(())
}
