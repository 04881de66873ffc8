//! Recognises a matmul of two 8-bit tensors, each of which is cast and perhaps scaled, as one for the 8-bit tensor cores.
//!
//! In `(a.cast(BF16) * sa) @ (b.cast(BF16) * sb)` the kernel multiplies `a` and `b` themselves, a block of terms at a time. It adds
//! each block's sums to wide totals, times the two *factors*: what each operand would be if its code were 1.

use std::collections::BTreeSet;

use super::{Decoder, VECTOR_BYTES, is_constant_in_runs, unrolled_length};
use crate::cost::{Costs, GEMV_ROWS, MatmulExtents};
use crate::dtype::DType;
use crate::ir::{Casts, Core, Element, Kind, NodeId, Users};
use crate::scalar::Func;
use crate::size::{Size, Var};

/// The terms that share their factors.
pub const SCALE_BLOCK: u32 = 128;

/// The most maps and views from a sum in `F32` to its rounding.
const MAX_STEPS: usize = 8;

/// The left operand and the right one.
#[derive(Debug, PartialEq)]
pub struct ScaledOperands {
    /// Each of them.
    pub sides: [ScaledOperand; 2],
    /// The nodes from the codes and the scales to the operands. None of them is ever stored.
    pub nodes: BTreeSet<NodeId>,
}

/// Codes of 8 bits, times a factor.
#[derive(Debug, PartialEq)]
pub struct ScaledOperand {
    /// The code of an arbitrary element.
    pub source: Element,
    /// The node that casts it.
    pub cast: NodeId,
    /// Whether the factor differs from one block of terms to the next.
    pub varies_by_block: bool,
    /// Whether it is the same for [`SCALE_BLOCK`] lines together.
    pub is_shared_by_lines: bool,
}

impl ScaledOperands {
    /// Those of `matmul`, if it has them and the GPU can multiply them.
    pub fn of(core: &Core, users: &Users, matmul: NodeId, costs: Costs<'_>) -> Option<ScaledOperands> {
        let (&Kind::Matmul(dtype), &[left, right]) = (&core[matmul].kind, &core[matmul].args[..]) else { return None };
        let is_allowed = match dtype {
            DType::I32 => true,
            _ => dtype.computed_as() == DType::F32 && !costs.options.strict,
        };
        (is_allowed && costs.options.fuse && unrolled_length(core, matmul).is_none()).then_some(())?;

        let mut nodes = BTreeSet::new();
        let inner = core[left].ty.shape.len() - 1;
        let mut side = |operand: NodeId, axes: [usize; 2]| {
            let mut factors = Vec::new();
            let (source, cast) = code_of(core, users, core.element(operand), &mut factors, &mut nodes)?;
            let is_constant = |axis: usize, run: Option<u32>| {
                factors.iter().all(|factor| is_constant(core, factor, Var::new(axis), run))
            };
            is_constant(axes[0], Some(SCALE_BLOCK)).then_some(())?;
            for factor in &factors {
                nodes.extend(Decoder::up_to(core, users, factor.node, costs)?.nodes);
            }
            Some(ScaledOperand {
                source,
                cast,
                varies_by_block: !is_constant(axes[0], None),
                is_shared_by_lines: is_constant(axes[1], Some(SCALE_BLOCK)),
            })
        };
        let sides = [side(left, [inner, inner - 1])?, side(right, [inner - 1, inner])?];

        let extents = MatmulExtents::of(core, matmul);
        let codes = sides.each_ref().map(|side| core[side.source.node].ty.dtype);
        // The tensor cores keep about 14 bits of a block's sum of FP8.
        let may_round = || costs.allows_tf32() || ends_in_halves(core, users, matmul, MAX_STEPS);
        let is_legal = codes[0].is_fp8() == codes[1].is_fp8()
            && (!codes[0].is_fp8() || may_round())
            && costs.target.byte_instruction_family(codes[0]).is_some()
            && extents.k.exact_div(&VECTOR_BYTES.into()).is_some()
            && !(core[left].ty.dtype.is_half()
                && costs.count(&extents.m) <= GEMV_ROWS
                && extents.m.symbols().is_empty());
        is_legal.then_some(ScaledOperands { sides, nodes })
    }
}

/// The code of the element `at` and the node that casts it, if that is only multiplied after, by `factors`.
fn code_of(
    core: &Core,
    users: &Users,
    at: Element,
    factors: &mut Vec<Element>,
    nodes: &mut BTreeSet<NodeId>,
) -> Option<(Element, NodeId)> {
    let passed = Vec::from_iter(core.layers(at.node, Casts::All));
    let at = core.peel(at, Casts::All);
    let node = &core[at.node];
    passed.iter().all(|&passed| !users.is_result(passed)).then_some(())?;
    nodes.extend(passed);
    match (&node.kind, &node.args[..]) {
        (Kind::Map(Func::Cast(_)), &[code]) if is_cast_of_code(core, at.node) => Some((at.of(code), at.node)),
        (Kind::Map(Func::Mul), &[first, second]) if node.ty.dtype.is_float() => {
            let [coded, factor] = if leads_to_code(core, first) { [first, second] } else { [second, first] };
            factors.push(at.of(factor));
            code_of(core, users, at.of(coded), factors, nodes).filter(|_| !leads_to_code(core, factor))
        }
        _ => None,
    }
}

fn is_cast_of_code(core: &Core, id: NodeId) -> bool {
    let Kind::Map(Func::Cast(to)) = core[id].kind else { return false };
    let from = core[core[id].args[0]].ty.dtype;
    (from.is_fp8() && to.is_float()) || (matches!(from, DType::I8 | DType::U8) && (to.is_float() || to == DType::I32))
}

/// Whether `id` is a cast of codes, times at most two factors.
fn leads_to_code(core: &Core, id: NodeId) -> bool {
    let bottom = |id: NodeId| core.layers(id, Casts::All).last().unwrap_or(id);
    let factors = |id: NodeId| if core[id].kind == Kind::Map(Func::Mul) { &core[id].args[..] } else { &[] };
    is_cast_of_code(core, bottom(id)) || factors(bottom(id)).iter().any(|&arg| is_cast_of_code(core, bottom(arg)))
}

/// Whether the element `at` stays the same while `var` moves within a `run`, or without one anywhere.
fn is_constant(core: &Core, at: &Element, var: Var, run: Option<u32>) -> bool {
    let at = core.peel(at.clone(), Casts::All);
    let stays = |index: &Size| run.map_or_else(|| !index.uses(var), |run| is_constant_in_runs(index, var, run));
    match &core[at.node].kind {
        Kind::Fill(..) => true,
        _ if at.index.iter().all(stays) => true,
        Kind::Map(_) => {
            let is_leaf = |&arg: &NodeId| !matches!(core.bottom(arg, Casts::All).kind, Kind::Map(_));
            core[at.node].args.iter().all(|arg| is_leaf(arg) && is_constant(core, &at.of(*arg), var, run))
        }
        _ => false,
    }
}

/// Whether `id` is rounded to a half or less within so many `steps`, wherever it goes.
fn ends_in_halves(core: &Core, users: &Users, id: NodeId, steps: usize) -> bool {
    let passes_on = |&user: &NodeId| {
        matches!(core[user].kind, Kind::Map(_) | Kind::View(_)) && ends_in_halves(core, users, user, steps - 1)
    };
    core[id].ty.dtype.is_half()
        || core[id].ty.dtype.is_fp8()
        || (steps > 0 && !users.is_result(id) && users.of(id).iter().all(passes_on))
}
