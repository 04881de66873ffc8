//! Imports ONNX models as symfuse graphs, through the DSL. Programs use it as `symfuse::onnx`.
//!
//! `scope` walks the nodes and looks each up in the table of `ops`. Whatever is small and needs no data is folded on
//! the way (`fold`), into numbers or polynomials of the named sizes (`known`), which is how one import serves every
//! size. Where an operator needs a value that is not known, its lineage (`value`) says what would have to be fixed,
//! and `import` starts again with that fixed.

#![forbid(unsafe_code)]

mod data;
mod fold;
mod import;
mod known;
mod node;
mod ops;
mod order;
mod proto;
mod scope;
mod source;
mod sub_byte;
mod survey;
#[cfg(test)]
mod tests;
mod value;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use prost::Message;
use symfuse_compiler::array::Array;
use symfuse_compiler::dtype::DType;
use symfuse_compiler::error::{Error, Location, Result};
use symfuse_compiler::graph::Graph;
use symfuse_compiler::limits;
use symfuse_compiler::size::Sizes;

/// How to import a model.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// `F16` or `BF16` stores an `F32` model's matrices and computes its products in that dtype. Sums, norms, inputs
    /// and outputs stay `F32`.
    pub dtype: Option<DType>,
    /// Dynamic axes to fix, by name.
    pub sizes: Sizes,
    /// The inputs, if they are at hand. One whose values decide a shape or a branch becomes a constant, and so does a
    /// dynamic axis where the model cannot be imported otherwise. Of the others, only the shapes are looked at:
    /// they become the hints of the dynamic axes.
    pub inputs: BTreeMap<String, Array>,
}

/// An imported model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Model {
    /// The computation, whose inputs, weights, outputs and sizes have the names that the file gives them.
    pub graph: Graph,
    /// The value of each of its weights.
    pub weights: BTreeMap<String, Array>,
    /// The inputs of the file that became constants, which the graph therefore does not take.
    pub bound: Vec<String>,
    /// The dynamic axes of the file that became numbers.
    pub fixed: Sizes,
    /// The other files that weights were read from, as the model names them.
    #[doc(hidden)]
    pub external_files: BTreeSet<String>,
}

/// Gives the contents of a file that a model names for its weights.
pub type External<'a> = &'a dyn Fn(&str) -> Result<Bytes>;

/// Imports the model in `bytes`, which messages call `file`.
pub fn import(file: &str, bytes: Bytes, external: External<'_>, options: &Options) -> Result<Model> {
    let imported = || -> Result<Model> {
        let damaged = |cause: &dyn std::fmt::Display| {
            Error::new(format!("the file is damaged, or is not an ONNX model ({cause})"))
                .help("download or export it again")
        };
        limits::UNMAPPED_BYTES.check(bytes.len())?;
        let mut model = proto::Model::decode(bytes).map_err(|cause| damaged(&cause))?;
        order::sort(&mut model)?;
        let graph = model.graph.as_ref().ok_or_else(|| damaged(&"it holds no graph"))?;
        survey::check(&model, graph)?;
        let external_files = RefCell::new(BTreeSet::new());
        let external = |name: &str| {
            external_files.borrow_mut().insert(name.to_owned());
            external(name)
        };
        let imported = import::Importer::new(file, &model, &external, options)?.import(graph)?;
        Ok(Model { external_files: external_files.take(), ..imported })
    };
    imported().map_err(|error| error.at(&Location::named(file)))
}
