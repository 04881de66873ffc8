//! The `symfuse` command. `docs/cli.md` describes it.

mod build;
mod check;
mod convert;
mod data;
mod device;
mod explain;
mod inputs;
mod machine;
mod profile;
mod progress;
mod ranks;
mod run;
mod signals;
mod train;
mod used_files;

use std::cell::Cell;
use std::ffi::OsString;
use std::io::{self, Write};

use clap::Parser;

use crate::train::Interrupted;

/// Compiles tensor graphs to fused CUDA kernels, and runs them.
#[derive(Parser)]
#[command(name = "symfuse", version)]
enum Command {
    /// Run a graph and print its outputs, or repeat it to train
    Run(run::Args),
    /// Run a graph on a device and on the reference, and name the first node that differs
    Check(check::Args),
    /// Show the plan for a graph: its rewrites, kernels and memory. Needs no GPU
    Explain(explain::Args),
    /// Time each step of a graph, and show the longest first with their lines of source
    Profile(profile::Args),
    /// Compile a graph to a file that runs with only the driver. Needs no GPU
    Build(build::Args),
    /// Write an ONNX model as a RON graph and a safetensors file of its weights
    Convert(convert::Args),
    /// Show what is installed, where it was looked for, and how to get what is missing
    Doctor {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Show the size of the cache of built kernels
    Cache {
        /// Empty it
        #[arg(long)]
        clear: bool,
    },
    /// Print a script of completions for a shell
    Completions { shell: clap_complete::Shell },
}

/// Does what `arguments` ask, and returns the exit status. The words in `program` start another process of the command.
pub fn main(program: &[OsString], arguments: &[OsString]) -> u8 {
    let out = &mut io::stdout().lock();
    let command = Command::parse_from([&["symfuse".into()], arguments].concat());
    let outcome = progress::start().and_then(|()| match command {
        Command::Run(args) => run::run(&args, &[program, arguments].concat(), out),
        Command::Check(args) => check::check(&args, out),
        Command::Explain(args) => explain::explain(&args, out),
        Command::Profile(args) => profile::profile(&args, out),
        Command::Build(args) => build::build(&args, out),
        Command::Convert(args) => convert::convert(&args, out),
        Command::Doctor { json } => machine::doctor(json, out),
        Command::Cache { clear } => machine::cache(clear, out),
        Command::Completions { shell } => machine::completions(shell, out),
    });
    match outcome.and_then(|()| Ok(out.flush()?)) {
        Ok(()) => 0,
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) => 0,
        Err(error) if error.is::<Interrupted>() => {
            remark("note", error);
            signals::INTERRUPTED
        }
        Err(mut error) => {
            // The line that called the device is one of the command's own.
            if let Some(symfuse::Error::Device(failure)) = error.downcast_mut() {
                failure.location = None;
            }
            remark("error", format_args!("{error:#}"));
            1
        }
    }
}

thread_local! {
    /// Whether this is another rank than the first, whose notes would repeat that one's.
    static IS_QUIET: Cell<bool> = const { Cell::new(false) };
}

/// Writes a line to standard error. If that is closed too, there is nobody left to tell.
fn remark(kind: &str, message: impl std::fmt::Display) {
    if kind == "note" && IS_QUIET.get() {
        return;
    }
    let _ = writeln!(io::stderr(), "{kind}: {}", symfuse::printable_lines(&message.to_string()));
}

/// `json` with the control characters escaped too that JSON lets a string hold.
fn printable_json(json: &str) -> String {
    let shown = |c: char| if c.is_control() && c != '\n' { format!("\\u{:04x}", c as u32) } else { c.into() };
    json.chars().map(shown).collect()
}
