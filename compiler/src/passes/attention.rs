//! The passes that prepare attention for the flash-attention kernels, or decompose it where none takes it.

use std::collections::{BTreeMap, HashMap};

use super::Graph;
use super::channels_last::argsort;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Builder, Core, Kind, NodeId, View};
use crate::patterns::recomputed_probabilities;
use crate::scalar::Func;
use crate::size::{Size, Var};

fn is_attention(kind: &Kind) -> bool {
    matches!(kind, Kind::Attention(_))
}

/// In an attention's gradient, turns `x @ probabilities` into `(probabilities.T @ x.T).T`, the form that the kernels take.
pub fn put_probabilities_on_the_left(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    let is_recomputed = recomputed_probabilities(core);
    let is_on_the_right = |id: NodeId| {
        core[id].kind.is_matmul() && core[id].args.iter().map(|arg| is_recomputed[arg.index()]).eq([false, true])
    };
    graph.replace(
        |id| is_on_the_right(id).then_some(()),
        |builder, site, ()| {
            let operands = [builder.transpose(site.args[1])?, builder.transpose(site.args[0])?];
            let matmul = builder.add(site.node.kind.clone(), &operands)?;
            builder.transpose(matmul)
        },
    )
}

/// Replaces each attention that no kernel takes by a softmax and a matmul.
pub fn decompose_unmatched(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    let options = graph.costs.options;
    // A probability that is rounded to 0, or is in an empty tile, makes something else of an infinite value.
    let is_kept = |id: NodeId| options.fuse && !options.strict && graph.flash_attentions().0.contains_key(&id);
    if core.ids().all(|id| !is_attention(&core[id].kind) || is_kept(id)) {
        return Ok(None);
    }
    core.with_plain_attention(!options.strict, is_kept).map(Some)
}

/// How the tensor cores want one operand of a flash attention.
#[derive(Clone, Copy)]
struct HeadLayout {
    half: DType,
    /// Whether a head runs down the operand's columns, as in `k.T`.
    is_transposed: bool,
}

/// Copies the queries, keys and values whose heads are not contiguous in memory.
///
/// The copy takes in whatever computes the operand, so keys that are transposed and then scaled are never stored
/// transposed.
pub fn make_heads_contiguous(graph: &Graph<'_>) -> Result<Option<Core>> {
    let mut layouts = BTreeMap::new();
    for (&end, flash) in &graph.flash_attentions().0 {
        let Some(half) = flash.half else { continue };
        for score in &flash.scores {
            layouts.insert((score.node, 0), HeadLayout { half, is_transposed: false });
            layouts.insert((score.node, 1), HeadLayout { half, is_transposed: true });
        }
        layouts.insert((end, 1), HeadLayout { half, is_transposed: false });
    }
    let core = &graph.core;
    layouts.retain(|&(id, position), layout| !has_contiguous_heads(core, core[id].args[position], *layout));
    let of_operands = |id: NodeId| {
        Some([0, 1].map(|side| layouts.get(&(id, side)).copied())).filter(|it| it.iter().any(Option::is_some))
    };
    graph.replace(of_operands, |builder, mut site, layouts| {
        for (arg, layout) in site.args.iter_mut().zip(layouts) {
            *arg = layout.map_or(Ok(*arg), |layout| add_contiguous_heads(builder, *arg, layout))?;
        }
        builder.add(site.node.kind.clone(), &site.args)
    })
}

/// Whether the heads of `operand` are contiguous in the half that it views or widens.
fn has_contiguous_heads(core: &Core, mut operand: NodeId, layout: HeadLayout) -> bool {
    let mut index = core[operand].ty.shape.indices();
    let head = Var::new(index.len() - 1 - usize::from(layout.is_transposed));
    loop {
        match &core[operand].kind {
            Kind::View(view) => index = view.index.iter().map(|at| at.at(&index)).collect(),
            _ if core[operand].ty.dtype.is_half() => break,
            _ => {}
        }
        operand = core[operand].args[0];
    }
    core[operand].ty.shape.flatten(&index).split_off(head).is_some_and(|(_, stride)| stride == 1)
}

