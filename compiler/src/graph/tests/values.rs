//! What expansions compute. Every case also goes through RON, and must give the same bits.

use super::*;
use crate::dtype::DType::{self, *};
use crate::graph::{Attention, Span};
use crate::size::Size;

const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

#[track_caller]
fn expect(shape: &[usize], expected: &[f64], build: impl for<'g> Fn(&'g Graph) -> Tensor<'g>) -> DType {
    let g = Graph::new();
    g.output("y", build(&g));
    let y = run(&g, &[]).unwrap().remove(0);
    let reloaded = Graph::from_ron(&g.to_ron().unwrap(), "saved.ron").unwrap();
    assert_eq!(run(&reloaded, &[]).unwrap()[0], y);
    let got = floats(&y);
    let close = |(a, b): (&f64, &f64)| {
        a == b || (a.is_nan() && b.is_nan()) || (b.is_finite() && (a - b).abs() <= 2e-5 * b.abs())
    };
    assert_eq!((y.shape(), got.len()), (shape, expected.len()));
    assert!(got.iter().zip(expected).all(close), "{got:?} is not {expected:?}");
    y.dtype()
}

fn vector<'g>(g: &'g Graph, values: &[f64]) -> Tensor<'g> {
    g.constant(values.to_vec()).cast(F32)
}

fn counting<'g>(g: &'g Graph, shape: &[usize]) -> Tensor<'g> {
    g.arange(shape.iter().product::<usize>()).reshape(shape).cast(F32)
}

#[test]
fn arithmetic() {
    expect(&[2], &[-1., -3.], |g| 1.0 - 2 * vector(g, &[1., 2.]));
    expect(&[2], &[-4., -4.], |g| g.constant(vec![-7, 7]).floor_div(g.constant(vec![2, -2])));
    expect(&[2], &[-3., 3.], |g| g.constant(vec![-7, 7]).trunc_div(2));
    expect(&[2], &[1., -1.], |g| g.constant(vec![-7, 7]) % g.constant(vec![2, -2]));
    expect(&[], &[44.], |g| (g.constant(200u8) + 100).cast(I32));
    expect(&[3], &[0., 2., 2.], |g| vector(g, &[0.5, 1.5, 2.5]).round());
    expect(&[2], &[1., 0.], |g| vector(g, &[3., 2.]).gt(2) & !vector(g, &[0., 0.]).isnan());
    expect(&[3], &[0., NAN, 1.], |g| vector(g, &[-2., NAN, 9.]).clip(0, 1));
    expect(&[3], &[1., 0., 0.], |g| vector(g, &[-INF, NAN, 9.]).isinf());
    expect(&[], &[-INF], |g| g.ones(F32, ()) / -0.0);
    expect(&[], &[1065353216.], |g| g.ones(F32, ()).bitcast(U32));
    assert_eq!(expect(&[2], &[1., 0.5], |g| g.constant(vec![true, false]).select(1, 0.5)), F32);
}

#[test]
fn activations() {
    expect(&[3], &[0., NAN, 5.], |g| vector(g, &[-1., NAN, 5.]).relu());
    expect(&[3], &[0., 1.3132617, 200.], |g| vector(g, &[-200., 1., 200.]).softplus());
    expect(&[3], &[0., 0.7310586, 1.], |g| vector(g, &[-200., 1., 200.]).sigmoid());
    expect(&[3], &[0., 0.7310586, 200.], |g| vector(g, &[-200., 1., 200.]).silu());
    expect(&[3], &[0., 0.8413447, 200.], |g| vector(g, &[-200., 1., 200.]).gelu());
    expect(&[4], &[0., -0.0454023, 0.841192, 200.], |g| vector(g, &[-200., -2., 1., 200.]).gelu_tanh());
}

