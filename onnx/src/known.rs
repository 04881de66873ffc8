//! Small tensors whose elements are known while importing, as numbers or as arithmetic on the named sizes.

use std::collections::BTreeSet;
use std::sync::Arc;

use symfuse_compiler::array::Array;
use symfuse_compiler::dtype::DType::{self, *};
use symfuse_compiler::graph::{Graph, Tensor};
use symfuse_compiler::scalar::{Func, Number, Scalar};
use symfuse_compiler::size::Size;

/// A float takes part in arithmetic on sizes if it is a whole number of these parts, so that nothing is rounded.
const PARTS: i64 = 1 << 10;

/// A tensor that needs no computing when the graph runs.
#[derive(Clone)]
pub struct Known {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub elements: Vec<Element>,
}

#[derive(Clone, PartialEq)]
pub enum Element {
    Number(Scalar),
    /// A numerator and a denominator, which is never negative, and is 1 unless the dtype is a float.
    Ratio(Size, Size),
}

impl From<&Array> for Known {
    fn from(array: &Array) -> Known {
        Known {
            dtype: array.dtype(),
            shape: array.shape().into(),
            elements: array.scalars().map(Element::Number).collect(),
        }
    }
}

impl Known {
    /// The elements, unless one depends on a named size.
    pub fn scalars(&self) -> Option<Vec<Scalar>> {
        self.elements.iter().map(Element::scalar).collect()
    }

    /// The elements, if they are whole numbers.
    pub fn sizes(&self) -> Option<Vec<Size>> {
        self.elements.iter().map(Element::size).collect()
    }

    /// The named sizes that the elements depend on.
    pub fn symbols(&self) -> BTreeSet<Arc<str>> {
        let of = |element: &Element| match element {
            Element::Number(_) => BTreeSet::new(),
            Element::Ratio(top, bottom) => &top.symbols() | &bottom.symbols(),
        };
        self.elements.iter().flat_map(of).collect()
    }

    /// The same as a tensor of `g`. One number everywhere stays visible as that, for the rewrites.
    pub fn tensor<'g>(&self, g: &'g Graph) -> Tensor<'g> {
        let dtype = self.dtype;
        let shape = &self.shape[..];
        let array = self.scalars().and_then(|scalars| match scalars[..] {
            [first, ..] if scalars.iter().all(|other| *other == first) && !first.number().to_f64().is_nan() => {
                Some(g.full(dtype, shape, first.number()))
            }
            _ => Some(g.constant(Array::from_scalars(dtype, shape, scalars).ok()?)),
        });
        array.unwrap_or_else(|| {
            let elements = self.elements.iter().map(|element| match element {
                Element::Number(scalar) => g.full(dtype, (), scalar.number()),
                Element::Ratio(top, bottom) if *bottom == 1 => g.size_value(dtype, top),
                Element::Ratio(top, bottom) => g.size_value(dtype, top) / g.size_value(dtype, bottom),
            });
            match elements.collect::<Vec<_>>() {
                only if only.len() == 1 => only[0].broadcast_to(shape),
                several => g.stack(several, 0).reshape(shape),
            }
        })
    }
}

impl Element {
    /// `top / bottom` in `dtype`, if that can hold a size.
    pub fn ratio(dtype: DType, top: Size, bottom: Size) -> Option<Element> {
        let is_unfit = |size: &Size| size.is_overflowed() || size.check_limits().is_err();
        if !matches!(dtype, Bool | I32 | I64 | F32 | F64) || is_unfit(&top) || is_unfit(&bottom) {
            return None;
        }
        let whole = bottom.as_constant().and_then(|_| top.exact_div(&bottom));
        let (top, bottom) = whole.map_or((top, bottom), |whole| (whole, Size::ONE));
        Some(match (top.as_constant(), bottom.as_constant()) {
            (Some(top), Some(1)) => Element::Number(Scalar::new(dtype, top)),
            (Some(top), Some(bottom)) => Element::Number(Scalar::new(dtype, top as f64 / bottom as f64)),
            _ => Element::Ratio(top, bottom),
        })
    }

    pub fn scalar(&self) -> Option<Scalar> {
        if let Element::Number(scalar) = self { Some(*scalar) } else { None }
    }

    /// The element as a whole number. The least `i64`, which files use for "no end", becomes the one after it.
    fn size(&self) -> Option<Size> {
        match self.scalar().map(Scalar::number) {
            Some(Number::Int(value)) => Some((value.clamp((-i64::MAX).into(), i64::MAX.into()) as i64).into()),
            _ => self.fraction().and_then(|(top, bottom)| (bottom == 1).then_some(top)),
        }
    }

