//! Turns "this node at this index" into scalar expressions, looking through every inlined node down to the loads.

mod precision;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use serde::{Deserialize, Serialize};

use crate::dtype::DType;
use crate::ir::{Core, Kind, NodeId, OriginId, Pick, Type};
use crate::patterns::unrolled_length;
use crate::scalar::{Body, Expr, Func, Load, Reducer, Scalar, ValueId};
use crate::size::{Atom, Shape, Size};
pub use precision::Precision;

/// A tensor in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Place {
    /// The value of a node.
    Node(NodeId),
    /// The `n`th tensor that passes between the steps that compute a node.
    Scratch(NodeId, usize),
}

/// What knows which nodes a kernel reads from memory.
pub trait Inputs {
    /// Whether `node` is one of them.
    fn has_input(&self, node: NodeId) -> bool;
}

/// Whether an element is wanted at all: `None` if always.
type Guard = Option<ValueId>;

/// The arithmetic of one kernel, while it is being built.
pub struct Lowering<'a> {
    core: &'a Core,
    inlined: &'a [bool],
    precision: &'a Precision,
    /// The fusion, once it is known. A node that is not among its inputs lies in a branch that is never taken.
    fusion: Option<&'a dyn Inputs>,
    /// Symbols known to be multiples of a number, which lets lanes separate from their vector.
    multiples: (BTreeSet<Arc<str>>, u32),
    members: HashMap<NodeId, ValueId>,
    known: HashMap<(NodeId, Vec<Size>, Guard), ValueId>,
    provided: HashMap<(NodeId, Vec<Size>), ValueId>,
    /// The elements that have been loaded, and whether under a guard.
    pub sites: Vec<(NodeId, Vec<Size>, bool)>,
    /// The expressions so far.
    pub body: Body,
    /// The tensors that they load, in the order of their slots.
    pub reads: IndexMap<Place, Type>,
    /// The operations that they may blame for a fault. The kernel knows the `n`th as [`Lowering::origin_symbol`].
    pub blamed: IndexSet<OriginId>,
    /// The nodes that they compute.
    pub computed: BTreeSet<NodeId>,
}

