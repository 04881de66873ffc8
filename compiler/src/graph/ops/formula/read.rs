//! Subscripts: the ranges that they give to indices, and the proof or the check that each is in range.

use super::expand::{Context, Scope, Term};
use super::syntax::{Expr, Kind, Mistake, Outcome};
use crate::dtype::DType;
use crate::graph::Tensor;
use crate::ir::{self, Pick, View};
use crate::size::{Shape, Size};

/// How far beyond the sizes themselves a view's arithmetic may go. Kernels compute it in as few as 32 bits.
const MARGIN: i64 = 1 << 20;

impl<'a, 'g> Context<'a, 'g> {
    /// The range of `index`: the size of the axes of which it is the whole subscript in `body`.
    pub fn infer(&self, index: &'a str, body: &Expr<'a>) -> Outcome<'a, Size> {
        // Each such axis with its tensor, outside branches and inside them.
        let mut axes = [Vec::new(), Vec::new()];
        let mut pending = vec![(body, false)];
        while let Some((expr, in_branch)) = pending.pop() {
            if matches!(expr.kind, Kind::Read) && expr.args.iter().any(|arg| arg.is_name(index)) {
                let shape = self.subscripted(expr, &Scope::default())?.extents();
                let whole = expr.args.iter().zip(shape.iter()).filter(|(arg, _)| arg.is_name(index));
                axes[usize::from(in_branch)].extend(whole.map(|(_, size)| (expr.word, size.clone())));
            }
            let branches = expr.is_call(&["if", "where", "and", "or"]);
            pending.extend(expr.args.iter().enumerate().rev().map(|(at, arg)| (arg, in_branch || branches && at > 0)));
        }
        let axes = axes.into_iter().find(|axes| !axes.is_empty()).ok_or_else(|| {
            let message = format!("nothing says how far {index} runs, as it is never a whole subscript");
            Mistake::new(index, message, format!("give its range, as in `{index} < 10` or `{index} < size(x, 0) - 1`"))
        })?;
        let (first, range) = &axes[0];
        for (other, size) in &axes[1..] {
            self.demand(-(range - size).maximum(&(size - range)), &Scope::default(), || {
                let message = format!("{index} runs over {range} elements of {first}, but over {size} of {other}");
                Mistake::new(other, message, format!("make them agree, or give its range, as in `{index} < {range}`"))
            })?;
        }
        Ok(range.clone())
    }

    /// Demands that `margin`, a size, be at least 0 unless the scope is empty.
    pub fn demand(&self, margin: Size, scope: &Scope<'a, 'g>, mistake: impl Fn() -> Mistake<'a>) -> Outcome<'a, ()> {
        if margin.is_nonnegative() {
            return Ok(());
        }
        let sizes = [&[margin.minimum(&Size::ZERO)], &scope.shape[..]].concat();
        let refuted = margin.at_most(&Size::from(-1)) && !scope.shape.contains(&Size::ZERO);
        let demanded = if refuted { None } else { self.g.require_any_zero(&sizes, || mistake().1).ok() };
        demanded.ok_or_else(mistake)
    }

    fn subscripted(&self, expr: &Expr<'a>, scope: &Scope<'a, 'g>) -> Outcome<'a, Tensor<'g>> {
        let table = self.tensor(expr, scope)?;
        let count = expr.args.len();
        if table.rank() != count {
            let message = format!("{} is {table:?}, but has {count} subscript(s)", expr.word);
            return Err(Mistake::new(expr.word, message, "give one for each axis"));
        }
        Ok(table)
    }

    pub fn read(&self, expr: &Expr<'a>, scope: &Scope<'a, 'g>) -> Outcome<'a, Term<'g>> {
        let table = self.subscripted(expr, scope)?;
        let shape = table.extents();
        // Each subscript, as a polynomial if a view may use it, and as a tensor.
        let mut subscripts = Vec::new();
        for (arg, size) in expr.args.iter().zip(shape.iter()) {
            let Term { tensor, index, .. } = self.term(arg, scope)?;
            if tensor.dtype() != DType::I64 {
                let help = "`//` divides whole numbers, and `int` drops a fraction";
                return Err(Mistake::new(arg.word, "a subscript must be a whole number", help));
            }
            let safe = index.map(|index| Ok(self.is_safe(expr.word, &index, size, scope)?.then_some(index)));
            subscripts.push((safe.transpose()?.flatten(), tensor));
        }
        let element = match subscripts.iter().map(|(index, _)| index.clone()).collect::<Option<Vec<_>>>() {
            Some(index) => {
                let margins = index.iter().zip(shape.iter()).flat_map(|(at, size)| [at.clone(), size - 1 - at]);
                let mask = margins.filter(|_| scope.guard.is_some()).collect();
                table.view(View::masked(scope.shape.clone(), index, mask))
            }
            None => gather(table, &subscripts, scope),
        };
        self.held(expr, element)
    }

    /// Whether `index` is sure to be in `0..size` wherever it is used, if need be by a constraint on the sizes.
    fn is_safe(&self, table: &'a str, index: &Size, size: &Size, scope: &Scope<'a, 'g>) -> Outcome<'a, bool> {
        if let (None, Some((least, most))) = (scope.guard, ends(index, &scope.shape)) {
            for (margin, end) in [(least.clone(), &least), (size - 1 - &most, &most)] {
                self.demand(margin, scope, || {
                    let help = "narrow the range of the index, or read inside if(..); no subscript counts from the end";
                    Mistake::new(table, format!("{table} is read at {end}, on an axis of {size}"), help)
                })?;
            }
            return Ok(true);
        }
        let follows = |goal: Size| goal.is_nonnegative() || scope.facts.iter().any(|fact| fact.at_most(&goal));
        Ok(is_modest(index, size) && follows(index.clone()) && follows(size - 1 - index))
    }
}

/// The least and the greatest value of `index` over a shape that is not empty, if it is affine.
pub fn ends(index: &Size, shape: &Shape) -> Option<(Size, Size)> {
    let (start, strides) = index.as_strided(shape.len())?;
    let spans = strides.iter().zip(shape.iter());
    Some(spans.fold((start.clone(), start), |(least, most), (stride, extent)| {
        (least + stride.minimum(&Size::ZERO) * (extent - 1), most + stride.maximum(&Size::ZERO) * (extent - 1))
    }))
}

/// Whether every step in computing `index` stays near the sizes of the tensors, of which `size` is one.
fn is_modest(index: &Size, size: &Size) -> bool {
    let terms = index.terms();
    let two_at_most = terms.iter().map(|term| term.coefficient.unsigned_abs().min(3)).sum::<u64>() <= 2
        && terms.iter().all(|term| term.factors.len() == 1)
        && index.constant_term().abs() <= MARGIN;
    let mut operands = terms.iter().flat_map(|term| &term.factors).filter_map(|atom| atom.operands());
    (two_at_most || (index + MARGIN).within(&(size + 2 * MARGIN)))
        && operands.all(|(a, b)| is_modest(a, size) && is_modest(b, size))
}

/// The elements at subscripts that are checked as the program runs, and only where the branch is taken.
fn gather<'g>(mut table: Tensor<'g>, subscripts: &[(Option<Size>, Tensor<'g>)], scope: &Scope<'_, 'g>) -> Tensor<'g> {
    let g = table.graph;
    let own = scope.shape.indices();
    let mut picks = Vec::new();
    let mut indices = Vec::new();
    for (axis, ((index, at), size)) in subscripts.iter().zip(table.extents().iter()).enumerate() {
        let along = (0..own.len()).find(|&other| Some(&own[other]) == index.as_ref() && scope.shape[other] == *size);
        if let Some(pick) = along.map(Pick::Axis).filter(|pick| !picks.contains(pick)) {
            picks.push(pick);
            continue;
        }
        let mut at = *at;
        let mut length = size.clone();
        if scope.guard.is_some() && !Size::ONE.at_most(size) && g.check().is_ok() {
            // A branch that is not taken reads element 0, so there must be one.
            length = size.maximum(&Size::ONE);
            table = table.view(View::pad(&table.extents(), axis, &Size::ZERO, &(&length - size)));
            at = (at.ge(0) & g.size_value(DType::I64, size).eq(0)).select(at.maximum(1), at);
        }
        // A gather would count a negative index from the end.
        at = at.lt(0).select(at.maximum(i64::MIN / 2) - g.size_value(DType::I64, length), at);
        picks.push(Pick::Index);
        indices.push(scope.guard.map_or(at, |taken| taken.select(at, 0)));
    }
    g.node(ir::Kind::Gather(picks), &[&[table], &indices[..]].concat())
}