#[test]
fn views() {
    expect(&[6], &[9., 1., 10., 2., 11., 3.], |g| {
        counting(g, &[3, 4]).slice_step(0, .., -2).slice(1, 1..).t().reshape([-1])
    });
    expect(&[2, 1, 2], &[0., 2., 1., 3.], |g| counting(g, &[1, 2, 2]).permute([2, 0, 1]));
    expect(&[2, 2], &[3., 2., 1., 0.], |g| counting(g, &[1, 2, 2]).squeeze(..).flip(..));
    expect(&[2, 2], &[0., 0., 1., 1.], |g| counting(g, &[2]).unsqueeze(-1).broadcast_to([2, 2]));
    expect(&[2], &[2., 5.], |g| counting(g, &[2, 3]).at(1, -1));
    expect(&[1, 4], &[0., 1., 2., 3.], |g| counting(g, &[1, 2, 2]).flatten_axes(1, 2));
    expect(&[3], &[0., 1., 0.], |g| g.zeros(F32, [1]).exp().pad(0, 1, 1));
    expect(&[3], &[-INF, -INF, 0.], |g| g.zeros(F32, [1]).pad_with(0, 2, 0, -INF));
    expect(&[2, 2], &[2., 0., 3., 1.], |g| {
        let [a, b] = counting(g, &[4]).chunk(0);
        g.stack([b, a], -1)
    });
    expect(&[4], &[1., 2., 3., 0.], |g| {
        let parts = counting(g, &[4]).split(0, [1, 3]);
        g.concat([parts[1], parts[0]], 0)
    });
}

#[test]
fn constants() {
    expect(&[3], &[5., 3., 1.], |g| g.arange_step(5, 0, -2));
    expect(&[0], &[], |g| g.arange(-3));
    expect(&[2, 2], &[1., 0., 0., 1.], |g| g.eye(F16, 2));
}

#[test]
fn a_triangle_far_from_the_matrix_keeps_all_or_nothing() {
    for (offset, upper) in [(i64::MAX, 0.), (-i64::MAX, 1.)] {
        expect(&[3, 3], &[upper; 9], |g| g.ones(F32, [3, 3]).triu(offset));
        expect(&[3, 3], &[1. - upper; 9], |g| g.ones(F32, [3, 3]).tril(offset));
    }
}

/// Python's `range(n)[start:stop:step]`.
fn python_slice(n: i64, start: Option<i64>, stop: Option<i64>, step: i64) -> Vec<f64> {
    let (low, high) = if step > 0 { (0, n) } else { (-1, n - 1) };
    let clamp = |end: i64| (if end < 0 { end + n } else { end }).clamp(low, high);
    let (first, last) = if step > 0 { (low, high) } else { (high, low) };
    let start = start.map_or(first, clamp);
    let stop = stop.map_or(last, clamp);
    (0..).map(|k| start + k * step).take_while(|at| (stop - at) * step > 0).map(|at| at as f64).collect()
}

#[test]
fn slices_of_a_named_size_clamp_as_numpy_does() {
    let ends = [None, Some(-4), Some(-1), Some(0), Some(2), Some(9)];
    for (start, stop) in ends.into_iter().flat_map(|start| ends.map(|stop| (start, stop))) {
        let g = Graph::new();
        let x = g.input("x", I64, [g.size("n")]);
        let steps = [-2, -1, 1, 3];
        for step in steps {
            let span = Span { start: start.map(Size::from), stop: stop.map(Size::from) };
            g.output(step.to_string(), x.slice_step(0, span, step));
        }
        for n in [0, 1, 2, 5] {
            let outputs = run(&g, &[Vec::from_iter(0..n).into()]).unwrap();
            for (step, y) in steps.into_iter().zip(outputs) {
                assert_eq!(floats(&y), python_slice(n, start, stop, step), "range({n})[{start:?}:{stop:?}:{step}]");
            }
        }
    }
}

#[test]
fn an_end_of_unknown_sign_counts_from_the_end_when_negative() {
    let g = Graph::new();
    let n = g.size("n");
    let x = g.input("x", I64, [n]);
    g.output("y", x.slice(0, ..n - 4));
    assert_eq!(x.slice(0, 1..).dim(0), x.slice(0, ..-1).dim(0));
    for n in 0..7 {
        assert_eq!(floats(&run(&g, &[Vec::from_iter(0..n).into()]).unwrap()[0]), python_slice(n, None, Some(n - 4), 1));
    }
}

