//! Saving a program's variables, and putting them back.

use std::path::Path;

use symfuse_compiler::ir::{Role, SourceId};

use super::Program;
use crate::conversion;
use crate::files::{Checkpoint, Tensors};
use crate::offer::{Matching, Offer};
use crate::sync::hold;
use crate::{Array, Error, Result, Value};

impl Program {
    /// Writes the [`checkpoint`](Program::checkpoint) to a safetensors file, whole or not at all.
    ///
    /// Every rank must call it. Of those that divide a batch the first writes, and any others need paths of their own.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let checkpoint = self.checkpoint()?;
        self.together(|| {
            let own = self.writes_checkpoints().then_some(path.as_ref());
            let spelled = own.map_or(&[][..], |path| path.as_os_str().as_encoded_bytes());
            let writers = self.meet_for_checkpoint(spelled)?.iter().filter(|other| *other == spelled).count();
            if let Some(path) = own.filter(|_| writers > 1) {
                let message =
                    format!("{writers} ranks, which may have different variables, would all write {}", path.display());
                return Err(Error::refused(message, "put the rank in the file's name"));
            }
            own.map_or(Ok(()), |path| checkpoint.write(path))?;
            self.meet_for_checkpoint(&[]).map(drop)
        })
    }

    /// [`restore`](Program::restore)s the checkpoint in a file.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.restore(&Checkpoint::read(path)?)
    }

    /// Every variable after the runs launched so far, the optimiser's state and the random state included.
    ///
    /// It also has all that the last checkpoint to be [`restore`](Program::restore)d had, and the weights that would
    /// otherwise silently take their initialisers' values. Other weights are left out.
    ///
    /// It is refused if a failed run has updated a variable, or if runs have given one a NaN or an infinity that it did
    /// not start with. An infinity that the graph itself spells, or takes from a logarithm, does not count.
    ///
    /// Every rank must call it, and gets sharded state whole. It fails on all of them if it does on one.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        self.together(|| {
            let mut checkpoint = self.own_checkpoint()?;
            self.meet_for_checkpoint(&[])?;
            for &id in self.interface.sharded.keys() {
                if let Some(value) = checkpoint.tensors.get_mut(&self.interface[id].name) {
                    *value = self.whole(id, value.clone())?;
                }
            }
            Ok(checkpoint)
        })
    }

    /// The checkpoint with only this rank's shards.
    fn own_checkpoint(&self) -> Result<Checkpoint> {
        let _steady = hold(self.gate(), false);
        let sizes = self.interface.solve(&self.pinned, &self.shapes_of(self.ids()))?;
        let mut checkpoint = self.inherited.clone();
        for id in self.ids().filter(|&id| self.is_saved(id)) {
            let source = &self.interface[id];
            let value = match self.state[id.index()].get() {
                // A master copy is finite wherever its variable is.
                Some(buffer) if source.role == Role::Variable && source.master_of().is_none() => {
                    let value = buffer.download()?;
                    self.check_finite(id, &value).map(|()| value)?
                }
                Some(buffer) => buffer.download()?,
                None if source.role == Role::Weight && source.ty.shape.eval(&sizes).is_none() => continue,
                None => self.initial(id, &sizes)?,
            };
            checkpoint.tensors.insert(source.name.clone(), value);
        }
        self.check_all_runs().map(|()| checkpoint)
    }

    /// Whether a checkpoint holds the source `id`.
    pub(super) fn is_saved(&self, id: SourceId) -> bool {
        match self.interface[id].role {
            Role::Variable => true,
            Role::Weight => self.restored[id.index()] || self.interface[id].init.is_some(),
            _ => false,
        }
    }

    /// Sets every variable from `checkpoint`, and each weight that it holds. Its other tensors are not used, so a graph
    /// that only predicts can use that of one that trains, but this program's own checkpoints keep them.
    ///
    /// If any tensor is missing or does not fit, the error lists the first few and nothing changes. A weight with no value yet
    /// counts as missing if it would be drawn at random while others are supplied, or if a tensor of its shape is left
    /// over. [`set`](Program::set) such a weight first.
    pub fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let offers = [Offer::new("the checkpoint", &checkpoint.tensors)];
        let matching = Matching::new(&self.interface, &self.updated, &offers);
        let unreadable = checkpoint.unreadable();
        let is_open = |id: SourceId| {
            let source = &self.interface[id];
            let is_stored = checkpoint.tensors.contains_key(&source.name) || unreadable.contains_key(&source.name);
            source.role == Role::Weight && source.init.is_some() && !is_stored && self.state[id.index()].get().is_none()
        };
        let is_wanted = |&id: &SourceId| is_open(id) && (matching.is_left_out(id) || matching.is_misnamed(id));
        let wanted: Vec<_> = self.ids().filter(is_wanted).collect();
        if !wanted.is_empty() {
            let help = "name each alike in the graph and in the checkpoint, or `set` it first";
            return Err(matching.refusal(&wanted).help(help).into());
        }
        self.restore_matched(checkpoint)
    }

    /// Sets each variable and weight that `base` has, such as the tensors of a pretrained model, and returns the names of the
    /// others. Those must have initialisers, as new adapters and an optimiser's state do.
    ///
    /// Floats are converted to the dtype that the graph declares. If a tensor does not fit, or none has a name of the graph's,
    /// it is an error and nothing changes.
    pub fn load_base(&mut self, base: &Tensors) -> Result<Vec<String>> {
        let interface = self.interface.clone();
        let (mut found, mut new, mut problems) = (Vec::new(), Vec::new(), Vec::new());
        for id in self.ids().filter(|&id| interface[id].role != Role::Input) {
            let source = &interface[id];
            let Some(array) = base.get(&source.name) else {
                if source.init.is_none() && self.state[id.index()].get().is_none() {
                    problems.push(format!("{:?}: {} is missing, and has no initialiser", source.name, source.ty));
                }
                new.push(source.name.clone());
                continue;
            };
            let may_round = array.dtype().is_float() && source.ty.dtype.is_float();
            let converted = conversion::check(&source.name, array, source.ty.dtype, may_round)
                .map_err(Error::from)
                .and_then(|()| conversion::convert(array, source.ty.dtype))
                .and_then(|array| self.check_new_value(id, Value::Array(&array)).map(|()| array));
            match converted {
                Ok(array) => found.push((&source.name, array)),
                Err(Error::Refused(refusal)) => problems.push(refusal.message),
                Err(other) => return Err(other),
            }
        }
        if found.is_empty() {
            let examples = [base.keys().next(), new.first()].map(|name| name.cloned().unwrap_or_default());
            problems = vec![format!("no name is the same: it has {:?}, and the graph {:?}", examples[0], examples[1])];
        }
        if !problems.is_empty() {
            return Err(misfit(problems, "name and shape each tensor as the checkpoint does"));
        }
        found.iter().try_for_each(|(name, array)| self.set(name, array))?;
        Ok(new)
    }

    /// [`restore`](Program::restore), for a caller that has other sources of weights and has checked their names.
    #[doc(hidden)]
    pub fn restore_matched(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let checkpoint = &self.with_master_copies(checkpoint)?;
        let unreadable = checkpoint.unreadable();
        let stored = |id: SourceId| checkpoint.tensors.get(&self.interface[id].name);
        let (mut found, mut problems): (Vec<(SourceId, Option<&Array>)>, Vec<String>) = Default::default();
        // The shapes that decide named sizes, which each further tensor must agree with.
        let mut shapes = self.shapes_of(self.ids().filter(|&id| stored(id).is_none()));
        for id in self.ids().filter(|&id| self.interface[id].role != Role::Input) {
            let source = &self.interface[id];
            let Some(array) = stored(id) else {
                match unreadable.get(&source.name) {
                    Some(cause) => problems.push(format!("{:?}: {cause}", source.name)),
                    None if source.role == Role::Variable => {
                        problems.push(format!("{:?}: {} is missing", source.name, source.ty))
                    }
                    None => {}
                }
                continue;
            };
            // A weight that is frozen may be given the value that it has.
            if let Some(old) = self.state[id.index()].get().filter(|_| source.role == Role::Weight)
                && old.download()? == *array
            {
                found.push((id, None));
                continue;
            }
            let fits = self.check_new_value(id, Value::Array(array)).and_then(|()| {
                if source.ty.shape.eval(&self.pinned).is_none() {
                    let more = [&shapes[..], &[(id, array.shape())]].concat();
                    self.interface.solve(&self.pinned, &more)?;
                    shapes = more;
                }
                Ok(())
            });
            match fits {
                Ok(()) => found.push((id, Some(array))),
                Err(Error::Refused(refusal)) => problems.push(refusal.message),
                Err(other) => return Err(other),
            }
        }
        if !problems.is_empty() {
            return Err(misfit(
                problems,
                "use the graph that wrote it, or `load_base` for a model that this one extends",
            ));
        }
        let interface = self.interface.clone();
        let mut inherited = checkpoint.clone();
        found.iter().for_each(|(id, _)| _ = inherited.tensors.remove(&interface[*id].name));
        // One that only predicts seldom saves, and is spared a copy of the optimiser's state.
        if self.updated.contains(&true) {
            inherited.detach()?;
        }
        self.inherited = inherited;
        for (id, array) in found {
            self.restored[id.index()] = true;
            array.map_or(Ok(()), |array| self.set(&interface[id].name, array))?;
        }
        Ok(())
    }

    /// `checkpoint`, with each master copy of a half variable that it lacks made from that variable.
    fn with_master_copies(&self, checkpoint: &Checkpoint) -> Result<Checkpoint> {
        let mut whole = checkpoint.clone();
        for master in self.interface.sources.iter().filter(|source| !checkpoint.tensors.contains_key(&source.name)) {
            if let Some(variable) = master.master_of().and_then(|name| checkpoint.tensors.get(name)) {
                whole.tensors.insert(master.name.clone(), variable.cast(master.ty.dtype)?);
            }
        }
        Ok(whole)
    }

    /// The shapes of those of `ids` that have values.
    fn shapes_of(&self, ids: impl Iterator<Item = SourceId>) -> Vec<(SourceId, &[usize])> {
        ids.filter_map(|id| Some((id, self.state[id.index()].get()?.shape()))).collect()
    }
}

/// The error for a checkpoint with these `problems`.
fn misfit(mut problems: Vec<String>, help: &str) -> Error {
    const SHOWN: usize = 8;
    if problems.len() > SHOWN + 1 {
        let more = problems.split_off(SHOWN).len();
        problems.push(format!("and {more} more"));
    }
    Error::refused(format!("the checkpoint does not fit the graph:\n    {}", problems.join("\n    ")), help)
}
