//! The data for one run, gathered by name: from the user, from initialisers, or at random.

use symfuse_compiler::error::Error as Refusal;
use symfuse_compiler::ir::{Core, Init, Kind, Pick, Role, Source, SourceId};
use symfuse_compiler::scalar::Func;

use crate::{Array, DType, Error, Graph, Outputs, Program, Result, Sizes, host};

/// Random integers lie below this, unless they have a range or index something.
const INTEGER_BOUND: i64 = 10;

/// Sizes and tensors for a graph, whether inputs, variables or weights.
///
/// ```
/// use symfuse::{Feed, prelude::*};
///
/// let g = Graph::new();
/// g.output("y", g.input("x", F32, [g.size("n").hint(5)]).range(1, 2).log());
/// let mut feed = Feed::new(&g)?;
/// feed.randomize(0)?;
///
/// let outputs = feed.run(&mut Device::cpu().compile(&g)?)?;
/// assert_eq!(outputs["y"].shape(), [5]);
/// # Ok::<(), symfuse::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Feed {
    core: Core,
    given: Sizes,
    /// By source.
    tensors: Vec<Option<Array>>,
}

impl Feed {
    /// A feed for `graph` that holds nothing yet.
    pub fn new(graph: &Graph) -> Result<Feed> {
        let core = graph.core()?;
        Ok(Feed { tensors: vec![None; core.interface.sources.len()], given: Sizes::new(), core })
    }

    /// The name and dtype of each input, variable and weight.
    pub fn declared(&self) -> impl Iterator<Item = (&str, DType)> {
        self.sources().iter().map(|source| (source.name.as_str(), source.ty.dtype))
    }

    /// The dtype of the tensor called `name`.
    pub fn dtype(&self, name: &str) -> Result<DType> {
        Ok(self.sources()[self.position(name)?].ty.dtype)
    }

    /// Gives a tensor its value, in place of any earlier one.
    pub fn set(&mut self, name: &str, value: Array) -> Result<()> {
        let position = self.position(name)?;
        let source = &self.sources()[position];
        if value.dtype() != source.ty.dtype {
            let message = format!("{name:?} holds {}, but was given {}", source.ty.dtype, value.dtype());
            return Err(self.blame(source, Refusal::new(message).help(format!("convert it to {}", source.ty.dtype))));
        }
        self.tensors[position] = Some(value);
        Ok(())
    }

    /// Gives a size its value, which must agree with the tensors' shapes.
    pub fn set_size(&mut self, name: &str, value: u64) {
        self.given.insert(name.to_owned(), value);
    }

    /// Gives each size that nothing decides yet its hint.
    pub fn assume_hints(&mut self) -> Result<()> {
        for (name, hint) in self.core.interface.hints() {
            // Each is assumed alone, since with the shapes it may decide others.
            if !self.core.interface.solve(&self.given, &self.shapes())?.contains_key(&name) {
                self.given.insert(name, hint);
            }
        }
        Ok(())
    }

    /// Draws the tensors that have no value, at the hinted sizes, and returns their names.
    ///
    /// One that declares a range is uniform over it. Otherwise one with an initialiser keeps that, floats are standard
    /// normal, indices cover the axis that they index, and other integers run from 0 to 9.
    pub fn randomize(&mut self, seed: u64) -> Result<Vec<String>> {
        self.assume_hints()?;
        let sizes = self.sizes()?;
        self.require_room(&sizes)?;
        let bounds = index_bounds(&self.core, &sizes);
        let mut drawn = Vec::new();
        for ((source, tensor), bound) in self.core.interface.sources.iter().zip(&mut self.tensors).zip(bounds) {
            let dtype = source.ty.dtype;
            let below = |high: i64| Init::Uniform { low: 0.0, high: high.max(1) as f64, seed };
            let law = match source.range {
                _ if tensor.is_some() => continue,
                Some((low, high)) => Init::Uniform { low, high, seed },
                None if source.init.is_some() => continue,
                None if dtype.is_float() => Init::Normal { mean: 0.0, std: 1.0, seed },
                None if dtype == DType::Bool => below(2),
                None => below(bound.unwrap_or(INTEGER_BOUND)),
            };
            *tensor = Some(generate(source, &law, &sizes)?);
            drawn.push(source.name.clone());
        }
        Ok(drawn)
    }

    /// Every size, from those given and the tensors' shapes.
    pub fn sizes(&self) -> Result<Sizes> {
        Ok(self.core.interface.bind(&self.given, &self.shapes())?)
    }

