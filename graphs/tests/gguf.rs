//! GGUF files: their blocks against the `gguf` package, their models, their tokenizers and their faults.

mod common;

use anyhow::Result;
use common::{assert_near, decoder, floats, references, seeded};
use serde_json::{Value, from_value, json};
use symfuse::prelude::*;
use symfuse_models::gguf::Gguf;
use symfuse_models::language::{Generator, Settings};
use symfuse_models::quantised;
use symfuse_models::text::{ChatTemplate, Message, Pretrained};
use tempfile::NamedTempFile;

/// A name, a shape, GGML's type and the bytes.
type Entry = (String, Vec<usize>, u32, Vec<u8>);

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes()[..], text.as_bytes()].concat()
}

/// The number of its type, and its bytes.
fn value(json: &Value) -> (u32, Vec<u8>) {
    match json {
        Value::Bool(truth) => (7, vec![u8::from(*truth)]),
        Value::String(string) => (8, text(string)),
        Value::Array(items) => {
            let head = [&value(&items[0]).0.to_le_bytes()[..], &(items.len() as u64).to_le_bytes()].concat();
            (9, head.into_iter().chain(items.iter().flat_map(|item| value(item).1)).collect())
        }
        number if number.is_f64() => (6, (number.as_f64().unwrap() as f32).to_le_bytes().into()),
        number => (4, (number.as_u64().unwrap() as u32).to_le_bytes().into()),
    }
}

fn bytes(changes: Value, entries: &[Entry]) -> Vec<u8> {
    let mut metadata = json!({
        "general.architecture": "llama", "llama.context_length": 64, "llama.embedding_length": 32, "llama.block_count": 2,
        "llama.feed_forward_length": 32, "llama.attention.head_count": 4, "llama.attention.head_count_kv": 2,
        "llama.attention.key_length": 16, "llama.attention.layer_norm_rms_epsilon": 1e-5,
    });
    let metadata = metadata.as_object_mut().unwrap();
    metadata.extend(changes.as_object().unwrap().clone());

    let mut file = [
        &b"GGUF"[..],
        &3u32.to_le_bytes(),
        &(entries.len() as u64).to_le_bytes(),
        &(metadata.len() as u64).to_le_bytes(),
    ]
    .concat();
    for (key, json) in metadata.iter() {
        file.extend([text(key), value(json).0.to_le_bytes().into(), value(json).1].concat());
    }
    let mut data = Vec::new();
    for (name, shape, kind, bytes) in entries {
        file.extend(text(name).into_iter().chain((shape.len() as u32).to_le_bytes()));
        file.extend(shape.iter().rev().flat_map(|&extent| (extent as u64).to_le_bytes()));
        data.resize(data.len().next_multiple_of(32), 0);
        file.extend(kind.to_le_bytes().into_iter().chain((data.len() as u64).to_le_bytes()));
        data.extend(bytes);
    }
    file.resize(file.len().next_multiple_of(32), 0);
    [file, data].concat()
}

fn saved(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

fn table(kind: u32, bytes: Vec<u8>) -> [Entry; 1] {
    [("token_embd.weight".into(), vec![1, 256], kind, bytes)]
}

#[test]
fn each_type_of_block_has_the_values_that_the_gguf_package_gives_it() -> Result<()> {
    for case in references("blocks") {
        let hex = case["bytes"].as_str().unwrap();
        let block =
            (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16)).collect::<Result<_, _>>()?;
        let read = Gguf::read(saved(&bytes(json!({}), &table(from_value(case["kind"].clone())?, block))))?;
        let g = Graph::new();
        g.output("w", quantised::decoded(&g, "embed_tokens.weight", &read.tensors, F32).unwrap());
        let mut program = Device::cpu().compile(&g)?;
        program.load_base(&read.tensors)?;
        let expected: Vec<f32> = from_value(case["values"].clone())?;
        assert_eq!(program.run(NO_INPUTS)?["w"].as_slice::<f32>()?, expected, "type {}", case["kind"]);
    }
    Ok(())
}

