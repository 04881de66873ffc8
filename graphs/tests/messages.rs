//! What the ready-made models say of a mistake.

use serde_json::json;
use symfuse::prelude::*;
use symfuse_models::language::{self, Settings};
use symfuse_models::{bert, gpt2};

#[test]
fn no_line_of_a_model_is_blamed() -> anyhow::Result<()> {
    let encoder = serde_json::from_value(json!({
        "model_type": "bert", "vocab_size": 9, "hidden_size": 4, "intermediate_size": 8, "num_hidden_layers": 1,
        "num_attention_heads": 2, "max_position_embeddings": 5, "type_vocab_size": 2, "layer_norm_eps": 1e-6,
        "hidden_act": "gelu",
    }))?;
    let decoder: gpt2::Config = serde_json::from_value(json!({
        "model_type": "gpt2", "vocab_size": 9, "n_positions": 5, "n_embd": 4, "n_layer": 1, "n_head": 2,
        "layer_norm_epsilon": 1e-5, "activation_function": "gelu_new",
    }))?;
    let [prefill, _] = language::graphs(&decoder, Settings::new(F32, 5));
    for g in [bert::sentence_embeddings(&encoder, F32), prefill] {
        let origins = g.core()?.interface.origins;
        assert!(origins.iter().all(|origin| origin.location.line == 0), "{origins:?}");
        // What the user adds has its line again.
        g.input("extra", F32, [2]).reshape([3]);
        assert!(g.check().is_err_and(|error| error.to_string().contains(file!())));
    }
    Ok(())
}
