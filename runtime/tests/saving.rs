//! What a program saves, what it refuses to save, and the weights that it refuses to make up.

use std::fs::{self, File};

use symfuse::files::{self, Checkpoint};
use symfuse::prelude::*;
use symfuse::{Batches, Error, Feed, Result};

fn devices() -> Vec<Device> {
    [Device::cpu(), Device::emulated().unwrap()].into_iter().chain(Device::cuda(0)).collect()
}

fn floats(values: &[f32]) -> Array {
    values.to_vec().into()
}

#[track_caller]
fn refused<T>(result: Result<T>, parts: &[&str]) {
    let error = result.err().expect("it is refused").to_string();
    assert!(parts.iter().all(|part| error.contains(part)), "{error}");
}

fn checkpoint(tensors: &[(&str, &[f32])]) -> Checkpoint {
    let mut checkpoint = Checkpoint::default();
    checkpoint.tensors.extend(tensors.iter().map(|(name, values)| (name.to_string(), floats(values))));
    checkpoint
}

#[test]
fn variables_that_diverged_are_not_saved() -> Result<()> {
    let g = Graph::new();
    let w = g.variable("w", F32, [2]).default(1);
    Optimizer::adam(0.1).minimize((w * g.input("x", F32, [2])).sum(..));
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m");
    // With 1e30 the loss and `w` stay finite, and only the optimiser's state overflows.
    for (bad, said) in [(f32::NAN, "\"w\" now holds NaN"), (f32::INFINITY, "NaN"), (1e30, "\"adam.v.w\" now holds inf")]
    {
        let mut program = Device::cpu().compile(&g)?;
        program.run([("x", &floats(&[1., 2.]))])?;
        program.save(&path)?;
        let good = fs::read(&path).unwrap();
        program.run([("x", &floats(&[1., bad]))])?;
        refused(program.check_variables(), &[said]);
        refused(program.save(&path), &[said]);
        assert_eq!(fs::read(&path).unwrap(), good);
        program.allow_non_finite();
        program.save(&path)?;
    }
    Ok(())
}

#[test]
fn infinities_that_are_meant_are_saved() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F32, [2]);
    let [best, given, masked, logs] = ["best", "given", "masked", "logs"].map(|name| g.variable(name, F32, [2]));
    let masked_x = x.gt(0).select(x, f64::NEG_INFINITY);
    g.update(best.default(f64::NEG_INFINITY), best.maximum(masked_x));
    g.update(given, given * 0.5);
    g.update(masked.default(0), masked_x);
    g.update(logs.default(0), logs + x.log());
    let mut program = Device::cpu().compile(&g)?;
    program.set("given", &floats(&[f32::INFINITY, f32::NAN]))?;
    program.run([("x", &floats(&[0., 1.]))])?;
    assert_eq!(program.checkpoint()?.tensors["logs"], floats(&[f32::NEG_INFINITY, 0.]));
    program.run([("x", &floats(&[0., f32::INFINITY]))])?;
    refused(program.checkpoint(), &["\"best\" now holds inf"]);
    Ok(())
}

/// Adds a row of a table to `total`, with the updates guarded or not.
fn tally(device: &Device, guarded: bool) -> Result<Program> {
    let g = Graph::new();
    let total = g.variable("total", F32, [1]).default(1);
    let row = g.constant(vec![1f32, 2., f32::NAN]).take(g.input("i", I64, [1]), 0);
    g.update(total, total * 2.0 + row.check_finite() + g.integers(I64, [1], 0, 1).cast(F32));
    let mut options = Options::default();
    options.guard_updates = guarded;
    device.compile_with(&g, &options)
}

