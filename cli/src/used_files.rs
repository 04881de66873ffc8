//! The files that a command will write, none of which may be one that it reads or another that it writes.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use symfuse::files;

/// Which file a path leads to, however it is spelled.
#[derive(PartialEq)]
enum Identity {
    /// The device and inode of one that exists, which its hard links share.
    Inode(u64, u64),
    /// Where one would be created.
    Absent(PathBuf),
}

impl Identity {
    fn of(path: &Path) -> Identity {
        match path.metadata() {
            Ok(metadata) => Identity::Inode(metadata.dev(), metadata.ino()),
            Err(_) => Identity::Absent(files::resolve(path).unwrap_or_else(|_| path.into())),
        }
    }
}

pub fn is_same_file(a: &Path, b: &Path) -> bool {
    Identity::of(a) == Identity::of(b)
}

/// The files that a command uses. Each is noted before the work starts, in any order.
#[derive(Default)]
pub struct UsedFiles(Vec<Use>);

struct Use {
    /// What messages call it, such as "--out" or "the graph".
    purpose: &'static str,
    path: PathBuf,
    identity: Identity,
    is_written: bool,
}

impl UsedFiles {
    pub fn reads(&mut self, purpose: &'static str, path: impl AsRef<Path>) -> Result<()> {
        self.add(purpose, path.as_ref(), false)
    }

    pub fn writes(&mut self, purpose: &'static str, path: impl AsRef<Path>) -> Result<()> {
        self.add(purpose, path.as_ref(), true)
    }

    /// As [`writes`](Self::writes), for a file of text. It also finds out now whether that can be written.
    pub fn writes_text(&mut self, purpose: &'static str, path: impl AsRef<Path>) -> Result<()> {
        self.writes(purpose, &path)?;
        Ok(files::check_writable(path)?)
    }

    fn add(&mut self, purpose: &'static str, path: &Path, is_written: bool) -> Result<()> {
        let new = Use { purpose, path: path.into(), identity: Identity::of(path), is_written };
        if let Some(old) = self.0.iter().find(|old| (old.is_written || is_written) && old.identity == new.identity) {
            let (written, other) = if is_written { (&new, old) } else { (old, &new) };
            bail!(
                "{}: {} names the same file as {} ({}), and would replace it\n  help: write to another file",
                written.path.display(),
                written.purpose,
                other.purpose,
                other.path.display(),
            );
        }
        self.0.push(new);
        Ok(())
    }
}
