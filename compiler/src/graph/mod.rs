//! Stage 1: what the user wrote, and the core nodes that it expands into.
//!
//! The DSL, the RON loader and [`GraphHandle`] all call `Graph::apply`, which logs an [`Op`] and runs its expansion. An expansion is
//! written in the DSL itself: what it applies is not logged, so a saved graph holds only what the user wrote. The
//! operations are in `ops/`, one file to a family.

mod args;
mod complex;
mod compose;
mod constrain;
mod data_parallel;
mod dim;
mod evaluation;
mod expand;
mod marks;
mod measure;
mod op;
mod ops;
mod owned;
mod param;
mod region;
mod replay;
mod ron;
mod tensor;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt;

pub use args::{Axes, Axis, Operand, Span};
pub use compose::{Called, Callee};
pub use dim::Dim;
use indexmap::IndexMap;
pub use op::{Field, Op};
pub use ops::CustomCall;
pub use ops::{
    Attention, Between, ClassLoss, Combine, Conv, Loop, Optimizer, Outside, PerAxis, Pool, Reduction, Resampling,
    Schedule, Step,
};
pub use owned::{Argument, GraphHandle, TensorHandle};
pub use ron::read;
pub use tensor::Tensor;

use self::constrain::Facts;
use self::data_parallel::Replicas;
use self::marks::Marks;
use self::param::Value;
use self::region::{Region, RegionId};
use self::tensor::TensorId;
use crate::error::{Error, Location, Result};
use crate::ir::{Core, Host, NodeId, OriginId, Output, Symbol};
use crate::limits;
use crate::mesh::Mesh;
use crate::options::Options;
use crate::size::Size;

/// A computation on tensors, built by calling methods on it and on the [`Tensor`]s that it hands out.
///
/// No operation returns a `Result`. The first mistake is recorded with its line, later calls do nothing, and compiling
/// the graph reports it.
///
/// ```
/// # use symfuse_compiler::{dtype::DType::*, graph::Graph};
/// let g = Graph::new();
/// let batch = g.size("batch");
/// let x = g.input("x", F32, (batch, 784));
/// let labels = g.input("labels", I64, [batch]);
/// let w = g.variable("w", F32, [10, 784]);
/// g.output("loss", x.matmul(w.t()).cross_entropy(labels));
/// g.update(w, w - 0.1 * w);
/// assert!(g.check().is_ok());
/// ```
#[derive(Clone, Default)]
pub struct Graph {
    state: RefCell<State>,
}

#[derive(Clone, Default)]
struct State {
    core: Core,
    /// What the user wrote. Entry `k` has origin `k`.
    log: Vec<Entry>,
    regions: Vec<Region>,
    /// The regions that are being built, outermost first.
    open: Vec<RegionId>,
    outputs: IndexMap<String, TensorId>,
    weights_file: Option<String>,
    /// What each [`Tensor`] stands for.
    tensors: Vec<Slot>,
    /// What each [`Dim`] stands for.
    dims: Vec<Size>,
    /// What the layers that are being built put before every name.
    prefix: String,
    /// Whether one of those layers is shared.
    shares: bool,
    source_names: HashSet<String>,
    /// What is blamed in place of the caller.
    blamed: Option<Location>,
    facts: Facts,
    marks: Marks,
    /// What runs the user's kernels on the host, if the graph may have any.
    host: Option<Host>,
    draws: ops::Draws,
    /// If this is the graph of each rank under data parallelism, how.
    replicas: Option<Replicas>,
    /// The user's operation whose expansion is running.
    expanding: Option<OriginId>,
    mistake: Option<Error>,
}

/// One logged operation.
#[derive(Clone)]
struct Entry {
    op: &'static Op,
    args: Vec<Value>,
    results: Vec<TensorId>,
    /// The region that it is in. A source is in none, wherever it was declared.
    region: Option<RegionId>,
}

/// A tensor as the user sees it. Several may share a node, since the core graph merges what is alike.
#[derive(Clone)]
struct Slot {
    node: NodeId,
    origin: OriginId,
    name: Option<String>,
}

impl State {
    /// The origin of the operation that is being applied, which is logged only once it has been expanded.
    fn origin(&self) -> OriginId {
        OriginId::new(self.log.len())
    }

    /// `error`, without advice to write some `code` if it is an importer that writes the graph, and not the user.
    fn advised(&self, error: Error) -> Error {
        Error { help: error.help.filter(|help| self.blamed.is_none() || !help.contains('`')), ..error }
    }
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Graph {
        Graph::default()
    }

