//! Shows whether a change to the compiler changes any plan or kernel.
//!
//! A dump is a folder of:
//!
//! | Path | Holds |
//! | --- | --- |
//! | `plans/CASE@TARGET.txt` | a line for each step, where a launch ends in ` # HASH` |
//! | `kernels/HASH.cu` | a kernel, under a first line that names its template and its prelude |
//! | `prelude.cuh`, `users_prelude.cuh` | what the kernels are compiled after |
//! | `graphs/SEED.ron`, `graphs/SEED.json` | a random graph, and its sizes and options |

mod cases;
mod diff;
mod dump;
mod plan;
mod samples;
mod tokens;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// What every kernel of a dump is called.
const KERNEL: &str = "dumped_kernel";
/// In a plan, this stands between a launch and the hash of its kernel.
const BEFORE_HASH: &str = " # ";
const PRELUDE: &str = "prelude.cuh";
const USERS_PRELUDE: &str = "users_prelude.cuh";

/// Dump the plans and the kernels of many graphs, or compare two dumps
#[derive(Parser)]
enum Task {
    /// Write the plans and the kernels to a folder
    Dump(dump::Arguments),
    /// List what differs between two dumps, and exit with 1 if anything does
    Diff(diff::Arguments),
}

fn main() -> Result<ExitCode> {
    let is_fine = match Task::parse() {
        Task::Dump(arguments) => dump::dump(&arguments).map(|()| true)?,
        Task::Diff(arguments) => diff::are_same(&arguments)?,
    };
    Ok(if is_fine { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
