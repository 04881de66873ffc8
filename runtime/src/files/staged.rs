//! Replacing a file whole or not at all: the new one is written beside it, and then renamed.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::invalid;
use crate::{Error, Result};

/// How many writers of one file there can be at once. Each has one of so many temporary names, so that what a killed
/// writer left is found without listing the folder.
const WRITERS: usize = 64;

/// Linux's limit on a chain of symbolic links.
const MAX_LINKS: usize = 40;

/// A file that is complete on the disk, but not yet at its destination. Dropping it deletes it.
pub(super) struct Staged<'a> {
    /// Locked, which tells other writers that it is not abandoned.
    file: NamedTempFile,
    destination: &'a Path,
    /// The file that is replaced: the destination, or what that is a link to.
    target: PathBuf,
    replaced: Option<Metadata>,
}

impl<'a> Staged<'a> {
    pub fn new(destination: &'a Path, fill: impl FnOnce(&NamedTempFile) -> io::Result<()>) -> Result<Staged<'a>> {
        let stage = || {
            let replaced = match destination.metadata() {
                Ok(metadata) if metadata.is_file() => Some(metadata),
                Ok(_) => return Err(invalid("it exists, and is not a regular file")),
                Err(error) if error.kind() == ErrorKind::NotFound => None,
                Err(error) => return Err(error),
            };
            let target = resolve(destination)?;
            // A new file gets the permissions that any other would. One that replaces another is private until then.
            let file = temporary(&target, if replaced.is_some() { 0o600 } else { 0o666 })?;
            fill(&file)?;
            file.as_file().sync_all()?;
            Ok(Staged { file, destination, target, replaced })
        };
        stage().map_err(Error::io(destination))
    }

    pub fn commit(self) -> Result<()> {
        let Staged { file, destination, target, replaced } = self;
        let commit = || {
            replaced.map_or(Ok(()), |replaced| copy_permissions(&replaced, file.as_file()))?;
            file.persist(&target).map(drop).map_err(|failure| failure.error)
        };
        commit().map_err(Error::io(destination))
    }
}

/// The absolute path, without links, of the file that a write to `path` replaces or creates.
#[doc(hidden)]
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(link) = path.read_link() else { break };
        path = path.with_file_name(link);
    }
    // `file_name` overlooks a final `/` or `/.`.
    let name = path.file_name().filter(|name| path.as_os_str().as_bytes().ends_with(name.as_bytes()));
    let name = name.ok_or_else(|| invalid("it is not the name of a file"))?;
    Ok(path.with_file_name(".").canonicalize()?.join(name))
}

/// A new, locked file beside `target`. Those that killed writers of `target` left are removed first.
fn temporary(target: &Path, mode: u32) -> io::Result<NamedTempFile> {
    let name = target.file_name().unwrap_or_default().as_bytes();
    // A name has at most 255 bytes.
    let stem = OsStr::from_bytes(&name[..name.len().min(200)]);
    let names =
        (0..WRITERS).map(|writer| OsString::from_iter([".".as_ref(), stem, format!(".symfuse-{writer}.tmp").as_ref()]));
    for name in names.clone() {
        // Most do not exist, and one that cannot be removed is another user's.
        let _ = remove_abandoned(&target.with_file_name(name));
    }
    let create = |path: &Path| {
        let file = OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?;
        // Where there are no locks, nothing is taken for abandoned either.
        let _ = file.lock();
        // Until it was locked, another writer could remove it.
        if is_at(&file, path) { Ok(file) } else { Err(ErrorKind::AlreadyExists.into()) }
    };
    let folder = target.parent().unwrap_or(target);
    for name in names {
        match tempfile::Builder::new().prefix(&name).rand_bytes(0).make_in(folder, create) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            outcome => return outcome,
        }
    }
    Err(io::Error::other(format!("{WRITERS} others are writing it")))
}

fn remove_abandoned(path: &Path) -> io::Result<()> {
    let file = OpenOptions::new().write(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
    file.try_lock()?;
    if is_at(&file, path) { fs::remove_file(path) } else { Ok(()) }
}

fn is_at(file: &File, path: &Path) -> bool {
    let identity = |metadata: Metadata| (metadata.dev(), metadata.ino());
    matches!((file.metadata().map(identity), path.symlink_metadata().map(identity)), (Ok(a), Ok(b)) if a == b)
}

/// Opens `file` to those who could open the file that it replaces, and to no others.
fn copy_permissions(replaced: &Metadata, file: &File) -> io::Result<()> {
    // Only the superuser can give a file away.
    let _ = fchown(file, Some(replaced.uid()), None);
    let same_group = file.metadata()?.gid() == replaced.gid() || fchown(file, None, Some(replaced.gid())).is_ok();
    let mode = if same_group { replaced.mode() } else { replaced.mode() & !0o070 };
    file.set_permissions(Permissions::from_mode(mode))
}
