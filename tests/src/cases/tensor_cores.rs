//! Products of halves, which a GPU computes on its tensor cores.

use anyhow::ensure;
use symfuse::prelude::*;
use symfuse::{Feed, Verdict};

use crate::case::Case;
use crate::compare::Closeness::Exact;
use crate::suite::Suite;

fn ragged(g: &Graph) {
    let (a, b) = (g.input("a", BF16, [3, 1032, 328]), g.input("b", BF16, [3, 200, 1032]));
    g.output("turned", a.t().matmul(b.t()) + g.input("bias", BF16, [200]));
    g.output("plain", b.at(0, 0).matmul(a.at(0, 1)).relu());
}

/// Runs after tuning, which tries each of the likeliest tiles, and compares with `cpu`.
fn tuned(device: &Device, g: &Graph) -> anyhow::Result<()> {
    let mut feed = Feed::new(g)?;
    feed.randomize(0)?;
    let mut program = device.compile(g)?;
    let inputs = feed.load(&mut program)?;
    program.tune(inputs.iter().map(|(name, array)| (name, array)), |_| ())?;
    let expected = feed.run(&mut Device::cpu().compile(g)?)?;
    for (name, got) in feed.run(&mut program)?.iter() {
        let error = crate::peers::relative_error(got, None, &expected[name].cast(F32)?)?;
        ensure!(error <= Verdict::allowance(0.5f64.powi(9)), "{name} has an error of {error}");
    }
    Ok(())
}

