//! Reading what a Hugging Face checkpoint holds.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::de::DeserializeOwned;
use symfuse::files::{self, Tensors};
use symfuse::{Array, Feed, Graph, Program, Role};

/// A model's `config.json`, or another of its JSON files.
pub fn config<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read =
        || Ok::<T, anyhow::Error>(serde_json::from_str(fs::read_to_string(path)?.trim_start_matches('\u{feff}'))?);
    read().with_context(|| format!("cannot use {}", path.display()))
}

/// The tensors of a checkpoint's safetensors files, of which a large model has several. They are mapped, not copied.
pub fn read(shards: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Tensors> {
    let mut stored = Tensors::new();
    for shard in shards {
        for (name, array) in files::read(&shard)? {
            let shard = shard.as_ref().display();
            ensure!(!stored.contains_key(&name), "{name:?} is in {shard} and in an earlier shard too");
            stored.insert(name, array);
        }
    }
    Ok(stored)
}

/// Sets each weight of `program`, which was compiled from `graph`, converted to the dtype that the graph declares.
///
/// A checkpoint that has a task's head keeps the model beneath `prefix`, such as `bert.`. Tensors that the graph does
/// not use are ignored.
pub fn load(program: &mut Program, graph: &Graph, stored: &Tensors, prefix: &str) -> Result<()> {
    let current = |name: &str| {
        let name = name.strip_prefix(prefix).unwrap_or(name);
        name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    };
    let stored: Tensors = stored.iter().map(|(name, array)| (current(name), array.clone())).collect();
    let (found, missing): (Vec<_>, Vec<_>) = weight_names(program).partition(|name| stored.contains_key(name));
    let shown = missing[..missing.len().min(8)].join(", ") + if missing.len() > 8 { " and more" } else { "" };
    ensure!(missing.is_empty(), "the checkpoint lacks {} of the model's weights: {shown}", missing.len());

    let declared = Feed::new(graph)?;
    let bar = progress("loading", Some(found.iter().map(|name| stored[name].as_bytes().len() as u64).sum()));
    for name in found {
        let array = &stored[&name];
        let (found, wanted) = (array.dtype(), declared.dtype(&name)?);
        ensure!(
            found.is_float() || found == wanted,
            "{name:?} holds {found}: it is quantised in a way that is not known"
        );
        program.set(&name, &array.cast(wanted)?)?;
        bar.inc(array.as_bytes().len() as u64);
    }
    Ok(())
}

/// The weights that `program` holds, as [`files::save_graph`] takes them.
pub fn weights(program: &Program) -> Result<Tensors> {
    let named = |name: String| -> Result<(String, Array)> { Ok((name.clone(), program.get(&name)?)) };
    weight_names(program).map(named).collect()
}

fn weight_names(program: &Program) -> impl Iterator<Item = String> {
    program.tensors().filter(|(_, role)| *role == Role::Weight).map(|(name, _)| name.to_owned())
}

/// A bar that counts bytes on standard error, if that is a terminal, and vanishes when it is dropped.
pub(crate) fn progress(doing: &'static str, bytes: Option<u64>) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {bytes} of {total_bytes}").expect("the template is valid");
    let bar = bytes.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.with_style(style).with_message(doing).with_finish(ProgressFinish::AndClear)
}
