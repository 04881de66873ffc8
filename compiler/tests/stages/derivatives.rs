//! Every rule of differentiation against finite differences in `F64`, to the second order and in every mode.

use symfuse_compiler::array::Array;
use symfuse_compiler::differentiate::differentiate;
use symfuse_compiler::dtype::DType::*;
use symfuse_compiler::graph::{Attention, Combine, Conv, Graph, Loop, Pool, Tensor};
use symfuse_compiler::ir::{Core, Kind, SourceId};
use symfuse_compiler::reference::evaluate_nodes;
use symfuse_compiler::size::Sizes;

const STEP: f64 = 1e-6;

/// Distinct numbers between 0.1 and 0.9 that follow no pattern of the indices.
fn scattered(count: usize, salt: f64) -> Vec<f64> {
    (0..count).map(|at| 0.1 + 0.8 * ((at * at) as f64 * 0.618_034 + at as f64 * 0.414_214 + salt).fract()).collect()
}

/// Weights in the shape of `x`, which differ from element to element.
fn weights(x: Tensor<'_>) -> Tensor<'_> {
    let positions = x.graph().ones(F64, x.shape()).reshape([-1]).cumsum(0);
    (positions * 1.7).sin().reshape(x.shape())
}

fn indices<'g>(x: Tensor<'g>, shape: &[usize], values: &[i64]) -> Tensor<'g> {
    x.graph().constant(Array::new(shape, values).unwrap())
}

