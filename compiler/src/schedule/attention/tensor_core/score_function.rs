//! The score function of a tensor-core flash attention, arranged so that little of it is left in the innermost loop.

use crate::dtype::DType;
use crate::fuse::AttentionProblem;
use crate::patterns::FRAGMENT_SIDE;
use crate::scalar::{Approximation, Body, Expr, Func, ValueId, Variable};
use crate::schedule::attention::block_mask::{BlockMask, MaskAnalysis, is_block_flag};
use crate::schedule::{Builder, COLUMN, ELEMENT, INNER, Known, ROW, Slot, Tensor, parameters};
use crate::size::{Atom, Size, Var};

parameters! {
    /// A load that a thread makes before it waits for its scores, into an array.
    pub struct HeldLoad => {
        dtype: DType,
        /// Whether a full tile does without it.
        only_if_masked: bool,
        work: Slot,
    }

    /// The same for a tensor in fragment order, of which it loads a vector for every 16 keys.
    pub struct HeldFragments => {
        dtype: DType,
        only_if_masked: bool,
        tensor: Tensor,
        /// Sets `offset` to the start of block `row` of the rows and `inner` of the keys.
        work: Slot,
    }
}

pub struct ScoreFunction {
    /// What the softmax has yet to multiply the logits by. It folds that into its exponential for nothing.
    pub scale: f64,
    pub mask: BlockMask,
    /// Sets `modified` for each end, from `scoresN[at]` at `row` and `inner`.
    pub masked: Slot,
    /// The same in a full tile.
    pub unmasked: Slot,
    /// Sets `factor`, which multiplies the probability after the softmax.
    pub factor: Option<Slot>,
    /// The loads that depend only on the row, and those that depend only on the key.
    pub by_row: Vec<HeldLoad>,
    pub by_key: Vec<HeldLoad>,
    /// Those that are the same throughout a block of a mask.
    pub by_block: Vec<HeldLoad>,
    pub fragments: Vec<HeldFragments>,
}

impl ScoreFunction {
    /// For tiles of `tile_n` keys, with `spare_registers` to hold loads in.
    pub fn new(
        builder: &mut Builder<'_>,
        problem: &AttentionProblem,
        tile_n: u32,
        spare_registers: u32,
    ) -> ScoreFunction {
        let mut modified = problem.lower_score_function(builder);
        let factor = problem.lower_factor(builder);
        let body = &mut builder.lowering.body;
        let mut scale = 1.0;
        if problem.softmax.is_none() {
            modified.iter_mut().filter(|_| problem.flash.half.is_some()).for_each(|it| *it = unrounded(body, *it));
        } else if let Some(unscaled) = without_scale(body, modified[0]) {
            modified[0] = unscaled.logit;
            scale = unscaled.scale;
        }
        let analysis = MaskAnalysis::of(body);
        let mut masked = Slot::new(1);
        for (end, &value) in modified.iter().enumerate() {
            masked = masked.assign(Variable::new("modified").index(end), value);
        }

        let mut holder = Holder {
            body,
            spare_registers,
            in_full_tiles: analysis.needed_in_full_tiles(body, &[&modified, factor.as_slice()].concat()),
            known: &mut masked.known,
        };
        let by_block = holder.hold("by_block", "block", 2, |offset| offset.uses(INNER) && is_block_flag(offset));
        let by_row = holder.hold("by_row", "side", 2, |offset| !offset.uses(INNER));
        let by_key = holder.hold("by_key", "own_key", tile_n / 4, |offset| offset.uses(INNER) && !offset.uses(ROW));
        let fragments = holder.hold_fragments(problem, tile_n);
        let known = masked.known.iter().cloned().chain(analysis.known_in_full_tiles()).collect();
        ScoreFunction {
            scale,
            mask: analysis.block_mask(&modified, problem.softmax.is_some()),
            unmasked: Slot { known, ..masked.clone() },
            factor: factor.map(|factor| {
                Slot { known: masked.known.clone(), ..Slot::new(1) }.assign(Variable::new("factor"), factor)
            }),
            masked,
            by_row,
            by_key,
            by_block,
            fragments,
        }
    }
}

/// Takes loads out of a score function, as far as the registers go.
struct Holder<'a> {
    body: &'a Body,
    spare_registers: u32,
    /// By value, whether a full tile needs it.
    in_full_tiles: Vec<bool>,
    known: &'a mut Vec<(ValueId, Known)>,
}