#[test]
fn after_a_fault_the_variables_are_as_before_or_unusable() -> Result<()> {
    for device in devices() {
        let mut program = tally(&device, false)?;
        let g = Graph::new();
        g.output("total", g.variable("total", F32, [1]));
        let mut reader = device.compile(&g)?;
        reader.share(&program)?;
        let step = |program: &Program, index: i64| program.run([("i", &Array::from(vec![index]))]);
        step(&program, 0)?;
        let good = program.checkpoint()?;
        for (bad, said) in [(7, "index 7"), (2, "not finite")] {
            assert!(matches!(step(&program, bad), Err(Error::Fault(_))));
            if device == Device::cpu() {
                assert_eq!(program.checkpoint()?, good);
                continue;
            }
            refused(step(&program, 0), &["\"total\" cannot be used", said]);
            refused(program.checkpoint(), &[said]);
            refused(reader.run(NO_INPUTS), &[said]);
            if bad == 7 { program.restore(&good) } else { program.set("total", &floats(&[3.])) }?;
        }
        step(&program, 1)?;
        assert_eq!(reader.checkpoint()?.tensors["total"], floats(&[8.]));
    }
    Ok(())
}

#[test]
fn a_fault_that_nobody_has_waited_for_is_not_saved() -> Result<()> {
    for device in &devices()[1..] {
        let launch = |program: &Program, index: i64| program.launch([("i", &device.upload(&vec![index].into())?)]);
        let program = tally(device, false)?;
        // The last run to write the variable is sound, and is another thread's.
        launch(&program, 7)?;
        std::thread::scope(|scope| {
            scope.spawn(|| refused(launch(&program, 0).and_then(|_| program.checkpoint()), &["index 7"]));
        });
        assert!(matches!(device.synchronize(), Err(Error::Fault(_))));

        // The guard undoes the first fault, which hides the second.
        let guarded = tally(device, true)?;
        launch(&guarded, 2)?;
        refused(device.synchronize(), &["not finite"]);
        guarded.checkpoint()?;
        launch(&guarded, 2).and_then(|_| launch(&guarded, 7))?;
        refused(device.synchronize(), &["not finite"]);
        refused(guarded.checkpoint(), &["cannot be used"]);
    }
    Ok(())
}

#[test]
fn what_was_restored_is_saved() -> Result<()> {
    let g = Graph::new();
    let w = g.variable("w", F32, [1]);
    let [frozen, base] = ["frozen", "base"].map(|name| g.weight(name, F32, [1]));
    g.update(w, w + frozen + base);
    let mut resumed = checkpoint(&[("w", &[1.]), ("frozen", &[2.]), ("spare", &[3., 4.])]);
    resumed.notes.insert("epoch".into(), "3".into());
    for device in devices() {
        let mut program = device.compile(&g)?;
        program.set("base", &floats(&[4.]))?;
        program.restore(&resumed)?;
        program.run(NO_INPUTS)?;
        let mut expected = resumed.clone();
        expected.tensors.insert("w".into(), floats(&[7.]));
        assert_eq!(program.checkpoint()?, expected);
        // The weights are frozen by now.
        program.restore(&resumed)?;
        assert_eq!(program.checkpoint()?, resumed);
    }
    Ok(())
}

#[test]
fn a_weight_that_was_meant_to_be_supplied_is_not_drawn() -> Result<()> {
    let g = Graph::new();
    let random = Init::Normal { mean: 0.0, std: 1.0, seed: 0 };
    let (a, b) = (g.weight("a", F32, [2]).init(random.clone()), g.weight("b", F32, [1]).init(random));
    g.output("y", a + b + g.weight("bias", F32, [3]).default(0).sum(..));
    let compile = || Device::cpu().compile(&g).unwrap();
    let (a, b): ((_, &[f32]), (_, &[f32])) = (("a", &[1., 2.]), ("b", &[3.]));

    refused(
        compile().restore(&checkpoint(&[a, ("B", &[3.])])),
        &["for \"b\": f32[1]", "supplies \"a\"", "holds \"B\""],
    );
    refused(compile().restore(&checkpoint(&[a])), &["for \"b\""]);
    refused(compile().restore(&checkpoint(&[("other", &[0.; 5])])), &["for \"a\": f32[2], \"b\"", "\"other\""]);
    refused(compile().restore(&checkpoint(&[a, b, ("bais", &[0.; 3])])), &["for \"bias\"", "\"bais\""]);
    compile().restore(&checkpoint(&[a, b, ("other", &[0.; 5])]))?;
    let mut program = compile();
    program.set("b", &floats(&[3.]))?;
    program.restore(&checkpoint(&[a]))?;

    for (names, said) in [(["c", "d"], "for \"a\": f32[2], \"b\""), (["a", "d"], "for \"b\"")] {
        let other = Graph::new();
        other.output("y", other.weight(names[0], F32, [2]) + other.weight(names[1], F32, [1]));
        refused(compile().share(&Device::cpu().compile(&other)?), &[said, "\"d\": f32[1]"]);
    }
    Ok(())
}

