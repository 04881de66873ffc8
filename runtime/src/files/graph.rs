//! A graph's RON file, and the weights beside it.

use std::io;
use std::path::{Component, Path, PathBuf};

use symfuse_compiler::graph;
use symfuse_compiler::ir::Host;
use symfuse_compiler::limits;

use super::format::{Format, other_than_graph};
use super::safetensors::{self, Extras};
use super::staged::Staged;
use super::{Entries, Tensors, contents, invalid, parse, read_entries, stage_tensors, stage_text, stem, unreadable};
use crate::device::HOST;
use crate::{Error, Graph, Result};

/// The entry of metadata that marks a weights file as written by [`save_graph`]. It holds the [`digest`] of the tensors.
const SAVED: &str = "symfuse.weights";

/// The graph in a RON file, and the tensors of the weights file that it names, if it names one.
pub fn load_graph(path: impl AsRef<Path>) -> Result<(Graph, Tensors)> {
    load(path.as_ref(), None)
}

/// [`load_graph`], for a file that may hold kernels of its own.
///
/// # Safety
/// The file is code. Its kernels must be as [`CustomOp::apply`](crate::device::CustomOp::apply) asks.
pub unsafe fn load_graph_with_kernels(path: impl AsRef<Path>) -> Result<(Graph, Tensors)> {
    load(path.as_ref(), Some(HOST))
}

/// [`Graph::from_ron`], for text that may hold kernels of its own.
///
/// # Safety
/// As for [`load_graph_with_kernels`].
pub unsafe fn parse_graph_with_kernels(text: &str, file_name: &str) -> Result<Graph> {
    Ok(graph::read(text, file_name, Some(HOST))?)
}

fn load(path: &Path, host: Option<Host>) -> Result<(Graph, Tensors)> {
    let bytes = contents(path).map_err(Error::io(path))?;
    if super::built::is_built(&bytes) {
        let help = "run it with `symfuse run --allow-kernels`, or open it with `Built::open`";
        return Err(Error::io(path)(invalid(format!("it is a built program, which is code\n  help: {help}"))));
    }
    let read =
        || -> Result<_> { Ok(graph::read(text(&bytes).map_err(Error::io(path))?, &path.display().to_string(), host)?) };
    let graph = read().map_err(|error| match other_than_graph(path, &bytes) {
        // A graph may be saved under any name, so text that opens as one keeps its own error.
        Some(other) if !matches!(bytes.trim_ascii_start(), [b'(' | b'/', ..]) => Error::io(path)(invalid(format!(
            "it is {other}, not a graph\n  help: a graph is a RON file or a model exported to ONNX, and its data comes after it"
        ))),
        _ => error,
    })?;
    let Some(name) = graph.weights_file() else { return Ok((graph, Tensors::new())) };
    let weights = beside(path, &name)?;
    let Entries { tensors, unreadable: others } = read_entries(&weights)?;
    if !others.is_empty() {
        for source in &graph.core()?.interface.sources {
            others.get(&source.name).map_or(Ok(()), |cause| Err(unreadable(&weights, &source.name, cause)))?;
        }
    }
    Ok((graph, tensors))
}

/// The path of the weights file `name` of the file at `path`.
pub(crate) fn beside(path: &Path, name: &str) -> Result<PathBuf> {
    if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(Error::io(path)(invalid(format!("its weights file, {name:?}, must be in or beneath its folder"))));
    }
    Ok(path.with_file_name(name))
}

fn text(bytes: &[u8]) -> io::Result<&str> {
    limits::GRAPH_BYTES.check(bytes.len()).map_err(invalid)?;
    str::from_utf8(bytes).map_err(|error| {
        let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
        invalid(format!(
            "line {line} is not UTF-8 text\n  help: save a RON graph as UTF-8; an ONNX model ends in .onnx"
        ))
    })
}

/// Saves `graph` as RON. Any `weights` go beside it, under the same name with the extension `.safetensors`.
///
/// The caller did not name that file, so one that is there is replaced only if it holds what this function wrote, or
/// these same weights. Without weights, the graph goes on naming the weights file that it named before, if any.
pub fn save_graph(path: impl AsRef<Path>, graph: &Graph, weights: &Tensors) -> Result<()> {
    let path = path.as_ref();
    let graph = graph.clone();
    save_with_weights(path, weights, |name| {
        name.into_iter().for_each(|name| graph.set_weights_file(name));
        stage_text(path, &graph.to_ron()?)
    })
}

/// Writes the file that `stage` makes for `path`, given the name of any file of `weights`, and that file beside it.
pub(super) fn save_with_weights<'a>(
    path: &Path,
    weights: &Tensors,
    stage: impl FnOnce(Option<String>) -> Result<Staged<'a>>,
) -> Result<()> {
    if weights.is_empty() {
        return stage(None)?.commit();
    }
    let name = format!("{}.safetensors", stem(path));
    let beside = path.with_file_name(&name);
    if beside == path {
        return Err(Error::io(path)(invalid(
            "the graph's weights need that name: give it another extension, such as .ron",
        )));
    }
    // Both are complete before either replaces an older one.
    let text = stage(Some(name))?;
    let existing = beside.symlink_metadata().is_ok().then(|| held(&beside));
    match existing {
        Some(Some((tensors, _))) if tensors == *weights => return text.commit(),
        Some(Some((tensors, extras))) if extras == mark(&tensors) => {}
        Some(_) => {
            return Err(Error::io(&beside)(invalid(
                "the graph's weights would replace this file, which is not as symfuse saved it with a graph\n  \
                 help: give the graph another name, or move this file away",
            )));
        }
        None => {}
    }
    stage_tensors(&beside, &Vec::from_iter(weights.clone()), &mark(weights))?.commit()?;
    text.commit()
}

/// What a safetensors file holds, if `path` is one.
fn held(path: &Path) -> Option<(Tensors, Extras)> {
    path.is_file().then(|| parse(path, Format::Safetensors, safetensors::read).ok())?
}

/// All that a file of `weights` holds besides them.
fn mark(weights: &Tensors) -> Extras {
    Extras::with_metadata(SAVED, digest(weights))
}

/// Other tools copy a file's metadata when they change its tensors, so a mark must depend on those.
pub(super) fn digest(weights: &Tensors) -> String {
    let mut hasher = blake3::Hasher::new();
    for (name, array) in weights {
        let heading = serde_json::json!([name, array.dtype().name(), array.shape()]);
        hasher.update(heading.to_string().as_bytes()).update(array.as_bytes());
    }
    hasher.finalize().to_string()
}
