"""Every operation. `UPDATE_DOCS=1 cargo test -p xtask --test python_operations` generates this from their table."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from . import graph

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from .dtype import DTypeLike
    from .tensor import Operand, SizeLike, Tensor

__all__ = [  # noqa: RUF022
    "abs", "acos", "acosh", "adam", "adam_w", "adaptive_avg_pool", "adaptive_max_pool", "add", "all", "all_gather",
    "all_reduce", "all_to_all", "and_", "angle", "any", "arange", "arange_to", "argmax", "argmin", "argsort", "asin",
    "asinh", "associative_scan_", "at", "atan", "atan2", "atanh", "attention", "attention_dropout",
    "attention_with_logsumexp", "avg_pool", "batch_norm", "batch_norm_training", "bernoulli", "bessel_i0", "bessel_i0e",
    "bessel_i1", "bessel_i1e", "bessel_j0", "bessel_j1", "bessel_k0", "bessel_k0e", "bessel_k1", "bessel_k1e",
    "bessel_y0", "bessel_y1", "binary_cross_entropy_with_logits", "bincount", "bitcast", "broadcast_from",
    "broadcast_to", "carry", "cast", "categorical", "ceil", "celu", "check_finite", "cholesky", "cholesky_solve",
    "chunk", "clip", "collect", "combined", "complex", "compress", "concat", "cond_", "conj", "constant", "conv",
    "conv_transpose", "copysign", "cos", "cosh", "cotangent", "cross_entropy", "cummax", "cummin", "cumprod", "cumsum",
    "custom", "det", "diag", "diag_embed", "diagonal", "digamma", "div", "dropout", "each", "eigh", "eigvalsh",
    "einsum", "elu", "embedding", "eq", "erf", "erfc", "erfinv", "exp", "exp2", "expect_shape", "expm1", "eye", "fft",
    "fftfreq", "flatten", "flip", "floor", "floor_div", "fmod", "formula", "full", "gamma", "gather", "ge", "gelu",
    "gelu_tanh", "grad", "group_norm", "gt", "hardsigmoid", "hardswish", "histogram", "history", "huber_loss", "hypot",
    "ifft", "imag", "input", "instance_norm", "integers", "interpolate", "inverse", "irfft", "isfinite", "isinf",
    "isnan", "iteration", "jacobian", "jvp", "kl_div", "l1_loss", "last", "layer_norm", "le", "leaky_relu", "lgamma",
    "linear", "linspace", "log", "log10", "log1p", "log2", "log_sigmoid", "log_softmax", "logaddexp", "logdet",
    "logsumexp", "loop", "lstsq", "lt", "lu", "matmul", "matrix_exp", "max", "max_pool", "maximum", "mean", "measure",
    "median", "min", "minimum", "mish", "mse_loss", "mul", "narrow", "ne", "neg", "next", "nll_loss", "nonzero", "norm",
    "normal", "not_", "one_hot", "ones", "or_", "pad", "pad_edge", "pad_reflect", "pad_symmetric", "pad_wrap", "pair",
    "permute", "pinv", "polar", "pow", "print", "prod", "qr", "quantile", "rank", "read_slice", "real", "reciprocal",
    "recomputed_from", "reduce_scatter", "relu", "rem", "repeat", "repeat_by", "reshape", "resize", "rfft", "rms_norm",
    "rms_prop", "roll", "round", "rsqrt", "scatter", "scatter_along_axis", "searchsorted", "seed", "segment_sum",
    "selu", "sgd", "shard", "shift_ranks", "shl", "shr", "sigmoid", "sign", "signbit", "silu", "sin", "sinh",
    "size_value", "slice", "slogdet", "softmax", "softplus", "softsign", "solve", "solve_triangular", "sort", "split",
    "sqrt", "square", "squeeze", "stack", "std", "stop_gradient", "sub", "sum", "svd", "svdvals", "take",
    "take_along_axis", "tan", "tanh", "tile", "top_k", "trace", "transpose", "tril", "triu", "trunc", "trunc_div",
    "uniform", "unique", "unsqueeze", "update", "var", "variable", "vjp", "vmap_", "weight", "where", "while_",
    "with_gradient", "write_slice", "xor", "zeros",
]


def input(
    name: str, dtype: DTypeLike, shape: Sequence[SizeLike], default: str | None = None, range: Any = None,
) -> Tensor:
    """A tensor that comes with each run, unless it has a `default`. Random data for it is drawn from `range`, such as
    `(0, 10)`."""
    return graph.apply("Input", name=name, dtype=dtype, shape=shape, default=default, range=range)[0]


def variable(
    name: str, dtype: DTypeLike, shape: Sequence[SizeLike], init: str | None = None, range: Any = None,
) -> Tensor:
    """A tensor that stays on the device between runs, which may update it. It starts as `init` unless a value is
    supplied."""
    return graph.apply("Variable", name=name, dtype=dtype, shape=shape, init=init, range=range)[0]


def weight(
    name: str, dtype: DTypeLike, shape: Sequence[SizeLike], init: str | None = None, range: Any = None,
) -> Tensor:
    """A tensor that is bound once and never changes. It is `init` unless a value is supplied."""
    return graph.apply("Weight", name=name, dtype=dtype, shape=shape, init=init, range=range)[0]


def update(variable: Tensor, value: Tensor) -> None:
    """Gives `variable` a new value at the end of each run, after every read of the old one. It has no result."""
    graph.apply("Update", variable=variable, value=value)


def zeros(dtype: DTypeLike, shape: Sequence[SizeLike]) -> Tensor:
    """All 0."""
    return graph.apply("Zeros", dtype=dtype, shape=shape)[0]


def ones(dtype: DTypeLike, shape: Sequence[SizeLike]) -> Tensor:
    """All 1."""
    return graph.apply("Ones", dtype=dtype, shape=shape)[0]


def full(dtype: DTypeLike, shape: Sequence[SizeLike], value: float) -> Tensor:
    """`value` everywhere."""
    return graph.apply("Full", dtype=dtype, shape=shape, value=value)[0]


def constant(values: Any, dtype: DTypeLike | None = None, shape: Sequence[SizeLike] | None = None) -> Tensor:
    """A few elements, as a number, as nested lists, or as a flat list with a `shape`. Without a `dtype` they are `F32`,
    `I64` or `Bool`. A string such as `"0x7fc00001"` gives an element's bits. A complex number is two in a row."""
    return graph.apply("Constant", values=values, dtype=dtype, shape=shape)[0]


def arange(stop: SizeLike, start: SizeLike = 0, step: int = 1) -> Tensor:
    """The `I64` integers from `start` up to but not including `stop`, `step` apart."""
    return graph.apply("Arange", stop=stop, start=start, step=step)[0]


def linspace(dtype: DTypeLike, start: float, stop: float, count: SizeLike) -> Tensor:
    """`count` floats, evenly spread from `start` to exactly `stop`. A single one is `start`."""
    return graph.apply("Linspace", dtype=dtype, start=start, stop=stop, count=count)[0]


def size_value(dtype: DTypeLike, size: SizeLike) -> Tensor:
    """A size as a scalar."""
    return graph.apply("SizeValue", dtype=dtype, size=size)[0]


def add(x: Operand, y: Operand) -> Tensor:
    """`x + y`. Integers wrap in their own width."""
    return graph.apply("Add", x=x, y=y)[0]


def sub(x: Operand, y: Operand) -> Tensor:
    """`x - y`."""
    return graph.apply("Sub", x=x, y=y)[0]


def mul(x: Operand, y: Operand) -> Tensor:
    """`x * y`."""
    return graph.apply("Mul", x=x, y=y)[0]


def div(x: Operand, y: Operand) -> Tensor:
    """`x / y`, for floats."""
    return graph.apply("Div", x=x, y=y)[0]


def rem(x: Operand, y: Operand) -> Tensor:
    """`x % y`, which has the sign of `y` as in NumPy. An integer `y` of 0 gives 0."""
    return graph.apply("Rem", x=x, y=y)[0]


def neg(x: Tensor) -> Tensor:
    """`-x`."""
    return graph.apply("Neg", x=x)[0]


def not_(x: Tensor) -> Tensor:
    """`!x`: logical on `Bool`, bitwise on integers."""
    return graph.apply("Not", x=x)[0]


def and_(x: Operand, y: Operand) -> Tensor:
    """`x & y`: logical on `Bool`, bitwise on integers."""
    return graph.apply("And", x=x, y=y)[0]


def or_(x: Operand, y: Operand) -> Tensor:
    """`x | y`: logical on `Bool`, bitwise on integers."""
    return graph.apply("Or", x=x, y=y)[0]


def xor(x: Operand, y: Operand) -> Tensor:
    """`x ^ y`: logical on `Bool`, bitwise on integers."""
    return graph.apply("Xor", x=x, y=y)[0]


def shl(x: Operand, y: Operand) -> Tensor:
    """`x << y`. A count that is negative or at least the width gives 0."""
    return graph.apply("Shl", x=x, y=y)[0]


def shr(x: Operand, y: Operand) -> Tensor:
    """`x >> y`, which keeps the sign. A count that is negative or at least the width gives 0 or -1."""
    return graph.apply("Shr", x=x, y=y)[0]


def abs(x: Tensor) -> Tensor:
    """The absolute value."""
    return graph.apply("Abs", x=x)[0]


