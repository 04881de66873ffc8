//! Times every candidate for matmuls and convolutions of many shapes, to see how well the cost model chooses.
//!
//! It prints one JSON line for each problem, with the candidates in the model's order. Run it with an empty cache, since a
//! problem that has been tuned before makes no trials.

use std::sync::{Barrier, Mutex};
use std::{process, thread};

use anyhow::Result;
use clap::Parser;
use serde_json::{Value, json};
use symfuse::Feed;
use symfuse::prelude::*;

/// Time the candidates of matmuls and convolutions
#[derive(Parser)]
struct Arguments {
    /// Each is DTYPE,M,N,K and then any of: gelu, silu, residual, decoded, symbolic, sm80, and TAPS:CHANNELS for a
    /// convolution of square images of 56 pixels, in place of K
    problems: Vec<String>,
}

struct Problem {
    graph: Graph,
    options: Options,
    sizes: Sizes,
    flops: usize,
}

impl Problem {
    fn parse(text: &str) -> Result<Problem> {
        let words: Vec<_> = text.split(',').collect();
        let [dtype, m, n, k, flags @ ..] = &words[..] else { anyhow::bail!("{text:?} is not DTYPE,M,N,K") };
        let dtype: DType = dtype.parse()?;
        let [m, n]: [usize; 2] = [m.parse()?, n.parse()?];
        let has = |flag: &str| flags.contains(&flag);
        let g = Graph::new();
        let weight = |name: &str, shape: &[usize]| g.weight(name, dtype, shape).range(-0.1, 0.1);
        let mut sizes = Sizes::new();
        let (y, terms) = if let Some((taps, channels)) = k.split_once(':') {
            let [taps, channels]: [usize; 2] = [taps.parse()?, channels.parse()?];
            let x = g.input("x", dtype, [m / (56 * 56), 56, 56, channels]).permute([0, 3, 1, 2]);
            let y = x.conv(weight("w", &[n, channels, taps, taps]), weight("b", &[n]), Conv::new().padding(taps / 2));
            (y.permute([0, 2, 3, 1]), taps * taps * channels)
        } else {
            let k: usize = k.parse()?;
            sizes.extend(has("symbolic").then(|| ("m".to_owned(), m as u64)));
            let x = g.input("x", dtype, (if has("symbolic") { g.size("m") } else { g.dim(m) }, k));
            let x = if has("decoded") { (x * weight("scale", &[k]) + weight("shift", &[k])).relu() } else { x };
            (x.linear(weight("w", &[n, k]), weight("b", &[n])), k)
        };
        let y = match () {
            _ if has("gelu") => y.gelu(),
            _ if has("silu") => y.silu(),
            _ if has("residual") => y + g.input("residual", dtype, y.shape()),
            _ => y,
        };
        g.output("y", y);
        let mut options = Options::default();
        options.architecture = has("sm80").then_some(80);
        Ok(Problem { graph: g, options, sizes, flops: 2 * m * n * terms })
    }
}

/// The microseconds of the usual kernel, and then of each other candidate.
fn time(device: &Device, text: &str, compiled: &Barrier, gpu: &Mutex<()>) -> Result<Value> {
    let Problem { graph, options, sizes, flops } = Problem::parse(text)?;
    let mut feed = Feed::new(&graph)?;
    sizes.iter().for_each(|(name, &value)| feed.set_size(name, value));
    feed.randomize(0)?;
    let [mut usual, mut tuned] = [device.compile_with(&graph, &options)?, device.compile_with(&graph, &options)?];
    feed.load(&mut usual)?;
    let arrays = feed.load(&mut tuned)?;
    let inputs = || arrays.iter().map(|(name, array)| (name, array));
    let mut turn = None;
    let mut others = Vec::new();
    // All the problems compile at once. Each has done so by its first trial, and then waits to have the GPU to itself.
    tuned.tune(inputs(), |trial| match turn {
        None => {
            compiled.wait();
            turn = Some(gpu.lock());
        }
        Some(_) => others.push(json!([trial.candidate, 1e6 * trial.seconds])),
    })?;
    let profile = usual.profile(inputs())?;
    let kernels = Vec::from_iter(profile.timings.iter().map(|step| json!([step.name, step.microseconds])));
    Ok(json!({ "problem": text, "flops": flops, "us": profile.microseconds, "kernels": kernels, "others": others }))
}

fn main() -> Result<()> {
    let device = Device::cuda(0)?;
    let problems = Arguments::parse().problems;
    let compiled = Barrier::new(problems.len());
    let gpu = Mutex::new(());
    thread::scope(|scope| {
        for text in &problems {
            let (device, compiled, gpu) = (&device, &compiled, &gpu);
            scope.spawn(move || match time(device, text, compiled, gpu) {
                Ok(row) => println!("{row}"),
                Err(error) => {
                    eprintln!("{text}: {error:#}");
                    process::exit(1);
                }
            });
        }
    });
    Ok(())
}