/// The first `count` outputs of `core` at `x`.
fn outputs(core: &Core, count: usize, shape: &[usize], x: &[f64]) -> Vec<Vec<f64>> {
    let sizes = core.interface.bind(&Sizes::new(), &[(SourceId::new(0), shape)]).unwrap();
    let wanted: Vec<_> = core.results().take(count).collect();
    let arrays = evaluate_nodes(core, &sizes, &[Array::new(shape, x).unwrap()], &wanted).unwrap();
    arrays.iter().map(|array| array.to_vec().unwrap()).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[track_caller]
fn assert_close(what: &str, got: &[f64], expected: &[f64]) {
    let is_close = |(got, expected): (&f64, &f64)| (got - expected).abs() <= 2e-6 * (1.0 + expected.abs());
    assert!(got.len() == expected.len() && got.iter().zip(expected).all(is_close), "{what}: {got:?}, not {expected:?}");
}

/// Checks every derivative of `f` at `point`, with a named size for the first axis.
#[track_caller]
fn agrees_at(shape: &[usize], point: &[f64], f: impl Fn(Tensor<'_>) -> Tensor<'_>) {
    let g = Graph::new();
    let sizes = [g.size("n").hint(shape[0] as u64)].into_iter().chain(shape[1..].iter().map(|&size| g.dim(size)));
    let x = g.input("x", F64, sizes.collect::<Vec<_>>());
    let y = f(x);
    let (w, v) = (weights(y), weights(x));
    // The square makes the cotangent vary, so that the second order differentiates each rule by its cotangent too.
    let grad = (y * w + y.square()).sum(..).grad(x);
    let tangent = y.jvp([x], [v]);
    let second = [grad.vjp([x], v)[0], grad.jvp([x], [v]), (tangent * (w + y * 2.0)).sum(..).grad(x)];
    for (at, output) in [y, grad, w, v, tangent, y.jacobian(x)].into_iter().chain(second).enumerate() {
        g.output(at.to_string(), output);
    }
    let core = differentiate(&g.core().unwrap()).unwrap();
    let all = outputs(&core, 9, shape, point);
    let [y, grad, w, v, tangent, jacobian, second @ ..] = &all[..] else { unreachable!() };

    let slope = |output: usize, direction: &[f64]| -> Vec<f64> {
        let [above, below] = [STEP, -STEP].map(|step| {
            let moved: Vec<_> = point.iter().zip(direction).map(|(x, along)| x + step * along).collect();
            outputs(&core, output + 1, shape, &moved).remove(output)
        });
        above.iter().zip(below).map(|(above, below)| (above - below) / (2.0 * STEP)).collect()
    };
    let unit = |at: usize| Vec::from_iter((0..point.len()).map(|other| f64::from(other == at)));
    let columns: Vec<_> = (0..point.len()).map(|at| slope(0, &unit(at))).collect();
    let cotangent: Vec<_> = y.iter().zip(w).map(|(y, w)| w + 2.0 * y).collect();
    assert_close("gradient", grad, &Vec::from_iter(columns.iter().map(|column| dot(column, &cotangent))));
    assert_close("tangent", tangent, &slope(0, v));
    let rows = (0..y.len()).flat_map(|row| columns.iter().map(move |column| column[row]));
    assert_close("Jacobian", jacobian, &rows.collect::<Vec<_>>());
    for (mode, got) in ["reverse of reverse", "forward of reverse", "reverse of forward"].iter().zip(second) {
        assert_close(mode, got, &slope(1, v));
    }
}

#[track_caller]
fn agrees(shape: &[usize], f: impl Fn(Tensor<'_>) -> Tensor<'_>) {
    agrees_at(shape, &scattered(shape.iter().product(), 0.3), f);
}

#[test]
fn functions_of_one_operand() {
    macro_rules! each {
        ($($function:ident)*) => { $(agrees(&[3], |x| x.$function());)* };
    }
    each!(abs sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh atanh);
    each!(erf erfc sign floor sigmoid silu softplus gelu gelu_tanh relu);
    agrees(&[3], |x| (x + 1.0).acosh() - (-x).abs() + x.pow(3.0) * x.pow(-1.5) + x.pow(1.0) * x.pow(0.0));
    agrees_at(&[3], &[0.0, -2.0, 30.0], |x| x.softplus() + x.silu() + x.gelu_tanh() + x.sigmoid() + x.pow(2.0));
}

#[test]
fn functions_of_two_operands() {
    macro_rules! each {
        ($($function:expr),*) => { $(agrees(&[2, 3], |x| $function(x.at(0, 0) * 5.0, x.at(0, 1)));)* };
    }
    use std::ops::{Add, Div, Mul, Rem, Sub};
    each!(Add::add, Sub::sub, Mul::mul, Div::div, Rem::rem, Tensor::fmod, Tensor::pow, Tensor::atan2);
    agrees(&[2, 3], |x| x.maximum(x.flip(1) * 0.9) * x.minimum(0.5) + x.gt(0.5).select(x.sin(), x.exp()));
}

#[test]
fn a_zero_cotangent_still_has_a_derivative() {
    agrees_at(&[2], &[1.0, 4.0], |x| (x.sqrt() - 2.0).square());
}

#[test]
fn reductions_and_scans() {
    agrees(&[2, 3, 2], |x| x.sum([0, 2]) * x.max([0, 2]) + x.min([0, 2]) + x.prod([0, 2]) * 50.0);
    agrees(&[2, 3], |x| x.var(1) + x.std(1) + x.norm(1) + x.norm_with(1, false, 3.0) + x.logsumexp(1));
    agrees(&[2, 4], |x| x.cumsum(1) + x.cumprod(1) + x.cummax(1) * x.cummin(0) + x.sort(1) * x.top_k(1, 1)[0]);
    let zeros = [0.0, 2.0, 3.0, 0.5, 1.5, 0.0, 2.0, 0.0, 0.0, 0.0, 0.0, 2.0];
    agrees_at(&[3, 4], &zeros, |x| x.prod(1));
    agrees_at(&[3, 4], &zeros, |x| x.cumprod(1));
}

#[test]
fn products_and_networks() {
    agrees(&[2, 3], |x| x.matmul(x.t()).matmul(x.sin()) + x.linear(x.t().matmul(x), x.at(0, 0)));
    agrees(&[2, 2, 3], |x| x.matmul(x.at(0, 0).t().unsqueeze(0)));
    agrees(&[2, 3], |x| x.softmax(0) + x.softmax(1) * x.log_softmax(1) + x.exp() / x.exp().sum_keepdims(1));
    agrees(&[2, 4], |x| x.layer_norm(x.at(0, 0), x.at(0, 1), 1e-5) + x.rms_norm(x.at(0, 1), 1e-5));
    agrees(&[2, 3], |x| x.narrow(0, 0, 2).cross_entropy(indices(x, &[2], &[2, 0])));
    agrees_at(&[1, 3], &[1.0, 0.0, 1.0], |x| x.log_softmax(1));
    agrees(&[2, 3, 2], |x| x.attention_with(x.sin(), x.exp(), Attention::new().causal()));
    agrees(&[2, 1, 5], |x| x.conv(x.narrow(2, 1, 3), None, Conv::new().stride(2).padding(1)));
}

#[test]
fn gathers_and_scatters() {
    agrees(&[3, 2], |x| x.take(indices(x, &[2, 2], &[2, 0, -1, 2]), 0) + x.take(indices(x, &[], &[-2]), 0));
    agrees(&[2, 3], |x| x.narrow(0, 0, 2).take_along_axis(indices(x, &[2, 1], &[-1, 1]), 1));
    for combine in [Combine::Assign, Combine::Add, Combine::Mul, Combine::Min, Combine::Max] {
        agrees(&[2, 3], |x| x.at(0, 0).scatter([indices(x, &[3], &[2, 0, -1])], x.at(0, 1), 0, combine));
    }
    let zeros = [0.0, 2.0, 0.0, 3.0, 0.0, 0.5];
    agrees_at(&[2, 3], &zeros, |x| x.at(0, 0).scatter([indices(x, &[3], &[0, 2, 2])], x.at(0, 1), 0, Combine::Mul));
}

#[test]
fn views_and_concats() {
    agrees(&[2, 6], |x| {
        let [a, b, c] = x.chunk(1);
        x.graph().concat([a * c, b.sin(), x.slice_step(1, .., -2), x.narrow(1, 1, 3), a], 1)
    });
    agrees(&[1, 1, 5, 4], |x| x.max_pool(Pool::new(3).stride(2).padding(1)) * x.avg_pool(Pool::new(2)).sum(..));
    agrees(&[3], |x| x.unsqueeze(1) * x.slice(0, 2..) + x.slice(0, 1..).sum(0) * x.slice(0, ..1));
}

fn recurrent(x: Tensor<'_>, how: Loop) -> Tensor<'_> {
    let g = x.graph();
    let [last, all] = g.repeat(how, |step| {
        let (h, count) = (step.carry(x.sum(0)), step.carry(g.zeros(I64, [1])));
        let next = (h * x.mean(0) + step.each(x, 0) * count.cast(F64) * 0.2).sin();
        step.next(h, next);
        step.next(count, count + 1);
        [step.last(h), step.collect(next * h, 0)]
    });
    last + all
}

#[test]
fn loops() {
    for (trips, reverse, recompute) in [(3, false, false), (3, true, false), (7, false, true), (5, true, true)] {
        agrees(&[trips, 2], |x| recurrent(x, Loop::over_slices().reverse(reverse).recompute(recompute)));
    }
    agrees(&[0, 2], |x| recurrent(x, Loop::over_slices().recompute(true)));
    agrees(&[2, 2], |x| {
        x.graph().repeat(2, |step| {
            let outer = step.carry(x);
            step.next(outer, recurrent(outer * x, Loop::over_slices()));
            [step.last(outer)]
        })[0]
    });
}

#[test]
fn a_gradient_inside_a_loop() {
    // Gradient descent, whose step depends on what the gradient is taken by in ways that do not vary with the loop.
    agrees(&[3], |x| {
        let curved = x.sin().reshape([-1, 1]).squeeze(1);
        x.graph().repeat(3, |step| {
            let at = step.carry(x * 0.5);
            let [by_state, by_outer] = (at * at * curved).sum(..).grads([at, x])[..] else { unreachable!() };
            step.next(at, at - by_state * 0.1 + by_outer * 0.2);
            [step.last(at)]
        })[0]
    });
}

#[test]
fn given_and_recomputed_gradients() {
    agrees(&[3], |x| x.stop_gradient().sin().with_gradient([x], |dy| [dy * x.cos()]));
    agrees(&[2, 2], |x| {
        let twice = (0..2).fold(x.sin(), |h, _| h.matmul(x.t()).tanh().matmul(h).softmax(1).recomputed_from([h]));
        (twice * x).recomputed_from([x])
    });
}

/// Chains of views, chosen by a fixed generator. Each element of `x` must get the sum of the weights of its copies.
#[test]
fn the_transpose_of_any_view_is_exact() {
    let mut state = 1u64;
    let mut below = |limit: i64| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as i64 % limit
    };
    let mut scatters = 0;
    for chain in 0..240 {
        let g = Graph::new();
        let rows = if chain % 2 == 0 { g.size("n").hint(4) } else { g.dim(4) };
        let x = g.input("x", F64, (rows, 6, 2));
        let mut y = x;
        for _ in 0..=below(4) {
            let (axis, other, k) = (below(y.rank() as i64), below(y.rank() as i64), below(3));
            y = match below(14) {
                0 | 1 => y.transpose(axis, other),
                2 => y.flatten_axes(axis.min(other), axis.max(other)),
                3 => y.slice_step(axis, k.., 1 + below(3)),
                4 => y.flip(axis),
                5 => y.pad(axis, k, below(2)),
                6 => y.unsqueeze(axis).repeat(axis, 2),
                7 => y.repeat(axis, 2),
                8 => y.roll(axis, k + 1),
                9 if y.dim(axis).as_constant().is_some_and(|size| size > 2) => y.pad_edge(axis, k, 1),
                10 if y.dim(axis).as_constant().is_some_and(|size| size > 2) => y.pad_reflect(axis, k, 1),
                11 if axis != other => y.diagonal_with(k - 1, axis, other),
                12 => y.unsqueeze(0).repeat(0, 3).reshape([-1]).reshape([-1, 3]),
                _ => y.slice(axis, ..-1),
            };
        }
        let w = weights(y);
        [y, w, y.vjp([x], w)[0]].into_iter().enumerate().for_each(|(at, output)| g.output(at.to_string(), output));
        let core = differentiate(&g.core().unwrap()).unwrap();
        scatters += usize::from(core.nodes().iter().any(|node| matches!(node.kind, Kind::Scatter(..))));
        for rows in if chain % 2 == 0 { &[0, 1, 5][..] } else { &[4] } {
            let shape = [*rows, 6, 2];
            if core.interface.bind(&Sizes::new(), &[(SourceId::new(0), &shape)]).is_err() {
                continue;
            }
            // Each element holds its own number, and padding 0.
            let all = outputs(&core, 3, &shape, &Vec::from_iter((1..=rows * 12).map(|number| number as f64)));
            let mut expected = vec![0.0; rows * 12 + 1];
            all[0].iter().zip(&all[1]).for_each(|(number, weight)| expected[*number as usize] += weight);
            assert_close(&format!("{rows} rows of\n{core}"), &all[2], &expected[1..]);
        }
    }
    assert!(scatters < 12, "{scatters} chains fell back on a scatter");
}