#[test]
fn named_sizes_broadcast_where_they_are_one() {
    let g = Graph::new();
    let [a, b] = ["a", "b"].map(|name| g.input(name, I32, [g.size(name)]).reshape([-1, 2]));
    g.output("y", a * b);
    assert_eq!((a * b * a).shape(), (b * a).shape());
    let product = |a: &[i32], b: &[i32]| run(&g, &[a.to_vec().into(), b.to_vec().into()]).map(|y| floats(&y[0]));
    assert_eq!(product(&[1, 2], &[1, 2, 3, 4]).unwrap(), [1., 4., 3., 8.]);
    assert_eq!(product(&[1, 2, 3, 4], &[1, 2, 3, 4]).unwrap(), [1., 4., 9., 16.]);
    assert_eq!(product(&[], &[1, 2]).unwrap(), []);
    assert!(product(&[1; 4], &[1; 6]).unwrap_err().message.contains("(with a = 4, b = 6)"));
    assert!(product(&[1; 3], &[1; 2]).unwrap_err().message.contains("a is not a multiple of 2"));
}

#[test]
fn reductions() {
    expect(&[1, 2, 1], &[10., 18.], |g| counting(g, &[2, 2, 2]).sum_keepdims([-1, 0]));
    expect(&[], &[3.], |g| g.constant(3.0f32).sum(..));
    assert_eq!(expect(&[], &[2.], |g| g.constant(vec![true, false, true]).sum(..)), I64);
    expect(&[2], &[1., 1.], |g| g.ones(F32, [2, 0]).prod(1));
    expect(&[2], &[NAN, NAN], |g| g.ones(F32, [2, 0]).mean(1));
    expect(&[2], &[-INF, -INF], |g| g.ones(F32, [2, 0]).max_with(1, false, -INF));
    assert_eq!(expect(&[], &[60000.], |g| g.full(F16, [4], 60000).mean(..)), F16);
    expect(&[], &[1.25], |g| vector(g, &[10000., 10001., 10002., 10003.]).var(..));
    expect(&[], &[2.], |g| vector(g, &[1., 3., 5.]).std_with(0, false, 1));
    expect(&[], &[NAN], |g| vector(g, &[1., NAN, 5., NAN]).max(0));
    expect(&[], &[1.], |g| vector(g, &[1., NAN, 5., NAN]).argmax(0));
    expect(&[], &[1.], |g| matrix(g, &[2, 3], &[0., 9., 0., 9., 0., 0.]).t().argmax(..));
    expect(&[2, 1], &[0., 1.], |g| matrix(g, &[2, 3], &[0., 9., 0., 9., 0., 0.]).cast(U8).argmin_keepdims(1));
    expect(&[2], &[0., 1.], |g| counting(g, &[2, 2]).all(1));
    expect(&[2], &[0., 0.], |g| g.ones(Bool, [2, 0]).any(1));
    expect(&[], &[1000. + 2f64.ln()], |g| vector(g, &[1000., 1000.]).logsumexp(0));
    expect(&[], &[-INF], |g| vector(g, &[-INF, -INF]).logsumexp(0));
    expect(&[], &[INF], |g| vector(g, &[INF, 1.]).logsumexp(0));
    expect(&[], &[500.], |g| vector(g, &[300., -400.]).cast(F16).norm(0));
    for (ord, norm) in [(1., 7.), (3., 91f64.cbrt()), (INF, 4.)] {
        expect(&[], &[norm], |g| vector(g, &[3., -4.]).norm_with(0, false, ord));
    }
}

#[test]
fn indexing() {
    expect(&[2], &[30., 10.], |g| vector(g, &[10., 20., 30.]).take(g.constant(vec![-1, -3]), 0));
    expect(&[2, 2], &[2., 3., 6., 7.], |g| counting(g, &[2, 2, 2]).take(g.constant(1u8), 1));
    expect(&[1, 2, 2], &[4., 5., 0., 1.], |g| counting(g, &[3, 2]).embedding(g.constant(vec![2, 0]).unsqueeze(0)));
    expect(&[2, 1], &[2., 3.], |g| counting(g, &[2, 3]).take_along_axis(g.constant(vec![2, 0]).unsqueeze(1), 1));
    expect(&[2, 2], &[2., 0., 5., 3.], |g| {
        counting(g, &[2, 3]).take_along_axis(g.constant(vec![2, 0]).unsqueeze(0), 1)
    });

    let faults = |build: &dyn for<'g> Fn(Tensor<'g>) -> Tensor<'g>| {
        let g = Graph::new();
        g.output("y", build(counting(&g, &[200])));
        assert!(run(&g, &[]).unwrap_err().message.contains("out of range"));
    };
    faults(&|x| x.slice(0, ..2).take(x.graph.constant(2), 0));
    faults(&|x| x.take(x.graph.constant(u64::MAX), 0));
    faults(&|x| x.cross_entropy(x.graph.constant(-100)));
}

