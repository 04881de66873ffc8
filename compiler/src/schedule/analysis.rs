//! What a fusion does to memory, found once by lowering it for a single element. Strategies are chosen from this.

use std::collections::BTreeSet;

use super::elementwise::transpose::Transposition;
use super::{COLUMN, Direction, NARROW_LIMIT, ROW};
use crate::cost::Costs;
use crate::dtype::DType;
use crate::error::Result;
use crate::fuse::{FusedGraph, Fusion, FusionKind, Level};
use crate::hash::stable_hash;
use crate::ir::{Kind, NodeId, Type};
use crate::limits;
use crate::lower::Lowering;
use crate::patterns::{VECTOR_BYTES, stride};
use crate::scalar::{Body, Expr, ValueId, Variable};
use crate::size::{Atom, Size, Sizes, Var};

/// Wider vectors than this cost more registers than they save instructions.
const MAX_VECTOR_WIDTH: usize = 8;
/// The most that a thread of a map should load at once. More would leave few warps on a multiprocessor.
const MAX_LOADED_BYTES: usize = 512;
/// A tensor of up to this many bytes stays in a multiprocessor's L1 cache, in whatever order it is read.
pub const L1_RESIDENT_BYTES: f64 = 64.0 * 1024.0;
/// With this many gathers in flight for each element, those of a vector would push each other's lines out of the cache.
const MANY_GATHERS: usize = 4;
/// The instructions of a division of 64 bits by what is no constant.
const WIDE_DIVISION: f64 = 100.0;

#[derive(Debug)]
pub struct FusionAnalysis {
    /// The way that most of the traffic runs.
    pub direction: Direction,
    /// The elements that fill a vector of the narrowest dtype that is read or written that way.
    pub vector_width: u32,
    /// The sizes that the vector width must divide for every access to be a whole vector.
    pub vector_extents: BTreeSet<Size>,
    /// The sizes that bound every index.
    pub extents: BTreeSet<Size>,
    /// The polynomials that are computed in the type of the indices.
    indices: BTreeSet<Size>,
    /// Those that are values of an iota, and always have 64 bits.
    iotas: BTreeSet<Size>,
    /// The loads, other than those of a matmul's operands and an opaque node's arguments.
    pub loads: Vec<Access>,
    /// The bytes of the loads that differ with both the row and the column.
    pub element_bytes: usize,
    /// Whether the columns are walked again after a reduction, as in a softmax.
    pub is_multi_pass: bool,
    /// Whether it reduces a function of values that belong to a row and values that belong to a column, as a matmul or
    /// an n-body sum does.
    pub reduces_broadcast: bool,
    /// How it transposes, if it is a map whose large reads are adjacent along another axis than its writes.
    pub transposition: Option<Transposition>,
    /// Roughly the instructions that its maps have for each element.
    pub instructions: f64,
    /// A hash that is the same for fusions that do the same work, such as those of a model's layers.
    pub signature: u64,
}

/// A load or a store.
#[derive(Debug)]
pub struct Access {
    /// The position in the tensor, at an arbitrary [`ROW`] and [`COLUMN`].
    pub offset: Size,
    pub dtype: DType,
    /// The size of the whole tensor.
    pub bytes: f64,
}

/// Whether adjacent threads should fetch `operand` along `var`: it is adjacent in memory that way, or is no plain load.
pub fn runs_along(operand: &Expr, var: Var, sizes: &Sizes) -> bool {
    match operand {
        Expr::Load(load) => stride(&load.offset, var, sizes) == Some(1),
        _ => true,
    }
}

/// Whether every element reads at an `offset` of its own that comes from the data.
pub fn is_random_access(offset: &Size) -> bool {
    !offset.uses(ROW) && offset.vars().into_iter().any(|var| ValueId::from_var(var).is_some())
}

