//! The block mask: whether a whole tile of scores is empty (all masked), full (none masked) or partial.
//!
//! A comparison of expressions that are linear in the row and the key holds throughout a rectangle if it holds at the four
//! corners. A kernel evaluates such comparisons there, and this analysis gives it the formulas that draw the conclusions.
//! For the causal `where(key <= row, score, -inf)`, a tile is empty if the comparison holds at no corner, and is skipped.
//! It is full if it holds at all four, and then needs no masking. The flags of a [mask that is data](crate::passes) are decided
//! in the same way, since a tile has at most two by two of its blocks.

use crate::dtype::DType;
use crate::patterns::is_constant_in_blocks;
use crate::scalar::{Approximation, Body, Expr, Func, ValueId, Variable};
use crate::schedule::{Condition, INNER, Known, ROW, Slot, parameters};
use crate::size::Size;

/// A formula stops growing at this many variables, and concludes nothing instead.
const MAX_LEAVES: usize = 32;

parameters! {
    /// The variables of `attention/block_mask`. The conditions read `everywhere` and `somewhere`, by comparison.
    pub struct BlockMask => {
        comparisons: usize,
        /// Sets `holds` for each comparison, at `row` and `inner`.
        corner: Slot,
        /// There is none if no tile can be known to be empty.
        is_empty: Option<Condition>,
        is_full: Condition,
    }
}

/// A condition under which something is true throughout a tile, if one is known.
type Throughout = Option<Condition>;

/// When a value is the same throughout a tile.
#[derive(Clone, Default)]
struct Facts {
    /// By truth, that a `Bool` has it.
    is: [Throughout; 2],
    is_zero: Throughout,
    is_minus_infinity: Throughout,
}

/// A selection's condition, and the value at which it masks nothing.
struct Unmasked {
    condition: ValueId,
    truth: bool,
}

/// The comparisons of a score function, and what follows from them.
#[derive(Default)]
pub struct MaskAnalysis {
    comparisons: Vec<ValueId>,
    /// By value.
    facts: Vec<Facts>,
    unmasked: Vec<Unmasked>,
}

fn both(first: &Throughout, second: &Throughout) -> Throughout {
    Some(first.clone()?.and(second.clone()?)).filter(|formula| formula.leaves() <= MAX_LEAVES)
}

fn either(first: &Throughout, second: &Throughout) -> Throughout {
    match (first, second) {
        (Some(first), Some(second)) if first.leaves() + second.leaves() <= MAX_LEAVES => {
            Some(first.clone().or(second.clone()))
        }
        _ => first.clone().or(second.clone()),
    }
}

impl MaskAnalysis {
    pub fn of(body: &Body) -> MaskAnalysis {
        let degrees = degrees(body);
        let mut analysis = MaskAnalysis::default();
        for (id, value) in body.iter() {
            let is_decided_at_corners = match &value.expr {
                Expr::Apply(Func::Lt | Func::Le, args) => args.iter().all(|arg| degrees[arg.index()] <= 1),
                _ => is_flag(body, id),
            };
            let facts = match &value.expr {
                _ if is_decided_at_corners => {
                    let corners = |name| Variable::new(name).index(analysis.comparisons.len());
                    let is = [Condition::Is(corners("somewhere"), false), Condition::Is(corners("everywhere"), true)];
                    analysis.comparisons.push(id);
                    Facts { is: is.map(Some), ..Facts::default() }
                }
                expr => analysis.propagate(expr),
            };
            if let Expr::Apply(Func::Select, args) = &value.expr {
                analysis.note_selection(body, args);
            }
            analysis.facts.push(facts);
        }
        analysis
    }

    /// The facts of `expr`, from those of its operands.
    fn propagate(&self, expr: &Expr) -> Facts {
        let operands = expr.operands();
        let of = |at: usize| &self.facts[operands[at].index()];
        let mut facts = Facts::default();
        match expr {
            Expr::Const(constant) => {
                let equals = |value: f64| (constant.number().to_f64() == value).then_some(Condition::Constant(true));
                facts.is = [equals(0.0), equals(1.0)];
                facts.is_zero = equals(0.0);
                facts.is_minus_infinity = equals(f64::NEG_INFINITY);
            }
            Expr::Apply(Func::Not, _) => facts.is = [of(0).is[1].clone(), of(0).is[0].clone()],
            Expr::Apply(Func::And, _) => {
                facts.is = [either(&of(0).is[0], &of(1).is[0]), both(&of(0).is[1], &of(1).is[1])]
            }
            Expr::Apply(Func::Or, _) => {
                facts.is = [both(&of(0).is[0], &of(1).is[0]), either(&of(0).is[1], &of(1).is[1])]
            }
            Expr::Apply(Func::Select, _) => {
                let [is_false, is_true] = &of(0).is;
                let chosen = |first, second| {
                    either(&either(&both(is_true, first), &both(is_false, second)), &both(first, second))
                };
                facts.is = [0, 1].map(|truth| chosen(&of(1).is[truth], &of(2).is[truth]));
                facts.is_zero = chosen(&of(1).is_zero, &of(2).is_zero);
                facts.is_minus_infinity = chosen(&of(1).is_minus_infinity, &of(2).is_minus_infinity);
            }
            Expr::Apply(Func::Cast(_), _) => facts = Facts { is: Default::default(), ..of(0).clone() },
            Expr::Apply(Func::Add, _) => {
                facts.is_minus_infinity = either(&of(0).is_minus_infinity, &of(1).is_minus_infinity)
            }
            Expr::Fma(_) => facts.is_minus_infinity = of(2).is_minus_infinity.clone(),
            Expr::Apply(Func::Sub, _) => facts.is_minus_infinity = of(0).is_minus_infinity.clone(),
            Expr::Apply(Func::Exp, _) | Expr::Approximate(Approximation::Exp, _) => {
                facts.is_zero = of(0).is_minus_infinity.clone();
            }
            Expr::Apply(Func::Mul, _) => facts.is_zero = either(&of(0).is_zero, &of(1).is_zero),
            Expr::Apply(Func::Div | Func::Neg, _) | Expr::Approximate(Approximation::Div, _) => {
                facts.is_zero = of(0).is_zero.clone();
            }
            _ => {}
        }
        facts
    }

