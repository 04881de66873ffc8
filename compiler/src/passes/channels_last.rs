//! Keeps the channels of a convolution last in memory (NHWC), through all that comes before the next one.
//!
//! Every value is row-major, so another order is a node with its axes permuted, behind a view that puts them back. A
//! convolution is a matmul whose result is `[pixels, channels]`, viewed as NCHW. This pass sinks that view:
//!
//! ```text
//! relu(to_nchw(matmul))   becomes   to_nchw(relu(matmul))
//! ```
//!
//! It then merges with the next convolution's windows, whose vectors run along the channels.
//!
//! A reshape may have joined channels and pixels in one axis, as a group norm's `[batch, groups, rest]` does. That axis is
//! taken apart again, and the norm is computed on `[batch, pixels, groups, channels]`.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::Graph;
use crate::cost::Costs;
use crate::error::Result;
use crate::ir::{Builder, Casts, Core, Kind, Node, NodeId, Pick, View};
use crate::patterns::{digits_of, is_over_windows, slides_windows};
use crate::scalar::Reducer;
use crate::size::{Shape, Size, Var};

/// A gather gains by having its channels last only if they are whole vectors.
const GATHERED_CHANNELS: u32 = 8;

/// Windows that read each element this often repay a transpose of their image, and perhaps one of their result.
const MIN_TRANSPOSED_TAPS: f64 = 16.0;
/// The same where the channels are no stride apart, as after a shuffle, so that no load could be a vector.
const MIN_SHUFFLED_TAPS: f64 = 4.0;

/// The order in which the elements of a value should lie.
struct Layout {
    /// For each axis, the extents of the digits that it is taken apart into.
    digits: Vec<Shape>,
    /// All those digits, from the slowest to the fastest.
    order: Vec<usize>,
}

pub fn run(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    let results: BTreeSet<_> = core.results().collect();
    let spread = spread_over_taps(core);
    // The nodes of the new graph that lie as a matmul, the caller's images or this pass has laid them out.
    let mut laid_out = BTreeSet::new();
    let sunk = core.transform_by_id(|new, id, args| {
        let node = &core[id];
        let is_movable = |&arg: &NodeId| laid_out.contains(&arg) || slides_windows(new, arg);
        // An MLP-Mixer adds a transposed result to a sequence. That has its features last already, and keeps them so.
        let is_sequence = |&arg: &NodeId| laid_out.contains(&arg) && last_stride(new, arg) == Some(Size::ONE);
        let is_whole = |arg: NodeId| {
            new.bottom(arg, Casts::None).ty.shape.elements() == node.ty.shape.elements()
                && !matches!(new[arg].kind, Kind::Fill(..))
        };
        // What is wanted in its own order, and is also computed from a tensor in that, had better transpose the others.
        let keeps_order = (results.contains(&id) || spread.contains(&id))
            && args.iter().any(|&arg| last_stride(new, arg) == Some(Size::ONE) && is_whole(arg));
        // Windows would read those others across their channels, once for each tap.
        let is_stored = keeps_order
            && spread.contains(&id)
            && args.iter().any(|arg| is_movable(arg) && Layout::of(new, *arg, graph.costs).is_some());
        let layout = match node.kind {
            _ if keeps_order => None,
            Kind::Map(_) if node.ty.shape.len() == 3 && args.iter().any(is_sequence) => None,
            Kind::Map(_) | Kind::Reduce(..) | Kind::Concat(_) => {
                args.iter().filter(|arg| is_movable(arg)).find_map(|&arg| Layout::of(new, arg, graph.costs))
            }
            Kind::Gather(_) if is_movable(&args[0]) => Layout::of(new, args[0], graph.costs),
            // Any other base would have to be transposed, where it might have been updated in place.
            Kind::Scatter(..) if matches!(new[args[0]].kind, Kind::Fill(..)) && is_movable(&args[1]) => {
                Layout::of(new, args[1], graph.costs)
            }
            _ => None,
        };
        let mut builder = new.builder(node.origin);
        let moved =
            layout.map(|layout| layout.add(&mut builder, node, args, results.contains(&id))).transpose()?.flatten();
        let mut added = moved.map_or_else(|| builder.add(node.kind.clone(), args), Ok)?;
        if is_stored {
            added = builder.copy(added)?;
        }
        if let Some(spatial) = scattered_windows(builder.core, added, graph.costs) {
            added = add_transposed_windows(&mut builder, added, spatial)?;
        }
        let is_convolution = node.kind.is_matmul() || is_over_windows(core, id);
        let is_view = matches!(node.kind, Kind::View(_));
        let keeps_last_axis = |arg: NodeId| last_stride(new, arg).is_none_or(|stride| stride == 1 || stride == 0);
        let follows = |&arg: &NodeId| laid_out.contains(&arg) && (is_view || keeps_last_axis(arg));
        let is_given_image = matches!(node.kind, Kind::Source(..)) && node.ty.shape.len() >= 4;
        if moved.is_some() || is_convolution || is_given_image || args.iter().any(follows) {
            laid_out.insert(added);
        }
        Ok(added)
    });
    sunk.map(Some)
}

