//! A GGUF file's vocabulary, as the `tokenizer.json` that it was made from.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Value, json};

/// GGML's types of token.
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;

/// SentencePiece's space.
const SPACE: &str = "\u{2581}";

pub fn json(metadata: &Value) -> Result<Value> {
    let field = |name: &str| &metadata[format!("tokenizer.ggml.{name}")];
    let tokens = Vec::<String>::deserialize(field("tokens")).context("it has no vocabulary")?;
    let mut tokenizer = match field("model").as_str() {
        Some("gpt2") => byte_level(field("pre").as_str().unwrap_or("gpt-2"), field("merges"))?,
        Some("llama") => sentence_piece(&tokens, field("scores"), *field("add_space_prefix") != false),
        _ => bail!("the tokenizer {} is not supported", field("model")),
    };
    tokenizer["model"]["type"] = "BPE".into();
    tokenizer["model"]["vocab"] = tokens.iter().cloned().zip(0..).collect();

    let added = tokens.iter().enumerate().filter_map(|(id, content)| {
        let kind = field("token_type")[id].as_i64().filter(|kind| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind))?;
        Some(json!({
            "id": id, "content": content, "special": kind != USER_DEFINED,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }))
    });
    tokenizer["added_tokens"] = added.collect();

    let adds_first =
        field("add_bos_token").as_bool().unwrap_or(*field("model") == "llama" || *field("pre") == "llama-bpe");
    if let Some(id) = field("bos_token_id").as_u64().filter(|_| adds_first) {
        let text =
            json!([{ "SpecialToken": { "id": "first", "type_id": 0 } }, { "Sequence": { "id": "A", "type_id": 0 } }]);
        let first = json!({ "id": "first", "ids": [id], "tokens": [field("tokens")[id as usize]] });
        tokenizer["post_processor"] =
            json!({ "type": "TemplateProcessing", "single": text, "pair": text, "special_tokens": { "first": first } });
    }
    Ok(tokenizer)
}

/// The file only names the rule, `pre`, by which a text is cut into words.
fn byte_level(pre: &str, merges: &Value) -> Result<Value> {
    let bytes = |cuts: bool| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": cuts });
    let words = |digits: &str| {
        let pattern = format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        );
        json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false })
    };
    let is_llama3 = matches!(pre, "llama-bpe" | "llama3" | "llama-v3");
    let steps = match pre {
        "gpt-2" => json!([bytes(true)]),
        "smollm" => json!([{ "type": "Digits", "individual_digits": true }, bytes(true)]),
        "qwen2" | "deepseek-r1-qwen" => json!([words(r"\p{N}"), bytes(false)]),
        _ if is_llama3 => json!([words(r"\p{N}{1,3}"), bytes(false)]),
        _ => bail!("the pre-tokenizer {pre:?} is not supported"),
    };
    Ok(json!({
        "normalizer": pre.contains("qwen").then(|| json!({ "type": "NFC" })),
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
        "decoder": bytes(true),
        "model": { "merges": merges, "ignore_merges": is_llama3 },
    }))
}

/// SentencePiece joins the pair that makes the token of the highest score, which is BPE with its merges in that order.
fn sentence_piece(tokens: &[String], scores: &Value, adds_space: bool) -> Value {
    let ids: HashMap<_, _> = tokens.iter().map(String::as_str).zip(0..).collect::<HashMap<_, usize>>();
    let mut merges = Vec::new();
    for (id, token) in tokens.iter().enumerate() {
        let halves = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        let known = halves.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right));
        merges.extend(known.map(|pair| (scores[id].as_f64().unwrap_or(0.0), pair)));
    }
    merges.sort_by(|(first, _), (second, _)| second.total_cmp(first));

    let replace = |from: &str, to: &str| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let mut normalizers = vec![replace(" ", SPACE)];
    let mut decoders = vec![replace(SPACE, " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
    if adds_space {
        normalizers.push(json!({ "type": "Prepend", "prepend": SPACE }));
        decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    json!({
        "normalizer": { "type": "Sequence", "normalizers": normalizers },
        "decoder": { "type": "Sequence", "decoders": decoders },
        "model": { "merges": Vec::from_iter(merges.into_iter().map(|(_, pair)| pair)), "byte_fallback": true },
    })
}
