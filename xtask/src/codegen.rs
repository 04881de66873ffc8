//! Builds the program `codegen` at two commits, and compares what they dump.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::{cargo, nvrtc, run};

#[derive(clap::Args)]
pub struct Arguments {
    /// The commit to compare with
    base: String,
    /// The other commit [default: the working tree]
    new: Option<String>,
    /// Compile at most N kernels of each template to PTX
    #[arg(long, value_name = "N")]
    sample: Option<usize>,
    /// Compile nothing to PTX
    #[arg(long)]
    no_ptx: bool,
    /// Arguments for `codegen dump`, such as --quick
    #[arg(last = true)]
    dump: Vec<OsString>,
}

const BUILD: [&str; 5] = ["build", "--release", "--workspace", "--bin", "codegen"];

pub fn diff(arguments: &Arguments) -> Result<()> {
    let built = cargo::build(&[&BUILD[..], &["--bin", "symfuse"]].concat())?;
    let (current, folder) = (built.binary("codegen")?, cargo::target()?.join("codegen-diff"));
    let (old, new) = (folder.join("old"), folder.join("new"));
    run(Command::new(codegen_at(&arguments.base)?).arg("dump").arg(&old).args(&arguments.dump))?;
    let newer = arguments.new.as_deref().map_or(Ok(current.clone()), codegen_at)?;
    run(Command::new(newer).arg("dump").arg(&new).arg("--graphs-from").arg(&old).args(&arguments.dump))?;

    let mut diff = nvrtc::Found::by(&built.binary("symfuse")?)?.command(current)?;
    diff.env("SYMFUSE_CACHE_DIR", folder.join("ptx")).arg("diff").args([old, new]);
    diff.args(arguments.sample.map(|count| format!("--sample={count}")));
    run(diff.args(arguments.no_ptx.then_some("--no-ptx")))
}

/// Builds `codegen` as it was at `commit`. The next call overwrites it.
fn codegen_at(commit: &str) -> Result<PathBuf> {
    let (tree, target) = (tempfile::tempdir()?, cargo::target()?.join("codegen-diff/build"));
    let archive = tree.path().join("tree.tar");
    run(Command::new("git").current_dir(cargo::root()).args(["archive", "--output"]).arg(&archive).arg(commit))?;
    // The files get the present time, so that Cargo takes nothing of another commit's to be up to date.
    run(Command::new("tar").current_dir(&tree).arg("-xmf").arg(&archive))?;
    fs::create_dir_all(&target)?;
    run(Command::new(cargo::CARGO).current_dir(&tree).args(BUILD).arg("--target-dir").arg(&target))
        .with_context(|| format!("cannot build `codegen` at {commit}"))?;
    Ok(target.join("release/codegen"))
}
