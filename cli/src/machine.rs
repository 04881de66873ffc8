//! `symfuse doctor`, `cache` and `completions`, which are about this machine and take no graph.

use std::io::Write;

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;
use indicatif::HumanBytes;
use symfuse::cache;

pub fn doctor(json: bool, out: &mut impl Write) -> Result<()> {
    let report = symfuse::doctor::report();
    Ok(writeln!(out, "{}", if json { serde_json::to_string_pretty(&report)? } else { report.to_string() })?)
}

pub fn cache(clear: bool, out: &mut impl Write) -> Result<()> {
    let usage = if clear { cache::clear() } else { cache::usage() }?;
    let folder = usage.directory.display();
    let held = format!("{} entries, {}", usage.entries, HumanBytes(usage.bytes));
    Ok(match clear {
        true => writeln!(out, "{folder}: removed {held}"),
        false => writeln!(out, "{folder}: {held} of at most {}", HumanBytes(usage.capacity)),
    }?)
}

pub fn completions(shell: Shell, out: &mut impl Write) -> Result<()> {
    // The generator panics if it cannot write, as at a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::Command::command(), "symfuse", &mut script);
    Ok(out.write_all(&script)?)
}