def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1, and NaN for NaN."""
    return graph.apply("Sign", x=x)[0]


def sqrt(x: Tensor) -> Tensor:
    """The square root."""
    return graph.apply("Sqrt", x=x)[0]


def rsqrt(x: Tensor) -> Tensor:
    """`1 / sqrt(x)`."""
    return graph.apply("Rsqrt", x=x)[0]


def exp(x: Tensor) -> Tensor:
    """e to the power `x`."""
    return graph.apply("Exp", x=x)[0]


def exp2(x: Tensor) -> Tensor:
    """2 to the power `x`."""
    return graph.apply("Exp2", x=x)[0]


def expm1(x: Tensor) -> Tensor:
    """`exp(x) - 1`, accurate near 0."""
    return graph.apply("Expm1", x=x)[0]


def log(x: Tensor) -> Tensor:
    """The natural logarithm."""
    return graph.apply("Log", x=x)[0]


def log2(x: Tensor) -> Tensor:
    """The logarithm to base 2."""
    return graph.apply("Log2", x=x)[0]


def log10(x: Tensor) -> Tensor:
    """The logarithm to base 10."""
    return graph.apply("Log10", x=x)[0]


def log1p(x: Tensor) -> Tensor:
    """`log(1 + x)`, accurate near 0."""
    return graph.apply("Log1p", x=x)[0]


def sin(x: Tensor) -> Tensor:
    """The sine."""
    return graph.apply("Sin", x=x)[0]


def cos(x: Tensor) -> Tensor:
    """The cosine."""
    return graph.apply("Cos", x=x)[0]


def tan(x: Tensor) -> Tensor:
    """The tangent."""
    return graph.apply("Tan", x=x)[0]


def asin(x: Tensor) -> Tensor:
    """The inverse sine."""
    return graph.apply("Asin", x=x)[0]


def acos(x: Tensor) -> Tensor:
    """The inverse cosine."""
    return graph.apply("Acos", x=x)[0]


def atan(x: Tensor) -> Tensor:
    """The inverse tangent."""
    return graph.apply("Atan", x=x)[0]


def sinh(x: Tensor) -> Tensor:
    """The hyperbolic sine."""
    return graph.apply("Sinh", x=x)[0]


def cosh(x: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    return graph.apply("Cosh", x=x)[0]


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return graph.apply("Tanh", x=x)[0]


def asinh(x: Tensor) -> Tensor:
    """The inverse hyperbolic sine."""
    return graph.apply("Asinh", x=x)[0]


def acosh(x: Tensor) -> Tensor:
    """The inverse hyperbolic cosine."""
    return graph.apply("Acosh", x=x)[0]


def atanh(x: Tensor) -> Tensor:
    """The inverse hyperbolic tangent."""
    return graph.apply("Atanh", x=x)[0]


def erf(x: Tensor) -> Tensor:
    """The error function."""
    return graph.apply("Erf", x=x)[0]


def erfc(x: Tensor) -> Tensor:
    """`1 - erf(x)`, accurate for large `x`."""
    return graph.apply("Erfc", x=x)[0]


def floor(x: Tensor) -> Tensor:
    """Rounds down."""
    return graph.apply("Floor", x=x)[0]


def ceil(x: Tensor) -> Tensor:
    """Rounds up."""
    return graph.apply("Ceil", x=x)[0]


def round(x: Tensor) -> Tensor:
    """Rounds to the nearest integer, ties to even."""
    return graph.apply("Round", x=x)[0]


def trunc(x: Tensor) -> Tensor:
    """Rounds towards 0."""
    return graph.apply("Trunc", x=x)[0]


def pow(x: Operand, y: Operand) -> Tensor:
    """`x` to the power `y`. An integer to a negative power is 0, unless it is 1 or -1."""
    return graph.apply("Pow", x=x, y=y)[0]


def floor_div(x: Operand, y: Operand) -> Tensor:
    """The quotient, rounded down. An integer divided by 0 gives 0."""
    return graph.apply("FloorDiv", x=x, y=y)[0]


def fmod(x: Operand, y: Operand) -> Tensor:
    """The remainder with the sign of `x`, as in C."""
    return graph.apply("Fmod", x=x, y=y)[0]


def atan2(x: Operand, y: Operand) -> Tensor:
    """The angle whose tangent is `x / y`, in the quadrant of their signs."""
    return graph.apply("Atan2", x=x, y=y)[0]


def minimum(x: Operand, y: Operand) -> Tensor:
    """The lesser, or NaN if either is."""
    return graph.apply("Minimum", x=x, y=y)[0]


def maximum(x: Operand, y: Operand) -> Tensor:
    """The greater, or NaN if either is."""
    return graph.apply("Maximum", x=x, y=y)[0]


def eq(x: Operand, y: Operand) -> Tensor:
    """Whether `x == y`."""
    return graph.apply("Eq", x=x, y=y)[0]


def ne(x: Operand, y: Operand) -> Tensor:
    """Whether `x != y`."""
    return graph.apply("Ne", x=x, y=y)[0]


def lt(x: Operand, y: Operand) -> Tensor:
    """Whether `x < y`."""
    return graph.apply("Lt", x=x, y=y)[0]


def le(x: Operand, y: Operand) -> Tensor:
    """Whether `x <= y`."""
    return graph.apply("Le", x=x, y=y)[0]


def gt(x: Operand, y: Operand) -> Tensor:
    """Whether `x > y`."""
    return graph.apply("Gt", x=x, y=y)[0]


def ge(x: Operand, y: Operand) -> Tensor:
    """Whether `x >= y`."""
    return graph.apply("Ge", x=x, y=y)[0]


def trunc_div(x: Operand, y: Operand) -> Tensor:
    """The quotient, rounded towards 0 as in C. An integer divided by 0 gives 0."""
    return graph.apply("TruncDiv", x=x, y=y)[0]


def square(x: Tensor) -> Tensor:
    """`x * x`."""
    return graph.apply("Square", x=x)[0]


def reciprocal(x: Tensor) -> Tensor:
    """`1 / x`."""
    return graph.apply("Reciprocal", x=x)[0]


def logaddexp(x: Tensor, y: Operand) -> Tensor:
    """`log(exp(x) + exp(y))`, without overflow."""
    return graph.apply("Logaddexp", x=x, y=y)[0]


def hypot(x: Tensor, y: Operand) -> Tensor:
    """`sqrt(x * x + y * y)`, without overflow or underflow."""
    return graph.apply("Hypot", x=x, y=y)[0]


def signbit(x: Tensor) -> Tensor:
    """Whether the sign bit is set, as it is in -0."""
    return graph.apply("Signbit", x=x)[0]


def copysign(x: Tensor, y: Operand) -> Tensor:
    """`x` with the sign of `y`."""
    return graph.apply("Copysign", x=x, y=y)[0]


def isnan(x: Tensor) -> Tensor:
    """Whether `x` is NaN."""
    return graph.apply("Isnan", x=x)[0]


def isinf(x: Tensor) -> Tensor:
    """Whether `x` is infinite, of either sign."""
    return graph.apply("Isinf", x=x)[0]


def isfinite(x: Tensor) -> Tensor:
    """Whether `x` is neither infinite nor NaN."""
    return graph.apply("Isfinite", x=x)[0]


def where(condition: Tensor, x: Operand, y: Operand) -> Tensor:
    """`x` where the condition is true and `y` elsewhere: NumPy's `where`. Two numbers give `F32`, `I64` or `Bool`."""
    return graph.apply("Where", condition=condition, x=x, y=y)[0]


def clip(x: Tensor, min: Operand, max: Operand) -> Tensor:
    """`x` held between `min` and `max`. NaN stays NaN."""
    return graph.apply("Clip", x=x, min=min, max=max)[0]


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """Converts to `dtype`. Floats round to nearest. A float becomes an integer by truncation, saturating, with NaN
    giving 0. Integers wrap. Anything but 0 is `true`. A complex number never becomes a real one. FP8 saturates at its
    greatest finite value, and like an integer passes no gradient on."""
    return graph.apply("Cast", x=x, dtype=dtype)[0]


def bitcast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """Reads the same bits as another dtype of the same width."""
    return graph.apply("Bitcast", x=x, dtype=dtype)[0]


def lgamma(x: Tensor) -> Tensor:
    """The logarithm of the absolute value of the gamma function."""
    return graph.apply("Lgamma", x=x)[0]


def digamma(x: Tensor) -> Tensor:
    """The derivative of `Lgamma`."""
    return graph.apply("Digamma", x=x)[0]


def erfinv(x: Tensor) -> Tensor:
    """The inverse of `Erf`."""
    return graph.apply("Erfinv", x=x)[0]


def bessel_j0(x: Tensor) -> Tensor:
    """The Bessel function of the first kind, of order 0."""
    return graph.apply("BesselJ0", x=x)[0]


def bessel_j1(x: Tensor) -> Tensor:
    """The same of order 1."""
    return graph.apply("BesselJ1", x=x)[0]


def bessel_y0(x: Tensor) -> Tensor:
    """The Bessel function of the second kind, of order 0."""
    return graph.apply("BesselY0", x=x)[0]


def bessel_y1(x: Tensor) -> Tensor:
    """The same of order 1."""
    return graph.apply("BesselY1", x=x)[0]


def bessel_i0(x: Tensor) -> Tensor:
    """The modified Bessel function of the first kind, of order 0."""
    return graph.apply("BesselI0", x=x)[0]


def bessel_i1(x: Tensor) -> Tensor:
    """The same of order 1."""
    return graph.apply("BesselI1", x=x)[0]


def bessel_i0e(x: Tensor) -> Tensor:
    """`BesselI0` times `exp(-abs(x))`, which never overflows."""
    return graph.apply("BesselI0e", x=x)[0]


def bessel_i1e(x: Tensor) -> Tensor:
    """The same of order 1."""
    return graph.apply("BesselI1e", x=x)[0]


def bessel_k0(x: Tensor) -> Tensor:
    """The modified Bessel function of the second kind, of order 0."""
    return graph.apply("BesselK0", x=x)[0]


def bessel_k1(x: Tensor) -> Tensor:
    """The same of order 1."""
    return graph.apply("BesselK1", x=x)[0]


def bessel_k0e(x: Tensor) -> Tensor:
    """`BesselK0` times `exp(x)`, which never underflows."""
    return graph.apply("BesselK0e", x=x)[0]


def bessel_k1e(x: Tensor) -> Tensor:
    """The same of order 1."""
    return graph.apply("BesselK1e", x=x)[0]


def real(z: Tensor) -> Tensor:
    """The real part."""
    return graph.apply("Real", z=z)[0]


def imag(z: Tensor) -> Tensor:
    """The imaginary part."""
    return graph.apply("Imag", z=z)[0]


