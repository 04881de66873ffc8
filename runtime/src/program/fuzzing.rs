//! What the fuzzer needs of a program beyond what users do.

use std::sync::Arc;

use symfuse_compiler::schedule::Choices;

use super::{Engine, Program};
use crate::toolchain::Source;
use crate::{Device, KernelSource, Result, Sizes};

impl Program {
    /// Makes runs at `sizes`, which are bound, use the candidate that `pick` chooses among so many for each fusion, as
    /// tuning might. Returns the kernels that such a run needs.
    #[doc(hidden)]
    pub fn choose(&self, sizes: &Sizes, mut pick: impl FnMut(usize) -> usize) -> Result<Vec<Arc<KernelSource>>> {
        let (Engine::Planned { runner, compiled: Some(compiled) }, None) = (&self.engine, &self.stages) else {
            return Ok(Vec::new());
        };
        let candidates = compiled.candidates(sizes)?;
        let choices: Choices = candidates.iter().map(|(&signature, all)| (signature, pick(all.len()))).collect();
        let mut kernels = compiled.plan_with(sizes, &choices)?.kernels;
        if let Some(folding) = compiled.folding() {
            kernels.extend(folding.plan(&Sizes::new())?.kernels);
        }
        runner.choose(sizes, choices);
        Ok(kernels)
    }
}

impl Device {
    /// Builds the kernels of many programs with one start of the compiler. They stay loaded while the result is held.
    #[doc(hidden)]
    pub fn build_together(&self, kernels: &[Arc<KernelSource>]) -> Result<impl Sized + use<>> {
        let sources: Vec<_> = kernels.iter().map(Source::from).collect();
        // SAFETY: only the compiler makes a `KernelSource`.
        self.context().map(|context| unsafe { context.kernels(&sources) }).transpose()
    }
}
