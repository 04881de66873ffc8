//! The reference evaluator: a core graph computed on the host, node by node.
//!
//! It is the `cpu` device, and the oracle that every rule and kernel is judged by, so it shares nothing with the later
//! stages. Each node's result is rounded to its dtype, unless it is a product that awaits its `bias`, and no result
//! depends on the number of threads.

mod collective;
mod concat;
mod custom;
mod decompose;
mod fft;
mod gather;
mod init;
mod linalg;
mod loops;
mod map;
mod matmul;
mod nest;
mod reduce;
mod rounding;
mod sample;
mod scan;
mod scatter;
mod sort;
mod strided;
#[cfg(test)]
mod tests;
mod view;
mod widen;
mod window_sum;

use std::collections::{HashMap, HashSet};

pub use collective::exchanged;
pub(crate) use rounding::with_fused_bias;
use strided::Strided;
pub(crate) use widen::widen;
use window_sum::WindowSum;

use crate::array::{Array, Spares};
use crate::error;
use crate::fault::{Fault, FaultKind};
use crate::ir::{Collective, Core, Kind, MaskedRow, NodeId, Origin, OriginId, SourceId, Type};
use crate::size::{Shape, Sizes};

/// Why an evaluation stopped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error<F = Fault> {
    /// The sizes or sources do not fit the graph, or a tensor does not fit in memory.
    #[error("{0}")]
    Refused(#[from] error::Error),
    /// The data was at fault.
    #[error("{0}")]
    Fault(F),
}

/// The results of one run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Evaluated {
    /// One for each of [`Core::outputs`].
    pub outputs: Vec<Array>,
    /// One for each of [`Core::updates`].
    pub updates: Vec<Array>,
}

/// What an evaluation needs from outside its graph.
pub trait Surroundings {
    /// Whether a loop should end with a fault.
    fn is_interrupted(&self) -> bool {
        false
    }

    /// The elements that this rank gets from `collective`, to which it gives `own`.
    fn exchange(&self, collective: &Collective, _own: Array) -> error::Result<Array> {
        Err(error::Error::new(format!("there are no other ranks along {:?}", collective.axis)))
    }
}

/// The surroundings of a single rank that nothing interrupts.
struct Alone;

impl Surroundings for Alone {}

/// Runs `core`. `sources` has an array for each source of its interface, in order.
pub fn evaluate(core: &Core, sizes: &Sizes, sources: &[Array]) -> Result<Evaluated, Error> {
    evaluate_in(core, sizes, sources, &Alone)
}

/// As [`evaluate`], with other ranks or threads `around` it.
pub fn evaluate_in(
    core: &Core,
    sizes: &Sizes,
    sources: &[Array],
    around: &dyn Surroundings,
) -> Result<Evaluated, Error> {
    let mut outputs = values_of(core, sizes, sources, &core.results().collect::<Vec<_>>(), around)?;
    let are_complex =
        core.output_types().map(|ty| ty.dtype).chain(core.updates.iter().map(|(id, _)| core.interface[*id].ty.dtype));
    for (result, _) in outputs.iter_mut().zip(are_complex).filter(|(_, dtype)| dtype.is_complex()) {
        *result = result.to_complex()?;
    }
    let updates = outputs.split_off(core.outputs.len());
    Ok(Evaluated { outputs, updates })
}

/// `sizes` and the sizes that `core` measures.
pub fn measure(core: &Core, sizes: &Sizes, sources: &[Array]) -> Result<Sizes, Error> {
    let mut sizes = sizes.clone();
    for round in core.rounds_of_measures()? {
        let values = evaluate_nodes(core, &sizes, sources, &Vec::from_iter(round.iter().map(|(_, node)| *node)))?;
        for ((name, _), value) in round.into_iter().zip(values) {
            sizes.insert(name.to_owned(), core.interface.measured(name, value.item()?)?);
        }
        sizes = core.interface.bind(&sizes, &[])?;
    }
    Ok(sizes)
}

/// The most maps that are done together, all of whose operands are alive at once.
const MAX_CHAIN: usize = 4;

/// The values of the `wanted` nodes. Only what they depend on is computed, and it is freed after its last use.
pub fn evaluate_nodes(core: &Core, sizes: &Sizes, sources: &[Array], wanted: &[NodeId]) -> Result<Vec<Array>, Error> {
    values_of(core, sizes, sources, wanted, &Alone)
}

