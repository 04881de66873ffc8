//! The benchmark's workloads, against PyTorch's answers at small sizes.

use anyhow::{Context, Result, ensure};
use symfuse::{Feed, Graph, Options, Target};
use symfuse_models::workloads;

use crate::peers::{self, Answers, pinned};
use crate::suite::{Runner, Suite, assemble};

const ONE_LAUNCH: [&str; 3] = ["bias_gelu_residual", "add_rmsnorm", "rope_transpose"];

pub fn cases(s: &mut Suite) {
    for function in workloads::functions() {
        s.add(function, move |runner| small(runner, function, false));
        s.add(format!("{function}_pinned"), move |runner| small(runner, function, true));
        s.add(format!("{function}_at_full_size"), move |_| full(function)).too_large_for(&["cpu", "emulated", "cuda"]);
    }
    s.add("gpt2_train_holds_no_whole_logits", |_| logits_are_in_pieces()).too_large_for(&["cpu", "emulated", "cuda"]);
    s.add("gpt2_train_sends_its_gradients_early", |_| gradients_are_sent_early()).too_large_for(&["cpu", "emulated", "cuda"]);
}

fn expect_launches(function: &str, graph: &Graph, options: &Options) -> Result<()> {
    if ONE_LAUNCH.contains(&function) {
        let plan = symfuse::explain(graph, options, &Target::typical(90)?, &options.pinned)?;
        ensure!(plan.launches == 1, "expected one launch:\n{plan}");
    }
    Ok(())
}

fn small(runner: &Runner, function: &str, pin: bool) -> Result<()> {
    let workload = peers::suite("small")?.into_iter().find(|workload| workload.name == function);
    let graph = workloads::build(function, &workload.context("the suite has no such function")?.settings)?;
    let options = if pin { pinned(&graph)? } else { Options::default() };
    expect_launches(function, &graph, &options)?;
    let Runner::Device(device) = runner else { return assemble(&graph, &options, &options.pinned) };

    let answers = Answers::read(&crate::folder("tests/peers").join("small").join(function))?;
    let mut feed = Feed::new(&graph)?;
    answers.supply(&mut feed)?;
    let mut program = device.compile_with(&graph, &options)?;
    let outputs = feed.run(&mut program)?;
    answers.judge(&program, &outputs.into_iter().collect())
}

/// Assembles the kernels that `bench` will time, whose arena must be within 10% of what is live.
fn full(function: &str) -> Result<()> {
    for workload in peers::suite("full")?.iter().filter(|workload| workload.function == function) {
        let graph = workloads::build(function, &workload.settings)?;
        let options = pinned(&graph)?;
        expect_launches(function, &graph, &options)?;
        let plan = symfuse::explain(&graph, &options, &Target::typical(90)?, &options.pinned)?;
        ensure!(plan.arena_bytes <= plan.live_bytes * 11 / 10, "{} bytes are live:\n{plan}", plan.live_bytes);
        assemble(&graph, &options, &options.pinned)?;
    }
    Ok(())
}

fn full_gpt2_train() -> Result<Graph> {
    let workload = peers::suite("full")?.into_iter().find(|it| it.name == "gpt2_train").context("the suite has no such workload")?;
    workloads::build(&workload.function, &workload.settings)
}

fn logits_are_in_pieces() -> Result<()> {
    let graph = full_gpt2_train()?;
    let options = pinned(&graph)?;
    let plan = symfuse::explain(&graph, &options, &Target::typical(90)?, &options.pinned)?;
    ensure!(plan.arena_bytes < 3400 << 20, "the arena has {} MiB", plan.arena_bytes >> 20);
    Ok(())
}

fn gradients_are_sent_early() -> Result<()> {
    let graph = full_gpt2_train()?;
    let mut options = pinned(&graph)?;
    (options.data_parallel, options.mesh) = (Some("batch".into()), [("data", 8)].into());
    let plan = symfuse::explain(&graph, &options, &Target::typical(90)?, &options.pinned)?;
    let communication = plan.communication.context("nothing is sent")?;
    ensure!(communication.sent_before_backward_ends >= Some(0.8) && communication.collectives.len() < 60, "{communication}");
    Ok(())
}
