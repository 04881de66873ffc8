//! Loaded kernels, and the cache of them in memory.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, Weak};

use blake3::Hash;

use super::context::Context;
use super::driver::{self, RawKernel};
use crate::sync::lock;
use crate::toolchain::Source;
use crate::{Result, cache};

/// With more kernels than this loaded, those that no program uses are unloaded.
const KEPT: usize = 1024;

/// A kernel that is ready to launch. It keeps its module loaded.
pub(crate) struct Function {
    pub raw: RawKernel,
    _module: Arc<Module>,
}

impl Function {
    fn of(module: &Arc<Module>, name: &str) -> Result<Arc<Function>> {
        Ok(Arc::new(Function { raw: module.raw.kernel(name)?, _module: module.clone() }))
    }
}

struct Module {
    context: &'static Context,
    raw: Box<dyn driver::Module>,
}

impl Drop for Module {
    fn drop(&mut self) {
        self.context.drain();
    }
}

/// A module that came from a built file. While it lives, its kernels are never compiled.
pub(crate) struct Adopted {
    module: Arc<Module>,
    digests: HashSet<Hash>,
}

/// A device's kernels, by the digests of their sources.
pub(super) type Loaded = Mutex<HashMap<Hash, Arc<Function>>>;

impl Context {
    /// A kernel for each of `sources`: from memory, else from the disk cache, else built now.
    ///
    /// # Safety
    /// Loading may run code of the sources' on the host.
    pub unsafe fn kernels(&'static self, sources: &[Source<'_>]) -> Result<Vec<Arc<Function>>> {
        self.driver.check_process()?;
        let digests: Vec<Hash> = sources.iter().map(Source::digest).collect();
        let mut found: HashMap<Hash, Arc<Function>> = {
            let loaded = lock(&self.loaded);
            digests.iter().filter_map(|digest| Some((*digest, loaded.get(digest)?.clone()))).collect()
        };
        let adopted = Vec::from_iter(lock(&self.adopted).iter().filter_map(Weak::upgrade));
        let mut missing = Vec::new();
        for (source, digest) in sources.iter().zip(&digests) {
            match adopted.iter().find(|it| it.digests.contains(digest)) {
                _ if found.contains_key(digest) => {}
                Some(adopted) => drop(found.insert(*digest, Function::of(&adopted.module, source.name)?)),
                None => missing.push(*source),
            }
        }
        if !missing.is_empty() {
            for image in cache::images(self.driver.toolchain()?, &missing)? {
                // SAFETY: the image is what this device's toolchain made of the caller's sources.
                let module = Arc::new(Module { context: self, raw: unsafe { self.driver.load(&image.bytes)? } });
                for source in image.kernels {
                    found.insert(source.digest(), Function::of(&module, source.name)?);
                }
            }
        }
        self.remember(&found);
        Ok(digests.iter().map(|digest| found[digest].clone()).collect())
    }

    /// Loads `image`, which has the kernels whose sources have these `digests`.
    ///
    /// # Safety
    /// The image is code, and must be what a toolchain for this device made of those sources.
    pub unsafe fn adopt(&'static self, image: &[u8], digests: HashSet<Hash>) -> Result<Arc<Adopted>> {
        self.driver.check_process()?;
        // SAFETY: the caller vouches for the image.
        let module = Arc::new(Module { context: self, raw: unsafe { self.driver.load(image)? } });
        let new = Arc::new(Adopted { module, digests });
        let mut adopted = lock(&self.adopted);
        adopted.retain(|old| old.strong_count() > 0);
        adopted.push(Arc::downgrade(&new));
        Ok(new)
    }

    fn remember(&self, kernels: &HashMap<Hash, Arc<Function>>) {
        let mut loaded = lock(&self.loaded);
        let full = loaded.len() > KEPT;
        let unused: Vec<_> = loaded.extract_if(|_, kernel| full && Arc::strong_count(kernel) == 1).collect();
        for (digest, kernel) in kernels {
            loaded.entry(*digest).or_insert_with(|| kernel.clone());
        }
        // Unloading waits for the device, which other threads' look-ups need not.
        drop(loaded);
        drop(unused);
    }

    pub(super) fn forget_kernels(&self) {
        let _forgotten = std::mem::take(&mut *lock(&self.loaded));
    }
}
