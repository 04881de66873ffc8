//! Continues texts with a language model, printing each token as it comes.
//!
//! ```text
//! cargo run --release -p symfuse-models --example generate -- --prompt "The old lighthouse keeper" --tokens 24
//! ```

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Error, Result, ensure};
use clap::Parser;
use symfuse::prelude::*;
use symfuse_models::language::{Batch, Generator, Request, Settings};
use symfuse_models::quantised::Quantisation;
use symfuse_models::text::{Message, Pretrained};

/// Continues texts with a language model. The new text goes to standard output, and the speed to standard error.
#[derive(Parser)]
struct Arguments {
    /// A model on the Hugging Face hub, a folder with config.json, tokenizer.json and the safetensors files, or a GGUF file.
    #[arg(long, value_name = "ID_OR_PATH", default_value = "openai-community/gpt2")]
    model: String,
    /// The text to go on from. Several are continued together, and printed one after another.
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, required = true)]
    prompt: Vec<String>,
    /// Takes each prompt as a user's message, and applies the model's chat template.
    #[arg(long)]
    chat: bool,
    /// The most tokens to add. The model may end the text sooner.
    #[arg(long, default_value_t = 24)]
    tokens: usize,
    /// Draws each token at this temperature, instead of taking the likeliest.
    #[arg(long, allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// Draws only among so many of the likeliest tokens.
    #[arg(long, value_name = "K", requires = "temperature")]
    top_k: Option<usize>,
    /// Draws only among the likeliest tokens that have this share of the probability.
    #[arg(long, value_name = "P", default_value_t = 1.0, requires = "temperature")]
    top_p: f64,
    /// Chooses the draws. Each further prompt takes the next seed.
    #[arg(long, default_value_t = 0, requires = "temperature")]
    seed: i64,
    /// cuda, cuda:N, emulated or cpu. The default is the GPU, if there is one.
    #[arg(long)]
    device: Option<String>,
    /// The precision to compute in, whatever the weights are stored in: f16, bf16, f32 or f64.
    #[arg(long, default_value = "f32")]
    dtype: DType,
    /// Rounds the matrices to int8 or int4 as they load.
    #[arg(long, value_name = "TYPE")]
    quantise: Option<Quantisation>,
    /// Prints the ids of the new tokens, separated by spaces, instead of their text.
    #[arg(long)]
    ids: bool,
    /// Writes the logits that follow the first prompt to this safetensors file.
    #[arg(long, value_name = "FILE")]
    logits: Option<PathBuf>,
}

fn main() -> ExitCode {
    match generate(&Arguments::parse()) {
        Err(error) if error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn generate(arguments: &Arguments) -> Result<()> {
    let &Arguments { tokens, dtype, .. } = arguments;
    let device = arguments.device.as_ref().map_or_else(Device::best, |name| name.parse())?;
    let pretrained = Pretrained::open(&arguments.model)?;
    let encode = |content: &String| match arguments.chat {
        true => pretrained.encode_chat(&[Message { role: "user", content }]),
        false => pretrained.encode(content),
    };
    let prompts = arguments.prompt.iter().map(encode).collect::<Result<Vec<_>>>()?;
    ensure!(prompts.iter().all(|prompt| !prompt.is_empty()), "the prompt is empty");
    let (length, context) = (prompts.iter().map(Vec::len).max().unwrap_or(0), pretrained.model.context());
    // The last token is never read back, so it needs no room.
    let capacity = length.saturating_add(tokens.saturating_sub(1));
    ensure!(capacity <= context, "the prompt's {length} tokens and {tokens} more exceed the model's {context}");

    let mut settings = Settings::new(dtype, capacity);
    settings.sequences = prompts.len();
    settings.temperature = arguments.temperature.unwrap_or(0.0);
    (settings.top_k, settings.top_p, settings.quantisation) = (arguments.top_k, arguments.top_p, arguments.quantise);
    let mut generator = Generator::new(&device, &*pretrained.model, &pretrained.tensors, settings)?;
    if let Some(path) = &arguments.logits {
        let logits = generator.feed(&prompts[0])?.logits.download()?;
        symfuse::files::write(path, [("logits", &logits)])?;
    }
    let mut batch = Batch::new(generator);

    let started = Instant::now();
    let mut spellers = Vec::new();
    for (prompt, number) in prompts.into_iter().zip(0..) {
        // How a token is spelled can depend on those before it, and a character can span several.
        let mut speller = pretrained.tokenizer.decode_stream(true);
        prompt.iter().try_for_each(|&id| speller.step(id).map(drop)).map_err(Error::from_boxed)?;
        spellers.push(speller);
        let mut request = Request::new(prompt, tokens);
        (request.stop_tokens, request.seed) = (pretrained.stop_tokens.clone(), arguments.seed.wrapping_add(number));
        batch.join(request)?;
    }
    let reading = started.elapsed().as_secs_f64();

    let (mut texts, mut out) = (vec![String::new(); spellers.len()], io::stdout());
    let (mut steps, mut later_tokens) = (0, 0);
    while !batch.is_empty() {
        let added = batch.step()?;
        later_tokens += if steps == 0 { 0 } else { added.len() };
        for token in added.into_iter().filter(|token| !token.is_stop) {
            texts[token.sequence.0] += &match arguments.ids {
                true => format!("{}{}", if steps == 0 { "" } else { " " }, token.id),
                false => spellers[token.sequence.0].step(token.id).map_err(Error::from_boxed)?.unwrap_or_default(),
            };
        }
        write!(out, "{}", std::mem::take(&mut texts[0]))?;
        out.flush()?;
        steps += 1;
    }
    texts.iter().try_for_each(|text| writeln!(out, "{text}"))?;

    let rate = later_tokens as f64 / (started.elapsed().as_secs_f64() - reading);
    eprintln!("{rate:.1} tokens a second on {device} in {dtype}; the prompt's {length} took {reading:.2} s");
    Ok(())
}
