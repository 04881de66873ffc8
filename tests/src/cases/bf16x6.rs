//! `f32` on the tensor cores, which must be as good as multiply-adds in every way.

use anyhow::{Result, ensure};
use symfuse::prelude::*;

use crate::case::Case;
use symfuse::split_mix;
use crate::suite::Suite;

const COLUMNS: usize = 96;
/// The rows that differ. They are repeated until the matmul is large enough for the tensor cores.
const ROWS: usize = 48;

/// The elements of the two operands, from a random number in `[0, 1)`, the side, the line and the term.
type Operands = fn(f32, usize, usize, usize) -> f32;

fn product(g: &Graph) {
    g.output("y", g.input("a", F32, (g.size("m"), 4 * g.size("k"))).linear(g.input("b", F32, (COLUMNS, 4 * g.size("k"))), None));
}

/// Each result, as `[ours, by multiply-adds, exact]`.
fn results(device: &Device, g: &Graph, architecture: u32, k: usize, element: Operands) -> Result<Vec<[f64; 3]>> {
    let random = |side: usize, at: usize| (split_mix(side as u64, at as u64) % (1 << 24)) as f32 / (1 << 24) as f32;
    let operand = |side: usize, lines: usize| Vec::from_iter((0..lines * k).map(|at| element(random(side, at), side, at / k, at % k)));
    let (a, b) = (operand(0, ROWS), operand(1, COLUMNS));
    let flops = 4_000_000 * device.target().map_or(0, |target| target.multiprocessors as usize);
    let repeats = flops.div_ceil(2 * ROWS * COLUMNS * k).max(6);
    let mut options = Options::default();
    options.architecture = Some(architecture);
    let inputs = [("a", Array::new([repeats * ROWS, k], a.repeat(repeats))?), ("b", Array::new([COLUMNS, k], b.clone())?)];
    let ours = device.compile_with(g, &options)?.run(inputs.iter().map(|(name, array)| (name, array)))?["y"].to_vec::<f32>()?;
    let result = |at: usize| {
        let terms = || a[at / COLUMNS * k..][..k].iter().zip(&b[at % COLUMNS * k..]);
        let fused = terms().fold(0f32, |sum, (x, y)| x.mul_add(*y, sum));
        [ours[at].into(), fused.into(), terms().map(|(x, y)| f64::from(*x) * f64::from(*y)).sum()]
    };
    Ok((0..ROWS * COLUMNS).map(result).collect())
}

fn is_no_less_accurate(device: &Device, g: &Graph, lengths: &[usize], element: Operands) -> Result<()> {
    for (architecture, &k) in [80, 90].into_iter().flat_map(|architecture| lengths.iter().map(move |k| (architecture, k))) {
        let results = results(device, g, architecture, k, element)?;
        let error = |which: usize| results.iter().map(|it| (it[which] - it[2]).powi(2)).sum::<f64>().sqrt();
        let ratio = error(0) / error(1);
        ensure!(ratio <= 1.0, "sums of {k} terms on sm_{architecture} have {ratio} times the error of multiply-adds");
    }
    Ok(())
}

fn is_the_same(device: &Device, g: &Graph, element: Operands) -> Result<()> {
    for architecture in [80, 90] {
        for (at, [ours, fused, _]) in results(device, g, architecture, 200, element)?.into_iter().enumerate() {
            ensure!(ours == fused || (ours.is_nan() && fused.is_nan()), "result {at} is {ours}, not {fused}");
        }
    }
    Ok(())
}

