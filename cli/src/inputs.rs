//! The flags that name a graph and its data.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use symfuse::files::{self, Tensors};
use symfuse::{Array, DType, Feed, Graph, Number, Options, Sizes, onnx};

use crate::remark;

#[derive(clap::Args)]
pub struct GraphArgs {
    /// A .ron or .onnx file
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
    /// Load a graph that has kernels of its own, which are code that can do anything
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
}

#[derive(clap::Args)]
pub struct DataArgs {
    /// A .safetensors or .npz file of named tensors, NAME=FILE.npy or NAME=NUMBER [default: random data]
    #[arg(long, value_name = "DATA")]
    inputs: Vec<String>,
    /// More data, as for --inputs
    #[arg(value_name = "DATA")]
    more: Vec<String>,
    /// The seed of the random data, and of a shuffle
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

pub fn named_size(text: &str) -> Result<(String, u64), &'static str> {
    let parsed = text.rsplit_once('=').and_then(|(name, value)| Some((name.to_owned(), value.parse().ok()?)));
    parsed.ok_or("expected a name and a whole number, as in batch=32")
}

/// The tensors that the flags name.
#[derive(Default)]
pub struct Data {
    /// Each with its name. What the graph does not declare is passed over.
    files: Vec<(String, Tensors)>,
    /// Each with its name, and whether it was typed as a number, which has no dtype of its own.
    named: Vec<(String, Array, bool)>,
}

impl GraphArgs {
    /// The graph, and a feed that holds its stored weights and the sizes given.
    pub fn load(&self) -> Result<(Graph, Feed)> {
        self.feed(Data::default())
    }

    /// As [`load`](Self::load), with the data that the flags name. If they name none some is drawn, and a line says so.
    pub fn load_with(&self, data: &DataArgs) -> Result<(Graph, Feed, Option<String>)> {
        let (graph, mut feed) = self.feed(data.read()?)?;
        let drawn =
            if data.inputs.is_empty() && data.more.is_empty() { feed.randomize(data.seed)? } else { Vec::new() };
        let names = drawn.iter().map(|name| format!("{name:?}")).collect::<Vec<_>>();
        let said = format!("inputs: random data (seed {}) for {}", data.seed, shortened(&names));
        Ok((graph, feed, (!drawn.is_empty()).then_some(said)))
    }

    /// The graph and its stored weights. The inputs that an ONNX model takes as constants are removed from `data`.
    pub fn read(&self, data: &mut Data) -> Result<(Graph, Tensors)> {
        if !self.is_onnx() {
            ensure!(self.dtype.is_none(), "--dtype applies to ONNX models: a RON graph states its own dtypes");
            return Ok(self.read_ron()?);
        }
        let mut options = onnx::Options::default();
        (options.dtype, options.sizes) = (self.dtype, self.sizes()?);
        options.inputs.extend(data.files.iter().flat_map(|(_, tensors)| tensors.clone()));
        options.inputs.extend(data.named.iter().map(|(name, array, _)| (name.clone(), array.clone())));
        let model = onnx::load_with(&self.graph, &options)?;

        data.files.iter_mut().for_each(|(_, tensors)| tensors.retain(|name, _| !model.bound.contains(name)));
        data.named.retain(|(name, ..)| !model.bound.contains(name));
        let sizes = model.fixed.iter().filter(|(name, _)| !options.sizes.contains_key(*name));
        let constants = model.bound.iter().map(|name| format!("{name:?}"));
        let constants: Vec<_> = constants.chain(sizes.map(|(name, value)| format!("{name} = {value}"))).collect();
        if !constants.is_empty() {
            remark("note", format_args!("the model was imported with {} fixed", shortened(&constants)));
        }
        Ok((model.graph, model.weights))
    }

