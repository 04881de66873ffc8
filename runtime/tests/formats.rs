//! What users stored with a release opens in every later one. `tests/format1` holds such files.

use std::fs;
use std::path::{Path, PathBuf};

use symfuse::files::{self, Checkpoint};
use symfuse::{Array, Device, Feed, NO_INPUTS, Options, Outputs, Result};
use symfuse_compiler::graph::Op;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/format1").join(name)
}

/// Floats may be off by some roundings of the largest. All else is exact.
fn assert_same(name: &str, got: &Array, expected: &Array) {
    assert_eq!((got.dtype(), got.shape()), (expected.dtype(), expected.shape()), "{name}");
    let floats = |array: &Array| Vec::from_iter(array.scalars().map(|scalar| scalar.number().to_f64()));
    let largest = floats(expected).into_iter().filter(|y| y.is_finite()).fold(0.0, |most, y| y.abs().max(most));
    let near = |(x, y): (f64, f64)| x == y || (x.is_nan() && y.is_nan()) || (x - y).abs() <= 3e-6 * largest;
    let agree = got == expected || (got.dtype().is_float() && floats(got).into_iter().zip(floats(expected)).all(near));
    assert!(agree, "{name} is {got}, not {expected}");
}

fn assert_holds(outputs: &Outputs, expected: &str) -> Result<()> {
    files::read(fixture(expected))?.iter().for_each(|(name, array)| assert_same(name, &outputs[name], array));
    Ok(())
}

#[test]
fn graphs_and_checkpoints_of_format_1_keep_their_values() -> Result<()> {
    let checkpoint = Checkpoint::read(fixture("checkpoint.safetensors"))?;
    assert_eq!(checkpoint.notes["steps"], "4");
    for name in ["written.ron", "saved.ron"] {
        // SAFETY: its kernel keeps to its tensors.
        let (graph, stored) = unsafe { files::load_graph_with_kernels(fixture(name))? };
        let (mut feed, mut program) = (Feed::new(&graph)?, Device::cpu().compile(&graph)?);
        stored.into_iter().try_for_each(|(name, array)| feed.set(&name, array))?;
        let inputs = feed.load(&mut program)?;
        let inputs = || inputs.iter().map(|(name, array)| (name, array));
        assert_holds(&program.run(inputs())?, "first_run.safetensors")?;
        program.restore(&checkpoint)?;
        assert_holds(&program.run(inputs())?, "fifth_run.safetensors")?;
    }
    Ok(())
}

#[test]
fn every_operation_is_in_a_fixture() {
    let paths = fs::read_dir(fixture("")).unwrap().map(|entry| entry.unwrap().path());
    let graphs = paths.filter(|path| path.extension().is_some_and(|extension| extension == "ron"));
    let text: String = graphs.map(|path| fs::read_to_string(path).unwrap()).collect();
    let is_used = |name: &&str| ["\"", "]"].iter().any(|key| text.contains(&format!("{key}: {name}(")));
    let missing: Vec<_> = Op::all().map(|op| op.name).filter(|name| !is_used(name)).collect();
    assert!(missing.is_empty(), "tests/format1 needs a new file with {missing:?}");
}

#[test]
fn a_built_program_keeps_its_graph_its_options_and_its_weights() -> Result<()> {
    // SAFETY: the fixture is our own.
    let built = unsafe { symfuse::Built::open(fixture("built.symfuse"))? };
    assert!(built.options().deterministic && built.options().pinned["width"] == 2);
    for device in [Device::cpu(), Device::emulated()?] {
        let outputs = built.load(&device)?.run([("x", &Array::new([2, 2], vec![1f32, 2.0, 3.0, 4.0])?)])?;
        assert_eq!(outputs["y"], Array::from([21f32, 43.0]));
    }
    Ok(())
}

#[test]
fn collectives_keep_their_values() -> Result<()> {
    let outputs = symfuse::World::threads(2, |world| {
        let (graph, _) = files::load_graph(fixture("collectives.ron"))?;
        let outputs = world.compile(&Device::cpu(), &graph, &Options::default())?.run(NO_INPUTS)?;
        outputs.iter().map(|(_, array)| Ok(array.to_vec::<i64>()?)).collect::<Result<Vec<_>>>()
    })?;
    let first: [&[i64]; 8] = [
        &[3, 5, 7, 9],
        &[2, 3, 4, 5],
        &[1, 2, 2, 3, 3, 4, 4, 5],
        &[3, 5],
        &[1, 2, 2, 3],
        &[2, 3, 4, 5],
        &[2, 3, 4, 5],
        &[1, 3],
    ];
    assert_eq!(outputs[0], first);
    Ok(())
}

#[test]
fn an_attention_with_a_seed_keeps_its_dropout() -> Result<()> {
    let (graph, _) = files::load_graph(fixture("dropout.ron"))?;
    let outputs = Device::cpu().compile(&graph)?.run(NO_INPUTS)?;
    let is_kept = outputs["factors"].to_vec::<f32>()?.into_iter().map(|factor| u8::from(factor > 0.0));
    assert_eq!(Vec::from_iter(is_kept), [0, 1, 1, 0, 0, 0, 1, 1, 1]);
    Ok(())
}
