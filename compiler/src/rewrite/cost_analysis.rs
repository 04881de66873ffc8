//! Cost analysis: what a tensor is like to compute and to read, and the price that follows.
//!
//! Fusion comes later, so the price guesses at it: a map is mostly arithmetic inside someone else's kernel, a reduction
//! reads whatever lies behind its argument, and a matmul needs its operands in memory.

use crate::cost::{Costs, Work};
use crate::dtype::DType;
use crate::ir::{Interface, Kind, Role, Type};
use crate::scalar::Func;
use crate::size::{Size, Sizes};

/// The share of its traffic that a map is charged for, since most maps end up fused.
const UNFUSED: f64 = 0.25;
/// About how many rows a substitution gets through in the time of a launch.
const ROWS_PER_LAUNCH: f64 = 32.0;
/// The share of its time that work on weights alone is charged for. It is not 0, so that less of it is still better.
pub const ONCE: f64 = 1e-3;
/// A result this small is kept even if it is larger than the weights that it came from.
const SMALL_BYTES: f64 = (1 << 20) as f64;

/// The fewest elements, in all and in a row, of weights that count as quantised. The filters of a convolution have shorter rows.
const MIN_CODES: [i64; 2] = [1024, 8];

/// When a tensor's elements are known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Known {
    /// They follow from the graph alone.
    Always,
    /// Once the weights are bound.
    Ahead,
    /// The same, but they follow from quantised weights, which must stay as small as they are. Only a copy of them is folded.
    Coded,
    /// Only in a run.
    Late,
}

/// What it takes to have a tensor in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Supply {
    /// Nothing: it is there.
    Stored,
    /// Nothing more: it is a matmul, or in the epilogue of one.
    Produced,
    /// A kernel of its own.
    Lazy,
}

/// What is known of a tensor beyond its type. Amounts are at the sizes' hints.
#[derive(Clone, Copy, Debug)]
pub struct CostInfo {
    pub known: Known,
    pub supply: Supply,
    /// Whether it is computed when the weights are bound, if a run needs it.
    pub is_folded: bool,
    /// Whether a matmul or a reduction lies behind it, with only maps and views between.
    pub is_heavy: bool,
    pub elements: f64,
    pub bytes: f64,
    /// Whether its values are halves, even if they have been widened.
    is_half: bool,
    is_double: bool,
    /// Whether it is a view of windows that overlap, which no strides can describe as a matrix.
    overlaps: bool,
    /// The size of its last axis.
    width: f64,
    /// Its bytes, not counting a broadcast's repeats.
    distinct: f64,
    /// The bytes that are read from memory to get all its elements.
    behind: f64,
}

/// Works out the [`CostInfo`] of each node.
#[derive(Clone, Debug)]
pub struct CostAnalysis {
    sizes: Sizes,
    roles: Vec<Role>,
}

impl CostAnalysis {
    pub fn new(interface: &Interface, costs: Costs<'_>) -> CostAnalysis {
        CostAnalysis { sizes: costs.sizes.clone(), roles: interface.sources.iter().map(|source| source.role).collect() }
    }