/// The maps that end up only repeated over the taps of windows, as the cotangent of a pool is.
fn spread_over_taps(core: &Core) -> BTreeSet<NodeId> {
    let users = core.users();
    let mut spread = BTreeSet::new();
    for id in core.ids().rev().filter(|&id| matches!(core[id].kind, Kind::Map(_)) && core[id].ty.shape.len() >= 4) {
        let adds_taps =
            |view: &View| view.shape.len() > view.index.len() && view.shape.indices().starts_with(&view.index);
        let spreads =
            |user: &NodeId| spread.contains(user) || matches!(&core[*user].kind, Kind::View(it) if adds_taps(it));
        if !users.is_result(id) && users.of(id).iter().all(spreads) {
            spread.insert(id);
        }
    }
    spread
}

/// The two axes of an image along which `id` slides windows, if they have taps enough to repay a copy with the channels last.
fn scattered_windows(core: &Core, id: NodeId, costs: Costs<'_>) -> Option<[usize; 2]> {
    let (Kind::View(view), &[image]) = (&core[id].kind, &core[id].args[..]) else { return None };
    let (stored, [_, channels, _, _, taps @ ..]) = (&core[image].ty.shape, &view.shape[..]) else { return None };
    (stored.len() == 4 && taps.len() == 2 && !matches!(core[image].kind, Kind::Fill(..))).then_some(())?;
    let picks_plane = |at: &Size| at.vars().into_iter().all(|var| var.index() < 2);
    let picks_pixel = |at: &Size| at.vars().into_iter().all(|var| var.index() >= 2);
    let spatial: [usize; 2] = Vec::from_iter((0..4).filter(|&axis| !picks_plane(&view.index[axis]))).try_into().ok()?;
    (spatial.iter().map(|&axis| &view.index[axis]).chain(&view.mask).all(picks_pixel)).then_some(())?;

    let least = match stored.flatten(&view.index).split_off(Var::new(1)) {
        Some((_, stride)) if stride == 1 => return None,
        Some(_) => MIN_TRANSPOSED_TAPS,
        None => MIN_SHUFFLED_TAPS,
    };
    let reads = costs.count(&view.shape.elements()) / costs.count(&stored.elements());
    let is_wide = costs.count(&taps.iter().product()).min(reads) >= least;
    let has_whole_planes = &view.shape[0] * channels * &stored[spatial[0]] * &stored[spatial[1]] == stored.elements();
    (is_wide && has_whole_planes && channels.exact_div(&GATHERED_CHANNELS.into()).is_some()).then_some(spatial)
}

/// The same `windows`, over a copy with the channels last of their image, whose `spatial` axes they slide along.
fn add_transposed_windows(builder: &mut Builder<'_>, windows: NodeId, spatial: [usize; 2]) -> Result<NodeId> {
    let Node { kind: Kind::View(view), args, .. } = builder[windows].clone() else { return Ok(windows) };
    let [height, width] = spatial.map(|axis| builder[args[0]].ty.shape[axis].clone());
    let shape = [view.shape[0].clone(), height, width, view.shape[1].clone()].into();
    let pixels = View::new(shape, |index| {
        let moved = |(axis, at): (usize, &Size)| match spatial.iter().position(|&it| it == axis) {
            Some(side) => index[1 + side].clone(),
            None => at.at(&[index[0].clone(), index[3].clone()]),
        };
        view.index.iter().enumerate().map(moved).collect()
    });
    let pixels = builder.view(args[0], pixels)?;
    let copy = builder.copy(pixels)?;
    let own = view.shape.indices();
    let index = vec![own[0].clone(), view.index[spatial[0]].clone(), view.index[spatial[1]].clone(), own[1].clone()];
    builder.view(copy, View { index, ..view })
}

