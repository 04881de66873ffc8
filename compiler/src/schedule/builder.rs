//! Assembles one kernel of a fusion: lowers its members, and gathers its parameters.

use std::collections::BTreeSet;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};

use super::{Call, Job, Kernel, Reduction, Skeleton, Task, Tensor, Variant};
use crate::dtype::DType;
use crate::fuse::{Domain, Level, Member};
use crate::ir::{Core, Kind, NodeId, Type};
use crate::lower::{Lowering, Place};
use crate::scalar::{Body, Expr, Func, Store, ValueId, Variable};
use crate::size::Size;

/// The most operations that a kernel's name mentions.
const MAX_WORDS: usize = 4;

pub struct Builder<'a> {
    pub job: Job<'a>,
    pub lowering: Lowering<'a>,
    /// Roots that an earlier task of the fusion has left in memory, in place of computing them. One that is not in
    /// row-major order has the offset of an arbitrary element.
    pub finished: Vec<(NodeId, Place, Option<Size>)>,
    /// Symbols of the kernel that are not the user's, and their values.
    pub locals: Vec<(String, Size)>,
    /// The template's element of each of the fusion's products, in order. Without them it has one, called `product`.
    pub products: Vec<ValueId>,
    /// The arithmetic that the template does by itself, beyond that of the body.
    pub flops: Size,
    /// How many of the first read tensors other threads read too, so that nothing may be written over them.
    shared_reads: usize,
    writes: IndexMap<Place, Type>,
    variant: &'a Variant,
}

