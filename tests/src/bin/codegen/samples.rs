//! Small graphs of large tensors, which reach every template between them.

use symfuse::device::{CustomOp, Source};
use symfuse::prelude::*;

/// Gives a graph's outputs, and may change its options.
pub type Sample = for<'g> fn(&'g Graph, &mut Options) -> Vec<Tensor<'g>>;

pub const SAMPLES: &[(&str, Sample)] = &[
    ("transpose", |g, _| vec![g.input("x", F32, [2048, 1000]).t() + 1.0]),
    ("stencil", |g, _| {
        let step = |u| {
            let padded = Tensor::pad(u, 0, 1, 1).pad(1, 1, 1);
            let shifted = |down, right| padded.narrow(0, down, 4096).narrow(1, right, 4096);
            shifted(0, 1) + shifted(2, 1) + shifted(1, 0) + shifted(1, 2)
        };
        vec![step(step(g.input("u", F32, [4096, 4096])))]
    }),
    ("large_gather", |g, _| {
        let (table, at) = (g.input("table", F32, [1 << 24]), g.input("at", I64, [1 << 24]));
        Vec::from_iter((0..8).map(|step| table.take(at + step, 0)).reduce(|a, b| a * 3.0 + b))
    }),
    ("many_small_maps", |g, _| (1..9).map(|at| g.input(format!("x{at}"), F32, [at * 100]).exp()).collect()),
    ("small_operands", |g, _| vec![g.input("a", F32, [37, 67]).tanh().matmul(g.input("b", F32, [67, 45]).sin())]),
    ("reductions", |g, _| {
        let x = g.input("x", F32, [65_536, 512]);
        vec![x.sum(0), x.max(1), g.input("y", F32, [4096, 4096]).sum(0), g.input("z", BF16, [512, 50_257]).softmax(1)]
    }),
    ("matmuls", |g, options| {
        options.tf32 = true;
        let (w, v) = (g.weight("w", BF16, [4096, 2048]), g.input("v", F32, [1024, 1024]));
        vec![g.input("few", BF16, [4, 2048]).matmul(w.t()), g.input("many", BF16, [1000, 4096]).matmul(w), v.matmul(v)]
    }),
    ("convolution", |g, _| {
        vec![g.input("x", F32, [8, 64, 56, 56]).conv(g.weight("w", F32, [64, 64, 3, 3]), None, Conv::new())]
    }),
    ("depthwise_convolution", |g, _| {
        let image = g.input("x", F16, [8, 56, 56, 64]).permute([0, 3, 1, 2]);
        vec![image.conv(g.weight("w", F16, [64, 1, 5, 5]), None, Conv::new().groups(64)).relu().permute([0, 2, 3, 1])]
    }),
    ("filter_gradient", |g, _| {
        let (image, filters) = (g.input("x", F16, [8, 28, 28, 64]), g.input("w", F16, [64, 1, 3, 3]));
        let y = image.permute([0, 3, 1, 2]).conv(filters, None, Conv::new().groups(64)).permute([0, 2, 3, 1]);
        y.vjp([filters], g.input("dy", F16, y.shape()))
    }),
    ("quantised_gemv", |g, _| {
        let weights = g.weight("codes", I8, [4096, 4096]).cast(F16) * g.weight("scales", F16, [4096, 1]);
        vec![g.input("x", F16, [4, 4096]).linear(weights, None)]
    }),
    ("attention_gradient", |g, _| {
        let [q, k, v] = ["q", "k", "v"].map(|name| g.input(name, BF16, [2, 4, 1024, 64]));
        q.attention_with(k, v, Attention::new().causal()).square().sum(..).grads([q, k, v])
    }),
    ("masked_attention", |g, _| {
        let [q, k, v] = ["q", "k", "v"].map(|name| g.input(name, BF16, [4, 8, 2048, 64]));
        vec![q.attention_with(k, v, Attention::new().mask(g.input("mask", Bool, [2048, 2048])))]
    }),
    ("decoding_attention", |g, _| {
        let [k, v] = ["k", "v"].map(|name| g.input(name, BF16, [4, 8192, 64]));
        vec![g.input("q", BF16, [4, 1, 64]).attention_with(k, v, Attention::new())]
    }),
    ("f32_attention", |g, _| {
        let [q, k, v] = ["q", "k", "v"].map(|name| g.input(name, F32, [32, 4096, 64]));
        vec![q.attention_with(k, v, Attention::new().causal())]
    }),
    ("scatters", |g, _| {
        let add = |(bins, width): (usize, usize)| {
            let (at, rows) = (g.input(format!("at{bins}"), I64, [300_000]), [300_000, width]);
            g.zeros(F32, [bins, width]).scatter_add([at], g.input(format!("x{bins}"), F32, rows))
        };
        let assigned = g.input("cache", F32, [4096, 64]).write_slice(0, g.input("at", I64, ()), g.ones(F32, [3, 64]));
        vec![add((64, 4)), add((100_000, 1)), add((70_000, 256)), assigned]
    }),
    ("scans", |g, _| vec![g.input("x", F32, [4096, 512]).cumsum(1), g.input("y", I32, [1 << 22]).cumsum(0)]),
    ("sorts", |g, _| {
        let (short, long) = (g.input("short", F32, [64, 1500]), g.input("long", F32, [2, 1 << 20]));
        let columns = g.input("columns", F32, [1 << 16, 3]);
        [&[short.sort(1), long.argsort(1), columns.sort(0)][..], &long.top_k(10, 1)].concat()
    }),
    ("systems", |g, _| {
        let (a, b) = (g.input("a", F32, [300, 300]), g.input("b", F32, [300, 40]));
        vec![a.solve(b), a.cholesky().cholesky_solve(b), g.input("small", F64, [1000, 4, 4]).det()]
    }),
    ("decompositions", |g, _| g.input("a", F32, [500, 24, 16]).svd().into()),
    ("transforms", |g, _| vec![g.input("z", C64, [64, 1000]).fft(1), g.input("x", F32, [3, 100_003]).rfft(1)]),
    ("thread_loop", |g, _| {
        let (decay, xs) = (g.input("decay", F32, [4096]), g.input("xs", F32, [500, 4096]));
        g.scan([decay], [xs], |[h], [x]| ([h * decay + x], [h.tanh()])).1.into()
    }),
    ("recurrent_loop", |g, _| {
        let (w, xs) = (g.weight("w", F16, [256, 256]), g.input("xs", F16, [100, 32, 256]));
        g.scan([xs.at(0, 0)], [xs], |[h], [x]| ([(h.matmul(w) + x).tanh()], [h])).1.into()
    }),
    ("texture", |g, _| {
        let (table, points) = (g.input("table", F32, [256, 256]), ["u", "v"].map(|name| g.input(name, F32, [100_000])));
        vec![table.interpolate_by_texture(points, [(0.0, 1.0); 2], Outside::Edge)]
    }),
    ("custom", |g, _| {
        let source = Source::new("__global__ void negate(const f32* x, f32* y) { y[threadIdx.x] = -x[threadIdx.x]; }");
        let op = CustomOp::new(&source, "negate").input(g.input("x", F32, [32])).output(F32, [g.dim(32)]);
        // SAFETY: the graph is only compiled, so the kernel never runs.
        unsafe { op.threads(g.dim(32)).apply::<1>(g) }.into()
    }),
];
