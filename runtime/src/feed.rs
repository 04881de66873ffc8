//! The data for one run, gathered by name: from the user, from initialisers, or at random.

use symfuse_compiler::error::Error as Refusal;
use symfuse_compiler::ir::{Core, Init, Role, Source, SourceId};

use crate::files::Tensors;
use crate::indices::index_bounds;
use crate::offer::{Matching, Offer};
use crate::{Array, DType, Error, Graph, Mesh, Outputs, Program, Result, Sizes, conversion, host};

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
    /// By source. One of another dtype than is declared has been checked, and is converted when it is used.
    tensors: Vec<Option<Array>>,
    offers: Vec<Offer>,
}

impl Feed {
    /// A feed for `graph` that holds nothing yet.
    pub fn new(graph: &Graph) -> Result<Feed> {
        Feed::on_mesh(graph, &Mesh::default())
    }

    /// The same for one rank of `mesh`.
    pub fn on_mesh(graph: &Graph, mesh: &Mesh) -> Result<Feed> {
        let core = graph.core_on(mesh)?;
        Ok(Feed { tensors: vec![None; core.interface.sources.len()], given: Sizes::new(), offers: Vec::new(), core })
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

    /// As [`set`](Feed::set), for a value of any dtype. Floats may round to a narrower float, and any other change of
    /// a value is refused.
    ///
    /// The conversion is put off until the tensor is used, so [`Batches`](crate::Batches) converts one batch at a time.
    pub fn set_converted(&mut self, name: &str, value: Array) -> Result<()> {
        let position = self.position(name)?;
        let dtype = self.sources()[position].ty.dtype;
        let checked = conversion::check(name, &value, dtype, value.dtype().is_float() && dtype.is_float());
        checked.map_err(|refusal| refusal.help(format!("convert it to {dtype} yourself, if that is what you mean")))?;
        self.tensors[position] = Some(value);
        Ok(())
    }

    /// As [`set_converted`](Feed::set_converted), for a number that was typed and so has no dtype of its own.
    #[doc(hidden)]
    pub fn set_number(&mut self, name: &str, value: &Array) -> Result<()> {
        let dtype = self.dtype(name)?;
        conversion::check(name, value, dtype, dtype.is_float())?;
        self.set(name, value.cast(dtype)?)
    }

    /// Notes that the user offered `tensors`, whether or not the graph declares them. Messages call them `from`.
    #[doc(hidden)]
    pub fn note_offer(&mut self, from: &str, tensors: &Tensors) {
        self.offers.push(Offer::new(from, tensors));
    }

    /// Fails if what was offered suggests that a tensor which has no value, and one of these `roles`, was meant to.
    #[doc(hidden)]
    pub fn check_offers(&self, roles: &[Role]) -> Result<()> {
        let updated = self.updated();
        let matching = Matching::new(&self.core.interface, &updated, &self.offers);
        let is_wanted = |&id: &SourceId| {
            roles.contains(&self.core.interface[id].role) && (matching.is_left_out(id) || matching.is_misnamed(id))
        };
        let wanted: Vec<_> = self.unset().filter(is_wanted).collect();
        if wanted.is_empty() {
            return Ok(());
        }
        let mut help = advice(&matching).to_owned();
        if wanted.iter().all(|&id| self.core.interface[id].init.is_some()) {
            help += "; `--partial-weights` leaves them to their initialisers";
        }
        Err(matching.refusal(&wanted).help(help).into())
    }

    /// The names of the graph's outputs.
    #[doc(hidden)]
    pub fn output_names(&self) -> impl Iterator<Item = &str> {
        self.core.outputs.iter().filter_map(|(output, _)| output.name())
    }

    /// The role of the tensor called `name`, if there is one.
    #[doc(hidden)]
    pub fn role(&self, name: &str) -> Option<Role> {
        self.sources().iter().find(|source| source.name == name).map(|source| source.role)
    }

    /// Gives a size its value, which must agree with the tensors' shapes.
    pub fn set_size(&mut self, name: &str, value: u64) {
        self.given.insert(name.to_owned(), value);
    }

    /// Gives each size that nothing decides yet its hint.
    pub fn assume_hints(&mut self) -> Result<()> {
        let hints = self.core.interface.needed_hints(&self.given, &self.shapes())?;
        self.given.extend(hints);
        Ok(())
    }

    /// Draws the tensors that have no value, at the hinted sizes, and returns their names.
    ///
    /// One that declares a range is uniform over it. Otherwise one with an initialiser keeps that, floats are standard
    /// normal, indices cover the axis that they index, and other integers run from 0 to 9.
    pub fn randomize(&mut self, seed: u64) -> Result<Vec<String>> {
        self.assume_hints()?;
        let sizes = self.sizes()?;
        self.require_memory(&sizes)?;
        let bounds = index_bounds(&self.core, &sizes);
        let mut drawn = Vec::new();
        for ((source, tensor), bound) in self.core.interface.sources.iter().zip(&mut self.tensors).zip(bounds) {
            let dtype = source.ty.dtype;
            let below = |high: i64| Init::Uniform { low: 0.0, high: high.max(1) as f64, seed };
            let law = match source.range {
                _ if tensor.is_some() => continue,
                Some((low, high)) => Init::Uniform { low, high, seed },
                None if source.init.is_some() => continue,
                None if dtype.real().is_float() || dtype.is_fp8() => Init::Normal { mean: 0.0, std: 1.0, seed },
                None if dtype == DType::Bool => below(2),
                None => below(bound.unwrap_or(INTEGER_BOUND).min(positive_values(dtype))),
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

    /// Whether some sizes depend on data, and so are not among [`Feed::sizes`].
    pub fn has_measured_sizes(&self) -> bool {
        self.core.measures().next().is_some()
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

    /// The values that its variables and weights have been given.
    #[doc(hidden)]
    pub fn stored(&self) -> Tensors {
        let named = self.supplied().map(|(id, array)| (&self.sources()[id.index()], array));
        named
            .filter(|(source, _)| source.role != Role::Input)
            .map(|(source, array)| (source.name.clone(), array.clone()))
            .collect()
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
        self.require(|_| true)?;
        let sizes = self.sizes()?;
        self.require_memory(&sizes)?;
        let value = |(source, given): (&Source, &Option<Array>)| match given {
            Some(array) => Some(conversion::convert(array, source.ty.dtype)),
            None => source.init.as_ref().map(|init| generate(source, init, &sizes)),
        };
        self.sources().iter().zip(&self.tensors).filter_map(value).collect()
    }

    /// Fails if an input has neither a value nor a default.
    pub(crate) fn require_inputs(&self) -> Result<()> {
        self.require(|source| source.role == Role::Input)
    }

    /// Fails if a source that `counts` has neither a value nor an initialiser.
    fn require(&self, counts: impl Fn(&Source) -> bool) -> Result<()> {
        let interface = &self.core.interface;
        let missing: Vec<_> =
            self.unset().filter(|&id| interface[id].init.is_none() && counts(&interface[id])).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let updated = self.updated();
        let matching = Matching::new(interface, &updated, &self.offers);
        Err(matching.refusal(&missing).help(advice(&matching)).into())
    }

    /// The sources that have not been given values.
    fn unset(&self) -> impl Iterator<Item = SourceId> {
        (0..self.tensors.len()).filter(|&at| self.tensors[at].is_none()).map(SourceId::new)
    }

    /// For each source, whether a run updates it.
    fn updated(&self) -> Vec<bool> {
        let mut updated = vec![false; self.tensors.len()];
        self.core.updates.iter().for_each(|(variable, _)| updated[variable.index()] = true);
        updated
    }

    /// Refuses to make the tensors that have no value, if they cannot all fit.
    fn require_memory(&self, sizes: &Sizes) -> Result<()> {
        let absent = self.sources().iter().zip(&self.tensors).filter(|(_, given)| given.is_none());
        let needed = absent.filter_map(|(source, _)| source.ty.bytes(sizes)).fold(0, u64::saturating_add);
        Ok(host::require_memory("making the inputs", needed).map_err(|refusal| refusal.help("use smaller sizes"))?)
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

/// What to do about tensors that have no value.
fn advice(matching: &Matching<'_>) -> &'static str {
    match matching.has_unused() {
        true => "tensors are matched by name, so rename one that is meant, or pass it as NAME=FILE.npy",
        false => "supply each under its name",
    }
}

/// How many values of an integer dtype are not negative, at most.
fn positive_values(dtype: DType) -> i64 {
    1 << (dtype.bits() - u32::from(dtype.is_signed())).min(62)
}
