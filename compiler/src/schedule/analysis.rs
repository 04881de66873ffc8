//! What a fusion does to memory, found once by lowering it for a single element.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::elementwise::transpose::{CACHED_BYTES, Crossing};
use super::matmul::windows::Windows;
use super::{COLUMN, Direction, NARROW_LIMIT, ROW};
use crate::cost::Costs;
use crate::dtype::DType;
use crate::error::Result;
use crate::fuse::{FusedGraph, Fusion, FusionKind, Level};
use crate::ir::{Kind, NodeId};
use crate::limits;
use crate::scalar::{Expr, Variable};
use crate::size::{Atom, Size, Sizes, Var};

/// The widest access that a thread can make.
const VECTOR_BYTES: usize = 16;
/// More lanes than this cost more registers than they save instructions.
const MAX_LANES: usize = 8;

#[derive(Debug)]
pub struct FusionAnalysis {
    /// The way that most of the traffic runs.
    pub direction: Direction,
    /// The elements that fill a vector of the narrowest type that is read or written that way.
    pub vector_width: u32,
    /// The sizes that the lanes must divide for every access to be a whole vector.
    pub vector_extents: BTreeSet<Size>,
    /// The sizes that bound every index.
    pub extents: BTreeSet<Size>,
    /// The polynomials that are computed in the type of the indices.
    indices: BTreeSet<Size>,
    /// Those that are values of an iota, and always have 64 bits.
    iotas: BTreeSet<Size>,
    /// The bytes that are read for each row and column.
    pub element_bytes: usize,
    /// The tensors read, as the position read at an arbitrary [`ROW`] and [`COLUMN`], and their sizes in bytes.
    pub loads: Vec<(Size, DType, f64)>,
    /// Whether the columns are walked more than once.
    pub chained: bool,
    /// If it reduces a function of values that belong to a row and values that belong to a column, as a product does,
    /// the number of the former.
    pub row_values: Option<usize>,
    /// The axis along which the maps' largest reads are adjacent, if the writes are not.
    pub crossing: Option<Crossing>,
    /// What makes its product a convolution, if it is one and cuDNN may be called.
    pub windows: Option<Windows>,
    /// Roughly the instructions that its maps have for each element.
    pub instructions: f64,
    /// The same for fusions that do the same work, such as those of a model's layers.
    pub signature: u64,
}

/// How far `offset` moves when `var` goes from 0 to 1.
pub fn stride(offset: &Size, var: Var, sizes: &Sizes) -> Option<i64> {
    let at = |value: i32| {
        let point = |leaf: &Atom| {
            if let Atom::Index(v, _) = leaf { Some(Size::from(i32::from(*v == var) * value)) } else { None }
        };
        offset.substitute(&point).eval(sizes)
    };
    at(1)?.checked_sub(at(0)?)
}

/// Whether adjacent threads should fetch `operand` along `var`: it is adjacent in memory that way, or is no plain load.
pub fn runs_along(operand: &Expr, var: Var, sizes: &Sizes) -> bool {
    match operand {
        Expr::Load(load) => stride(&load.offset, var, sizes) == Some(1),
        _ => true,
    }
}

