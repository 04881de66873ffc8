//! The operations that Rust spells as operators.

use std::iter::{Product, Sum};
use std::ops;

use crate::error::Error;
use crate::graph::expand::map;
use crate::graph::op::operations;
use crate::graph::{Dim, Graph, Operand, Tensor};
use crate::scalar::Func;

operations! {
    impl Graph {
        /// `x + y`. Integers wrap in their own width.
        Add: fn plus(_, x: Operand<'g>, y: Operand<'g>) { map(Func::Add, [x, y]) }

        /// `x - y`.
        Sub: fn minus(_, x: Operand<'g>, y: Operand<'g>) { map(Func::Sub, [x, y]) }

        /// `x * y`.
        Mul: fn times(_, x: Operand<'g>, y: Operand<'g>) { map(Func::Mul, [x, y]) }

        /// `x / y`, for floats.
        Div: fn over(_, x: Operand<'g>, y: Operand<'g>) {
            let quotient = map(Func::Div, [x, y])?;
            if quotient.dtype().is_integer() {
                let error = Error::new(format!("`/` needs floats, but was given {quotient:?}"));
                return Err(error.help("use `floor_div` or `trunc_div`, or `cast` to F32 first"));
            }
            Ok(quotient)
        }

        /// `x % y`, which has the sign of `y` as in NumPy. An integer `y` of 0 gives 0.
        Rem: fn modulo(_, x: Operand<'g>, y: Operand<'g>) { map(Func::Rem, [x, y]) }

        /// `-x`.
        Neg: fn negative(_, x: Tensor<'g>) { map(Func::Neg, [x]) }

        /// `!x`: logical on `Bool`, bitwise on integers.
        Not: fn invert(_, x: Tensor<'g>) { map(Func::Not, [x]) }

        /// `x & y`: logical on `Bool`, bitwise on integers.
        And: fn and(_, x: Operand<'g>, y: Operand<'g>) { map(Func::And, [x, y]) }

        /// `x | y`: logical on `Bool`, bitwise on integers.
        Or: fn or(_, x: Operand<'g>, y: Operand<'g>) { map(Func::Or, [x, y]) }

        /// `x ^ y`: logical on `Bool`, bitwise on integers.
        Xor: fn xor(_, x: Operand<'g>, y: Operand<'g>) { map(Func::Xor, [x, y]) }

        /// `x << y`. A count that is negative or at least the width gives 0.
        Shl: fn shift_left(_, x: Operand<'g>, y: Operand<'g>) { map(Func::Shl, [x, y]) }

        /// `x >> y`, which keeps the sign. A count that is negative or at least the width gives 0 or -1.
        Shr: fn shift_right(_, x: Operand<'g>, y: Operand<'g>) { map(Func::Shr, [x, y]) }
    }
}

/// Only one float type and one integer type may stand on the left: with more, `(2.0 * x).exp()` would not compile.
macro_rules! binary {
    ($($operator:ident $method:ident, $assign:ident $assign_method:ident => $op:ident;)*) => {$(
        impl<'g, T: Into<Operand<'g>>> ops::$operator<T> for Tensor<'g> {
            type Output = Tensor<'g>;

            #[track_caller]
            fn $method(self, other: T) -> Tensor<'g> {
                self.graph.$op(self, other)
            }
        }

        impl<'g, T: Into<Operand<'g>>> ops::$assign<T> for Tensor<'g> {
            #[track_caller]
            fn $assign_method(&mut self, other: T) {
                *self = self.graph.$op(*self, other);
            }
        }

        binary!(@left $operator $method $op: f64, i64);
    )*};
    (@left $operator:ident $method:ident $op:ident: $($number:ty),*) => {$(
        impl<'g> ops::$operator<Tensor<'g>> for $number {
            type Output = Tensor<'g>;

            #[track_caller]
            fn $method(self, other: Tensor<'g>) -> Tensor<'g> {
                other.graph.$op(self, other)
            }
        }
    )*};
}
binary! {
    Add add, AddAssign add_assign => plus;
    Sub sub, SubAssign sub_assign => minus;
    Mul mul, MulAssign mul_assign => times;
    Div div, DivAssign div_assign => over;
    Rem rem, RemAssign rem_assign => modulo;
    BitAnd bitand, BitAndAssign bitand_assign => and;
    BitOr bitor, BitOrAssign bitor_assign => or;
    BitXor bitxor, BitXorAssign bitxor_assign => xor;
    Shl shl, ShlAssign shl_assign => shift_left;
    Shr shr, ShrAssign shr_assign => shift_right;
}

/// A size takes the dtype of the tensor that it meets, as a number does.
macro_rules! with_size {
    ($($operator:ident $method:ident, $assign:ident $assign_method:ident;)*) => {$(
        impl<'g> ops::$operator<Dim<'g>> for Tensor<'g> {
            type Output = Tensor<'g>;

            #[track_caller]
            fn $method(self, size: Dim<'g>) -> Tensor<'g> {
                ops::$operator::$method(self, self.graph.size_value(self.dtype(), size))
            }
        }

        impl<'g> ops::$assign<Dim<'g>> for Tensor<'g> {
            #[track_caller]
            fn $assign_method(&mut self, size: Dim<'g>) {
                *self = ops::$operator::$method(*self, size);
            }
        }
    )*};
}

with_size! {
    Add add, AddAssign add_assign;
    Sub sub, SubAssign sub_assign;
    Mul mul, MulAssign mul_assign;
    Div div, DivAssign div_assign;
    Rem rem, RemAssign rem_assign;
}

/// With no tensors there is no graph either, so the result is one that no graph accepts.
#[track_caller]
fn combined<'g>(mut tensors: impl Iterator<Item = Tensor<'g>>, func: Func) -> Tensor<'g> {
    thread_local!(static NOWHERE: &'static Graph = Box::leak(Box::default()));
    let Some(mut total) = tensors.next() else { return NOWHERE.with(|graph| graph.placeholder()) };
    for tensor in tensors {
        total = if func == Func::Add { total + tensor } else { total * tensor };
    }
    total
}

impl<'g> Sum for Tensor<'g> {
    #[track_caller]
    fn sum<I: Iterator<Item = Tensor<'g>>>(tensors: I) -> Tensor<'g> {
        combined(tensors, Func::Add)
    }
}

impl<'g> Product for Tensor<'g> {
    #[track_caller]
    fn product<I: Iterator<Item = Tensor<'g>>>(tensors: I) -> Tensor<'g> {
        combined(tensors, Func::Mul)
    }
}

impl<'g> ops::Neg for Tensor<'g> {
    type Output = Tensor<'g>;

    #[track_caller]
    fn neg(self) -> Tensor<'g> {
        self.graph.negative(self)
    }
}

impl<'g> ops::Not for Tensor<'g> {
    type Output = Tensor<'g>;

    #[track_caller]
    fn not(self) -> Tensor<'g> {
        self.graph.invert(self)
    }
}
