//! GGUF, the checkpoints of llama.cpp: one file with a model's config, its tokenizer and its quantised tensors.

mod blocks;
mod config;
mod file;
#[cfg(feature = "text")]
pub(crate) mod tokenizer;

use std::path::Path;

use anyhow::{Context, Result, bail};
use blocks::Kind;
use file::{Entry, File};
use serde_json::Value;
use symfuse::files::Tensors;
use symfuse::prelude::*;

use crate::llama::{Config, Family};

/// The tensor that lists how much each wavelength of the rotations is stretched.
const STRETCHES: &str = "rope_freqs.weight";

/// What a GGUF file holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gguf {
    /// The model.
    pub config: Config,
    /// Its tensors, under Hugging Face's names, and still [quantised](crate::quantised).
    pub tensors: Tensors,
    /// The metadata, as a JSON object.
    pub metadata: Value,
}

impl Gguf {
    /// Reads the file at `path`.
    pub fn read(path: impl AsRef<Path>) -> Result<Gguf> {
        let path = path.as_ref();
        File::open(path).and_then(Gguf::of).with_context(|| format!("cannot use {}", path.display()))
    }

    fn of(mut file: File) -> Result<Gguf> {
        let mut config = config::of(&file)?;
        let mut tensors = Tensors::new();
        for entry in file.entries.clone() {
            add(&mut file, &entry, &config, &mut tensors).with_context(|| format!("the tensor {:?}", entry.name))?;
        }
        if let Some(stretches) = tensors.remove(STRETCHES) {
            config.rope_parameters.get_or_insert_default().stretches = stretches.cast(F64)?.to_vec()?;
        }
        Ok(Gguf { config, tensors, metadata: file.metadata })
    }
}

fn add(file: &mut File, entry: &Entry, config: &Config, tensors: &mut Tensors) -> Result<()> {
    let name = renamed(&entry.name, config.model_type).context("no model that is supported has it")?;
    let kind = Kind::of(entry.kind)?;
    let (&columns, outer) = entry.shape.split_last().context("it has no axes")?;
    let rows = outer.iter().try_fold(1usize, |rows, &extent| rows.checked_mul(extent));
    let length = kind.row_bytes(columns).zip(rows).and_then(|(row, rows)| row.checked_mul(rows));
    let (Some(rows), Some(length @ 1..)) = (rows, length) else {
        bail!("its shape {:?} is not whole blocks", entry.shape)
    };

    let mut bytes = file.read(entry, length)?;
    if config.model_type == Family::Llama && [".q_proj.", ".k_proj."].iter().any(|part| name.contains(part)) {
        bytes = with_halves_apart(&bytes, entry.shape[0], config.head_width())?;
    }
    let array = match kind {
        Kind::Blocks(format) => return format.store(&name, &bytes, rows, tensors),
        Kind::Plain(dtype) if outer.is_empty() && !name.contains("shared_expert_gate") => {
            Array::from_bytes(dtype, [columns], bytes)?
        }
        Kind::Plain(dtype) => Array::from_bytes(dtype, [rows, columns], bytes)?,
    };
    // The file has Gemma's gains with their 1 added.
    let has_one_added = config.model_type.is_gemma() && name.ends_with("norm.weight");
    let less_one =
        || anyhow::Ok(Array::from(Vec::from_iter(array.cast(F64)?.to_vec::<f64>()?.iter().map(|gain| gain - 1.0))));
    tensors.insert(name, if has_one_added { less_one()? } else { array });
    Ok(())
}

/// The `rows` in `bytes`, with the even ones of each head before the odd ones. llama.cpp rotates neighbours, and Transformers halves.
fn with_halves_apart(bytes: &[u8], rows: usize, head_width: usize) -> Result<Vec<u8>> {
    if !head_width.is_multiple_of(2) || !rows.is_multiple_of(head_width) {
        bail!("its {rows} rows are not heads of {head_width}");
    }
    let row_bytes = bytes.len() / rows;
    let halves = bytes.chunks(head_width * row_bytes).flat_map(|head| [head, &head[row_bytes..]]);
    Ok(halves.flat_map(|half| half.chunks(row_bytes).step_by(2)).flatten().copied().collect())
}

/// Hugging Face's name for the tensor `name`.
fn renamed(name: &str, family: Family) -> Option<String> {
    let (stem, suffix) = name.rsplit_once('.')?;
    let Some((layer, part)) = stem.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) else {
        let stem = match stem {
            "token_embd" => "embed_tokens",
            "output_norm" => "norm",
            "output" => "lm_head",
            _ => return (name == STRETCHES).then(|| name.into()),
        };
        return Some(format!("{stem}.{suffix}"));
    };
    let part = match Vec::from_iter(part.split('_'))[..] {
        ["attn", "norm"] => "input_layernorm".into(),
        ["attn", "output"] => "self_attn.o_proj".into(),
        ["attn", which @ ("q" | "k" | "v")] => format!("self_attn.{which}_proj"),
        ["attn", which @ ("q" | "k"), "norm"] => format!("self_attn.{which}_norm"),
        ["ffn", "norm"] if family.has_norms_after() => "pre_feedforward_layernorm".into(),
        ["ffn", "norm"] | ["post", "attention", "norm"] => "post_attention_layernorm".into(),
        ["post", "ffw", "norm"] => "post_feedforward_layernorm".into(),
        ["ffn", "gate", "inp"] => "mlp.gate".into(),
        ["ffn", "gate", "inp", "shexp"] => "mlp.shared_expert_gate".into(),
        ["ffn", which @ ("gate" | "up" | "down")] => format!("mlp.{which}_proj"),
        ["ffn", which @ ("gate" | "up" | "down"), "exps"] => format!("mlp.experts.{which}_proj"),
        ["ffn", which @ ("gate" | "up" | "down"), "shexp"] => format!("mlp.shared_expert.{which}_proj"),
        _ => return None,
    };
    Some(format!("layers.{layer}.{part}.{suffix}"))
}
