//! The three ways to run a program.

use super::arguments::Arguments;
use super::{Engine, Outputs, Program, reference};
use crate::error::located;
use crate::{Array, Buffer, Result, Sizes, Value};

/// A program with some of its sizes given, from [`Program::with_sizes`].
#[derive(Clone, Copy, Debug)]
pub struct Call<'p> {
    pub(super) program: &'p Program,
    pub(super) sizes: &'p Sizes,
}

impl Call<'_> {
    /// As [`Program::run`].
    #[track_caller]
    pub fn run<'a>(
        self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value<'a>>)>,
    ) -> Result<Outputs<Array>> {
        let arguments = Arguments::new(self.program, inputs)?;
        let values = located(|| match &self.program.engine {
            Engine::Reference(core) => reference::run(core, self, &arguments),
            Engine::Planned { runner, .. } => runner.on_stream(|stream| stream.run(runner, self, &arguments)),
        })?;
        self.program.deliver(values, |array| Ok(array.clone()))
    }

    /// As [`Program::launch`].
    #[track_caller]
    pub fn launch<'a>(
        self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value<'a>>)>,
    ) -> Result<Outputs<Buffer>> {
        self.launch_with(&Arguments::new(self.program, inputs)?)
    }

    #[track_caller]
    fn launch_with(self, arguments: &Arguments<'_>) -> Result<Outputs<Buffer>> {
        let values = located(|| match &self.program.engine {
            Engine::Reference(core) => {
                reference::run(core, self, arguments)?.iter().map(|array| self.program.device.upload(array)).collect()
            }
            Engine::Planned { runner, .. } => runner.on_stream(|stream| stream.launch(runner, self, arguments)),
        })?;
        self.program.deliver(values, Buffer::download)
    }

    /// As [`Program::launch_into`].
    #[track_caller]
    pub fn launch_into<'a, 'b>(
        self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value<'a>>)>,
        outputs: impl IntoIterator<Item = (impl AsRef<str>, &'b mut Buffer)>,
    ) -> Result<()> {
        let mut arguments = Arguments::new(self.program, inputs)?;
        outputs.into_iter().try_for_each(|(name, buffer)| arguments.output(name.as_ref(), buffer))?;
        if self.program.prints() {
            return self.launch_with(&arguments).map(drop);
        }
        located(|| match &self.program.engine {
            Engine::Reference(core) => reference::run(core, self, &arguments).map(drop),
            Engine::Planned { runner, .. } => runner.on_stream(|stream| stream.launch_into(runner, self, &arguments)),
        })
    }

    /// Every size of a run on `inputs`, which is not made.
    pub fn sizes<'a>(self, inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value<'a>>)>) -> Result<Sizes> {
        self.program.bind(self.sizes, Arguments::new(self.program, inputs)?.inputs())
    }
}
