//! Finding a model's files, in a folder or on the Hugging Face hub.
//!
//! Files of the hub are kept in the cache that Hugging Face's own tools use, and all those of one model come from one
//! commit. `docs/models.md` lists the settings.

mod cache;
mod download;

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use self::cache::{Entry, Snapshot};
use self::download::Remote;
use crate::checkpoint;

/// The path of the file `name` of `model`, which is a folder or an id such as `google-bert/bert-base-uncased`.
///
/// A file of the hub is downloaded once, at the commit that the cache already has for the model, or else at the latest.
pub fn file(model: &str, name: &str) -> Result<PathBuf> {
    optional_file(model, name)?.with_context(|| match Path::new(model).is_dir() {
        true => format!("the folder {model} has no {name}"),
        false => format!("there is no folder {model}, and the hub has no {name} for a model of that id"),
    })
}

/// As [`file()`], for one that a model may lack. A file that cannot be reached is an error, and not `None`.
pub fn optional_file(model: &str, name: &str) -> Result<Option<PathBuf>> {
    if Path::new(model).is_dir() {
        return Ok(Some(Path::new(model).join(name)).filter(|path| path.is_file()));
    }
    ensure!(is_id(model), "{model:?} is neither a folder nor a model's id, such as google-bert/bert-base-uncased");
    ensure!(is_beneath(name), "{name:?} is not a path within a model");

    let cached = Snapshot::cached(model);
    match cached.as_ref().map_or(Entry::Unknown, |snapshot| snapshot.entry(name)) {
        Entry::Present(path) => return Ok(Some(path)),
        Entry::Absent => return Ok(None),
        Entry::Unknown if is_offline() => bail!(
            "the cache does not have {name} of {model}, nor a note that there is none, and HF_HUB_OFFLINE forbids \
             asking the hub: run once without it, or name the model's folder"
        ),
        Entry::Unknown => {}
    }
    let fetch = || {
        let remote = Remote::new(model)?;
        let snapshot = match cached {
            Some(snapshot) => snapshot,
            None => match remote.latest_commit(name)? {
                Some(commit) => Snapshot::start(model, commit)?,
                None => return Ok(None),
            },
        };
        remote.download(&snapshot, name)
    };
    fetch().with_context(|| format!("there is no folder {model}, and its {name} cannot be downloaded"))
}

/// The safetensors files of `model`: `model.safetensors`, or else those that `model.safetensors.index.json` lists.
pub fn shards(model: &str) -> Result<Vec<PathBuf>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let index = match file(model, "model.safetensors") {
        Ok(whole) => return Ok(vec![whole]),
        Err(error) => file(model, "model.safetensors.index.json").map_err(|_| error)?,
    };
    let names: BTreeSet<_> = checkpoint::config::<Index>(&index)?.weight_map.into_values().collect();
    let shard = |name: &String| {
        ensure!(is_word(name), "{} lists {name:?}, which is not a file's name", index.display());
        file(model, name)
    };
    names.iter().map(shard).collect()
}

/// As `huggingface_hub` reads it. `hf-hub` leaves this setting to its caller.
fn is_offline() -> bool {
    let mut values = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().flat_map(env::var);
    values
        .find(|value| !value.is_empty())
        .is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()))
}

/// Whether `text` is `name` or `owner/name`, and so also safe as a relative path.
fn is_id(text: &str) -> bool {
    text.split('/').count() <= 2 && text.split('/').all(is_word)
}

fn is_word(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
}

/// Whether the path `name` cannot lead out of the folder that it is joined to.
pub(crate) fn is_beneath(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}
