//! How constants, polynomials and scalar functions are spelled in CUDA.
//!
//! Operands are names or are bracketed, and halves have been widened to `f32`.

use crate::dtype::DType::{self, *};
use crate::scalar::{Approximation, Func, Number, Packed, Scalar};
use crate::schedule::{Atomic, Condition, Tensor};
use crate::size::{Atom, Size};

/// A literal with exactly the bits of `value`.
pub fn literal(value: Scalar) -> String {
    let dtype = value.dtype().computed_as();
    let text = match (value.number(), dtype) {
        _ if dtype.is_fp8() => format!("{dtype}({:#x})", value.bits()),
        (Number::Float(float), F32) if float.is_finite() => format!("{:?}f", float as f32),
        (Number::Float(float), F64) if float.is_finite() => format!("{float:?}"),
        (Number::Float(_), F32) => {
            format!("bit_cast<f32>({:#x}u)", if value.dtype() == F32 { value } else { value.cast(F32) }.bits())
        }
        (Number::Float(_), _) => format!("bit_cast<f64>({:#x}ull)", value.bits()),
        (Number::Int(int), I32) if int > i32::MIN.into() => int.to_string(),
        (Number::Int(int), _) if int.unsigned_abs() <= i64::MAX as u128 => format!("{dtype}({int})"),
        (Number::Int(_), _) => format!("{dtype}({:#x}ull)", value.bits()),
        (Number::Bool(truth), _) => truth.to_string(),
    };
    if text.starts_with('-') { format!("({text})") } else { text }
}

/// The name of a kernel parameter.
pub fn tensor(tensor: Tensor) -> String {
    match tensor {
        Tensor::Read(slot) => format!("in{slot}"),
        Tensor::Written(slot) => format!("out{slot}"),
        Tensor::Map(number) => format!("map{number}"),
    }
}

/// The name of an atomic function.
pub fn atomic(atomic: Atomic) -> &'static str {
    match atomic {
        Atomic::Add => "atomicAdd",
        Atomic::Min => "atomicMin",
        Atomic::Max => "atomicMax",
    }
}

/// Gives the name of an atom, if it has one. Every symbol and variable does.
type Namer<'a> = dyn FnMut(&Atom) -> Option<String> + 'a;

/// A polynomial in the integer type `ty`.
pub fn polynomial(size: &Size, ty: &str, name: &mut Namer<'_>) -> String {
    size.spell(&mut |atom| name(atom).unwrap_or_else(|| derived_atom(atom, ty, name)))
}

/// An atom that is computed from two polynomials.
pub fn derived_atom(atom: &Atom, ty: &str, name: &mut Namer<'_>) -> String {
    let Some((a, b)) = atom.operands() else { return String::new() };
    let helper = match atom {
        Atom::Min(..) => "minimum",
        Atom::Max(..) => "maximum",
        Atom::Div(..) if a.is_nonnegative() => "quotient",
        Atom::Div(..) => "int_floor_div",
        _ if a.is_nonnegative() => "modulo",
        _ => "int_rem",
    };
    format!("{helper}<{ty}>({}, {})", polynomial(a, ty, name), polynomial(b, ty, name))
}

/// `statements`, once for each element of a vector.
pub fn element_loop(vector_width: u32, statements: &[String]) -> String {
    let body = statements.join("\n  ");
    format!("#pragma unroll\nfor (int element = 0; element < {vector_width}; ++element) {{\n  {body}\n}}")
}

/// `a * b + c` with one rounding.
pub fn fma(dtype: DType, args: &[String]) -> String {
    maths("fma", dtype, args)
}

/// `approximation` of `args`, by a helper of the prelude.
pub fn approximation(approximation: Approximation, args: &[String]) -> String {
    let helper = match approximation {
        Approximation::Exp => "approx_exp",
        Approximation::Div => "approx_div",
        Approximation::Tanh => "approx_tanh",
        Approximation::OffsetErf => "offset_erf",
        Approximation::NormalReciprocal => "normal_reciprocal",
        Approximation::NormalRsqrt => "normal_rsqrt",
    };
    format!("{helper}({})", args.join(", "))
}

/// `operation` on the words `args`, by a helper of `common/decode`.
pub fn packed(operation: Packed, args: &[String]) -> String {
    let args = args.join(", ");
    match operation {
        Packed::Pack(half) => format!("narrow_pair(({half}*)0, {args})"),
        Packed::Fma(half) => format!("fma_pairs({half}{{}}, {args})"),
        Packed::Spread => format!("spread_bytes({args})"),
        Packed::Insert => format!("insert_bits({args})"),
    }
}