/// The distance in memory between neighbours along the last axis of `id`, if it is always the same.
fn last_stride(core: &Core, id: NodeId) -> Option<Size> {
    let (Kind::View(view), &[viewed]) = (&core[id].kind, &core[id].args[..]) else { return Some(Size::ONE) };
    let offset = core[viewed].ty.shape.flatten(&view.index);
    Some(offset.split_off(Var::new(view.shape.len().checked_sub(1)?))?.1)
}

/// The positions that sort `order`: for a permutation, its inverse.
pub fn argsort(order: &[usize]) -> Vec<usize> {
    let mut positions: Vec<_> = (0..order.len()).collect();
    positions.sort_by_key(|&at| order[at]);
    positions
}

impl Layout {
    /// How `id` lies, if it is a view of an image whose channels are adjacent, and is not in that order itself.
    fn of(core: &Core, id: NodeId, costs: Costs<'_>) -> Option<Layout> {
        let (Kind::View(view), &[viewed]) = (&core[id].kind, &core[id].args[..]) else { return None };
        let rank = view.shape.len();
        let offset = core[viewed].ty.shape.flatten(&view.index);
        let is_broadcast = (0..rank).any(|axis| !offset.uses(Var::new(axis)) && view.shape[axis] != 1);
        if rank < 3 || is_broadcast || view.shape[2..].iter().all(|size| costs.count(size) <= 1.0) {
            return None;
        }
        if offset.split_off(Var::new(1)).is_some_and(|(_, stride)| stride == 1) {
            let digits = view.shape.iter().map(|size| [size].into_iter().collect()).collect();
            return Some(Layout { digits, order: [0].into_iter().chain(2..rank).chain([1]).collect() });
        }
        Layout::of_joined_axes(view, &offset, costs)
    }

    /// The layout of a view at `offset` whose last axis holds both channels and pixels.
    fn of_joined_axes(view: &View, offset: &Size, costs: Costs<'_>) -> Option<Layout> {
        let (last, others) = view.shape.split_last()?;
        let joined = digits_of(last, Var::new(others.len()), &view.index).filter(|digits| digits.len() > 1)?;
        let digits = others.iter().map(|size| [size].into_iter().collect()).chain([joined]).collect();
        let mut layout = Layout { digits, order: Vec::new() };
        let shape = layout.split_shape();
        let (_, strides) = offset.at(&layout.joined(&shape.indices())).as_strided(shape.len())?;
        layout.order = (0..shape.len()).collect();
        layout.order.sort_by_key(|&digit| (shape[digit] != 1, Reverse(costs.count(&strides[digit]) as u64)));
        let is_forward = (0..shape.len()).all(|digit| shape[digit] == 1 || costs.count(&strides[digit]) > 0.0);
        (is_forward && strides[others.len()] == 1 && view.mask.is_empty()).then_some(layout)
    }

    /// The extents of all the digits, axis by axis.
    fn split_shape(&self) -> Shape {
        self.digits.iter().flat_map(|digits| digits.iter()).collect()
    }

    /// The index that has `digits`.
    fn joined(&self, mut digits: &[Size]) -> Vec<Size> {
        let mut take = |extents: &Shape| extents.flatten(digits.split_off(..extents.len()).unwrap_or_default());
        self.digits.iter().map(&mut take).collect()
    }

    /// The axis that each digit in memory is part of.
    fn axes(&self) -> Vec<usize> {
        let by_digit: Vec<_> = self.digits.iter().enumerate().flat_map(|(axis, it)| vec![axis; it.len()]).collect();
        self.order.iter().map(|&digit| by_digit[digit]).collect()
    }

