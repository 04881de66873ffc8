//! A graph's RON file, and the weights beside it.

use std::io;
use std::path::{Component, Path};

use symfuse_compiler::graph;
use symfuse_compiler::ir::Host;
use symfuse_compiler::limits;

use super::{Staged, Tensors, contents, invalid, read, stem};
use crate::device::HOST;
use crate::{Error, Graph, Result};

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
    let graph = graph::read(text(&bytes).map_err(Error::io(path))?, &path.display().to_string(), host)?;
    let Some(name) = graph.weights_file() else { return Ok((graph, Tensors::new())) };
    if !Path::new(&name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(Error::io(path)(invalid(format!("its weights file, {name:?}, must be in or beneath its folder"))));
    }
    Ok((graph, read(path.with_file_name(name))?))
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
/// Without weights, the graph goes on naming the weights file that it named before, if any.
pub fn save_graph(path: impl AsRef<Path>, graph: &Graph, weights: &Tensors) -> Result<()> {
    let (path, graph) = (path.as_ref(), graph.clone());
    if weights.is_empty() {
        return super::write_text(path, &graph.to_ron()?);
    }
    let name = format!("{}.safetensors", stem(path));
    let beside = path.with_file_name(&name);
    if beside == path {
        return Err(Error::io(path)(invalid("the graph's weights need that name: give it the extension .ron")));
    }
    graph.set_weights_file(name);
    // Both are complete before either replaces an older one.
    let text = Staged::text(path, &graph.to_ron()?)?;
    Staged::tensors(&beside, &Vec::from_iter(weights.clone()))?.commit()?;
    text.commit()
}