    /// Notes a selection between a constant and something else, whose condition can be decided for a whole tile.
    fn note_selection(&mut self, body: &Body, args: &[ValueId]) {
        let is_constant = |at: usize| matches!(body[args[at]].expr, Expr::Const(_));
        // A mask's plain blocks choose the bare scores, which leaves all the selections so far unused.
        if is_flag(body, args[0]) && !is_constant(1) && !is_constant(2) {
            self.unmasked = vec![Unmasked { condition: args[0], truth: true }];
        }
        let masks_if_true = is_constant(1) && self.facts[args[1].index()].is_minus_infinity.is_some();
        let truth = is_constant(2) && !masks_if_true;
        let is_new = self.unmasked.iter().all(|known| known.condition != args[0]);
        if (is_constant(1) || is_constant(2)) && is_new && self.facts[args[0].index()].is[usize::from(truth)].is_some()
        {
            self.unmasked.push(Unmasked { condition: args[0], truth });
        }
    }

    /// The mask of a kernel whose score function gives `modified`. A tile is empty if those are `-inf` throughout it where
    /// they `are_logits`, and otherwise if they are 0.
    pub fn block_mask(&self, modified: &[ValueId], are_logits: bool) -> BlockMask {
        let mut corner = Slot::new(1);
        for (at, &comparison) in self.comparisons.iter().enumerate() {
            corner = corner.assign(Variable::new("holds").index(at), comparison);
        }
        let facts = modified.iter().map(|value| &self.facts[value.index()]);
        let vanish =
            facts.map(|facts| if are_logits { facts.is_minus_infinity.clone() } else { facts.is_zero.clone() });
        let unmasked =
            self.unmasked.iter().filter_map(|it| self.facts[it.condition.index()].is[usize::from(it.truth)].clone());
        BlockMask {
            comparisons: self.comparisons.len(),
            corner,
            is_empty: vanish.reduce(|all, next| Some(all?.and(next?))).flatten(),
            is_full: unmasked.reduce(Condition::and).unwrap_or(Condition::Constant(true)),
        }
    }

    /// For each value of `body`, whether `modified` needs it in a full tile.
    pub fn needed_in_full_tiles(&self, body: &Body, modified: &[ValueId]) -> Vec<bool> {
        let mut needed = vec![false; self.facts.len()];
        let mut pending = modified.to_vec();
        while let Some(id) = pending.pop() {
            match &body[id].expr {
                _ if std::mem::replace(&mut needed[id.index()], true) => {}
                Expr::Apply(Func::Select, args)
                    if let Some(known) = self.unmasked.iter().find(|it| it.condition == args[0]) =>
                {
                    pending.push(args[if known.truth { 1 } else { 2 }]);
                }
                expr => pending.extend(expr.operands()),
            }
        }
        needed
    }

    /// What is known in a full tile.
    pub fn known_in_full_tiles(&self) -> impl Iterator<Item = (ValueId, Known)> {
        self.unmasked.iter().map(|unmasked| (unmasked.condition, Known::Truth(unmasked.truth)))
    }
}

/// Whether what is loaded at `offset` is the same throughout each block of a mask.
pub fn is_block_flag(offset: &Size) -> bool {
    is_constant_in_blocks(offset, ROW) && is_constant_in_blocks(offset, INNER)
}

fn is_flag(body: &Body, id: ValueId) -> bool {
    let expr = &body[id].expr;
    body[id].dtype == DType::Bool
        && expr.operands().is_empty()
        && matches!(expr, Expr::Load(load) if is_block_flag(&load.offset))
}

/// The degree of each value as a polynomial of the row and the key, where 2 stands for anything else.
fn degrees(body: &Body) -> Vec<u8> {
    let moves = |size: &Size| size.uses(ROW) || size.uses(INNER);
    let is_linear = |size: &Size| {
        let Some((rest, per_row)) = size.split_off(ROW) else { return false };
        !moves(&per_row) && rest.split_off(INNER).is_some_and(|(_, per_key)| !moves(&per_key))
    };
    body.fold(|value, operands| {
        let operands: Vec<u8> = operands.collect();
        let highest = operands.iter().copied().max().unwrap_or(0);
        match &value.expr {
            Expr::Variable(_) => 2,
            expr if highest == 0 && !expr.sizes().into_iter().any(moves) => 0,
            Expr::Index(size) if highest == 0 && is_linear(size) => 1,
            Expr::Apply(Func::Add | Func::Sub | Func::Neg, _) if value.dtype == DType::I64 => highest,
            Expr::Apply(Func::Mul, _) if value.dtype == DType::I64 => operands.iter().sum::<u8>().min(2),
            _ => 2,
        }
    })
}
