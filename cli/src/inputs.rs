//! The flags that name a graph, and loading it with its data.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Result, bail, ensure};
use symfuse::files::{self, Checkpoint, Tensors};
use symfuse::{Built, DType, Feed, Graph, Options, Role, Sizes, onnx};

use crate::data::{Data, DataArgs, shortened};
use crate::remark;
use crate::used_files::UsedFiles;

#[derive(clap::Args)]
pub struct GraphArgs {
    /// A .ron or .onnx file, or one from `symfuse build`
    graph: PathBuf,
    /// The value of a named size, where no tensor's shape tells it
    #[arg(long = "size", value_name = "NAME=N", value_parser = named_size)]
    sizes: Vec<(String, u64)>,
    /// Store an ONNX model's matrices and compute its products in f16 or bf16
    #[arg(long)]
    dtype: Option<DType>,
    /// Forbid the rewrites whose results may differ on overflow or on values that are not finite
    #[arg(long)]
    strict: bool,
    /// Regroup sums and products of floats in their own dtype, which may overflow or cost accuracy
    #[arg(long)]
    reassociate: bool,
    /// Load a built program, or a graph that has kernels of its own. Those are code that can do anything
    #[arg(long)]
    allow_kernels: bool,
    /// Fail at the first node whose result holds a NaN
    #[arg(long)]
    check_nan: bool,
    /// Give the same bits in every run, so that resumed training continues exactly
    #[arg(long)]
    deterministic: bool,
    /// Multiply f32 matrices on the tensor cores, which keep 11 bits of each operand
    #[arg(long)]
    tf32: bool,
    /// Compute the graph as it is written
    #[arg(long)]
    no_rewrite: bool,
    /// Give each operation a kernel of its own
    #[arg(long)]
    no_fuse: bool,
    /// Give each value memory of its own
    #[arg(long)]
    no_reuse: bool,
    /// Run every step on one stream
    #[arg(long)]
    no_streams: bool,
    #[arg(skip)]
    built: OnceLock<Built>,
}

pub fn named_size(text: &str) -> Result<(String, u64), &'static str> {
    let parsed = text.rsplit_once('=').and_then(|(name, value)| Some((name.to_owned(), value.parse().ok()?)));
    parsed.ok_or("expected a name and a whole number, as in batch=32")
}

/// A graph with its data.
pub struct Loaded {
    pub graph: Graph,
    pub feed: Feed,
    /// With the whole mesh.
    pub options: Options,
    /// If any data is random, a phrase that says which.
    pub drawn: Option<String>,
}

impl GraphArgs {
    /// The graph for `ranks` with these `options`, and a feed that holds its stored weights and the sizes given.
    pub fn load(&self, options: &Options, ranks: usize, used: &mut UsedFiles) -> Result<Loaded> {
        self.feed(Data::default(), None, options, ranks, used)
    }

    /// As [`load_with`](Self::load_with), for one rank and no checkpoint.
    pub fn load_data(&self, data: &DataArgs, used: &mut UsedFiles) -> Result<Loaded> {
        self.load_with(data, None, &self.options(), 1, used)
    }

    /// As [`load`](Self::load), with the data that the flags name and any checkpoint. If they name none some is drawn.
    pub fn load_with(
        &self,
        data: &DataArgs,
        resumed: Option<(&Path, &Checkpoint)>,
        options: &Options,
        ranks: usize,
        used: &mut UsedFiles,
    ) -> Result<Loaded> {
        let Loaded { graph, mut feed, options, .. } = self.feed(data.read(used)?, resumed, options, ranks, used)?;
        if !data.partial_weights {
            // A checkpoint must hold every variable, whatever the flag says.
            feed.check_offers(if resumed.is_some() { &[Role::Weight] } else { &[Role::Weight, Role::Variable] })?;
        }
        let drawn = if data.is_empty() { feed.randomize(data.seed)? } else { Vec::new() };
        let names = drawn.iter().map(|name| format!("{name:?}")).collect::<Vec<_>>();
        let said = format!("random data (seed {}) for {}", data.seed, shortened(&names));
        Ok(Loaded { graph, feed, options, drawn: (!drawn.is_empty()).then_some(said) })
    }

