//! Checkpoints: safetensors files with one entry of metadata, which is a JSON object.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::safetensors::{self, Extras};
use super::{Format, Staged, Tensors, invalid, mapping, parse, stage_tensors};
use crate::{Error, Result};

const KEY: &str = "symfuse.checkpoint";
const FORMAT: u64 = 1;

/// The variables of a program at one moment, as [`Program::checkpoint`](crate::Program::checkpoint) takes them.
///
/// One that was read from a file writes back all that the file held, also other metadata and tensors of dtypes that
/// symfuse does not have.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The variables, among them the optimiser's state and the random state, and any weights.
    pub tensors: Tensors,
    /// Whatever else is needed to go on, such as the position in the data.
    pub notes: BTreeMap<String, String>,
    extras: Extras,
}

#[derive(Serialize, Deserialize)]
struct Metadata {
    format: u64,
    #[serde(default)]
    notes: serde_json::Value,
}

impl Checkpoint {
    /// Reads a checkpoint. Any other safetensors file counts as one with no notes.
    pub fn read(path: impl AsRef<Path>) -> Result<Checkpoint> {
        let (tensors, mut extras) = parse(path.as_ref(), Format::Safetensors, safetensors::read)?;
        let notes = extras.metadata.remove(KEY).map(|text| notes(&text)).transpose();
        Ok(Checkpoint { tensors, notes: notes.map_err(Error::io(path.as_ref()))?.unwrap_or_default(), extras })
    }

    /// Writes the file, whole or not at all. Equal checkpoints with no other program's metadata give equal bytes.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        self.stage(path.as_ref())?.commit()
    }

    /// Fails if a checkpoint that carries on from this one cannot be written to `path`, which is best known before
    /// training. It changes nothing there.
    #[doc(hidden)]
    pub fn check_destination(&self, path: impl AsRef<Path>) -> Result<()> {
        Checkpoint { extras: self.extras.clone(), ..Checkpoint::default() }.stage(path.as_ref()).map(drop)
    }

    /// The name of each tensor of the file that is not among the `tensors`, and why.
    #[doc(hidden)]
    pub fn unreadable(&self) -> BTreeMap<String, String> {
        self.extras.unreadable()
    }

    /// Copies what lies in a mapped file, so that it can be written whatever becomes of that.
    pub(crate) fn detach(&mut self) -> Result<()> {
        self.tensors.values_mut().try_for_each(|array| mapping::detached(array).map(|copy| *array = copy))?;
        self.extras.detach()
    }

    fn stage<'a>(&self, path: &'a Path) -> Result<Staged<'a>> {
        let metadata = || {
            if Format::of(path) != Format::Safetensors {
                return Err(invalid("a checkpoint is a safetensors file, so its name cannot end in .npy or .npz"));
            }
            Ok(serde_json::to_string(&Metadata { format: FORMAT, notes: serde_json::to_value(&self.notes)? })?)
        };
        let mut extras = self.extras.clone();
        extras.metadata.insert(KEY.into(), metadata().map_err(Error::io(path))?);
        stage_tensors(path, &Vec::from_iter(self.tensors.clone()), &extras)
    }
}

fn notes(metadata: &str) -> io::Result<BTreeMap<String, String>> {
    let damaged = |cause| invalid(format!("its metadata is damaged ({cause})"));
    let Metadata { format, notes } = serde_json::from_str(metadata).map_err(damaged)?;
    if format != FORMAT {
        return Err(invalid(format!("it has format {format}, but this version of symfuse reads only {FORMAT}")));
    }
    serde_json::from_value(notes).map_err(damaged)
}