    fn feed(&self, mut data: Data) -> Result<(Graph, Feed)> {
        let (graph, weights) = self.read(&mut data)?;
        let mut feed = Feed::new(&graph)?;
        // An ONNX model has taken its sizes already.
        self.sizes()?.iter().filter(|_| !self.is_onnx()).for_each(|(name, value)| feed.set_size(name, *value));
        supply_all(&mut feed, weights, &graph.weights_file().unwrap_or_default())?;
        data.files.into_iter().try_for_each(|(file, tensors)| supply_all(&mut feed, tensors, &file))?;
        for (name, array, is_number) in data.named {
            let dtype = feed.dtype(&name)?;
            match is_number {
                true => feed.set(&name, converted(&name, &array, dtype, dtype.is_float())?)?,
                false => supply(&mut feed, &name, array)?,
            }
        }
        Ok((graph, feed))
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

impl DataArgs {
    pub fn read(&self) -> Result<Data> {
        let mut data = Data::default();
        for text in self.inputs.iter().chain(&self.more) {
            match text.split_once('=').filter(|_| !Path::new(text).exists()) {
                Some((name, value)) => data.named.push(match number(value) {
                    Some(array) => (name.into(), array, true),
                    None => (name.into(), files::read_array(value)?, false),
                }),
                None => data.files.push((text.clone(), files::read(text)?)),
            }
        }
        Ok(data)
    }
}

fn number(text: &str) -> Option<Array> {
    let integer = || text.parse::<i64>().map(Array::from).or_else(|_| text.parse::<u64>().map(Array::from)).ok();
    let float = || text.parse::<f64>().map(Array::from).ok();
    // An integer has no -0.
    let integer = || integer().filter(|_| text != "-0");
    text.parse::<bool>().map(Array::from).ok().or_else(integer).or_else(float)
}

/// Supplies the tensors of `file` that the graph declares. A real checkpoint often holds others.
fn supply_all(feed: &mut Feed, mut tensors: Tensors, file: &str) -> Result<()> {
    let declared: Vec<_> = feed.declared().filter_map(|(name, _)| tensors.remove_entry(name)).collect();
    if !tensors.is_empty() {
        let unused: Vec<_> = tensors.keys().map(|name| format!("{name:?}")).collect();
        remark("note", format_args!("{file}: the graph has no use for {}", shortened(&unused)));
    }
    declared.into_iter().try_for_each(|(name, array)| supply(feed, &name, array)).context(file.to_owned())
}

fn supply(feed: &mut Feed, name: &str, mut array: Array) -> Result<()> {
    let (given, dtype) = (array.dtype(), feed.dtype(name)?);
    if given != dtype {
        array = converted(name, &array, dtype, given.is_float() && dtype.is_float())?;
        remark("note", format_args!("{name:?} was converted from {given} to {dtype}"));
    }
    Ok(feed.set(name, array)?)
}

/// `array` as `dtype`, unless a value would change. If `may_round`, only overflowing counts as a change.
fn converted(name: &str, array: &Array, dtype: DType, may_round: bool) -> Result<Array> {
    let result = array.cast(dtype)?;
    let kept = |old: Number, new: Number| match (old, new) {
        _ if may_round => old.to_f64().is_finite() == new.to_f64().is_finite(),
        (Number::Int(old), Number::Int(new)) => old == new,
        (Number::Int(int), Number::Float(float)) | (Number::Float(float), Number::Int(int)) => {
            float == int as f64 && float as i128 == int
        }
        _ => old.to_f64() == new.to_f64(),
    };
    if let Some((old, new)) = array.scalars().zip(result.scalars()).find(|(old, new)| !kept(old.number(), new.number()))
    {
        let help = format!("convert it to {dtype} yourself, or declare it as {}", array.dtype());
        bail!("{name:?} holds {dtype}, in which the value {old} would become {new}\n  help: {help}");
    }
    Ok(result)
}

fn shortened(names: &[String]) -> String {
    match names.split_at_checked(5) {
        Some((first, rest @ [_, _, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