fn add_contiguous_heads(builder: &mut Builder<'_>, operand: NodeId, layout: HeadLayout) -> Result<NodeId> {
    let dtype = builder[operand].ty.dtype;
    let transpose = |builder: &mut Builder<'_>, x| if layout.is_transposed { builder.transpose(x) } else { Ok(x) };
    let heads_last = transpose(builder, operand)?;
    let copy = builder.map(if dtype == layout.half { Func::Copy } else { Func::Cast(layout.half) }, &[heads_last])?;
    let restored = transpose(builder, copy)?;
    builder.cast(restored, dtype)
}

/// Stores an attention's result with its heads side by side, where the matmul after it could not otherwise use strides.
///
/// `[batch, heads, queries, d]` read as `[batch * queries, heads * d]` has none. The copy into `[batch, queries, heads, d]`
/// costs nothing, since it becomes the attention's epilogue.
pub fn merge_heads_in_epilogue(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    let mut orders = HashMap::new();
    for &operand in core.nodes().iter().filter(|node| node.kind.is_matmul()).flat_map(|node| &node.args) {
        if let (Kind::View(view), &[result]) = (&core[operand].kind, &core[operand].args[..])
            && let Kind::TupleElement(0, _) = core[result].kind
            && is_attention(&core[core[result].args[0]].kind)
        {
            orders.extend(strided_order(core, result, view).map(|order| (result, order)));
        }
    }
    graph.replace(
        |id| orders.get(&id),
        |builder, site, order| {
            let added = builder.add(site.node.kind.clone(), &site.args)?;
            let permuted = builder.permute(added, order)?;
            let copy = builder.copy(permuted)?;
            builder.permute(copy, &argsort(order))
        },
    )
}

/// Has the gradients of queries, keys and values that are joined, as those of one projection are, written in their slices.
///
/// Each `[batch, heads, queries, d]` is a piece of the concat as `[batch, queries, heads * d]`. A copy into `[batch, queries,
/// heads, d]` becomes its kernel's epilogue, so it is those that are joined, along their heads.
pub fn join_gradients_in_epilogue(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    let turned_gradient = |piece: NodeId, axis: usize| {
        let (Kind::View(view), &[gradient]) = (&core[piece].kind, &core[piece].args[..]) else { return None };
        let end = if let Kind::Map(Func::Cast(_)) = core[gradient].kind { core[gradient].args[0] } else { gradient };
        graph.flash_attentions().0.get(&end)?;
        let (shape, order) = (&core[gradient].ty.shape, strided_order(core, gradient, view)?);
        let turned = shape.select(&order);
        let unturned = View { index: order.iter().map(|&at| view.index[at].clone()).collect(), ..view.clone() };
        let outer = |shape: &[Size]| shape.iter().product::<Size>();
        let heads = (0..turned.len()).rfind(|&at| outer(&turned[..at]) == outer(&view.shape[..axis]))?;
        unturned.is_reshape_of(&turned).then(|| ((order, heads, turned.with(heads, Size::ZERO)), gradient))
    };
    let find = |id: NodeId| {
        let Kind::Concat(axis) = core[id].kind else { return None };
        let pieces = core[id].args.iter().map(|&piece| turned_gradient(piece, axis));
        let (forms, gradients): (Vec<_>, Vec<_>) = pieces.collect::<Option<_>>()?;
        forms.iter().all(|form| *form == forms[0]).then(|| (forms[0].clone(), gradients))
    };
    graph.replace(find, |builder, site, ((order, heads, _), gradients)| {
        let mut copies = Vec::new();
        for gradient in gradients {
            let turned = builder.permute(site.moved[gradient.index()], &order)?;
            copies.push(builder.copy(turned)?);
        }
        let joined = builder.add(Kind::Concat(heads), &copies)?;
        builder.reshape(joined, site.node.ty.shape.clone())
    })
}

/// An order of the axes of `result` in which `view` of it has strides, unless it has them already. The queries move outwards.
fn strided_order(core: &Core, result: NodeId, view: &View) -> Option<Vec<usize>> {
    let shape = &core[result].ty.shape;
    let queries = shape.len() - 2;
    let has_strides = |order: &Vec<usize>| {
        let index: Vec<_> = order.iter().map(|&axis| view.index[axis].clone()).collect();
        shape.select(order).flatten(&index).as_strided(view.shape.len()).is_some()
    };
    let with_queries_at = |at: usize| (0..at).chain([queries]).chain(at..queries).chain([queries + 1]).collect();
    (0..=queries).rev().map(with_queries_at).find(has_strides).filter(|order| !order.is_sorted())
}
