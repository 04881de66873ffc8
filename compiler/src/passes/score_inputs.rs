//! Prepares what a flash attention's score function reads beside its scores: scales, masks and biases.
//!
//! An exporter's mask is gathers, comparisons and a selection, broadcast over the heads. Evaluated for every score of every
//! layer, it costs many times what the attention does. So it is computed once, and stored in *fragment order*: in blocks of
//! 16 rows by 16 keys, in which the 8 elements that one lane of a warp needs are adjacent.

use std::collections::{BTreeMap, BTreeSet};

use super::mixed_precision::unwidened;
use super::{Graph, Site};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Builder, Casts, Core, Element, Kind, NodeId, View};
use crate::patterns::{FRAGMENT_SIDE, HIDING_BIAS, half_of, is_constant_in_blocks};
use crate::scalar::Func;
use crate::size::{Shape, Size, Var};

/// The most nodes of a mask that are looked at.
const MAX_NODES: usize = 64;
/// With fewer rows or keys than this, most of a block would be padding.
const MIN_SIDE: f64 = 32.0;

/// Moves constant scales from the queries and the keys to the scores, where they need no pass over memory.
///
/// Only `f16` is safe: the products of any two are far inside the range of their `f32` sums.
pub fn scale_scores(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    let users = core.users();
    let is_own = |at: &Element| users.count(at.node) == 1;
    let unscaled = |operand: NodeId| {
        let scaled = Some(core.peel(core.element(operand), Casts::None)).filter(is_own)?;
        // A scale that `f16` does not hold is applied in `f32`, as PyTorch does.
        let is_narrowed = core[scaled.node].kind == Kind::Map(Func::Cast(DType::F16));
        let product = if is_narrowed { scaled.of(core[scaled.node].args[0]) } else { scaled };
        let [first, second] = core.operands(&product, Func::Mul, Casts::None)?;
        [[&first, &second], [&second, &first]].into_iter().find_map(|[value, scale]| {
            let Kind::Fill(scale, _) = core[scale.node].kind else { return None };
            Some((core.peel(value.clone(), Casts::Widening), scale.number().to_f64()))
                .filter(|(value, scale)| scale.is_normal() && core[value.node].ty.dtype == DType::F16)
        })
    };
    let scores: BTreeSet<_> =
        graph.flash_attentions().0.values().flat_map(|flash| &flash.scores).map(|score| score.node).collect();
    let operands = |id: NodeId| {
        let score = Some(&core[id]).filter(|score| scores.contains(&id) && score.ty.dtype == DType::F16)?;
        Some([0, 1].map(|side| unscaled(score.args[side]))).filter(|operands| operands.iter().any(Option::is_some))
    };
    graph.replace(operands, |builder, site, operands| {
        let node = site.node;
        let mut wide = Vec::new();
        for (unscaled, &arg) in operands.iter().zip(&node.args) {
            let at = unscaled.as_ref().map_or_else(|| core.element(arg), |(at, _)| at.clone());
            let operand = site.add_element(builder, &at, &core[arg].ty.shape)?;
            wide.push(builder.cast(operand, DType::F32)?);
        }
        let scale: f64 = operands.iter().flatten().map(|(_, scale)| scale).product();
        let factors = [builder.matmul(wide[0], wide[1])?, builder.fill(DType::F32, node.ty.shape.clone(), scale)?];
        let scaled = builder.map(Func::Mul, &factors)?;
        builder.cast(scaled, DType::F16)
    })
}

/// Stores in fragment order the masks and biases that differ with both the row and the key, and are read several times.
pub fn pack_biases(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    let forward = graph.flash_attentions().0.iter().filter(|(end, _)| matches!(core[**end].kind, Kind::Attention(_)));
    let on_tensor_cores = Vec::from_iter(forward.map(|(_, flash)| flash).filter(|flash| flash.uses_tensor_cores()));
    let mut reads = BTreeMap::<NodeId, f64>::new();
    for &input in on_tensor_cores.iter().flat_map(|flash| &flash.inputs) {
        *reads.entry(input).or_default() += graph.costs.count(&core[input].ty.shape.elements());
    }
    let pays = |(input, reads): (NodeId, f64)| {
        let shape = &core[input].ty.shape;
        let survey = InputSurvey::of(core, vec![core.element(input)], shape.len())?;
        // A kernel can tell from positions alone which tiles to skip, and one load of a vector is cheap as it is.
        let is_matrix = survey.axes.ends_with(&[shape.len() - 2, shape.len() - 1]);
        // A bias that several attentions share is stored anyway.
        let readers = on_tensor_cores.iter().filter(|flash| flash.inputs.contains(&input)).count();
        let is_stored = readers > 1 && core[input].ty.dtype.is_float() && survey.may_hide;
        let axes = (is_matrix && (is_stored || (survey.loaded_sides >= 2 && !survey.uses_positions)))
            .then_some(survey.axes)?;
        let is_large = shape[shape.len() - 2..].iter().all(|side| graph.costs.count(side) >= MIN_SIDE);
        let is_shared = reads >= 2.0 * graph.costs.count(&shape.select(&axes).elements());
        (is_large && is_shared && core[input].ty.dtype.bytes() <= 4).then_some((input, axes))
    };
    let packed: BTreeMap<_, _> = reads.into_iter().filter_map(pays).collect();
    let interior: BTreeSet<_> = on_tensor_cores.iter().flat_map(|flash| &flash.interior).copied().collect();
    let reads_packed = |id: NodeId| {
        interior.contains(&id) && !core[id].kind.is_matmul() && core[id].args.iter().any(|arg| packed.contains_key(arg))
    };
    graph.replace(
        |id| reads_packed(id).then_some(()),
        |builder, Site { node, mut args, .. }, ()| {
            for (arg, old) in args.iter_mut().zip(&node.args) {
                if let Some(axes) = packed.get(old) {
                    *arg = add_packed(&mut builder.core.builder(core[*old].origin), *arg, axes)?;
                }
            }
            builder.add(node.kind.clone(), &args)
        },
    )
}

