//! Fine-tunes a language model on a text file, with low-rank adapters.
//!
//! ```text
//! cargo run --release -p symfuse-models --example lora -- README.md --steps 20 --save adapters.safetensors
//! ```

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use symfuse::prelude::*;
use symfuse_models::language::{self, Lora, Tuning, Weights};
use symfuse_models::text::Pretrained;

/// The runs whose gradients make one step.
const ACCUMULATED: usize = 2;

/// Fine-tunes a language model on a text file, and evaluates it on the first batch, which is held out.
#[derive(Parser)]
struct Arguments {
    /// The text to learn.
    text: PathBuf,
    /// A model on the Hugging Face hub, a folder or a GGUF file.
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The steps of the optimiser.
    #[arg(long, default_value_t = 20)]
    steps: usize,
    /// The rows of a batch.
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..))]
    batch: u16,
    /// The tokens in a row.
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..))]
    length: u16,
    /// Where the adapters and the optimiser's state are saved.
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// cuda, cuda:N, emulated or cpu. The default is the GPU, if there is one.
    #[arg(long)]
    device: Option<String>,
}

fn main() -> Result<()> {
    let Arguments { text, model, steps, batch, length, save, device } = Arguments::parse();
    let (rows, length) = (usize::from(batch), usize::from(length));
    let device = device.map_or_else(Device::best, |name| name.parse())?;
    let pretrained = Pretrained::open(&model)?;
    let weights = Weights::new(&*pretrained.model, &pretrained.tensors, None)?;

    // Each row has one token more than is read, since every token's label is the next.
    let text = fs::read_to_string(&text).with_context(|| format!("cannot read {}", text.display()))?;
    let tokens = Vec::from_iter(pretrained.encode(text.trim_start_matches('\u{feff}'))?.into_iter().map(i64::from));
    let batches = tokens.chunks_exact(rows * (length + 1)).map(|ids| Array::new([rows, length + 1], ids));
    let batches = batches.collect::<Result<Vec<_>, _>>()?;
    ensure!(batches.len() >= 2, "the text has {} tokens, which do not fill two batches", tokens.len());

    let g = Graph::new();
    let ids = g.input("ids", I64, [rows, length + 1]);
    let adapters = Tuning::Lora(Lora::new(8, 16.0));
    let logits = language::logits(&*pretrained.model, &weights, ids.narrow(1, 0, length), BF16, adapters);
    let loss = logits.flatten_axes(0, 1).cross_entropy(ids.narrow(1, 1, length).flatten());
    let schedule = Schedule::cosine(steps).warmup(steps / 10);
    Optimizer::adam_w(1e-3).schedule(schedule).accumulate(ACCUMULATED).clip_norm(1.0).minimize(loss);
    g.output("loss", loss);

    let mut training = device.compile(&g)?;
    weights.load(&mut training, &g)?;
    let mut evaluation = device.compile(&g.for_evaluation()?)?;
    evaluation.share(&training)?;
    let loss_of = |program: &Program, ids: &Array| anyhow::Ok(program.run([("ids", ids)])?["loss"].item::<f32>()?);

    println!("held out: {:.4}", loss_of(&evaluation, &batches[0])?);
    let mut data = batches[1..].iter().cycle();
    for step in 1..=steps {
        let losses = data.by_ref().take(ACCUMULATED).map(|ids| loss_of(&training, ids));
        println!("step {step}: {:.4}", losses.sum::<Result<f32>>()? / ACCUMULATED as f32);
    }
    println!("held out: {:.4}", loss_of(&evaluation, &batches[0])?);
    save.map_or(Ok(()), |path| training.save(path))?;
    Ok(())
}
