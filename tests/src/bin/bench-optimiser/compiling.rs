//! The cost of everything before NVRTC, each graph in a process of its own.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, fs};

use anyhow::{Result, ensure};
use serde_json::json;
use symfuse::Target;
use symfuse::prelude::*;
use symfuse_models::workloads;
use symfuse_tests::peers;

use crate::{Args, report, rounded};

/// GPT-2's layers, or `nodes`. The first comes twice, to see that both processes emit the same kernels.
const JOBS: [&str; 4] = ["12", "12", "120", "nodes"];

pub fn measure() -> Result<()> {
    for job in JOBS {
        let mut worker = Command::new(env::current_exe()?);
        let output = worker.args(["--worker", job]).args(env::args_os().skip(1)).stderr(Stdio::inherit()).output()?;
        ensure!(output.status.success(), "the worker ended with {}", output.status);
        report(serde_json::from_slice(&output.stdout)?);
    }
    Ok(())
}

/// Compiles the graph of `job`.
pub fn work(args: &Args, job: &str) -> Result<()> {
    let start = Instant::now();
    let (name, graph) = match job.parse::<u64>() {
        Ok(layers) => {
            let mut gpt2 = args.workload("gpt2_train")?;
            gpt2.settings.insert("layers".into(), json!(layers));
            (format!("gpt2_train, {layers} layers"), workloads::build(&gpt2.function, &gpt2.settings)?)
        }
        Err(_) => ("long chain".into(), long_chain(if args.small { 1_000 } else { 100_000 })),
    };
    let (building, options, start) = (start.elapsed(), peers::pinned(&graph)?, Instant::now());
    let plan = symfuse::explain(&graph, &options, &Target::typical(90)?, &Sizes::new())?;
    let seconds = (building + start.elapsed()).as_secs_f64();

    let mut digest = DefaultHasher::new();
    plan.sources.iter().for_each(|kernel| kernel.text.hash(&mut digest));
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).map(str::trim);
    let kernels = format!("{:016x}", digest.finish());
    report(
        json!({"graph": name, "s": rounded(seconds), "memory": peak, "launches": plan.launches, "kernels": kernels}),
    );
    Ok(())
}

/// Residual layers of ten core nodes each, a product and a reduction among them.
fn long_chain(nodes: usize) -> Graph {
    let g = Graph::new();
    let [x, w] = ["x", "w"].map(|name| g.input(name, F32, [64, 64]));
    let layer = |h, _| {
        let mixed = (Tensor::matmul(h, w) * 0.5 + x).tanh();
        (h + mixed - mixed.max_keepdims(-1)).sin()
    };
    g.output("y", (0..nodes / 10).fold(x, layer));
    g
}
