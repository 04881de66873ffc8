//! Measures what the optimiser and the planner are worth, printing one JSON line for each figure.

mod compiling;
mod formulas;
mod planning;
mod sizes;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use serde_json::Value;
use symfuse::Feed;
use symfuse::prelude::*;
use symfuse_models::workloads;
use symfuse_tests::peers::{self, Workload};
use symfuse_tests::timing::microseconds;

/// Measures rewriting, planning and compile time.
#[derive(Parser)]
struct Args {
    /// What to measure [default: all]
    parts: Vec<Part>,
    /// Use the suite's small sizes, to try the benchmark itself
    #[arg(long)]
    small: bool,
    /// The device to time
    #[arg(long, default_value = "cuda")]
    device: String,
    #[arg(long, hide = true)]
    worker: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// Formulas written naively: by default, with `reassociate` and without rewriting. `peers/formulas.py` times the same on the peers
    Formulas,
    /// Workloads with each stage turned off in turn, and the host's share of a run
    Switches,
    /// Independent chains, and every workload that uses streams, with and without them
    Streams,
    /// Each workload's arena beside its live peak. Needs no GPU
    Arena,
    /// BERT at sizes that it was not compiled for
    Sizes,
    /// The time and memory of everything before NVRTC. Needs no GPU
    Compiling,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let parts = if args.parts.is_empty() { Part::value_variants() } else { &args.parts };
    let outcomes: Vec<_> = match &args.worker {
        Some(job) => vec![compiling::work(&args, job)],
        None => parts.iter().map(|&part| args.measure(part)).collect(),
    };
    outcomes.iter().filter_map(|it| it.as_ref().err()).for_each(|error| eprintln!("error: {error:#}"));
    if outcomes.iter().all(Result::is_ok) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

impl Args {
    fn measure(&self, part: Part) -> Result<()> {
        let device = || self.device.parse::<Device>();
        match part {
            Part::Formulas => formulas::measure(&device()?, if self.small { 32 } else { 2048 }),
            Part::Switches => planning::switches(self, &device()?),
            Part::Streams => planning::streams(self, &device()?),
            Part::Arena => planning::arenas(self),
            Part::Sizes => sizes::measure(self, &device()?),
            Part::Compiling => compiling::measure(),
        }
    }

    fn suite(&self) -> Result<Vec<Workload>> {
        let mut suite = peers::suite(if self.small { "small" } else { "full" })?;
        suite.retain(|workload| workloads::functions().any(|name| name == workload.function));
        Ok(suite)
    }

    /// The suite's first workload that is `function`.
    fn workload(&self, function: &str) -> Result<Workload> {
        self.suite()?
            .into_iter()
            .find(|it| it.function == function)
            .with_context(|| format!("no workload is {function}"))
    }
}

fn report(figure: Value) {
    println!("{figure}");
}

/// `value` to three significant digits.
fn rounded(value: f64) -> f64 {
    format!("{value:.2e}").parse().unwrap_or(value)
}

/// What `work` gives for each of `items`, each on a thread of its own.
fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> Result<R> + Sync) -> Result<Vec<R>> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    })
}

/// A change to the options.
type Switch = fn(&mut Options);

/// One graph at its hinted sizes, compiled under several options, with one set of random tensors on the device.
struct Contest {
    programs: Vec<Program>,
    inputs: Vec<(String, Buffer)>,
}

impl Contest {
    fn new(device: &Device, build: impl Fn() -> Result<Graph> + Sync, switches: &[Switch]) -> Result<Contest> {
        let mut programs = in_parallel(switches, |switch| {
            let graph = build()?;
            let mut options = peers::pinned(&graph)?;
            switch(&mut options);
            let program = device.compile_with(&graph, &options)?;
            program.prepare(&Sizes::new())?;
            Ok(program)
        })?;
        let (first, others) = programs.split_first_mut().context("a contest needs a program")?;
        let mut feed = Feed::new(&build()?)?;
        feed.randomize(0)?;
        let inputs = feed.load(first)?.into_iter().map(|(name, array)| Ok((name, device.upload(&array)?)));
        let inputs = inputs.collect::<Result<_>>()?;
        others.iter_mut().try_for_each(|other| other.share(first).map(drop))?;
        Ok(Contest { programs, inputs })
    }

    /// The microseconds of a run of each program.
    fn times(&self) -> Result<Vec<f64>> {
        self.programs.iter().map(|program| time(program, &self.inputs)).collect()
    }
}

fn lent(inputs: &[(String, Buffer)]) -> impl Iterator<Item = (&String, &Buffer)> {
    inputs.iter().map(|(name, buffer)| (name, buffer))
}

/// The microseconds of a run of `program`.
fn time(program: &Program, inputs: &[(String, Buffer)]) -> Result<f64> {
    let mut outputs = program.launch(lent(inputs))?;
    microseconds(program.device(), || program.launch_into(lent(inputs), outputs.iter_mut())).map(rounded)
}