def conj(z: Tensor) -> Tensor:
    """The complex conjugate."""
    return graph.apply("Conj", z=z)[0]


def angle(z: Tensor) -> Tensor:
    """The angle from the positive real axis, from `-pi` to `pi`."""
    return graph.apply("Angle", z=z)[0]


def complex(real: Operand, imag: Operand) -> Tensor:
    """The complex numbers with these parts of `F32` or `F64`, which broadcast. `Complex(0, x)` is `i * x`."""
    return graph.apply("Complex", real=real, imag=imag)[0]


def polar(abs: Operand, angle: Tensor) -> Tensor:
    """The complex numbers with this absolute value and this angle."""
    return graph.apply("Polar", abs=abs, angle=angle)[0]


def relu(x: Tensor) -> Tensor:
    """`x` where it is positive or NaN, and otherwise 0."""
    return graph.apply("Relu", x=x)[0]


def leaky_relu(x: Tensor, slope: Operand = 0.01) -> Tensor:
    """`x` where it is positive, and otherwise `slope * x`. With a tensor for `slope` this is PReLU."""
    return graph.apply("LeakyRelu", x=x, slope=slope)[0]


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and otherwise `alpha * (exp(x) - 1)`."""
    return graph.apply("Elu", x=x, alpha=alpha)[0]


def selu(x: Tensor) -> Tensor:
    """`1.0507 * elu(x, 1.6733)`, to full precision."""
    return graph.apply("Selu", x=x)[0]


def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and otherwise `alpha * (exp(x / alpha) - 1)`."""
    return graph.apply("Celu", x=x, alpha=alpha)[0]


def hardsigmoid(x: Tensor) -> Tensor:
    """`x / 6 + 1 / 2`, held between 0 and 1."""
    return graph.apply("Hardsigmoid", x=x)[0]


def hardswish(x: Tensor) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return graph.apply("Hardswish", x=x)[0]


def softsign(x: Tensor) -> Tensor:
    """`x / (1 + abs(x))`."""
    return graph.apply("Softsign", x=x)[0]


def mish(x: Tensor) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return graph.apply("Mish", x=x)[0]


def log_sigmoid(x: Tensor) -> Tensor:
    """`log(sigmoid(x))`."""
    return graph.apply("LogSigmoid", x=x)[0]


def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return graph.apply("Sigmoid", x=x)[0]


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return graph.apply("Silu", x=x)[0]


