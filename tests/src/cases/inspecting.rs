//! Profiles: their times, their counts, and the lines that they blame.

use anyhow::Result;
use symfuse::prelude::*;
use symfuse::{Bound, Feed, Profile, Target};

use crate::suite::Suite;

pub fn cases(s: &mut Suite) {
    s.program("a_profile_blames_lines_and_spares_the_variables", training, profiled).too_large_for(&["cpu", "assemble"]);
    s.add("each_kind_of_product_has_its_own_peak", |_| peaks()).too_large_for(&["emulated", "cuda", "assemble"]);
    s.program("a_profile_counts_only_the_bytes_that_are_touched", look_ups, counted).too_large_for(&["cpu", "assemble"]);
}

const PRODUCT_LINE: u32 = line!() + 3;
fn training(g: &Graph) {
    let (x, w) = (g.input("x", F32, [256, 192]), g.variable("w", F32, [128, 192]).init(Init::Full(0.01)));
    let y = x.matmul(w.t());
    let loss = y.tanh().sum([0, 1]);
    g.output("loss", loss);
    g.update(w, w - 0.001 * loss.grad(w));
}

fn profile(device: &Device, g: &Graph) -> Result<(Program, Profile)> {
    let (mut feed, mut program) = (Feed::new(g)?, device.compile(g)?);
    feed.randomize(0)?;
    let inputs = feed.load(&mut program)?;
    let profile = program.profile(inputs.iter().map(|(name, array)| (name, array)))?;
    Ok((program, profile))
}

fn profiled(device: &Device, g: &Graph) -> Result<()> {
    let (mut program, profile) = profile(device, g)?;
    assert_eq!(profile.timings.len(), profile.plan.steps.len());
    assert!(profile.timings.is_sorted_by(|a, b| a.microseconds >= b.microseconds));
    assert!(profile.microseconds > 0.0 && profile.timings[0].microseconds > 0.0, "{profile}");
    for gradient in [false, true] {
        let is_product = |it: &symfuse::Origin| it.location.line == PRODUCT_LINE && it.gradient == gradient;
        let mut products = profile.timings.iter().filter(|timing| timing.flops >= 2 * 256 * 192 * 128);
        assert!(products.any(|it| is_product(&it.operations[0])), "{profile}");
    }

    let target = device.target().expect("only cpu has none");
    for timing in &profile.timings {
        let (moving, computing) = (timing.bytes as f64 / target.bandwidth, timing.flops as f64 / target.flops);
        // The tensor cores take a matmul of this size on some GPUs, and have a peak of their own.
        let is_matmul = timing.operations.iter().any(|it| it.op == "matmul");
        let least = if is_matmul { moving } else { moving.max(computing) };
        let expected = 1e6 * least - 1e-9..1e6 * moving.max(computing) + 1e-9;
        assert!(expected.contains(&timing.roofline_microseconds), "{timing:?}");
        assert_eq!(timing.bound == Bound::Memory, timing.roofline_microseconds < 1e6 * moving + 1e-9, "{timing:?}");
    }

    let trace: serde_json::Value = serde_json::from_str(&profile.trace())?;
    let slices = trace["traceEvents"].as_array().into_iter().flatten().filter(|event| event["ph"] == "X");
    let traced: f64 = slices.filter_map(|slice| slice["dur"].as_f64()).sum();
    assert!((traced - profile.timings.iter().map(|timing| timing.microseconds).sum::<f64>()).abs() < 0.01);

    let (x, w) = (Array::new([256, 192], vec![0.1f32; 256 * 192])?, Array::new([128, 192], vec![0.02f32; 128 * 192])?);
    program.set("w", &w)?;
    program.profile([("x", &x)])?;
    assert_eq!(program.get("w")?, w);
    Ok(())
}

/// Reads 4 rows of a large table and writes them into a cache, at a position that soon runs off its end.
fn look_ups(g: &Graph) {
    let rows = g.input("table", F32, [5000, 8]).embedding(g.input("ids", I64, [4]));
    let (cache, at) = (g.variable("cache", F32, [3000, 8]).init(Init::Zeros), g.variable("at", I64, ()).init(Init::Zeros));
    g.update(cache, cache.write_slice(0, at, rows));
    g.update(at, at + 2000);
}

fn counted(device: &Device, g: &Graph) -> Result<()> {
    let (_, profile) = profile(device, g)?;
    let bytes: u64 = profile.timings.iter().map(|timing| timing.bytes).sum();
    assert!((256..1024).contains(&bytes), "{profile}");
    Ok(device.synchronize()?)
}

/// An H100's rates by its data sheet, at which the roofline must be within a tenth.
fn peaks() -> Result<()> {
    for (dtype, tf32, teraflops) in [(BF16, false, 989.0), (F32, true, 495.0), (F32, false, 989.0 / 6.0), (F64, false, 67.0)] {
        let (g, mut options) = (Graph::new(), Options::default());
        options.tf32 = tf32;
        g.output("y", g.input("a", dtype, [4096, 4096]).matmul(g.input("b", dtype, [4096, 4096])));
        let step = symfuse::explain(&g, &options, &Target::typical(90)?, &Sizes::new())?.steps.pop().unwrap();
        let rate = step.flops as f64 / step.roofline_microseconds / 1e6;
        assert!((rate / teraflops - 1.0).abs() < 0.1, "{dtype}: {rate}");
    }
    Ok(())
}
