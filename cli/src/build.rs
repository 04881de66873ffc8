//! `symfuse build`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use symfuse::{Build, Device, Feed, files};

use crate::data::DataArgs;
use crate::explain::{DEFAULT_ARCH, arch};
use crate::inputs::GraphArgs;
use crate::used_files::UsedFiles;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    graph: GraphArgs,
    #[command(flatten)]
    data: DataArgs,
    /// The architectures to build for, such as sm_80,sm_90 [default: sm_90, unless a device is named]
    #[arg(long, value_parser = arch, value_delimiter = ',')]
    arch: Vec<u32>,
    /// Build for this very device too: cuda, cuda:N or emulated
    #[arg(long)]
    device: Option<String>,
    /// Time the kernels on that device at the greatest sizes, and keep the quickest for those
    #[arg(long, requires = "device")]
    tune: bool,
    /// The values of a size, as in batch=1..64, which includes both, or length=128,256,512
    #[arg(long = "bound", value_name = "NAME=VALUES", value_parser = bound)]
    bounds: Vec<Bound>,
    /// The file to write. The weights go beside it, as .safetensors
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

#[derive(Clone)]
struct Bound {
    name: String,
    ranges: Vec<[u64; 2]>,
}

fn bound(text: &str) -> Result<Bound, &'static str> {
    let range = |text: &str| {
        let (first, last) = text.split_once("..").unwrap_or((text, text));
        Some([first.trim().parse().ok()?, last.trim_start_matches('=').trim().parse().ok()?])
    };
    let parsed = text.split_once('=').and_then(|(name, values)| {
        Some(Bound { name: name.into(), ranges: values.split(',').map(range).collect::<Option<_>>()? })
    });
    parsed.ok_or("expected a name and its values, as in batch=1..64 or length=128,256")
}

pub fn build(args: &Args, out: &mut impl Write) -> Result<()> {
    let is_graph = |it: &std::ffi::OsStr| it.eq_ignore_ascii_case("ron") || it.eq_ignore_ascii_case("onnx");
    ensure!(
        !args.out.extension().is_some_and(is_graph),
        "{}: a built program is no graph\n  help: end the name in .symfuse",
        args.out.display()
    );
    let mut used = UsedFiles::default();
    used.writes("--out", &args.out)?;
    files::check_writable(&args.out)?;
    let mut data = args.data.read(&mut used)?;
    let (graph, weights) = args.graph.read(&mut data, &mut used)?;
    let mut options = args.graph.options();
    options.pinned = args.graph.graph_sizes()?;

    let mut feed = Feed::new(&graph)?;
    data.add_weights(args.graph.path().into(), weights);
    data.supply(&graph, &mut feed)?;
    if !args.data.partial_weights {
        feed.check_offers(&[symfuse::Role::Weight, symfuse::Role::Variable])?;
    }
    let weights = feed.stored();

    let values = |bound: &Bound| bound.ranges.clone().into_iter().flat_map(|[first, last]| first..=last);
    let mut build = Build::new(&graph, &options, args.bounds.iter().map(|bound| (&bound.name, values(bound))))?;
    let usual = (args.arch.is_empty() && args.device.is_none()).then_some(&DEFAULT_ARCH);
    build = args.arch.iter().chain(usual).try_fold(build, |build, &arch| build.arch(arch))?;
    if let Some(device) = args.device.as_deref().map(str::parse::<Device>).transpose()? {
        build = if args.tune {
            let greatest = args.bounds.iter().filter_map(|bound| Some((&bound.name, values(bound).max()?)));
            for (name, value) in greatest.chain(options.pinned.iter().map(|(name, &value)| (name, value))) {
                feed.set_size(name, value);
            }
            feed.randomize(args.data.seed)?;
            build.tuned(&device, &feed)?
        } else {
            build.device(&device)?
        };
    }
    build.write(&args.out, &weights)?;
    let beside = (!weights.is_empty()).then(|| args.out.with_extension("safetensors"));
    Ok([&args.out].into_iter().chain(&beside).try_for_each(|path| writeln!(out, "{}", path.display()))?)
}
