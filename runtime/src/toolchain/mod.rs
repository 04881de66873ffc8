//! What turns CUDA source into something that a device can load, and where those tools are found.

pub(crate) mod host;
pub(crate) mod library;
mod lines;
pub(crate) mod nvrtc;
pub(crate) mod search;

pub use search::search_site_packages;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use blake3::Hash;
use symfuse_compiler::hash::stable_digest;

use crate::{Error, KernelSource, Result, Target, cache};

/// A kernel's source, which is compiled after the prelude.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Source<'a> {
    /// Its `extern "C"` name.
    pub name: &'a str,
    pub text: &'a str,
    /// If the text is the user's, the C++ names of its kernels. It then shares its unit with no other source, and the
    /// prelude's helpers are in the namespace `symfuse`.
    pub users: Option<&'a [String]>,
}

impl<'a> From<&'a Arc<KernelSource>> for Source<'a> {
    fn from(kernel: &'a Arc<KernelSource>) -> Source<'a> {
        Source {
            name: &kernel.name,
            text: &kernel.text,
            users: kernel.alone.then_some(std::slice::from_ref(&kernel.name)),
        }
    }
}

impl Source<'_> {
    pub fn digest(&self) -> Hash {
        stable_digest(&(self.name, self.text, self.users))
    }

    /// The text, marked so that a compiler's messages name the kernel and count lines from its start.
    fn numbered(&self) -> String {
        format!("\n#line 1 \"{}.cu\"\n{}\n", self.name, self.text)
    }
}

/// The identifier under which the kernel that C++ calls `kernel` is entered, whatever that name is made of.
pub(crate) fn entry(kernel: &str) -> String {
    format!("entry_{}", &blake3::hash(kernel.as_bytes()).to_hex()[..24])
}

/// A compiler, with its options.
pub(crate) trait Toolchain: Sync {
    /// Covers all but the kernels that decides what [`Toolchain::build`] gives. Getting it runs no compiler.
    fn identity(&self) -> Hash;

    /// One image that holds all of `kernels`, which are generated or else are one source of the user's.
    fn build(&self, kernels: &[Source<'_>]) -> Result<Vec<u8>>;

    /// Hears of `kernels` before they are used, whether they are built or found in the cache.
    fn announce(&self, _kernels: &[Source<'_>]) -> Result<()> {
        Ok(())
    }

    /// The fewest kernels that are worth a call of their own: each call pays for starting the compiler.
    fn least_batch(&self) -> usize;
}

/// Checks that `kernels`, such as an [`Explanation`](crate::Explanation)'s sources, assemble for the architecture
/// `arch`, such as 90. It needs NVRTC but no GPU, and skips the optimiser. The disk cache remembers those that did.
pub fn assemble(arch: u32, kernels: &[Arc<KernelSource>]) -> Result<()> {
    Target::typical(arch)?;
    let sources: Vec<_> = kernels.iter().map(Source::from).collect();
    cache::images(&nvrtc::Nvrtc::find(arch)?.unoptimised(), &sources).map(drop)
}

/// The PTX for `arch` of the kernel `name`, which `text` defines after `prelude`. It is cached on disk.
/// A kernel that `is_users` is compiled with the options of a user's.
pub fn ptx(arch: u32, prelude: &str, name: &str, text: &str, is_users: bool) -> Result<String> {
    let names = [name.to_owned()];
    let source = Source { name, text, users: is_users.then_some(&names) };
    let images = cache::images(&nvrtc::Nvrtc::ptx_after(arch, prelude)?, &[source])?;
    Ok(images.iter().flat_map(|image| &image.bytes).take_while(|&&byte| byte != 0).map(|&it| char::from(it)).collect())
}

/// Stands for the version of the program or library at `path`, without running it.
fn fingerprint(path: &Path) -> Result<Hash> {
    let path = fs::canonicalize(path).map_err(Error::io(path))?;
    let metadata = fs::metadata(&path).map_err(Error::io(&path))?;
    let modified = metadata.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    Ok(stable_digest(&(path.as_os_str().as_encoded_bytes(), metadata.len(), modified.map(|time| time.as_nanos()))))
}
