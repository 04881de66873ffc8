//! The least and the greatest value that an integer node can have.

use std::ops::RangeInclusive;

use crate::dtype::DType;
use crate::ir::{Core, Kind, NodeId};
use crate::scalar::{Func, Number, Scalar};

pub type Range = RangeInclusive<i128>;

/// The longest chain of nodes that is followed.
const MAX_DEPTH: u32 = 12;

pub fn range_of(core: &Core, id: NodeId) -> Range {
    within(core, id, MAX_DEPTH)
}

/// The bits that tell the values of `range` apart.
pub fn bits_of(range: &Range) -> u32 {
    (i128::BITS - (range.end() - range.start()).leading_zeros()).max(1)
}

pub fn of_dtype(dtype: DType) -> Range {
    let least = if dtype.is_signed() { -1 << (dtype.bits() - 1) } else { 0 };
    least..=if dtype == DType::Bool { 1 } else { least + (1 << dtype.bits()) - 1 }
}

/// A result that might wrap can be anything.
fn within(core: &Core, id: NodeId, depth: u32) -> Range {
    let whole = of_dtype(core[id].ty.dtype);
    let fits = |range: &Range| whole.contains(range.start()) && whole.contains(range.end());
    depth.checked_sub(1).and_then(|depth| unwrapped(core, id, depth)).filter(fits).unwrap_or(whole)
}

fn unwrapped(core: &Core, id: NodeId, depth: u32) -> Option<Range> {
    let node = &core[id];
    let is_whole_number = |&arg: &NodeId| core[arg].ty.dtype.is_integer() || core[arg].ty.dtype == DType::Bool;
    let of = |arg: &NodeId| is_whole_number(arg).then(|| within(core, *arg, depth));
    let of_scalar = |value: Scalar| if let Number::Int(value) = value.number() { Some(value..=value) } else { None };
    let hull = |ranges: Vec<Range>| ranges.into_iter().reduce(|a, b| *a.start().min(b.start())..=*a.end().max(b.end()));
    match (&node.kind, &node.args[..]) {
        (Kind::Fill(value, _), _) => of_scalar(*value),
        (Kind::Constant(array), _) => hull(array.scalars().map(of_scalar).collect::<Option<_>>()?),
        (Kind::Iota(value, _), _) if value.is_nonnegative() => Some(0..=value.reach(&Default::default())?.into()),
        (Kind::View(view), [x]) => hull([of(x)?].into_iter().chain(view.mask.first().map(|_| 0..=0)).collect()),
        (Kind::Map(Func::Cast(_) | Func::Bitcast(_)), [x]) => of(x),
        (Kind::Concat(_), pieces) | (Kind::Map(Func::Select), [_, pieces @ ..]) => {
            hull(pieces.iter().map(of).collect::<Option<_>>()?)
        }
        (Kind::Map(func), [first, second]) => of_function(*func, of(first)?, of(second)?),
        _ => None,
    }
}

fn of_function(func: Func, first: Range, second: Range) -> Option<Range> {
    let ((a, b), (c, d)) = (first.into_inner(), second.into_inner());
    let of_corners = |combine: fn(i128, i128) -> Option<i128>| {
        let corners = [combine(a, c)?, combine(a, d)?, combine(b, c)?, combine(b, d)?];
        Some(corners.into_iter().min()?..=corners.into_iter().max()?)
    };
    match func {
        Func::Add => of_corners(i128::checked_add),
        Func::Sub => of_corners(i128::checked_sub),
        Func::Mul => of_corners(i128::checked_mul),
        Func::Shl if c >= 0 && d < 32 => of_corners(|value, count| Some(value << count)),
        Func::Shr if c >= 0 => of_corners(|value, count| Some(value >> count.min(64))),
        Func::Div | Func::FloorDiv if a >= 0 && c > 0 => of_corners(i128::checked_div),
        Func::Rem if c > 0 => Some(0..=d - 1),
        Func::And => [(a, b), (c, d)].into_iter().filter(|it| it.0 >= 0).map(|it| it.1).min().map(|most| 0..=most),
        Func::Or | Func::Xor if a >= 0 && c >= 0 => Some(0..=(1 << bits_of(&(0..=b.max(d)))) - 1),
        _ => None,
    }
}
