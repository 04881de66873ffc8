//! Lowering: turns "this node at this index" into scalar expressions, looking through inlined nodes down to the loads.
//!
//! Element `[i, j]` of `exp(x.T) + b`, with the views inlined, is `exp(load(x, j * m + i)) + load(b, j)`. There is no control
//! flow: padding and checked indices become guards on the loads. Fusion lowers a root to see what it reads, and scheduling
//! to get a kernel's arithmetic.

mod nodes;
mod precision;
mod registers;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
pub use precision::Precision;
pub use registers::Leaf;
use serde::{Deserialize, Serialize};

use crate::dtype::DType;
use crate::ir::{Core, NodeId, OriginId, Type};
use crate::scalar::{Body, Expr, Func, Load, Scalar, ValueId, Variable};
use crate::size::{Atom, Shape, Size};

/// A tensor in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Place {
    /// The value of a node. If that is a [`Slice`], its type and its offsets are those of the whole concat.
    Node(NodeId),
    /// The `n`th tensor that passes between the steps that compute a node.
    Scratch(NodeId, usize),
}

/// Where a value lies within a concat. A field of a stack lacks the axis.
#[derive(Clone, Debug)]
pub struct Slice {
    /// The concat.
    pub whole: NodeId,
    /// The axis along which it joins its pieces.
    pub axis: usize,
    /// The value's first position along that.
    pub start: Size,
}

/// What knows which nodes a kernel reads from memory.
pub trait Inputs: Sync {
    /// Whether `node` is one of them.
    fn has_input(&self, node: NodeId) -> bool;
}

/// Whether an element is wanted at all: `None` if always.
type Guard = Option<ValueId>;

/// An element of a node that has been loaded.
pub struct LoadSite {
    /// The node.
    pub node: NodeId,
    /// The element.
    pub index: Vec<Size>,
    /// Whether the load has a guard.
    pub is_guarded: bool,
}

/// A value that is an element in memory, with no arithmetic.
pub struct PlainLoad {
    /// The tensor.
    pub place: Place,
    /// Its type.
    pub ty: Type,
    /// The element's position in it.
    pub offset: Size,
    /// Whether it is read. Elsewhere the value is 0.
    pub guard: Guard,
}

