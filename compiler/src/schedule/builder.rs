//! Assembles one kernel of a fusion: lowers its members, gathers its parameters, and makes its [`Task`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};

use super::{Assumptions, Call, Job, Kernel, Skeleton, Task, Tensor};
use crate::dtype::DType;
use crate::fuse::{Domain, Member};
use crate::ir::{Core, Kind, NodeId, OriginId, Type};
use crate::lower::{Lowering, Place};
use crate::scalar::{Expr, Func, Store, ValueId, Variable};
use crate::size::Size;

/// The most operations that a kernel's name mentions.
const MAX_LABEL_WORDS: usize = 4;

pub struct Builder<'a> {
    pub job: Job<'a>,
    pub lowering: Lowering<'a>,
    /// The members that are loaded in place of being computed.
    pub precomputed: Vec<Precomputed>,
    /// The kernel's symbols that are not the user's, with their values.
    pub locals: BTreeMap<String, Size>,
    /// The template's element of each of the fusion's matmuls, in order, or of the result of its attention.
    pub accumulators: Vec<ValueId>,
    /// The arithmetic that the template does by itself, beyond that of the body.
    pub flops: Size,
    /// How many of the first read tensors other threads read too, so that nothing may be written over them.
    shared_reads: usize,
    writes: IndexMap<Place, Type>,
    assumptions: Assumptions,
}

/// A member that an earlier task of the fusion, such as a library call, has left in memory.
pub struct Precomputed {
    pub node: NodeId,
    pub place: Place,
    /// The dtype that it has there.
    pub dtype: DType,
    /// The position of an arbitrary element, if they are not in row-major order.
    pub position: Option<Size>,
}

impl<'a> Builder<'a> {
    pub(super) fn new(job: Job<'a>, assumptions: &Assumptions) -> Builder<'a> {
        let mut lowering = job.fused.lowering(job.fusion);
        lowering.assume_multiples(&assumptions.multiples, job.analysis.vector_width);
        Builder {
            job,
            lowering,
            precomputed: Vec::new(),
            locals: BTreeMap::new(),
            accumulators: Vec::new(),
            flops: Size::ZERO,
            shared_reads: 0,
            writes: IndexMap::new(),
            assumptions: assumptions.clone(),
        }
    }

    /// A builder for another kernel of the same fusion.
    pub fn restarted(&self) -> Builder<'a> {
        Builder::new(self.job, &self.assumptions)
    }

    /// Forgets what has been lowered and stored, so that the same kernel can be laid out in another way.
    pub fn discard_body(&mut self) {
        self.lowering = self.restarted().lowering;
        self.writes.clear();
    }