#[test]
fn a_file_that_changes_under_its_arrays_does_no_harm() -> Result<()> {
    let g = Graph::new();
    let total = g.variable("total", U8, ()).default(0);
    g.update(total, total + g.input("x", U8, [g.size("n")]).max(..));
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.npy");
    let small = Array::from(vec![1u8; 1 << 16]);
    files::write(&path, [("x", &small)])?;
    let copied = files::read_array(&path)?;
    fs::write(&path, "").unwrap();
    assert!(copied == small);

    let large = Array::from(vec![1u8; 65 << 20]);
    for truncates in [true, false] {
        files::write(&path, [("x", &large)])?;
        File::open(&path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        let mapped = files::read_array(&path)?;
        let mut feed = Feed::new(&g)?;
        feed.set("x", mapped.clone())?;
        let mut batches = Batches::new(&mut feed, "n", 4)?;
        batches.seek(1 << 20);
        batches.next_batch()?;

        let mut file = File::options().write(true).truncate(truncates).open(&path).unwrap();
        std::io::Write::write_all(&mut file, b"new").unwrap();
        let said = ["x.npy: the file was changed"];
        refused(batches.next_batch(), &said);
        assert_eq!(batches.position(), (1 << 20) + 4);
        refused(files::write(folder.path().join("copy.npy"), [("x", &mapped)]), &said);
        for device in devices() {
            let program = device.compile(&g)?;
            refused(program.run([("x", &mapped)]), &said);
            assert_eq!(program.get("total")?, 0u8.into());
        }
    }
    Ok(())
}

#[test]
fn a_dataset_is_converted_as_its_batches_are_taken() -> Result<()> {
    let g = Graph::new();
    g.output("y", g.input("x", F16, [g.size("n")]));
    let mut feed = Feed::new(&g)?;
    refused(feed.set_converted("x", vec![1, 2049].into()), &["2049 would become 2048"]);
    feed.set_converted("x", vec![0u8, 255, 7].into())?;
    assert_eq!(feed.run(&mut Device::cpu().compile(&g)?)?["y"], floats(&[0., 255., 7.]).cast(F16)?);
    let mut batches = Batches::new(&mut feed, "n", 2)?;
    batches.seek(1);
    assert_eq!(batches.next_batch()?[0].1, floats(&[255., 7.]).cast(F16)?);
    Ok(())
}

#[test]
fn random_labels_are_below_the_number_of_classes() -> Result<()> {
    type Loss = for<'g> fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>;
    let losses: [Loss; 4] = [
        |x, labels| x.cross_entropy(labels),
        |x, labels| x.nll_loss_with(labels, ClassLoss::new().ignore_index(-100)),
        |x, labels| x * labels.one_hot(3, F32),
        |x, labels| {
            let [losses] = x.graph().repeat(Loop::over_slices(), |step| {
                [step.collect(step.each(x, 0).cross_entropy(step.each(labels, 0)), 0)]
            });
            losses
        },
    ];
    for loss in losses {
        let g = Graph::new();
        let labels = g.input("labels", I32, [64]);
        g.output("loss", loss(g.input("x", F32, [64, 3]), labels));
        g.output("most", labels.max(..));
        let mut feed = Feed::new(&g)?;
        feed.randomize(0)?;
        assert_eq!(feed.run(&mut Device::cpu().compile(&g)?)?["most"], 2.into());
    }
    Ok(())
}