/// The arithmetic of one kernel, while it is being built.
pub struct Lowering<'a> {
    core: &'a Core,
    inlined: &'a [bool],
    precision: &'a Precision,
    /// The nodes that lie within others.
    slices: &'a BTreeMap<NodeId, Slice>,
    /// The kernel's inputs, once they are known. A node that is not among them lies in a branch that is never taken.
    inputs: Option<&'a dyn Inputs>,
    /// Symbols known to be multiples of `factor`, which lets an index separate into a vector and an element of it.
    multiples: BTreeSet<Arc<str>>,
    factor: u32,
    /// The roots that the kernel has computed.
    members: HashMap<NodeId, ValueId>,
    /// The elements that the template has in variables.
    provided: HashMap<(NodeId, Vec<Size>), ValueId>,
    /// What the parameters stand for, in a kernel that runs a loop.
    leaves: HashMap<NodeId, Leaf>,
    /// The other elements that have been lowered.
    known: HashMap<(NodeId, Vec<Size>, Guard), ValueId>,
    /// The elements that have been loaded.
    pub sites: Vec<LoadSite>,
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
        slices: &'a BTreeMap<NodeId, Slice>,
        inputs: Option<&'a dyn Inputs>,
    ) -> Lowering<'a> {
        Lowering {
            core,
            inlined,
            precision,
            slices,
            inputs,
            multiples: BTreeSet::new(),
            factor: 1,
            members: HashMap::new(),
            provided: HashMap::new(),
            leaves: HashMap::new(),
            known: HashMap::new(),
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

    /// The kernel's name for `origin`, to put in a fault.
    pub fn blame(&mut self, origin: OriginId) -> Size {
        Size::symbol(&Lowering::origin_symbol(self.blamed.insert_full(origin).0))
    }

    /// Promises that each of `symbols` is a multiple of `factor`.
    pub fn assume_multiples(&mut self, symbols: &BTreeSet<Arc<str>>, factor: u32) {
        self.multiples = symbols.clone();
        self.factor = factor;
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
        size.substitute(&|leaf| match leaf {
            Atom::Index(var, _) => index.get(var.index()).cloned(),
            Atom::Symbol(name) if self.multiples.contains(name) => {
                Some(Size::symbol(name).floor_div(&self.factor.into()) * self.factor)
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

    /// Says that the template has `node` in `variable`, at the only index at which it is read.
    pub fn hold(&mut self, node: NodeId, variable: Variable) {
        let value = self.body.add(Expr::Variable(variable), self.core[node].ty.dtype);
        self.members.insert(node, value);
    }

    /// Says that the template has the element of `node` at `index` in `variable`.
    pub fn provide(&mut self, node: NodeId, index: Vec<Size>, variable: Variable) -> ValueId {
        let value = self.body.add(Expr::Variable(variable), self.core[node].ty.dtype);
        self.provided.insert((node, index), value);
        value
    }

    /// Makes a load of every root that is read, so that the sites show those of the kernel's own too.
    pub fn load_members(&mut self) {
        self.inputs = None;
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

    /// The type of the tensor that holds `node`, and the offset in it of the element at `index`.
    pub fn locate(&self, node: NodeId, index: &[Size]) -> (&'a Type, Size) {
        let mut index = index.to_vec();
        let whole = self.slices.get(&node).map_or(node, |slice| {
            if index.len() < self.core[slice.whole].ty.shape.len() {
                index.insert(slice.axis, Size::ZERO);
            }
            index[slice.axis] = &index[slice.axis] + self.size(&slice.start);
            slice.whole
        });
        (&self.core[whole].ty, self.shape(whole).flatten(&index))
    }

    /// The element at `offset` of the tensor of type `ty` in `place`.
    pub fn load(&mut self, place: Place, ty: &Type, offset: Size, guard: Guard) -> ValueId {
        let slot = self.reads.insert_full(place, ty.clone()).0;
        self.body.add(Expr::Load(Load { slot, offset, guard }), ty.dtype)
    }

    /// Reads `node` at `index`, and returns the load if that is all that it takes.
    pub fn plain_load(&mut self, node: NodeId, index: &[Size], dtype: DType) -> Option<PlainLoad> {
        let value = self.read(node, index);
        self.as_plain_load(value, dtype)
    }

    /// The load from a tensor of `dtype` that `value` is, or is the widening of.
    pub fn as_plain_load(&self, mut value: ValueId, dtype: DType) -> Option<PlainLoad> {
        if let Expr::Apply(Func::Cast(DType::F32), from) = &self.body[value].expr {
            value = from[0];
        }
        let Expr::Load(Load { slot, offset, guard }) = &self.body[value].expr else { return None };
        let (&place, ty) = self.reads.get_index(*slot)?;
        let is_plain = ty.dtype == dtype && self.body[value].dtype == dtype;
        is_plain.then(|| PlainLoad { place, ty: ty.clone(), offset: offset.clone(), guard: *guard })
    }

    fn read_if(&mut self, node: NodeId, index: &[Size], guard: Guard) -> ValueId {
        if let Some(&value) = self.members.get(&node) {
            return value;
        }
        let element = (node, index.to_vec());
        if let Some(&value) = self.provided.get(&element) {
            return value;
        }
        let key = (node, element.1, guard);
        if let Some(&value) = self.known.get(&key) {
            return value;
        }
        let value = if self.inlined[node.index()] {
            let value = self.compute_if(node, index, guard);
            self.rounded(node, value)
        } else if self.inputs.is_some_and(|inputs| !inputs.has_input(node)) {
            self.zero(self.core[node].ty.dtype)
        } else {
            self.sites.push(LoadSite { node, index: index.to_vec(), is_guarded: guard.is_some() });
            let (ty, offset) = self.locate(node, index);
            self.load(Place::Node(node), ty, offset, guard)
        };
        self.known.insert(key, value);
        value
    }

    fn rounded(&mut self, node: NodeId, value: ValueId) -> ValueId {
        let dtype = self.core[node].ty.dtype;
        if self.precision.is_rounded(node) && !self.only_chooses(value, dtype) {
            self.apply(Func::Cast(dtype), vec![value], dtype)
        } else {
            value
        }
    }

    /// Whether `value` is a choice among loads and constants of `dtype`, as a max pool's is, and so has nothing to round.
    fn only_chooses(&self, value: ValueId, dtype: DType) -> bool {
        let mut pending = BTreeSet::from([value]);
        while let Some(value) = pending.pop_last() {
            match &self.body[value].expr {
                Expr::Load(_) | Expr::Const(_) if self.body[value].dtype == dtype => {}
                Expr::Apply(Func::Select, operands) => pending.extend(&operands[1..]),
                Expr::Apply(Func::Min | Func::Max, operands) => pending.extend(operands),
                _ => return false,
            }
        }
        true
    }

    fn both(&mut self, first: Guard, second: Guard) -> Guard {
        match (first, second) {
            (Some(first), Some(second)) if first != second => {
                Some(self.apply(Func::And, vec![first, second], DType::Bool))
            }
            _ => first.or(second),
        }
    }

    /// Whether `strict` is `loose`, or was made of it by [`both`](Self::both).
    fn implies(&self, strict: Guard, loose: Guard) -> bool {
        let parts = match strict.map(|strict| &self.body[strict].expr) {
            Some(Expr::Apply(Func::And, parts)) => &parts[..],
            _ => &[],
        };
        strict == loose || parts.iter().any(|&part| self.implies(Some(part), loose))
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
