//! Running graphs, and judging them as `symfuse::check` does.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use symfuse::{Array, Device, Error, KernelSource, Options, Program, Reference, Target, Verdict};
use symfuse_compiler::cost::Costs;
use symfuse_compiler::differentiate::differentiate;
use symfuse_compiler::ir::{Core, Output};
use symfuse_compiler::rewrite::{Rewrites, hoist_matmuls, rewrite, rewrite_by};

use crate::cards;
use crate::coverage::Coverage;
use crate::rounding::{self, Licence};
use symfuse::split_mix;
use symfuse_tests::generator::{Made, Recipe};

/// What came of a graph.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    /// Its results are finite and right.
    Agrees,
    /// Its results are right, but some are not finite, or none has a digit that is known.
    AgreesUncounted,
    /// It differs, but so does the written formula if it rounds otherwise.
    WithinRounding,
    /// Its data makes it fail on `cpu`.
    Faults,
    /// It shows a fault in symfuse.
    Wrong(String),
}

/// What is put to the test.
pub struct Subject {
    pub stages: Stages,
    /// Whether every graph is compiled with `Options::reassociate`, and judged as if it had not been.
    pub reassociates: bool,
}

pub enum Stages {
    /// The whole compiler, and a device that runs its plans.
    Device(Device),
    /// The rewriter alone, with any further identity. What it makes of a graph is evaluated by the reference.
    /// The graph must also have a plan for a real card, which is not run.
    Rewriter(Option<[String; 2]>),
}

/// A graph that is ready to run once its kernels are built.
struct Trial {
    made: Made,
    reference: Reference,
    /// The same with the checks that the graph makes, if it makes any.
    checked: Option<Reference>,
    licence: Licence,
    compiled: Compiled,
    rules: Vec<&'static str>,
    kernels: Vec<Arc<KernelSource>>,
}

enum Compiled {
    Program(Box<Program>),
    Rewritten(Box<Core>),
}

impl Subject {
    /// Tries each of `recipes`, whose kernels are built together. `coverage` learns what the ones that agree reached.
    pub fn try_all(&self, recipes: &mut [Recipe], coverage: &mut Coverage) -> Vec<Outcome> {
        let trials: Vec<_> = recipes.iter_mut().map(|it| guarded(|| Trial::new(self, it, coverage))).collect();
        let kernels: Vec<_> = trials.iter().flatten().flatten().flat_map(|trial| trial.kernels.clone()).collect();
        // If one does not build, the run that needs it says so.
        let _built = self.device().map(|device| device.build_together(&kernels));
        let outcome = |trial: Result<Option<Trial>>| {
            let outcome = guarded(|| trial?.map_or(Ok(Outcome::Faults), |it| it.run(coverage)));
            outcome.unwrap_or_else(|error| Outcome::Wrong(format!("{error:#}")))
        };
        trials.into_iter().map(outcome).collect()
    }

    /// What `recipe` is compiled to: its plan as a comment and then its kernels, or else its rewritten graph.
    pub fn listing(&self, recipe: &mut Recipe) -> Result<String> {
        let trial = Trial::new(self, recipe, &mut Coverage::default())?.context("it fails on cpu")?;
        let plan = match &trial.compiled {
            Compiled::Program(program) => program.explain(&trial.made.feed.sizes()?)?.to_string(),
            Compiled::Rewritten(core) => format!("{:?}\n{core}", trial.rules),
        };
        Ok(trial.kernels.iter().fold(format!("/* {plan}\n*/\n"), |text, kernel| text + "\n" + &kernel.text))
    }

    /// Fails if a kernel has crashed, which takes the device with it.
    pub fn is_alive(&self) -> Result<()> {
        Ok(self.device().map_or(Ok(()), Device::synchronize)?)
    }

    fn device(&self) -> Option<&Device> {
        if let Stages::Device(device) = &self.stages { Some(device) } else { None }
    }
}

/// Turns a panic into an error.
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!("it panicked")))
}

fn is_finite(results: &[Array]) -> bool {
    let mut floats = results.iter().filter(|array| array.dtype().is_float()).flat_map(Array::scalars);
    floats.all(|scalar| scalar.number().to_f64().is_finite())
}