    /// The size called `name`, whose value comes with each run, usually from an input's shape.
    #[track_caller]
    pub fn size(&self, name: impl AsRef<str>) -> Dim<'_> {
        self.dim(Size::symbol(name.as_ref()))
    }

    /// Makes `value` a result of every run.
    #[track_caller]
    pub fn output(&self, name: impl Into<String>, value: Tensor<'_>) {
        if let Err(error) = self.add_output(name.into(), value) {
            self.fail(error);
        }
    }

    fn add_output(&self, name: String, value: Tensor<'_>) -> Result<()> {
        let id = value.id_in(self);
        let node = self.node_of(id)?;
        self.require_in_scope(id)?;
        let mut state = self.state.borrow_mut();
        if !state.open.is_empty() {
            return Err(Error::new(format!("the output {name:?} is named inside a body")).help("name it afterwards"));
        }
        if state.outputs.insert(name.clone(), id).is_some() {
            return Err(Error::new(format!("two outputs are called {name:?}")).help("rename one"));
        }
        state.core.outputs.push((Output::Named(name), node));
        Ok(())
    }

    /// The safetensors file that holds the graph's weights, relative to the graph's own file.
    pub fn weights_file(&self) -> Option<String> {
        self.state.borrow().weights_file.clone()
    }

    /// Names the safetensors file that holds the graph's weights, relative to the graph's own file.
    pub fn set_weights_file(&self, file: impl Into<String>) {
        self.state.borrow_mut().weights_file = Some(file.into());
    }

    /// Blames `place` for what follows, or with `None` the callers again. An importer's own lines help nobody.
    #[doc(hidden)]
    pub fn blame(&self, place: Option<Location>) {
        self.state.borrow_mut().blamed = place;
    }

    /// Blames `model` for what follows, until the result is dropped. The lines of a ready-made model help nobody either.
    #[doc(hidden)]
    #[must_use]
    pub fn blame_model(&self, model: &str) -> impl Drop + use<'_> {
        struct Restore<'g>(&'g Graph, Option<Location>);
        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                self.0.blame(self.1.take());
            }
        }
        Restore(self, self.state.borrow_mut().blamed.replace(Location::named(model)))
    }

    /// The first mistake made so far, if there is one.
    pub fn check(&self) -> Result<()> {
        self.state.borrow().mistake.clone().map_or(Ok(()), Err)
    }

    /// The core graph of a single rank, or the first mistake.
    #[doc(hidden)]
    pub fn core(&self) -> Result<Core> {
        self.core_on(&Mesh::default())
    }

    /// The core graph of each rank of the mesh in `options`.
    #[doc(hidden)]
    pub fn core_with(&self, options: &Options) -> Result<Core> {
        self.mesh(options, options.mesh.ranks())?;
        match options.data_parallel.as_ref().filter(|_| options.mesh.extent(Mesh::DATA) > 1) {
            Some(batch) => self.replicated(batch, options.shard_state)?.core_on(&options.mesh),
            None => self.core_on(&options.mesh),
        }
    }

    /// The mesh in `options`, completed for a world of `ranks`.
    pub fn mesh(&self, options: &Options, ranks: usize) -> Result<Mesh> {
        self.check()?;
        let symbols = &self.state.borrow().core.interface.symbols;
        let names = || symbols.iter().map(|symbol| symbol.name.as_str());
        let mut axes = Vec::from_iter(symbols.iter().filter(|it| it.ranks.is_some()).map(|it| it.name.as_str()));
        let data = options.data_parallel.as_ref().map(|_| Mesh::DATA);
        axes.extend(data.filter(|data| !axes.contains(data)));
        let mut named = options
            .mesh
            .axes()
            .map(|(axis, _)| axis)
            .filter(|&axis| Some(axis) != data)
            .chain(options.data_parallel.as_deref());
        if let Some(unknown) = named.find(|&name| names().all(|known| known != name)) {
            let help = format!("its sizes are {:?}", Vec::from_iter(names()));
            return Err(Error::new(format!("the graph has no size {unknown:?} to divide among ranks")).help(help));
        }
        options.mesh.completed(&axes, ranks)
    }

    /// The core graph with the extents of `mesh`, and no data parallelism.
    #[doc(hidden)]
    pub fn core_on(&self, mesh: &Mesh) -> Result<Core> {
        self.check()?;
        let core = &self.state.borrow().core;
        if core.results().next().is_none() {
            return Err(Error::new("the graph has no outputs and updates no variable").help("name an output"));
        }
        self.marked_core()?.without_unused_measures()?.without_complex()?.on_mesh(mesh)
    }

    /// Records a mistake, unless there is one already. It is blamed on the operation being expanded or on the caller.
    #[track_caller]
    fn fail(&self, error: Error) {
        let state = &mut *self.state.borrow_mut();
        let location = match state.expanding {
            Some(origin) => state.core.interface.origins[origin.index()].location.clone(),
            None => state.blamed.clone().unwrap_or(Location::caller()),
        };
        let error = state.advised(error).at(&location);
        state.mistake.get_or_insert(error);
    }

    /// Declares the symbols of `size`, which are known by name alone and so may come from another graph.
    /// Fails if it is past a limit.
    fn admit(&self, size: &Size) -> Result<()> {
        size.check_limits()?;
        let symbols = &mut self.state.borrow_mut().core.interface.symbols;
        for name in size.symbols() {
            if !symbols.iter().any(|symbol| symbol.name == *name) {
                limits::NAMED_SIZES.check(symbols.len() + 1)?;
                symbols.push(Symbol { name: name.to_string(), hint: None, measured_by: None, ranks: None });
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.to_ron().unwrap_or_else(|mistake| format!("Graph({mistake})")))
    }
}
