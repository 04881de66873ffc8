//! Development tasks: `cargo xtask --help` lists them.

mod bundle;
mod cargo;
mod codegen;
mod conformance;
mod install;
mod nvrtc;
mod python;

use std::ffi::OsString;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build symfuse and run a graph, on the GPU if there is one. Takes the arguments of `symfuse run`
    #[command(disable_help_flag = true)]
    CompileAndRun {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        arguments: Vec<OsString>,
    },
    /// Run every test, and name what could not be run here
    Test {
        /// Run only the tests whose names contain this. `python` runs those of the Python package
        filter: Option<String>,
    },
    /// Run the suites of others, or one of `onnx`, `opinfo`, `transformers`, `resnet` and `language` with its script's arguments
    Conformance {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        arguments: Vec<OsString>,
    },
    /// Compare random graphs on a device with the reference. Takes --device, --from, --graphs, --threads and --seconds
    #[command(disable_help_flag = true)]
    Fuzz {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        arguments: Vec<OsString>,
    },
    /// Compare the plans and the kernels that two commits generate
    CodegenDiff(codegen::Arguments),
    /// Write target/bundle, which runs on a GPU machine that has no Rust and no network
    Bundle {
        /// The examples to put in it too
        examples: Vec<String>,
    },
    /// Install the last commit from its packages and from git, use it elsewhere, and follow the tutorial
    CheckInstall,
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::CompileAndRun { arguments } => compile_and_run(&arguments),
        Task::Test { filter } => test(filter).map(|()| ExitCode::SUCCESS),
        Task::Conformance { arguments } => conformance::run(&arguments).map(|()| ExitCode::SUCCESS),
        Task::Fuzz { arguments } => fuzz(&arguments).map(|()| ExitCode::SUCCESS),
        Task::CodegenDiff(arguments) => codegen::diff(&arguments).map(|()| ExitCode::SUCCESS),
        Task::CheckInstall => install::check().map(|()| ExitCode::SUCCESS),
        Task::Bundle { examples } => bundle::bundle(&examples).map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn compile_and_run(arguments: &[OsString]) -> Result<ExitCode> {
    let symfuse = cargo::build(&["build", "--release", "--package", "symfuse-cli"])?.binary("symfuse")?;
    let found = nvrtc::Found::by(&symfuse)?;
    if found.has("driver") && !found.has("nvrtc") {
        // A run on `cpu` or `emulated` does not need it, and one on the GPU says what is missing.
        found.fetch().unwrap_or_else(|error| eprintln!("warning: {error:#}"));
    }
    let status = found.command(&symfuse)?.arg("run").args(arguments).status()?;
    Ok(status.code().and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
}

fn test(filter: Option<String>) -> Result<()> {
    let symfuse = cargo::build(&["test", "--workspace", "--no-run"])?.binary("symfuse")?;
    let found = nvrtc::Found::by(&symfuse)?;
    if !found.has("nvrtc") {
        found.fetch()?;
    }
    let mut tests = found.command(cargo::CARGO)?;
    // The tests' kernels stay out of the user's cache, and go with `cargo clean`.
    tests.current_dir(cargo::root()).env("SYMFUSE_CACHE_DIR", cargo::target()?.join("kernel-cache"));
    let outcome = run(tests.args(["test", "--workspace", "--no-fail-fast", "--quiet"]).args(&filter));
    let outcome = outcome.and(test_python(filter));
    if !found.has("driver") {
        eprintln!(
            "not run: the end-to-end cases on cuda, the libraries included, because there is no GPU (see `bundle`)"
        );
    }
    outcome
}

/// With a filter, only if that is `python`: it takes long to set up for nothing.
fn test_python(filter: Option<String>) -> Result<()> {
    match filter.is_none_or(|filter| filter == "python") {
        true => run(python::with_package("dev")?.args(["-m", "pytest", "--quiet"])),
        false => Ok(()),
    }
}

fn fuzz(arguments: &[OsString]) -> Result<()> {
    let built = cargo::build(&["build", "--release", "--workspace", "--bin", "symfuse", "--bin", "fuzz"])?;
    let mut fuzz = nvrtc::Found::by(&built.binary("symfuse")?)?.command(built.binary("fuzz")?)?;
    run(fuzz.current_dir(cargo::root()).args(arguments))
}

/// Runs a command that must succeed.
fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command.status().with_context(|| format!("cannot start {program}: is it installed?"))?;
    ensure!(status.success(), "{program} ended with {status}");
    Ok(())
}