fn values_of(
    core: &Core,
    sizes: &Sizes,
    sources: &[Array],
    wanted: &[NodeId],
    around: &dyn Surroundings,
) -> Result<Vec<Array>, Error> {
    let live = core.reachable(wanted.iter().copied());
    let order = || core.ids().filter(|id| live[id.index()]);
    let users = core.users_for(wanted);
    let mut uses = Vec::from_iter(core.ids().map(|id| users.count(id)));

    let mut values: Vec<Option<Strided>> = vec![None; live.len()];
    let mut take = |values: &mut [Option<Strided>], id: NodeId| {
        uses[id.index()] -= 1;
        let value = if uses[id.index()] == 0 { values[id.index()].take() } else { values[id.index()].clone() };
        value.expect("a value is kept until its last use")
    };
    let mut tuples: HashMap<NodeId, Vec<Option<Array>>> = HashMap::new();
    let window_sums =
        HashMap::<_, _>::from_iter(order().filter_map(|id| Some((id, WindowSum::of(core, &users, id, sizes)?))));
    let skipped = HashSet::<_>::from_iter(window_sums.values().flat_map(|sum| sum.skipped));
    // The steps that the value of a node has yet to take.
    let mut chains = HashMap::<NodeId, Vec<map::Step>>::new();
    let as_step = |id: NodeId| match core[id].kind {
        Kind::Map(func) if map::is_step(func, core[id].ty.dtype) => Some(func),
        _ => None,
    };
    let (spares, mut last_read) = (Spares, Vec::new());
    for id in order().filter(|id| !skipped.contains(id)) {
        let node = &core[id];
        let window_sum = window_sums.get(&id);
        let mut args: Vec<_> =
            window_sum.map_or(&node.args[..], |sum| &sum.args).iter().map(|&arg| take(&mut values, arg)).collect();
        let blame = |error| match error {
            Error::Refused(error) => Error::Refused(error::Error::at(error, &core.origin(id).location)),
            Error::Fault(kind) => {
                Error::Fault(Fault { kind, origin: core.interface.origins[node.origin.index()].clone() })
            }
        };
        // A map may take the memory of its first argument for its result.
        let lent = args.iter().skip(usize::from(matches!(node.kind, Kind::Map(_)))).map(|arg| arg.data.clone());
        std::mem::replace(&mut last_read, lent.collect()).into_iter().for_each(|array| spares.keep(array));
        if let Some(func) = as_step(id) {
            let first = args.remove(0);
            let mut steps = chains.remove(&node.args[0]).unwrap_or_default();
            steps.push((func, args.pop()));
            let goes_on = |user: NodeId| as_step(user).is_some() && core[user].args[0] == id;
            if users.only(id).is_some_and(goes_on) && steps.len() < MAX_CHAIN {
                values[id.index()] = Some(first);
                chains.insert(id, steps);
            } else {
                values[id.index()] = Some(map::chain(first, &steps).map_err(|error| blame(error.into()))?);
            }
            continue;
        }
        if let Some(sum) = window_sum {
            values[id.index()] = sum.evaluate(&args[0], &args[1], sizes)?;
            if values[id.index()].is_some() {
                continue;
            }
            let [view, product] = sum.skipped.map(|skipped| &core[skipped]);
            args[0] = compute(&view.kind, &view.ty, args[..1].to_vec(), sizes, sources).map_err(blame)?;
            args = vec![compute(&product.kind, &product.ty, args, sizes, sources).map_err(blame)?];
        }
        match &node.kind {
            Kind::Loop(it) => {
                let args = args.iter().map(Strided::to_array).collect::<error::Result<Vec<_>>>()?;
                let elements = loops::repeat(it, &args, sizes, around)?;
                let elements = elements.ok_or_else(|| blame(Error::Fault(FaultKind::Interrupted)))?;
                tuples.insert(id, elements.into_iter().map(Some).collect());
            }
            Kind::Attention(masked_row) => {
                let args = args.iter().map(Strided::to_array).collect::<error::Result<Vec<_>>>()?;
                tuples.insert(id, attention(*masked_row, args, core.origin(id))?.into_iter().map(Some).collect());
            }
            Kind::Sort(it) => {
                let keep = extents(&[&it.keep].into_iter().collect(), sizes)?[0];
                tuples.insert(id, sort::sort(it, keep, &args[0])?.into_iter().map(Some).collect());
            }
            Kind::Factor(kind) => {
                tuples.insert(id, linalg::factor(*kind, &args[0]).map_err(blame)?.into_iter().map(Some).collect());
            }
            Kind::Decompose(kind) => {
                let elements = decompose::decompose(*kind, &args[0]).map_err(|error| blame(error.into()))?;
                tuples.insert(id, elements.into_iter().map(Some).collect());
            }
            Kind::Fft(it) => {
                let keep = extents(&[&it.keep].into_iter().collect(), sizes)?[0];
                tuples.insert(id, fft::fft(it.axis, keep, &args)?.into_iter().map(Some).collect());
            }
            Kind::Custom(it) => {
                let outputs = custom::launch(it, &args, sizes, core.origin(id)).map_err(|error| blame(error.into()))?;
                tuples.insert(id, outputs.into_iter().map(Some).collect());
            }
            Kind::Collective(it) => {
                let received = around.exchange(it, args[0].to_array()?)?;
                values[id.index()] = Some(received.reshape(extents(&node.ty.shape, sizes)?)?.into());
                continue;
            }
            Kind::TupleElement(at, _) => {
                values[id.index()] = tuples.get_mut(&node.args[0]).and_then(|all| all[*at].take()).map(Strided::from);
                continue;
            }
            _ => {}
        }
        values[id.index()] = Some(compute(&node.kind, &node.ty, args, sizes, sources).map_err(blame)?);
    }
    wanted.iter().map(|&id| Ok(take(&mut values, id).to_array()?)).collect()
}