impl<'a> Builder<'a> {
    pub(super) fn new(job: Job<'a>, variant: &'a Variant) -> Builder<'a> {
        let mut lowering = job.fused.lowering(job.fusion);
        lowering.assume_multiples(&variant.multiples, job.analysis.vector_width);
        Builder {
            job,
            lowering,
            finished: Vec::new(),
            locals: Vec::new(),
            products: Vec::new(),
            flops: Size::ZERO,
            shared_reads: 0,
            writes: IndexMap::new(),
            variant,
        }
    }

    /// A builder for another kernel of the same fusion.
    pub fn restarted(&self) -> Builder<'a> {
        Builder::new(self.job, self.variant)
    }

    pub fn core(&self) -> &'a Core {
        self.lowering.core()
    }

    /// The index into the node that `member` walks, at `row` and `column` of the fusion's domain.
    pub fn index(&self, member: &Member, row: &Size, column: &Size) -> Vec<Size> {
        member.index(&self.lowering.shape(member.walked(self.core())), row, column, &self.domain())
    }

    /// The fusion's domain, spelled so that what is known of its sizes shows.
    pub fn domain(&self) -> Domain {
        let Domain { rows, columns } = &self.job.fusion.domain;
        Domain { rows: self.lowering.size(rows), columns: self.lowering.size(columns) }
    }

    /// Computes `member` at `row` and `column`, and returns its store if it has one, with how often that happens.
    pub fn member(&mut self, member: &Member, row: &Size, column: &Size) -> Option<(Level, Store)> {
        let (id, node) = (member.node, &self.core()[member.node]);
        let index = self.index(member, row, column);
        let reduces = member.reduces(self.core());
        let (level, offset) = match reduces {
            true => (Level::Row, row.clone()),
            false => (member.level, self.lowering.shape(id).flatten(&index)),
        };
        let finished = self.finished.iter().find(|(done, ..)| *done == id);
        let read = finished.and_then(|(.., own)| own.as_ref()).map(|own| self.lowering.size(own).at(&index));
        let finished = finished.map(|(_, place, _)| *place);
        let value = match (&node.kind, finished) {
            (_, Some(place)) => self.lowering.load(place, &node.ty, read.unwrap_or_else(|| offset.clone()), None),
            (Kind::Reduce(reducer, _), _) if reduces => {
                let element = self.lowering.read(node.args[0], &index);
                self.lowering.body.add(Expr::Reduce(*reducer, element), node.ty.dtype)
            }
            (Kind::Matmul | Kind::TupleElement(..), _) => {
                let members = self.job.fusion.members.iter().take_while(|other| other.node != id);
                let earlier = members.filter(|other| self.core()[other.node].kind == Kind::Matmul).count();
                self.products
                    .get(earlier)
                    .copied()
                    .unwrap_or_else(|| self.given(Variable::new("product"), node.ty.dtype))
            }
            _ => self.lowering.compute(id, &index),
        };
        self.define(id, value, offset).filter(|_| finished != Some(Place::Node(id))).map(|store| (level, store()))
    }

    /// The template's variable `name`.
    pub fn given(&mut self, name: impl Into<Variable>, dtype: DType) -> ValueId {
        self.lowering.body.add(Expr::Variable(name.into()), dtype)
    }

    /// A symbol of this kernel that stands for `value`, so that kernels which differ only in that are the same.
    pub fn parameter(&mut self, name: &str, value: impl Into<Size>) -> Size {
        let name = format!("#{name}");
        self.locals.push((name.clone(), value.into()));
        Size::symbol(&name)
    }

    /// Says that the root `node` has `value` at `offset`. If it is stored, returns what makes the store.
    pub fn define(&mut self, node: NodeId, value: ValueId, offset: Size) -> Option<impl FnOnce() -> Store> {
        self.lowering.define(node, value);
        let ty = &self.core()[node].ty;
        self.job.fused.is_stored(node).then_some(move || self.store(Place::Node(node), ty, offset, value))
    }

    /// Computes every member at `row` and `column`, and returns the stores.
    pub fn members(&mut self, row: &Size, column: &Size) -> Vec<(Level, Store)> {
        self.lowering.forget_members();
        self.job.fusion.members.iter().filter_map(|member| self.member(member, row, column)).collect()
    }

    /// The same at `position` of a fusion that has no columns.
    pub fn stores_at(&mut self, position: &Size) -> Vec<Store> {
        self.members(position, &Size::ZERO).into_iter().map(|(_, store)| store).collect()
    }

    /// The write of `value` at `offset` of the tensor of type `ty` in `place`.
    pub fn store(&mut self, place: Place, ty: &Type, offset: Size, value: ValueId) -> Store {
        Store { slot: self.writes.insert_full(place, ty.clone()).0, offset, value }
    }

    /// The kernel's name for the tensor in `place`, for a template that reads it by itself.
    pub fn reads(&mut self, place: Place, ty: &Type) -> Tensor {
        Tensor::Read(self.lowering.reads.insert_full(place, ty.clone()).0)
    }

    /// The kernel's name for the tensor in `place`, for a template that writes it, and perhaps reads it, by itself.
    pub fn writes(&mut self, place: Place, ty: &Type) -> Tensor {
        Tensor::Written(self.writes.insert_full(place, ty.clone()).0)
    }

    /// Says that the tensors read so far are operands that many blocks read, and so cannot be written in place.
    pub fn share_reads(&mut self) {
        self.shared_reads = self.lowering.reads.len();
    }

    /// The task that launches `blocks` of `threads`, whose arithmetic is that of the body, `points` times over.
    pub fn finish(self, skeleton: Skeleton, blocks: Size, threads: u32, points: &Size) -> Task {
        let core = self.core();
        let in_place = self.in_place(&skeleton);
        let label = self.label();
        let Lowering { body, reads, blamed, computed, .. } = self.lowering;

        let mut locals = self.locals;
        locals.extend(blamed.iter().enumerate().map(|(n, origin)| (Lowering::origin_symbol(n), origin.index().into())));
        let in_body = body.iter().flat_map(|(_, value)| value.expr.sizes());
        let sizes = in_body.chain(skeleton.extents()).chain(skeleton.stores().into_iter().map(|store| &store.offset));
        let symbols: Vec<_> = sizes.flat_map(Size::symbols).collect::<BTreeSet<_>>().into_iter().collect();
        let value = |name: &str| {
            locals.iter().find(|(local, _)| local == name).map_or_else(|| Size::symbol(name), |it| it.1.clone())
        };

        let flops = computed.iter().map(|&node| flops(core, node, self.job.fusion.member(node).is_none(), points));
        let flops = flops.sum::<Size>() + self.flops;
        let origins = computed.iter().map(|&node| core[node].origin).collect::<BTreeSet<_>>().into_iter().collect();
        let dtypes = |tensors: &IndexMap<Place, Type>| tensors.values().map(|ty| ty.dtype).collect();
        let values = symbols.iter().map(|name| value(name)).collect();
        let (wide, faults) = (self.variant.wide, !blamed.is_empty());
        let kernel = Kernel {
            label,
            skeleton,
            body,
            threads,
            wide,
            reads: dtypes(&reads),
            writes: dtypes(&self.writes),
            symbols,
            faults,
        };
        let call = Call::Kernel { kernel: Arc::new(kernel), blocks, symbols: values };
        Task {
            call,
            reads: reads.into_iter().collect(),
            writes: self.writes.into_iter().collect(),
            in_place,
            flops,
            origins,
        }
    }

    /// The pairs of tensors where a thread reads only the elements of one that it then writes in the other.
    fn in_place(&self, skeleton: &Skeleton) -> Vec<(usize, usize)> {
        let body = &self.lowering.body;
        let (stores, row_stores, in_passes) = match skeleton {
            Skeleton::Reduce(it) => {
                let row_stores = if it.parts == 1 { &it.row_stores[..] } else { &[] };
                (it.element_stores.iter().collect(), row_stores, read_in_passes(body, it))
            }
            Skeleton::Instance(filled) if !filled.pointwise => return Vec::new(),
            _ => (skeleton.stores(), &[][..], BTreeSet::new()),
        };
        let mut pairs = Vec::new();
        for (write, written) in self.writes.values().enumerate() {
            let [offsets, row_offsets] = [stores.clone(), row_stores.iter().collect()]
                .map(|stores| Vec::from_iter(stores.into_iter().filter(|it| it.slot == write).map(|it| &it.offset)));
            for (read, ty) in self.lowering.reads.values().enumerate().skip(self.shared_reads) {
                let alike =
                    ty.dtype.bytes() == written.dtype.bytes() && ty.shape.elements() == written.shape.elements();
                // The thread that writes a row's result is the only one to read what no pass needs.
                let is_own = |at| offsets.contains(&at) || (row_offsets.contains(&at) && !in_passes.contains(&read));
                // Nothing is known of the offsets at which a template reads a tensor by itself.
                let is_loaded = body.loads().any(|(load, _)| load.slot == read);
                if alike && is_loaded && body.loads().all(|(load, _)| load.slot != read || is_own(&load.offset)) {
                    pairs.push((read, write));
                }
            }
        }
        pairs
    }

    /// The user's words for the arithmetic, or for the movement if there is no arithmetic.
    fn label(&self) -> String {
        let core = self.core();
        let words = |wanted: fn(&Kind) -> bool| -> IndexSet<&str> {
            let nodes = self.lowering.computed.iter().filter(|&&node| wanted(&core[node].kind));
            nodes.map(|&node| core.origin(node).op.as_str()).collect()
        };
        let mut found = words(|kind| !matches!(kind, Kind::View(_) | Kind::Fill(..) | Kind::Map(Func::Cast(_))));
        if found.is_empty() {
            found = words(|_| true);
        }
        let label = found.into_iter().take(MAX_WORDS).collect::<Vec<_>>().join("_");
        if label.is_empty() { "copy".into() } else { label }
    }
}