    pub fn core(&self) -> &'a Core {
        self.lowering.core()
    }

    /// The fusion's domain, spelled so that what is assumed of its sizes shows.
    pub fn domain(&self) -> Domain {
        let Domain { rows, columns } = &self.job.fusion.domain;
        Domain { rows: self.lowering.size(rows), columns: self.lowering.size(columns) }
    }

    /// The index into the node that `member` walks, at `row` and `column` of the fusion's domain.
    pub fn index(&self, member: &Member, row: &Size, column: &Size) -> Vec<Size> {
        member.index(&self.lowering.shape(member.walked(self.core())), row, column, &self.domain())
    }

    /// Computes `member` at `row` and `column`, and returns its store if it has one.
    pub fn member(&mut self, member: &Member, row: &Size, column: &Size) -> Option<Store> {
        let id = member.node;
        let node = &self.core()[id];
        let index = self.index(member, row, column);
        let reduces = member.reduces(self.core());
        let position = if reduces { row.clone() } else { self.lowering.shape(id).flatten(&index) };

        if let Some(precomputed) = self.precomputed.iter().find(|precomputed| precomputed.node == id) {
            let source = precomputed.position.as_ref().map(|source| self.lowering.size(source).at(&index));
            let ty = Type { dtype: precomputed.dtype, ..node.ty.clone() };
            let value = self.lowering.load(precomputed.place, &ty, source.unwrap_or(position.clone()), None);
            if precomputed.place == Place::Node(id) {
                self.lowering.define(id, value);
                return None;
            }
            return self.define(id, value, position);
        }
        let value = match node.kind {
            Kind::Reduce(reducer, _) if reduces => {
                let element = self.lowering.read(node.args[0], &index);
                self.lowering.body.add(Expr::Reduce(reducer, element), node.ty.dtype)
            }
            _ if self.job.fusion.is_accumulated(self.core(), id) => self.accumulator(id),
            _ => self.lowering.compute(id, &index),
        };
        self.define(id, value, position)
    }

    /// The template's element of `node`, which it computes by itself.
    fn accumulator(&mut self, node: NodeId) -> ValueId {
        let earlier = self.job.fusion.members.iter().take_while(|member| member.node != node);
        let earlier_matmuls = earlier.filter(|member| self.core()[member.node].kind.is_matmul()).count();
        self.accumulators[earlier_matmuls]
    }

    /// Computes every member at `position` of a fusion that has no columns, and returns the stores.
    pub fn stores_at(&mut self, position: &Size) -> Vec<Store> {
        self.lowering.forget_members();
        self.job.fusion.members.iter().filter_map(|member| self.member(member, position, &Size::ZERO)).collect()
    }

    /// Says that the member `node` has `value` at `position`, and returns its store if it has one.
    pub fn define(&mut self, node: NodeId, value: ValueId, position: Size) -> Option<Store> {
        self.lowering.define(node, value);
        let (ty, offset) = match self.job.fused.slices.of.contains_key(&node) {
            true => self.lowering.locate(node, &self.lowering.shape(node).unflatten(&position)),
            false => (&self.core()[node].ty, position),
        };
        self.job.fused.is_stored(node).then(|| self.store(Place::Node(node), ty, offset, value))
    }

    /// The value of one of the template's variables.
    pub fn variable(&mut self, variable: Variable, dtype: DType) -> ValueId {
        self.lowering.body.add(Expr::Variable(variable), dtype)
    }

    /// A symbol of this kernel that stands for `value`, so that kernels which differ only in that are the same.
    pub fn parameter(&mut self, name: &str, value: impl Into<Size>) -> Size {
        let name = format!("#{name}");
        let symbol = Size::symbol(&name);
        self.locals.insert(name, value.into());
        symbol
    }

    /// The write of `value` at `offset` of the tensor of type `ty` in `place`.
    pub fn store(&mut self, place: Place, ty: &Type, offset: Size, value: ValueId) -> Store {
        Store { slot: self.writes.insert_full(place, ty.clone()).0, offset, value }
    }

    /// The kernel's parameter for the tensor in `place`, for a template that reads it by itself.
    pub fn reads(&mut self, place: Place, ty: &Type) -> Tensor {
        Tensor::Read(self.lowering.reads.insert_full(place, ty.clone()).0)
    }

    /// The kernel's parameter for the tensor in `place`, for a template that writes it, and perhaps reads it, by itself.
    pub fn writes(&mut self, place: Place, ty: &Type) -> Tensor {
        Tensor::Written(self.writes.insert_full(place, ty.clone()).0)
    }

    /// Says that the tensors read so far are operands that many blocks read, and so cannot be written in place.
    pub fn share_reads(&mut self) {
        self.shared_reads = self.lowering.reads.len();
    }

    /// The task that launches `blocks` of `threads`, whose arithmetic is that of the body, `points` times over.
    pub fn finish(mut self, skeleton: impl Into<Skeleton>, blocks: Size, threads: u32, points: &Size) -> Task {
        let skeleton = skeleton.into();
        let in_place = self.in_place(&skeleton);
        let label = self.label();
        let computed = &self.lowering.computed;
        let flops = computed.iter().map(|&node| self.flops_of(node, points)).sum::<Size>() + &self.flops;
        let origins = origins_of(self.core(), computed.iter().copied());

        let Lowering { body, reads, blamed, .. } = self.lowering;
        for (number, origin) in blamed.iter().enumerate() {
            self.locals.insert(Lowering::origin_symbol(number), origin.index().into());
        }
        let sizes = body.iter().flat_map(|(_, value)| value.expr.sizes()).chain(skeleton.sizes());
        let symbols: BTreeSet<_> = sizes.flat_map(Size::symbols).collect();
        let values = symbols.iter().map(|name| self.locals.remove(&**name).unwrap_or_else(|| Size::symbol(name)));
        let values = values.collect();

        let kernel = Kernel {
            label,
            skeleton,
            body,
            threads,
            wide_indices: self.assumptions.wide_indices,
            reads: reads.values().map(|ty| ty.dtype).collect(),
            writes: self.writes.values().map(|ty| ty.dtype).collect(),
            symbols: symbols.into_iter().collect(),
            faults: !blamed.is_empty(),
        };
        Task {
            call: Call::Kernel { kernel: Arc::new(kernel), blocks, symbols: values },
            reads: reads.into_iter().collect(),
            writes: self.writes.into_iter().collect(),
            in_place,
            flops,
            origins,
        }
    }

    /// The pairs of a read and a written tensor that may share memory: a thread reads only those elements of the one
    /// that it then writes in the other.
    fn in_place(&self, skeleton: &Skeleton) -> Vec<(usize, usize)> {
        let body = &self.lowering.body;
        let mut pairs = Vec::new();
        if self.job.fused.slices.are_touched_by(self.job.fusion) {
            return pairs;
        }
        for (read, source) in self.lowering.reads.values().enumerate().skip(self.shared_reads) {
            let loads: Vec<_> = body.loads().map(|(load, _)| load).filter(|load| load.slot == read).collect();
            // Nothing is known of the offsets at which a template reads a tensor by itself.
            if loads.is_empty() {
                continue;
            }
            let stores = skeleton.stores_that_may_overwrite(read, body);
            for (write, result) in self.writes.values().enumerate() {
                let is_stored =
                    |offset: &Size| stores.iter().any(|store| store.slot == write && store.offset == *offset);
                if source.dtype.bytes() == result.dtype.bytes()
                    && source.shape.elements() == result.shape.elements()
                    && loads.iter().all(|load| is_stored(&load.offset))
                {
                    pairs.push((read, write));
                }
            }
        }
        pairs.sort_by_key(|&(_, write)| write);
        pairs
    }

    /// The user's words for the arithmetic, or for the data movement if there is no arithmetic.
    fn label(&self) -> String {
        let core = self.core();
        let words = |is_wanted: fn(&Kind) -> bool| -> IndexSet<&str> {
            let nodes = self.lowering.computed.iter().filter(|&&node| is_wanted(&core[node].kind));
            nodes.map(|&node| core.origin(node).op.as_str()).collect()
        };
        let arithmetic = words(|kind| {
            !matches!(
                kind,
                Kind::View(_) | Kind::Fill(..) | Kind::Parameter(..) | Kind::Map(Func::Cast(_) | Func::Copy)
            )
        });
        let words = if arithmetic.is_empty() { words(|_| true) } else { arithmetic };
        if words.is_empty() { "copy".into() } else { Vec::from_iter(words.into_iter().take(MAX_LABEL_WORDS)).join("_") }
    }

    /// The arithmetic of `id` in a kernel that evaluates it at no more than `points` places.
    fn flops_of(&self, id: NodeId, points: &Size) -> Size {
        let node = &self.core()[id];
        let operand = || &self.core()[node.args[0]].ty.shape;
        match node.kind {
            Kind::Map(Func::Cast(_) | Func::Copy | Func::Bitcast(_)) => Size::ZERO,
            Kind::Map(_) => node.ty.shape.elements().minimum(points),
            Kind::Reduce(..) => operand().elements().minimum(points),
            // A matmul that is a member is the template's work. This one is inlined, and so spelled out in the body.
            Kind::Matmul(_) if self.job.fusion.member(id).is_none() => {
                node.ty.shape.elements() * operand().last().map_or(Size::ZERO, |k| k * 2)
            }
            _ => Size::ZERO,
        }
    }
}

