//! `symfuse convert`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use symfuse::files;

use crate::data::DataArgs;
use crate::inputs::GraphArgs;
use crate::used_files::UsedFiles;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    graph: GraphArgs,
    #[command(flatten)]
    data: DataArgs,
    /// The .ron file to write. The weights go beside it, as .safetensors
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

pub fn convert(args: &Args, out: &mut impl Write) -> Result<()> {
    let is_ron = args.out.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("ron"));
    ensure!(is_ron, "{}: the graph is written as RON, so give it the extension .ron", args.out.display());
    let mut used = UsedFiles::default();
    used.writes_text("--out", &args.out)?;
    let mut data = args.data.read(&mut used)?;
    let (graph, weights) = args.graph.read(&mut data, &mut used)?;
    data.check_frozen(&graph)?;
    let beside = (!weights.is_empty()).then(|| args.out.with_extension("safetensors"));
    beside.iter().try_for_each(|path| used.writes("the weights file beside --out", path))?;
    files::save_graph(&args.out, &graph, &weights)?;
    Ok([&args.out].into_iter().chain(&beside).try_for_each(|path| writeln!(out, "{}", path.display()))?)
}
