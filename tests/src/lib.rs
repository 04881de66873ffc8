//! End-to-end cases, written once and run on every device, and what they share with the benchmark.
//!
//! A case is a few lines in a file of `cases/`. `cargo test` runs each on `cpu`, `emulated` and any GPU, and assembles
//! its kernels for three architectures. `gpu-tests` runs each on a GPU. Either takes a filter: `emulated::products`.

mod case;
mod cases;
mod compare;
pub mod generator;
pub mod peers;
mod suite;
pub mod timing;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub use suite::{Runner, run};
use symfuse_templates::SKELETONS;

/// The templates that are whole kernels.
pub fn skeletons() -> Vec<&'static str> {
    let is_extended = |name: &str| SKELETONS.iter().any(|(_, text)| text.contains(&format!("extends \"{name}\"")));
    let kernels = SKELETONS.iter().filter(|(_, text)| text.contains("{% extends") || text.contains("{{ name }}"));
    Vec::from_iter(BTreeSet::from_iter(kernels.map(|(name, _)| *name).filter(|name| !is_extended(name))))
}

/// A folder of the repository, such as `tests/peers`. In the bundle it is beside the executable, under its last name.
fn folder(path: &str) -> PathBuf {
    let in_repository = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path);
    let bundled =
        std::env::current_exe().ok().zip(in_repository.file_name()).map(|(exe, name)| exe.with_file_name(name));
    bundled.filter(|folder| folder.is_dir()).unwrap_or(in_repository)
}
