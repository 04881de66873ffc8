//! Where halves are rounded, multiply-adds are fused and the hardware's approximations are good enough.
//!
//! All is decided once for each node, never for each kernel, so a value that is computed twice has the same bits both
//! times. `x - max(x)` must be 0 at the maximum, whichever kernels the two uses of `x` land in.

use crate::dtype::DType;
use crate::ir::{Core, Kind, NodeId};
use crate::patterns::half_of;
use crate::scalar::{Approximation, Func, Reducer};

/// The decisions for each node of a graph. The default decides nothing: it neither rounds, contracts nor approximates.
#[derive(Debug, Default)]
pub struct Precision {
    rounded: Vec<bool>,
    contracted: Vec<bool>,
    sum_of_squares: Vec<bool>,
    approximations: Vec<Option<Approximation>>,
}

/// How much error in a node is lost in the rounding of everything that is computed from it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Slack {
    None,
    /// A few units in the last place of `f32`: it ends up in halves.
    Ulps,
    /// A part in 2^11: it ends up in `bf16`, and is never cancelled against anything on the way.
    Bf16,
}

/// What is known of a float that is not NaN.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Least {
    Unknown,
    Zero,
    Normal,
}

impl Precision {
    /// Decides for `core`, given which of its nodes are `inlined` and which are `stored`.
    pub fn new(core: &Core, inlined: &[bool], stored: &[bool], strict: bool) -> Precision {
        let rounded = rounded(core, stored);
        let least = least(core);
        let users = core.users();
        let is_private =
            |id: NodeId, func: Func| core[id].kind == Kind::Map(func) && inlined[id.index()] && users.count(id) == 1;
        let contracted: Vec<_> =
            core.ids().map(|id| is_private(id, Func::Mul) && core[id].ty.dtype.is_float()).collect();
        let mut sum_of_squares: Vec<bool> = Vec::with_capacity(stored.len());
        for id in core.ids() {
            let is_square = contracted[id.index()] && least[id.index()] == Least::Zero;
            let is_sum = is_private(id, Func::Add) && core[id].args.iter().all(|arg| sum_of_squares[arg.index()]);
            sum_of_squares.push(!strict && !rounded[id.index()] && (is_square || is_sum));
        }
        Precision { approximations: approximations(core, &least, strict), rounded, contracted, sum_of_squares }
    }

    /// Whether `node` is a sum of squares that nothing else sees, so that they may be added to a constant one by one.
    pub fn is_sum_of_squares(&self, node: NodeId) -> bool {
        self.sum_of_squares.get(node.index()) == Some(&true)
    }

    /// The intrinsic that computes the map `node` more quickly than its function does, if one may.
    pub fn approximation(&self, node: NodeId) -> Option<Approximation> {
        *self.approximations.get(node.index())?
    }

    /// Whether `node` is a half that must be rounded, rather than passed on in `f32`.
    pub fn is_rounded(&self, node: NodeId) -> bool {
        self.rounded.get(node.index()) == Some(&true)
    }

    /// Whether `node` is a product that a sum may absorb, since nothing else sees it.
    pub fn is_contracted(&self, node: NodeId) -> bool {
        self.contracted.get(node.index()) == Some(&true)
    }
}

/// For each node, whether it computes a half that is stored, or is read by something that would show extra precision.
fn rounded(core: &Core, stored: &[bool]) -> Vec<bool> {
    let mut must_be_exact = stored.to_vec();
    for id in core.ids().rev() {
        let tolerates_f32 = match core[id].kind {
            Kind::View(_) | Kind::Gather(_) | Kind::Concat(_) => !must_be_exact[id.index()],
            Kind::Map(func) => is_smooth(func),
            Kind::Reduce(reducer, _) => matches!(reducer, Reducer::Sum | Reducer::Prod),
            _ => false,
        };
        core[id].args.iter().for_each(|arg| must_be_exact[arg.index()] |= !tolerates_f32);
    }
    let computes_in_f32 = |id: NodeId| match core[id].kind {
        Kind::TupleElement(..) => matches!(core[core[id].args[0]].kind, Kind::Attention(_)),
        Kind::Map(func) => !is_conversion(func),
        Kind::Reduce(..) | Kind::Scan(..) | Kind::Matmul(_) => true,
        _ => false,
    };
    core.ids().map(|id| must_be_exact[id.index()] && core[id].ty.dtype.is_half() && computes_in_f32(id)).collect()
}