impl FusionAnalysis {
    pub fn new(fused: &FusedGraph, fusion: &Fusion, costs: Costs<'_>) -> FusionAnalysis {
        let core = &fused.core;
        let domain = &fusion.domain;
        let is_map = fusion.kind == FusionKind::Elementwise;
        let is_reduction = fusion.kind == FusionKind::Reduction;

        let mut lowering = fused.lowering(fusion);
        let stores = lower_members(&mut lowering, fused, fusion, costs);
        let loads = lowering.body.loads().map(|(load, dtype)| Access {
            offset: load.offset.clone(),
            dtype,
            bytes: bytes_of(&lowering.reads[load.slot], costs),
        });
        let loads: Vec<_> = loads.collect();
        let instructions = instructions(&lowering.body);

        let of_element = |load: &&Access| domain.is_walked_by(&load.offset);
        let element_bytes = loads.iter().filter(of_element).map(|load| load.dtype.bytes()).sum();
        let reduces_rows_only = is_reduction && fusion.column_reductions(core).next().is_none();
        let reduces_broadcast = reduces_rows_only && element_bytes == 0 && stores.is_empty() && domain.rows != 1;

        let contiguous_along =
            |var| loads.iter().chain(&stores).filter(move |access| stride(&access.offset, var, costs.sizes) == Some(1));
        let traffic = |var| contiguous_along(var).map(|access| access.bytes).sum::<f64>();
        // A fusion that does not reduce has one column, so its vectors run down that.
        let is_columnar = !is_reduction || (reduces_rows_only && traffic(ROW) > traffic(COLUMN));
        let vector_var = if is_columnar { ROW } else { COLUMN };
        let mut vector_extents = BTreeSet::from([if is_columnar { &domain.rows } else { &domain.columns }.clone()]);
        vector_extents.extend(contiguous_along(vector_var).flat_map(|access| periods(&access.offset, vector_var)));

        vector_extents.extend(contiguous_along(vector_var).flat_map(|access| symbolic_strides(&access.offset)));
        let narrowest = contiguous_along(vector_var).map(|access| access.dtype.bytes()).min().unwrap_or(4);
        let gathers = loads.iter().filter(|load| load.bytes > L1_RESIDENT_BYTES && is_random_access(&load.offset));
        let large_loads = loads.iter().filter(|load| load.bytes > L1_RESIDENT_BYTES);
        let widest = match large_loads.map(|load| load.dtype.bytes()).sum::<usize>() {
            _ if !is_map => MAX_VECTOR_WIDTH,
            _ if gathers.count() >= MANY_GATHERS => 1,
            bytes => MAX_VECTOR_WIDTH.min(1 << (MAX_LOADED_BYTES / bytes.max(1)).max(2).ilog2()),
        };

        let extents = index_extents(&mut lowering, fused, fusion, reduces_broadcast, costs.sizes);
        let polynomials = |of_iotas: bool| {
            let exprs = lowering.body.iter().map(|(_, value)| &value.expr);
            exprs.filter(|expr| matches!(expr, Expr::Index(_)) == of_iotas).flat_map(Expr::sizes).cloned().collect()
        };
        let by_products = Vec::from_iter(fused.by_products(fusion).map(|(_, kind)| kind));
        FusionAnalysis {
            signature: stable_hash(&(&lowering.body, &domain.rows, &domain.columns, &extents, by_products)),
            direction: if is_columnar { Direction::Column } else { Direction::Row },
            vector_width: (VECTOR_BYTES as usize / narrowest).min(widest) as u32,
            vector_extents,
            extents,
            indices: polynomials(false),
            iotas: polynomials(true),
            loads,
            element_bytes,
            is_multi_pass: fusion.is_multi_pass(core),
            reduces_broadcast,
            transposition: is_map.then(|| Transposition::find(fused, fusion, costs)).flatten(),
            instructions,
        }
    }

    /// Whether indices need 64 bits at `sizes`. Fails if even those are too few.
    pub fn needs_wide_indices(&self, sizes: &Sizes) -> Result<bool> {
        let reach = |all: &BTreeSet<Size>| {
            all.iter().try_fold(0, |most, size| Some(size.reach(sizes)?.max(most))).ok_or_else(limits::overflow)
        };
        reach(&self.iotas)?;
        Ok(reach(&self.indices)?.max(reach(&self.extents)?) as f64 >= NARROW_LIMIT)
    }
}

fn bytes_of(ty: &Type, costs: Costs<'_>) -> f64 {
    costs.bytes(ty.dtype, &ty.shape.elements())
}

/// Roughly the instructions of `body`.
pub fn instructions(body: &Body) -> f64 {
    body.iter().map(|(_, value)| instructions_of(&value.expr)).sum()
}

fn instructions_of(expr: &Expr) -> f64 {
    match expr {
        Expr::Apply(func, _) => f64::from(func.cost()),
        Expr::Approximate(approximation, _) => f64::from(approximation.cost()),
        Expr::Fma(_) | Expr::Load(_) => 1.0,
        Expr::Index(value) => WIDE_DIVISION * f64::from(divisions_by_sizes(value)),
        _ => 0.0,
    }
}

/// The quotients and remainders in `value` of an index by a named size.
fn divisions_by_sizes(value: &Size) -> u32 {
    let of_atom = |atom: &Atom| {
        let divides =
            matches!(atom, Atom::Div(a, b) | Atom::Mod(a, b) if !a.vars().is_empty() && b.as_constant().is_none());
        u32::from(divides) + atom.operands().map_or(0, |(first, _)| divisions_by_sizes(first))
    };
    value.terms().iter().flat_map(|term| &term.factors).map(of_atom).sum()
}

