//! `symfuse run`.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use symfuse::{Device, Feed, Target, Value, World, files};

use crate::IS_QUIET;
use crate::data::DataArgs;
use crate::device::describe;
use crate::explain::DEFAULT_ARCH;
use crate::inputs::{GraphArgs, Loaded};
use crate::ranks::RankArgs;
use crate::train::TrainArgs;
use crate::used_files::UsedFiles;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    graph: GraphArgs,
    #[command(flatten)]
    data: DataArgs,
    /// cuda, cuda:N, emulated or cpu [default: the first GPU, or else cpu]
    #[arg(long)]
    device: Option<String>,
    /// Write the outputs to a .safetensors or .npz file, or a single output to an .npy file
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Time the kernels that could be used, and use the quickest. The choice is remembered
    #[arg(long)]
    tune: bool,
    #[command(flatten)]
    train: TrainArgs,
    #[command(flatten)]
    ranks: RankArgs,
}

/// `again` is the command line that starts this process.
pub fn run(args: &Args, again: &[OsString], out: &mut impl Write) -> Result<()> {
    if args.ranks.count() == 1 {
        return run_rank(args, None, out);
    }
    args.ranks.launch(args.device.as_deref(), again, |world, device| {
        IS_QUIET.set(world.rank() > 0);
        match world.rank() {
            0 => run_rank(args, Some((world, device)), &mut io::stdout()),
            _ => run_rank(args, Some((world, device)), &mut io::sink()),
        }
    })
}

/// Only the first rank writes files.
fn run_rank(args: &Args, rank: Option<(&World, Device)>, out: &mut impl Write) -> Result<()> {
    let (world, device) = rank.unzip();
    let mut used = UsedFiles::default();
    args.out.iter().try_for_each(|path| used.writes("--out", path))?;
    let checkpoint = args.train.open(&mut used)?;
    let resumed = args.train.resume.as_deref().zip(checkpoint.as_ref());
    let mut options = args.graph.options();
    args.ranks.apply(&mut options, args.train.batch_size())?;
    let Loaded { graph, mut feed, options, drawn } =
        args.graph.load_with(&args.data, resumed, &options, args.ranks.count(), &mut used)?;
    ensure!(
        options.ranks_are_replicas() || !args.train.saves(),
        "on the mesh {} the ranks may have different variables, which --save cannot keep in one file\n  help: save each rank's from Rust",
        options.mesh
    );
    args.out.iter().try_for_each(|path| check_out(path, &feed))?;
    drawn.iter().try_for_each(|drawn| args.train.refuse_saving(drawn))?;
    let mut report = Vec::from_iter(drawn.map(|drawn| format!("inputs: {drawn}")));
    let built = args.graph.built()?;
    // The best GPU is one that NVRTC knows, which a built program does not need.
    let best = || built.and_then(|_| Device::cuda(0).ok()).map_or_else(Device::best, Ok);
    let device = device.map_or_else(|| args.device.as_deref().map_or_else(best, str::parse), Ok)?;

    let start = Instant::now();
    let mut program = match (built, world) {
        (Some(built), _) => built.without_weights(&device)?,
        (None, Some(world)) => world.compile(&device, &graph, &options)?,
        (None, None) => device.compile_with(&graph, &options)?,
    };
    let mut compiling = start.elapsed();
    let mut training = args.train.start(
        checkpoint,
        &mut feed,
        &mut program,
        args.data.seed,
        world.map(|world| (world, &options.mesh)),
    )?;
    let inputs = feed.load(&mut program)?;
    let sizes = feed.sizes()?;
    let start = Instant::now();
    if args.tune {
        program.tune_at(&sizes, inputs.iter().map(|(name, array)| (name, array)), |_| ())?;
    }
    // Only the run can tell what to plan for if sizes depend on the data.
    let can_plan = !feed.has_measured_sizes();
    if can_plan {
        program.prepare(&sizes)?;
    }
    if can_plan && args.device.is_none() && device == Device::cpu() {
        let plan = symfuse::explain(&graph, &options, &Target::typical(DEFAULT_ARCH)?, &sizes)?;
        report
            .push(format!("device: cpu, since no GPU was found: the plan for sm_{DEFAULT_ARCH} was made but not run"));
        report.push(format!(
            "plan: launches {}, kernels {}, streams {}, arena bytes {}, flops {}",
            plan.launches, plan.kernels, plan.streams, plan.arena_bytes, plan.flops
        ));
    } else {
        report.push(format!("device: {}", describe(&device)));
    }
    report.extend(world.map(|_| format!("mesh: {}", options.mesh)));
    compiling += start.elapsed();

    // A closed pipe must not cost the files, so it is heeded only once they are written.
    let reported = report.iter().try_for_each(|line| writeln!(out, "{line}"));
    let start = Instant::now();
    let outputs = training.run(&program, &sizes, &inputs, out)?;
    let running = start.elapsed();

    if let Some(path) = args.out.as_ref().filter(|_| world.is_none_or(|world| world.rank() == 0)) {
        files::write(path, outputs.iter())?;
    }
    reported?;
    for (name, array) in outputs.iter() {
        writeln!(out, "\n{}: {}\n{array}", symfuse::printable(name), Value::from(array))?;
    }
    Ok(writeln!(out, "\ncompiled in {compiling:.1?}, ran in {running:.1?}")?)
}

/// Finds out now whether the outputs of the last step can be written to `path`.
fn check_out(path: &Path, feed: &Feed) -> Result<()> {
    let is_known =
        |extension: &OsStr| ["safetensors", "npz", "npy"].iter().any(|it| extension.eq_ignore_ascii_case(it));
    ensure!(
        path.extension().is_none_or(is_known),
        "{}: --out does not write that format\n  help: end the name in .safetensors, .npz or .npy",
        path.display()
    );
    Ok(files::check_destination(path, feed.output_names())?)
}
