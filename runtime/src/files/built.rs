//! The container of a built program: a safetensors file whose metadata has a format number and a checksum of its entries.

use std::path::Path;

use super::graph::{digest, save_with_weights};
use super::safetensors::{self, Extras};
use super::staged::Staged;
use super::{Tensors, contents, invalid};
use crate::{Error, Result};

const FORMAT: &str = "1";
const FORMAT_KEY: &str = "symfuse.built";
const CHECKSUM_KEY: &str = "symfuse.checksum";
/// The metadata lies within so many bytes of the start.
pub(crate) const HEAD_BYTES: usize = 256;

/// Whether a file that starts with `bytes` is a built program.
pub(crate) fn is_built(bytes: &[u8]) -> bool {
    let head = String::from_utf8_lossy(bytes.get(8..bytes.len().min(HEAD_BYTES)).unwrap_or_default());
    head.starts_with("{\"__metadata__\"") && head.contains(&format!("{FORMAT_KEY:?}"))
}

/// Writes the `entries` that go with the name of any file of `weights`, and that file beside them.
pub(crate) fn write(
    path: &Path,
    weights: &Tensors,
    entries: impl FnOnce(Option<String>) -> Result<Tensors>,
) -> Result<()> {
    save_with_weights(path, weights, |name| {
        let entries = entries(name)?;
        let mut extras = Extras::with_metadata(FORMAT_KEY, FORMAT.into());
        extras.metadata.insert(CHECKSUM_KEY.into(), digest(&entries));
        Staged::new(path, |file| safetensors::write(file.path(), &Vec::from_iter(entries), &extras))
    })
}

pub(crate) fn read(path: &Path) -> Result<Tensors> {
    let refuse = |cause: &str| Error::io(path)(invalid(cause));
    let damaged = || refuse("the built program is damaged or cut short\n  help: copy or build it again");
    let bytes = contents(path).map_err(Error::io(path))?;
    if !is_built(&bytes) {
        return Err(refuse("it is not a built program\n  help: `symfuse build` makes one"));
    }
    let (entries, Extras { metadata, .. }) = safetensors::read(&bytes).map_err(|_| damaged())?;
    match metadata.get(FORMAT_KEY) {
        Some(format) if format != FORMAT => Err(refuse(&format!(
            "it has format {format:?}, and this symfuse reads format {FORMAT}\n  help: upgrade symfuse"
        ))),
        _ if metadata.get(CHECKSUM_KEY) != Some(&digest(&entries)) => Err(damaged()),
        // Code must not change under a program, as a mapped file could.
        _ => entries.into_iter().map(|(name, array)| Ok((name, super::detached(&array)?))).collect(),
    }
}
