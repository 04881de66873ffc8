//! What the DSL says about mistakes.

use super::*;
use crate::dtype::DType::*;
use crate::ir::Init;

/// Checks that the mistake is blamed on the line of this call, and that its report has all of `parts`.
#[track_caller]
fn refused(parts: &[&str], mistake: impl for<'g> Fn(&'g Graph, Tensor<'g>) -> Tensor<'g>) {
    let g = Graph::new();
    let y = mistake(&g, g.input("x", F32, (g.size("batch"), 784)));
    g.output("y", y.softmax(3).split(0, [1, 2])[1].chunk::<2>(0)[1]);
    let error = g.core().unwrap_err();
    let location = error.location.clone().unwrap();
    let caller = std::panic::Location::caller();
    assert_eq!(&*location.file, caller.file());
    assert!((caller.line()..caller.line() + 3).contains(&location.line), "{error}");
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
}

#[test]
fn shapes() {
    refused(&["cannot multiply [batch, 784] by [512, 784]: the inner sizes 784 and 512", "transpose \"w\""], |g, x| {
        x.matmul(g.weight("w", F32, [512, 784]))
    });
    refused(&["cannot broadcast [batch, 784] with [10]"], |g, x| x + g.ones(F32, [10]));
    refused(&["cannot broadcast"], |g, x| x.pad(0, 2, 0) + g.ones(F32, (x.dim(0) + 3, 1)));
    refused(&["axis 2 is out of range for the shape [batch, 784]", "from -2 to 1"], |_, x| x.sum(2));
    refused(&["named twice"], |_, x| x.sum([1, -1]));
    refused(&["expected 3 axes"], |_, x| x.reshape(x.dims::<3>()));
    refused(&["cannot reshape [6] to [4, 2]"], |g, _| g.arange(6).reshape([4, 2]));
    refused(&["only one size may be -1"], |_, x| x.reshape([-1, -1]));
    refused(&["negative size"], |g, _| g.zeros(F32, [-2]));
    refused(&["too many elements"], |g, _| g.zeros(F32, [1i64 << 40, 1 << 40]));
    refused(&["too large"], |g, _| g.zeros(F32, [u64::MAX]));
    refused(&["cannot divide a size by 0"], |g, x| g.zeros(F32, [x.dim(0) / 0]));
    refused(&["cannot join [batch, 784] and [3]"], |g, x| g.concat([x, g.ones(F32, [3])], 0));
    refused(&["into 5 equal parts"], |_, x| x.chunk::<5>(1)[0]);
    refused(&["step cannot be 0"], |_, x| x.slice_step(0, .., 0));
    refused(&["which is empty"], |_, x| x.slice(1, ..0).max(1));
    refused(&["the weight [3] does not fit [batch, 784]"], |g, x| x.rms_norm(g.ones(F32, [3]), 1e-6));
    refused(&["in attention: cannot multiply"], |g, x| x.attention(g.ones(F32, [2, 3]), x));
}

#[test]
fn indices_and_equations() {
    refused(&["from axis 1 with 2 tensors"], |g, x| x.gather([g.arange(2); 2], 1));
    refused(&["in scatter: cannot broadcast [3] to [2, 784]"], |g, x| x.scatter_add([g.arange(2)], g.ones(F32, [3])));
    refused(&["a slice of 785 elements does not fit"], |g, x| x.read_slice(1, g.constant(0i64), 785));
    refused(&["cannot choose 785 elements"], |_, x| x.top_k(785, 1)[0]);
    refused(&["as it has none"], |_, x| x.slice(1, ..0).pad_wrap(1, 1, 0));
    refused(&["2 coordinates, but 1 ranges"], |_, x| x.interpolate([x, x], [(0.0, 1.0)]));
    refused(&["2 operand(s), but there are 1"], |g, x| g.einsum("ij,jk", [x]));
    refused(&["\"ijk\" does not fit a tensor with 2 axes"], |g, x| g.einsum("ijk", [x]));
    refused(&["the result cannot have `k`"], |g, x| g.einsum("ij->k", [x]));
    refused(&["'.' is neither a letter"], |g, x| g.einsum("..j", [x]));
    refused(&["`j` has size 3, but it is also 784"], |g, x| g.einsum("ij,j", [x, g.ones(F32, [3])]));
}

#[test]
fn random_numbers() {
    refused(&["1.5 is not a probability"], |_, x| x.dropout(1.5));
    refused(&["cannot draw u8 from 0..257"], |g, _| g.integers(U8, [2], 0, 257));
    refused(&["cannot draw f16 from 1..1.0001"], |g, _| g.uniform(F16, [2], 1, 1.0001));
    refused(&["before the first random numbers"], |g, x| (x.dropout(0.5), g.seed(1)).0);
}

#[test]
fn dtypes() {
    refused(&["f32[batch, 784] with f16[batch, 784]", "`cast` the f16 tensor to F32"], |_, x| x + x.cast(F16));
    refused(&["`/` needs floats", "floor_div"], |_, x| x.cast(I32) / 2);
    refused(&["0.5 does not fit i32", "F32"], |_, x| 0.5 * x.cast(I32));
    refused(&["300 does not fit u8"], |_, x| x.cast(U8) + 300);
    refused(&["does not fit f16, where it would be -inf"], |_, x| x.cast(F16) + -1e9);
    refused(&["exp needs floats, but was given i64[3]"], |g, _| g.arange(3).exp());
    refused(&["must be bool"], |_, x| x.select(1, 0));
    refused(&["indexing needs integers"], |_, x| x.take(x, 0));
}

#[test]
fn declarations() {
    refused(&["are called \"x\""], |g, _| g.weight("x", F32, ()));
    refused(&["drawn from 1..0"], |_, x| x.range(1, 0));
    let uniform = |low, high| Init::Uniform { low, high, seed: 0 };
    refused(&["does not fit f16"], |g, _| g.weight("w", F16, [4]).init(uniform(0.0, 1e6)));
    refused(&["does not fit u8"], |g, _| g.weight("w", U8, [4]).init(uniform(-5.0, 2.5)));
    refused(&["does not fit u8"], |g, _| g.weight("w", U8, [4]).init(uniform(0.0, 256.5)));
    refused(&["only an input"], |_, x| x.exp().default(1.0));
    refused(&["only a variable"], |g, x| (g.update(x, x), x).1);

    let g = Graph::new();
    let other = Graph::new();
    assert!(g.core().unwrap_err().message.contains("no outputs"));
    g.output("y", g.ones(F32, ()) + other.ones(F32, ()));
    assert!(g.check().unwrap_err().message.contains("another graph"));
}