/// The slots of the tensors that a whole team reads, on its walks over a row.
fn read_in_passes(body: &Body, reduction: &Reduction) -> BTreeSet<usize> {
    let mut walked: BTreeSet<_> = reduction.walked_stores().map(|store| store.value).collect();
    for (id, value) in body.iter().rev() {
        if walked.contains(&id) || matches!(value.expr, Expr::Reduce(..)) {
            walked.extend(value.expr.operands());
        }
    }
    let slot = |id: ValueId| if let Expr::Load(load) = &body[id].expr { Some(load.slot) } else { None };
    walked.into_iter().filter_map(slot).collect()
}

/// The arithmetic of `node` in a kernel that evaluates it at no more than `points` places.
fn flops(core: &Core, node: NodeId, is_inlined: bool, points: &Size) -> Size {
    let node = &core[node];
    match node.kind {
        Kind::Map(Func::Cast(_) | Func::Bitcast(_)) => Size::ZERO,
        Kind::Map(_) => node.ty.shape.elements().minimum(points),
        Kind::Reduce(..) => core[node.args[0]].ty.shape.elements().minimum(points),
        Kind::Matmul if is_inlined => {
            node.ty.shape.elements() * core[node.args[0]].ty.shape.last().map_or(Size::ZERO, |k| k * 2)
        }
        _ => Size::ZERO,
    }
}
