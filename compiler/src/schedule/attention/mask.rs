//! What a mask says of a whole tile of scores.
//!
//! A comparison of expressions that are linear in the row and the column holds throughout a rectangle if it holds at the
//! four corners. A kernel evaluates such comparisons there, and the formulas made here draw the conclusions: that a tile
//! can be skipped, or that it needs no masking.

use crate::dtype::DType;
use crate::scalar::{Approximation, Body, Expr, Func, ValueId};
use crate::schedule::{Arguments, INNER, ROW, Slot, fills};

/// A formula stops growing at this many characters, and concludes nothing instead.
const MAX_TEXT: usize = 400;

/// Conditions in CUDA, on the arrays `all` and `any` that say where each comparison holds.
#[derive(Clone, Default)]
struct Verdicts {
    /// That a `Bool` is false throughout, and that it is true.
    is: [Option<String>; 2],
    /// That a number is zero throughout, and that it is `-inf`.
    zero: Option<String>,
    bottom: Option<String>,
}

/// The comparisons of a body, and what follows from them.
pub struct Mask {
    comparisons: Vec<ValueId>,
    verdicts: Vec<Verdicts>,
    /// The conditions of selections that mask their other operand, and the value at which they do not.
    open: Vec<(ValueId, bool)>,
}

fn both(a: &Option<String>, b: &Option<String>) -> Option<String> {
    Some(format!("({} && {})", a.as_ref()?, b.as_ref()?)).filter(|text| text.len() <= MAX_TEXT)
}

fn either(a: &Option<String>, b: &Option<String>) -> Option<String> {
    match (a, b) {
        (Some(a), Some(b)) if a.len() + b.len() <= MAX_TEXT => Some(format!("({a} || {b})")),
        _ => a.clone().or(b.clone()),
    }
}

impl Mask {
    pub fn of(body: &Body) -> Mask {
        // The degree of each value as a polynomial of the row and the column, where 2 stands for anything else.
        let degrees = body.fold(|value, operands| {
            let operands: Vec<u8> = operands.collect();
            let highest = operands.iter().copied().max().unwrap_or(0);
            let moves = |size: &crate::size::Size| size.uses(ROW) || size.uses(INNER);
            let is_linear = |size: &crate::size::Size| {
                let (rest, down) = size.split_off(ROW)?;
                (!moves(&down) && !moves(&rest.split_off(INNER)?.1)).then_some(())
            };
            match &value.expr {
                Expr::Variable(_) => 2,
                expr if highest == 0 && !expr.sizes().into_iter().any(moves) => 0,
                Expr::Index(size) if highest == 0 && is_linear(size).is_some() => 1,
                Expr::Apply(Func::Add | Func::Sub | Func::Neg, _) if value.dtype == DType::I64 => highest,
                Expr::Apply(Func::Mul, _) if value.dtype == DType::I64 => operands.iter().sum::<u8>().min(2),
                _ => 2,
            }
        });
        let mut mask = Mask { comparisons: Vec::new(), verdicts: Vec::new(), open: Vec::new() };
        for (id, value) in body.iter() {
            let mut verdicts = Verdicts::default();
            let of = |args: &[ValueId], at: usize| &mask.verdicts[args[at].index()];
            match &value.expr {
                Expr::Const(constant) => {
                    let holds = |value: f64| (constant.number().to_f64() == value).then(|| "true".to_owned());
                    (verdicts.zero, verdicts.bottom) = (holds(0.0), holds(f64::NEG_INFINITY));
                }
                Expr::Apply(Func::Lt | Func::Le, args) if args.iter().all(|arg| degrees[arg.index()] <= 1) => {
                    let at = mask.comparisons.len();
                    verdicts.is = [Some(format!("!any[{at}]")), Some(format!("all[{at}]"))];
                    mask.comparisons.push(id);
                }
                Expr::Apply(Func::Not, args) => verdicts.is = [1, 0].map(|truth| of(args, 0).is[truth].clone()),
                Expr::Apply(func @ (Func::And | Func::Or), args) => {
                    let ([a, b], decisive) = ([0, 1].map(|at| &of(args, at).is), usize::from(*func == Func::Or));
                    verdicts.is =
                        [0, 1].map(|at| if at == decisive { either(&a[at], &b[at]) } else { both(&a[at], &b[at]) });
                }
                Expr::Apply(Func::Select, args) => {
                    let ([is_false, is_true], [a, b]) = (&of(args, 0).is, [of(args, 1), of(args, 2)]);
                    let chosen = |a, b| either(&either(&both(is_true, a), &both(is_false, b)), &both(a, b));
                    (verdicts.zero, verdicts.bottom) = (chosen(&a.zero, &b.zero), chosen(&a.bottom, &b.bottom));
                    let is_fixed = |at: usize| matches!(body[args[at]].expr, Expr::Const(_));
                    let truth = is_fixed(2) && !(is_fixed(1) && a.bottom.is_some());
                    let is_new = mask.open.iter().all(|(known, _)| *known != args[0]);
                    if (is_fixed(1) || is_fixed(2)) && is_new && of(args, 0).is[usize::from(truth)].is_some() {
                        mask.open.push((args[0], truth));
                    }
                }
                Expr::Apply(Func::Cast(_), args) => {
                    (verdicts.zero, verdicts.bottom) = (of(args, 0).zero.clone(), of(args, 0).bottom.clone())
                }
                Expr::Apply(Func::Add, args) => verdicts.bottom = either(&of(args, 0).bottom, &of(args, 1).bottom),
                Expr::Fma(args) => verdicts.bottom = of(args, 2).bottom.clone(),
                Expr::Apply(Func::Sub, args) => verdicts.bottom = of(args, 0).bottom.clone(),
                Expr::Apply(Func::Exp, args) | Expr::Approximate(Approximation::Exp, args) => {
                    verdicts.zero = of(args, 0).bottom.clone()
                }
                Expr::Apply(Func::Mul, args) => verdicts.zero = either(&of(args, 0).zero, &of(args, 1).zero),
                Expr::Apply(Func::Div | Func::Neg, args) | Expr::Approximate(Approximation::Div, args) => {
                    verdicts.zero = of(args, 0).zero.clone()
                }
                _ => {}
            }
            mask.verdicts.push(verdicts);
        }
        mask
    }

    /// What `survey` needs to tell whether a tile is open, or hidden: whether `weights` are `-inf` throughout it if they
    /// are logits, and otherwise 0.
    pub fn fills(&self, weights: &[ValueId], are_logits: bool) -> Arguments {
        let corner = self.comparisons.iter().enumerate();
        let corner = corner.fold(Slot::new(1), |hole, (at, &value)| hole.assign(format!("holds[{at}]"), value));
        let verdicts = weights.iter().map(|weight| &self.verdicts[weight.index()]);
        let hidden = verdicts.map(|it| if are_logits { it.bottom.clone() } else { it.zero.clone() });
        let open =
            self.open.iter().filter_map(|&(value, truth)| self.verdicts[value.index()].is[usize::from(truth)].clone());
        fills! {
            corner,
            comparisons: self.comparisons.len(),
            is_hidden: hidden.reduce(|all, next| Some(format!("{} && {}", all?, next?))).flatten().unwrap_or_default(),
            is_open: open.reduce(|all, next| format!("{all} && {next}")).unwrap_or("true".into()),
        }
    }

    /// What is known in an open tile, where nothing is masked.
    pub fn known(&self) -> Vec<(ValueId, crate::schedule::Known)> {
        self.open.iter().map(|&(value, truth)| (value, crate::schedule::Known::Truth(truth))).collect()
    }
}