    /// Adds `node` of `args`, computed in this layout, and the view that gives it its own shape, if its kind allows that.
    ///
    /// A result is copied in this layout, so that fusion can weigh a transposing store against a transpose of its own.
    fn add(&self, builder: &mut Builder<'_>, node: &Node, args: &[NodeId], is_result: bool) -> Result<Option<NodeId>> {
        let axes = self.axes();
        let is_permutation = axes.len() == self.digits.len();
        let position = argsort(&axes);
        let kind = match &node.kind {
            Kind::Reduce(reducer, reduced) => return self.add_reduction(builder, *reducer, args[0], reduced).map(Some),
            Kind::Map(_) => node.kind.clone(),
            Kind::Concat(axis) if is_permutation => Kind::Concat(position[*axis]),
            Kind::Gather(picks) if is_permutation && moves_pixels(picks, &node.ty.shape) => {
                Kind::Gather(arranged_picks(picks, &axes))
            }
            Kind::Scatter(reducer, picks) if is_permutation && moves_pixels(picks, &builder[args[1]].ty.shape) => {
                Kind::Scatter(*reducer, arranged_picks(picks, &axes))
            }
            _ => return Ok(None),
        };
        let args = args.iter().map(|&arg| self.add_arranged(builder, arg)).collect::<Result<Vec<_>>>()?;
        let arranged = builder.add(kind, &args)?;
        let arranged = if is_result { builder.copy(arranged)? } else { arranged };
        self.add_restored(builder, arranged, &node.ty.shape, &[]).map(Some)
    }

    /// A reduction over outer axes and a short last one takes two steps, so that the first reads whole vectors.
    fn add_reduction(
        &self,
        builder: &mut Builder<'_>,
        reducer: Reducer,
        x: NodeId,
        reduced: &[usize],
    ) -> Result<NodeId> {
        let axes = self.axes();
        let mut outer: Vec<_> = (0..axes.len()).filter(|&at| reduced.contains(&axes[at])).collect();
        let dtype = builder[x].ty.dtype;
        let is_apart = outer.len() > 1 && outer[0] + outer.len() < axes.len() && dtype == dtype.computed_as();
        let last = outer.pop_if(|last| is_apart && *last == axes.len() - 1).map(|last| last - outer.len());
        let arranged = self.add_arranged(builder, x)?;
        let partial = builder.reduce(reducer, arranged, outer)?;
        let total = builder.reduce(reducer, partial, last)?;
        let shape = &builder[x].ty.shape;
        let kept: Shape = (0..shape.len()).filter(|axis| !reduced.contains(axis)).map(|axis| &shape[axis]).collect();
        self.add_restored(builder, total, &kept, reduced)
    }

    /// `x` with its digits for axes, in this order.
    fn add_arranged(&self, builder: &mut Builder<'_>, x: NodeId) -> Result<NodeId> {
        let split = if self.order.len() == self.digits.len() { x } else { builder.reshape(x, self.split_shape())? };
        builder.permute(split, &self.order)
    }

    /// `arranged`, which lacks the axes that were `reduced`, in the order of the others and in `shape`.
    fn add_restored(
        &self,
        builder: &mut Builder<'_>,
        arranged: NodeId,
        shape: &Shape,
        reduced: &[usize],
    ) -> Result<NodeId> {
        let kept = self.order.iter().zip(self.axes()).filter(|(_, axis)| !reduced.contains(axis));
        let split = builder.permute(arranged, &argsort(&Vec::from_iter(kept.map(|(&digit, _)| digit))))?;
        if builder[split].ty.shape == *shape { Ok(split) } else { builder.reshape(split, shape.clone()) }
    }
}

/// `picks` that [move pixels](moves_pixels), for tensors whose `axes` are in this order.
fn arranged_picks(picks: &[Pick], axes: &[usize]) -> Vec<Pick> {
    let pick = |(at, &axis): (usize, &usize)| if picks[axis] == Pick::Index { Pick::Index } else { Pick::Axis(at) };
    axes.iter().enumerate().map(pick).collect()
}

/// Whether `picks` for elements of `shape` take whole pixels of an image, as those of a resize and of its gradient do.
fn moves_pixels(picks: &[Pick], shape: &Shape) -> bool {
    let stays = |(axis, pick): (usize, &Pick)| *pick == Pick::Axis(axis) || (*pick == Pick::Index && axis != 1);
    picks.len() == shape.len()
        && picks.iter().enumerate().all(stays)
        && shape[1].exact_div(&GATHERED_CHANNELS.into()).is_some()
}
