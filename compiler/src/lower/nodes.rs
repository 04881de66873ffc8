//! How each kind of node computes one element.

use super::{Guard, Lowering, Place};
use crate::dtype::DType;
use crate::ir::{Kind, NodeId, Pick};
use crate::patterns::{is_scaled_score, reduced_length, unrolled_length};
use crate::scalar::{Expr, Func, Reducer, ValueId, Variable};
use crate::size::Size;

/// The upper bound of an index that has been clamped.
struct Clamp {
    bound: ValueId,
    /// The same as a polynomial.
    most: Size,
}

impl Lowering<'_> {
    pub(super) fn compute_if(&mut self, id: NodeId, index: &[Size], guard: Guard) -> ValueId {
        let node = &self.core[id];
        self.computed.insert(id);
        match &node.kind {
            Kind::Fill(value, _) => self.constant(*value),
            Kind::Iota(value, _) => self.body.add(Expr::Index(self.at(value, index)), DType::I64),
            Kind::View(view) => {
                let source: Vec<_> = view.index.iter().map(|at| self.at(at, index)).collect();
                let mask: Vec<_> = view.mask.iter().map(|condition| self.at(condition, index)).collect();
                let zero = self.zero(node.ty.dtype);
                self.read_where(&mask, node.args[0], &source, guard, Some(zero)).unwrap_or(zero)
            }
            Kind::Parameter(..) => self.read_leaf(id, index, guard),
            Kind::Map(func) => self.map(*func, id, index, guard),
            Kind::Gather(picks) => self.gather(picks, id, index, guard),
            Kind::Concat(axis) => self.concat(*axis, id, index, guard),
            Kind::Assert(claim) => {
                let value = self.read_if(node.args[0], index, guard);
                let position = self.read(node.args[1], &index[..self.core[node.args[1]].ty.shape.len()]);
                let origin = self.blame(node.origin);
                self.body.add(Expr::Asserted { value, position, claim: *claim, origin }, node.ty.dtype)
            }
            Kind::Reduce(reducer, axes) if let Some(length) = self.unrolled_length(id) => {
                let reduced = self.shape(node.args[0]).select(axes);
                let element = |at: i64| {
                    let mut index = index.to_vec();
                    axes.iter().zip(reduced.unflatten(&at.into())).for_each(|(&axis, at)| index.insert(axis, at));
                    self.read_if(node.args[0], &index, guard)
                };
                let elements = (0..length).map(element).collect();
                self.combined(*reducer, elements, node.ty.dtype)
            }
            Kind::Matmul(_) if let Some(length) = self.unrolled_length(id) => {
                let term = |at: i64| {
                    // The inner axis is the last of the left operand, and the last but one of the right.
                    let factors = node.args.iter().zip([1, 2]).map(|(&operand, from_end)| {
                        let mut index = index.to_vec();
                        index[node.ty.shape.len() - from_end] = at.into();
                        self.read_if(operand, &index, guard)
                    });
                    let factors = factors.collect();
                    self.apply(Func::Mul, factors, node.ty.dtype)
                };
                let terms = (0..length).map(term).collect();
                self.combined(Reducer::Sum, terms, node.ty.dtype)
            }
            // A flash attention's score or a prologue's sum, which the kernel provides. Here it only shows what it reads.
            Kind::Matmul(_) | Kind::Reduce(..) if self.inlined[id.index()] => {
                for &operand in &node.args {
                    self.read(operand, &self.shape(operand).indices());
                }
                self.body.add(Expr::Variable(Variable::new("provided")), node.ty.dtype)
            }
            // The rest are never inlined: their skeletons compute them.
            _ => self.load(Place::Node(id), &node.ty, self.shape(id).flatten(index), guard),
        }
    }

    fn unrolled_length(&self, id: NodeId) -> Option<i64> {
        if self.leaves.is_empty() { unrolled_length(self.core, id) } else { reduced_length(self.core, id) }
    }

    fn combined(&mut self, reducer: Reducer, elements: Vec<ValueId>, dtype: DType) -> ValueId {
        let identity = self.constant(reducer.identity(dtype));
        elements.into_iter().fold(identity, |total, element| match &self.body[element].expr {
            Expr::Apply(Func::Mul, factors) if reducer == Reducer::Sum && dtype.is_float() => {
                self.body.add(Expr::Fma([factors[0], factors[1], total]), dtype)
            }
            _ => self.apply(reducer.func(), vec![total, element], dtype),
        })
    }

    /// Each piece is read under a mask, and selected over those before it.
    fn concat(&mut self, axis: usize, id: NodeId, index: &[Size], guard: Guard) -> ValueId {
        let node = &self.core[id];
        let mut in_piece = index.to_vec();
        let mut value = None;
        for &piece in &node.args {
            let length = self.shape(piece)[axis].clone();
            let mask = [in_piece[axis].clone(), &length - 1 - &in_piece[axis]];
            value = self.read_where(&mask, piece, &in_piece, guard, value).or(value);
            in_piece[axis] = &in_piece[axis] - length;
        }
        value.unwrap_or_else(|| self.zero(node.ty.dtype))
    }

    /// The element of `node` at `index` where all of `mask` are at least 0, and 0 elsewhere.
    pub fn read_or_zero(&mut self, node: NodeId, index: &[Size], mask: &[Size]) -> ValueId {
        let zero = self.zero(self.core[node].ty.dtype);
        self.read_where(mask, node, index, None, Some(zero)).unwrap_or(zero)
    }

    /// The element of `node` where all of `mask` are at least 0, and `otherwise` elsewhere. `None` if that is nowhere.
    fn read_where(
        &mut self,
        mask: &[Size],
        node: NodeId,
        index: &[Size],
        guard: Guard,
        otherwise: Option<ValueId>,
    ) -> Option<ValueId> {
        if mask.iter().any(|condition| condition.at_most(&(-1).into())) {
            return None;
        }
        let mut inside = None;
        for condition in mask.iter().filter(|condition| !condition.is_nonnegative()) {
            let holds = self.body.add(Expr::NonNegative(coarsened(condition)), DType::Bool);
            inside = self.both(inside, Some(holds));
        }
        let guard = self.both(guard, inside);
        let value = self.read_if(node, index, guard);
        let is_zero = |id: ValueId| matches!(self.body[id].expr, Expr::Const(value) if value.bits() == 0);
        let is_zero_outside = matches!(&self.body[value].expr, Expr::Load(load) if load.guard == guard);
        Some(match (inside, otherwise) {
            (Some(inside), Some(otherwise)) if !(is_zero_outside && is_zero(otherwise)) => {
                self.apply(Func::Select, vec![inside, value, otherwise], self.body[value].dtype)
            }
            _ => value,
        })
    }

    fn map(&mut self, func: Func, id: NodeId, index: &[Size], guard: Guard) -> ValueId {
        if let Some(contracted) = self.multiply_add(func, id, index, guard) {
            return contracted;
        }
        let node = &self.core[id];
        let dtype = node.ty.dtype;
        let operand = |&arg: &NodeId| self.read_if(arg, index, guard.filter(|_| !self.is_always_inside(arg, index)));
        let operands: Vec<_> = node.args.iter().map(operand).collect();
        match (func, &self.body[operands[0]].expr) {
            _ if let Some(approximation) = self.precision.approximation(id) => {
                self.body.add(Expr::Approximate(approximation, operands), dtype)
            }
            // The distance between two positions, as in a causal mask, stays a polynomial.
            (Func::Sub, Expr::Index(first))
                if let Expr::Index(second) = &self.body[operands[1]].expr
                    && first.as_atom().and(second.as_atom()).is_some() =>
            {
                self.body.add(Expr::Index(first - second), dtype)
            }
            // A half in a register has been widened, which loses a NaN's payload. So its bits are taken from before that.
            (Func::Bitcast(_), load @ Expr::Load(_)) => self.body.add(load.clone(), dtype),
            (Func::Bitcast(_), Expr::Apply(Func::Bitcast(_), original)) => self.apply(func, original.clone(), dtype),
            (Func::Cast(_), _) if self.inlined[id.index()] && is_scaled_score(self.core, id) => operands[0],
            // All that a copy does to a value is to round it as storing it will.
            (Func::Copy, _) => self.apply(Func::Cast(dtype), operands, dtype),
            _ => self.apply(func, operands, dtype),
        }
    }

    /// Whether `id` is a view that at `index` reads an element of its argument even where a guard fails. In the gradient of a
    /// pool, all the windows that hold a pixel then share one load of it.
    fn is_always_inside(&self, id: NodeId, index: &[Size]) -> bool {
        let (Kind::View(view), true) = (&self.core[id].kind, self.inlined[id.index()]) else { return false };
        let viewed = &self.core[self.core[id].args[0]].ty.shape;
        let is_inside = |at: Size, extent: &Size| {
            at.vars().into_iter().all(|var| ValueId::from_var(var).is_none())
                && at.symbols().is_empty()
                && at.within(extent)
        };
        view.index.iter().zip(viewed.iter()).all(|(at, extent)| is_inside(self.at(at, index), extent))
    }

    /// The sum or difference `id` as fused multiply-adds, if its precision says so.
    fn multiply_add(&mut self, func: Func, id: NodeId, index: &[Size], guard: Guard) -> Option<ValueId> {
        let core = self.core;
        let dtype = core[id].ty.dtype;
        let (Func::Add | Func::Sub, &[first, second]) = (func, &core[id].args[..]) else { return None };
        // In `x * x + y * y + epsilon`, starting from the constant makes every square a multiply-add.
        let is_positive = matches!(core[second].kind, Kind::Fill(value, _) if value.number().to_f64() > 0.0);
        if func == Func::Add && self.precision.is_sum_of_squares(first) && is_positive {
            let mut total = self.read(second, index);
            let mut pending = vec![first];
            while let Some(term) = pending.pop() {
                self.computed.insert(term);
                if core[term].kind == Kind::Map(Func::Add) {
                    pending.extend(&core[term].args);
                } else {
                    let root = self.read_if(core[term].args[0], index, guard);
                    total = self.body.add(Expr::Fma([root, root, total]), dtype);
                }
            }
            return Some(total);
        }

        let product = [first, second].into_iter().find(|&arg| self.precision.is_contracted(arg))?;
        let addend = if product == first { second } else { first };
        self.computed.insert(product);
        let factors = &core[product].args;
        let mut operands = [factors[0], factors[1], addend].map(|arg| self.read_if(arg, index, guard));
        if func == Func::Sub {
            let negated = if product == first { 2 } else { 0 };
            operands[negated] = self.apply(Func::Neg, vec![operands[negated]], dtype);
        }
        Some(self.body.add(Expr::Fma(operands), dtype))
    }

    fn gather(&mut self, picks: &[Pick], id: NodeId, index: &[Size], guard: Guard) -> ValueId {
        let node = &self.core[id];
        let mut indices = node.args[1..].iter();
        let mut source = Vec::new();
        let mut valid = guard;
        for (pick, size) in picks.iter().zip(self.shape(node.args[0]).iter()) {
            let given = match pick {
                Pick::Axis(axis) => {
                    source.push(index[*axis].clone());
                    continue;
                }
                Pick::Index => self.read_if(*indices.next().expect("one index for each pick"), index, guard),
            };
            let clamp = self
                .clamp(given)
                .filter(|clamp| Size::from(-1).at_most(&clamp.most) && (&clamp.most + 1).at_most(size));
            source.push(match (&self.body[given].expr, clamp) {
                (Expr::Index(known), _) if known.within(size) => known.clone(),
                (_, Some(clamp)) if clamp.most.is_nonnegative() => Size::index(given.as_var(), size),
                (_, clamp) => {
                    // Indices that are clamped to the axis can fail only if it is empty, and then so does their bound.
                    let bound = clamp.filter(|clamp| &clamp.most + 1 == *size).map(|clamp| clamp.bound);
                    let origin = self.blame(node.origin);
                    let checked = Expr::Checked { index: bound.unwrap_or(given), size: size.clone(), guard, origin };
                    let checked = self.body.add(checked, DType::I64);
                    let zero = self.zero(DType::I64);
                    let in_range = self.apply(Func::Le, vec![zero, checked], DType::Bool);
                    valid = self.both(valid, Some(in_range));
                    Size::index(bound.map_or(checked, |_| given).as_var(), size)
                }
            });
        }
        let value = self.read_if(node.args[0], &source, valid);
        match (valid, &self.body[value].expr) {
            (_, Expr::Load(load)) if self.implies(load.guard, valid) => value,
            // The checks must stay alive even if the table's value does not depend on the index.
            (Some(valid), _) if Some(valid) != guard => {
                let zero = self.zero(node.ty.dtype);
                self.apply(Func::Select, vec![valid, value, zero], node.ty.dtype)
            }
            _ => value,
        }
    }

    /// The bound, if `index` is `min(max(_, low), bound)` with `low` at least 0.
    fn clamp(&self, index: ValueId) -> Option<Clamp> {
        let polynomial = |value: ValueId| match &self.body[value].expr {
            Expr::Index(size) => Some(size.clone()),
            Expr::Const(value) => Some(Size::from(value.bits() as i64)),
            _ => None,
        };
        let Expr::Apply(Func::Min, outer) = &self.body[index].expr else { return None };
        let Expr::Apply(Func::Max, inner) = &self.body[outer[0]].expr else { return None };
        polynomial(inner[1]).filter(Size::is_nonnegative)?;
        Some(Clamp { bound: outer[1], most: polynomial(outer[1])? })
    }
}

/// A polynomial with the same sign that depends on fewer variables, if there is one: `8 * i + element - 64` gives `i - 8`.
fn coarsened(condition: &Size) -> Size {
    let units = condition.terms().iter().map(|term| term.coefficient.abs()).filter(|&unit| unit > 1);
    let quotients = units.map(|unit| condition.floor_div(&unit.into()));
    quotients.chain([condition.clone()]).min_by_key(Size::weight).unwrap_or_default()
}
