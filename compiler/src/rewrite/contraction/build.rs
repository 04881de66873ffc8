//! Turning a contraction back into nodes.
//!
//! Each pair of the path becomes a matmul if it sums a variable and reuses its operands, as `A[i,k] * B[k,j]` does.
//! Any other becomes a multiplication, and perhaps a reduction.

use super::order::Order;
use super::{Contraction, Factor, Lookup, Vars, each, first, vars};
use crate::dtype::DType;
use crate::ir::{Element, Kind, NodeId, Pick};
use crate::rewrite::rewriter::Rewriter;
use crate::scalar::{Func, Reducer};
use crate::size::{Shape, Size};

impl Contraction {
    /// Settles all that is not a multiplication, and finds the best order for those.
    pub fn order(&mut self, rw: &mut Rewriter<'_>) -> Option<Order> {
        let mut gathered = 0.0;
        while let Some(lookup) = self.lookups.pop() {
            gathered += self.look_up(rw, lookup)?;
        }
        self.split_digits();
        self.order_as_it_is(rw).map(|order| Order { cost: order.cost + gathered, ..order })
    }

    /// The best order that keeps the variables as they are numbered.
    pub fn order_as_it_is(&mut self, rw: &mut Rewriter<'_>) -> Option<Order> {
        // Summing what does not vary multiplies it by a count.
        let unused = self.factors.iter().fold(self.summed, |unused, factor| unused & !vars(&factor.at));
        if unused != 0 || self.factors.is_empty() {
            let count = Kind::Iota(self.shape_of(unused).elements(), Shape::default());
            let at = Element { node: rw.add(count, &[])?, index: Vec::new() };
            self.factors.push(Factor { at, is_inverted: false, is_shared: false });
            self.summed &= !unused;
            self.has_count = true;
        }
        Some(Order::best(self, rw))
    }

    /// The result, computed in `order`.
    pub fn build(&self, rw: &mut Rewriter<'_>, order: &Order) -> Option<NodeId> {
        let element = self.element(rw, order)?;
        rw.tensor(&element.at(&self.places), &self.ty.shape)
    }

    /// An element of the result, in terms of the free variables.
    pub fn element(&self, rw: &mut Rewriter<'_>, order: &Order) -> Option<Element> {
        (!self.count_may_overflow()).then_some(())?;
        self.partial(rw, order, order.path.partials.len() - 1)
    }

    /// Has each factor that uses the variable of `lookup` gathered. Returns how many elements that is.
    fn look_up(&mut self, rw: &mut Rewriter<'_>, Lookup { var, mut ids, is_lenient }: Lookup) -> Option<f64> {
        if is_lenient {
            let raw = rw.cast(ids.node, DType::I64)?;
            let zero = rw.fill(0.0, raw)?;
            let limit = rw.add(Kind::Iota(self.extents[var].clone(), rw[raw].ty.shape.clone()), &[])?;
            let bounds = [rw.map(Func::Le, &[zero, raw])?, rw.map(Func::Lt, &[raw, limit])?];
            let is_valid = rw.map(Func::And, &bounds)?;
            self.factors.push(Factor { at: ids.of(is_valid), is_inverted: false, is_shared: false });
            ids.node = rw.map(Func::Select, &[is_valid, raw, zero])?;
        }
        let mut gathered = None;
        for position in 0..self.factors.len() {
            let own = vars(&self.factors[position].at);
            if own & 1 << var == 0 {
                continue;
            }
            let kept = (own & !(1 << var)) | vars(&ids);
            let pick = |it: usize| if it == var { Pick::Index } else { Pick::Axis(rank_in(kept, it)) };
            let table = self.laid_out(rw, &self.factors[position].at, &apart(own))?;
            let indices = self.laid_out(rw, &ids, &apart(kept))?;
            let node = rw.add(Kind::Gather(each(own).map(pick).collect()), &[table, indices])?;
            self.factors[position].at = self.element_of(node, &apart(kept));
            *gathered.get_or_insert(0.0) += rw.cost_info(node).elements;
        }
        // With no gather left, nothing would report an index that is out of range.
        gathered.or(is_lenient.then_some(0.0))
    }