    fn fraction(&self) -> Option<(Size, Size)> {
        let number = match self {
            Element::Ratio(top, bottom) => return Some((top.clone(), bottom.clone())),
            Element::Number(scalar) => scalar.number(),
        };
        if let Number::Int(value) = number {
            return Some((i64::try_from(value).ok()?.into(), Size::ONE));
        }
        let value = Some(number.to_f64()).filter(|value| value.abs() < f64::from(1 << 24))?;
        let parts =
            (0..=PARTS.ilog2()).map(|power| 1i64 << power).find(|&parts| (value * parts as f64).fract() == 0.0)?;
        Some((((value * parts as f64) as i64).into(), parts.into()))
    }

    /// `func` of `operands`, which gives `dtype`, if it can be known.
    pub fn apply(func: Func, operands: &[&Element], dtype: DType) -> Option<Element> {
        if let Some(scalars) = operands.iter().map(|operand| operand.scalar()).collect::<Option<Vec<_>>>() {
            return Some(Element::Number(func.apply(&scalars)));
        }
        if let (Func::Select, [Element::Number(condition), a, b]) = (func, operands) {
            return Some(if condition.bits() == 0 { *b } else { *a }.clone());
        }
        let fractions = operands.iter().map(|operand| operand.fraction()).collect::<Option<Vec<_>>>()?;
        // A float has rounded any other quotient, and all that is safe with one is to round it further.
        let exact =
            fractions.iter().all(|(_, bottom)| bottom.as_constant().is_some_and(|it| it > 0 && PARTS % it == 0));
        let (top, bottom) = match (func, &fractions[..]) {
            (Func::Floor, [(a, b)]) => (a.floor_div(b), Size::ONE),
            (Func::Ceil, [(a, b)]) => (a.ceil_div(b), Size::ONE),
            (Func::Cast(Bool), [(a, _)]) => (Size::ONE - is_zero(a), Size::ONE),
            (Func::Trunc | Func::Cast(I32 | I64), [(a, b)]) => (trunc_div(a, b)?, Size::ONE),
            _ if !exact => return None,
            (Func::Cast(_), [(a, b)]) => (a.clone(), b.clone()),
            (Func::Neg, [(a, b)]) => (a * -1, b.clone()),
            (Func::Add, [(a, b), (c, d)]) => (a * d + c * b, b * d),
            (Func::Sub, [(a, b), (c, d)]) => (a * d - c * b, b * d),
            (Func::Mul, [(a, b), (c, d)]) => (a * c, b * d),
            (Func::Div, [(a, b), (c, d)]) if dtype.is_float() => (a * d, Some(b * c).filter(Size::is_nonnegative)?),
            _ => {
                let whole = operands.iter().map(|operand| operand.size()).collect::<Option<Vec<_>>>()?;
                (on_whole_numbers(func, &whole, dtype)?, Size::ONE)
            }
        };
        Element::ratio(dtype, top, bottom)
    }
}

/// A truth is a polynomial too, whose value is 0 or 1.
fn on_whole_numbers(func: Func, operands: &[Size], dtype: DType) -> Option<Size> {
    Some(match (func, operands) {
        (Func::Abs, [a]) => a.maximum(&(a * -1)),
        (Func::Div, [a, b]) => trunc_div(a, b)?,
        (Func::FloorDiv, [a, b]) if b.is_nonnegative() => a.floor_div(b),
        (Func::Rem, [a, b]) if b.is_nonnegative() => a.modulo(b),
        (Func::Fmod, [a, b]) if a.is_nonnegative() && b.is_nonnegative() => a.modulo(b),
        (Func::Pow, [a, b]) => (0..b.as_constant().filter(|power| (0..=4).contains(power))?).map(|_| a).product(),
        (Func::Min, [a, b]) => a.minimum(b),
        (Func::Max, [a, b]) => a.maximum(b),
        (Func::Eq, [a, b]) => is_zero(&(a - b)),
        (Func::Ne, [a, b]) => Size::ONE - is_zero(&(a - b)),
        (Func::Lt, [a, b]) => is_positive(&(b - a)),
        (Func::Le, [a, b]) => is_positive(&(b - a + 1)),
        (Func::Not, [a]) if dtype == Bool => Size::ONE - a,
        (Func::And, [a, b]) if dtype == Bool => a.minimum(b),
        (Func::Or, [a, b]) if dtype == Bool => a.maximum(b),
        (Func::Xor, [a, b]) if dtype == Bool => Size::ONE - is_zero(&(a - b)),
        (Func::Select, [condition, a, b]) => b + condition * (a - b),
        _ => return None,
    })
}

fn is_positive(size: &Size) -> Size {
    size.maximum(&Size::ZERO).minimum(&Size::ONE)
}

/// 1 where `size` is 0, and otherwise 0.
pub fn is_zero(size: &Size) -> Size {
    Size::ONE - is_positive(size) - is_positive(&(size * -1))
}

fn trunc_div(a: &Size, b: &Size) -> Option<Size> {
    if *b == 1 {
        return Some(a.clone());
    }
    let part = |a: &Size| a.maximum(&Size::ZERO).floor_div(b);
    b.is_nonnegative().then(|| part(a) - part(&(a * -1)))
}