/// A boolean formula, which is bracketed where an `&&` would otherwise bind part of it.
pub fn condition(formula: &Condition) -> String {
    match formula {
        Condition::Constant(truth) => truth.to_string(),
        Condition::Is(variable, true) => variable.to_string(),
        Condition::Is(variable, false) => format!("!{variable}"),
        Condition::And(sides) => format!("{} && {}", condition(&sides[0]), condition(&sides[1])),
        Condition::Or(sides) => format!("({} || {})", condition(&sides[0]), condition(&sides[1])),
    }
}

/// `func` of `args`, the last of which has `dtype`.
pub fn apply(func: Func, dtype: DType, args: &[String]) -> String {
    use Func::*;
    let a = &args[0];
    let b = &args[args.len() - 1];
    let widened = dtype.computed_as();
    let helper = |name: &str| format!("{name}({})", args.join(", "));
    let infix = |operator: &str| format!("{a} {operator} {b}");
    // C promotes narrow integers and assumes that signed ones never overflow, so integers are computed unsigned.
    let unsigned = if dtype.bytes() == 8 { U64 } else { U32 };
    let wrapping = |operator: &str| format!("{dtype}(({unsigned}){a} {operator} ({unsigned}){b})");
    match (func, dtype.is_float()) {
        (Cast(to), _) => cast(a, dtype, to),
        (Bitcast(to), _) if dtype.is_half() => format!("widen(bit_cast<{to}>(narrow<{dtype}>({a})))"),
        (Bitcast(to), _) => format!("widen(bit_cast<{to}>({a}))"),
        (Select, _) => format!("{a} ? {} : {b}", args[1]),
        (Eq, _) => infix("=="),
        (Ne, _) => infix("!="),
        (Lt, _) => infix("<"),
        (Le, _) => infix("<="),
        (Min, _) => helper("minimum"),
        (Max, _) => helper("maximum"),
        (Philox, _) => format!("philox({a}, {b})"),
        (Sign, _) => helper("sign"),
        (LogAddExp, _) => helper("log_add_exp"),
        (Not, _) if dtype == Bool => format!("!{a}"),
        (Not, _) => format!("~{a}"),
        (And, _) => infix("&"),
        (Or, _) => infix("|"),
        (Xor, _) => infix("^"),
        (Neg, true) => format!("-{a}"),
        (Add, true) => infix("+"),
        (Sub, true) => infix("-"),
        (Mul, true) => infix("*"),
        (Div, true) => infix("/"),
        (Abs, true) => maths("fabs", widened, args),
        (Round, true) => maths("rint", widened, args),
        (FloorDiv | Rem, true) => helper(&format!("float_{func}")),
        (_, true) => maths(func.name(), widened, args),
        (Neg, false) => format!("{dtype}(0 - ({unsigned}){a})"),
        (Abs, false) if dtype.is_signed() => format!("{a} < 0 ? {dtype}(0 - ({unsigned}){a}) : {a}"),
        (Abs, false) => a.clone(),
        (Add, false) => wrapping("+"),
        (Sub, false) => wrapping("-"),
        (Mul, false) => wrapping("*"),
        (_, false) => helper(&format!("int_{func}")),
    }
}

/// A function of the C maths library.
fn maths(name: &str, dtype: DType, args: &[String]) -> String {
    format!("{name}{}({})", if dtype == F64 { "" } else { "f" }, args.join(", "))
}

fn cast(value: &str, from: DType, to: DType) -> String {
    match (from, to) {
        _ if from.is_fp8() && from != to => {
            cast(&format!("{from}_to_f32({value})"), F32, if to.is_half() { F32 } else { to })
        }
        (I32 | U32 | I64 | U64 | F64, _) if to.is_fp8() => format!("f32_to_{to}(to_odd({value}))"),
        _ if to.is_fp8() && from != to => format!("f32_to_{to}({value})"),
        (_, Bool) => format!("{value} != 0"),
        (I8 | U8, F16 | BF16 | F32) => format!("byte_to_f32({value})"),
        (I32 | U32 | I64 | U64 | F64, F16 | BF16) => format!("round_to<{to}>(to_odd({value}))"),
        (_, F16 | BF16) => format!("round_to<{to}>({value})"),
        _ if from.computed_as() == to => value.into(),
        _ if from.is_float() && to.is_integer() => format!("saturate<{to}>({value})"),
        _ => format!("({to}){value}"),
    }
}