def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`."""
    return graph.apply("Softplus", x=x)[0]


def gelu(x: Tensor) -> Tensor:
    """`x` times the normal distribution function of `x`."""
    return graph.apply("Gelu", x=x)[0]


def gelu_tanh(x: Tensor) -> Tensor:
    """GELU's approximation `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))`."""
    return graph.apply("GeluTanh", x=x)[0]


def reshape(x: Tensor, shape: Sequence[SizeLike]) -> Tensor:
    """The same elements in row-major order. One size may be -1, and is worked out."""
    return graph.apply("Reshape", x=x, shape=shape)[0]


def flatten(x: Tensor, first: int = 0, last: int = -1) -> Tensor:
    """Merges the axes from `first` to `last` into one."""
    return graph.apply("Flatten", x=x, first=first, last=last)[0]


def permute(x: Tensor, axes: int | Sequence[int] | None) -> Tensor:
    """The tensor whose axis `k` is axis `axes[k]` of `x`."""
    return graph.apply("Permute", x=x, axes=axes)[0]


def transpose(x: Tensor, first: int = -2, second: int = -1) -> Tensor:
    """Swaps two axes."""
    return graph.apply("Transpose", x=x, first=first, second=second)[0]


def broadcast_to(x: Tensor, shape: Sequence[SizeLike]) -> Tensor:
    """Repeats `x` along its axes of size 1, and along new leading axes."""
    return graph.apply("BroadcastTo", x=x, shape=shape)[0]


def expect_shape(x: Tensor, shape: Sequence[SizeLike], what: str = "the tensor") -> Tensor:
    """`x`, which must have this shape. A message calls it `what`."""
    return graph.apply("ExpectShape", x=x, shape=shape, what=what)[0]


def squeeze(x: Tensor, axes: int | Sequence[int] | None = None) -> Tensor:
    """Removes axes of size 1: those named, or with `None` (`..` in Rust) each whose size is the number 1."""
    return graph.apply("Squeeze", x=x, axes=axes)[0]


def unsqueeze(x: Tensor, axis: int) -> Tensor:
    """Inserts an axis of size 1, which becomes axis `axis` of the result."""
    return graph.apply("Unsqueeze", x=x, axis=axis)[0]


def slice(x: Tensor, axis: int, start: SizeLike | None = None, stop: SizeLike | None = None, step: int = 1) -> Tensor:
    """NumPy's `x[start:stop:step]` along `axis`: negative ends count from the end, and ends out of range are
    clamped."""
    return graph.apply("Slice", x=x, axis=axis, start=start, stop=stop, step=step)[0]


def narrow(x: Tensor, axis: int, start: SizeLike, length: SizeLike) -> Tensor:
    """Exactly `length` elements along `axis`, from `start`. It is a mistake if they are not all there."""
    return graph.apply("Narrow", x=x, axis=axis, start=start, length=length)[0]


def at(x: Tensor, axis: int, index: SizeLike) -> Tensor:
    """The elements at `index` along `axis`, without that axis. A negative number counts from the end."""
    return graph.apply("At", x=x, axis=axis, index=index)[0]


def flip(x: Tensor, axes: int | Sequence[int] | None = None) -> Tensor:
    """Reverses the order along `axes`."""
    return graph.apply("Flip", x=x, axes=axes)[0]


def pad(x: Tensor, axis: int, before: SizeLike = 0, after: SizeLike = 0, value: float = 0) -> Tensor:
    """Adds `before` and `after` copies of `value` along `axis`."""
    return graph.apply("Pad", x=x, axis=axis, before=before, after=after, value=value)[0]


def roll(x: Tensor, axis: int, shift: SizeLike) -> Tensor:
    """Moves the elements `shift` places along `axis`. Those that leave at one end come back at the other."""
    return graph.apply("Roll", x=x, axis=axis, shift=shift)[0]


def tile(x: Tensor, counts: Sequence[SizeLike]) -> Tensor:
    """The whole of `x`, `counts[k]` times over along axis `k`. The two are lined up at their last axes."""
    return graph.apply("Tile", x=x, counts=counts)[0]


def repeat(x: Tensor, axis: int, count: SizeLike) -> Tensor:
    """Each element `count` times in a row along `axis`: NumPy's `repeat` and PyTorch's `repeat_interleave`."""
    return graph.apply("Repeat", x=x, axis=axis, count=count)[0]


def pad_edge(x: Tensor, axis: int, before: SizeLike = 0, after: SizeLike = 0) -> Tensor:
    """Pads `axis` with copies of its first and last elements: `a a | a b c | c c`."""
    return graph.apply("PadEdge", x=x, axis=axis, before=before, after=after)[0]


def pad_reflect(x: Tensor, axis: int, before: SizeLike = 0, after: SizeLike = 0) -> Tensor:
    """Pads `axis` with its mirror image about the first and last elements: `c b | a b c | b a`."""
    return graph.apply("PadReflect", x=x, axis=axis, before=before, after=after)[0]


def pad_symmetric(x: Tensor, axis: int, before: SizeLike = 0, after: SizeLike = 0) -> Tensor:
    """Pads `axis` with its mirror image about its ends: `b a | a b c | c b`."""
    return graph.apply("PadSymmetric", x=x, axis=axis, before=before, after=after)[0]


def pad_wrap(x: Tensor, axis: int, before: SizeLike = 0, after: SizeLike = 0) -> Tensor:
    """Pads each end of `axis` with the elements at the other: `b c | a b c | a b`."""
    return graph.apply("PadWrap", x=x, axis=axis, before=before, after=after)[0]


def diagonal(x: Tensor, offset: SizeLike = 0, first: int = -2, second: int = -1) -> Tensor:
    """The elements `[i, i + offset]` of two axes, along a new last axis that takes their place."""
    return graph.apply("Diagonal", x=x, offset=offset, first=first, second=second)[0]


def trace(x: Tensor, offset: SizeLike = 0, first: int = -2, second: int = -1) -> Tensor:
    """The sum of a diagonal."""
    return graph.apply("Trace", x=x, offset=offset, first=first, second=second)[0]


def diag_embed(x: Tensor, offset: SizeLike = 0) -> Tensor:
    """Square matrices of zeros, with the last axis of `x` on diagonal `offset`."""
    return graph.apply("DiagEmbed", x=x, offset=offset)[0]


def diag(x: Tensor, offset: SizeLike = 0) -> Tensor:
    """NumPy's `diag`: `DiagEmbed` of a vector, and `Diagonal` of a matrix."""
    return graph.apply("Diag", x=x, offset=offset)[0]


def triu(x: Tensor, offset: SizeLike = 0) -> Tensor:
    """Zeroes the elements below diagonal `offset` of the last two axes."""
    return graph.apply("Triu", x=x, offset=offset)[0]


def tril(x: Tensor, offset: SizeLike = 0) -> Tensor:
    """Zeroes the elements above diagonal `offset` of the last two axes."""
    return graph.apply("Tril", x=x, offset=offset)[0]


def eye(dtype: DTypeLike, n: SizeLike, columns: SizeLike | None = None, offset: SizeLike = 0) -> Tensor:
    """The `n` by `n` identity matrix, or one with other `columns` or with its ones on diagonal `offset`."""
    return graph.apply("Eye", dtype=dtype, n=n, columns=columns, offset=offset)[0]


def split(x: Tensor, axis: int, sizes: Sequence[SizeLike]) -> list[Tensor]:
    """Cuts `x` along `axis` into parts of the given sizes, each a result."""
    return graph.apply("Split", x=x, axis=axis, sizes=sizes)


def chunk(x: Tensor, axis: int, count: int) -> list[Tensor]:
    """Cuts `x` along `axis` into `count` equal parts, each a result."""
    return graph.apply("Chunk", x=x, axis=axis, count=count)


def concat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Joins tensors along an axis that they have. Their other sizes must match."""
    return graph.apply("Concat", tensors=tensors, axis=axis)[0]


def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    return graph.apply("Stack", tensors=tensors, axis=axis)[0]


def sum(x: Tensor, axes: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    """The sum, in the dtype of `x`. `Bool` is counted in `I64`."""
    return graph.apply("Sum", x=x, axes=axes, keepdims=keepdims)[0]


def prod(x: Tensor, axes: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    """The product, in the dtype of `x`. `Bool` gives `I64`."""
    return graph.apply("Prod", x=x, axes=axes, keepdims=keepdims)[0]


def mean(x: Tensor, axes: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    """The mean of floats, and NaN of none."""
    return graph.apply("Mean", x=x, axes=axes, keepdims=keepdims)[0]


def var(x: Tensor, axes: int | Sequence[int] | None = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
    """The variance: the squared distances from the mean, summed and divided by their number less `ddof`."""
    return graph.apply("Var", x=x, axes=axes, keepdims=keepdims, ddof=ddof)[0]


def std(x: Tensor, axes: int | Sequence[int] | None = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
    """The square root of the variance."""
    return graph.apply("Std", x=x, axes=axes, keepdims=keepdims, ddof=ddof)[0]


def min(
    x: Tensor, axes: int | Sequence[int] | None = None, keepdims: bool = False, initial: float | None = None,
) -> Tensor:
    """The least, or NaN if there is one. An empty axis is a mistake unless there is an `initial` value, which takes
    part too."""
    return graph.apply("Min", x=x, axes=axes, keepdims=keepdims, initial=initial)[0]


def max(
    x: Tensor, axes: int | Sequence[int] | None = None, keepdims: bool = False, initial: float | None = None,
) -> Tensor:
    """The greatest, or NaN if there is one. An empty axis is a mistake unless there is an `initial` value, which takes
    part too."""
    return graph.apply("Max", x=x, axes=axes, keepdims=keepdims, initial=initial)[0]


def argmin(x: Tensor, axes: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    """The `I64` position of the first NaN, or else of the first least element. Several axes count as one, flattened."""
    return graph.apply("Argmin", x=x, axes=axes, keepdims=keepdims)[0]


def argmax(x: Tensor, axes: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    """The `I64` position of the first NaN, or else of the first greatest element. Several axes count as one,
    flattened."""
    return graph.apply("Argmax", x=x, axes=axes, keepdims=keepdims)[0]


def any(x: Tensor, axes: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    """Whether any element is not 0."""
    return graph.apply("Any", x=x, axes=axes, keepdims=keepdims)[0]


def all(x: Tensor, axes: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    """Whether no element is 0."""
    return graph.apply("All", x=x, axes=axes, keepdims=keepdims)[0]


def logsumexp(x: Tensor, axes: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow."""
    return graph.apply("Logsumexp", x=x, axes=axes, keepdims=keepdims)[0]


def norm(x: Tensor, axes: int | Sequence[int] | None = None, keepdims: bool = False, ord: float = 2.0) -> Tensor:
    """The vector norm `sum(abs(x)^ord)^(1 / ord)`, where `ord` is positive or `inf`."""
    return graph.apply("Norm", x=x, axes=axes, keepdims=keepdims, ord=ord)[0]


def cumsum(x: Tensor, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """The running sum along `axis`, from its end if `reverse`. If `exclusive`, each leaves out its own element. `Bool`
    is counted in `I64`."""
    return graph.apply("Cumsum", x=x, axis=axis, exclusive=exclusive, reverse=reverse)[0]


def cumprod(x: Tensor, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """The running product, likewise."""
    return graph.apply("Cumprod", x=x, axis=axis, exclusive=exclusive, reverse=reverse)[0]


def cummin(x: Tensor, axis: int = -1) -> Tensor:
    """The least element so far along `axis`, and NaN from the first NaN on."""
    return graph.apply("Cummin", x=x, axis=axis)[0]


def cummax(x: Tensor, axis: int = -1) -> Tensor:
    """The greatest element so far along `axis`, and NaN from the first NaN on."""
    return graph.apply("Cummax", x=x, axis=axis)[0]


def sort(x: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    """The elements in order along `axis`. NaN is greater than every number."""
    return graph.apply("Sort", x=x, axis=axis, descending=descending)[0]


def argsort(x: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    """The `I64` positions that would sort `x` along `axis`. Equal elements keep their order."""
    return graph.apply("Argsort", x=x, axis=axis, descending=descending)[0]


def top_k(x: Tensor, k: SizeLike, axis: int = -1, largest: bool = True) -> list[Tensor]:
    """Two results: the `k` greatest elements along `axis`, or the least, in order, and their `I64` positions. Of equal
    elements the earlier comes first."""
    return graph.apply("TopK", x=x, k=k, axis=axis, largest=largest)


def searchsorted(sorted: Tensor, values: Tensor, right: bool = False) -> Tensor:
    """For each of `values`, how many elements along the last axis of `sorted` are less than it, or with `right` not
    greater. That is in ascending order, with any NaNs last. If it has other axes, `values` has the same."""
    return graph.apply("Searchsorted", sorted=sorted, values=values, right=right)[0]


def segment_sum(x: Tensor, ids: Tensor, count: SizeLike) -> Tensor:
    """The sum of the slices of `x` that have each of `count` ids. `ids` has the shape of the first axes of `x`, and
    need not be sorted. One outside `0..count` fails the run."""
    return graph.apply("SegmentSum", x=x, ids=ids, count=count)[0]


def bincount(
    x: Tensor, length: SizeLike | None = None, weights: Tensor | None = None, size: str | None = None,
) -> Tensor:
    """How often each integer from 0 up to `length` is in `x`, or the sum of its `weights`. Any other fails the run.
    Without `length` they go up to the greatest, which gives a new `size`."""
    return graph.apply("Bincount", x=x, length=length, weights=weights, size=size)[0]


def histogram(x: Tensor, edges: Tensor, weights: Tensor | None = None) -> Tensor:
    """How many of `x` lie between each two of the ascending `edges`, or the sum of their `weights`. A bin holds its
    left edge, and the last its right one too. What lies outside is not counted."""
    return graph.apply("Histogram", x=x, edges=edges, weights=weights)[0]


def quantile(x: Tensor, q: Operand, axis: int = -1) -> Tensor:
    """The value below which the share `q` of the elements along `axis` lies, interpolated linearly. The axes of `q`
    come first in the result. It is NaN if an element is, or if `q` is not from 0 to 1."""
    return graph.apply("Quantile", x=x, q=q, axis=axis)[0]


def median(x: Tensor, axis: int = -1) -> Tensor:
    """The middle element along `axis`, or the mean of the middle two. It is NaN if an element is."""
    return graph.apply("Median", x=x, axis=axis)[0]


def take(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """The slices of `x` along `axis` at `indices`, whose axes take that axis's place. A negative index counts from the
    end, and one out of range fails the run."""
    return graph.apply("Take", x=x, indices=indices, axis=axis)[0]


def gather(x: Tensor, indices: Sequence[Tensor], axis: int = 0) -> Tensor:
    """NumPy's `x[i, j, ...]`: `Take` with a list of `indices` for consecutive axes from `axis` on. They broadcast with
    each other."""
    return graph.apply("Gather", x=x, indices=indices, axis=axis)[0]


def take_along_axis(x: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
    """One element of `x` for each of `indices`, which gives its position along `axis`. The two have the same number of
    axes, and the others broadcast. This is PyTorch's `gather`."""
    return graph.apply("TakeAlongAxis", x=x, indices=indices, axis=axis)[0]


def embedding(table: Tensor, ids: Tensor) -> Tensor:
    """The row of `table` for each of `ids`."""
    return graph.apply("Embedding", table=table, ids=ids)[0]


def read_slice(x: Tensor, axis: int, start: Tensor, length: SizeLike) -> Tensor:
    """`length` elements along `axis`, from a `start` that is an integer tensor: a scalar, or one for each position
    along the first axes of `x`. A negative one counts from the end. The run fails if they are not all there."""
    return graph.apply("ReadSlice", x=x, axis=axis, start=start, length=length)[0]


def one_hot(labels: Tensor, classes: SizeLike, dtype: DTypeLike = "F32") -> Tensor:
    """A new last axis of size `classes`, with 1 at each label and 0 elsewhere. A label outside `0..classes` gives only
    zeros."""
    return graph.apply("OneHot", labels=labels, classes=classes, dtype=dtype)[0]


def scatter(x: Tensor, indices: Sequence[Tensor], values: Operand, axis: int = 0, combine: str = "Assign") -> Tensor:
    """`x` with `values` put where `Gather` would read them from. They broadcast to its shape. `combine` is `Assign`,
    where the last value for an element wins, or `Add`, `Mul`, `Min` or `Max`, where all take part."""
    return graph.apply("Scatter", x=x, indices=indices, values=values, axis=axis, combine=combine)[0]


def scatter_along_axis(x: Tensor, indices: Tensor, values: Operand, axis: int = -1, combine: str = "Assign") -> Tensor:
    """`x` with `values` put where `TakeAlongAxis` would read them from. This is PyTorch's `scatter`."""
    return graph.apply("ScatterAlongAxis", x=x, indices=indices, values=values, axis=axis, combine=combine)[0]


def write_slice(x: Tensor, axis: int, start: Tensor, values: Tensor) -> Tensor:
    """`x` with `values` put where `ReadSlice` would read them from. They have as many axes as `x`, and the others
    broadcast. Updating a variable with this touches only the slice."""
    return graph.apply("WriteSlice", x=x, axis=axis, start=start, values=values)[0]


def measure(x: Tensor, size: str | None = None) -> Tensor:
    """Makes the integer scalar `x` the value of a new `size`, and gives it as `I64`. The run fails if it is
    negative."""
    return graph.apply("Measure", x=x, size=size)[0]


def arange_to(stop: Tensor, size: str | None = None) -> Tensor:
    """The `I64` integers from 0 up to but not including the scalar `stop`. Their number is a new `size`."""
    return graph.apply("ArangeTo", stop=stop, size=size)[0]


def nonzero(x: Tensor, bound: SizeLike | None = None, size: str | None = None) -> Tensor:
    """The `I64` index of each element that is not 0, as the rows of a matrix, in row-major order. Their number is a new
    `size`, or they are cut or padded with -1 to a `bound`."""
    return graph.apply("Nonzero", x=x, bound=bound, size=size)[0]


def compress(x: Tensor, mask: Tensor, axis: int = 0, bound: SizeLike | None = None, size: str | None = None) -> Tensor:
    """NumPy's `x[mask]`: the slices where `mask` is true. Its axes are those of `x` from `axis` on, and become one of a
    new `size`, or one that is cut or padded with zeros to a `bound`."""
    return graph.apply("Compress", x=x, mask=mask, axis=axis, bound=bound, size=size)[0]


def repeat_by(x: Tensor, axis: int, counts: Tensor, bound: SizeLike | None = None, size: str | None = None) -> Tensor:
    """Each slice along `axis` as many times in a row as its one of `counts` says, where a negative one is 0. The axis
    has a new `size`, or is cut or padded with zeros to a `bound`."""
    return graph.apply("RepeatBy", x=x, axis=axis, counts=counts, bound=bound, size=size)[0]


def unique(x: Tensor, axis: int | None = None, bound: SizeLike | None = None, size: str | None = None) -> list[Tensor]:
    """Four results: the distinct elements in order, or the slices along `axis`; where each first occurs; which of them
    each element is; and how often each occurs. No NaN equals another. Their number is a new `size`, or they are cut or
    padded to a `bound`, with zeros at position -1."""
    return graph.apply("Unique", x=x, axis=axis, bound=bound, size=size)


def formula(
    text: str, dtype: DTypeLike | None = None, tensors: Any = graph.NO_NAMES, sizes: Any = graph.NO_NAMES,
) -> Tensor:
    """A tensor defined element by element, as in `"k[i, j] = exp(-sum(d, (x[i, d] - y[j, d])^2))"`. The names in it are
    those of nodes and sizes, unless `tensors` or `sizes` gives them another meaning."""
    return graph.apply("Formula", text=text, dtype=dtype, tensors=tensors, sizes=sizes)[0]


def loop(
    body: Callable[[], Sequence[Tensor]], trips: SizeLike | None = None, reverse: bool = False, recompute: bool = False,
) -> list[Tensor]:
    """Runs `body` `trips` times, or once for each slice that `Each` takes, or until a `While` ends it. With `reverse`
    it goes from the last slice to the first. With `recompute` a gradient keeps few states and computes the others
    again."""
    return graph.apply("Loop", body=body, trips=trips, reverse=reverse, recompute=recompute)


def vmap_(body: Callable[[], Sequence[Tensor]], count: SizeLike | None = None) -> list[Tensor]:
    """What a `Loop` with no state gives, but computed for all the slices at once. `body` is written for one of them,
    and may hold loops, conditions and gradients."""
    return graph.apply("Vmap", body=body, count=count)


def while_(condition: Tensor) -> None:
    """In a loop, ends it before the first iteration at which `condition` is false. That is a `Bool` scalar, computed
    from the state and the `Iteration`. It has no result."""
    graph.apply("While", condition=condition)


def each(x: Tensor, axis: int = 0) -> Tensor:
    """In a loop, the slice of `x` along `axis` that belongs to this iteration, without that axis."""
    return graph.apply("Each", x=x, axis=axis)[0]


def carry(first: Tensor) -> Tensor:
    """In a loop, state that starts as `first`, and is then what `Next` gave it in the iteration before."""
    return graph.apply("Carry", first=first)[0]


def history(first: Tensor) -> Tensor:
    """In a loop, the latest few values that `Next` gave it, along the first axis and oldest first: `At` -2 is the value
    from two iterations back. It starts as `first`."""
    return graph.apply("History", first=first)[0]


def next(state: Tensor, value: Tensor) -> None:
    """Gives a `Carry` or a `History` its value for the next iteration. It has no result."""
    graph.apply("Next", state=state, value=value)


def iteration() -> Tensor:
    """In a loop, the position of this iteration's slices, as an `I64` scalar. It counts up from 0, or down to 0 in
    reverse."""
    return graph.apply("Iteration")[0]


def last(state: Tensor) -> Tensor:
    """A result of a loop: a `Carry` or a `History` as it is after the last iteration."""
    return graph.apply("Last", state=state)[0]


def collect(x: Tensor, axis: int = 0) -> Tensor:
    """A result of a loop: the value of `x` in every iteration, stacked along a new `axis` in the order of the
    slices."""
    return graph.apply("Collect", x=x, axis=axis)[0]


def cond_(
    condition: Tensor, then: Callable[[], Sequence[Tensor]], otherwise: Callable[[], Sequence[Tensor]],
) -> list[Tensor]:
    """The results of `then` if the `Bool` scalar `condition` is true, and else those of `otherwise`, which must have
    the same dtypes and shapes. Only that body runs."""
    return graph.apply("Cond", condition=condition, then=then, otherwise=otherwise)


def associative_scan_(body: Callable[[], Sequence[Tensor]], reverse: bool = False) -> list[Tensor]:
    """Running totals, where `body` says how an earlier and a later total combine. That must be associative. With
    `reverse` they run from the end, and the earlier total is that of the elements nearer to it."""
    return graph.apply("AssociativeScan", body=body, reverse=reverse)


def pair(x: Tensor, axis: int = 0) -> list[Tensor]:
    """In an associative scan, two results: an earlier and a later total of the slices of `x` along `axis`."""
    return graph.apply("Pair", x=x, axis=axis)


def combined(earlier: Tensor, value: Tensor) -> Tensor:
    """A result of an associative scan: the running totals of the `Pair` whose first result is `earlier`. `value` is
    what its two combine to."""
    return graph.apply("Combined", earlier=earlier, value=value)[0]


def grad(y: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The gradient of the scalar `y` with respect to each of `inputs`, from one backward pass. Each is a result."""
    return graph.apply("Grad", y=y, inputs=inputs)


def jacobian(y: Tensor, x: Tensor) -> Tensor:
    """The derivative of each element of `y` with respect to each element of `x`, in the dtype of `x`. It has the axes
    of `y` and then those of `x`."""
    return graph.apply("Jacobian", y=y, x=x)[0]


def stop_gradient(x: Tensor) -> Tensor:
    """The value of `x`, which every derivative takes for a constant."""
    return graph.apply("StopGradient", x=x)[0]


def recomputed_from(y: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """The value of `y`. A backward pass computes it again from `inputs`, so that nothing between the two is kept in
    memory until then."""
    return graph.apply("RecomputedFrom", y=y, inputs=inputs)[0]


def cotangent(y: Tensor) -> Tensor:
    """Stands for the gradient that will reach `y`, so that `WithGradient` can say what becomes of it."""
    return graph.apply("Cotangent", y=y)[0]


def with_gradient(y: Tensor, cotangent: Tensor, inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    """The value of `y`, with a gradient of your own: each of `inputs` gets its one of `gradients`, which are computed
    from the `Cotangent` of `y`, and nothing else gets any."""
    return graph.apply("WithGradient", y=y, cotangent=cotangent, inputs=inputs, gradients=gradients)[0]


def vjp(outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Tensor]:
    """The vector-Jacobian product: given a cotangent for each of `outputs`, that of each of `inputs`. Each is a
    result."""
    return graph.apply("Vjp", outputs=outputs, inputs=inputs, cotangents=cotangents)


def jvp(outputs: Sequence[Tensor], inputs: Sequence[Tensor], tangents: Sequence[Tensor]) -> list[Tensor]:
    """The Jacobian-vector product: given a tangent for each of `inputs`, that of each of `outputs`. Each is a
    result."""
    return graph.apply("Jvp", outputs=outputs, inputs=inputs, tangents=tangents)


def interpolate(
    table: Tensor, at: Sequence[Tensor], ranges: Any = (), between: str = "Linear", outside: str = "Edge",
    texture: bool = False,
) -> Tensor:
    """The values of `table` at the coordinates `at`, one tensor for each of its first axes. They broadcast with each
    other, and the table's other axes follow theirs. Its points are spread evenly over `ranges`, such as `[(0, 1), (-5,
    5)]`, or lie at 0, 1, 2 and so on. `between` is `Linear` or `Left`, and `outside` is `Edge` or `Zero`."""
    return graph.apply(
        "Interpolate", table=table, at=at, ranges=ranges, between=between, outside=outside, texture=texture,
    )[0]


def resize(
    x: Tensor, sizes: Sequence[SizeLike], filter: str = "Linear", align_corners: bool = False, antialias: bool = False,
) -> Tensor:
    """`x` with its last axes stretched to `sizes`, as PyTorch's `interpolate` does it. `filter` is `Nearest`, `Linear`
    or `Cubic(-0.75)`. The outer edges of the images coincide, or with `align_corners` the centres of their outer
    pixels. With `antialias` the filter widens along an axis that shrinks, which needs fixed sizes."""
    return graph.apply("Resize", x=x, sizes=sizes, filter=filter, align_corners=align_corners, antialias=antialias)[0]


def dropout(x: Tensor, rate: Operand = 0.5) -> Tensor:
    """Zeroes each element with probability `rate`, and divides the others by `1 - rate`. With a tensor for `rate`, one
    program can also run with none."""
    return graph.apply("Dropout", x=x, rate=rate)[0]


def categorical(logits: Tensor) -> Tensor:
    """An `I64` class for each row along the last axis of `logits`, drawn with the probabilities that `Softmax`
    gives."""
    return graph.apply("Categorical", logits=logits)[0]


def gamma(concentration: Tensor) -> Tensor:
    """A draw from the gamma distribution of scale 1 for each positive `concentration`, by which it has a gradient."""
    return graph.apply("Gamma", concentration=concentration)[0]


def seed(seed: int) -> None:
    """Chooses the stream of all the graph's random numbers, which is otherwise that of seed 0. It must come before
    them, and has no result. Each run draws anew, and every device draws the same."""
    graph.apply("Seed", seed=seed)


def uniform(dtype: DTypeLike, shape: Sequence[SizeLike], low: float = 0.0, high: float = 1.0) -> Tensor:
    """Floats that are uniform from `low` up to but not including `high`."""
    return graph.apply("Uniform", dtype=dtype, shape=shape, low=low, high=high)[0]


def normal(dtype: DTypeLike, shape: Sequence[SizeLike], mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Floats that are normally distributed."""
    return graph.apply("Normal", dtype=dtype, shape=shape, mean=mean, std=std)[0]


def integers(dtype: DTypeLike, shape: Sequence[SizeLike], low: SizeLike, high: SizeLike) -> Tensor:
    """Integers from `low` up to but not including `high`. Their probabilities are equal to within `2^-64`."""
    return graph.apply("Integers", dtype=dtype, shape=shape, low=low, high=high)[0]


def bernoulli(shape: Sequence[SizeLike], p: Operand = 0.5) -> Tensor:
    """`Bool`s that are true with probability `p`: a number, or floats that broadcast to `shape`."""
    return graph.apply("Bernoulli", shape=shape, p=p)[0]


def attention_dropout(
    dtype: DTypeLike, shape: Sequence[SizeLike], rate: float = 0.1, seed: Tensor | None = None,
) -> Tensor:
    """The `factors` of an `Attention` with dropout, of `[.., queries, keys]`: 0 with probability `rate`, and otherwise
    `1 / (1 - rate)`. Each is a hash of a draw for its query and one for its key, so none is stored. With an `I64`
    scalar for `seed`, they depend on nothing else."""
    return graph.apply("AttentionDropout", dtype=dtype, shape=shape, rate=rate, seed=seed)[0]


def check_finite(x: Tensor) -> Tensor:
    """`x`, but the run fails if it holds a NaN or an infinity, and reports the row-major position of the first. It is
    checked whether or not the result is used."""
    return graph.apply("CheckFinite", x=x)[0]


def print(x: Tensor, label: str) -> Tensor:
    """`x`. Each run that succeeds waits for it and prints it to standard error with `label`, whether or not the result
    is used. Each loop around it adds a first axis, for its iterations."""
    return graph.apply("Print", x=x, label=label)[0]


def matmul(x: Tensor, y: Tensor) -> Tensor:
    """NumPy's `x @ y`: the product of the last two axes, with the others broadcast. A vector is a row on the left and a
    column on the right."""
    return graph.apply("Matmul", x=x, y=y)[0]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, where `weight` is `[outputs, inputs]` as in PyTorch."""
    return graph.apply("Linear", x=x, weight=weight, bias=bias)[0]


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """NumPy's `einsum`, as in `Einsum("...ij,jk->...ik", ["a", "b"])`: the product of the operands, summed over the
    letters that the result lacks. They are multiplied in the order that is cheapest at the sizes' hints, which beyond
    12 operands is estimated."""
    return graph.apply("Einsum", equation=equation, operands=operands)[0]


def solve(a: Tensor, b: Tensor) -> Tensor:
    """The `x` for which `a @ x = b`, by LU with partial pivoting. `b` is `[.., n, k]`, whose batch broadcasts with that
    of `a`, or one vector. A pivot of exactly 0 fails the run."""
    return graph.apply("Solve", a=a, b=b)[0]


def inverse(a: Tensor) -> Tensor:
    """The inverse of each matrix. A pivot of exactly 0 fails the run. `Solve` is quicker and more accurate than a
    product with it."""
    return graph.apply("Inverse", a=a)[0]


def solve_triangular(a: Tensor, b: Tensor, lower: bool = True, unit_diagonal: bool = False) -> Tensor:
    """As `Solve`, where only the lower or the upper triangle of `a` is read. With `unit_diagonal` the diagonal is taken
    to be ones."""
    return graph.apply("SolveTriangular", a=a, b=b, lower=lower, unit_diagonal=unit_diagonal)[0]


def cholesky(a: Tensor) -> Tensor:
    """The lower triangular `l` for which `l @ l.T = a`. Only the lower triangle of `a` is read, and it alone has a
    gradient. A matrix that is not positive definite fails the run."""
    return graph.apply("Cholesky", a=a)[0]


def cholesky_solve(l: Tensor, b: Tensor) -> Tensor:
    """`Solve` for the matrix whose `Cholesky` factor is `l`."""
    return graph.apply("CholeskySolve", l=l, b=b)[0]


def lu(a: Tensor) -> list[Tensor]:
    """Three results, `rows`, `l` and `u`, where row `i` of `l @ u` is row `rows[i]` of the square `a`. `l` is lower
    triangular with ones on its diagonal, and `u` upper triangular. `a` may be singular."""
    return graph.apply("Lu", a=a)


def det(a: Tensor) -> Tensor:
    """The determinant of each matrix. Where it is 0, its gradient fails the run."""
    return graph.apply("Det", a=a)[0]


def slogdet(a: Tensor) -> list[Tensor]:
    """Two results: the sign of the determinant, and the logarithm of its absolute value, which does not overflow."""
    return graph.apply("Slogdet", a=a)


def logdet(a: Tensor) -> Tensor:
    """The logarithm of the determinant, without overflow: NaN where that is negative, and `-inf` where it is 0."""
    return graph.apply("Logdet", a=a)[0]


def eigh(a: Tensor) -> list[Tensor]:
    """Two results: the eigenvalues of symmetric matrices in ascending order, and their eigenvectors as columns. Only
    the lower triangle of `a` is read."""
    return graph.apply("Eigh", a=a)


def eigvalsh(a: Tensor) -> Tensor:
    """The eigenvalues that `Eigh` gives."""
    return graph.apply("Eigvalsh", a=a)[0]


def qr(a: Tensor) -> list[Tensor]:
    """Two results, `q` and `r`, whose product is the `[.., m, n]` matrix `a`. `q` has `min(m, n)` orthonormal columns,
    and `r` is upper triangular with no negative number on its diagonal. With dependent columns, its gradient fails the
    run."""
    return graph.apply("Qr", a=a)


def svd(a: Tensor) -> list[Tensor]:
    """Three results, `u`, `s` and `vt`, for which `(u * s) @ vt` is the `[.., m, n]` matrix `a`. `s` has its `min(m,
    n)` singular values in descending order. The columns of `u` and the rows of `vt` are orthonormal."""
    return graph.apply("Svd", a=a)


def svdvals(a: Tensor) -> Tensor:
    """The singular values that `Svd` gives."""
    return graph.apply("Svdvals", a=a)[0]


def pinv(a: Tensor, rtol: float | None = None) -> Tensor:
    """The pseudo-inverse. A singular value counts as 0 if it is at most `rtol` times the greatest, which is otherwise
    `max(m, n)` times the dtype's precision."""
    return graph.apply("Pinv", a=a, rtol=rtol)[0]


def lstsq(a: Tensor, b: Tensor, rtol: float | None = None) -> Tensor:
    """The shortest `x` that minimises the length of `a @ x - b`, where `b` is `[.., m, k]` or one vector. `rtol` is
    that of `Pinv`."""
    return graph.apply("Lstsq", a=a, b=b, rtol=rtol)[0]


def matrix_exp(a: Tensor) -> Tensor:
    """The exponential of each square matrix, which may be complex. It is NaN if a norm is over `2^64`."""
    return graph.apply("MatrixExp", a=a)[0]


def fft(x: Tensor, axes: int | Sequence[int] | None = -1) -> Tensor:
    """The Fourier transform along `axes`, of complex numbers or of `F32` or `F64`. They may have any lengths."""
    return graph.apply("Fft", x=x, axes=axes)[0]


def ifft(x: Tensor, axes: int | Sequence[int] | None = -1) -> Tensor:
    """The inverse of `Fft`, which divides by the lengths."""
    return graph.apply("Ifft", x=x, axes=axes)[0]


def rfft(x: Tensor, axes: int | Sequence[int] | None = -1) -> Tensor:
    """`Fft` of real numbers. Along the last of `axes` it has only the first `n / 2 + 1` frequencies, of which the
    others are the conjugates."""
    return graph.apply("Rfft", x=x, axes=axes)[0]


def irfft(x: Tensor, axes: int | Sequence[int] | None = -1, length: SizeLike | None = None) -> Tensor:
    """The inverse of `Rfft`. The last of `axes` gets `length` elements, which for `m` frequencies is otherwise `2 * (m
    - 1)`."""
    return graph.apply("Irfft", x=x, axes=axes, length=length)[0]


def fftfreq(dtype: DTypeLike, n: SizeLike) -> Tensor:
    """The frequency of each of `n` results of `Fft`, in cycles per element: `[0, 1, .., -2, -1] / n`. `Rfft` has the
    absolute values of the first `n / 2 + 1`."""
    return graph.apply("Fftfreq", dtype=dtype, n=n)[0]


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`exp(x)` divided by its sum along `axis`. A row that is all `-inf` gives NaN."""
    return graph.apply("Softmax", x=x, axis=axis)[0]


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of the softmax, accurate however near 0 or far from it."""
    return graph.apply("LogSoftmax", x=x, axis=axis)[0]


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` along the last axis."""
    return graph.apply("LayerNorm", x=x, weight=weight, bias=bias, eps=eps)[0]


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * weight` along the last axis."""
    return graph.apply("RmsNorm", x=x, weight=weight, eps=eps)[0]


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False, scale: float | None = None,
    grouped: bool = False, factors: Tensor | None = None,
) -> Tensor:
    """`softmax(q @ k.T * scale) @ v` over the last two axes, where `scale` is `1 / sqrt(width)` unless given. A `Bool`
    mask keeps the scores where it is true, and a float mask is added to them. With `causal` the last query sees every
    key, and each earlier query one fewer. A query that sees no key gives zeros. With `grouped`, the third axis from the
    end counts heads, and each head of `k` and `v` serves a run of heads of `q`. `factors`, such as
    `AttentionDropout`'s, multiply the probabilities."""
    return graph.apply(
        "Attention", q=q, k=k, v=v, mask=mask, causal=causal, scale=scale, grouped=grouped, factors=factors,
    )[0]


