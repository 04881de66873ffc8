//! What each stage is worth, and how well memory and streams are used.

use std::time::Instant;

use anyhow::Result;
use serde_json::{Map, json};
use symfuse::prelude::*;
use symfuse::{Explanation, Target};
use symfuse_models::workloads;
use symfuse_tests::peers::{self, Workload};

use crate::{Args, Contest, Switch, in_parallel, lent, report, rounded};

const ONE_STREAM: Switch = |options| options.streams = false;

const SWITCHES: [(&str, Switch); 5] = [
    ("default", |_| ()),
    ("no-rewrite", |options| options.rewrite = false),
    ("no-fuse", |options| options.fuse = false),
    ("no-reuse", |options| options.reuse_memory = false),
    ("no-streams", ONE_STREAM),
];

fn contest(device: &Device, workload: &Workload, switches: &[Switch]) -> Result<Contest> {
    Contest::new(device, || workloads::build(&workload.function, &workload.settings), switches)
}

pub fn switches(args: &Args, device: &Device) -> Result<()> {
    let chosen = ["mlp_train", "bert", "resnet"].map(|it| args.workload(it)).into_iter().collect::<Result<Vec<_>>>()?;
    let contests = in_parallel(&chosen, |workload| contest(device, workload, &SWITCHES.map(|(_, switch)| switch)))?;
    for (workload, contest) in chosen.iter().zip(contests) {
        let mut row = Map::from_iter([("workload".into(), json!(workload.name))]);
        for (((name, _), program), us) in SWITCHES.iter().zip(&contest.programs).zip(contest.times()?) {
            let plan = program.explain(&Sizes::new())?;
            row.insert(
                name.to_string(),
                json!({"us": us, "launches": plan.launches, "arena_mib": mib(plan.arena_bytes)}),
            );
        }
        row.insert("host_us".into(), json!(host_microseconds(&contest, 1)?));
        row.insert("host_us_when_idle".into(), json!(host_microseconds(&contest, 0)?));
        report(row.into());
    }
    Ok(())
}

/// The median time that the host takes to start a run, behind as many as are `queued`.
fn host_microseconds(Contest { programs, inputs }: &Contest, queued: usize) -> Result<f64> {
    let (program, mut times) = (&programs[0], Vec::new());
    let mut outputs = program.launch(lent(inputs))?;
    for _ in 0..51 {
        program.device().synchronize()?;
        (0..queued).try_for_each(|_| program.launch_into(lent(inputs), outputs.iter_mut()))?;
        let start = Instant::now();
        program.launch_into(lent(inputs), outputs.iter_mut())?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(rounded(times[times.len() / 2].as_secs_f64() * 1e6))
}

/// Eight chains of sixteen small layers, which share nothing.
fn chains() -> Result<Graph> {
    let g = Graph::new();
    for chain in 0..8 {
        let [x, w] = ["x", "w"].map(|name| g.input(format!("{name}{chain}"), F32, [64, 64]));
        g.output(chain.to_string(), (0..16).fold(x, |h, _| h.matmul(w).tanh().softmax(-1)));
    }
    Ok(g)
}

pub fn streams(args: &Args, device: &Device) -> Result<()> {
    let target = device.target().cloned().map_or_else(|| Target::typical(90), Ok)?;
    let compare = |name: &str, contest: &Contest| -> Result<()> {
        let (times, streams) = (contest.times()?, contest.programs[0].explain(&Sizes::new())?.streams);
        report(json!({"workload": name, "streams": streams, "us": times[0], "us_one_stream": times[1]}));
        Ok(())
    };
    compare("eight chains", &Contest::new(device, chains, &[|_| (), ONE_STREAM])?)?;
    // The other workloads have the same plan either way.
    let mut spread = plans(args, &target)?;
    spread.retain(|(_, plan)| plan.streams > 1);
    report(json!({"workloads_with_streams": Vec::from_iter(spread.iter().map(|(workload, _)| &workload.name))}));
    let contests = in_parallel(&spread, |(workload, _)| contest(device, workload, &[|_| (), ONE_STREAM]))?;
    spread.iter().zip(&contests).try_for_each(|((workload, _), contest)| compare(&workload.name, contest))
}

pub fn arenas(args: &Args) -> Result<()> {
    for (workload, plan) in plans(args, &Target::typical(90)?)?.into_iter().filter(|(_, plan)| plan.live_bytes > 0) {
        report(json!({
            "workload": workload.name,
            "arena_mib": mib(plan.arena_bytes),
            "percent_over_live": rounded(100.0 * (plan.arena_bytes as f64 / plan.live_bytes as f64 - 1.0)),
            "folded_mib": mib(plan.folded_bytes),
            "streams": plan.streams,
        }));
    }
    Ok(())
}

fn plans(args: &Args, target: &Target) -> Result<Vec<(Workload, Explanation)>> {
    let suite = args.suite()?;
    let plans = in_parallel(&suite, |workload| {
        let graph = workloads::build(&workload.function, &workload.settings)?;
        Ok(symfuse::explain(&graph, &peers::pinned(&graph)?, target, &Sizes::new())?)
    })?;
    Ok(suite.into_iter().zip(plans).collect())
}

fn mib(bytes: u64) -> f64 {
    rounded(bytes as f64 / f64::from(1 << 20))
}
