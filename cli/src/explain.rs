//! `symfuse explain`.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use symfuse::{Device, Error, Target, files};

use crate::inputs::GraphArgs;
use crate::printable_json;
use crate::used_files::UsedFiles;

/// What is planned for when there is no GPU to ask.
pub const DEFAULT_ARCH: u32 = 90;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    graph: GraphArgs,
    /// Plan for a typical card of this architecture, such as sm_80 [default: the first GPU, or else sm_90]
    #[arg(long, value_parser = arch)]
    arch: Option<u32>,
    /// Print one JSON object
    #[arg(long, conflicts_with_all = ["cuda", "html"])]
    json: bool,
    /// Write one web page that shows the graphs, the streams, the arena and the kernels
    #[arg(long, value_name = "FILE", conflicts_with = "cuda")]
    html: Option<PathBuf>,
    /// Write each kernel's CUDA source into this folder
    #[arg(long, value_name = "DIR")]
    cuda: Option<PathBuf>,
}

fn arch(text: &str) -> Result<u32, &'static str> {
    text.strip_prefix("sm_").unwrap_or(text).parse().map_err(|_| "expected an architecture such as sm_90")
}

pub fn explain(args: &Args, out: &mut impl Write) -> Result<()> {
    let mut used = UsedFiles::default();
    args.html.iter().try_for_each(|path| used.writes_text("--html", path))?;
    let (graph, mut feed) = args.graph.load(&mut used)?;
    feed.assume_hints()?;
    let gpu = || Device::cuda(0).ok()?.target().cloned();
    let target = match args.arch {
        Some(arch) => Target::typical(arch)?,
        None => gpu().map_or_else(|| Target::typical(DEFAULT_ARCH), Ok)?,
    };
    let plan = symfuse::explain(&graph, &args.graph.options(), &target, &feed.sizes()?)?;

    if let Some(path) = &args.html {
        files::write_text(path, &symfuse::html(&plan))?;
        return Ok(writeln!(out, "{}", path.display())?);
    }
    let Some(folder) = &args.cuda else {
        let text = if args.json { printable_json(&serde_json::to_string_pretty(&plan)?) } else { plan.to_string() };
        return Ok(writeln!(out, "{}", text.trim_end())?);
    };
    fs::create_dir_all(folder).map_err(Error::io(folder))?;
    let mut written = String::new();
    let paths: Vec<_> = plan.sources.iter().map(|source| folder.join(format!("{}.cu", source.name))).collect();
    paths.iter().try_for_each(|path| used.writes("--cuda", path))?;
    for (source, path) in plan.sources.iter().zip(&paths) {
        files::write_text(path, &symfuse::translation_unit(source))?;
        written += &format!("{}\n", path.display());
    }
    Ok(out.write_all(written.as_bytes())?)
}