impl Holder<'_> {
    /// Holds each load whose offset is `wanted` in an `array` of `length`, which the template indexes by `counter`.
    fn hold(
        &mut self,
        array: &'static str,
        counter: &'static str,
        length: u32,
        wanted: fn(&Size) -> bool,
    ) -> Vec<HeldLoad> {
        let is_wanted =
            |expr: &Expr| matches!(expr, Expr::Load(load) if wanted(&load.offset) && expr.operands().is_empty());
        let mut held = Vec::new();
        for (id, value) in self.body.iter().filter(|(_, value)| is_wanted(&value.expr)) {
            if self.known.iter().any(|(known, _)| *known == id) {
                continue;
            }
            let dtype = value.dtype.computed_as();
            let Some(left) = self.spare_registers.checked_sub(length * dtype.bytes().div_ceil(4) as u32) else { break };
            self.spare_registers = left;
            let variable = Variable::new(array).numbered(held.len()).at(counter);
            self.known.push((id, Known::Variable(variable.clone())));
            held.push(HeldLoad {
                dtype,
                only_if_masked: !self.in_full_tiles[id.index()],
                work: Slot::new(1).assign(variable, id),
            });
        }
        held
    }

    /// Holds each load from a tensor in fragment order. The template has the current element in `fragmentN`.
    fn hold_fragments(&mut self, problem: &AttentionProblem, tile_n: u32) -> Vec<HeldFragments> {
        let mut held = Vec::new();
        for (id, value) in self.body.iter().filter(|(_, value)| value.expr.operands().is_empty()) {
            let Expr::Load(load) = &value.expr else { continue };
            let Some(start) = fragment_start(&load.offset, problem) else { continue };
            let Some(left) = self.spare_registers.checked_sub(tile_n * value.dtype.bytes() as u32 / 8) else { break };
            self.spare_registers = left;
            self.known.push((id, Known::Variable(Variable::new("fragment").numbered(held.len()))));
            let work = Slot::new(1).locate(Variable::new("offset"), start);
            held.push(HeldFragments {
                dtype: value.dtype,
                only_if_masked: !self.in_full_tiles[id.index()],
                tensor: Tensor::Read(load.slot),
                work,
            });
        }
        held
    }
}

/// Where block `ROW` of the rows and `INNER` of the keys starts, if `offset` is into a tensor in fragment order.
fn fragment_start(offset: &Size, problem: &AttentionProblem) -> Option<Size> {
    let block = |var: Var, extent: &Size| Size::index(var, &extent.ceil_div(&FRAGMENT_SIDE.into())) * FRAGMENT_SIDE;
    let at = |row: Size, key: Size| {
        offset.substitute(&|leaf| match leaf {
            Atom::Index(ROW, _) => Some(block(ROW, &problem.queries) + &row),
            Atom::Index(INNER, _) => Some(block(INNER, &problem.keys) + &key),
            _ => None,
        })
    };
    let start = at(Size::ZERO, Size::ZERO);
    // Any two variables that the offset lacks will do for a lane's row and its pair of keys.
    let row = Size::index(COLUMN, &8.into());
    let pair = Size::index(ELEMENT, &4.into());
    let is_in_order = |element: u32| {
        let found = at(&row + element / 2 % 2 * 8, &pair * 2 + (element / 4 * 8 + element % 2));
        found == &start + (&row * 4 + &pair) * 8 + element
    };
    let is_whole = start.exact_div(&FRAGMENT_SIDE.pow(2).into()).is_some();
    (is_whole && (0..8).all(is_in_order)).then_some(start)
}

/// `probability` before any casts at its end. Packing it rounds it anyway.
fn unrounded(body: &Body, mut probability: ValueId) -> ValueId {
    while let Expr::Apply(Func::Cast(_), from) = &body[probability].expr
        && body[from[0]].dtype.computed_as() == DType::F32
    {
        probability = from[0];
    }
    probability
}

struct Unscaled {
    logit: ValueId,
    scale: f64,
}

/// `logit` without the positive constant that it ends in a product with, if it does. A mask of `-inf` may come after that.
fn without_scale(body: &mut Body, logit: ValueId) -> Option<Unscaled> {
    let constant = |body: &Body, id: ValueId| match body[id].expr {
        Expr::Const(constant) => Some(constant.number().to_f64()),
        _ => None,
    };
    let unscaled = match body[logit].expr.clone() {
        Expr::Apply(Func::Select, mut args) => {
            let shown = (1..3).find(|&at| constant(body, args[3 - at]) == Some(f64::NEG_INFINITY))?;
            let inner = without_scale(body, args[shown])?;
            args[shown] = inner.logit;
            Unscaled { logit: body.add(Expr::Apply(Func::Select, args), DType::F32), ..inner }
        }
        Expr::Apply(Func::Cast(DType::F32), from) if body[from[0]].dtype == DType::F32 => without_scale(body, from[0])?,
        Expr::Apply(Func::Mul, args) => {
            (0..2).find_map(|at| Some(Unscaled { logit: args[1 - at], scale: constant(body, args[at])? }))?
        }
        Expr::Apply(Func::Div, args) | Expr::Approximate(Approximation::Div, args) => {
            Unscaled { logit: args[0], scale: 1.0 / constant(body, args[1])? }
        }
        _ => return None,
    };
    (1e-18..1e18).contains(&unscaled.scale).then_some(unscaled)
}