def attention_with_logsumexp(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False, scale: float | None = None,
    grouped: bool = False, factors: Tensor | None = None,
) -> list[Tensor]:
    """Two results: `Attention`, and for each query the logarithm of the sum of the exponentials of its scores, or 0 if
    it sees no key. With that, attentions over parts of the keys can be merged."""
    return graph.apply(
        "AttentionWithLogsumexp", q=q, k=k, v=v, mask=mask, causal=causal, scale=scale, grouped=grouped,
        factors=factors,
    )


def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0, dilation: int | Sequence[int] = 1, groups: SizeLike = 1,
    padding_after: int | Sequence[int] | None = None,
) -> Tensor:
    """PyTorch's `conv1d`, `conv2d` and so on: `x` is `[batch, inputs, spatial..]` and `weight` is `[outputs, inputs /
    groups, kernel..]`. A spacing is one number, or one for each spatial axis. `padding` zeros go before each axis, and
    as many after it unless `padding_after` is given."""
    return graph.apply(
        "Conv", x=x, weight=weight, bias=bias, stride=stride, padding=padding, dilation=dilation, groups=groups,
        padding_after=padding_after,
    )[0]


def conv_transpose(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0, dilation: int | Sequence[int] = 1, groups: SizeLike = 1,
    padding_after: int | Sequence[int] | None = None, output_padding: int | Sequence[int] = 0,
) -> Tensor:
    """The transpose of the `Conv` with the same `weight`, which here is `[inputs, outputs / groups, kernel..]`. The
    padding is cut from the result, and `output_padding` is added at the end of each axis."""
    return graph.apply(
        "ConvTranspose", x=x, weight=weight, bias=bias, stride=stride, padding=padding, dilation=dilation,
        groups=groups, padding_after=padding_after, output_padding=output_padding,
    )[0]


