//! The cache of built kernels on disk, which every process of one user shares.
//!
//! Kernels are built in batches but found one by one: an entry for each names the image that holds it. So a plan that
//! needs any mix of kernels built before starts no compiler.

mod store;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Mutex;
use std::{env, fs, io};

use blake3::Hash;
use store::{Store, Stored};
use symfuse_compiler::hash::stable_digest;

use crate::sync::lock;
use crate::threads::{cores, side_by_side};
use crate::toolchain::{Source, Toolchain};
use crate::{Error, Result};

/// The most bytes that the cache keeps.
const CAPACITY: u64 = 1 << 30;

static CHOSEN: Mutex<Option<PathBuf>> = Mutex::new(None);

/// The cache's folder: the one given to [`set_directory`], else `SYMFUSE_CACHE_DIR`, else `symfuse` among the user's
/// caches. A user with no home has none.
pub fn directory() -> Option<PathBuf> {
    let variable = || env::var_os("SYMFUSE_CACHE_DIR").filter(|path| !path.is_empty()).map(PathBuf::from);
    lock(&CHOSEN).clone().or_else(variable).or_else(|| Some(dirs::cache_dir()?.join("symfuse")))
}

/// Moves the cache for the rest of this process.
///
/// A new folder and [`Device::clear_memory_cache`](crate::Device::clear_memory_cache) make the next compile a cold one.
pub fn set_directory(path: impl Into<PathBuf>) {
    *lock(&CHOSEN) = Some(path.into());
}

/// What the cache holds.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// Its [`directory`].
    pub directory: PathBuf,
    /// The number of its files: one for each kernel, for each batch of them, and for each choice that tuning made.
    pub entries: u64,
    /// What they take of the disk.
    pub bytes: u64,
    /// The size that it keeps to, by forgetting what was used longest ago.
    pub capacity: u64,
}

/// Measures the cache.
pub fn usage() -> Result<Usage> {
    survey(|_| Ok(()))
}

/// Empties the cache, and returns what it held. Programs that are running, in any process, are not disturbed.
pub fn clear() -> Result<Usage> {
    survey(|file| match fs::remove_file(&file.path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Error::io(&file.path)(cause)),
        _ => Ok(()),
    })
}

fn survey(visit: impl Fn(&Stored) -> Result<()>) -> Result<Usage> {
    let unusable =
        |problem| Error::refused(format!("the cache cannot be used: {problem}"), "SYMFUSE_CACHE_DIR moves it");
    let store = open().map_err(unusable)?;
    let mut usage = Usage { directory: directory().unwrap_or_default(), entries: 0, bytes: 0, capacity: CAPACITY };
    for file in store.files() {
        visit(&file)?;
        usage.entries += 1;
        usage.bytes += file.bytes;
    }
    Ok(usage)
}

/// Why the cache cannot be used, if it cannot.
pub(crate) fn problem() -> Option<String> {
    open().err()
}

fn open() -> Result<Store, String> {
    let folder = directory().ok_or("the user has no home folder")?.join("kernels");
    Store::open(&folder, CAPACITY).map_err(|error| format!("{}: {error}", folder.display()))
}

/// What was [remembered](remember) under `key`, if it still is.
pub(crate) fn recall(key: &Hash) -> Option<Vec<u8>> {
    open().ok()?.get(key)
}

/// Keeps a few bytes for later processes.
pub(crate) fn remember(key: &Hash, contents: &[u8]) {
    open().map_or_else(|problem| store::warn(&problem), |store| store.put(key, contents));
}

/// A cubin or a shared library.
pub(crate) struct Image<'a> {
    pub bytes: Vec<u8>,
    /// The kernels that were asked for and are in it.
    pub kernels: Vec<Source<'a>>,
}

/// Images that between them hold all of `sources`. Those that the cache lacks are built, and added to it.
pub(crate) fn images<'a>(toolchain: &dyn Toolchain, sources: &[Source<'a>]) -> Result<Vec<Image<'a>>> {
    toolchain.announce(sources)?;
    images_in(open().inspect_err(|problem| store::warn(problem)).ok().as_ref(), toolchain, sources)
}

/// As [`images`], but none holds any other kernel, as one in the cache may.
pub(crate) fn fresh_images<'a>(toolchain: &dyn Toolchain, sources: &[Source<'a>]) -> Result<Vec<Image<'a>>> {
    images_in(None, toolchain, sources)
}

fn images_in<'a>(store: Option<&Store>, toolchain: &dyn Toolchain, sources: &[Source<'a>]) -> Result<Vec<Image<'a>>> {
    let identity = toolchain.identity();
    let key = |source: &Source<'_>| stable_digest(&(identity, source.digest()));
    let mut found: HashMap<Hash, Option<Image<'a>>> = HashMap::new();
    let mut seen = HashSet::new();
    let mut missing = Vec::new();
    for source in sources.iter().filter(|source| seen.insert(source.digest())) {
        let image = store.and_then(|store| {
            let name = Hash::from_slice(&store.get(&key(source))?).ok()?;
            let read = || Some(Image { bytes: store.get(&name)?, kernels: Vec::new() });
            found.entry(name).or_insert_with(read).as_mut()
        });
        image.map_or(&mut missing, |image| &mut image.kernels).push(*source);
    }

    tracing::debug!(cached = seen.len() - missing.len(), missing = missing.len(), "looked for kernels");
    let _span = (!missing.is_empty()).then(|| tracing::info_span!("building kernels", count = missing.len()).entered());
    let alone: Vec<_> = missing.extract_if(.., |source| source.users.is_some()).map(|source| vec![source]).collect();
    let built = side_by_side(&[alone, batches(missing, toolchain.least_batch(), cores())].concat(), |batch| {
        let bytes = toolchain.build(batch)?;
        if let Some(store) = store {
            let name = blake3::hash(&bytes);
            store.put(&name, &bytes);
            batch.iter().for_each(|source| store.put(&key(source), name.as_slice()));
            // Images fall evenly over the store, so this reaches all of it in time.
            store.trim_around(&name);
        }
        Ok(Image { bytes, kernels: batch.clone() })
    });
    found.into_values().flatten().map(Ok).chain(built).collect()
}

/// Deals `sources` into at most `most` batches of about the same length of text, and about `least` kernels or more.
fn batches(mut sources: Vec<Source<'_>>, least: usize, most: usize) -> Vec<Vec<Source<'_>>> {
    let mut batches = vec![(0, Vec::new()); sources.len().div_ceil(least).min(most)];
    sources.sort_by_key(|source| std::cmp::Reverse(source.text.len()));
    for source in sources {
        if let Some((length, batch)) = batches.iter_mut().min_by_key(|(length, _)| *length) {
            *length += source.text.len();
            batch.push(source);
        }
    }
    batches.into_iter().map(|(_, batch)| batch).collect()
}

#[cfg(test)]
mod tests;
