//! Where halves are rounded, multiply-adds are fused and the hardware's approximations are good enough.
//!
//! All is decided once for each node, never for each kernel, so a value that is computed twice has the same bits both
//! times. `x - max(x)` must be 0 at the maximum, whichever kernels the two uses of `x` land in.

use crate::dtype::DType;
use crate::ir::{Core, Kind, NodeId};
use crate::scalar::{Approximation, Func, Reducer};

/// The decisions for each node of a graph.
#[derive(Debug, Default)]
pub struct Precision {
    rounded: Vec<bool>,
    contracted: Vec<bool>,
    is_squares: Vec<bool>,
    quick: Vec<Option<Approximation>>,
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
        let mut rounded = stored.to_vec();
        let mut uses = vec![0; stored.len()];
        for id in core.ids().rev() {
            let node = &core[id];
            let tolerates_f32 = match node.kind {
                Kind::View(_) | Kind::Gather(_) | Kind::Concat(_) => !rounded[id.index()],
                Kind::Map(func) => is_smooth(func),
                Kind::Reduce(reducer, _) => matches!(reducer, Reducer::Sum | Reducer::Prod),
                _ => false,
            };
            for arg in &node.args {
                rounded[arg.index()] |= !tolerates_f32;
                uses[arg.index()] += 1;
            }
        }
        for id in core.ids() {
            let node = &core[id];
            let is_exact = matches!(node.kind, Kind::Map(Func::Cast(_) | Func::Bitcast(_)));
            let computes = match node.kind {
                Kind::TupleElement(..) => matches!(core[node.args[0]].kind, Kind::Attention(_)),
                _ => matches!(node.kind, Kind::Map(_) | Kind::Reduce(..) | Kind::Scan(..) | Kind::Matmul),
            };
            rounded[id.index()] &= node.ty.dtype.is_half() && computes && !is_exact;
        }
        let is_lone_product = |id: NodeId| {
            let (node, at) = (&core[id], id.index());
            node.kind == Kind::Map(Func::Mul) && node.ty.dtype.is_float() && inlined[at] && uses[at] == 1
        };
        let (slack, least, is_offset) = (slack(core), least(core), is_offset(core));
        let quick = |id: NodeId| {
            let node = &core[id];
            let slack = if strict { Slack::None } else { slack[id.index()] };
            match node.kind {
                _ if node.ty.dtype.computed_as() != DType::F32 => None,
                Kind::Map(Func::Rsqrt) if least[node.args[0].index()] == Least::Normal => {
                    Some(Approximation::NormalRsqrt)
                }
                Kind::Map(Func::Exp) if slack >= Slack::Ulps => Some(Approximation::Exp),
                Kind::Map(Func::Exp) if !strict && is_shifted_half(core, node.args[0]) => Some(Approximation::Exp),
                Kind::Map(Func::Div) if slack >= Slack::Ulps => {
                    let is_plain = is_unit(core, node.args[0]) && least[node.args[1].index()] == Least::Normal;
                    Some(if is_plain { Approximation::NormalReciprocal } else { Approximation::Div })
                }
                Kind::Map(Func::Tanh) if slack >= Slack::Bf16 => Some(Approximation::Tanh),
                Kind::Map(Func::Erf) if slack >= Slack::Ulps && is_offset[id.index()] => Some(Approximation::OffsetErf),
                _ => None,
            }
        };
        let quick = core.ids().map(quick).collect();
        let mut is_squares: Vec<bool> = Vec::with_capacity(uses.len());
        for id in core.ids() {
            let is_sum = || core[id].kind == Kind::Map(Func::Add) && inlined[id.index()] && uses[id.index()] == 1;
            let is_square = is_lone_product(id) && least[id.index()] == Least::Zero;
            let is_sum = is_sum() && core[id].args.iter().all(|arg| is_squares[arg.index()]);
            is_squares.push(!strict && !rounded[id.index()] && (is_square || is_sum));
        }
        Precision { contracted: core.ids().map(is_lone_product).collect(), rounded, quick, is_squares }
    }

    /// Whether `node` is a sum of squares that nothing else sees, so that they may be added to a constant one by one.
    pub fn is_squares(&self, node: NodeId) -> bool {
        self.is_squares.get(node.index()) == Some(&true)
    }

    /// The helper that computes the map `node` more quickly than its function does, if one may.
    pub fn quick(&self, node: NodeId) -> Option<Approximation> {
        *self.quick.get(node.index())?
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

/// Whether extra precision in an operand changes the result by no more than rounding would.
fn is_smooth(func: Func) -> bool {
    use Func::*;
    let jumps = matches!(func, Floor | Ceil | Round | Trunc | Sign | FloorDiv | Rem | Fmod | Cast(_) | Bitcast(_));
    !jumps && !func.is_comparison()
}

/// Whether `id` is a half less something, as in a softmax. The half's own rounding moves its exponential far more than
/// an approximation does.
fn is_shifted_half(core: &Core, id: NodeId) -> bool {
    core[id].kind == Kind::Map(Func::Sub) && crate::patterns::half_of(core, core[id].args[0]).is_some()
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
            Kind::Map(Func::Cast(to)) if to.is_half() => own,
            Kind::Map(func) if is_smooth(func) => own.min(Slack::Ulps),
            Kind::Reduce(Reducer::Sum, _) => own.min(Slack::Ulps),
            // The weights are rounded to the values' dtype.
            Kind::Attention(_) => of_dtype(core[node.args[1]].ty.dtype).unwrap_or(Slack::None),
            _ => Slack::None,
        };
        node.args.iter().for_each(|arg| slack[arg.index()] = slack[arg.index()].min(passed));
    }
    slack
}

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