/// `core` as the compiler rewrites it, and the rules that it used.
fn rewritten(core: &Core, options: &Options, identity: &Option<[String; 2]>) -> Result<(Core, Vec<&'static str>)> {
    // On so slow a GPU launches count for nothing, and small tensors are rewritten as large ones are.
    let (mut target, mut used) = (Target::typical(90)?, Rewrites::new());
    (target.bandwidth, target.flops) = (target.bandwidth / 1e7, target.flops / 1e7);
    let costs = Costs { target: &target, sizes: &core.interface.hints(), options };
    let forward = rewrite(&hoist_matmuls(core, costs, &mut used)?, costs, &mut used)?;
    let whole = rewrite(&differentiate(&forward)?, costs, &mut used)?;
    let whole = if let Some([from, to]) = identity { rewrite_by(&whole, costs, from, to)? } else { whole };
    Ok((whole, used.into_keys().collect()))
}

impl Trial {
    /// There is none if the data makes the graph fail.
    fn new(subject: &Subject, recipe: &mut Recipe, coverage: &mut Coverage) -> Result<Option<Trial>> {
        let mut made = recipe.make(|reason| coverage.refuse(reason))?;
        let mut core = made.graph.core()?;
        let sizes = core.interface.with_measures_hinted(&made.feed.sizes()?);
        let outputs = core.outputs.len();
        core.outputs.retain(|(output, _)| output.name().is_some() || matches!(output, Output::Size(_)));
        let checks = (core.outputs.len() < outputs).then(|| Reference::new(&made.feed, &made.graph.core()?));
        let references = checks.transpose().and_then(|checked| Ok((checked, Reference::new(&made.feed, &core)?)));
        let (checked, reference) = match references {
            Err(Error::Fault(_)) => return Ok(None),
            other => other?,
        };
        let Options { strict, reassociate, .. } = made.options;
        let licence = Licence { strict, reassociate: reassociate && !strict, differentiates: core.has_derivatives() };
        made.options.reassociate |= subject.reassociates;
        let (compiled, rules, kernels) = match &subject.stages {
            Stages::Rewriter(identity) => {
                if identity.is_none() && !subject.reassociates {
                    cards::plan_for_one(&made, &sizes, recipe.seed)?;
                }
                let (mut core, rules) = rewritten(&core, &made.options, identity)?;
                core.outputs.retain(|(output, _)| output.name().is_some());
                (Compiled::Rewritten(Box::new(core)), rules, Vec::new())
            }
            Stages::Device(device) => {
                let (program, mut groups) = (device.compile_with(&made.graph, &made.options)?, 0..);
                let pick = |count: usize| match (made.tuning, groups.next()) {
                    (tuning @ 1.., Some(group)) => split_mix(tuning, group) as usize % count.max(1),
                    _ => 0,
                };
                let rules = program.explain(&sizes)?.rewrites.iter().map(|used| used.rule).collect();
                let kernels = program.choose(&sizes, pick)?;
                (Compiled::Program(Box::new(program)), rules, kernels)
            }
        };
        Ok(Some(Trial { made, reference, checked, licence, compiled, rules, kernels }))
    }

    fn run(mut self, coverage: &mut Coverage) -> Result<Outcome> {
        let got = match &mut self.compiled {
            Compiled::Program(program) => self.reference.run(&self.made.feed, program),
            Compiled::Rewritten(core) => self.reference.evaluate(core),
        };
        let got = match got {
            Err(Error::Fault(_))
                if rounding::can_fault(self.checked.as_ref().unwrap_or(&self.reference), self.licence)? =>
            {
                return Ok(Outcome::WithinRounding);
            }
            other => other?,
        };
        let verdicts = self.reference.judge(&got);
        if !verdicts.iter().all(Verdict::is_right) {
            let problem = rounding::unexplained(&self.reference, self.licence, &got)?;
            return Ok(problem.map_or(Outcome::WithinRounding, Outcome::Wrong));
        }
        let shows_nothing = |(result, verdict): (&Array, &Verdict)| result.is_empty() || verdict.allowed >= 1.0;
        if !is_finite(&got) || got.iter().zip(&verdicts).all(shows_nothing) {
            return Ok(Outcome::AgreesUncounted);
        }
        coverage.add(&self.made.graph.core()?, &self.rules, &self.kernels);
        Ok(Outcome::Agrees)
    }
}