def max_pool(
    x: Tensor, kernel: int | Sequence[int], stride: int | Sequence[int] | None = None, padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1, ceil_mode: bool = False, padding_after: int | Sequence[int] | None = None,
) -> Tensor:
    """The greatest element of each window of `[batch, channels, spatial..]`; the padding never wins. The windows are
    spaced as in `Conv`, except that `stride` is `kernel` unless given. With `ceil_mode` the last may hang over the
    end."""
    return graph.apply(
        "MaxPool", x=x, kernel=kernel, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode,
        padding_after=padding_after,
    )[0]


def avg_pool(
    x: Tensor, kernel: int | Sequence[int], stride: int | Sequence[int] | None = None, padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1, ceil_mode: bool = False, padding_after: int | Sequence[int] | None = None,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window, with the fields of `MaxPool`. The padding counts as zeros if `count_include_pad`, and
    otherwise not at all."""
    return graph.apply(
        "AvgPool", x=x, kernel=kernel, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode,
        padding_after=padding_after, count_include_pad=count_include_pad,
    )[0]


def adaptive_avg_pool(x: Tensor, size: int | Sequence[int]) -> Tensor:
    """The means over a grid of `size` cells that covers the spatial axes. Along an axis of `n`, cell `i` runs from
    `floor(i * n / size)` to `ceil((i + 1) * n / size)`."""
    return graph.apply("AdaptiveAvgPool", x=x, size=size)[0]


def adaptive_max_pool(x: Tensor, size: int | Sequence[int]) -> Tensor:
    """The greatest element of each cell of `AdaptiveAvgPool`."""
    return graph.apply("AdaptiveMaxPool", x=x, size=size)[0]


def batch_norm(
    x: Tensor, mean: Tensor, var: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(var + eps) * weight + bias`, where `x` is `[batch, channels, ..]` and the others are
    `[channels]`. Beside halves they may be `F32`."""
    return graph.apply("BatchNorm", x=x, mean=mean, var=var, weight=weight, bias=bias, eps=eps)[0]


def batch_norm_training(
    x: Tensor, running_mean: Tensor, running_var: Tensor, weight: Tensor | None = None, bias: Tensor | None = None,
    momentum: float = 0.1, eps: float = 1e-5,
) -> list[Tensor]:
    """`BatchNorm` with the mean and variance of each channel of `x` itself. The second and third results are the next
    running statistics, to update their variables with: `running * (1 - momentum) + new * momentum`, where the new
    variance is the unbiased one."""
    return graph.apply(
        "BatchNormTraining", x=x, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias,
        momentum=momentum, eps=eps,
    )


def group_norm(
    x: Tensor, groups: SizeLike, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5,
) -> Tensor:
    """Splits the channels of `[batch, channels, ..]` into `groups`, gives each group of each example mean 0 and
    variance 1, and applies a `weight` and a `bias` of `[channels]`."""
    return graph.apply("GroupNorm", x=x, groups=groups, weight=weight, bias=bias, eps=eps)[0]


def instance_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`GroupNorm` with each channel as a group of its own."""
    return graph.apply("InstanceNorm", x=x, weight=weight, bias=bias, eps=eps)[0]


def mse_loss(x: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """`(x - target)^2`, where the two have one shape. Every loss takes a `reduction`: `"mean"`, `"sum"`, `"batchmean"`
    (the sum, divided by the first size) or `"none"`."""
    return graph.apply("MseLoss", x=x, target=target, reduction=reduction)[0]


def l1_loss(x: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """`abs(x - target)`."""
    return graph.apply("L1Loss", x=x, target=target, reduction=reduction)[0]


def huber_loss(x: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared difference up to a difference of `delta`, and a straight line from there on."""
    return graph.apply("HuberLoss", x=x, target=target, reduction=reduction, delta=delta)[0]


def binary_cross_entropy_with_logits(
    logits: Tensor, target: Tensor, reduction: str = "mean", pos_weight: Tensor | None = None,
) -> Tensor:
    """`-(pos_weight * target * log(p) + (1 - target) * log(1 - p))` where `p = sigmoid(logits)`, without overflow."""
    return graph.apply(
        "BinaryCrossEntropyWithLogits", logits=logits, target=target, reduction=reduction, pos_weight=pos_weight,
    )[0]


def kl_div(x: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """`target * (log(target) - x)`, and 0 where `target` is. `x` holds log-probabilities and `target` probabilities, so
    with `"batchmean"` it is the mean Kullback-Leibler divergence of a matrix's rows."""
    return graph.apply("KlDiv", x=x, target=target, reduction=reduction)[0]


def nll_loss(
    x: Tensor, labels: Tensor, reduction: str = "mean", ignore_index: int | None = None, label_smoothing: float = 0.0,
    weight: Tensor | None = None,
) -> Tensor:
    """`-x` at `labels`, where `x` holds log-probabilities. The classes are its last axis, and `labels` are integers in
    the shape of the others. A row counts by the `weight` of its label, in the mean too, and not at all if that is
    `ignore_index`. Any other label that is negative or too large fails the run. `label_smoothing` moves that share of
    each label evenly onto all classes."""
    return graph.apply(
        "NllLoss", x=x, labels=labels, reduction=reduction, ignore_index=ignore_index, label_smoothing=label_smoothing,
        weight=weight,
    )[0]


def cross_entropy(
    logits: Tensor, labels: Tensor, reduction: str = "mean", ignore_index: int | None = None,
    label_smoothing: float = 0.0, weight: Tensor | None = None,
) -> Tensor:
    """`NllLoss` of `log_softmax(logits)`."""
    return graph.apply(
        "CrossEntropy", logits=logits, labels=labels, reduction=reduction, ignore_index=ignore_index,
        label_smoothing=label_smoothing, weight=weight,
    )[0]


def sgd(
    loss: Tensor | None = None, rate: Operand = 0.001, momentum: float = 0.0, nesterov: bool = False,
    weight_decay: float = 0.0, clip_norm: float | None = None, clip_value: float | None = None, variables: Any = None,
    gradients: Any = None, accumulate: int = 1, loss_scale: float | None = None,
) -> None:
    """A step of gradient descent on the scalar `loss`, with no result. `rate` is a number or a scalar tensor. It
    updates `variables`, or else each float variable that `loss` depends on and that has no other update. `gradients`
    may take the place of `loss`. They are scaled together to a norm of at most `clip_norm`, and then each element is
    held within `clip_value` of 0. A step takes the mean of the gradients of `accumulate` runs. With a `loss_scale`, the
    loss is multiplied by a factor that starts as that, and a run that overflows only halves it."""
    graph.apply(
        "Sgd", loss=loss, rate=rate, momentum=momentum, nesterov=nesterov, weight_decay=weight_decay,
        clip_norm=clip_norm, clip_value=clip_value, variables=variables, gradients=gradients, accumulate=accumulate,
        loss_scale=loss_scale,
    )


def rms_prop(
    loss: Tensor | None = None, rate: Operand = 0.01, alpha: float = 0.99, eps: float = 1e-8, momentum: float = 0.0,
    weight_decay: float = 0.0, clip_norm: float | None = None, clip_value: float | None = None, variables: Any = None,
    gradients: Any = None, accumulate: int = 1, loss_scale: float | None = None,
) -> None:
    """As `Sgd`, but divides each gradient by `eps` plus the root of a running mean of its squares, which keeps `alpha`
    of itself in each step."""
    graph.apply(
        "RmsProp", loss=loss, rate=rate, alpha=alpha, eps=eps, momentum=momentum, weight_decay=weight_decay,
        clip_norm=clip_norm, clip_value=clip_value, variables=variables, gradients=gradients, accumulate=accumulate,
        loss_scale=loss_scale,
    )


def adam(
    loss: Tensor | None = None, rate: Operand = 0.001, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8,
    weight_decay: float = 0.0, clip_norm: float | None = None, clip_value: float | None = None, variables: Any = None,
    gradients: Any = None, accumulate: int = 1, loss_scale: float | None = None,
) -> None:
    """As `Sgd`, by Adam's running means of the gradients and of their squares. `weight_decay` times the variable is
    added to its gradient."""
    graph.apply(
        "Adam", loss=loss, rate=rate, beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay, clip_norm=clip_norm,
        clip_value=clip_value, variables=variables, gradients=gradients, accumulate=accumulate, loss_scale=loss_scale,
    )


def adam_w(
    loss: Tensor | None = None, rate: Operand = 0.001, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8,
    weight_decay: float = 0.01, clip_norm: float | None = None, clip_value: float | None = None, variables: Any = None,
    gradients: Any = None, accumulate: int = 1, loss_scale: float | None = None,
) -> None:
    """As `Adam`, but each step shrinks the variable itself by `rate * weight_decay`."""
    graph.apply(
        "AdamW", loss=loss, rate=rate, beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay,
        clip_norm=clip_norm, clip_value=clip_value, variables=variables, gradients=gradients, accumulate=accumulate,
        loss_scale=loss_scale,
    )


def all_reduce(x: Tensor, over: SizeLike, combine: str = "Add") -> Tensor:
    """The sum of `x` on all the ranks along the mesh axis `over`, or with `Mul`, `Min` or `Max` that combination."""
    return graph.apply("AllReduce", x=x, over=over, combine=combine)[0]


def all_gather(x: Tensor, over: SizeLike, axis: int = 0) -> Tensor:
    """The `x` of all the ranks, joined along `axis`. Scalars make a list."""
    return graph.apply("AllGather", x=x, over=over, axis=axis)[0]


def reduce_scatter(x: Tensor, over: SizeLike, axis: int = 0) -> Tensor:
    """This rank's `Shard` of what `AllReduce` adds up."""
    return graph.apply("ReduceScatter", x=x, over=over, axis=axis)[0]


def all_to_all(x: Tensor, over: SizeLike, split: int = 0, join: int = 0) -> Tensor:
    """Cuts `x` along `split` into an equal part for each rank, and joins along `join` the parts that this one gets."""
    return graph.apply("AllToAll", x=x, over=over, split=split, join=join)[0]


def broadcast_from(x: Tensor, over: SizeLike, root: int = 0) -> Tensor:
    """The `x` of the rank at position `root`. A negative one counts from the end."""
    return graph.apply("BroadcastFrom", x=x, over=over, root=root)[0]


def shift_ranks(x: Tensor, over: SizeLike, by: int = 1, wrap: bool = False) -> Tensor:
    """The `x` of the rank `by` positions before this one. Beyond the ends there are zeros, unless they `wrap` into a
    ring."""
    return graph.apply("ShiftRanks", x=x, over=over, by=by, wrap=wrap)[0]


def shard(x: Tensor, over: SizeLike, axis: int = 0) -> Tensor:
    """This rank's one of the equal parts of `x` along `axis`. Nothing is sent."""
    return graph.apply("Shard", x=x, over=over, axis=axis)[0]


def rank(over: SizeLike) -> Tensor:
    """The position of this rank along the mesh axis `over`, as an `I64` scalar."""
    return graph.apply("Rank", over=over)[0]


def custom(
    call: str, inputs: Sequence[Tensor], dtypes: Any, shapes: Sequence[Sequence[SizeLike]], blocks: Sequence[SizeLike],
    threads: Sequence[int], source: str, sizes: Sequence[SizeLike] = (), shared_bytes: SizeLike = 0,
    starts: Sequence[Tensor | None] = (),
) -> list[Tensor]:
    """Launches a kernel of your own, from the CUDA `source`. Each output is a result, with its one of `dtypes` and
    `shapes`, and starts with any contents or as its one of `starts`. `call` is C++ such as `"scale<f32>(in0, out0,
    size0, 0.5f)"`, on the `inputs`, the outputs and the `sizes`. `blocks` and `threads` have one to three extents. A
    file that has one is code, and loads only with `--allow-kernels`."""
    return graph.apply(
        "Custom", call=call, inputs=inputs, dtypes=dtypes, shapes=shapes, blocks=blocks, threads=threads, source=source,
        sizes=sizes, shared_bytes=shared_bytes, starts=starts,
    )


class Methods:
    """The operations that take a tensor first."""

    __slots__ = ()

    update = update
    add = add
    sub = sub
    mul = mul
    div = div
    rem = rem
    neg = neg
    not_ = not_
    and_ = and_
    or_ = or_
    xor = xor
    shl = shl
    shr = shr
    abs = abs
    sign = sign
    sqrt = sqrt
    rsqrt = rsqrt
    exp = exp
    exp2 = exp2
    expm1 = expm1
    log = log
    log2 = log2
    log10 = log10
    log1p = log1p
    sin = sin
    cos = cos
    tan = tan
    asin = asin
    acos = acos
    atan = atan
    sinh = sinh
    cosh = cosh
    tanh = tanh
    asinh = asinh
    acosh = acosh
    atanh = atanh
    erf = erf
    erfc = erfc
    floor = floor
    ceil = ceil
    round = round
    trunc = trunc
    pow = pow
    floor_div = floor_div
    fmod = fmod
    atan2 = atan2
    minimum = minimum
    maximum = maximum
    eq = eq
    ne = ne
    lt = lt
    le = le
    gt = gt
    ge = ge
    trunc_div = trunc_div
    square = square
    reciprocal = reciprocal
    logaddexp = logaddexp
    hypot = hypot
    signbit = signbit
    copysign = copysign
    isnan = isnan
    isinf = isinf
    isfinite = isfinite
    where = where
    clip = clip
    cast = cast
    bitcast = bitcast
    lgamma = lgamma
    digamma = digamma
    erfinv = erfinv
    bessel_j0 = bessel_j0
    bessel_j1 = bessel_j1
    bessel_y0 = bessel_y0
    bessel_y1 = bessel_y1
    bessel_i0 = bessel_i0
    bessel_i1 = bessel_i1
    bessel_i0e = bessel_i0e
    bessel_i1e = bessel_i1e
    bessel_k0 = bessel_k0
    bessel_k1 = bessel_k1
    bessel_k0e = bessel_k0e
    bessel_k1e = bessel_k1e
    real = real
    imag = imag
    conj = conj
    angle = angle
    complex = complex
    polar = polar
    relu = relu
    leaky_relu = leaky_relu
    elu = elu
    selu = selu
    celu = celu
    hardsigmoid = hardsigmoid
    hardswish = hardswish
    softsign = softsign
    mish = mish
    log_sigmoid = log_sigmoid
    sigmoid = sigmoid
    silu = silu
    softplus = softplus
    gelu = gelu
    gelu_tanh = gelu_tanh
    reshape = reshape
    flatten = flatten
    permute = permute
    transpose = transpose
    broadcast_to = broadcast_to
    expect_shape = expect_shape
    squeeze = squeeze
    unsqueeze = unsqueeze
    slice = slice
    narrow = narrow
    at = at
    flip = flip
    pad = pad
    roll = roll
    tile = tile
    repeat = repeat
    pad_edge = pad_edge
    pad_reflect = pad_reflect
    pad_symmetric = pad_symmetric
    pad_wrap = pad_wrap
    diagonal = diagonal
    trace = trace
    diag_embed = diag_embed
    diag = diag
    triu = triu
    tril = tril
    split = split
    chunk = chunk
    sum = sum
    prod = prod
    mean = mean
    var = var
    std = std
    min = min
    max = max
    argmin = argmin
    argmax = argmax
    any = any
    all = all
    logsumexp = logsumexp
    norm = norm
    cumsum = cumsum
    cumprod = cumprod
    cummin = cummin
    cummax = cummax
    sort = sort
    argsort = argsort
    top_k = top_k
    searchsorted = searchsorted
    segment_sum = segment_sum
    bincount = bincount
    histogram = histogram
    quantile = quantile
    median = median
    take = take
    gather = gather
    take_along_axis = take_along_axis
    embedding = embedding
    read_slice = read_slice
    one_hot = one_hot
    scatter = scatter
    scatter_along_axis = scatter_along_axis
    write_slice = write_slice
    measure = measure
    arange_to = arange_to
    nonzero = nonzero
    compress = compress
    repeat_by = repeat_by
    unique = unique
    while_ = while_
    each = each
    carry = carry
    history = history
    next = next
    last = last
    collect = collect
    cond_ = cond_
    pair = pair
    combined = combined
    grad = grad
    jacobian = jacobian
    stop_gradient = stop_gradient
    recomputed_from = recomputed_from
    cotangent = cotangent
    with_gradient = with_gradient
    interpolate = interpolate
    resize = resize
    dropout = dropout
    categorical = categorical
    gamma = gamma
    check_finite = check_finite
    print = print
    matmul = matmul
    linear = linear
    solve = solve
    inverse = inverse
    solve_triangular = solve_triangular
    cholesky = cholesky
    cholesky_solve = cholesky_solve
    lu = lu
    det = det
    slogdet = slogdet
    logdet = logdet
    eigh = eigh
    eigvalsh = eigvalsh
    qr = qr
    svd = svd
    svdvals = svdvals
    pinv = pinv
    lstsq = lstsq
    matrix_exp = matrix_exp
    fft = fft
    ifft = ifft
    rfft = rfft
    irfft = irfft
    softmax = softmax
    log_softmax = log_softmax
    layer_norm = layer_norm
    rms_norm = rms_norm
    attention = attention
    attention_with_logsumexp = attention_with_logsumexp
    conv = conv
    conv_transpose = conv_transpose
    max_pool = max_pool
    avg_pool = avg_pool
    adaptive_avg_pool = adaptive_avg_pool
    adaptive_max_pool = adaptive_max_pool
    batch_norm = batch_norm
    batch_norm_training = batch_norm_training
    group_norm = group_norm
    instance_norm = instance_norm
    mse_loss = mse_loss
    l1_loss = l1_loss
    huber_loss = huber_loss
    binary_cross_entropy_with_logits = binary_cross_entropy_with_logits
    kl_div = kl_div
    nll_loss = nll_loss
    cross_entropy = cross_entropy
    all_reduce = all_reduce
    all_gather = all_gather
    reduce_scatter = reduce_scatter
    all_to_all = all_to_all
    broadcast_from = broadcast_from
    shift_ranks = shift_ranks
    shard = shard
