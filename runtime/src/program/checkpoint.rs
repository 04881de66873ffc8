//! Saving a program's variables, and putting them back.

use std::path::Path;

use symfuse_compiler::ir::{Role, SourceId};

use super::Program;
use crate::files::Checkpoint;
use crate::sync::hold;
use crate::{Array, Error, Result, Value};

impl Program {
    /// Writes the [`checkpoint`](Program::checkpoint) to a safetensors file, whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.checkpoint()?.write(path)
    }

    /// [`restore`](Program::restore)s the checkpoint in a file.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.restore(&Checkpoint::read(path)?)
    }

    /// Every variable after the runs launched so far, the optimiser's state and the random state included. Weights never
    /// change, and are left out.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        let _steady = hold(self.device.variables(), false);
        let sizes = self.interface.solve(&self.pinned, &self.shapes_of(self.ids()))?;
        let mut checkpoint = Checkpoint::default();
        for id in self.ids().filter(|&id| self.interface[id].role == Role::Variable) {
            let value = self.state[id.index()].get().map_or_else(|| self.initial(id, &sizes), |it| it.download())?;
            checkpoint.tensors.insert(self.interface[id].name.clone(), value);
        }
        Ok(checkpoint)
    }

    /// Sets every variable from `checkpoint`, and each weight that it holds. Its other tensors are passed over, so a
    /// graph that only predicts can use that of one that trains.
    ///
    /// If any tensor is missing or does not fit, the error lists them all and nothing changes.
    pub fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let stored = |id: SourceId| checkpoint.tensors.get(&self.interface[id].name);
        let (mut found, mut problems): (Vec<(SourceId, &Array)>, Vec<String>) = Default::default();
        // The shapes that decide named sizes, which each further tensor must agree with.
        let mut shapes = self.shapes_of(self.ids().filter(|&id| stored(id).is_none()));
        for id in self.ids().filter(|&id| self.interface[id].role != Role::Input) {
            let source = &self.interface[id];
            let Some(array) = stored(id) else {
                let is_needed = source.role == Role::Variable;
                problems.extend(is_needed.then(|| format!("{:?}: {} is missing", source.name, source.ty)));
                continue;
            };
            let fits = self.check_new_value(id, Value::Array(array)).and_then(|()| {
                if source.ty.shape.eval(&self.pinned).is_none() {
                    let more = [&shapes[..], &[(id, array.shape())]].concat();
                    self.interface.solve(&self.pinned, &more)?;
                    shapes = more;
                }
                Ok(())
            });
            match fits {
                Ok(()) => found.push((id, array)),
                Err(Error::Refused(refusal)) => problems.push(refusal.message),
                Err(other) => return Err(other),
            }
        }
        if !problems.is_empty() {
            let message = format!("the checkpoint does not fit the graph:\n    {}", problems.join("\n    "));
            return Err(Error::refused(message, "use the graph that wrote it, or supply just the tensors that fit"));
        }
        let interface = self.interface.clone();
        found.into_iter().try_for_each(|(id, array)| self.set(&interface[id].name, array))
    }

    /// The shapes of those of `ids` that have values.
    fn shapes_of(&self, ids: impl Iterator<Item = SourceId>) -> Vec<(SourceId, &[usize])> {
        ids.filter_map(|id| Some((id, self.state[id.index()].get()?.shape()))).collect()
    }
}
