//! Optimisers, initialisers and checkpoints. The table of operations has the optimisers' values.

use anyhow::{Result, ensure};
use symfuse::files::{self, Checkpoint};
use symfuse::prelude::*;

use crate::suite::{Runner, Suite};

type Test = fn(&Device) -> Result<()>;

pub fn cases(s: &mut Suite) {
    let on_cpu_only: &[&str] = &["emulated", "cuda", "assemble"];
    let tests: [(&str, Test, &[&str]); 9] = [
        ("resumes_bit_for_bit", resumes, &["assemble"]),
        ("small_steps_of_a_half_add_up", small_steps, &["assemble"]),
        ("a_master_copy_follows_its_variable", master_copies, &["assemble"]),
        ("trains_what_is_free_and_reached", trains_what_is_free, on_cpu_only),
        ("a_file_may_update_after_its_optimiser", in_any_order, on_cpu_only),
        ("a_refused_checkpoint_lists_all_and_changes_nothing", refuses_checkpoints, on_cpu_only),
        ("a_newer_checkpoint_is_refused", refuses_newer_formats, on_cpu_only),
        ("initialisers_have_their_deviations", initialisers, on_cpu_only),
        ("mistakes_are_named", mistakes, on_cpu_only),
    ];
    for (name, test, skipped) in tests {
        s.add(name, move |runner| if let Runner::Device(device) = runner { test(device) } else { Ok(()) })
            .too_large_for(skipped);
    }
}

fn steps(program: &Program, count: usize) -> Result<()> {
    Ok((0..count).try_for_each(|_| program.run(NO_INPUTS).map(drop))?)
}

/// An embedding, whose gradient is a scatter that adds, with random rows and a bias in halves.
fn resumes(device: &Device) -> Result<()> {
    let g = Graph::new();
    let table = g.variable("table", F32, [5, 8]).init(Init::xavier_normal());
    let bias = g.variable("bias", BF16, [8]).init(Init::Ones);
    let rows = table.take(g.integers(I64, [300], 0, 5), 0) + bias.cast(F32);
    Optimizer::adam_w(0.05).clip_norm(1.0).minimize(rows.dropout(0.5).square().mean(..));
    let mut options = Options::default();
    options.deterministic = true;

    let folder = tempfile::tempdir()?;
    let (path, whole) = (folder.path().join("half.safetensors"), device.compile_with(&g, &options)?);
    steps(&whole, 3)?;
    whole.save(&path)?;
    steps(&whole, 3)?;
    let mut resumed = device.compile_with(&g, &options)?;
    resumed.load(&path)?;
    ensure!(resumed.get("bias")? != whole.get("bias")?);
    steps(&resumed, 3)?;
    ensure!(resumed.checkpoint()? == whole.checkpoint()?);
    ensure!(resumed.get("adam.steps.bias")? == 6i64.into() && resumed.get("adam.m.bias")?.dtype() == F32);
    Ok(())
}

/// Each step is a sixteenth of the distance between two halves, or less.
fn small_steps(device: &Device) -> Result<()> {
    let (g, rate) = (Graph::new(), 0.5f64.powi(15));
    let all = [
        Optimizer::sgd(rate),
        Optimizer::rms_prop(rate).alpha(0.0),
        Optimizer::adam(rate),
        Optimizer::adam_w(rate).weight_decay(0.0),
    ];
    for (at, optimizer) in all.into_iter().enumerate() {
        let variables = [F16, BF16].map(|dtype| g.variable(format!("{dtype}.{at}"), dtype, ()).init(Init::Ones));
        optimizer.minimize(variables[0].cast(F32) + variables[1].cast(F32));
    }
    let program = device.compile(&g)?;
    steps(&program, 128)?;
    for name in (0..4).flat_map(|at| [F16, BF16].map(|dtype| format!("{dtype}.{at}"))) {
        ensure!(program.get(&name)?.cast(F32)? == (255f32 / 256.0).into(), "{name} is {}", program.get(&name)?);
    }
    Ok(())
}

fn master_copies(device: &Device) -> Result<()> {
    let (g, rate) = (Graph::new(), 0.5f32.powi(12));
    Optimizer::sgd(f64::from(rate)).minimize(g.variable("w", BF16, ()).init(Init::Ones).cast(F32));
    let mut program = device.compile(&g)?;
    let after_a_step = |program: &Program| steps(program, 1).and_then(|()| Ok(program.get("symfuse.master.w")?));
    ensure!(after_a_step(&program)? == (1.0 - rate).into());

    let mut without = program.checkpoint()?;
    without.tensors.remove("symfuse.master.w");
    program.restore(&without)?;
    ensure!(after_a_step(&program)? == (1.0 - rate).into());

    program.set("w", &Array::from(4f32).cast(BF16)?)?;
    ensure!(after_a_step(&program)? == (4.0 - rate).into());
    Ok(())
}

fn trains_what_is_free(device: &Device) -> Result<()> {
    let g = Graph::new();
    let names = ["direct", "looped", "stopped", "updated", "unused", "other"];
    let [direct, looped, stopped, updated, unused, other] = names.map(|name| g.variable(name, F32, ()).init(Init::Ones));
    g.update(updated, updated + 1.0);
    let [twice] = g.repeat(2, |step| {
        let sum = step.carry(g.zeros(F32, ()));
        step.next(sum, sum + looped);
        [step.last(sum)]
    });
    g.output("unused", unused);
    Optimizer::sgd(0.25).weight_decay(1.0).minimize(direct + twice + (stopped * 2.0).stop_gradient() + updated);
    Optimizer::sgd(0.5).momentum(0.5).apply(&g, [other], [updated]);

    let program = device.compile(&g)?;
    steps(&program, 1)?;
    for (name, expected) in names.into_iter().zip([0.5f32, 0.25, 1.0, 2.0, 1.0, 0.5]) {
        ensure!(program.get(name)? == expected.into(), "{name} is {}", program.get(name)?);
    }
    Ok(())
}

