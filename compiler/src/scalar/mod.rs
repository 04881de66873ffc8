//! Single values, and the functions that map and reduce them.

mod approximation;
mod arithmetic;
mod body;
mod branchless;
mod func;
mod philox;
mod value;
mod variable;

pub use approximation::Approximation;
pub(crate) use arithmetic::Arithmetic;
pub use body::{Body, Expr, Load, Packed, Store, Value, ValueId};
pub use func::{Func, Reducer};
pub(crate) use philox::philox;
pub use value::{Number, Scalar};
pub use variable::Variable;