#[test]
fn products() {
    expect(&[], &[5.], |g| counting(g, &[3]).matmul(counting(g, &[3])));
    expect(&[2], &[5., 14.], |g| counting(g, &[2, 3]).matmul(counting(g, &[3])));
    expect(&[2, 2], &[2., 3., 6., 7.], |g| counting(g, &[2]).matmul(counting(g, &[2, 2, 2])));
    expect(&[2, 1, 2], &[2., 3., 6., 11.], |g| counting(g, &[2, 1, 2]).matmul(counting(g, &[2, 2])));
    expect(&[2, 2, 1, 1], &[1., 3., 3., 13.], |g| counting(g, &[2, 1, 1, 2]).matmul(counting(g, &[2, 2, 1])));
    expect(&[2, 2], &[1.; 4], |g| g.ones(F32, [2, 0]).matmul(g.ones(F32, [0, 2])) + 1);
    expect(&[1, 2], &[5., 15.], |g| counting(g, &[1, 3]).linear(counting(g, &[2, 3]), counting(g, &[2])));
}

#[test]
fn networks() {
    expect(&[2], &[0., 1.], |g| (vector(g, &[0.1, 0.7]) * 1e12).softmax(0));
    expect(&[2], &[NAN, NAN], |g| vector(g, &[-INF, -INF]).softmax(0));
    expect(&[2, 2], &[0.25, 0.5, 0.75, 0.5], |g| matrix(g, &[2, 2], &[0., 0., 3f32.ln(), 0.]).softmax(0));
    expect(&[2], &[-4.248354e-18, -40.], |g| vector(g, &[0., -40.]).log_softmax(0));
    expect(&[3], &[-2f64.ln(), -2f64.ln(), -INF], |g| vector(g, &[7., 7., -INF]).log_softmax(0));
    expect(&[2], &[-1., 4.], |g| vector(g, &[10., 14.]).layer_norm(vector(g, &[2., 3.]), vector(g, &[1., 1.]), 0));
    expect(&[2], &[1., -1.], |g| vector(g, &[1000., -1000.]).cast(F16).rms_norm(None, 1e-12));
    expect(&[], &[(4f64.ln() + 2f64.ln()) / 2.], |g| {
        matrix(g, &[2, 2], &[0., 3f32.ln(), 5., 5.]).cross_entropy(g.constant(vec![0, 1]))
    });
}

#[test]
fn attention() {
    fn attend<'g>(g: &'g Graph, queries: usize, options: Attention<'g>) -> Tensor<'g> {
        g.zeros(F32, [queries, 1]).attention_with(g.zeros(F32, [2, 1]), matrix(g, &[2, 1], &[2., 4.]), options)
    }
    expect(&[2, 1], &[3., 0.], |g| {
        attend(g, 2, Attention::new().mask(matrix(g, &[2, 2], &[1., 1., 0., 0.]).cast(Bool)))
    });
    expect(&[1, 1], &[3.5], |g| attend(g, 1, Attention::new().mask(vector(g, &[0., 3f64.ln()]))));
    expect(&[3, 1], &[0., 2., 3.], |g| attend(g, 3, Attention::new().causal()));
    // The scores are 0 and 4 / sqrt(4).
    expect(&[1, 1], &[0.8807971], |g| {
        g.ones(F32, [1, 4]).attention(counting(g, &[2, 1]).broadcast_to([2, 4]), counting(g, &[2, 1]))
    });
}

#[test]
fn a_compound_function_of_halves_casts_once_each_way() {
    let g = Graph::new();
    g.output("y", g.input("x", BF16, [4, 8]).layer_norm(None, None, 1e-5));
    assert_eq!(g.core().unwrap().to_string().matches("cast<").count(), 2);
}
