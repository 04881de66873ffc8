//! The kernels that only some shapes reach: long and odd rows, stencils, transposes and batches of maps.

use symfuse::prelude::*;

use crate::compare::Closeness::Exact;
use crate::suite::Suite;

/// `x` moved by `down` and `right` along its last two axes, with zeros moving in.
fn shifted(x: Tensor<'_>, down: i32, right: i32) -> Tensor<'_> {
    let padded = x.pad(-2, 4, 4).pad(-1, 4, 4);
    padded.narrow(-2, 4 + down, x.dim(-2)).narrow(-1, 4 + right, x.dim(-1))
}

pub fn cases(s: &mut Suite) {
    s.case("counters_share_a_launch", |t| {
        (0..5).for_each(|_| t.is_right(t.random(I64, ()) + 1));
        t.launches(1);
    });
    s.program("tuning_spares_the_variables_and_is_remembered", accumulate, tune);
    s.case("rows_of_odd_length_are_peeled", |t| {
        let (x, w) = (t.random(BF16, [11, 1027]), t.random(BF16, [1027]));
        t.is_right((x * w).softmax(1));
        let y = t.random(I32, (5, t.size("n")));
        [y - y.max_keepdims(1), y.sum(1), y.argmax(1)].into_iter().for_each(|z| t.as_on_cpu(z, Exact));
        [129, 130, 20_003].into_iter().for_each(|n| t.at([("n", n)]));
    });
    s.twins("long_rows_are_held", |t| {
        for (dtype, length) in [(F32, 10_000), (BF16, 50_257), (F16, 131_072), (F32, 300_001)] {
            t.is_right(t.random(dtype, [9, length]).softmax(1));
        }
    });
    s.case("rows_and_columns_share_a_pass", |t| {
        let (x, dy) = (t.random(BF16, (t.size("rows").hint(100_000), 520)), t.random(BF16, (t.size("rows"), 520)));
        let centred = x.cast(F32) - x.cast(F32).mean_keepdims(1);
        let scaled = centred * dy.cast(F32);
        [(centred - scaled.mean_keepdims(1)).cast(BF16), scaled.sum(0).cast(BF16), dy.sum(0)].into_iter().for_each(|z| t.is_right(z));
        t.launches(2);
        [1, 5, 301].into_iter().for_each(|rows| t.at([("rows", rows)]));
    });
    s.case("odd_rows_and_columns_share_a_pass", |t| {
        let rows = t.size("rows").hint(1 << 22);
        for columns in [6, 131, 2051] {
            let x = t.random(I32, (rows, columns));
            [x.sum(1), x.max(0), (x * x).sum(0) + 1].into_iter().for_each(|z| t.as_on_cpu(z, Exact));
        }
        [3, 700].into_iter().for_each(|rows| t.at([("rows", rows)]));
    });
    s.case("a_thin_product_joins_its_reduction", |t| {
        let (x, c) = (t.random(I32, (t.size("points").hint(4096), 16)), t.random(I32, [37, 16]));
        let distances = (x * x).sum_keepdims(1) - (x * 2).matmul(c.t()) + (c * c).sum(1);
        t.as_on_cpu(distances.argmin(1), Exact);
        t.launches(2);
        [3, 256, 1001].into_iter().for_each(|points| t.at([("points", points)]));
    });
    s.case("a_block_shares_the_columns_of_a_broadcast", |t| {
        let (x, columns) = (t.random(F32, [17_001, 1]), t.size("columns").hint(1000));
        let [z, w, counts] = [F32, F16, U8].map(|dtype| t.random(dtype, [columns]).cast(F32));
        let near = (w - (x - z).abs()) * counts;
        t.is_right((near - near.max_keepdims(1)).sum(1));
        [1, 257].into_iter().for_each(|n| t.at([("columns", n)]));
    });
    s.case("narrow_values_take_a_word_of_a_tile_each", |t| {
        t.is_right((t.random(BF16, [4, 1]) + t.random(BF16, [256])).cast(F32).sum(1));
        let (x, z) = (t.random(I32, [9001, 1]), t.random(U8, [600, 16]));
        let matches = (0..16).map(|at| (z.at(1, at).cast(I32) ^ x) & 1).reduce(|a, b| a + b);
        matches.into_iter().for_each(|all| t.as_on_cpu(all.sum(1), Exact));
    })
    .too_large_for(&["cpu"]);
    s.case("the_last_tile_of_columns_is_ragged", |t| {
        let (x, z) = (t.random(F32, [17_001, 1]), t.random(F32, [1100]));
        t.is_right(((x - z).abs() * t.random(F32, [1100])).sum(1));
    });
    s.case("steps_of_a_stencil_share_a_pass", |t| {
        let shape = (2, t.size("height"), t.size("width"));
        let (mut u, f, w) = (t.random(I32, shape), t.random(I32, shape), t.random(I32, [t.size("width")]));
        for step in 0..4 {
            u = shifted(u, -1, 0) + shifted(u, 1, 1) * w - shifted(u, 0, -1 - step % 2) * 3 + u + f;
            if step % 2 == 1 {
                t.as_on_cpu(u, Exact);
            }
        }
        t.launches(1);
        [(1, 1), (50, 131), (9, 256)].into_iter().for_each(|(h, w)| t.at([("height", h), ("width", w)]));
    });
    s.case("one_large_stencil", |t| {
        let x = t.random(F16, [260, 264]);
        t.is_right(shifted(x, -2, 0) + shifted(x, 3, 0) + shifted(x, 0, 4) + shifted(x, 1, -4).maximum(x));
    });
    s.case("transposes_turn_in_shared_memory", |t| {
        t.as_on_cpu(t.random(I16, [264, 200]).t() + t.random(I16, [264]), Exact);
        t.as_on_cpu(t.random(I64, [3, 67, 5, 13]).permute([0, 2, 3, 1]), Exact);
        t.as_on_cpu(t.random(I32, [6001, 3]).t(), Exact);
        t.as_on_cpu(t.random(U8, [4, 20_000]).t().cast(I32) * t.random(I32, [4, 20_000]).t(), Exact);
    });
    s.case("a_large_table_is_read_slab_by_slab", |t| {
        let (table, random) = (t.random(I32, [20_000]), t.random(I64, [9001]).range(0, 19_990));
        let at = t.concat([random, t.arange(3000)], 0);
        t.as_on_cpu((0..8).map(|step| table.take(at + step, 0)).reduce(|a, b| a * 3 + b).unwrap(), Exact);
    });
    s.case("many_small_maps_share_a_launch", |t| {
        let rate = t.random(F32, ());
        for at in 0..150 {
            let [p, g] = [(); 2].map(|()| t.random(F32, [1 + at % 7 * 150, 2 + at % 3]));
            [p - rate * g, p * g].into_iter().for_each(|z| t.is_right(z));
        }
        t.launches(2);
    });
    s.case("small_operands_share_a_launch", |t| {
        let x = t.random(F32, [37, 70]);
        let (left, right) = (x.slice(1, ..67).tanh(), t.random(F32, [67, 45]).sin() + x.at(0, 3).slice(0, ..45));
        t.is_right(left.matmul(right));
        t.launches(2);
    });
    s.case("a_small_assignment_shares_a_launch", |t| {
        let (rows, at) = (t.random(F32, [3, 40]), t.random(I64, ()).range(0, 47));
        let written = t.random(F32, [50, 40]).write_slice(0, at, rows * 2.0);
        t.is_right(written.matmul(t.random(F32, [40, 90]).tanh()));
        // The copy of the input, the assignment beside the `tanh`, and the matmul.
        t.launches(3);
    });
    s.case("slices_at_constant_offsets_share_kernels", |t| {
        let x = t.random(I32, (20, t.size("n"), 6));
        t.as_on_cpu(t.stack(Vec::from_iter((0..20).map(|at| x.at(0, 19 - at) * x.at(0, at / 2))), 0), Exact);
        for at in 0..10 {
            t.as_on_cpu(x.at(0, at).cumsum(0), Exact);
            t.as_on_cpu(x.roll(0, at + 1).pad(0, at, 10 - at).max(1), Exact);
            t.as_on_cpu(x.take(t.full(I64, (), at - 5), 0).sort(1), Exact);
        }
        [1, 8, 37].into_iter().for_each(|n| t.at([("n", n)]));
    });
    s.case("unrolled_steps_share_kernels", |t| {
        let x = t.random(F16, [12, 40, 64]);
        for at in 0..11 {
            t.is_right(x.at(0, at).matmul(x.at(0, at + 1).t()));
            t.is_right(x.at(0, at).narrow(0, 0, 1).matmul(x.at(0, 11 - at).t()));
            t.is_right(x.at(0, at).cast(F32).sin().matmul(x.at(0, at + 1).cast(F32).cos().t()));
        }
    });
    s.case("a_fault_is_reported_from_a_shared_launch", |t| {
        let picked = t.random(F32, [5, 40]).take(t.list(I64, [1, 7, 0]), 0);
        t.faults(t.random(F32, [90, 40]).tanh().matmul(picked.t()), 7, 5);
        t.launches(2);
    });
}

fn accumulate(g: &Graph) {
    let total = g.variable("total", I32, [64]).init(Init::Ones);
    g.update(total, total + g.input("x", I32, [64, 512]).sum(1));
}

fn tune(device: &Device, g: &Graph) -> anyhow::Result<()> {
    let (mut program, x) = (device.compile(g)?, Array::new([64, 512], vec![1; 64 * 512])?);
    program.run([("x", &x)])?;
    program.tune([("x", &x)], |_| ())?;
    assert_eq!(program.get("total")?.as_slice::<i32>()?, [513; 64]);
    program.run([("x", &x)])?;
    assert_eq!(program.get("total")?.as_slice::<i32>()?, [1025; 64]);
    Ok(device.compile(g)?.tune([("x", &x)], |trial| panic!("the choice was forgotten: {trial:?}"))?)
}