/// Lowers each member at an arbitrary point of the domain, and returns the stores that are made at every point.
fn lower_members(lowering: &mut Lowering<'_>, fused: &FusedGraph, fusion: &Fusion, costs: Costs<'_>) -> Vec<Access> {
    let core = &fused.core;
    let row = Size::index(ROW, &fusion.domain.rows);
    let column = Size::index(COLUMN, &fusion.domain.columns);
    let mut stores = Vec::new();
    for member in &fusion.members {
        let node = &core[member.node];
        let index = member.index(&core[member.walked(core)].ty.shape, &row, &column, &fusion.domain);
        let comes_from_template = fusion.kind == FusionKind::Opaque || fusion.is_accumulated(core, member.node);
        let value = if member.reduces(core) {
            lowering.read(node.args[0], &index)
        } else if comes_from_template {
            lowering.body.add(Expr::Variable(Variable::new("accumulator")), node.ty.dtype)
        } else {
            lowering.compute(member.node, &index)
        };
        lowering.define(member.node, value);

        let is_at_every_point = member.level == Level::Element || fusion.kind != FusionKind::Reduction;
        if fused.is_stored(member.node) && is_at_every_point && !member.reduces(core) {
            let offset = node.ty.shape.flatten(&index);
            stores.push(Access { offset, dtype: node.ty.dtype, bytes: bytes_of(&node.ty, costs) });
        }
    }
    stores
}

/// The sizes that bound every index of the fusion. `lowering` has its members, and gains their other operands.
fn index_extents(
    lowering: &mut Lowering<'_>,
    fused: &FusedGraph,
    fusion: &Fusion,
    reduces_broadcast: bool,
    sizes: &Sizes,
) -> BTreeSet<Size> {
    let core = &fused.core;
    // A matmul's operands and an opaque node's arguments are walked in their own shapes.
    let first_operand = lowering.body.iter().count();
    if fusion.kind.is_contraction() || fusion.kind == FusionKind::Opaque {
        let nodes = fusion.members.iter().map(|member| &core[member.node]);
        let heads = nodes.filter(|node| !matches!(node.kind, Kind::Map(_) | Kind::TupleElement(..)));
        for &arg in heads.flat_map(|node| &node.args) {
            lowering.read(arg, &core[arg].ty.shape.indices());
        }
    }

    // A broadcast that is reduced at once, the terms of a direct convolution and the probabilities of flash attention are
    // often too large for 32 bits. None is in memory, so no position in one is formed unless a view takes it apart.
    let skips_broadcast = reduces_broadcast && has_separate_axes(&lowering.body, 0, 0);
    let attention = if let FusionKind::Attention(problem) = &fusion.kind { Some(problem) } else { None };
    let attention = attention.filter(|_| has_separate_axes(&lowering.body, first_operand, 1));
    let probabilities = attention.map(|problem| &core[core[problem.lead].args[0]].ty.shape);
    let terms = if let FusionKind::Convolution(convolution) = &fusion.kind { &convolution.interior[..] } else { &[] };
    let is_skipped = |node: NodeId| {
        skips_broadcast
            || terms.contains(&node)
            || probabilities.is_some_and(|shape| shape.elements() == core[node].ty.shape.elements())
    };
    let indexed = lowering.computed.iter().filter(|&&node| fused.is_stored(node) || !is_skipped(node));
    let types = indexed.map(|&node| &core[node].ty).chain(lowering.reads.values());

    let mut extents: BTreeSet<_> = types.map(|ty| ty.shape.elements()).collect();
    extents.extend([fusion.domain.rows.clone(), fusion.domain.columns.clone()]);
    let inside = fused.thread_loops.get(&fusion.members[0].node);
    extents.extend(inside.into_iter().flat_map(|it| it.looped.flat.index_bounds()));
    extents.extend(probabilities.into_iter().flat_map(|shape| shape.iter().cloned()));
    let symbols = lowering.body.iter().flat_map(|(_, value)| value.expr.sizes()).flat_map(Size::symbols);
    extents.extend(symbols.filter(|name| sizes.contains_key(&**name)).map(|name| Size::symbol(&name)));
    extents
}

/// Whether the values of `body` from `first` on have no mask, and no quotient, remainder or bound of more than
/// `max_variables` index variables.
fn has_separate_axes(body: &Body, first: usize, max_variables: usize) -> bool {
    let is_simple = |size: &Size| {
        let atoms = size.terms().iter().flat_map(|term| &term.factors);
        atoms.filter_map(Atom::operands).all(|(dividend, _)| dividend.vars().len() <= max_variables)
    };
    body.iter().skip(first).all(|(_, value)| match &value.expr {
        Expr::NonNegative(_) => false,
        expr => expr.sizes().into_iter().all(is_simple),
    })
}

/// The strides of `offset` that have symbols in them. A vector is aligned only if they are whole vectors.
fn symbolic_strides(offset: &Size) -> impl Iterator<Item = Size> {
    offset.terms().iter().map(|term| {
        let symbols = term.factors.iter().filter(|atom| matches!(atom, Atom::Symbol(_)));
        symbols.map(|symbol| Size::from(symbol.clone())).product::<Size>() * term.coefficient
    })
}

/// The lengths after which `offset` stops following `var` one for one.
fn periods(offset: &Size, var: Var) -> impl Iterator<Item = Size> {
    offset.terms().iter().flat_map(|term| &term.factors).filter_map(move |atom| match atom {
        Atom::Mod(dividend, period) if dividend.split_off(var).is_some_and(|(_, stride)| stride == 1) => {
            Some(period.clone())
        }
        _ => None,
    })
}
