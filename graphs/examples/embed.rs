//! Embeds sentences with a BERT model, and prints the cosine of each pair.
//!
//! ```text
//! cargo run --release -p symfuse-models --example embed -- "A cat sleeps." "The kitten naps." "Rates rose."
//! ```

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Error, Result, ensure};
use clap::Parser;
use symfuse::files;
use symfuse::prelude::*;
use symfuse_models::{checkpoint, hub, sentences};
use tokenizers::{Encoding, PaddingParams, PostProcessor, Tokenizer, TruncationParams};

/// Embeds sentences with a BERT model, and prints the cosine of each pair, one row a line.
#[derive(Parser)]
struct Arguments {
    /// The sentences.
    #[arg(required = true)]
    sentences: Vec<String>,
    /// A model on the Hugging Face hub, or a folder with config.json, tokenizer.json and model.safetensors.
    #[arg(long, value_name = "ID_OR_FOLDER", default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
    /// cuda, cuda:N, emulated or cpu. The default is the GPU, if there is one.
    #[arg(long)]
    device: Option<String>,
    /// The precision to compute in, whatever the weights are stored in: f16, bf16, f32 or f64.
    #[arg(long, default_value = "f32")]
    dtype: DType,
    /// Also writes the graph to FILE.ron, its weights to FILE.safetensors and the tokens to FILE.inputs.safetensors.
    #[arg(long, value_name = "FILE.ron")]
    save: Option<PathBuf>,
}

fn main() -> ExitCode {
    match embed(Arguments::parse()) {
        Err(error) if error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn embed(Arguments { sentences, model, device, dtype, save }: Arguments) -> Result<()> {
    ensure!(dtype.is_float(), "a model cannot compute in {dtype}: use f16, bf16, f32 or f64");
    let device = device.map_or_else(Device::best, |name| name.parse())?;
    let embedder = sentences::Model::read(&model)?;
    let texts = sentences.iter().map(|sentence| embedder.prepare(sentence)).collect();
    let [ids, mask] = tokenise(&model, texts, embedder.max_length)?;
    let inputs = [("input_ids", &ids), ("attention_mask", &mask)];

    let graph = embedder.graph(dtype);
    let mut program = device.compile(&graph)?;
    checkpoint::load(&mut program, &graph, &checkpoint::read(hub::shards(&model)?)?, "bert.")?;
    if let Some(path) = save {
        let tokens = path.with_extension("inputs.safetensors");
        files::save_graph(&path, &graph, &checkpoint::weights(&program)?)?;
        files::write(&tokens, inputs)?;
        eprintln!("saved; run it with: symfuse run {} --inputs {}", path.display(), tokens.display());
    }

    eprintln!("running on {device} in {dtype}");
    let outputs = program.run(inputs)?;
    for row in outputs["cosine"].as_slice::<f32>()?.chunks(sentences.len()) {
        let cells: Vec<_> = row.iter().map(|cosine| format!("{cosine:9.6}")).collect();
        writeln!(io::stdout(), "{}", cells.join(" "))?;
    }
    Ok(())
}

/// The tokens of the texts, padded to the longest, and the mask that is 0 at the padding.
fn tokenise(model: &str, texts: Vec<String>, max_length: usize) -> Result<[Array; 2]> {
    let path = hub::file(model, "tokenizer.json")?;
    let mut tokenizer = Tokenizer::from_file(&path)
        .map_err(Error::from_boxed)
        .with_context(|| format!("cannot use {}", path.display()))?;
    let special = tokenizer.get_post_processor().map_or(0, |processor| processor.added_tokens(false));
    ensure!(max_length > special, "the model cuts texts to {max_length} tokens, which leaves no room for a word");
    let truncation = TruncationParams { max_length, ..Default::default() };
    tokenizer
        .with_padding(Some(PaddingParams::default()))
        .with_truncation(Some(truncation))
        .map_err(Error::from_boxed)?;
    let encodings = tokenizer.encode_batch(texts, true).map_err(Error::from_boxed)?;
    for (at, _) in encodings.iter().enumerate().filter(|(_, encoding)| !encoding.get_overflowing().is_empty()) {
        eprintln!("note: sentence {} is cut to the model's {max_length} tokens", at + 1);
    }

    let array = |part: fn(&Encoding) -> &[u32]| {
        let values: Vec<_> = encodings.iter().flat_map(part).map(|&value| i64::from(value)).collect();
        Array::new([encodings.len(), encodings[0].len()], values)
    };
    Ok([array(Encoding::get_ids)?, array(Encoding::get_attention_mask)?])
}