impl FusionAnalysis {
    pub fn new(fused: &FusedGraph, fusion: &Fusion, costs: Costs<'_>) -> FusionAnalysis {
        let (core, domain) = (&fused.core, &fusion.domain);
        let (row, column) = (Size::index(ROW, &domain.rows), Size::index(COLUMN, &domain.columns));
        let mut lowering = fused.lowering(fusion);
        let mut stores = Vec::new();
        for member in &fusion.members {
            let (node, shape) = (&core[member.node], &core[member.walked(core)].ty.shape);
            let index = member.index(shape, &row, &column, domain);
            let is_given = fusion.kind == FusionKind::Opaque
                || matches!(node.kind, Kind::Matmul | Kind::Attention(_) | Kind::TupleElement(..));
            let value = if member.reduces(core) {
                lowering.read(node.args[0], &index)
            } else if is_given {
                lowering.body.add(Expr::Variable(Variable::new("product")), node.ty.dtype)
            } else {
                lowering.compute(member.node, &index)
            };
            lowering.define(member.node, value);
            let is_elementwise = member.level == Level::Element || fusion.kind != FusionKind::Reduction;
            if fused.is_stored(member.node) && is_elementwise && member.walked(core) == member.node {
                stores.push((shape.flatten(&index), node.ty.dtype, costs.bytes(node.ty.dtype, &shape.elements())));
            }
        }
        let sized = |slot: usize| costs.bytes(lowering.reads[slot].dtype, &lowering.reads[slot].shape.elements());
        let loads: Vec<_> =
            lowering.body.loads().map(|(load, dtype)| (load.offset.clone(), dtype, sized(load.slot))).collect();

        let cost = |value: &Expr| match value {
            Expr::Apply(func, _) => f64::from(func.cost()),
            Expr::Approximate(approximation, _) => f64::from(approximation.cost()),
            Expr::Fma(_) | Expr::Load(_) => 1.0,
            _ => 0.0,
        };
        let instructions = lowering.body.iter().map(|(_, value)| cost(&value.expr)).sum();

        // A product's operands and a lone node's arguments are walked in their own shapes, and only add to the extents.
        let before_operands = lowering.body.iter().count();
        if matches!(fusion.kind, FusionKind::Matmul | FusionKind::Opaque) {
            for &arg in fusion
                .members
                .iter()
                .map(|member| &core[member.node])
                .filter(|node| !matches!(node.kind, Kind::Map(_) | Kind::TupleElement(..)))
                .flat_map(|node| &node.args)
            {
                lowering.read(arg, &core[arg].ty.shape.indices());
            }
        }
        let of_elements = loads.iter().filter(|(at, ..)| at.uses(COLUMN) && (at.uses(ROW) || domain.rows == 1));
        let element_bytes = of_elements.map(|(_, dtype, _)| dtype.bytes()).sum();
        let is_outer = fusion.kind == FusionKind::Reduction
            && element_bytes == 0
            && stores.is_empty()
            && domain.rows != 1
            && fusion.column_reductions(core).next().is_none();
        // Such a fusion never forms the position of an element, nor a chain that of a weight, unless a view takes one apart.
        let is_flat = |from: usize, divided: usize| {
            let is_plain = |size: &Size| {
                let mut atoms = size.terms().iter().flat_map(|term| &term.factors);
                atoms.all(|it| it.operands().is_none_or(|(dividend, _)| dividend.vars().len() <= divided))
            };
            lowering.body.iter().skip(from).all(|(_, value)| match &value.expr {
                Expr::NonNegative(_) => false,
                expr => expr.sizes().into_iter().all(is_plain),
            })
        };
        let chain = fusion.members.iter().find(|member| fused.chains.contains_key(&member.node));
        let weights = chain.filter(|_| is_flat(before_operands, 1)).map(|it| &core[core[it.node].args[0]].ty.shape);
        let is_outer_and_flat = is_outer && is_flat(0, 0);
        let is_weight = |node: NodeId| weights.is_some_and(|it| it.elements() == core[node].ty.shape.elements());
        lowering.computed.retain(|&node| !(is_outer_and_flat || is_weight(node)) || fused.is_stored(node));
        let shapes =
            lowering.computed.iter().map(|&node| &core[node].ty).chain(lowering.reads.values()).map(|ty| &ty.shape);
        let sizes = lowering.body.iter().flat_map(|(_, value)| value.expr.sizes());
        let symbols = sizes.flat_map(Size::symbols).filter(|name| costs.sizes.contains_key(&**name));
        let extents: BTreeSet<_> = shapes
            .map(|shape| shape.elements())
            .chain([domain.rows.clone(), domain.columns.clone()])
            .chain(weights.into_iter().flat_map(|shape| shape.iter().cloned()))
            .chain(symbols.map(|name| Size::symbol(&name)))
            .collect();

        let polynomials = |of_iotas: bool| {
            let exprs = lowering.body.iter().map(|(_, value)| &value.expr);
            exprs.filter(|expr| matches!(expr, Expr::Index(_)) == of_iotas).flat_map(Expr::sizes).cloned().collect()
        };

        let along =
            |var| loads.iter().chain(&stores).filter(move |(offset, ..)| stride(offset, var, costs.sizes) == Some(1));
        let traffic = |var| along(var).map(|(.., bytes)| bytes).sum::<f64>();
        let is_columnar = traffic(ROW) > traffic(COLUMN) && fusion.column_reductions(core).next().is_none();
        let (direction, fastest, extent) = if fusion.kind != FusionKind::Reduction || is_columnar {
            (Direction::Column, ROW, &domain.rows)
        } else {
            (Direction::Row, COLUMN, &domain.columns)
        };
        let narrowest = along(fastest).map(|(_, dtype, _)| dtype.bytes()).min().unwrap_or(4);
        let mut vector_extents = BTreeSet::from([extent.clone()]);
        along(fastest).for_each(|(offset, ..)| periods(offset, fastest, &mut vector_extents));
        let gathers = loads
            .iter()
            .filter(|(offset, _, bytes)| {
                *bytes > CACHED_BYTES && super::elementwise::blocked_gather::is_scattered(offset)
            })
            .count();
        let mut signature = DefaultHasher::new();
        (&lowering.body, &domain.rows, &domain.columns, &extents).hash(&mut signature);
        FusionAnalysis {
            windows: costs.may_call(crate::cost::Library::Cudnn).then(|| Windows::of(fused, fusion, costs)).flatten(),
            direction,
            // With many gathers in flight for each element, more would push each other's lines out of the cache.
            vector_width: if gathers >= 4 && fusion.kind == FusionKind::Elementwise {
                1
            } else {
                (VECTOR_BYTES / narrowest).min(MAX_LANES) as u32
            },
            vector_extents,
            extents,
            indices: polynomials(false),
            iotas: polynomials(true),
            element_bytes,
            row_values: is_outer.then(|| loads.iter().filter(|(at, ..)| at.uses(ROW)).count()),
            crossing: (fusion.kind == FusionKind::Elementwise).then(|| Crossing::find(fused, fusion, costs)).flatten(),
            instructions,
            signature: signature.finish(),
            loads,
            chained: fusion.is_chained(core),
        }
    }

    /// Whether indices need 64 bits at `sizes`. Fails if even those are too few.
    pub fn is_wide(&self, sizes: &Sizes) -> Result<bool> {
        let reach = |all: &BTreeSet<Size>| {
            all.iter().try_fold(0, |most, size| Some(size.reach(sizes)?.max(most))).ok_or_else(limits::overflow)
        };
        reach(&self.iotas)?;
        Ok(reach(&self.indices)?.max(reach(&self.extents)?) as f64 >= NARROW_LIMIT)
    }
}

/// Collects the lengths after which `offset` stops following `var` one for one.
fn periods(offset: &Size, var: Var, found: &mut BTreeSet<Size>) {
    for atom in offset.terms().iter().flat_map(|term| &term.factors) {
        if let Atom::Mod(dividend, period) = atom
            && dividend.split_off(var).is_some_and(|(_, stride)| stride == 1)
        {
            found.insert(period.clone());
        }
    }
}