/// By node.
fn approximations(core: &Core, least: &[Least], strict: bool) -> Vec<Option<Approximation>> {
    let slack = slack(core);
    let is_offset = is_offset(core);
    let approximation = |id: NodeId| {
        let node = &core[id];
        let slack = if strict { Slack::None } else { slack[id.index()] };
        let is_normal = |position: usize| least[node.args[position].index()] == Least::Normal;
        let Kind::Map(func) = node.kind else { return None };
        Some(match func {
            _ if node.ty.dtype.computed_as() != DType::F32 => return None,
            Func::Rsqrt if is_normal(0) => Approximation::NormalRsqrt,
            Func::Exp if slack >= Slack::Ulps || (!strict && is_shifted_half(core, node.args[0])) => Approximation::Exp,
            Func::Div if slack >= Slack::Ulps && is_unit(core, node.args[0]) && is_normal(1) => {
                Approximation::NormalReciprocal
            }
            Func::Div if slack >= Slack::Ulps => Approximation::Div,
            Func::Tanh if slack >= Slack::Bf16 => Approximation::Tanh,
            Func::Erf if slack >= Slack::Ulps && is_offset[id.index()] => Approximation::OffsetErf,
            _ => return None,
        })
    };
    core.ids().map(approximation).collect()
}

/// Whether the result is exactly a value of its type.
fn is_conversion(func: Func) -> bool {
    matches!(func, Func::Cast(_) | Func::Bitcast(_) | Func::Copy)
}

/// Whether extra precision in an operand changes the result by no more than rounding would.
fn is_smooth(func: Func) -> bool {
    use Func::*;
    let jumps = matches!(func, Floor | Ceil | Round | Trunc | Sign | FloorDiv | Rem | Fmod);
    !jumps && !is_conversion(func) && !func.is_comparison()
}

/// Whether `id` is a half less something, as in a softmax. The half's own rounding moves its exponential far more than
/// an approximation does.
fn is_shifted_half(core: &Core, id: NodeId) -> bool {
    core[id].kind == Kind::Map(Func::Sub) && half_of(core, core[id].args[0]).is_some()
}

/// Whether `id` is 1 or -1 throughout.
fn is_unit(core: &Core, id: NodeId) -> bool {
    matches!(core[id].kind, Kind::Fill(value, _) if value.number().to_f64().abs() == 1.0)
}

/// For each node, whether all that reads it adds it to 1 or -1, which loses the last bits of its small values anyway.
fn is_offset(core: &Core) -> Vec<bool> {
    let mut is_offset = vec![true; core.nodes().len()];
    core.results().for_each(|node| is_offset[node.index()] = false);
    for node in core.nodes() {
        let offsets =
            matches!(node.kind, Kind::Map(Func::Add | Func::Sub)) && node.args.iter().any(|&arg| is_unit(core, arg));
        node.args.iter().for_each(|arg| is_offset[arg.index()] &= offsets);
    }
    is_offset
}

/// By node, from the results back.
fn slack(core: &Core) -> Vec<Slack> {
    let of_dtype = |dtype| match dtype {
        DType::BF16 => Some(Slack::Bf16),
        DType::F16 => Some(Slack::Ulps),
        _ => None,
    };
    let mut slack = vec![Slack::Bf16; core.nodes().len()];
    core.results().for_each(|node| slack[node.index()] = Slack::None);
    for id in core.ids().rev() {
        let node = &core[id];
        let own = of_dtype(node.ty.dtype).unwrap_or(slack[id.index()]);
        slack[id.index()] = own;
        let passed = match node.kind {
            Kind::View(_) | Kind::Gather(_) | Kind::Concat(_) => own,
            Kind::Map(Func::Mul | Func::Div | Func::Neg | Func::Select) => own,
            Kind::Map(Func::Cast(_) | Func::Copy) if node.ty.dtype.is_half() => own,
            Kind::Map(func) if is_smooth(func) => own.min(Slack::Ulps),
            Kind::Reduce(Reducer::Sum, _) => own.min(Slack::Ulps),
            // The probabilities are rounded to the values' dtype.
            Kind::Attention(_) => of_dtype(core[node.args[1]].ty.dtype).unwrap_or(Slack::None),
            _ => Slack::None,
        };
        node.args.iter().for_each(|arg| slack[arg.index()] = slack[arg.index()].min(passed));
    }
    slack
}

/// By node.
fn least(core: &Core) -> Vec<Least> {
    let mut least: Vec<Least> = Vec::with_capacity(core.nodes().len());
    for node in core.nodes() {
        let of = |arg: NodeId| least[arg.index()];
        least.push(match (&node.kind, &node.args[..]) {
            (Kind::Fill(value, _), _) if value.number().to_f64() >= f32::MIN_POSITIVE.into() => Least::Normal,
            (Kind::Map(Func::Mul), [a, b]) if a == b => Least::Zero,
            (Kind::Map(Func::Abs | Func::Exp), _) => Least::Zero,
            (Kind::Map(Func::Add), &[a, b]) if of(a).min(of(b)) >= Least::Zero => of(a).max(of(b)),
            (Kind::View(view), &[x]) if view.mask.is_empty() => of(x),
            (Kind::View(_) | Kind::Reduce(Reducer::Sum, _), &[x]) => of(x).min(Least::Zero),
            _ => Least::Unknown,
        });
    }
    least
}
