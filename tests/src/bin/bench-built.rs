//! Times how soon a built program gives its first result, and what a new size costs it. Prints one JSON line for each model.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use serde_json::json;
use symfuse::prelude::*;
use symfuse::{Build, Built, Feed, files};
use symfuse_models::bert;

/// The layers and the width of each encoder. The first is BERT-base.
const MODELS: [[usize; 2]; 2] = [[12, 768], [30, 576]];
const BATCHES: usize = 64;
const LENGTH: usize = 128;

/// Time the start of built programs
#[derive(Parser)]
struct Arguments {
    /// Where the programs are kept. Those that are missing are built
    folder: PathBuf,
    /// cuda, cuda:N or emulated
    #[arg(long, default_value = "cuda")]
    device: String,
    /// Run this file, in a process that was started so many nanoseconds after the epoch
    #[arg(long, hide = true, requires = "started")]
    file: Option<PathBuf>,
    #[arg(long, hide = true)]
    started: Option<u64>,
}

fn build(path: &Path, [layers, width]: [usize; 2], device: &Device) -> Result<()> {
    let config = serde_json::from_value(json!({
        "model_type": "bert", "vocab_size": 30522, "hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers,
        "num_attention_heads": width / 64, "max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12, "hidden_act": "gelu",
    }))?;
    let graph = bert::sentence_embeddings(&config, BF16);
    let mut feed = Feed::new(&graph)?;
    feed.randomize(0)?;
    let bounds = [("batch", 1..=BATCHES as u64), ("length", LENGTH as u64..=LENGTH as u64)];
    Ok(Build::new(&graph, &Options::default(), bounds)?.device(device)?.write(path, &feed.stored())?)
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let started = Instant::now();
    Ok((work()?, 1e3 * started.elapsed().as_secs_f64()))
}

fn run(path: &Path, device: &str, started: SystemTime) -> Result<()> {
    let (device, context_ms) = timed(|| Ok(device.parse::<Device>()?))?;
    // SAFETY: this benchmark wrote the file.
    let (built, open_ms) = timed(|| Ok(unsafe { Built::open(path)? }))?;
    let (mut program, load_ms) = timed(|| Ok(built.without_weights(&device)?))?;
    let ((), upload_ms) = timed(|| {
        let weights = files::read(built.weights_file()?.context("it has no weights")?)?;
        weights.iter().try_for_each(|(name, array)| program.set(name, array))?;
        Ok(device.synchronize()?)
    })?;
    let call = |batch: usize| {
        let ones = Array::new([batch, LENGTH], vec![1i64; batch * LENGTH])?;
        timed(|| Ok(program.run([("input_ids", &ones), ("attention_mask", &ones)])?)).map(|(_, ms)| ms)
    };
    let first_run_ms = call(1)?;
    let start_ms = 1e3 * started.elapsed()?.as_secs_f64() - context_ms - upload_ms;

    // What the first call at a size takes beyond the second.
    let mut extra = (2..=BATCHES).map(|batch| Ok(call(batch)? - call(batch)?)).collect::<Result<Vec<_>>>()?;
    extra.sort_by(f64::total_cmp);
    let row = json!({
        "file": path, "start_ms": start_ms, "open_ms": open_ms, "load_ms": load_ms, "first_run_ms": first_run_ms,
        "context_ms": context_ms, "upload_ms": upload_ms, "new_size_ms": { "median": extra[extra.len() / 2], "most": extra.last() },
        "has_loaded_nvrtc": fs::read_to_string("/proc/self/maps")?.contains("libnvrtc"),
    });
    println!("{row}");
    Ok(())
}

fn main() -> Result<()> {
    let Arguments { folder, device, file, started } = Arguments::parse();
    if let Some((file, started)) = file.zip(started) {
        return run(&file, &device, UNIX_EPOCH + Duration::from_nanos(started));
    }
    fs::create_dir_all(&folder)?;
    for model @ [layers, _] in MODELS {
        let path = folder.join(format!("bert{layers}.symfuse"));
        if !path.exists() {
            build(&path, model, &device.parse()?)?;
        }
        let mut child = Command::new(env::current_exe()?);
        child.arg(&folder).args(["--device", &device]).arg("--file").arg(&path);
        child.arg("--started").arg(UNIX_EPOCH.elapsed()?.as_nanos().to_string());
        ensure!(child.status()?.success(), "{} failed", path.display());
    }
    Ok(())
}
