//! Plans for real cards and at real sizes, whose kernels `emulated` never sees.

use anyhow::{Result, ensure};
use symfuse::{Error, Sizes, Target};
use symfuse_compiler::plan::Action;

use symfuse::split_mix;
use symfuse_tests::generator::Made;

/// Plans `made` for the card and at the sizes that `seed` chooses, and checks that the card could launch each kernel.
/// If NVRTC is installed, they must also assemble.
pub fn plan_for_one(made: &Made, own: &Sizes, seed: u64) -> Result<()> {
    let pick = |position: u64, count: usize| split_mix(seed, position) as usize % count;
    let (core, target) = (made.graph.core()?, Target::typical([90, 90, 90, 90, 80, 86, 75, 120][pick(0, 8)])?);
    let large = own.keys().zip(3..).map(|(name, at)| (name.clone(), [1, 64, 777, 2048, 50_257, 1 << 20][pick(at, 6)]));
    let sizes = core.interface.bind(&large.collect(), &[]).unwrap_or_else(|_| own.clone());
    let mut options = made.options.clone();
    (options.architecture, options.tf32) = (None, pick(1, 4) == 0);
    options.pinned = if pick(2, 2) == 0 { sizes.clone() } else { Sizes::new() };

    let planned = symfuse_compiler::compile(&core, &options, &target).and_then(|compiled| {
        let candidates = compiled.candidates(&sizes)?.into_iter().filter(|_| made.tuning > 0);
        compiled.plan_with(&sizes, &candidates.map(|(group, all)| (group, pick(group >> 1, all.len()))).collect())
    });
    let executable = match planned {
        // The sizes may be past a limit.
        Err(refusal) if sizes != *own && !refusal.to_string().contains("internal error") => return Ok(()),
        other => other?,
    };
    for step in &executable.plan.steps {
        if let Action::Launch(it) = &step.action {
            let fits = it.shared_bytes <= target.shared_bytes && it.threads <= 1024 && it.blocks < 1 << 31;
            ensure!(fits, "sm_{} cannot launch {it:?} at {sizes:?}", target.arch);
        }
    }
    match symfuse::assemble(target.arch, &executable.kernels) {
        Err(Error::Missing { .. }) => Ok(()),
        outcome => Ok(outcome?),
    }
}