/// The operations that `nodes` are part of. Two kinds count only if there is nothing else: constants, since equal ones are one node
/// with the origin of whichever needed it first, and views with which an operation only hands over what another step has computed.
pub fn origins_of(core: &Core, nodes: impl IntoIterator<Item = NodeId>) -> Vec<OriginId> {
    let nodes = BTreeSet::from_iter(nodes);
    let [mut own, mut incidental] = [BTreeSet::new(), BTreeSet::new()];
    let [mut constants, mut handed_over] = [BTreeSet::new(), BTreeSet::new()];
    for &id in &nodes {
        let node = &core[id];
        let is_handed_over = matches!(node.kind, Kind::View(_))
            && (!nodes.contains(&node.args[0]) || handed_over.contains(&node.args[0]))
            && core[node.args[0]].origin == node.origin;
        handed_over.extend(is_handed_over.then_some(id));
        let is_constant = matches!(node.kind, Kind::Fill(..) | Kind::Iota(..) | Kind::View(_) | Kind::Map(_))
            && node.args.iter().all(|arg| constants.contains(arg));
        constants.extend(is_constant.then_some(id));
        if is_constant || is_handed_over { &mut incidental } else { &mut own }.insert(node.origin);
    }
    Vec::from_iter(if own.is_empty() { incidental } else { own })
}