    /// An element of the partial product at `position` in the path.
    fn partial(&self, rw: &mut Rewriter<'_>, order: &Order, position: usize) -> Option<Element> {
        let dtype = self.ty.dtype;
        let vars_of = |position: usize| order.path.partials[position].labels as Vars;
        let kept = vars_of(position);
        let Some(step) = position.checked_sub(self.factors.len()) else {
            let Factor { at, is_inverted, .. } = &self.factors[position];
            let mut node = rw.cast(at.node, dtype)?;
            if *is_inverted {
                let one = rw.fill(1.0, node)?;
                node = rw.map(Func::Div, &[one, node])?;
            }
            return self.sum(rw, at.of(node), vars(at), kept);
        };
        let pair = order.path.pairs[step];
        let mut a = self.partial(rw, order, pair[0])?;
        let mut b = self.partial(rw, order, pair[1])?;
        let [left, right] = pair.map(vars_of);
        if !order.is_matmul[step] {
            // A product of halves is summed before it is rounded, here or in its gradient.
            let wide = if left | right == kept && !rw.awaits_derivatives { dtype } else { dtype.computed_as() };
            a.node = rw.cast(a.node, wide)?;
            b.node = rw.cast(b.node, wide)?;
            let product = self.combine(rw, Func::Mul, [&a, &b], left | right)?;
            let total = self.sum(rw, product, left | right, kept)?;
            return Some(total.of(rw.cast(total.node, dtype)?));
        }
        let mut rows = left & !right;
        let mut columns = right & !left;
        let inner = left & right & !kept;
        // The last matmul is laid out as the result is.
        if kept & self.summed == 0 && rows != 0 && columns.trailing_zeros() < rows.trailing_zeros() {
            std::mem::swap(&mut a, &mut b);
            std::mem::swap(&mut rows, &mut columns);
        }
        let matrices = |rows: Vars, columns: Vars| [apart(left & right & kept), vec![rows, columns]].concat();
        let operands =
            [self.laid_out(rw, &a, &matrices(rows, inner))?, self.laid_out(rw, &b, &matrices(inner, columns))?];
        Some(self.element_of(rw.matmul(operands)?, &matrices(rows, columns)))
    }

    /// `func` of two elements, as a tensor with an axis for each of `over`.
    pub fn combine(&self, rw: &mut Rewriter<'_>, func: Func, [a, b]: [&Element; 2], over: Vars) -> Option<Element> {
        let axes = apart(over);
        let operands = [self.laid_out(rw, a, &axes)?, self.laid_out(rw, b, &axes)?];
        Some(self.element_of(rw.map(func, &operands)?, &axes))
    }

    /// The sum of `at` over those of its variables, `own`, that are not `kept`.
    fn sum(&self, rw: &mut Rewriter<'_>, at: Element, own: Vars, kept: Vars) -> Option<Element> {
        if own == kept {
            return Some(at);
        }
        // The axes keep the order that they have in memory.
        let mut order: Vec<_> = each(own).collect();
        order.sort_by_key(|&var| at.index.iter().position(|index| index.uses(crate::size::Var::new(var))));
        let axes: Vec<Vars> = order.into_iter().map(|var| 1 << var).collect();
        let (stay, go): (Vec<_>, Vec<_>) = (0..axes.len()).partition(|&axis| axes[axis] & kept != 0);
        let terms = self.laid_out(rw, &at, &axes)?;
        let total = rw.add(Kind::Reduce(Reducer::Sum, go), &[terms])?;
        Some(self.element_of(total, &stay.into_iter().map(|axis| axes[axis]).collect::<Vec<_>>()))
    }

    /// The tensor of the elements `at`, each of whose `axes` runs over a set of variables.
    fn laid_out(&self, rw: &mut Rewriter<'_>, at: &Element, axes: &[Vars]) -> Option<NodeId> {
        let frame: Shape = axes.iter().map(|&set| self.shape_of(set).elements()).collect();
        let mut values = vec![Size::ZERO; self.extents.len()];
        for (&set, position) in axes.iter().zip(frame.indices()) {
            each(set).zip(self.shape_of(set).unflatten(&position)).for_each(|(var, digit)| values[var] = digit);
        }
        rw.excerpt(&at.at(&values), &frame, &self.extents)
    }

    /// The inverse of [`Contraction::laid_out`].
    fn element_of(&self, node: NodeId, axes: &[Vars]) -> Element {
        let position = |&set: &Vars| self.shape_of(set).flatten(&each(set).map(|it| self.var(it)).collect::<Vec<_>>());
        Element { node, index: axes.iter().map(position).collect() }
    }

    fn shape_of(&self, set: Vars) -> Shape {
        each(set).map(|var| &self.extents[var]).collect()
    }
}

/// An axis for each variable.
fn apart(set: Vars) -> Vec<Vars> {
    each(set).map(|var| 1 << var).collect()
}

/// How many of `set` come before `var`.
fn rank_in(set: Vars, var: usize) -> usize {
    (set & first(var)).count_ones() as usize
}