    /// The cost information of a node, given that of its arguments.
    pub fn cost_info(&self, kind: &Kind, ty: &Type, args: &[CostInfo]) -> CostInfo {
        let count = |size: &Size| size.eval(&self.sizes).unwrap_or(i64::MAX).max(0) as f64;
        let elements: f64 = ty.shape.iter().map(count).product();
        let bytes = elements * ty.dtype.bytes() as f64;
        let stored = CostInfo {
            known: self.known(kind, ty, args),
            supply: Supply::Stored,
            is_folded: false,
            is_heavy: false,
            elements,
            bytes,
            is_half: ty.dtype.is_half(),
            is_double: ty.dtype == DType::F64,
            overlaps: false,
            width: ty.shape.last().map_or(1.0, count),
            distinct: bytes,
            behind: bytes,
        };
        let read = args.iter().map(|arg| arg.behind).sum::<f64>();
        let lazy = CostInfo { supply: Supply::Lazy, behind: read.min(bytes), ..stored };
        let cost_info = match (kind, args) {
            (Kind::Source(..) | Kind::Constant(_), _) => return stored,
            (Kind::Fill(..) | Kind::Iota(..), _) => return lazy,
            (Kind::View(view), [x]) => {
                let slides = |at: &Size| at.vars().len() > 1;
                let overlaps = x.overlaps || (elements > x.elements && view.index.iter().any(slides));
                let is_epilogue = x.supply != Supply::Produced || x.elements == elements;
                let supply = if is_epilogue { x.supply } else { Supply::Stored };
                let distinct = x.distinct.min(bytes);
                let behind = x.behind.min(bytes);
                return CostInfo {
                    supply,
                    distinct,
                    behind,
                    overlaps,
                    is_half: x.is_half,
                    is_heavy: x.is_heavy,
                    ..stored
                };
            }
            // A matmul reads the halves themselves.
            (Kind::Map(Func::Cast(DType::F32)), [x]) if x.is_half && bytes > x.bytes => {
                return CostInfo { known: stored.known, is_folded: false, bytes, ..*x };
            }
            (Kind::Map(_), _) => {
                let is_epilogue = args.iter().any(|arg| arg.supply == Supply::Produced);
                let supply = if is_epilogue { Supply::Produced } else { Supply::Lazy };
                CostInfo { supply, is_heavy: args.iter().any(|arg| arg.is_heavy), ..lazy }
            }
            (Kind::Gather(_) | Kind::Concat(_), _) => lazy,
            (Kind::Matmul(_), _) => CostInfo { supply: Supply::Produced, is_heavy: true, ..stored },
            (Kind::Reduce(..), _) => CostInfo { is_heavy: true, ..stored },
            _ => stored,
        };
        let is_modest = bytes <= read.max(SMALL_BYTES) || matches!(kind, Kind::TupleElement(..));
        let is_folded = match (stored.known, kind) {
            (Known::Ahead, _) => !kind.is_tuple() && is_modest,
            (Known::Coded, Kind::Concat(_)) => args.iter().all(|arg| arg.supply == Supply::Stored) && bytes <= read,
            _ => false,
        };
        if is_folded { CostInfo { is_folded, ..stored } } else { cost_info }
    }

    fn known(&self, kind: &Kind, ty: &Type, args: &[CostInfo]) -> Known {
        let is_fixed = |sizes: &[Size]| sizes.iter().all(|size| size.symbols().is_empty());
        let latest = args.iter().map(|arg| arg.known).max().unwrap_or(Known::Always);
        let is_pure = || match kind {
            Kind::View(view) => is_fixed(&view.index) && is_fixed(&view.mask),
            Kind::Iota(value, _) => value.symbols().is_empty(),
            Kind::Constant(_) | Kind::Fill(..) | Kind::Map(_) | Kind::Reduce(..) | Kind::Matmul(_) => true,
            Kind::Concat(_) | Kind::Scan(..) | Kind::Factor(_) | Kind::Solve(_) | Kind::TupleElement(..) => true,
            Kind::Decompose(_) | Kind::Fft(_) => true,
            // A gather stays in the run, where it may lie in a branch that is not taken and so raise no fault.
            _ => false,
        };
        match kind {
            _ if latest == Known::Late || !ty.shape.iter().all(|size| size.as_constant().is_some()) => Known::Late,
            Kind::Source(source, _) if self.roles.get(source.index()) == Some(&Role::Weight) => {
                if holds_codes(ty) {
                    Known::Coded
                } else {
                    Known::Ahead
                }
            }
            // Only a formula for each element can be decoded as it is loaded.
            Kind::Map(Func::Copy) | Kind::Reduce(..) | Kind::Matmul(_) if latest == Known::Coded => Known::Ahead,
            _ if is_pure() => latest,
            _ => Known::Late,
        }
    }
}

