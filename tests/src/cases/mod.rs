//! The cases, one file to a topic.

use crate::suite::Suite;

macro_rules! topics {
    ($($topic:ident,)*) => {
        $(mod $topic;)*

        pub fn all() -> Suite {
            let mut suite = Suite::default();
            $(
                suite.topic = stringify!($topic);
                $topic::cases(&mut suite);
            )*
            suite
        }
    };
}
#[rustfmt::skip]
topics!(
    accuracy,
    algebra,
    alignment,
    bf16x6,
    by_products,
    concatenation,
    control,
    debugging,
    decompositions,
    direct_convolution,
    attention,
    custom,
    faults,
    files,
    formulas,
    fourier,
    functions,
    gradients,
    halves,
    host,
    indexing,
    inspecting,
    integers,
    kernels,
    libraries,
    loops,
    loops_in_kernels,
    linear,
    measured,
    memory,
    gathered_operands,
    models,
    networks,
    operations,
    products,
    programs,
    quantised,
    random,
    reductions,
    regrouping,
    rewrites,
    row_pieces,
    scale,
    scans,
    scatters,
    science,
    score_inputs,
    sizes,
    sorts,
    stencils,
    table,
    skeletons,
    shrunk,
    training,
    tensor_cores,
    views,
    windows,
    workloads,
);

const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;
