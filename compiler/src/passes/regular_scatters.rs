//! Regular scatters: one that adds at known indices which advance evenly, as the gradient of a resize does, becomes a sum over windows.
//!
//! If element `i` is added at `i / 2`, then the result at `j` is the sum of the elements `2 * j` and `2 * j + 1`. In general the
//! window of `j` starts near `j` times the ratio of the two extents, and a table tells which of its taps belong to `j`. That needs
//! no atomics and no pass to clear the result, and it fuses with its neighbours.

use std::collections::HashMap;

use super::{Graph, Site};
use crate::array::Array;
use crate::error::Result;
use crate::ir::{Builder, Casts, Core, Kind, NodeId, Pick, View};
use crate::reference::evaluate_node;
use crate::scalar::{Func, Reducer};
use crate::size::{Shape, Size, Sizes};

/// The longest axis, and the most nodes that are evaluated for its indices.
const MAX_EXTENT: i64 = 1 << 14;
const MAX_NODES: usize = 64;
const MAX_TAPS: i64 = 64;
/// The windows may have this many taps for each element, or for each result if those are more.
const MAX_WASTE: i64 = 4;

/// Where the scatter finds its coordinate along one axis of its result.
struct Coordinate {
    /// The axis of the elements that it follows from.
    axis: usize,
    /// Unless it is their very position there.
    windows: Option<Windows>,
}

struct Windows {
    /// The extents of the elements and of the result.
    from: i64,
    to: i64,
    /// The window of `j` starts at `j * from / to + shift`.
    shift: i64,
    taps: i64,
    /// For each result and tap, whether that element is added there.
    belongs: Vec<bool>,
}

pub fn run(graph: &Graph<'_>) -> Result<Option<Core>> {
    graph.replace(|id| coordinates(&graph.core, id), add_sums)
}

fn coordinates(core: &Core, id: NodeId) -> Option<Vec<Coordinate>> {
    let (Kind::Scatter(Some(Reducer::Sum), picks), [_, elements, indices @ ..]) = (&core[id].kind, &core[id].args[..])
    else {
        return None;
    };
    let shape = &core[*elements].ty.shape;
    let mut indices = indices.iter();
    let coordinate = |(pick, extent): (&Pick, &Size)| match *pick {
        Pick::Axis(axis) => Some(Coordinate { axis, windows: None }),
        Pick::Index => {
            let (axis, targets) = known_along_one_axis(core, *indices.next()?)?;
            Some(Coordinate { axis, windows: Some(Windows::of(&targets, extent.as_constant()?)?) })
        }
    };
    let found = picks.iter().zip(core[id].ty.shape.iter()).map(coordinate).collect::<Option<Vec<_>>>()?;
    let is_used_once = |axis: usize| match found.iter().filter(|coordinate| coordinate.axis == axis).count() {
        0 => shape[axis] == 1,
        uses => uses == 1,
    };
    (0..shape.len()).all(is_used_once).then_some(found)
}

/// The one axis along which `index` varies, and its values there, if they depend on no source.
fn known_along_one_axis(core: &Core, index: NodeId) -> Option<(usize, Vec<i64>)> {
    let (shape, beneath) = (&core[index].ty.shape, core.peel(core.element(index), Casts::None));
    let &[axis] = &Vec::from_iter((0..shape.len()).filter(|&axis| core.varies(&beneath, axis)))[..] else {
        return None;
    };
    shape[axis].as_constant().filter(|&extent| extent <= MAX_EXTENT)?;
    let line = View::new(shape.select(&[axis]), |along| {
        let point = Vec::from_iter((0..shape.len()).map(|at| if at == axis { along[0].clone() } else { Size::ZERO }));
        beneath.at(&point).index
    });
    let values = evaluated(core, beneath.node, &mut HashMap::new())?;
    Some((axis, evaluate_node(&Kind::View(line), &[&values], &Sizes::new()).ok()?.to_vec().ok()?))
}