    /// Sets the variables and weights of `program`, which is compiled from the same graph, and returns the inputs to
    /// run it on. A tensor that has no value takes that of its initialiser.
    pub fn load(&self, program: &mut Program) -> Result<Vec<(String, Array)>> {
        let mut inputs = Vec::new();
        for (source, value) in self.sources().iter().zip(self.values()?) {
            match source.role {
                Role::Input => inputs.push((source.name.clone(), value)),
                _ => program.set(&source.name, &value)?,
            }
        }
        Ok(inputs)
    }

    /// [`load`](Feed::load)s `program`, and runs it once.
    pub fn run(&self, program: &mut Program) -> Result<Outputs> {
        let inputs = self.load(program)?;
        program.with_sizes(&self.sizes()?).run(inputs.iter().map(|(name, array)| (name, array)))
    }

    pub(crate) fn core(&self) -> &Core {
        &self.core
    }

    /// The sources that have been given values.
    pub(crate) fn supplied(&self) -> impl Iterator<Item = (SourceId, &Array)> {
        self.tensors.iter().enumerate().filter_map(|(at, tensor)| Some((SourceId::new(at), tensor.as_ref()?)))
    }

    /// The value of each source.
    pub(crate) fn values(&self) -> Result<Vec<Array>> {
        let all = || self.sources().iter().zip(&self.tensors);
        let missing: Vec<_> = all().filter(|(source, given)| given.is_none() && source.init.is_none()).collect();
        if let [(first, _), ..] = missing[..] {
            let names: Vec<_> = missing.iter().map(|(source, _)| format!("{:?}: {}", source.name, source.ty)).collect();
            let refusal = Refusal::new(format!("no value was given for {}", names.join(", ")));
            return Err(self.blame(first, refusal.help("supply each under its name, or give it an initialiser")));
        }
        let sizes = self.sizes()?;
        self.require_room(&sizes)?;
        let value = |(source, given): (&Source, &Option<Array>)| match (given, &source.init) {
            (None, Some(init)) => Some(generate(source, init, &sizes)),
            _ => given.clone().map(Ok),
        };
        all().filter_map(value).collect()
    }

    /// Refuses to make the tensors that have no value, if they cannot all fit.
    fn require_room(&self, sizes: &Sizes) -> Result<()> {
        let absent = self.sources().iter().zip(&self.tensors).filter(|(_, given)| given.is_none());
        let bytes = |(source, _): (&Source, _)| {
            Some(source.ty.shape.elements().eval(sizes)? as u64 * source.ty.dtype.bytes() as u64)
        };
        let needed = absent.filter_map(bytes).fold(0, u64::saturating_add);
        Ok(host::require_room("making the inputs", needed).map_err(|refusal| refusal.help("use smaller sizes"))?)
    }

    fn sources(&self) -> &[Source] {
        &self.core.interface.sources
    }

    fn position(&self, name: &str) -> Result<usize> {
        let names = || self.declared().map(|(name, _)| name);
        names().position(|known| known == name).ok_or_else(|| Error::unknown("tensor", name, names()))
    }

    fn shapes(&self) -> Vec<(SourceId, &[usize])> {
        self.supplied().map(|(id, tensor)| (id, tensor.shape())).collect()
    }

    fn blame(&self, source: &Source, refusal: Refusal) -> Error {
        refusal.at(&self.core.interface.origins[source.origin.index()].location).into()
    }
}

fn generate(source: &Source, init: &Init, sizes: &Sizes) -> Result<Array> {
    let shape = source.ty.shape.eval(sizes).ok_or_else(|| Refusal::internal("a bound shape has no value"))?;
    Ok(init.generate(&source.name, source.ty.dtype, &shape)?)
}

/// For each source whose elements are used as indices, the size of the shortest axis that they index.
fn index_bounds(core: &Core, sizes: &Sizes) -> Vec<Option<i64>> {
    let mut of_node = vec![None; core.nodes().len()];
    let mut of_source = vec![None; core.interface.sources.len()];
    let limit = |slot: &mut Option<i64>, bound: Option<i64>| *slot = slot.iter().copied().chain(bound).min();
    for id in core.ids().rev() {
        let (node, bound) = (&core[id], of_node[id.index()]);
        match &node.kind {
            Kind::Source(source, _) => of_source[source.index()] = bound,
            Kind::View(_) | Kind::Map(Func::Cast(_)) => limit(&mut of_node[node.args[0].index()], bound),
            Kind::Gather(picks) | Kind::Scatter(_, picks) => {
                let axes =
                    picks.iter().zip(core[node.args[0]].ty.shape.iter()).filter(|(pick, _)| **pick == Pick::Index);
                // The indices are the last arguments.
                axes.rev()
                    .zip(node.args.iter().rev())
                    .for_each(|((_, size), arg)| limit(&mut of_node[arg.index()], size.eval(sizes)));
            }
            _ => {}
        }
    }
    of_source
}
