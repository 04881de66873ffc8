//! Tensors and graphs in files.
//!
//! The extension chooses the format: `.npy` holds one tensor, `.npz` several, and anything else is safetensors. A file
//! is written beside its destination and then renamed, so a failure never damages the one that was there. A name that
//! promises another format, such as `.csv` or `.pt`, is refused for writing.
//!
//! ```
//! use symfuse::{Array, files};
//!
//! let folder = tempfile::tempdir()?;
//! let path = folder.path().join("data.npz");
//! let x = Array::new([2, 2], [1.0f32, 2.0, 3.0, 4.0])?;
//! files::write(&path, [("x", &x)])?;
//! assert_eq!(files::read(&path)?["x"], x);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub(crate) mod built;
mod checkpoint;
mod format;
mod graph;
mod mapping;
mod numpy;
mod safetensors;
mod staged;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use bytes::Bytes;
pub use checkpoint::Checkpoint;
use format::Format;
pub(crate) use graph::beside;
pub use graph::{load_graph, load_graph_with_kernels, parse_graph_with_kernels, save_graph};
use mapping::Version;
pub(crate) use mapping::{check_unchanged, detached};
use safetensors::Extras;
use staged::Staged;
#[doc(hidden)]
pub use staged::resolve;
use symfuse_compiler::limits::UNMAPPED_BYTES;

use crate::{Array, Error, Result};

/// A file up to this size is copied, so nothing that later happens to it matters. A larger one is mapped.
const MOST_COPIED: u64 = 64 << 20;

/// Arrays by name.
pub type Tensors = BTreeMap<String, Array>;

/// All that a file of tensors holds.
#[doc(hidden)]
#[derive(Debug, Default)]
pub struct Entries {
    pub tensors: Tensors,
    /// The name of each entry that is no array, and why.
    pub unreadable: BTreeMap<String, String>,
}

/// Every tensor in a file. That of an `.npy` file is named after the file, without the extension. Entries that cannot be
/// arrays, such as strings, are left out.
///
/// A file of over 64 MiB is mapped rather than copied. If it is overwritten in place while its arrays live, they show
/// other elements, and programs, [`Batches`](crate::Batches) and [`write()`] refuse them with [`Error::Io`]. Replacing the
/// file, as `write` does, leaves them as they are.
pub fn read(path: impl AsRef<Path>) -> Result<Tensors> {
    read_entries(path).map(|entries| entries.tensors)
}

/// [`read`], with what that leaves out.
#[doc(hidden)]
pub fn read_entries(path: impl AsRef<Path>) -> Result<Entries> {
    let path = path.as_ref();
    let format = Format::of(path);
    parse(path, format, |bytes| match format {
        Format::Npy => Ok(Entries { tensors: [(stem(path), numpy::read_npy(bytes)?)].into(), ..Entries::default() }),
        Format::Npz => numpy::read_npz(bytes),
        Format::Safetensors => {
            safetensors::read(bytes).map(|(tensors, extras)| Entries { tensors, unreadable: extras.unreadable() })
        }
    })
}

/// The error for an entry of a file that is needed and cannot be read.
#[doc(hidden)]
pub fn unreadable(path: impl AsRef<Path>, name: &str, cause: &str) -> Error {
    Error::io(path.as_ref())(invalid(format!("{name:?}: {cause}")))
}

/// The tensor of a file that holds just one, as an `.npy` file does.
pub fn read_array(path: impl AsRef<Path>) -> Result<Array> {
    let Entries { mut tensors, unreadable: others } = read_entries(&path)?;
    if let Some((name, cause)) = others.first_key_value().filter(|_| tensors.is_empty()) {
        return Err(unreadable(path, name, cause));
    }
    let names: Vec<_> = tensors.keys().chain(others.keys()).collect();
    let several = invalid(format!("expected one tensor, but it holds {}: {names:?}", names.len()));
    let only = tensors.pop_first().filter(|_| tensors.is_empty() && others.is_empty());
    only.map(|(_, array)| array).ok_or_else(|| Error::io(path.as_ref())(several))
}

