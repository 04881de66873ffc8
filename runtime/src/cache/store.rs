//! A folder of checksummed entries, private to its user and bounded in size.
//!
//! An entry is a hash of its key and contents, then the contents. It appears by a rename, so no reader sees part of
//! one, and whatever else goes wrong with it makes it a miss. Entries are spread over shards, each of which is trimmed
//! by itself, so that keeping to the bound never means listing the whole store.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::SystemTime;

use blake3::{Hash, OUT_LEN};
use symfuse_compiler::hash::stable_digest;

pub(super) const SHARDS: u8 = 64;

/// What even the smallest file takes of a disk.
pub(super) const BLOCK: u64 = 4096;

pub(super) struct Store {
    folder: PathBuf,
    capacity: u64,
}

/// A file of a store. Those that were used longest ago sort first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stored {
    used: SystemTime,
    /// What it takes of the disk.
    pub bytes: u64,
    pub path: PathBuf,
}

impl Store {
    /// The store in `folder`, which is made if need be. Entries are code, so a folder that others can reach is refused.
    pub fn open(folder: &Path, capacity: u64) -> io::Result<Store> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let metadata = fs::metadata(folder)?;
        // SAFETY: the call has no requirements.
        if metadata.uid() != unsafe { libc::geteuid() } || metadata.mode() & 0o077 != 0 {
            return Err(io::Error::other("the folder is not private: it must be this user's, with mode 700"));
        }
        Ok(Store { folder: folder.into(), capacity })
    }

    pub fn get(&self, key: &Hash) -> Option<Vec<u8>> {
        let mut file = File::open(self.path(key)).ok()?;
        let mut sum = [0; OUT_LEN];
        let mut contents = Vec::new();
        file.read_exact(&mut sum).and_then(|()| file.read_to_end(&mut contents)).ok()?;
        // Marks it as recently used. On a read-only disk nothing is trimmed either.
        let _ = file.set_modified(SystemTime::now());
        (checksum(key, &contents) == sum).then_some(contents)
    }

    /// Adds an entry, unless the disk refuses it.
    pub fn put(&self, key: &Hash, contents: &[u8]) {
        let shard = self.shard(key);
        let write = || -> io::Result<()> {
            DirBuilder::new().recursive(true).mode(0o700).create(&shard)?;
            let mut file = tempfile::NamedTempFile::new_in(&shard)?;
            file.write_all(checksum(key, contents).as_slice())?;
            file.write_all(contents)?;
            file.persist(self.path(key))?;
            Ok(())
        };
        write().unwrap_or_else(|error| warn(&format!("{}: {error}", shard.display())));
    }

    /// Brings the shard of `key` within its share of the capacity, by removing the files that were used longest ago.
    /// That also clears what a killed writer left. The entry of `key` itself stays.
    pub fn trim_around(&self, key: &Hash) {
        let mut files: Vec<_> = listing(self.shard(key)).collect();
        files.sort();
        let mut total = 0;
        for Stored { bytes, path, .. } in files.into_iter().rev() {
            total += bytes;
            if total > self.capacity / u64::from(SHARDS) && path != self.path(key) {
                // Another process may have been quicker.
                let _ = fs::remove_file(path);
            }
        }
    }

    /// Every file in the shards. Whatever else the folder holds is not the store's.
    pub fn files(&self) -> impl Iterator<Item = Stored> {
        (0..SHARDS).flat_map(|number| listing(self.numbered(number)))
    }

    fn shard(&self, key: &Hash) -> PathBuf {
        self.numbered(key.as_bytes()[0] % SHARDS)
    }

    fn numbered(&self, shard: u8) -> PathBuf {
        self.folder.join(format!("{shard:02x}"))
    }

    fn path(&self, key: &Hash) -> PathBuf {
        self.shard(key).join(key.to_hex().as_str())
    }
}

fn listing(shard: PathBuf) -> impl Iterator<Item = Stored> {
    fs::read_dir(shard).into_iter().flatten().flatten().filter_map(|entry| {
        let metadata = entry.metadata().ok().filter(|metadata| !metadata.is_dir())?;
        Some(Stored {
            used: metadata.modified().ok()?,
            bytes: metadata.len().next_multiple_of(BLOCK),
            path: entry.path(),
        })
    })
}

fn checksum(key: &Hash, contents: &[u8]) -> Hash {
    stable_digest(&(key, contents))
}

/// Says, once in a process, that kernels are not being kept.
pub(super) fn warn(problem: &str) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        let _ =
            writeln!(io::stderr(), "warning: symfuse cannot cache kernels ({problem}); SYMFUSE_CACHE_DIR moves them");
    });
}