pub fn cases(s: &mut Suite) {
    s.program("the_tuned_tile_is_right", ragged, tuned).too_large_for(&["cpu", "emulated"]);
    for (m, n, k) in [(2100, 2304, 264), (70, 40, 4104), (131, 77, 53)] {
        let add = if m > 1000 { Suite::large_twins } else { Suite::twins };
        add(s, format!("of_{m}_by_{n}_by_{k}"), move |t: &Case<'_>| {
            let [a, turned_a, b, turned_b] = [[m, k], [k, m], [n, k], [k, n]].map(|shape| t.random(F16, shape));
            t.is_right(a.matmul(b.t()).tanh() + t.random(F16, [m, n]));
            t.is_right(turned_a.t().matmul(turned_b));
            t.options(|options| options.libraries = false);
        });
    }
    for (m, n, k) in [(1, 5003, 2600), (13, 70, 8), (3, 203, 1096), (32, 2200, 1032)] {
        let add = if n > 1000 { Suite::large_twins } else { Suite::twins };
        add(s, format!("of_{m}_rows_by_weights"), move |t: &Case<'_>| {
            let weight = |name: &str| t.random_weight(name, [n, k]);
            let [x, y] = [(); 2].map(|()| t.random(BF16, [m, k]));
            t.is_right(x.linear(weight("w"), t.random(BF16, [n])) + t.random(BF16, [m, n]));
            let [a, b, c] = ["w1", "ww2", "www3"].map(|name| y.linear(weight(name), None));
            t.is_right(a.sigmoid() * b + c);
            t.is_right(t.random(BF16, [3, m, k]).matmul(t.random(BF16, [3, 19, k]).t()));
        });
    }
    s.twins("of_symbolic_rows_by_weights", |t| {
        for k in [72, 2600] {
            let w = t.random_weight(&format!("w{k}"), [40, k]);
            t.is_right(t.random(BF16, (t.size("rows"), k)).linear(w, t.random(BF16, [40])));
        }
        [1, 8, 9, 16, 17, 32].into_iter().for_each(|rows| t.at([("rows", rows)]));
    });
    for (rows, width) in [(1, 2056), (2, 64), (11, 264)] {
        s.twins(format!("a_norm_of_{rows}_rows_is_a_prologue"), move |t| {
            let ([gain, bias], x) = ([(); 2].map(|()| t.random(BF16, [width])), t.random(BF16, [rows, 1, width]));
            let h = x + x.layer_norm(gain, bias, 1e-5).linear(t.random(BF16, [width, width]), None) / 32.0;
            let [gate, up] = [(); 2].map(|()| h.rms_norm(gain, 1e-5).linear(t.random(BF16, [50, width]), None));
            [h, gate.silu() * up].into_iter().for_each(|y| t.is_right(y));
            t.launches(2);
        });
    }
    s.twins("a_sum_that_is_wanted_across_the_rows_is_no_prologue", |t| {
        let x = t.random(F16, [8, 64]);
        let scaled = (x.cast(F32) * x.cast(F32).sum_keepdims(1).flip(0)).cast(F16);
        t.is_right(scaled.linear(t.random(F16, [24, 64]), None));
    });
    for libraries in [false, true] {
        s.large_twins(format!("tf32_{}_libraries", if libraries { "with" } else { "without" }), move |t| {
            t.options(|options| (options.tf32, options.libraries) = (true, libraries));
            let whole = |shape: [usize; 2]| t.random(I8, shape).cast(F32);
            t.as_on_cpu(whole([300, 200]).linear(whole([260, 200]), whole([1, 260]).squeeze(0)).relu(), Exact);
            t.as_on_cpu(whole([1101, 70]).t().matmul(whole([1101, 45])), Exact);
            // Only the thirteenth bit is lost.
            let fine = t.filled(F32, &[512, 512], 1.0 + 2f64.powi(-10) + 2f64.powi(-12));
            let eye = t.data(F32, &[512, 512], (0..512 * 512).map(|i| i % 513 == 0));
            t.equals(fine.matmul(eye), vec![1.0 + 2f64.powi(-10); 512 * 512]);
        });
    }
    s.case("tf32_as_on_sm_80", |t| {
        t.options(|options| (options.tf32, options.architecture) = (true, Some(80)));
        let whole = |shape: [usize; 2]| t.random(I8, shape).cast(F32);
        t.as_on_cpu(whole([70, 100]).linear(whole([90, 100]), None).relu(), Exact);
        t.as_on_cpu(whole([1101, 70]).t().matmul(whole([1101, 45])), Exact);
        let fine = t.filled(F32, &[64, 64], 1.0 + 2f64.powi(-10) + 2f64.powi(-12));
        let eye = t.data(F32, &[64, 64], (0..64 * 64).map(|i| i % 65 == 0));
        t.equals(fine.matmul(eye.t()), vec![1.0 + 2f64.powi(-10); 64 * 64]);
    })
    .only_rewritten();
    for dtype in [F16, BF16] {
        s.twins(format!("an_operand_of_{dtype}_is_decoded_as_it_loads"), move |t| {
            let x = t.random(dtype, (t.size("images").hint(256), 7, 9, 88)).permute([0, 3, 1, 2]);
            let [scale, shift] = [(); 2].map(|()| t.random(dtype, [88, 1, 1]));
            let gate = t.random(dtype, (t.size("images"), 88, 1, 1));
            for activated in [(x * scale + shift).relu(), x * gate] {
                t.is_right(activated.conv(t.random(dtype, [40, 88, 1, 1]), None, Conv::new()).permute([0, 2, 3, 1]));
            }
            t.launches(2);
            [1, 5].into_iter().for_each(|images| t.at([("images", images)]));
        });
    }
    s.twins("two_products_share_an_epilogue", |t| {
        let x = t.random(BF16, (t.size("rows"), 136));
        let [gate, up] = [(); 2].map(|()| x.linear(t.random(BF16, [200, 136]), None));
        t.is_right(gate.silu() * up);
        t.launches(1);
        [1, 19, 300].into_iter().for_each(|rows| t.at([("rows", rows)]));
    });
    s.twins("the_gates_of_a_cell_meet_in_its_epilogue", |t| {
        let (x, c) = (t.random(F16, (t.size("rows"), 40)), t.random(F16, (t.size("rows"), 40)));
        let [i, f, g, o] = x.linear(t.random(F16, [160, 40]), t.random(F16, [160])).chunk(1);
        let c = f.sigmoid() * c + i.sigmoid() * g.tanh();
        [c, o.sigmoid() * c.tanh()].into_iter().for_each(|y| t.is_right(y));
        t.launches(1);
        [16, 100].into_iter().for_each(|rows| t.at([("rows", rows)]));
    });
    s.twins("convolutions_keep_their_channels_last", |t| {
        let h = t.random(BF16, [2, 3, 30, 31]).conv(t.random_weight("stem", [16, 3, 5, 5]), None, Conv::new().padding(2)).relu();
        let h = h.max_pool(Pool::new(3).stride(2).padding(1));
        t.is_right(h.conv(t.random_weight("inner", [16, 16, 3, 3]), t.random(BF16, [16]), Conv::new().padding(1)) + h);
        t.launches(3);
    });
}