    /// The graph and its stored weights. The inputs that an ONNX model takes as constants are removed from `data`.
    pub fn read(&self, data: &mut Data, used: &mut UsedFiles) -> Result<(Graph, Tensors)> {
        used.reads("the graph", &self.graph)?;
        if let Some(built) = self.built()? {
            let (graph, file) = (built.graph()?, built.weights_file()?);
            file.iter().try_for_each(|path| used.reads("the program's weights", path))?;
            return Ok((graph, file.map(files::read).transpose()?.unwrap_or_default()));
        }
        if !self.is_onnx() {
            ensure!(self.dtype.is_none(), "--dtype applies to ONNX models: a RON graph states its own dtypes");
            let (graph, weights) = self.read_ron()?;
            self.weights_file(&graph).into_iter().try_for_each(|path| used.reads("the graph's weights", path))?;
            return Ok((graph, weights));
        }
        let mut options = onnx::Options::default();
        (options.dtype, options.sizes) = (self.dtype, self.sizes()?);
        options.inputs = data.tensors();
        let model = onnx::load_with(&self.graph, &options).or_else(|error| {
            // An input that the import asks for may have been supplied in an entry that cannot be read.
            data.require_readable(|name| error.to_string().contains(&format!("{name:?}"))).and(Err(error.into()))
        })?;
        for name in &model.external_files {
            used.reads("the model's weights", self.graph.with_file_name(name))?;
        }

        data.remove(&model.bound);
        let sizes = model.fixed.iter().filter(|(name, _)| !options.sizes.contains_key(*name));
        let constants = model.bound.iter().map(|name| format!("{name:?}"));
        let constants: Vec<_> = constants.chain(sizes.map(|(name, value)| format!("{name} = {value}"))).collect();
        if !constants.is_empty() {
            remark("note", format_args!("the model was imported with {} fixed", shortened(&constants)));
        }
        Ok((model.graph, model.weights))
    }

    fn feed(
        &self,
        mut data: Data,
        resumed: Option<(&Path, &Checkpoint)>,
        options: &Options,
        ranks: usize,
        used: &mut UsedFiles,
    ) -> Result<Loaded> {
        let (graph, weights) = self.read(&mut data, used)?;
        ensure!(ranks == 1 || self.built()?.is_none(), "a built program runs on one GPU");
        let options = self.built()?.map_or(options, Built::options);
        let options = options.on_mesh(graph.mesh(options, ranks)?);
        let mut feed = Feed::on_mesh(&graph, &options.mesh)?;
        let pinned = self.built()?.map(|built| built.options().pinned.clone()).unwrap_or_default();
        pinned.iter().chain(&self.graph_sizes()?).for_each(|(name, value)| feed.set_size(name, *value));
        data.add_weights(self.weights_file(&graph).unwrap_or_else(|| self.graph.clone()), weights);
        resumed.into_iter().for_each(|(path, checkpoint)| data.add_resumed(path, checkpoint));
        data.supply(&graph, &mut feed)?;
        Ok(Loaded { graph, feed, options, drawn: None })
    }

    pub fn path(&self) -> &Path {
        &self.graph
    }

    /// The file, if it is a built program.
    pub fn built(&self) -> Result<Option<&Built>> {
        if self.built.get().is_some() || !Built::is_at(&self.graph) {
            return Ok(self.built.get());
        }
        let file = self.graph.display();
        ensure!(
            self.allow_kernels,
            "{file} is a built program, which is code that can do anything\n  help: if you trust it, pass --allow-kernels"
        );
        ensure!(
            self.dtype.is_none() && self.options() == Options::default(),
            "{file} is compiled already, so the compiler's flags do not apply\n  help: give them to `symfuse build`"
        );
        // SAFETY: the flag is the user's word for the file.
        let built = unsafe { Built::open(&self.graph)? };
        Ok(Some(self.built.get_or_init(|| built)))
    }

    /// The sizes given, unless an ONNX model has taken them already.
    pub fn graph_sizes(&self) -> Result<Sizes> {
        if self.is_onnx() { Ok(Sizes::new()) } else { self.sizes() }
    }

    fn weights_file(&self, graph: &Graph) -> Option<PathBuf> {
        if let Some(built) = self.built.get() {
            return built.weights_file().ok()?;
        }
        graph.weights_file().map(|name| self.graph.with_file_name(name))
    }

    fn is_onnx(&self) -> bool {
        self.graph.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"))
    }

    fn sizes(&self) -> Result<Sizes> {
        let mut sizes = Sizes::new();
        for (name, value) in &self.sizes {
            if let Some(other) = sizes.insert(name.clone(), *value).filter(|other| other != value) {
                bail!("the size {name:?} is given as both {other} and {value}");
            }
        }
        Ok(sizes)
    }

    fn read_ron(&self) -> symfuse::Result<(Graph, files::Tensors)> {
        if self.allow_kernels {
            // SAFETY: the flag is the user's word for the file.
            unsafe { files::load_graph_with_kernels(&self.graph) }
        } else {
            files::load_graph(&self.graph)
        }
    }

    pub fn options(&self) -> Options {
        let mut options = Options::default();
        options.strict = self.strict;
        options.reassociate = self.reassociate;
        options.check_nan = self.check_nan;
        options.deterministic = self.deterministic;
        options.tf32 = self.tf32;
        (options.rewrite, options.fuse) = (!self.no_rewrite, !self.no_fuse);
        (options.reuse_memory, options.streams) = (!self.no_reuse, !self.no_streams);
        options
    }
}
