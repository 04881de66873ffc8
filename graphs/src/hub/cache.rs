//! One model's folder in Hugging Face's cache.
//!
//! `refs/main` names a commit, `snapshots/COMMIT` has its files, and `.no_exist/COMMIT` has an empty file for each that
//! it is known to lack. Ours are plain files rather than links to blobs, which is the layout that `huggingface_hub` has
//! where it cannot make links.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};

/// One commit of a model.
pub(super) struct Snapshot {
    folder: PathBuf,
    pub commit: String,
}

/// What the cache knows of a file.
pub(super) enum Entry {
    Present(PathBuf),
    Absent,
    Unknown,
}

/// The commit that this process uses in each model's folder, even if another program then moves `refs/main`.
fn pinned() -> MutexGuard<'static, BTreeMap<PathBuf, String>> {
    static PINNED: Mutex<BTreeMap<PathBuf, String>> = Mutex::new(BTreeMap::new());
    PINNED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn folder_of(model: &str) -> PathBuf {
    hf_hub::resolve_cache_dir().join(format!("models--{}", model.replace('/', "--")))
}

fn is_commit(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|digit| digit.is_ascii_alphanumeric())
}

/// Does `write` at `path`, whose folder it makes first.
fn written<T>(path: &Path, write: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    let outcome = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| write(path));
    outcome.with_context(|| format!("cannot write {}", path.display()))
}

impl Snapshot {
    /// The commit that `model` is already used or cached at.
    pub fn cached(model: &str) -> Option<Snapshot> {
        let (folder, mut pinned) = (folder_of(model), pinned());
        if !pinned.contains_key(&folder) {
            let stored = fs::read_to_string(folder.join("refs/main")).ok().filter(|text| is_commit(text.trim()))?;
            pinned.insert(folder.clone(), stored.trim().into());
        }
        Some(Snapshot { commit: pinned[&folder].clone(), folder })
    }

    /// Uses `model` at `commit` from now on, unless another thread has just chosen one.
    pub fn start(model: &str, commit: String) -> Result<Snapshot> {
        ensure!(is_commit(&commit), "the hub gave {commit:?} as a commit");
        let (folder, mut pinned) = (folder_of(model), pinned());
        let commit = pinned.entry(folder.clone()).or_insert(commit).clone();
        written(&folder.join("refs/main"), |path| fs::write(path, &commit))?;
        Ok(Snapshot { folder, commit })
    }

    fn path(&self, part: &str, name: &str) -> PathBuf {
        self.folder.join(part).join(&self.commit).join(name)
    }

    pub fn entry(&self, name: &str) -> Entry {
        match self.path("snapshots", name) {
            path if path.is_file() => Entry::Present(path),
            _ if self.path(".no_exist", name).is_file() => Entry::Absent,
            _ => Entry::Unknown,
        }
    }

    /// Gets the file `name`, unless another thread or process does so first.
    ///
    /// `complete` is given the bytes that earlier tries left, to append the rest to, and says whether the commit has such
    /// a file. A commit never changes, so those bytes are still right. Only a whole file takes its name.
    pub fn fill(&self, name: &str, complete: impl FnOnce(&File) -> Result<bool>) -> Result<Option<PathBuf>> {
        let partial = self.folder.join("blobs").join(format!("{}-{}.incomplete", self.commit, name.replace('/', "--")));
        let file = written(&partial, |path| File::options().create(true).append(true).open(path))?;
        file.lock().with_context(|| format!("cannot lock {}", partial.display()))?;
        if let Entry::Unknown = self.entry(name) {
            if complete(&file)? {
                written(&self.path("snapshots", name), |path| {
                    file.sync_all().and_then(|()| fs::rename(&partial, path))
                })?;
            } else {
                written(&self.path(".no_exist", name), |path| fs::rename(&partial, path))?;
            }
        }
        Ok(if let Entry::Present(path) = self.entry(name) { Some(path) } else { None })
    }
}
