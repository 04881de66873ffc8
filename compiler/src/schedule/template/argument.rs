//! The values that a template's variables can have, and the macro that declares a struct of them.

use std::sync::Arc;

use super::{Condition, Slot};
use crate::dtype::DType;
use crate::scalar::{Scalar, Variable};
use crate::schedule::Kernel;
use crate::size::Size;

/// The fields of a struct of parameters, by name.
pub type Arguments = Vec<(&'static str, Argument)>;

/// The value of one of a template's variables.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Argument {
    /// Nothing, which a template tests as false.
    Absent,
    /// A number, which the template may test and compute with.
    Number(i64),
    /// A condition that is decided at compile time.
    Flag(bool),
    /// A constant, as a literal with exactly its bits.
    Literal(Scalar),
    /// A dtype, by its name in the prelude.
    DType(DType),
    /// A polynomial, as an expression of the `index` type in the kernel's symbols and the skeleton's variables.
    Size(Size),
    /// A position in a tensor, which is spelled as a size is.
    Position(Position),
    /// One of the kernel's parameters.
    Tensor(Tensor),
    /// A variable that the template declares, by its name.
    Variable(Variable),
    /// A condition that is decided at run time, as an expression.
    Condition(Condition),
    /// One of CUDA's atomic functions, by its name.
    Atomic(Atomic),
    /// Statements.
    Slot(Box<Slot>),
    /// A whole kernel, as the pieces of a lambda: its `ownership` comment, `parameters`, `sizes` and `body`.
    Kernel(Arc<Kernel>),
    /// Source text: the user's, for a unit of its own, or what the emitter has written.
    Text(String),
    /// Several arguments, to loop over.
    List(Vec<Argument>),
    /// Several arguments, by name.
    Record(Arguments),
}

/// A position in a tensor. Unlike a size, it may be turned from a constant into a kernel parameter, so a template must
/// not need its value at compile time.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Position(pub Size);

/// A kernel parameter through which a template reaches memory by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tensor {
    /// The pointer to the read tensor at this position.
    Read(usize),
    /// The pointer to the written tensor at this position.
    Written(usize),
    /// The [`TensorMap`](super::TensorMap) at this position.
    Map(usize),
}

/// An atomic read-modify-write that the hardware has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Atomic {
    /// `atomicAdd`.
    Add,
    /// `atomicMin`.
    Min,
    /// `atomicMax`.
    Max,
}

/// CUDA that the user wrote, which is the only text that the scheduler ever gives a template.
pub struct UserSource(pub String);

macro_rules! conversions {
    ($($from:ty => $convert:expr),* $(,)?) => {$(
        impl From<$from> for Argument {
            fn from(value: $from) -> Argument {
                $convert(value)
            }
        }
    )*};
}
conversions! {
    i64 => Argument::Number,
    u32 => |number: u32| Argument::Number(number.into()),
    usize => |number: usize| Argument::Number(number as i64),
    bool => Argument::Flag,
    Scalar => Argument::Literal,
    DType => Argument::DType,
    Size => Argument::Size,
    Position => Argument::Position,
    Tensor => Argument::Tensor,
    Variable => Argument::Variable,
    Condition => Argument::Condition,
    Atomic => Argument::Atomic,
    UserSource => |source: UserSource| Argument::Text(source.0),
    Arc<Kernel> => Argument::Kernel,
    Slot => |slot| Argument::Slot(Box::new(slot)),
}

impl<T: Into<Argument>> From<Option<T>> for Argument {
    fn from(value: Option<T>) -> Argument {
        value.map_or(Argument::Absent, Into::into)
    }
}

impl<T: Into<Argument>> From<Vec<T>> for Argument {
    fn from(items: Vec<T>) -> Argument {
        Argument::List(items.into_iter().map(Into::into).collect())
    }
}

/// Declares structs whose fields are a template's variables. One that is not `for` a template is a record within another.
macro_rules! parameters {
    ($(
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident $(for $template:expr)? => {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $ty:ty,)*
        }
    )*) => {$(
        $(#[$attribute])*
        $visibility struct $name {
            $($(#[$field_attribute])* $field_visibility $field: $ty,)*
        }

        impl From<$name> for $crate::schedule::Arguments {
            fn from($name { $($field,)* }: $name) -> Self {
                vec![$((stringify!($field), $field.into()),)*]
            }
        }

        impl From<$name> for $crate::schedule::Argument {
            fn from(parameters: $name) -> Self {
                Self::Record(parameters.into())
            }
        }

        $(impl $crate::schedule::Parameters for $name {
            fn template(&self) -> $crate::schedule::Template {
                $template
            }
        })?
    )*};
}
pub(crate) use parameters;
