//! Block masks from data: finds, once for all heads and layers, the blocks of scores that a mask hides or leaves alone.
//!
//! The *bias* of an attention is all that is added to its scores or selected in their place. A block is *visible* if some
//! bias in it is near the greatest of its row, and *plain* if all of it is 0. The logits then become
//!
//! ```text
//! where(plain[row / 64, key / 64], scores, where(visible[row / 64, key / 64], scores + bias, -inf))
//! ```
//!
//! from which a kernel can tell the tiles to skip, and those for which it need not load the bias. Since a bias is compared
//! with its own row's, a row that a finite bias masks in full is visible throughout, and gets its written result.

use std::collections::BTreeMap;

use super::score_inputs::InputSurvey;
use super::{Graph, Site};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Builder, Casts, Core, Element, Kind, NodeId, Type, View};
use crate::patterns::{FlashAttention, HIDING_BIAS, MASK_BLOCK, logits_with_saved_statistic};
use crate::scalar::{Func, Reducer};
use crate::size::{Shape, Size};

/// With fewer keys than this, there are too few tiles to skip any.
const MIN_KEYS: f64 = 4.0 * MASK_BLOCK as f64;
/// How often each element of a bias must be read, to repay the pass over it.
const MIN_READS: f64 = 8.0;

/// Logits, as scores with a bias.
#[derive(PartialEq)]
struct Biased {
    scores: Element,
    /// From the last that is applied.
    terms: Vec<Term>,
    /// The axes of the logits along which the bias differs.
    axes: Vec<usize>,
}

#[derive(PartialEq)]
enum Term {
    Added(Element),
    /// `otherwise` is selected where `mask` differs from `shows`.
    Selected {
        mask: Element,
        shows: bool,
        otherwise: Element,
    },
}

pub fn run(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    let elements = |shape: &Shape| graph.costs.count(&shape.elements());
    let logits_of = |end: NodeId, flash: &FlashAttention| match core[end].kind {
        Kind::Attention(_) => Some(core[end].args[0]),
        _ => flash.interior.iter().find_map(|&id| logits_with_saved_statistic(core, id)),
    };
    let logits = graph.flash_attentions().0.iter().filter_map(|(&end, flash)| Some((logits_of(end, flash)?, flash)));
    let found: BTreeMap<_, _> = logits.filter_map(|(id, flash)| Some((id, Biased::of(core, id, flash)?))).collect();
    let worthwhile = |id: NodeId| {
        let biased = found.get(&id)?;
        let shape = &core[id].ty.shape;
        let layers = found.values().filter(|other| other.terms == biased.terms).count() as f64;
        let is_shared = layers * elements(shape) >= MIN_READS * elements(&shape.select(&biased.axes));
        let keys = shape.last()?;
        let is_unknown =
            core.interface.symbols.iter().any(|it| it.hint.is_none() && keys.symbols().contains(&*it.name));
        (is_shared && (is_unknown || graph.costs.count(keys) >= MIN_KEYS)).then_some(biased)
    };
    graph.replace(worthwhile, |builder, site, biased| biased.add_logits(builder, &site))
}

impl Biased {
    /// The parts of `logits`, if their bias may hide keys in a way that positions alone do not tell.
    fn of(core: &Core, logits: NodeId, flash: &FlashAttention) -> Option<Biased> {
        let is_input = |node: NodeId| !flash.interior.contains(&node);
        let mut scores = core.element(logits);
        let mut terms = Vec::new();
        loop {
            let at = core.peel(scores.clone(), Casts::All);
            let node = &core[at.node];
            let Some(side) = node.args.iter().position(|&arg| !is_input(arg)) else { break };
            let others: Vec<_> = node.args.iter().filter(|&&arg| is_input(arg)).map(|&arg| at.of(arg)).collect();
            terms.push(match (&node.kind, &others[..]) {
                (Kind::Map(Func::Add), [bias]) => Term::Added(bias.clone()),
                (Kind::Map(Func::Select), [mask, otherwise]) if side > 0 => {
                    Term::Selected { mask: mask.clone(), shows: side == 1, otherwise: otherwise.clone() }
                }
                _ => break,
            });
            scores = at.of(node.args[side]);
        }
        // A mask among the scores could hide the very keys that this bias leaves visible.
        let beneath = core.reachable([scores.node]);
        let maps = flash.interior.iter().filter(|id| beneath[id.index()] && !core[**id].kind.is_matmul());
        let is_constant = |&arg: &NodeId| matches!(core.bottom(arg, Casts::All).kind, Kind::Fill(..));
        maps.flat_map(|&id| &core[id].args).filter(|&&arg| is_input(arg)).all(is_constant).then_some(())?;

        let inputs = terms.iter().flat_map(|term| match term {
            Term::Added(bias) => vec![bias.clone()],
            Term::Selected { mask, otherwise, .. } => vec![mask.clone(), otherwise.clone()],
        });
        let rank = core[logits].ty.shape.len();
        // The bias is worked out in `f32`.
        (core[logits].ty.dtype != DType::F64).then_some(())?;
        let survey = InputSurvey::of(core, inputs.collect(), rank)?;
        (survey.may_hide && survey.axes.last() == Some(&(rank - 1))).then_some(Biased {
            scores,
            terms,
            axes: survey.axes,
        })
    }

