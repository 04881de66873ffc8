//! Checkpoints in folders, as they are really saved.

use std::fs;
use std::path::Path;

use serde_json::json;
use symfuse::files;
use symfuse::prelude::*;
use symfuse_models::{checkpoint, hub, language};

fn load(folder: &Path) -> anyhow::Result<Program> {
    let g = Graph::new();
    g.output("y", g.weight("a", F16, [2]).cast(F32) + g.weight("b", F32, [2]));
    let mut program = Device::cpu().compile(&g)?;
    checkpoint::load(&mut program, &g, &checkpoint::read(hub::shards(folder.to_str().unwrap())?)?, "model.")?;
    Ok(program)
}

#[test]
fn shards_are_joined_and_converted() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, values) = (folder.path(), Array::from(vec![1f32, 2.0]));
    let index = |map| fs::write(folder.join("model.safetensors.index.json"), json!({ "weight_map": map }).to_string());
    let refusal = || format!("{:#}", load(folder).unwrap_err());
    assert!(refusal().contains("has no model.safetensors"));

    files::write(folder.join("1.safetensors"), [("model.a", &values), ("unused", &values)]).unwrap();
    index(json!({ "model.a": "1.safetensors", "unused": "1.safetensors" })).unwrap();
    assert!(refusal().contains("lacks 1 of the model's weights: b"));
    index(json!({ "model.a": "../1.safetensors" })).unwrap();
    assert!(refusal().contains("is not a file's name"));
    index(json!({ "model.a": "1.safetensors", "b": "2.safetensors" })).unwrap();
    assert!(refusal().contains("has no 2.safetensors"));
    files::write(folder.join("2.safetensors"), [("b", &values.cast(I8).unwrap())]).unwrap();
    assert!(refusal().contains("quantised"));

    files::write(folder.join("2.safetensors"), [("b", &values.cast(BF16).unwrap())]).unwrap();
    assert_eq!(load(folder).unwrap().run(NO_INPUTS).unwrap()["y"], Array::from(vec![2f32, 4.0]));
}

#[test]
fn a_model_that_computes_something_else_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (config, cause) in [
        (json!({ "model_type": "mamba" }), "mamba"),
        (json!({ "model_type": "llama", "rope_scaling": { "rope_type": "yarn" } }), "yarn"),
        (json!({ "model_type": "gpt2", "activation_function": "mish" }), "mish"),
    ] {
        fs::write(&file, config.to_string()).unwrap();
        let error = format!("{:#}", language::model(file.path()).err().unwrap());
        assert!(error.contains(cause), "{error}");
    }
}
