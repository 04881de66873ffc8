//! Runs seeded random graphs on a device, compares them with `cpu`, and shrinks any that differs to a small RON file.

mod cards;
mod coverage;
mod rounding;
mod shrink;
mod trial;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use std::{env, fs, thread};

use anyhow::{Context, Result};
use clap::Parser;
use symfuse::Device;

use crate::coverage::Coverage;
use crate::shrink::{describe, shrink};
use crate::trial::{Outcome, Stages, Subject, guarded};
use symfuse_tests::generator::Recipe;

/// Compare random graphs on a device with the reference
#[derive(Parser)]
struct Arguments {
    /// `emulated` or `cuda[:N]`, or `cpu` to try the rewriter alone
    #[arg(long, default_value = "emulated")]
    device: Device,
    /// The first seed
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// How many seeds to try
    #[arg(long, default_value_t = 1000)]
    graphs: u64,
    /// Start no graph after this long
    #[arg(long, default_value_t = f64::INFINITY)]
    seconds: f64,
    /// How many threads try graphs
    #[arg(long, default_value_t = 1)]
    threads: usize,
    /// How many graphs have their kernels built together
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u64).range(1..))]
    batch: u64,
    /// About the most elements of a tensor. It is part of what a seed means
    #[arg(long, default_value_t = 1 << 17)]
    elements: usize,
    /// How many simpler graphs to try in place of one that fails
    #[arg(long, default_value_t = 100)]
    shrink: usize,
    /// The folder for graphs that fail
    #[arg(long, default_value = "target/fuzz")]
    out: PathBuf,
    /// With `cpu`, a further identity for the rewriter, such as "(abs ?x)" "?x", to see whether it is caught
    #[arg(long, num_args = 2, value_names = ["FROM", "TO"])]
    identity: Vec<String>,
    /// Regroup freely in every graph, as `Options::reassociate` does, to see whether that is caught
    #[arg(long)]
    reassociate: bool,
    /// Report each batch, how often everything was reached, and the steps that were dropped
    #[arg(long)]
    verbose: bool,
}

#[derive(Default)]
struct Tally {
    outcomes: BTreeMap<&'static str, usize>,
    coverage: Coverage,
}

const WRONG: &str = "are wrong";

impl Tally {
    fn count(&mut self, outcome: &Outcome) {
        let words = match outcome {
            Outcome::Agrees => "agree",
            Outcome::AgreesUncounted => "are right but show little",
            Outcome::WithinRounding => "differ by rounding",
            Outcome::Faults => "fail on cpu",
            Outcome::Wrong(_) => WRONG,
        };
        *self.outcomes.entry(words).or_default() += 1;
    }

    fn summary(&self) -> String {
        Vec::from_iter(self.outcomes.iter().map(|(words, count)| format!("{count} {words}"))).join(", ")
    }
}

fn main() -> Result<ExitCode> {
    if env::var_os("CXXFLAGS").is_none() {
        // SAFETY: there is no other thread yet. Optimising a kernel for `emulated` takes far longer than running it.
        unsafe { env::set_var("CXXFLAGS", "-O0") };
    }
    let (arguments, start) = (Arguments::parse(), Instant::now());
    let stages = match arguments.device.target() {
        Some(_) => Stages::Device(arguments.device.clone()),
        None => Stages::Rewriter(arguments.identity.clone().try_into().ok()),
    };
    let subject = Subject { stages, reassociates: arguments.reassociate };
    // No kernel of a random graph is ever wanted again.
    let cache = tempfile::tempdir()?;
    symfuse::cache::set_directory(cache.path());
    let (next, end, tally) =
        (AtomicU64::new(arguments.from), arguments.from + arguments.graphs, Mutex::<Tally>::default());
    let work = || -> Result<()> {
        while start.elapsed().as_secs_f64() < arguments.seconds
            && let first = next.fetch_add(arguments.batch, Relaxed)
            && first < end
        {
            let seeds = first..end.min(first + arguments.batch);
            let mut recipes: Vec<_> = seeds.clone().map(|seed| Recipe::new(seed, arguments.elements)).collect();
            let mut coverage = Coverage::default();
            let outcomes = subject.try_all(&mut recipes, &mut coverage);
            for (recipe, outcome) in recipes.into_iter().zip(&outcomes) {
                if let Outcome::Wrong(problem) = outcome {
                    report(&arguments, &subject, recipe, problem, start)?;
                }
            }
            let mut tally = tally.lock().expect("no thread panics with it");
            outcomes.iter().for_each(|outcome| tally.count(outcome));
            tally.coverage.merge(coverage);
            if arguments.verbose {
                eprintln!("after seeds {seeds:?}: {}", tally.summary());
            }
            subject.is_alive().with_context(|| format!("after the seeds {seeds:?}"))?;
        }
        Ok(())
    };
    let finished = thread::scope(|scope| {
        let threads: Vec<_> = (0..arguments.threads).map(|_| scope.spawn(work)).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a graph's panics are caught"))
    });

    let tally = tally.into_inner()?;
    println!("on {}, in {:.0} s: {}", arguments.device.name(), start.elapsed().as_secs_f64(), tally.summary());
    print!("{}", if arguments.verbose { format!("{:#}", tally.coverage) } else { tally.coverage.to_string() });
    finished?;
    Ok(if tally.outcomes.contains_key(WRONG) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Shrinks a graph that is wrong, and saves it.
fn report(arguments: &Arguments, subject: &Subject, recipe: Recipe, problem: &str, start: Instant) -> Result<()> {
    let (path, mut problem) = (arguments.out.join(format!("{}.ron", recipe.seed)), problem.to_owned());
    let kind = |problem: &str| problem.split(|letter: char| !letter.is_alphabetic()).next().map(str::to_owned);
    let mut small = shrink(recipe, arguments.shrink, |candidate| {
        let is_in_time = start.elapsed().as_secs_f64() < arguments.seconds && subject.is_alive().is_ok();
        let outcome = is_in_time.then(|| subject.try_all(std::slice::from_mut(candidate), &mut Coverage::default()));
        let Some([Outcome::Wrong(other)]) = outcome.as_deref() else { return false };
        let is_alike = kind(other) == kind(&problem);
        if is_alike {
            problem.clone_from(other);
        }
        is_alike
    });
    println!("{}: {}", path.display(), problem.lines().next().unwrap_or(""));
    fs::create_dir_all(&arguments.out)?;
    if let Ok(source) = guarded(|| subject.listing(&mut small)) {
        fs::write(path.with_extension("cu"), source)?;
    }
    let text = guarded(|| describe(&mut small, &problem));
    Ok(fs::write(&path, text.unwrap_or_else(|error| format!("// {problem}\n// It cannot be built: {error}\n")))?)
}