    fn add_logits(&self, builder: &mut Builder<'_>, site: &Site<'_>) -> Result<NodeId> {
        let ty = &site.node.ty;
        let rank = ty.shape.len();
        let own_extent = |axis: usize| if self.axes.contains(&axis) { ty.shape[axis].clone() } else { Size::ONE };
        let shape: Shape = (0..rank).map(own_extent).collect();
        let bias = self.add_bias(builder, site, &shape)?;
        // One pass finds the range of each row's bias in each block. All the rest is 64 times as small.
        let highest = by_blocks(builder, Reducer::Max, bias, rank - 1)?;
        let lowest = by_blocks(builder, Reducer::Min, bias, rank - 1)?;
        let shape = builder[highest].ty.shape.clone();
        let greatest = builder.reduce(Reducer::Max, highest, [rank - 1])?;
        let greatest = builder.view(greatest, View::new(shape.clone(), |index| index[..rank - 1].to_vec()))?;
        let shortfall = builder.map(Func::Sub, &[greatest, highest])?;
        let hiding = builder.fill(DType::F32, shape.clone(), HIDING_BIAS)?;
        let is_hidden = builder.map(Func::Le, &[hiding, shortfall])?;
        let is_visible = builder.map(Func::Not, &[is_hidden])?;
        let zero = builder.fill(DType::F32, shape, 0.0)?;
        let are_zero = [builder.map(Func::Eq, &[highest, zero])?, builder.map(Func::Eq, &[lowest, zero])?];
        let is_plain = builder.map(Func::And, &are_zero)?;

        let block = |(axis, at): (usize, Size)| match self.axes.contains(&axis) {
            true => at.floor_div(&Size::from(if axis + 2 < rank { 1 } else { MASK_BLOCK })),
            false => Size::ZERO,
        };
        let spread = View::new(ty.shape.clone(), |index| index.into_iter().enumerate().map(block).collect());
        // A kernel knows a flag by its load, so one that no reduction stores is copied.
        let mut flags = |reducer: Reducer, of_rows: NodeId| {
            let reduced = by_blocks(builder, reducer, of_rows, rank - 2)?;
            let stored = if reduced == of_rows { builder.copy(reduced)? } else { reduced };
            builder.view(stored, spread.clone())
        };
        let (visible, plain) = (flags(Reducer::Max, is_visible)?, flags(Reducer::Min, is_plain)?);
        let written = builder.add(site.node.kind.clone(), &site.args)?;
        let hidden = builder.fill(ty.dtype, ty.shape.clone(), f64::NEG_INFINITY)?;
        let masked = builder.map(Func::Select, &[visible, written, hidden])?;
        let scores = site.add_element(builder, &self.scores, &ty.shape)?;
        let scores = builder.cast(scores, ty.dtype)?;
        builder.map(Func::Select, &[plain, scores, masked])
    }

    /// What the terms make of scores of 0, in `f32` and in `shape`.
    fn add_bias(&self, builder: &mut Builder<'_>, site: &Site<'_>, shape: &Shape) -> Result<NodeId> {
        let mut bias = builder.fill(DType::F32, shape.clone(), 0.0)?;
        for term in self.terms.iter().rev() {
            let (Term::Added(value) | Term::Selected { otherwise: value, .. }) = term;
            let value = site.add_element(builder, value, shape)?;
            let value = builder.cast(value, DType::F32)?;
            bias = match term {
                Term::Added(_) => builder.map(Func::Add, &[bias, value])?,
                Term::Selected { mask, shows, .. } => {
                    let mask = site.add_element(builder, mask, shape)?;
                    builder.map(Func::Select, &if *shows { [mask, bias, value] } else { [mask, value, bias] })?
                }
            };
        }
        Ok(bias)
    }
}

/// `x`, reduced over each block along `axis`.
fn by_blocks(builder: &mut Builder<'_>, reducer: Reducer, x: NodeId, axis: usize) -> Result<NodeId> {
    let Type { dtype, shape } = builder[x].ty.clone();
    if shape[axis] == 1 {
        return Ok(x);
    }
    let blocks = shape.with(axis, shape[axis].ceil_div(&MASK_BLOCK.into()));
    let blocked: Shape = blocks.iter().cloned().chain([MASK_BLOCK.into()]).collect();
    let mut index = blocked.indices();
    let within = index.remove(shape.len());
    index[axis] = &index[axis] * MASK_BLOCK + within;
    let mask = vec![&shape[axis] - 1 - &index[axis]];
    let padded = View::masked(blocked.clone(), index, mask);
    let everywhere = builder.fill(DType::Bool, shape.clone(), true)?;
    let identity = builder.add(Kind::Fill(reducer.identity(dtype), blocked), &[])?;
    let choices = [builder.view(everywhere, padded.clone())?, builder.view(x, padded)?, identity];
    let terms = builder.map(Func::Select, &choices)?;
    builder.reduce(reducer, terms, [shape.len()])
}