/// What some inputs of a score function are made of.
#[derive(Default)]
pub struct InputSurvey {
    /// The axes of the scores along which they differ.
    pub axes: Vec<usize>,
    /// Whether they may hold a large finite bias, or a mask that is data.
    pub may_hide: bool,
    /// Whether they are computed from the positions of the row or the key.
    uses_positions: bool,
    /// How many of the row and the key each load differs with, added up. The flags of a block mask do not count.
    loaded_sides: usize,
}

impl InputSurvey {
    /// Of the elements in `pending`, for scores of `rank` axes, unless they are too large to follow.
    pub fn of(core: &Core, mut pending: Vec<Element>, rank: usize) -> Option<InputSurvey> {
        let sides = [Var::new(rank - 2), Var::new(rank - 1)];
        let mut survey = InputSurvey::default();
        let mut varying = BTreeSet::new();
        for _ in 0..MAX_NODES {
            let Some(at) = pending.pop() else { break };
            let at = core.peel(at, Casts::None);
            let node = &core[at.node];
            match &node.kind {
                Kind::Fill(value, _) => {
                    survey.may_hide |= (HIDING_BIAS..f64::INFINITY).contains(&value.number().to_f64().abs())
                }
                Kind::Map(func) if *func != Func::Copy => pending.extend(node.args.iter().map(|&arg| at.of(arg))),
                Kind::Iota(value, _) => {
                    let vars = value.at(&at.index).vars();
                    survey.uses_positions |= sides.iter().any(|side| vars.contains(side));
                    varying.extend(vars);
                }
                _ => {
                    let offset = node.ty.shape.flatten(&at.index);
                    // A kernel compares positions with a sequence's length at the corners of its tiles.
                    let is_length = node.ty.dtype.is_integer() && !sides.iter().any(|&side| offset.uses(side));
                    survey.may_hide |= !is_length;
                    survey.loaded_sides += sides.iter().filter(|&&side| !is_constant_in_blocks(&offset, side)).count();
                    varying.extend(at.index.iter().flat_map(Size::vars));
                }
            }
        }
        pending.is_empty().then(|| InputSurvey { axes: varying.into_iter().map(Var::index).collect(), ..survey })
    }
}

/// `input`, as a view of a copy in fragment order that has only its varying `axes`.
fn add_packed(builder: &mut Builder<'_>, input: NodeId, axes: &[usize]) -> Result<NodeId> {
    let dtype = builder[input].ty.dtype;
    let shape = builder[input].ty.shape.clone();
    let (batch_axes, matrix_axes) = axes.split_at(axes.len() - 2);
    let blocks = matrix_axes.iter().map(|&axis| shape[axis].ceil_div(&FRAGMENT_SIDE.into()));
    // A lane is a row modulo 8 and a pair of keys. It has that pair in both halves of the keys and of the rows.
    let block = [8, 4, 2, 2, 2].map(Size::from);
    let packed: Shape = shape.select(batch_axes).iter().cloned().chain(blocks).chain(block).collect();

    let digits = packed.indices();
    let Some((batch, [row_block, key_block, row, pair, key_half, row_half, key])) = digits.split_last_chunk() else {
        unreachable!("a block has seven digits");
    };
    let mut index = vec![Size::ZERO; shape.len() - 2];
    batch_axes.iter().zip(batch).for_each(|(&axis, at)| index[axis] = at.clone());
    index.push(row_block * FRAGMENT_SIDE + row_half * 8 + row);
    index.push(key_block * FRAGMENT_SIDE + key_half * 8 + pair * 2 + key);
    let inside = index.iter().zip(shape.iter()).map(|(at, extent)| extent - 1 - at).collect();

    let narrow = if half_of(builder.core, input).is_some() { unwidened(builder, input)? } else { input };
    let arranged = builder.view(narrow, View::masked(packed, index, inside))?;
    let copy = builder.copy(arranged)?;
    let restored = View::new(shape, |index| {
        let digit = |axis: usize, unit: u32, count: u32| index[axis].floor_div(&unit.into()).modulo(&count.into());
        let row = matrix_axes[0];
        let key = matrix_axes[1];
        let blocks = [row, key].map(|axis| index[axis].floor_div(&FRAGMENT_SIDE.into()));
        let within = [digit(row, 1, 8), digit(key, 2, 4), digit(key, 8, 2), digit(row, 8, 2), digit(key, 1, 2)];
        batch_axes.iter().map(|&axis| index[axis].clone()).chain(blocks).chain(within).collect()
    });
    let restored = builder.view(copy, restored)?;
    builder.cast(restored, dtype)
}
