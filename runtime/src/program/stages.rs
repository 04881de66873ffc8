//! Runs of a graph whose sizes depend on data.
//!
//! Such a graph is cut into [stages](Core::stages). The caller's program is the last, and owns a program for each of the others,
//! which shares its variables and weights. A run queues one stage after another, and between them waits for the sizes.

use std::sync::atomic::Ordering::Relaxed;

use symfuse_compiler::ir::{Core, Output};

use super::arguments::Arguments;
use super::{Call, Program};
use crate::{Error, Options, Result, Sizes, Value};

pub(super) struct Stages {
    pub earlier: Vec<Program>,
    /// What they were compiled from, unless they come from a built file.
    pub core: Option<Core>,
    pub options: Options,
}

impl Program {
    /// The stages before this one.
    pub(super) fn earlier(&self) -> &[Program] {
        self.stages.as_ref().map_or(&[], |stages| &stages.earlier)
    }

    /// How many of its sources the graph declares. The others are handed on by the earlier stages.
    pub(super) fn declared(&self) -> usize {
        self.earlier().first().unwrap_or(self).state.len()
    }

    /// Says that a variable or a weight may have another buffer now.
    pub(super) fn state_changed(&mut self) {
        self.engine.forget_state();
        let declared = &self.state[..self.declared()];
        for stage in self.stages.iter_mut().flat_map(|stages| &mut stages.earlier) {
            stage.state[..declared.len()].clone_from_slice(declared);
            stage.engine.forget_state();
        }
    }

    /// Those of `sizes` that this stage can know.
    pub(super) fn known_of(&self, sizes: &Sizes) -> Sizes {
        let is_known = |name: &str| self.interface.symbols.iter().any(|symbol| symbol.name == name);
        sizes.clone().into_iter().filter(|(name, _)| is_known(name)).collect()
    }

    /// The graph as one plan, if it has stages. Given the measured sizes, that does the same work, so reports show it.
    pub(super) fn uncut(&self) -> Result<Option<Program>> {
        let Some(Stages { core: Some(core), options, .. }) = self.stages.as_deref() else { return Ok(None) };
        let mut uncut = Program::compiled(&self.device, core.clone(), options, self.ranks.clone(), true)?;
        uncut.state.clone_from_slice(&self.state[..self.declared()]);
        Ok(Some(uncut))
    }
}

impl Call<'_> {
    /// Runs all the stages but the last, each after `before`, and then has `last` run that.
    pub(super) fn in_stages<T>(
        self,
        arguments: &Arguments<'_>,
        mut before: impl FnMut(Call<'_>, &Arguments<'_>) -> Result<()>,
        last: impl FnOnce(Call<'_>, &Arguments<'_>) -> Result<T>,
    ) -> Result<T> {
        let program = self.program;
        let Some(first) = program.earlier().first() else { return last(self, arguments) };
        if let Some(name) = self.sizes.keys().find(|name| program.interface.is_measured(name)) {
            return Err(Error::refused(format!("the size {name:?} depends on the data"), "leave it out"));
        }
        let declared = &arguments.inputs()[..program.declared()];
        let mut sizes = first.start(self.sizes, declared)?;
        program.frozen.store(true, Relaxed);

        // Each stage would otherwise copy the arrays for itself.
        let upload = |value: &Option<Value<'_>>| match *value {
            Some(Value::Array(array)) => program.device.upload(array).map(Some),
            _ => Ok(None),
        };
        let mut sources = declared.iter().map(upload).collect::<Result<Vec<_>>>()?;
        // No other run may update a variable between the stages of this one.
        let _hold = program.hold_variables();
        for stage in program.earlier() {
            let call = Call { program: stage, sizes: &sizes, holds_variables: true };
            let arguments = arguments.for_stage(stage, &sources);
            before(call, &arguments)?;
            let results = call.launch_stage(&arguments)?;
            drop(arguments);
            for ((output, _), result) in stage.outputs.iter().zip(results) {
                match output {
                    Output::Size(name) => {
                        sizes.insert(name.clone(), program.interface.measured(name, result.download()?.item()?)?);
                    }
                    _ => sources.push(Some(result)),
                }
            }
        }
        let call = Call { program, sizes: &sizes, holds_variables: true };
        last(call, &arguments.for_stage(program, &sources))
    }
}