fn evaluated(core: &Core, id: NodeId, known: &mut HashMap<NodeId, Option<Array>>) -> Option<Array> {
    if let Some(value) = known.get(&id) {
        return value.clone();
    }
    let node = &core[id];
    let is_plain =
        matches!(node.kind, Kind::Constant(_) | Kind::Fill(..) | Kind::Iota(..) | Kind::View(_) | Kind::Map(_));
    let is_small = node.ty.shape.elements().as_constant().is_some_and(|elements| elements <= MAX_EXTENT);
    known.insert(id, None);
    (is_plain && is_small && known.len() <= MAX_NODES).then_some(())?;
    let args = node.args.iter().map(|&arg| evaluated(core, arg, known)).collect::<Option<Vec<_>>>()?;
    let value = match &node.kind {
        Kind::Constant(array) => array.clone(),
        kind => evaluate_node(kind, &Vec::from_iter(&args), &Sizes::new()).ok()?,
    };
    known.insert(id, Some(value.clone()));
    Some(value)
}

impl Windows {
    /// For elements that are added at `targets` among `to` results.
    fn of(targets: &[i64], to: i64) -> Option<Windows> {
        let from = targets.len() as i64;
        (to <= MAX_EXTENT && targets.iter().all(|target| (0..to).contains(target))).then_some(())?;
        let offsets = Vec::from_iter((0..).zip(targets).map(|(at, target)| at - target * from / to));
        let shift = *offsets.iter().min()?;
        let taps = offsets.iter().max()? - shift + 1;
        (taps <= MAX_TAPS && taps * to <= MAX_WASTE * from.max(to)).then_some(())?;
        let mut belongs = vec![false; (to * taps) as usize];
        targets
            .iter()
            .zip(offsets)
            .for_each(|(target, offset)| belongs[(target * taps + offset - shift) as usize] = true);
        Some(Windows { from, to, shift, taps, belongs })
    }

    /// The sums of `x` along `axis`.
    fn add(self, b: &mut Builder<'_>, x: NodeId, axis: usize) -> Result<NodeId> {
        let Windows { from, to, shift, taps, belongs } = self;
        let (dtype, tap) = (b[x].ty.dtype, b[x].ty.shape.len());
        let shape: Shape = b[x].ty.shape.with(axis, to.into()).iter().cloned().chain([taps.into()]).collect();
        let at = shape.indices();
        let position = (&at[axis] * from).floor_div(&to.into()) + shift + &at[tap];
        let mut index = at[..tap].to_vec();
        index[axis] = position.clone();
        let mut terms =
            b.view(x, View::masked(shape.clone(), index, vec![Size::from(from - 1) - &position, position]))?;
        if belongs.contains(&false) {
            let table = b.add(Kind::Constant(Array::new([to as usize, taps as usize], belongs)?), &[])?;
            let belongs = b.view(table, View::new(shape.clone(), |at| vec![at[axis].clone(), at[tap].clone()]))?;
            let zeros = b.fill(dtype, shape, 0)?;
            terms = b.map(Func::Select, &[belongs, terms, zeros])?;
        }
        b.reduce(Reducer::Sum, terms, [tap])
    }
}

fn add_sums(b: &mut Builder<'_>, site: Site<'_>, coordinates: Vec<Coordinate>) -> Result<NodeId> {
    let (base, mut sums) = (site.args[0], site.args[1]);
    let mut index = vec![Size::ZERO; b[sums].ty.shape.len()];
    for (Coordinate { axis, windows }, at) in coordinates.into_iter().zip(site.node.ty.shape.indices()) {
        index[axis] = at;
        sums = windows.map_or(Ok(sums), |windows| windows.add(b, sums, axis))?;
    }
    let sums = b.view(sums, View::new(site.node.ty.shape.clone(), |_| index))?;
    b.map(Func::Add, &[base, sums])
}
