//! Times chains of common layers as planned, without fusion and beside their roofline, to find plans that are far too slow.
//!
//! It prints one JSON line for each chain, and then on standard error a summary, the worst, and the constants of the cost
//! model that fit the times best.

mod fit;
mod layers;

use std::time::Instant;

use anyhow::{Context, Result};
use clap::Parser;
use rayon::prelude::*;
use serde::Serialize;
use symfuse::prelude::*;
use symfuse::{Feed, Program, Target, Timing};
use symfuse_compiler::cost::KernelWork;

use crate::layers::Chain;

/// How much slower than without fusion a plan may be.
const FUSION_SLACK: f64 = 1.15;
/// How much slower than its roofline one that moves [`LARGE_BYTES`] may be.
const ROOFLINE_SLACK: f64 = 2.0;
const LARGE_BYTES: u64 = 32_000_000;

/// Time chains of two or three layers
#[derive(Parser)]
struct Arguments {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// How many chains to time
    #[arg(long, default_value_t = 3000)]
    chains: u64,
    /// Start no more after this long
    #[arg(long, default_value_t = f64::INFINITY)]
    seconds: f64,
    /// How many of the worst to list
    #[arg(long, default_value_t = 20)]
    worst: usize,
    /// Time each chain with its gradients, as in training
    #[arg(long)]
    gradients: bool,
    /// Time nothing, and print each chain's plan for an H100
    #[arg(long)]
    explain: bool,
}

#[derive(Serialize)]
struct Row {
    seed: u64,
    chain: String,
    us: f64,
    us_unfused: f64,
    /// The lesser of the two plans' sums of the rooflines of their steps.
    us_roofline: f64,
    bytes: u64,
    /// Each step's kernel and time, beginning with the one that is furthest behind its own roofline.
    steps: Vec<String>,
    /// What fusion priced the kernels of each plan by, if it prices all their work.
    work: Vec<Option<Vec<KernelWork>>>,
}

/// A chain whose kernels are built, with and without fusion.
struct Ready {
    seed: u64,
    inputs: Vec<(String, Array)>,
    programs: Vec<Program>,
    work: Vec<Option<Vec<KernelWork>>>,
}

impl Ready {
    fn new(device: &Device, seed: u64, gradients: bool) -> Result<Ready> {
        let graph = Chain::new(seed).graph(gradients);
        let mut feed = Feed::new(&graph)?;
        feed.set("x", Chain::new(seed).images()?)?;
        feed.randomize(0)?;
        let mut ready = Ready { seed, inputs: Vec::new(), programs: Vec::new(), work: Vec::new() };
        for fuse in [true, false] {
            let mut options = Options::default();
            options.fuse = fuse;
            let mut program = device.compile_with(&graph, &options)?;
            ready.inputs = feed.load(&mut program)?;
            program.prepare(&Sizes::new())?;
            ready.programs.push(program);
            let target = device.target().context("the device has no target")?;
            ready.work.push(symfuse_compiler::compile(&graph.core()?, &options, target)?.priced_work(&Sizes::new()));
        }
        Ok(ready)
    }

    fn time(mut self, device: &Device) -> Result<Row> {
        let upload = |(name, array): &(String, Array)| Ok((name.clone(), device.upload(array)?));
        let inputs = self.inputs.iter().map(upload).collect::<Result<Vec<_>>>()?;
        let profile = |program: &mut Program| program.profile(inputs.iter().map(|(name, buffer)| (name, buffer)));
        let profiles = self.programs.iter_mut().map(profile).collect::<symfuse::Result<Vec<_>>>()?;
        let rooflines = profiles.iter().map(|it| it.timings.iter().map(|step| step.roofline_microseconds).sum::<f64>());
        let mut steps = Vec::from_iter(&profiles[0].timings);
        let lag = |step: &Timing| step.microseconds - step.roofline_microseconds;
        steps.sort_by(|a, b| lag(b).total_cmp(&lag(a)));
        let describe = |step: &&Timing| {
            format!(
                "{} ({}), {:.0} µs for {:.0}",
                step.name, step.extent, step.microseconds, step.roofline_microseconds
            )
        };
        Ok(Row {
            seed: self.seed,
            work: self.work,
            chain: Chain::new(self.seed).to_string(),
            us: profiles[0].microseconds,
            us_unfused: profiles[1].microseconds,
            us_roofline: rooflines.fold(f64::INFINITY, f64::min),
            bytes: steps.iter().map(|step| step.bytes).sum(),
            steps: steps.iter().map(describe).collect(),
        })
    }
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let seeds = Vec::from_iter(arguments.from..arguments.from + arguments.chains);
    if arguments.explain {
        for chain in seeds.into_iter().map(Chain::new) {
            let plan = symfuse::explain(
                &chain.graph(arguments.gradients),
                &Options::default(),
                &Target::typical(90)?,
                &Sizes::new(),
            )?;
            println!("{chain}: {plan}");
        }
        return Ok(());
    }
    let device = Device::cuda(0)?;
    let start = Instant::now();
    let mut rows = Vec::new();
    let batches = seeds.chunks(2 * rayon::current_num_threads());
    for batch in batches.take_while(|_| start.elapsed().as_secs_f64() < arguments.seconds) {
        for ready in
            batch.par_iter().map(|&seed| Ready::new(&device, seed, arguments.gradients)).collect::<Result<Vec<_>>>()?
        {
            let row = ready.time(&device)?;
            println!("{}", serde_json::to_string(&row)?);
            rows.push(row);
        }
    }
    let is_large = |row: &&Row| row.bytes >= LARGE_BYTES;
    summarise("without fusion", rows.iter().collect(), |row| row.us / row.us_unfused, FUSION_SLACK, arguments.worst);
    let large = rows.iter().filter(is_large).collect();
    summarise("their roofline", large, |row| row.us / row.us_roofline, ROOFLINE_SLACK, arguments.worst);
    let plans = rows.iter().flat_map(|row| row.work.iter().zip([row.us, row.us_unfused]).map(|plan| (row.seed, plan)));
    let samples =
        plans.filter_map(|(seed, (work, us))| Some(fit::Sample { seed, kernels: work.clone()?, seconds: 1e-6 * us }));
    fit::report(samples.collect(), device.target().context("the device has no target")?);
    Ok(())
}

/// Says how many `rows` are within `slack` times the time of their `yardstick`, and lists the `worst`.
fn summarise(yardstick: &str, mut rows: Vec<&Row>, ratio: fn(&Row) -> f64, slack: f64, worst: usize) {
    rows.sort_by(|a, b| ratio(b).total_cmp(&ratio(a)));
    let within = rows.iter().filter(|row| ratio(row) <= slack).count();
    eprintln!("{within} of {} take at most {slack} times as long as {yardstick}", rows.len());
    for row in rows.into_iter().take(worst) {
        eprintln!("  {:6.2}  seed {}: {}; {}", ratio(row), row.seed, row.chain, row.steps[0]);
    }
}
