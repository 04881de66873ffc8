//! ONNX's node tests, which its Python package generates into `target/`, and the cases of `reported.py`.

use std::ffi::OsString;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result};

use crate::{cargo, nvrtc};

/// Judges the command on every case. `arguments` go to `onnx_cases.py run`.
pub fn run(arguments: &[OsString]) -> Result<()> {
    let symfuse = cargo::build(&["build", "--release", "--package", "symfuse-cli"])?.binary("symfuse")?;
    let (source, folder) = (cargo::root().join("tests/conformance"), cargo::target()?.join("conformance"));
    let (script, python, cases) = (source.join("onnx_cases.py"), folder.join("bin/python"), folder.join("cases"));

    // The copy of the requirements is written last, so it marks cases that are complete and of those versions.
    let (requirements, installed) = (source.join("requirements.txt"), folder.join("requirements.txt"));
    if fs::read(&installed).ok() != Some(fs::read(&requirements)?) {
        crate::run(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&folder))?;
        crate::run(Command::new(&python).args(["-m", "pip", "install", "--quiet", "--requirement"]).arg(&requirements))
            .context("cannot fetch ONNX's package, which takes Python 3.11 or later and a network")?;
        crate::run(Command::new(&python).arg(&script).arg("export").arg(&cases))?;
        fs::copy(requirements, installed)?;
    }
    crate::run(Command::new(&python).arg(source.join("reported.py")).arg(&cases))?;
    let mut judge = nvrtc::Found::by(&symfuse)?.command(python)?;
    judge.env("SYMFUSE_CACHE_DIR", cargo::target()?.join("kernel-cache"));
    crate::run(judge.arg(script).arg("run").arg(cases).arg("--program").arg(symfuse).args(arguments))
}