fn holds_codes(ty: &Type) -> bool {
    let [.., _, row] = &ty.shape[..] else { return false };
    (ty.dtype.is_integer() || ty.dtype.is_fp8())
        && ty.shape.elements().as_constant() >= Some(MIN_CODES[0])
        && row.as_constant() >= Some(MIN_CODES[1])
}

impl CostInfo {
    /// What a matmul does to read the tensor.
    fn as_operand(&self) -> Work {
        let windows = Work { bytes: if self.overlaps { self.bytes } else { 0.0 }, ..Work::default() };
        windows
            + match self.supply {
                Supply::Stored => Work { bytes: self.behind, ..Work::default() },
                Supply::Produced => Work { bytes: self.distinct, ..Work::default() },
                Supply::Lazy => Work { bytes: self.behind + 2.0 * self.distinct, flops: 0.0, launches: 1.0 },
            }
    }
}

/// How much faster a matmul of these operands is than one in `f32`, which has no tensor cores.
fn matmul_speedup(a: &CostInfo, b: &CostInfo, costs: Costs<'_>) -> f64 {
    let operands = match () {
        _ if a.is_double => DType::F64,
        _ if a.is_half && b.is_half => DType::F16,
        _ => DType::F32,
    };
    costs.matmul_speedup(operands)
}

/// The seconds that a node adds to a run, its arguments aside.
pub fn price(kind: &Kind, own: &CostInfo, args: &[CostInfo], costs: Costs<'_>) -> f64 {
    let traffic = |bytes: f64| costs.seconds(Work { bytes, ..Work::default() });
    // A conversion to or from `f64` is as slow as its arithmetic.
    let is_double = own.is_double || args.iter().any(|arg| arg.is_double);
    let slowdown = if is_double { 1.0 / costs.target.architecture().f64_ratio } else { 1.0 };
    let arithmetic = |flops: f64| costs.seconds(Work { flops: flops * slowdown, ..Work::default() });
    let kernel = |flops: f64| Work { bytes: own.bytes, flops, launches: 1.0 };
    let seconds = match (kind, args) {
        (Kind::Source(..) | Kind::Fill(..) | Kind::Constant(_) | Kind::Iota(..), _) => 0.0,
        (Kind::View(_) | Kind::TupleElement(..) | Kind::Mark(_), _) => 0.0,
        (Kind::Map(func), _) => traffic(own.behind * UNFUSED) + arithmetic(own.elements * f64::from(func.cost())),
        (Kind::Gather(_) | Kind::Concat(_), _) => traffic(own.bytes * UNFUSED),
        (Kind::Reduce(..), [x]) => {
            costs.seconds(kernel(x.elements * slowdown) + Work { bytes: x.behind, ..Work::default() })
        }
        (Kind::Matmul(_), [a, b]) => {
            let flops = own.elements * a.width / matmul_speedup(a, b, costs);
            costs.seconds(kernel(flops) + a.as_operand() + b.as_operand())
        }
        // The logits never reach memory.
        (Kind::Attention(_), [logits, values, ..]) => costs.seconds(
            kernel(logits.elements * values.width / matmul_speedup(values, values, costs)) + values.as_operand(),
        ),
        (Kind::Solve(_), [a, b]) => {
            let chain = Work { launches: a.width / ROWS_PER_LAUNCH, ..Work::default() };
            costs.seconds(kernel(own.elements * a.width * slowdown) + chain + a.as_operand() + b.as_operand())
        }
        _ => costs.seconds(kernel(0.0) + Work { bytes: args.iter().map(|arg| arg.behind).sum(), ..Work::default() }),
    };
    let is_once = own.is_folded || (own.known == Known::Ahead && matches!(kind, Kind::Map(_) | Kind::Factor(_)));
    if is_once { seconds * ONCE } else { seconds }
}
