//! Each field of a model's files that changes its result is followed, or refused by name.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, from_value, json};
use symfuse::Feed;
use symfuse::files::Tensors;
use symfuse::prelude::*;
use symfuse_models::language::{self, Generator, Settings};
use symfuse_models::pooling::Mode;
use symfuse_models::{bert, checkpoint, gpt2, llama, resnet, sentences};

/// The fields of a small model of the `family`, and then `changes`.
fn config(family: &str, changes: Value) -> Value {
    let mut config = json!({
        "model_type": family, "vocab_size": 11, "max_position_embeddings": 16, "hidden_size": 8, "intermediate_size": 8,
        "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_act": "gelu", "rms_norm_eps": 1e-5,
        "type_vocab_size": 2, "layer_norm_eps": 1e-5, "tie_word_embeddings": true,
        "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2, "layer_norm_epsilon": 1e-5,
        "activation_function": "gelu_new", "architecture": "resnet18", "num_classes": 3,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn read(family: &str, changes: Value) -> serde_json::Result<()> {
    let config = config(family, changes);
    match family {
        "bert" => from_value::<bert::Config>(config).map(drop),
        "gpt2" => from_value::<gpt2::Config>(config).map(drop),
        "llama" => from_value::<llama::Config>(config).map(drop),
        _ => from_value::<resnet::Config>(config).map(drop),
    }
}

fn random_weights(graph: &Graph) -> Result<Tensors> {
    let (mut feed, mut program) = (Feed::new(graph)?, Device::cpu().compile(graph)?);
    feed.randomize(0)?;
    feed.load(&mut program)?;
    checkpoint::weights(&program)
}

#[test]
fn a_field_that_is_not_implemented_is_refused_by_name() {
    let general = json!({
        "model_type": "roberta", "auto_map": { "AutoModel": "own.Model" }, "pruned_heads": { "0": [1] },
        "quantization_config": { "quant_method": "hqq" }, "per_layer_config": { "0": {} }, "is_causal": false,
    });
    for (family, fields) in [
        ("bert", general.clone()),
        ("gpt2", general.clone()),
        ("llama", general),
        ("bert", json!({ "position_embedding_type": "relative_key", "hidden_act": "mish", "is_decoder": "yes" })),
        ("gpt2", json!({ "num_attention_heads": 4, "num_hidden_layers": 3, "activation_function": "mish" })),
        ("llama", json!({ "partial_rotary_factor": 0.5, "sliding_window": 4, "attention_chunk_size": 4 })),
        ("llama", json!({ "rope_scaling": { "type": "yarn" }, "rope_parameters": { "partial_rotary_factor": 0.5 } })),
        ("llama", json!({ "layer_types": ["sliding_attention"], "rope_parameters": { "full_attention": { "a": 1 } } })),
        ("resnet", json!({ "global_pool": "max", "model_args": { "output_stride": 8 }, "architecture": "resnet18d" })),
        ("resnet", json!({ "pretrained_cfg": { "label_offset": 1 } })),
    ] {
        for (field, value) in fields.as_object().unwrap() {
            let error = read(family, json!({ field: value })).expect_err(field).to_string();
            assert!(error.contains(field), "{family}: {error}");
        }
    }
    let harmless = json!({
        "pruned_heads": {}, "quantization_config": null, "partial_rotary_factor": 1, "sliding_window": 16,
        "rope_scaling": null, "rope_parameters": { "rope_theta": 5.0 }, "global_pool": "avg",
        "model_args": { "drop_rate": 0.1 },
    });
    ["bert", "gpt2", "llama", "resnet"].iter().for_each(|family| read(family, harmless.clone()).unwrap());
}

#[test]
fn a_stored_head_is_used_although_the_config_ties_it() -> Result<()> {
    for (family, table) in [("gpt2", "wte.weight"), ("llama", "embed_tokens.weight")] {
        let file = tempfile::NamedTempFile::new()?;
        let [tied, untied] = [true, false].map(|tie| {
            fs::write(&file, config(family, json!({ "tie_word_embeddings": tie })).to_string()).unwrap();
            language::model(file.path()).unwrap()
        });
        let settings = Settings::new(F64, 4);
        let logits = |model, stored: &Tensors| -> Result<Array> {
            Ok(Generator::new(&Device::cpu(), model, stored, settings)?.feed(&[1, 2, 3])?.logits.download()?)
        };
        let mut stored = random_weights(&language::graphs(&*untied, settings)[0])?;
        let tokens = stored.clone().into_iter().find(|(name, _)| name == table).unwrap().1;
        stored = stored
            .into_iter()
            .map(|(name, array)| (name.replace(table, &(tied.prefix().to_owned() + table)), array))
            .collect();
        let with_own_head = logits(&*untied, &stored)?;
        assert_eq!(logits(&*tied, &stored)?, with_own_head);

        stored.insert("lm_head.weight".into(), tokens);
        let with_table = logits(&*untied, &stored)?;
        assert_ne!(with_table, with_own_head);
        // Tied weights are stored once, under either name.
        for dropped in ["lm_head.weight", table] {
            let once = stored.clone().into_iter().filter(|(name, _)| !name.ends_with(dropped)).collect();
            assert_eq!(logits(&*tied, &once)?, with_table);
        }
    }
    Ok(())
}

#[test]
fn a_bert_decoder_does_not_see_later_tokens() -> Result<()> {
    for is_decoder in [false, true] {
        let config: bert::Config = from_value(config("bert", json!({ "is_decoder": is_decoder })))?;
        let g = Graph::new();
        let ids = g.constant(Array::new([2, 3], [1i64, 2, 3, 1, 2, 4])?);
        let tokens = bert::Bert { g: &g, config: &config, dtype: F64 }.encode(ids, ids.gt(0));
        g.output("change", (tokens.at(0, 0) - tokens.at(0, 1)).abs().max(-1));
        let (mut feed, mut program) = (Feed::new(&g)?, Device::cpu().compile(&g)?);
        feed.randomize(0)?;
        let changed: Vec<_> = feed.run(&mut program)?["change"].as_slice::<f64>()?.iter().map(|&it| it > 0.0).collect();
        assert_eq!(changed, [!is_decoder, !is_decoder, true]);
    }
    Ok(())
}

fn modules(classes: &[&str]) -> Value {
    let module = |class: &&str| {
        let path = if *class == "Transformer" { "" } else { class };
        json!({ "type": format!("sentence_transformers.models.{class}"), "path": path })
    };
    classes.iter().map(module).collect()
}

/// Reads a folder that has a small BERT with mean pooling, and then `files`.
fn sentence_model(files: Value) -> Result<sentences::Model> {
    let folder = tempfile::tempdir()?;
    fs::create_dir(folder.path().join("Pooling"))?;
    let usual = json!({
        "config.json": config("bert", json!({})), "modules.json": modules(&["Transformer", "Pooling"]),
        "Pooling/config.json": {},
    });
    for (name, contents) in [usual, files].iter().flat_map(|files| files.as_object().unwrap()) {
        let path = Path::join(folder.path(), name);
        if contents.is_null() { fs::remove_file(path) } else { fs::write(path, contents.to_string()) }?;
    }
    sentences::Model::read(folder.path().to_str().unwrap())
}

/// The embedding of the tokens `[1, -2]`, `[3, -8]` and `[5, -5]`, which padding follows.
fn pooled(files: Value) -> Result<Vec<f64>> {
    let g = Graph::new();
    let tokens = g.constant(Array::new([1, 4, 2], [1., -2., 3., -8., 5., -5., f64::NAN, 99.])?);
    let real = g.constant(Array::new([1, 4], [1, 1, 1, 0])?).cast(Bool);
    g.output("y", sentence_model(files)?.pooling.apply(tokens, real));
    Ok(Device::cpu().compile(&g)?.run(NO_INPUTS)?["y"].to_vec()?)
}

#[test]
fn every_pooling_mode_is_followed() -> Result<()> {
    let (root, length) = (3f64.sqrt(), 34f64.sqrt());
    for (flag, name, expected) in [
        ("cls_token", "cls", [1., -2.]),
        ("max_tokens", "max", [5., -2.]),
        ("mean_tokens", "mean", [3., -5.]),
        ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", [9. / root, -15. / root]),
        ("weightedmean_tokens", "weightedmean", [22. / 6., -33. / 6.]),
        ("lasttoken", "lasttoken", [5., -5.]),
    ] {
        for file in [json!({ format!("pooling_mode_{flag}"): true }), json!({ "pooling_mode": name })] {
            assert_eq!(pooled(json!({ "Pooling/config.json": file }))?, expected, "{name}");
        }
    }
    let flags = json!({ "pooling_mode_mean_tokens": true, "pooling_mode_cls_token": true });
    assert_eq!(pooled(json!({ "Pooling/config.json": flags }))?, [1., -2., 3., -5.]);
    assert_eq!(pooled(json!({ "Pooling/config.json": { "pooling_mode": ["mean", "cls"] } }))?, [3., -5., 1., -2.]);

    let normalized = modules(&["Transformer", "Pooling", "Normalize"]);
    for (files, expected) in [
        (json!({ "modules.json": null }), &[3., -5.][..]),
        (json!({ "modules.json": normalized }), &[3., -5.]),
        (json!({ "modules.json": normalized, "config_sentence_transformers.json": { "truncate_dim": 1 } }), &[3.]),
    ] {
        let got = pooled(files)?;
        assert!(got.len() == expected.len() && got.iter().zip(expected).all(|(a, b)| (a - b / length).abs() < 1e-12));
    }
    assert_eq!(pooled(json!({ "config_sentence_transformers.json": { "truncate_dim": 9 } }))?, [3., -5.]);
    Ok(())
}

#[test]
fn texts_are_cut_and_spelled_as_the_model_asks() -> Result<()> {
    for (own, tokenizers, expected) in
        [(json!(4), json!(8), 4), (json!(12), json!(8), 12), (json!(null), json!(8), 8), (json!(null), json!(1e30), 16)]
    {
        let model = sentence_model(json!({
            "sentence_bert_config.json": { "max_seq_length": own },
            "tokenizer_config.json": { "model_max_length": tokenizers },
        }))?;
        assert_eq!(
            (model.max_length, &*model.prepare("Été"), &model.pooling.modes[..]),
            (expected, "Été", &[Mode::Mean][..])
        );
    }
    let model = sentence_model(json!({
        "sentence_bert_config.json": { "do_lower_case": true },
        "config_sentence_transformers.json": { "prompts": { "query": "Query: " }, "default_prompt_name": "query" },
    }))?;
    assert_eq!(model.prepare("Été"), "query: été");
    Ok(())
}

#[test]
fn a_module_or_setting_that_is_not_implemented_is_refused_by_name() {
    let prompted = json!({ "prompts": { "query": "query: " }, "default_prompt_name": "query" });
    for (files, name) in [
        (json!({ "modules.json": modules(&["Transformer", "Pooling", "Dense", "Normalize"]) }), "models.Dense"),
        (json!({ "modules.json": modules(&["Transformer"]) }), "no Pooling"),
        (json!({ "Pooling/config.json": null }), "has no Pooling/config.json"),
        (json!({ "Pooling/config.json": { "pooling_mode": "median" } }), "median"),
        (json!({ "Pooling/config.json": { "pooling_mode_median": true } }), "pooling_mode_median"),
        (
            json!({ "Pooling/config.json": { "include_prompt": false }, "config_sentence_transformers.json": prompted }),
            "include_prompt",
        ),
        (json!({ "config_sentence_transformers.json": { "model_type": "SparseEncoder" } }), "SparseEncoder"),
        (json!({ "sentence_bert_config.json": { "transformer_task": "fill-mask" } }), "transformer_task"),
        (json!({ "tokenizer_config.json": { "truncation_side": "left" } }), "truncation_side"),
    ] {
        let error = format!("{:#}", sentence_model(files).unwrap_err());
        assert!(error.contains(name), "{error}");
    }
}