#[test]
fn a_llama_has_the_logits_that_it_had_before_it_was_converted() -> Result<()> {
    let case = decoder("llama");
    let names = [
        ("model.embed_tokens", "token_embd"),
        ("model.norm", "output_norm"),
        ("lm_head", "output"),
        ("model.layers", "blk"),
        ("input_layernorm", "attn_norm"),
        ("post_attention_layernorm", "ffn_norm"),
        ("self_attn.o_proj", "attn_output"),
        ("self_attn.", "attn_"),
        ("mlp.", "ffn_"),
        ("_proj", ""),
    ];
    let entry = |(name, array): (String, Array)| {
        let mut rows = Vec::from_iter(array.as_bytes().chunks(array.as_bytes().len() / array.shape()[0]));
        if name.contains("q_proj") || name.contains("k_proj") {
            rows = (0..rows.len()).map(|row| rows[row / 16 * 16 + row % 2 * 8 + row % 16 / 2]).collect();
        }
        (names.iter().fold(name, |name, (from, to)| name.replace(from, to)), array.shape().to_vec(), 0, rows.concat())
    };
    let stretch = |pair: i32| {
        let kept = ((32.0 * 50f32.powf(pair as f32 / -8.0) / std::f32::consts::TAU - 1.0) / 3.0).clamp(0.0, 1.0);
        (kept + (1.0 - kept) / 8.0).recip().to_le_bytes()
    };
    let mut entries = Vec::from_iter(seeded(&case).into_iter().map(entry));
    entries.push(("rope_freqs.weight".into(), vec![8], 0, (0..8).flat_map(stretch).collect()));

    let read = Gguf::read(saved(&bytes(json!({ "llama.rope.freq_base": 50.0 }), &entries)))?;
    let mut generator = Generator::new(&Device::cpu(), &read.config, &read.tensors, Settings::new(F32, 10))?;
    let logits = generator.feed(&from_value::<Vec<u32>>(case["text"].clone())?)?.logits.download()?;
    assert_near(&floats(&logits)[..6], &from_value::<Vec<f64>>(case["logits"][9].clone())?, 1e-4);
    Ok(())
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    let zeros = || table(0, vec![0; 1024]);
    let unknown = [zeros()[0].clone(), ("blk.0.ssm_a.weight".into(), vec![1], 0, vec![0; 4])];
    for (file, cause) in [
        (bytes(json!({}), &table(10, vec![0; 84])), "Q2_K"),
        (bytes(json!({ "general.architecture": "mamba" }), &zeros()), "mamba"),
        (bytes(json!({ "llama.expert_count": 8 }), &zeros()), "expert_count"),
        (bytes(json!({ "llama.rope.scaling.type": "yarn" }), &zeros()), "yarn"),
        (bytes(json!({ "llama.rope.dimension_count": 8 }), &zeros()), "dimension_count"),
        (bytes(json!({ "split.count": 3 }), &zeros()), "several parts"),
        (bytes(json!({}), &unknown), "ssm_a"),
        (b"version https://git-lfs".to_vec(), "not a GGUF file"),
    ] {
        let error = format!("{:#}", Gguf::read(saved(&file)).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_damaged_file_is_an_error_and_never_a_panic() {
    let whole = bytes(json!({}), &table(12, vec![1; 144]));
    for at in 0..whole.len() {
        assert!(Gguf::read(saved(&whole[..at])).is_err());
        for byte in [0, 255] {
            let mut changed = whole.clone();
            changed[at] = byte;
            drop(Gguf::read(saved(&changed)));
        }
    }
}

#[test]
fn the_tokenizer_is_rebuilt_from_the_vocabulary() -> Result<()> {
    let pieces = json!({
        "tokenizer.ggml.model": "llama", "tokenizer.ggml.bos_token_id": 0, "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.ggml.tokens": ["<s>", "▁", "a", "b", "ab", "▁a", "<0xC3>", "<0xA9>"],
        "tokenizer.ggml.scores": [0.0, 0.0, 0.0, 0.0, -1.0, -2.0, 0.0, 0.0], "tokenizer.ggml.token_type": [3, 1, 1, 1, 1, 1, 6, 6],
    });
    let words = json!({
        "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.merges": ["Ġ a", "1 1"],
        "tokenizer.ggml.tokens": ["a", "Ġ", "Ġa", "1", "11", "<|end|>"], "tokenizer.ggml.token_type": [1, 1, 1, 1, 1, 3],
    });
    for (metadata, text, ids, back) in
        [(pieces, "ab aé", &[0, 1, 4, 5, 6, 7][..], "ab aé"), (words, "a a11<|end|>", &[0, 2, 3, 3, 5], "a a11")]
    {
        let file = saved(&bytes(metadata, &table(0, vec![0; 1024])));
        let pretrained = Pretrained::open(file.path().to_str().unwrap())?;
        assert_eq!(pretrained.encode(text)?, ids);
        assert_eq!(pretrained.tokenizer.decode(ids, true).unwrap(), back);
    }
    Ok(())
}

#[test]
fn a_chat_template_is_jinja_as_transformers_has_it() -> Result<()> {
    let source = "{{ bos_token }}\n{% for m in messages %}\n  {% if m['role'] == 'tool' %}{{ raise_exception('no tools') }}{% endif %}\n\
                  <{{ m.role }}>{{ m.content.strip() }}{{ eos_token }}\n{% endfor %}\n{% if add_generation_prompt %}<assistant>{% endif %}";
    let template = ChatTemplate { source: source.into(), ends: ["^".into(), "$".into()] };
    assert_eq!(
        template.render(&[Message { role: "user", content: " <é> {{ 1 }} " }])?,
        "^\n<user><é> {{ 1 }}$\n<assistant>"
    );
    assert!(
        format!("{:#}", template.render(&[Message { role: "tool", content: "" }]).unwrap_err()).contains("no tools")
    );
    Ok(())
}
