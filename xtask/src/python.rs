//! A Python environment in `target/` with the package installed in it, and what its tests need.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::{cargo, run};

/// The interpreter of the environment `target/NAME`, which has what the file `requirements` lists.
pub fn environment(name: &str, requirements: &str) -> Result<PathBuf> {
    let folder = cargo::target()?.join(name);
    let python = folder.join("bin/python");
    // The copy of the requirements is written last, so it marks an environment that is complete and of those versions.
    let (requirements, installed) = (cargo::root().join(requirements), folder.join("requirements.txt"));
    if fs::read(&installed).ok() != Some(fs::read(&requirements)?) {
        run(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&folder))?;
        run(Command::new(&python).args(["-m", "pip", "install", "--quiet", "--no-compile", "-r"]).arg(&requirements))
            .context("cannot fetch Python's packages, which takes Python 3.11 or later and a network")?;
        fs::copy(requirements, installed)?;
    }
    Ok(python)
}

/// A command for the interpreter of an environment with PyTorch, and with the working tree's package built in `profile`.
pub fn with_package(profile: &str) -> Result<Command> {
    let python = environment("python", "python/tests/requirements.txt")?;
    let mut install = Command::new(python.with_file_name("maturin"));
    install.current_dir(cargo::root()).env("VIRTUAL_ENV", cargo::target()?.join("python"));
    run(install.args(["develop", "--quiet", "--profile", profile]))?;
    let mut command = Command::new(python);
    command.current_dir(cargo::root()).env("SYMFUSE_CACHE_DIR", cargo::target()?.join("kernel-cache"));
    Ok(command)
}

/// Builds the wheel into `folder`.
pub fn wheel(folder: &std::path::Path) -> Result<()> {
    let mut pip = Command::new("python3");
    run(pip.args(["-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir"]).arg(folder).arg(cargo::root()))
}
