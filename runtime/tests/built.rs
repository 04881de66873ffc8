//! Programs that are built ahead of time.

use std::fs;
use std::path::Path;

use symfuse::files::Tensors;
use symfuse::prelude::*;
use symfuse::{Build, Built, Feed, Result};

fn load(path: &Path, device: &Device) -> Result<Program> {
    // SAFETY: the test wrote the file.
    unsafe { Built::open(path)? }.load(device)
}

/// Two matmuls that are merged when the weights are folded, a constant, a reduction, a concat and a gather.
fn model() -> Result<(Graph, Tensors)> {
    let g = Graph::new();
    let x = g.input("x", F32, (g.size("batch"), g.size("length"), 8));
    let [q, k] = ["q", "k"].map(|name| x.linear(g.weight(name, F32, [8, 8]), None));
    let mixed = q.matmul(k.t()).softmax(-1).matmul(x) + g.constant(Vec::from_iter((0..8).map(|at| at as f32)));
    g.output("y", g.concat([mixed, x.tanh()], 1));
    g.output("picked", x.sum(1).take(g.input("index", I64, [1]).default(0), 1));
    let matrix = |first: usize| Array::new([8, 8], Vec::from_iter((first..first + 64).map(|at| (at as f32).sin())));
    Ok((g, [("q".into(), matrix(0)?), ("k".into(), matrix(64)?)].into()))
}

fn inputs(batch: usize, length: usize) -> Result<Array> {
    Ok(Array::new([batch, length, 8], Vec::from_iter((0..batch * length * 8).map(|at| (at as f32).cos())))?)
}

#[test]
fn every_size_within_the_bounds_gives_the_bits_of_the_compiled_graph() -> Result<()> {
    let (folder, device, (g, weights)) = (tempfile::tempdir().unwrap(), Device::emulated()?, model()?);
    let path = folder.path().join("model.symfuse");
    Build::new(&g, &Options::default(), [("batch", 0..=3), ("length", 1..=5)])?
        .device(&device)?
        .write(&path, &weights)?;
    let (built, mut compiled) = (load(&path, &device)?, device.compile(&g)?);
    weights.iter().try_for_each(|(name, array)| compiled.set(name, array))?;
    for (batch, length) in (0..=3).flat_map(|batch| (1..=5).map(move |length| (batch, length))) {
        let x = inputs(batch, length)?;
        let [ours, theirs] = [built.run([("x", &x)])?, compiled.run([("x", &x)])?];
        assert!(ours.iter().eq(theirs.iter()), "at {batch} by {length}");
    }

    let outside = built.run([("x", &inputs(4, 2)?)]).unwrap_err().to_string();
    assert!(outside.contains("\"batch\" is 4, but the program was built for 0 to 3"), "{outside}");
    let fault = built.run([("x", &inputs(1, 2)?), ("index", &Array::from([8i64]))]).unwrap_err().to_string();
    assert!(fault.contains("built.rs:"), "{fault}");
    // Where it has no code, its graph serves any size.
    assert_eq!(load(&path, &Device::cpu())?.run([("x", &inputs(4, 2)?)])?["y"].shape(), [4, 4, 8]);
    Ok(())
}

#[test]
fn loops_variables_and_measured_sizes_are_built_too() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F32, [g.size("n")]);
    let total = g.variable("total", F32, ()).init(Init::Zeros);
    let kept = x.compress(x.gt(0), 0);
    let [sorted] = g.repeat(Loop::times(g.size("n")), |step| {
        let state = step.carry(kept);
        step.next(state, (state * 2.0).sort(0));
        [step.last(state)]
    });
    g.update(total, total + sorted.sum(0));
    g.output("sorted", sorted);

    let (folder, device) = (tempfile::tempdir().unwrap(), Device::emulated()?);
    let path = folder.path().join("model");
    let bounds = [("n".into(), 2..=3), (kept.dim(0).to_string(), 1..=2)];
    Build::new(&g, &Options::default(), bounds)?.tuned(&device, &feed(&g)?)?.write(&path, &Tensors::new())?;
    let built = load(&path, &device)?;
    assert_eq!(built.run([("x", &Array::from([3f32, 1.0, -1.0]))])?["sorted"], Array::from([8f32, 24.0]));
    assert_eq!(built.run([("x", &Array::from([5f32, -1.0]))])?["sorted"], Array::from([20f32]));
    assert_eq!(built.get("total")?.item::<f32>()?, 52.0);
    Ok(())
}

fn feed(g: &Graph) -> Result<Feed> {
    let mut feed = Feed::new(g)?;
    feed.set("x", Array::from([3f32, 1.0, -1.0])).map(|()| feed)
}

#[test]
fn mistakes_and_damage_are_named() -> Result<()> {
    let (folder, (g, weights)) = (tempfile::tempdir().unwrap(), model()?);
    let refusal = |bounds: &[(&str, u64)]| {
        let listed = bounds.iter().map(|&(name, most)| (name, 1..=most));
        Build::new(&g, &Options::default(), listed).unwrap_err().to_string()
    };
    assert!(refusal(&[("batch", 2)]).contains("\"length\" has no bound"));
    assert!(refusal(&[("batch", 2), ("width", 2)]).contains("no size \"width\""));
    assert!(refusal(&[("batch", u64::MAX)]).contains("combinations"));

    let path = folder.path().join("model.symfuse");
    let build = Build::new(&g, &Options::default(), [("batch", [3]), ("length", [5])])?;
    build.device(&Device::emulated()?)?.write(&path, &weights)?;
    let whole = fs::read(&path).unwrap();
    let opened = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        load(&path, &Device::cpu()).unwrap_err().to_string()
    };
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    assert!(opened(&flipped).contains("damaged") && opened(&whole[..whole.len() - 1]).contains("cut short"));
    let mut newer = whole.clone();
    newer[whole.windows(9).position(|it| it == b"built\":\"1").unwrap() + 8] = b'2';
    assert!(opened(&newer).contains("upgrade symfuse"));
    assert!(symfuse::files::load_graph(&path).unwrap_err().to_string().contains("built program"));
    Ok(())
}
