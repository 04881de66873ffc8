//! The arithmetic of one thread of a kernel, as expressions that share their common parts.

use std::ops::Index;

use indexmap::IndexSet;

use super::{Approximation, Func, Reducer, Scalar, Variable};
use crate::dtype::DType;
use crate::fault::Claim;
use crate::id::id;
use crate::size::{Size, Var};

id! {
    /// A value of a [`Body`].
    ValueId
}

/// Variables from here on are values found at run time. Those below belong to the kernel's skeleton.
const FIRST_DATA_VAR: usize = 1 << 16;

impl ValueId {
    /// The variable that stands for this value in index arithmetic.
    pub fn as_var(self) -> Var {
        Var::new(FIRST_DATA_VAR + self.index())
    }

    /// The value that `var` stands for, unless it is one of the skeleton's.
    pub fn from_var(var: Var) -> Option<ValueId> {
        var.index().checked_sub(FIRST_DATA_VAR).map(ValueId::new)
    }
}

/// One scalar expression. There is no control flow: whatever must not always happen has a guard.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Expr {
    /// A constant.
    Const(Scalar),
    /// The value of a polynomial.
    Index(Size),
    /// Whether a polynomial is at least 0.
    NonNegative(Size),
    /// An element of a tensor in memory.
    Load(Load),
    /// A function of other values. Arithmetic on halves is done in `f32`, and only a cast rounds it.
    Apply(Func, Vec<ValueId>),
    /// A function of `f32` values, by an approximate intrinsic that is good enough here.
    Approximate(Approximation, Vec<ValueId>),
    /// A `U32` that holds a pair of halves, or is on the way to one.
    Packed(Packed, Vec<ValueId>),
    /// `a * b + c` with one rounding.
    Fma([ValueId; 3]),
    /// An index from the user's data, made non-negative. One out of range gives -1, and a fault where the guard holds.
    Checked {
        /// The index as given.
        index: ValueId,
        /// The size of the axis.
        size: Size,
        /// Whether the index is used.
        guard: Option<ValueId>,
        /// The operation to blame.
        origin: Size,
    },
    /// A value that is passed on, after a fault is reported if `position` is at least 0.
    Asserted {
        /// The value.
        value: ValueId,
        /// Where the claim fails, or a negative number.
        position: ValueId,
        /// What is claimed.
        claim: Claim,
        /// The operation to blame.
        origin: Size,
    },
    /// A value combined over all the columns of a row.
    Reduce(Reducer, ValueId),
    /// A variable of the template's, such as this thread's element of a matmul's accumulator.
    Variable(Variable),
}

/// An instruction that works on both halves of a word at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Packed {
    /// Two values, rounded to this half.
    Pack(DType),
    /// `a * b + c` of pairs of this half, with one rounding.
    Fma(DType),
    /// The bits of two integers of 8 bits, 16 apart.
    Spread,
    /// `a & b | c`.
    Insert,
}

/// A read of one element, which gives 0 and touches nothing where its guard fails.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Load {
    /// Which of the kernel's read tensors.
    pub slot: usize,
    /// The element's position in it.
    pub offset: Size,
    /// Whether to read.
    pub guard: Option<ValueId>,
}

/// A write of one element.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Store {
    /// Which of the kernel's written tensors.
    pub slot: usize,
    /// The element's position in it.
    pub offset: Size,
    /// What to write.
    pub value: ValueId,
}

/// An expression and its type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    /// The expression.
    pub expr: Expr,
    /// Its type.
    pub dtype: DType,
}

impl Expr {
    /// The polynomials in the expression.
    pub fn sizes(&self) -> Vec<&Size> {
        match self {
            Expr::Index(size) | Expr::NonNegative(size) | Expr::Load(Load { offset: size, .. }) => vec![size],
            Expr::Checked { size, origin, .. } => vec![size, origin],
            Expr::Asserted { origin, .. } => vec![origin],
            _ => Vec::new(),
        }
    }

    /// Whether it can fail the run.
    pub fn is_check(&self) -> bool {
        matches!(self, Expr::Checked { .. } | Expr::Asserted { .. })
    }

    /// The values that the expression uses, in its polynomials too.
    pub fn operands(&self) -> Vec<ValueId> {
        let mut operands = match self {
            Expr::Const(_) | Expr::Index(_) | Expr::NonNegative(_) | Expr::Variable(_) => Vec::new(),
            Expr::Load(load) => load.guard.into_iter().collect(),
            Expr::Apply(_, args) | Expr::Approximate(_, args) | Expr::Packed(_, args) => args.clone(),
            Expr::Fma(args) => args.to_vec(),
            Expr::Checked { index, guard, .. } => guard.iter().chain([index]).copied().collect(),
            Expr::Asserted { value, position, .. } => vec![*value, *position],
            Expr::Reduce(_, value) => vec![*value],
        };
        operands.extend(self.sizes().into_iter().flat_map(Size::vars).filter_map(ValueId::from_var));
        operands
    }
}

/// Values, each after its operands and none twice.
#[derive(Clone, Debug, Default, Eq)]
pub struct Body(IndexSet<Value>);

impl Body {
    /// `value` before it is rounded to a half, for a use that rounds it so anyway.
    pub fn before_rounding(&self, value: ValueId) -> ValueId {
        match &self[value].expr {
            Expr::Apply(Func::Cast(to), from) if to.is_half() && self[from[0]].dtype.computed_as() == DType::F32 => {
                from[0]
            }
            _ => value,
        }
    }

    /// The value of `expr`.
    pub fn add(&mut self, expr: Expr, dtype: DType) -> ValueId {
        ValueId::new(self.0.insert_full(Value { expr, dtype }).0)
    }

    /// Whether `expr` is one of the values.
    pub fn contains(&self, expr: Expr, dtype: DType) -> bool {
        self.0.contains(&Value { expr, dtype })
    }

    /// The values in order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (ValueId, &Value)> {
        self.0.iter().enumerate().map(|(at, value)| (ValueId::new(at), value))
    }

    /// The loads in order.
    pub fn loads(&self) -> impl Iterator<Item = (&Load, DType)> {
        self.0.iter().filter_map(|value| match &value.expr {
            Expr::Load(load) => Some((load, value.dtype)),
            _ => None,
        })
    }

    /// The same values with `change` applied to every polynomial. It must keep different polynomials different.
    pub fn map_sizes(&self, change: impl Fn(&Size) -> Size) -> Body {
        let changed = |value: &Value| {
            let mut value = value.clone();
            if let Expr::Index(size) | Expr::NonNegative(size) | Expr::Load(Load { offset: size, .. }) = &mut value.expr
            {
                *size = change(size);
            }
            value
        };
        Body(self.0.iter().map(changed).collect())
    }

    /// Computes something for each value from the value and from what was computed for its operands.
    pub fn fold<T: Copy>(&self, mut step: impl FnMut(&Value, &mut dyn Iterator<Item = T>) -> T) -> Vec<T> {
        let mut results: Vec<T> = Vec::with_capacity(self.0.len());
        for value in &self.0 {
            let result = step(value, &mut value.expr.operands().into_iter().map(|operand| results[operand.index()]));
            results.push(result);
        }
        results
    }
}

// A set's own equality ignores order, but values refer to each other by position.
impl PartialEq for Body {
    fn eq(&self, other: &Body) -> bool {
        self.0.as_slice() == other.0.as_slice()
    }
}

impl std::hash::Hash for Body {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.as_slice().hash(state);
    }
}

impl Index<ValueId> for Body {
    type Output = Value;

    fn index(&self, id: ValueId) -> &Value {
        &self.0[id.index()]
    }
}
