//! Activations. None gives an infinity or a NaN where its value is finite.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::error::Error;
use crate::graph::op::operations;
use crate::graph::{Operand, Tensor};

/// The constants under which SELU keeps a mean of 0 and a variance of 1.
const SELU_ALPHA: f64 = 1.673_263_242_354_377_2;
const SELU_SCALE: f64 = 1.050_700_987_355_480_5;

operations! {
    impl Tensor {
        /// `x` where it is positive or NaN, and otherwise 0.
        Relu: pub fn relu(x: Tensor<'g>) {
            // Not `maximum`, whose gradient at 0 is a half.
            Ok(x.le(0).select(0, x))
        }

        /// `x` where it is positive, and otherwise `slope * x`. With a tensor for `slope` this is PReLU.
        LeakyRelu: pub fn leaky_relu(x: Tensor<'g>, slope: Operand<'g> = 0.01) {
            // A number would be rounded to fit a half.
            let wide = if let Operand::Number(_) = slope { x.cast(x.dtype().computed_as()) } else { x };
            Ok(wide.gt(0).select(wide, wide * slope).cast(x.dtype()))
        }

        /// `x` where it is positive, and otherwise `alpha * (exp(x) - 1)`.
        Elu: pub fn elu(x: Tensor<'g>, alpha: f64 = 1.0) { x.widely("elu", |x| x.gt(0).select(x, x.expm1() * alpha)) }

        /// `1.0507 * elu(x, 1.6733)`, to full precision.
        Selu: pub fn selu(x: Tensor<'g>) { x.widely("selu", |x| x.elu(SELU_ALPHA) * SELU_SCALE) }

        /// `x` where it is positive, and otherwise `alpha * (exp(x / alpha) - 1)`.
        Celu: pub fn celu(x: Tensor<'g>, alpha: f64 = 1.0) {
            if alpha == 0.0 {
                return Err(Error::new("celu cannot have an alpha of 0").help("`relu` is its limit"));
            }
            x.widely("celu", |x| x.gt(0).select(x, (x / alpha).expm1() * alpha))
        }

        /// `x / 6 + 1 / 2`, held between 0 and 1.
        Hardsigmoid: pub fn hardsigmoid(x: Tensor<'g>) {
            x.widely("hardsigmoid", |x| x.ge(3).select(1, (x + 3).relu() / 6))
        }

        /// `x * hardsigmoid(x)`.
        Hardswish: pub fn hardswish(x: Tensor<'g>) { x.widely("hardswish", |x| x * x.hardsigmoid()) }

        /// `x / (1 + abs(x))`.
        Softsign: pub fn softsign(x: Tensor<'g>) { x.widely("softsign", |x| x / (x.abs() + 1)) }

        /// `x * tanh(softplus(x))`.
        Mish: pub fn mish(x: Tensor<'g>) { x.widely("mish", |x| x * x.softplus().tanh()) }

        /// `log(sigmoid(x))`.
        LogSigmoid: pub fn log_sigmoid(x: Tensor<'g>) { x.widely("log_sigmoid", |x| -(-x).softplus()) }

        /// `1 / (1 + exp(-x))`.
        Sigmoid: pub fn sigmoid(x: Tensor<'g>) {
            x.widely("sigmoid", |x| (1.0 / ((-x).exp() + 1.0)).own_gradient([x], |dy, y| [dy * (y * (1.0 - y))]))
        }

        /// `x * sigmoid(x)`.
        Silu: pub fn silu(x: Tensor<'g>) { x.widely("silu", |x| gated(x, -x, |slope| slope)) }

        /// `log(1 + exp(x))`.
        Softplus: pub fn softplus(x: Tensor<'g>) {
            x.widely("softplus", |x| {
                (x.maximum(0.0) + (-x.abs()).exp().log1p()).own_gradient([x], |dy, _| [dy * x.sigmoid()])
            })
        }

        /// `x` times the normal distribution function of `x`.
        Gelu: pub fn gelu(x: Tensor<'g>) { x.widely("gelu", |x| x * 0.5 * ((x * FRAC_1_SQRT_2).erf() + 1.0)) }

        /// GELU's approximation `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))`.
        GeluTanh: pub fn gelu_tanh(x: Tensor<'g>) {
            // (1 + tanh(u)) / 2 is 1 / (1 + exp(-2 u)), which is cheaper.
            let slope = -2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
            x.widely("gelu_tanh", |x| {
                let cubic = 0.044715 * slope;
                gated(x, x * (x * x * cubic + slope), |outer| outer * x * x * (-3.0 * cubic) - outer * slope)
            })
        }
    }
}

/// `x * sigmoid(-closing)`, where `chain` multiplies by the derivative of `-closing` by `x`.
fn gated<'g>(x: Tensor<'g>, closing: Tensor<'g>, chain: impl FnOnce(Tensor<'g>) -> Tensor<'g>) -> Tensor<'g> {
    (x / (closing.exp() + 1.0)).own_gradient([x], |dy, _| {
        let gate = (-closing).sigmoid();
        [dy * (gate + chain(gate * (1.0 - gate) * x))]
    })
}