impl<'a> Lowering<'a> {
    /// Starts with no expressions.
    pub fn new(
        core: &'a Core,
        inlined: &'a [bool],
        precision: &'a Precision,
        fusion: Option<&'a dyn Inputs>,
    ) -> Lowering<'a> {
        Lowering {
            core,
            inlined,
            precision,
            fusion,
            multiples: Default::default(),
            members: HashMap::new(),
            known: HashMap::new(),
            provided: HashMap::new(),
            sites: Vec::new(),
            body: Body::default(),
            reads: IndexMap::new(),
            blamed: IndexSet::new(),
            computed: BTreeSet::new(),
        }
    }

    /// The graph.
    pub fn core(&self) -> &'a Core {
        self.core
    }

    /// The name of the kernel parameter that holds the `n`th blamed operation. No size of the user's can have it.
    pub fn origin_symbol(n: usize) -> String {
        format!("#origin{n}")
    }

    /// Promises that each of `symbols` is a multiple of `factor`.
    pub fn assume_multiples(&mut self, symbols: &BTreeSet<Arc<str>>, factor: u32) {
        self.multiples = (symbols.clone(), factor);
    }

    /// `size`, spelled so that what has been promised of its symbols shows.
    pub fn size(&self, size: &Size) -> Size {
        self.at(size, &[])
    }

    /// The shape of `node`, spelled as [`Lowering::size`] does.
    pub fn shape(&self, node: NodeId) -> Shape {
        self.core[node].ty.shape.iter().map(|size| self.size(size)).collect()
    }

    fn at(&self, size: &Size, index: &[Size]) -> Size {
        let (symbols, factor) = &self.multiples;
        size.substitute(&|leaf| match leaf {
            Atom::Index(var, _) => index.get(var.index()).cloned(),
            Atom::Symbol(name) if symbols.contains(name) => {
                Some(Size::symbol(name).floor_div(&(*factor).into()) * *factor)
            }
            _ => None,
        })
    }

    /// Says that the kernel has computed the root `node` as `value`, at the only index at which the fusion reads it.
    /// Returns the value as its readers see it.
    pub fn define(&mut self, node: NodeId, value: ValueId) -> ValueId {
        let value = self.rounded(node, value);
        self.computed.insert(node);
        self.members.insert(node, value);
        value
    }

    /// Says that the template has the element of `node` at `index` in the variable `name`.
    pub fn provide(&mut self, node: NodeId, index: Vec<Size>, name: impl Into<crate::scalar::Variable>) -> ValueId {
        let value = self.body.add(Expr::Variable(name.into()), self.core[node].ty.dtype);
        self.provided.insert((node, index), value);
        value
    }

    /// Forgets the roots computed so far, before the same ones are computed at other indices.
    pub fn forget_members(&mut self) {
        self.members.clear();
        self.provided.clear();
        self.known.clear();
    }

    /// The element of `node` at `index`, as a reader gets it: from a register, by recomputing, or from memory.
    pub fn read(&mut self, node: NodeId, index: &[Size]) -> ValueId {
        self.read_if(node, index, None)
    }

    /// Computes the element of the root `node` at `index` from its arguments.
    pub fn compute(&mut self, node: NodeId, index: &[Size]) -> ValueId {
        self.compute_if(node, index, None)
    }

    /// The element at `offset` of the tensor of type `ty` in `place`.
    pub fn load(&mut self, place: Place, ty: &Type, offset: Size, guard: Guard) -> ValueId {
        let slot = self.reads.insert_full(place, ty.clone()).0;
        self.body.add(Expr::Load(Load { slot, offset, guard }), ty.dtype)
    }

    fn read_if(&mut self, node: NodeId, index: &[Size], guard: Guard) -> ValueId {
        if let Some(&value) = self.members.get(&node) {
            return value;
        }
        let site = (node, index.to_vec());
        if let Some(&value) = self.provided.get(&site) {
            return value;
        }
        let key = (node, site.1, guard);
        if let Some(&value) = self.known.get(&key) {
            return value;
        }
        let value = if self.inlined[node.index()] {
            let value = self.compute_if(node, index, guard);
            self.rounded(node, value)
        } else if self.fusion.is_some_and(|fusion| !fusion.has_input(node)) {
            self.zero(self.core[node].ty.dtype)
        } else {
            self.sites.push((node, index.to_vec(), guard.is_some()));
            self.load(Place::Node(node), &self.core[node].ty, self.shape(node).flatten(index), guard)
        };
        self.known.insert(key, value);
        value
    }

    fn compute_if(&mut self, id: NodeId, index: &[Size], guard: Guard) -> ValueId {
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
            Kind::Map(func) => self.map(*func, id, index, guard),
            Kind::Gather(picks) => self.gather(picks, id, index, guard),
            Kind::Assert(claim) => {
                let (value, position) = (self.read_if(node.args[0], index, guard), self.read(node.args[1], &[]));
                let origin = self.blame(node.origin);
                self.body.add(Expr::Asserted { value, position, claim: *claim, origin }, node.ty.dtype)
            }
            Kind::Concat(axis) => {
                let (mut inside, mut value) = (index.to_vec(), None);
                for &piece in &node.args {
                    let length = self.shape(piece)[*axis].clone();
                    let mask = [inside[*axis].clone(), &length - 1 - &inside[*axis]];
                    value = self.read_where(&mask, piece, &inside, guard, value).or(value);
                    inside[*axis] = &inside[*axis] - length;
                }
                value.unwrap_or_else(|| self.zero(node.ty.dtype))
            }
            Kind::Reduce(reducer, axes) if let Some(count) = unrolled_length(self.core, id) => {
                let reduced = self.shape(node.args[0]).select(axes);
                let element = |at: i64| {
                    let mut index = index.to_vec();
                    axes.iter().zip(reduced.unflatten(&at.into())).for_each(|(&axis, at)| index.insert(axis, at));
                    self.read_if(node.args[0], &index, guard)
                };
                let elements = (0..count).map(element).collect();
                self.combined(*reducer, elements, node.ty.dtype)
            }
            Kind::Matmul if let Some(count) = unrolled_length(self.core, id) => {
                let term = |at: i64| {
                    let factors = [1, 2].into_iter().zip(&node.args).map(|(from_end, &operand)| {
                        let mut index = index.to_vec();
                        index[node.ty.shape.len() - from_end] = at.into();
                        self.read_if(operand, &index, guard)
                    });
                    let factors = factors.collect();
                    self.apply(Func::Mul, factors, node.ty.dtype)
                };
                let terms = (0..count).map(term).collect();
                self.combined(Reducer::Sum, terms, node.ty.dtype)
            }
            // A chain's score or a prologue's sum, which the kernel provides. Here it only shows what it reads.
            Kind::Matmul | Kind::Reduce(..) if self.inlined[id.index()] => {
                for &operand in &node.args {
                    self.read(operand, &self.shape(operand).indices());
                }
                self.body.add(Expr::Variable("provided".into()), node.ty.dtype)
            }
            // The rest are never inlined: their skeletons compute them.
            _ => self.load(Place::Node(id), &node.ty, self.shape(id).flatten(index), guard),
        }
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
        let zero_outside = matches!(&self.body[value].expr, Expr::Load(load) if load.guard == guard);
        Some(match (inside, otherwise) {
            (Some(inside), Some(otherwise)) if !(zero_outside && is_zero(otherwise)) => {
                self.apply(Func::Select, vec![inside, value, otherwise], self.body[value].dtype)
            }
            _ => value,
        })
    }

    fn map(&mut self, func: Func, id: NodeId, index: &[Size], guard: Guard) -> ValueId {
        let core = self.core;
        let (args, dtype) = (&core[id].args, core[id].ty.dtype);
        if let (Func::Add, &[squares, constant]) = (func, &args[..])
            && self.precision.is_squares(squares)
            && matches!(core[constant].kind, Kind::Fill(value, _) if value.number().to_f64() > 0.0)
        {
            let (mut total, mut pending) = (self.read(constant, index), vec![squares]);
            while let Some(term) = pending.pop() {
                self.computed.insert(term);
                if core[term].kind == Kind::Map(Func::Add) {
                    pending.extend(&core[term].args);
                } else {
                    let root = self.read_if(core[term].args[0], index, guard);
                    total = self.body.add(Expr::Fma([root, root, total]), dtype);
                }
            }
            return total;
        }
        let product = args.iter().position(|&arg| self.precision.is_contracted(arg));
        if let (Func::Add | Func::Sub, Some(at)) = (func, product) {
            self.computed.insert(args[at]);
            let factors = &core[args[at]].args;
            let mut operands = [factors[0], factors[1], args[1 - at]].map(|arg| self.read_if(arg, index, guard));
            if func == Func::Sub {
                let negated = if at == 0 { 2 } else { 0 };
                operands[negated] = self.apply(Func::Neg, vec![operands[negated]], dtype);
            }
            return self.body.add(Expr::Fma(operands), dtype);
        }
        let operands: Vec<_> = args.iter().map(|&arg| self.read_if(arg, index, guard)).collect();
        match (func, &self.body[operands[0]].expr) {
            _ if let Some(helper) = self.precision.quick(id) => {
                self.body.add(Expr::Approximate(helper, operands), dtype)
            }
            (Func::Sub, Expr::Index(a))
                if let Expr::Index(b) = &self.body[operands[1]].expr
                    && a.as_atom().and(b.as_atom()).is_some() =>
            {
                self.body.add(Expr::Index(a - b), dtype)
            }
            // A half in a register has been widened, which loses a NaN's payload. So its bits are taken from before that.
            (Func::Bitcast(_), load @ Expr::Load(_)) => self.body.add(load.clone(), dtype),
            (Func::Bitcast(_), Expr::Apply(Func::Bitcast(_), first)) => self.apply(func, first.clone(), dtype),
            _ => self.apply(func, operands, dtype),
        }
    }

    fn gather(&mut self, picks: &[Pick], id: NodeId, index: &[Size], guard: Guard) -> ValueId {
        let node = &self.core[id];
        let (table, mut indices) = (self.shape(node.args[0]), node.args[1..].iter());
        let (mut source, mut valid) = (Vec::new(), guard);
        for (pick, size) in picks.iter().zip(table.iter()) {
            let given = match pick {
                Pick::Axis(axis) => {
                    source.push(index[*axis].clone());
                    continue;
                }
                Pick::Index => self.read_if(*indices.next().expect("one index for each pick"), index, guard),
            };
            let clamp = self.clamp(given).filter(|(_, most)| Size::from(-1).at_most(most) && (most + 1).at_most(size));
            source.push(match (&self.body[given].expr, clamp) {
                (Expr::Index(known), _) if known.within(size) => known.clone(),
                (_, Some((_, most))) if most.is_nonnegative() => Size::index(given.as_var(), size),
                (_, clamp) => {
                    // Indices that are clamped to the axis can fail only if it is empty, and then so does their bound.
                    let bound = clamp.filter(|(_, most)| most + 1 == *size).map(|(bound, _)| bound);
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
            (_, Expr::Load(load)) if load.guard == valid => value,
            // The checks must stay alive even if the table's value does not depend on the index.
            (Some(valid), _) if Some(valid) != guard => {
                let zero = self.zero(node.ty.dtype);
                self.apply(Func::Select, vec![valid, value, zero], node.ty.dtype)
            }
            _ => value,
        }
    }

    /// The upper bound, as a value and as a polynomial, if `index` is `min(max(_, low), bound)` with `low` at least 0.
    fn clamp(&self, index: ValueId) -> Option<(ValueId, Size)> {
        let known = |value: ValueId| match &self.body[value].expr {
            Expr::Index(size) => Some(size.clone()),
            Expr::Const(value) => Some(Size::from(value.bits() as i64)),
            _ => None,
        };
        let Expr::Apply(Func::Min, outer) = &self.body[index].expr else { return None };
        let Expr::Apply(Func::Max, inner) = &self.body[outer[0]].expr else { return None };
        known(inner[1]).filter(Size::is_nonnegative).and(known(outer[1])).map(|most| (outer[1], most))
    }

    /// The kernel's name for `origin`, to put in a fault.
    pub fn blame(&mut self, origin: OriginId) -> Size {
        Size::symbol(&Lowering::origin_symbol(self.blamed.insert_full(origin).0))
    }

    fn rounded(&mut self, node: NodeId, value: ValueId) -> ValueId {
        let dtype = self.core[node].ty.dtype;
        if self.precision.is_rounded(node) { self.apply(Func::Cast(dtype), vec![value], dtype) } else { value }
    }

    fn both(&mut self, a: Guard, b: Guard) -> Guard {
        match (a, b) {
            (Some(a), Some(b)) if a != b => Some(self.apply(Func::And, vec![a, b], DType::Bool)),
            _ => a.or(b),
        }
    }

    fn zero(&mut self, dtype: DType) -> ValueId {
        self.constant(Scalar::from_bits(dtype, 0))
    }

    fn constant(&mut self, value: Scalar) -> ValueId {
        self.body.add(Expr::Const(value), value.dtype())
    }

    fn apply(&mut self, func: Func, args: Vec<ValueId>, dtype: DType) -> ValueId {
        self.body.add(Expr::Apply(func, args), dtype)
    }
}

/// A polynomial with the same sign that depends on fewer variables, if there is one: `8 * i + lane - 64` gives `i - 8`.
fn coarsened(condition: &Size) -> Size {
    let units = condition.terms().iter().map(|term| term.coefficient.abs()).filter(|&unit| unit > 1);
    let quotients = units.map(|unit| condition.floor_div(&unit.into()));
    quotients.chain([condition.clone()]).min_by_key(Size::weight).unwrap_or_default()
}