fn layers(t: &Case<'_>, rows: usize) {
    let [a, turned_a, b, turned_b] = [[rows, 332], [332, rows], [200, 332], [332, 200]].map(|shape| t.random(F32, shape));
    t.is_right(a.matmul(b.t()).tanh() + t.random(F32, [rows, 200]));
    t.is_right(turned_a.t().matmul(turned_b));
    t.is_right((a * t.random(F32, [332])).relu().matmul(turned_b));
    t.is_right(t.random(F32, [3, rows, 77]).matmul(t.random(F32, [3, 77, 131])));
    t.is_right(t.random(F32, [70, 16 * rows]).matmul(t.random(F32, [16 * rows, 60])));
    let image = t.random(F32, [rows / 40, 3, 30, 31]).conv(t.random(F32, [64, 3, 5, 5]), None, Conv::new().padding(2));
    t.is_right(image.relu().conv(t.random(F32, [40, 64, 3, 3]), t.random(F32, [40]), Conv::new().padding(1).stride(2)));
}

fn attention(t: &Case<'_>, heads: usize) {
    for head_dim in [40, 128] {
        let [q, k, v] = [(); 3].map(|()| t.random(F32, [heads, 150, head_dim]));
        let attended = q.attention_with(k, v, Attention::new().causal());
        t.is_right(attended);
        attended.sin().sum(..).grads(vec![q, k, v]).into_iter().for_each(|gradient| t.is_right(gradient));
    }
    let [q, k, v] = [(); 3].map(|()| t.random(F32, [heads, 150, 64]));
    let some = |value: f64, period: usize| t.data(F32, &[heads, 150, 1], (0..heads * 150).map(|at| if at % period == 7 { value } else { 1.0 }));
    t.is_right((q * some(1e30, 37)).attention(k * 1e-30, v));
    t.is_right(q.attention(k, v * some(1e35, 400)));
    t.is_right((q * some(f64::INFINITY, 91)).attention(k, v));
}

pub fn cases(s: &mut Suite) {
    let mut add = |name: &str, check: fn(&Device, &Graph) -> Result<()>| {
        s.program(name, product, check).too_large_for(&["cpu"]);
    };
    add("long_sums_of_one_sign", |device, g| is_no_less_accurate(device, g, &[16, 24, 32, 48, 64, 256, 4096], |x, _, _, _| x));
    add("sums_of_either_sign", |device, g| is_no_less_accurate(device, g, &[16, 24, 32, 48, 64, 1000], |x, _, _, _| 2.0 * x - 1.0));
    add("subnormals_times_large_numbers", |device, g| is_no_less_accurate(device, g, &[128], |x, side, _, _| x * [1e-41, 1e30][side]));
    add("subnormal_results", |device, g| is_no_less_accurate(device, g, &[128], |x, _, _, _| x * 1e-21));
    add("magnitudes_that_differ_from_term_to_term", |device, g| {
        is_no_less_accurate(device, g, &[200], |x, side, _, term| (x - 0.3) * 2f32.powi((term as i32 - 100) * [1, -1][side]))
    });
    add("integers_are_exact", |device, g| {
        is_the_same(device, g, |x, side, line, term| match side {
            0 => (x * [16_777_215.0, 4095.0, 255.0][line % 3]).floor(),
            _ => f32::from(term == line),
        })?;
        is_the_same(device, g, |x, _, _, _| (x * 511.0 - 200.0).floor())
    });
    add("infinities_and_nans_are_where_they_would_have_been", |device, g| {
        is_the_same(device, g, |x, side, line, term| match (line % 8, term == 3 * side + line % 5) {
            (1, true) => f32::INFINITY,
            (2, true) => f32::NEG_INFINITY,
            (3, true) if side == 0 => f32::NAN,
            (4, true) => f32::MAX,
            _ => (x * 3.0).floor(),
        })
    });
    add("large_results_do_not_overflow", |device, g| is_the_same(device, g, |x, _, line, _| (x * 9.0).floor() * 2f32.powi(line as i32 % 48 + 14)));
    s.twins("layers", |t| layers(t, 200));
    s.large_twins("large_layers", |t| layers(t, 6200));
    s.twins("attention", |t| attention(t, 4));
    s.large_twins("large_attention", |t| attention(t, 32));
}