/// The value of one node that is not a source. `sizes` holds whatever symbols `kind` mentions.
pub fn evaluate_node(kind: &Kind, args: &[&Array], sizes: &Sizes) -> Result<Array, Error<FaultKind>> {
    let type_of = |array: &&Array| Type { dtype: array.dtype(), shape: array.shape().iter().copied().collect() };
    let types: Vec<_> = args.iter().map(type_of).collect();
    let ty = kind.result(&types.iter().collect::<Vec<_>>())?;
    let args: Vec<_> = args.iter().map(|&array| Strided::from(array.clone())).collect();
    Ok(compute(kind, &ty, args, sizes, &[])?.to_array()?)
}

fn compute(
    kind: &Kind,
    ty: &Type,
    args: Vec<Strided>,
    sizes: &Sizes,
    sources: &[Array],
) -> Result<Strided, Error<FaultKind>> {
    let dtype = ty.dtype;
    let shape = &extents(&ty.shape, sizes)?[..];
    let array = match kind {
        Kind::Scatter(reducer, picks) => scatter::scatter(*reducer, picks, &args[0], &args[1], &args[2..])?,
        _ if Array::count(dtype, shape)? == 0 => Array::build(dtype, shape, |_| {})?,
        Kind::Source(id, _) => match sources.get(id.index()).map(Array::to_pairs) {
            Some(array) if array.dtype() == dtype && array.shape() == shape => array,
            _ => return Err(error::Error::internal(format!("source {id} was not given as {dtype}{shape:?}")).into()),
        },
        Kind::Constant(array) => array.clone(),
        Kind::Fill(value, _) => return Ok(view::fill(*value, shape)?),
        Kind::Iota(value, _) => view::iota(value, shape, sizes)?,
        Kind::View(view) => return Ok(view::view(view, &args[0], shape, sizes)?),
        Kind::Map(func) => return Ok(map::map(*func, args, dtype)?),
        Kind::Reduce(reducer, axes) => return Ok(reduce::reduce(*reducer, axes, &args[0])?),
        Kind::Matmul(dtype) => matmul::matmul(&args[0], &args[1], *dtype, shape)?,
        Kind::Solve(triangle) => linalg::solve(*triangle, &args[0], &args[1])?,
        Kind::Sample => sample::sample(&args[0], &args[1..], shape)?,
        Kind::Gather(picks) => gather::gather(picks, &args[0], &args[1..])?,
        Kind::Concat(axis) => concat::concat(*axis, &args, shape)?,
        Kind::Scan(reducer, axis) => scan::scan(*reducer, *axis, &args[0])?,
        Kind::Assert(claim) => match args[1].to_array()?.words::<i64>()[0] {
            position @ 0.. => return Err(Error::Fault(claim.failed(position))),
            _ => return Ok(args[0].clone()),
        },
        _ => return Err(error::Error::internal(format!("`{kind}` has no value of its own")).into()),
    };
    Ok(array.into())
}

/// The tuples of attention, by the plain nodes that define it.
fn attention(masked_row: MaskedRow, args: Vec<Array>, origin: &Origin) -> Result<Vec<Array>, Error> {
    let mut plain = Core::default();
    plain.interface.origins.push(origin.clone());
    let origin = OriginId::new(0);
    let mut sources = Vec::new();
    for (at, arg) in args.iter().enumerate() {
        let ty = Type { dtype: arg.dtype(), shape: arg.shape().iter().copied().collect() };
        sources.push(plain.add(Kind::Source(SourceId::new(at), ty), &[], origin)?);
    }
    let tuples = plain.builder(origin).plain_attention(masked_row, &sources, args[0].dtype())?;
    evaluate_nodes(&plain, &Sizes::new(), &args, &tuples)
}

fn extents(shape: &Shape, sizes: &Sizes) -> error::Result<Vec<usize>> {
    shape.eval(sizes).ok_or_else(|| error::Error::new(format!("the shape {shape} has no value at the sizes {sizes:?}")))
}
