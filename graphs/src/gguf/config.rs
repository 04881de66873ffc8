//! A GGUF file's metadata, as the `config.json` that it was made from.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::file::File;
use crate::fields;
use crate::llama::Config;

/// The fields of a config, each with its key in the file after the architecture's name.
const FIELDS: [(&str, &str); 16] = [
    ("max_position_embeddings", "context_length"),
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("num_hidden_layers", "block_count"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("head_dim", "attention.key_length"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    ("rope_theta", "rope.freq_base"),
    ("rope_local_base_freq", "rope.freq_base_swa"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("num_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    ("shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
];

pub fn of(file: &File) -> Result<Config> {
    let metadata = &file.metadata;
    if metadata["split.count"].as_u64() > Some(1) {
        bail!("it is one of several parts: join them with `llama-gguf-split --merge`");
    }
    let architecture = metadata["general.architecture"].as_str().unwrap_or_default();
    let family = match architecture {
        "llama" | "qwen2" | "qwen3" | "gemma" | "gemma2" => architecture,
        "qwen2moe" => "qwen2_moe",
        "qwen3moe" => "qwen3_moe",
        "gemma3" => "gemma3_text",
        _ => bail!("the architecture {architecture:?} is not supported"),
    };
    let key = |name: &str| format!("{architecture}.{name}");
    let shape = |name: &str| file.entries.iter().find(|entry| entry.name == name).map(|entry| &entry.shape);
    if !family.ends_with("moe") {
        fields::only(metadata, &key("expert_count"), json!(0))?;
    }

    let mut config = json!({
        "model_type": family,
        "vocab_size": shape("token_embd.weight").and_then(|shape| shape.first()).context("it has no table of tokens")?,
        "tie_word_embeddings": shape("output.weight").is_none(),
        "hidden_act": if family.starts_with("gemma") { "gelu_pytorch_tanh" } else { "silu" },
        "attention_bias": shape("blk.0.attn_output.bias").is_some(),
        "mlp_bias": shape("blk.0.ffn_up.bias").is_some(),
        "norm_topk_prob": family == "qwen3_moe",
    });
    for (field, name) in FIELDS.into_iter().filter(|(_, name)| !metadata[key(name)].is_null()) {
        config[field] = metadata[key(name)].clone();
    }
    if metadata[key("rope.scaling.type")].as_str().is_some_and(|kind| kind != "none") {
        config["rope_scaling"] =
            json!({ "rope_type": metadata[key("rope.scaling.type")], "factor": metadata[key("rope.scaling.factor")] });
    }
    if let "gemma2" | "gemma3" = architecture {
        // The file does not have the scale, which differs only in the models of 27 billion weights.
        let number = |field: &str| config[field].as_f64().unwrap_or(256.0);
        let is_27b = config["num_hidden_layers"] == if architecture == "gemma2" { 46 } else { 62 };
        let width = if is_27b { number("hidden_size") / number("num_attention_heads") } else { number("head_dim") };
        config["query_pre_attn_scalar"] = width.into();
        config["sliding_window"] = metadata.get(key("attention.sliding_window")).map_or(json!(4096), Value::clone);
    }

    let config: Config = serde_json::from_value(config)?;
    for width in ["rope.dimension_count", "attention.value_length"] {
        fields::only(metadata, &key(width), config.head_width().into())?;
    }
    Ok(config)
}