fn in_any_order(device: &Device) -> Result<()> {
    let text = r#"(format: 1, outputs: [], nodes: {
        "step": Sgd("loss", 0.5), "loss": Mul("w", "count"), "w": Variable(F32, [], 1), "count": Variable(F32, [], 3),
        "next": Add("count", 1), "tick": Update("count", "next"),
    })"#;
    let program = device.compile(&Graph::from_ron(text, "order.ron")?)?;
    steps(&program, 1)?;
    ensure!([program.get("w")?, program.get("count")?] == [-0.5f32, 4.0].map(Array::from));
    Ok(())
}

fn refuses_checkpoints(device: &Device) -> Result<()> {
    let g = Graph::new();
    for name in ["fits", "absent", "long", "integers"] {
        g.output(name, g.variable(name, F32, [2]).init(Init::Zeros));
    }
    for name in ["sized", "clashing"] {
        g.output(name, g.variable(name, F32, [g.size("n")]).init(Init::Zeros));
    }
    let mut program = device.compile(&g)?;

    let ones = |count: usize| Array::from(vec![1f32; count]);
    let given = [("fits", 2), ("long", 3), ("sized", 4), ("clashing", 5), ("spare", 1)];
    let mut checkpoint = Checkpoint::default();
    checkpoint.tensors.extend(given.map(|(name, count)| (name.to_owned(), ones(count))));
    checkpoint.tensors.insert("integers".into(), vec![1, 2].into());
    let error = program.restore(&checkpoint).err().map(|error| error.to_string()).unwrap_or_default();
    let listed: Vec<_> = error.lines().filter_map(|line| line.split('"').nth(1)).collect();
    ensure!(listed == ["absent", "long", "integers", "clashing"], "{error}");
    ensure!(program.get("fits")? == vec![0f32; 2].into());
    Ok(())
}

fn refuses_newer_formats(_: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("by_hand.safetensors");
    let read = |format: u32| -> Result<Checkpoint> {
        let metadata = format!(r#"{{"format":{format},"notes":{{"steps":"7"}}}}"#);
        let tensor = r#""w":{"dtype":"U8","shape":[],"data_offsets":[0,1]}"#;
        let header = format!(r#"{{"__metadata__":{{"symfuse.checkpoint":{metadata:?}}},{tensor}}}"#);
        let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[9]].concat();
        std::fs::write(&path, bytes)?;
        Ok(Checkpoint::read(&path)?)
    };
    ensure!(read(2).is_err_and(|error| error.to_string().contains("it has format 2")));
    let current = read(1)?;
    ensure!(current.notes["steps"] == "7" && current.tensors == files::read(&path)?);
    Ok(())
}

fn initialisers(_: &Device) -> Result<()> {
    let (xavier, kaiming) = ((2.0f64 / (160.0 + 640.0)).sqrt(), (2.0f64 / 160.0).sqrt());
    for (init, deviation, is_uniform) in [
        (Init::xavier_normal(), xavier, false),
        (Init::xavier_uniform(), xavier, true),
        (Init::kaiming_normal(), kaiming, false),
        (Init::KaimingUniform { gain: 1.0, seed: 5 }, kaiming / 2f64.sqrt(), true),
    ] {
        let values = init.generate("w", F64, &[64, 16, 2, 5])?.to_vec::<f64>()?;
        let found = (values.iter().map(|x| x * x).sum::<f64>() / values.len() as f64).sqrt();
        ensure!((found / deviation - 1.0).abs() < 0.03, "{init:?} has the deviation {found}");
        ensure!(values.iter().all(|x| x.abs() < 1.74 * deviation) == is_uniform, "{init:?}");
    }
    Ok(())
}

fn mistakes(_: &Device) -> Result<()> {
    type Mistake = fn(Tensor<'_>);
    let mistakes: [(Mistake, &str); 9] = [
        (|w| Optimizer::adam(0.1).momentum(0.9).minimize(w.sum(..)), "Adam has no `momentum`"),
        (|w| Optimizer::adam(0.1).betas(0.9, 1.0).minimize(w.sum(..)), "`beta2` cannot be 1"),
        (|w| Optimizer::sgd(-0.1).minimize(w.sum(..)), "`rate` cannot be -0.1"),
        (|w| Optimizer::sgd(w).minimize(w.sum(..)), "must be a scalar"),
        (|w| Optimizer::sgd(0.1).clip_norm(0.0).minimize(w.sum(..)), "cannot clip"),
        (|w| Optimizer::sgd(0.1).minimize(w.stop_gradient().sum(..)), "nothing to train"),
        (|w| Optimizer::sgd(0.1).variables([w * 2.0]).minimize(w.sum(..)), "cannot train"),
        (|w| Optimizer::sgd(0.1).apply(w.graph(), [w], [w.sum(..)]), "the gradient of"),
        (|w| _ = w.init(Init::kaiming_normal()), "[outputs, inputs, kernel..]"),
    ];
    for (mistake, said) in mistakes {
        let g = Graph::new();
        mistake(g.variable("w", F32, [3]));
        ensure!(g.check().is_err_and(|error| error.to_string().contains(said)), "{said}: {:?}", g.check());
    }
    Ok(())
}