/// Writes `tensors` to a file. NumPy's formats have no `BF16` or FP8, which are stored in them exactly, as `F32`.
pub fn write<'a>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Array)>,
) -> Result<()> {
    let tensors: Vec<_> = tensors.into_iter().map(|(name, array)| (name.as_ref().to_owned(), array.clone())).collect();
    stage_tensors(path.as_ref(), &tensors, &Extras::default())?.commit()
}

/// Fails if tensors with these `names` cannot be written to `path`. It changes nothing there.
#[doc(hidden)]
pub fn check_destination<'a>(path: impl AsRef<Path>, names: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let tensors: Vec<_> = names.into_iter().map(|name| (name.to_owned(), Array::from(0u8))).collect();
    stage_tensors(path.as_ref(), &tensors, &Extras::default()).map(drop)
}

/// Fails if no file at all can be written to `path`. It changes nothing there.
#[doc(hidden)]
pub fn check_writable(path: impl AsRef<Path>) -> Result<()> {
    stage_text(path.as_ref(), "").map(drop)
}

/// Writes `text` to a file, whole or not at all.
#[doc(hidden)]
pub fn write_text(path: impl AsRef<Path>, text: &str) -> Result<()> {
    stage_text(path.as_ref(), text)?.commit()
}

fn stage_text<'a>(destination: &'a Path, text: &str) -> Result<Staged<'a>> {
    Staged::new(destination, |file| file.as_file().write_all(text.as_bytes()))
}

fn stage_tensors<'a>(destination: &'a Path, tensors: &[(String, Array)], extras: &Extras) -> Result<Staged<'a>> {
    let staged = Staged::new(destination, |file| {
        let mut seen = HashSet::new();
        if let Some((name, _)) = tensors.iter().find(|(name, _)| !seen.insert(name)) {
            return Err(invalid(format!("two tensors are called {name:?}")));
        }
        match (Format::to_write(destination)?, tensors) {
            (Format::Npy, [(_, array)]) => numpy::write_npy(file.as_file(), array),
            (Format::Npy, _) => {
                Err(invalid(format!("an .npy file holds one tensor, not {}: use .npz or .safetensors", tensors.len())))
            }
            (Format::Npz, _) => numpy::write_npz(file.as_file(), tensors),
            (Format::Safetensors, _) => safetensors::write(file.path(), tensors, extras),
        }
    });
    tensors.iter().try_for_each(|(_, array)| check_unchanged(array.as_bytes())).and(staged)
}

/// What `parser` makes of a file that should have `format`.
fn parse<T>(path: &Path, format: Format, parser: impl FnOnce(&Bytes) -> io::Result<T>) -> Result<T> {
    let bytes = contents(path).map_err(Error::io(path))?;
    let parsed = parser(&bytes).map_err(|cause| Error::io(path)(format.explain(path, &bytes, cause)));
    check_unchanged(&bytes).and(parsed)
}

pub(crate) fn contents(path: &Path) -> io::Result<Bytes> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let version = Version::of(&metadata)?;
    let bytes = if metadata.is_file() && metadata.len() > MOST_COPIED {
        mapping::map(path, file, version)?
    } else {
        let mut copy = Vec::with_capacity(metadata.len().min(MOST_COPIED) as usize);
        (&file).take(UNMAPPED_BYTES.most as u64 + 1).read_to_end(&mut copy)?;
        UNMAPPED_BYTES.check(copy.len()).map_err(invalid)?;
        if metadata.is_file() {
            version.check(&file)?;
        }
        copy.into()
    };
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(invalid("it is a Git LFS pointer: `git lfs pull` fetches the file itself"));
    }
    Ok(bytes)
}

fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

pub(crate) fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}
