//! A reducer as a template sees it: an associative function and its identity.

use crate::dtype::DType;
use crate::scalar::{Expr, Reducer, Scalar, Variable};
use crate::schedule::{Builder, Slot, parameters};

parameters! {
    /// What `common/monoid` declares as `combine` and `identity`.
    pub struct Monoid => {
        /// Sets `combined` to the combination of `a` and `b`.
        combine: Slot,
        identity: Scalar,
    }
}

impl Monoid {
    pub fn new(builder: &mut Builder<'_>, reducer: Reducer, dtype: DType) -> Monoid {
        let operands = ["a", "b"].map(|name| builder.variable(Variable::new(name), dtype));
        let combined = builder.lowering.body.add(Expr::Apply(reducer.func(), operands.into()), dtype);
        Monoid {
            combine: Slot::new(1).assign(Variable::new("combined"), combined),
            // The identity of a sum is -0, because adding +0 would turn a -0 into +0.
            identity: if reducer == Reducer::Sum { Scalar::new(dtype, -0.0) } else { reducer.identity(dtype) },
        }
    }
}
