//! One BERT, compiled with its batch and its length unknown.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use anyhow::Result;
use serde_json::json;
use symfuse::prelude::*;
use symfuse_models::workloads;

use crate::{Args, in_parallel, report, rounded, time};

fn at(&(batch, length): &(u64, u64)) -> Sizes {
    Sizes::from([("batch".into(), batch), ("seq".into(), length)])
}

pub fn measure(args: &Args, device: &Device) -> Result<()> {
    let mut bert = args.workload("bert")?;
    bert.settings.extend([("batch".into(), json!(16)), ("seq".into(), json!(128))]);
    let compile = |pinned: Sizes| -> Result<Program> {
        let mut options = Options::default();
        options.pinned = pinned;
        Ok(device.compile_with(&workloads::build(&bert.function, &bert.settings)?, &options)?)
    };
    let (general, start) = (compile(Sizes::new())?, Instant::now());
    general.prepare_all([("batch", 1..=64), ("seq", 8..=128)])?;
    let preparing = start.elapsed().as_secs_f64();

    // A kernel is known by the operations that it computes, and by how many before it compute the same.
    let mut variants: HashMap<(String, usize), BTreeSet<String>> = HashMap::new();
    for size in [1, 2, 3, 8, 21, 64].into_iter().flat_map(|batch| [8, 13, 32, 50, 77, 128].map(|it| (batch, it))) {
        let mut seen: HashMap<String, usize> = HashMap::new();
        for step in general.explain(&at(&size))?.steps {
            let operations = format!("{:?}", step.operations);
            let earlier = seen.entry(operations.clone()).and_modify(|count| *count += 1).or_default();
            variants.entry((operations, *earlier)).or_default().insert(step.name);
        }
    }
    let most = variants.values().map(BTreeSet::len).max();
    report(json!({"prepare_all_s": rounded(preparing), "most_variants_of_a_kernel": most}));

    let sizes = [(1, 8), (1, 128), (3, 77), (8, 32), (11, 64), (21, 50), (24, 128), (64, 127), (64, 128)];
    let pinned = in_parallel(&sizes, |size| {
        let program = compile(at(size))?;
        program.prepare(&Sizes::new())?;
        Ok(program)
    })?;
    for (&(batch, length), mut pinned) in sizes.iter().zip(pinned) {
        let ids = |length: u64| -> Result<_> {
            let ids = Array::new(
                [batch as usize, length as usize],
                Vec::from_iter((0..batch * length).map(|it| it as i64 % 7)),
            )?;
            Ok([("ids".to_owned(), device.upload(&ids)?)])
        };
        let us = time(&general, &ids(length)?)?;
        pinned.share(&general)?;
        let us_pinned = time(&pinned, &ids(length)?)?;

        // A size next to this one has not been planned yet.
        let [(name, new)] = ids(if length > 8 { length - 2 } else { length + 2 })?;
        let start = Instant::now();
        let outputs = general.launch([(name, &new)])?;
        let ready = start.elapsed().as_secs_f64();
        device.synchronize().map(|()| drop(outputs))?;
        report(json!({"size": [batch, length], "us": us, "us_pinned": us_pinned, "new_size_ms": rounded(ready * 1e3)}));
    }
    Ok(())
}
