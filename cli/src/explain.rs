//! `symfuse explain`.

use std::fs;
use std::io::Write;
use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use symfuse::{Device, Error, Mesh, Target, files};

use crate::inputs::{GraphArgs, Loaded, named_size};
use crate::printable_json;
use crate::ranks::RankArgs;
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
    #[command(flatten)]
    ranks: RankArgs,
    /// Plan for ranks that divide batches along this size, of N rows in all
    #[arg(long, value_name = "SIZE=N", value_parser = named_size, requires = "gpus")]
    batch: Option<(String, u64)>,
    /// The gigabytes that a rank can send in a second, for the estimates [default: 300]
    #[arg(long, value_name = "GB/S", requires = "gpus")]
    link_speed: Option<NonZeroU32>,
}

pub fn arch(text: &str) -> Result<u32, &'static str> {
    text.strip_prefix("sm_").unwrap_or(text).parse().map_err(|_| "expected an architecture such as sm_90")
}

pub fn explain(args: &Args, out: &mut impl Write) -> Result<()> {
    let mut used = UsedFiles::default();
    args.html.iter().try_for_each(|path| used.writes_text("--html", path))?;
    let mut options = args.graph.options();
    args.ranks.apply(&mut options, args.batch.as_ref().map(|(size, _)| &**size))?;
    options.link_speed = args.link_speed.map_or(options.link_speed, NonZeroU32::get);
    let Loaded { graph, mut feed, options, .. } = args.graph.load(&options, args.ranks.count(), &mut used)?;
    if let Some((size, rows)) = &args.batch {
        let ranks = options.mesh.extent(Mesh::DATA) as u64;
        ensure!(rows.is_multiple_of(ranks), "a batch of {rows} cannot be divided among {ranks} ranks");
        feed.set_size(size, rows / ranks);
    }
    feed.assume_hints()?;
    let gpu = || Device::cuda(0).ok()?.target().cloned();
    let target = match args.arch {
        Some(arch) => Target::typical(arch)?,
        None => gpu().map_or_else(|| Target::typical(DEFAULT_ARCH), Ok)?,
    };
    let plan = symfuse::explain(&graph, &options, &target, &feed.sizes()?)?;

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
