//! Operands that are decoded as they are loaded, and matmuls of FP8 and of bytes.

use anyhow::ensure;
use symfuse::prelude::*;
use symfuse::{Explanation, Shape, Target};

use crate::case::Case;
use crate::compare::Closeness::Exact;
use crate::suite::Suite;

/// Declares `[n, k]` weights of `dtype` in some format, with names that start alike.
type Format = for<'g> fn(&'g Graph, &str, DType, [usize; 2]) -> Tensor<'g>;

fn codes<'g>(g: &'g Graph, name: &str, dtype: DType, shape: impl Into<Shape>) -> Tensor<'g> {
    let values = 2f64.powi(dtype.bits() as i32);
    let least = if dtype.is_signed() { -values / 2.0 } else { 0.0 };
    g.weight(name, dtype, shape).range(least, least + values)
}

fn scales<'g>(g: &'g Graph, name: &str, dtype: DType, shape: impl Into<Shape>) -> Tensor<'g> {
    g.weight(format!("{name}.scales"), dtype, shape).range(0.002, 0.02)
}

fn int8<'g>(g: &'g Graph, name: &str, dtype: DType, [n, k]: [usize; 2]) -> Tensor<'g> {
    codes(g, name, I8, [n, k]).cast(dtype) * scales(g, name, dtype, [n, 1])
}

pub fn int4<'g>(g: &'g Graph, name: &str, dtype: DType, [n, k]: [usize; 2]) -> Tensor<'g> {
    let bytes = codes(g, name, U8, [n, k / 32, 16]);
    let nibbles = g.stack([bytes & 15, bytes >> 4], -1).reshape([n, k / 32, 32]);
    ((nibbles.cast(dtype) - 8) * scales(g, name, dtype, [n, k / 32, 1])).reshape([n, k])
}

/// Eight codes to a word down the columns, with zero points, and scaled in `F32`.
fn transposed_int4<'g>(g: &'g Graph, name: &str, dtype: DType, [n, k]: [usize; 2]) -> Tensor<'g> {
    let shifts = g.arange(8).cast(I32).unsqueeze(1) * 4;
    let nibbles = ((codes(g, name, I32, [k / 8, 1, n]) >> shifts) & 15).reshape([k / 32, 32, n]);
    let zeros = codes(g, &format!("{name}.zeros"), U8, [k / 32, 1, n]).cast(I32) & 15;
    ((nibbles - zeros).cast(F32) * scales(g, name, F16, [k / 32, 1, n]).cast(F32)).cast(dtype).reshape([k, n]).t()
}

/// With zero points of the bits in `MASK`. From 128 on, those are too large to be added to the bias of a `BF16`.
fn with_zero_points<'g, const MASK: i64>(g: &'g Graph, name: &str, dtype: DType, [n, k]: [usize; 2]) -> Tensor<'g> {
    let bytes = codes(g, name, U8, [n, k / 32, 16]);
    let nibbles = g.stack([bytes & 15, bytes >> 4], -1).reshape([n, k / 32, 32]);
    let zeros = (codes(g, &format!("{name}.zeros"), U8, [n, k / 32]) & MASK).unsqueeze(-1);
    ((nibbles.cast(dtype) - zeros.cast(dtype)) * scales(g, name, dtype, [n, k / 32, 1])).reshape([n, k])
}

/// Codes of 3 bits, eight to three bytes, that index a table. No other part of the project has this format.
fn three_bits<'g>(g: &'g Graph, name: &str, dtype: DType, [n, k]: [usize; 2]) -> Tensor<'g> {
    let [low, middle, high] = codes(g, name, U8, [n, k / 8 * 3]).reshape([n, k / 8, 3]).cast(I32).chunk(-1);
    let indices = ((low | (middle << 8) | (high << 16)) >> (g.arange(8).cast(I32) * 3)) & 7;
    let table = g.constant([-9.0f32, -4.0, -1.5, -0.25, 0.25, 1.5, 4.0, 9.0]).cast(dtype);
    (table.take(indices, 0).reshape([n, k / 32, 32]) * scales(g, name, dtype, [n, k / 32, 1])).reshape([n, k])
}

/// Six bits in two planes, with a scale for each 16.
fn six_bits<'g>(g: &'g Graph, name: &str, dtype: DType, [n, k]: [usize; 2]) -> Tensor<'g> {
    let fields = |part: &str, bits: usize| {
        let bytes = codes(g, &format!("{name}.{part}"), U8, [n, k * bits / 8]).unsqueeze(-1);
        ((bytes >> (g.arange(8 / bits) * bits as i64).cast(U8)) & ((1 << bits) - 1)).reshape([n, k / 16, 16])
    };
    let values = (fields("low", 4) | (fields("high", 2) << 4)).cast(I8) - 32;
    (values.cast(dtype) * scales(g, name, dtype, [n, k / 16, 1])).reshape([n, k])
}

fn fp8<'g>(g: &'g Graph, name: &str, dtype: DType, [n, k]: [usize; 2]) -> Tensor<'g> {
    g.weight(name, F8E4M3, [k, n]).t().cast(dtype) * scales(g, name, dtype, [1, 1])
}

/// Codes that come with each run, and so are read as they lie.
fn int4_inputs<'g>(g: &'g Graph, name: &str, dtype: DType, [n, k]: [usize; 2]) -> Tensor<'g> {
    let bytes = g.input(name, U8, [n, k / 32, 16]).range(0, 256);
    let scales = g.input(format!("{name}.scales"), dtype, [n, k / 32, 1]).range(0.002, 0.02);
    ((g.concat([bytes & 15, bytes >> 4], -1).cast(dtype) - 8) * scales).reshape([n, k])
}

const FORMATS: [(&str, Format, DType); 10] = [
    ("int8", int8, BF16),
    ("int4", int4, BF16),
    ("small_zero_points", with_zero_points::<127>, BF16),
    ("large_zero_points", with_zero_points::<255>, BF16),
    ("large_zero_points_in_f16", with_zero_points::<255>, F16),
    ("transposed_int4", transposed_int4, F16),
    ("three_bits", three_bits, BF16),
    ("six_bits", six_bits, F16),
    ("fp8", fp8, BF16),
    ("int4_inputs", int4_inputs, BF16),
];

pub fn plan(build: impl FnOnce(&Graph)) -> anyhow::Result<Explanation> {
    let g = Graph::new();
    build(&g);
    Ok(symfuse::explain(&g, &Options::default(), &Target::typical(90)?, &Sizes::new())?)
}

/// `x` as 8-bit codes of `codes` in `dtype`, times a scale for each `block` of rows and columns.
fn scaled<'g>(t: &'g Case<'g>, [codes, dtype]: [DType; 2], [rows, k]: [usize; 2], block: [usize; 2]) -> Tensor<'g> {
    let values = if codes.is_fp8() { t.random(codes, [rows, k]) } else { t.random(codes, [rows, k]).range(0, 127) };
    let scales = t.random(F32, [rows.div_ceil(block[0]), k.div_ceil(block[1])]).range(0.01, 0.1);
    let spread = scales.repeat(0, block[0]).repeat(1, block[1]).narrow(0, 0, rows).narrow(1, 0, k);
    (values.cast(F32) * spread).cast(dtype)
}

pub fn cases(s: &mut Suite) {
    for (name, format, dtype) in FORMATS {
        s.twins(format!("{name}_is_decoded_as_it_is_loaded"), move |t| {
            let w = format(t, "w", dtype, [72, 672]);
            for rows in [1, 70] {
                t.is_right(t.random(dtype, [rows, 672]).linear(w, t.random(dtype, [72])));
            }
        });
        s.twins(format!("projections_of_{name}"), move |t| {
            let x = t.random(dtype, [2, 256]);
            for (part, outputs) in [("q", 96), ("k", 32), ("v", 40)] {
                t.is_right(x.linear(format(t, part, dtype, [outputs, 256]), None).sum(0));
            }
        });
        let is_never_expanded = move |_: &_| {
            let [n, k] = [1024, 2048];
            for (rows, dtype) in [(1, dtype), (16, dtype), (200, dtype), (4096, dtype), (3, F32)] {
                let plan = plan(|g| g.output("y", g.input("x", dtype, [rows, k]).linear(format(g, "w", dtype, [n, k]), None)))?;
                let bits = match name {
                    "three_bits" => 3,
                    "six_bits" => 6,
                    "int8" | "fp8" => 8,
                    _ => 4,
                };
                ensure!(plan.folded_bytes <= (n * k * bits / 8) as u64, "at {rows} rows:\n{plan}");
                ensure!(plan.boundaries.is_empty() && plan.launches <= 2, "at {rows} rows:\n{plan}");
            }
            Ok(())
        };
        s.add(format!("{name}_is_never_expanded"), is_never_expanded).too_large_for(&["emulated", "assemble", "cuda"]);
    }
    s.twins("gates_and_a_norm_share_a_decoding_kernel", |t| {
        for rows in [2, 11] {
            let x = t.random(BF16, [rows, 256]).rms_norm(t.random(BF16, [256]), 1e-5);
            let gate = x.linear(int4(t, &format!("gate{rows}"), BF16, [43, 256]), None);
            t.is_right(gate.silu() * x.linear(int8(t, &format!("up{rows}"), BF16, [43, 256]), None));
        }
        t.launches(2);
    });
    s.twins("symbolic_rows_and_gates_are_decoded", |t| {
        let x = t.random(BF16, (t.size("rows"), 288));
        let [gate, up] = ["gate", "up"].map(|name| x.linear(int4(t, name, BF16, [136, 288]), None));
        t.is_right(gate.silu() * up);
        [1, 17, 32, 40].into_iter().for_each(|rows| t.at([("rows", rows)]));
    });
    s.twins("a_gradient_passes_through_quantised_weights", |t| {
        let x = t.random(BF16, [48, 128]);
        let y = x.linear(int4(t, "w", BF16, [96, 128]), None);
        t.is_right(y.cast(F32).square().sum([0, 1]).grad(x));
    });
    s.case("f32_is_decoded_too", |t| {
        t.is_right(t.random(F32, [3, 128]).linear(three_bits(t, "w", F32, [40, 128]), None));
        t.is_right(six_bits(t, "table", F32, [40, 128]).take(t.list(I64, [3, -1]), 0));
    });
    for rows in [1, 16, 300, 2100] {
        s.large_twins(format!("many_tiles_of_{rows}_rows_are_decoded"), move |t| {
            t.is_right(t.random(BF16, [rows, 4224]).linear(int4(t, "w", BF16, [if rows < 99 { 9001 } else { 1000 }, 4224]), None));
        });
    }

    s.trap("fp8_rounds_to_even_and_saturates", |t| {
        let x = t.list(F32, [0.0, -1.0, 1.0625, 1.1875, 464.0, 1e9, f64::NEG_INFINITY, 0.0009765625, 0.0029296875, f64::NAN]);
        let e4m3 = [0.0, -1.0, 1.0, 1.25, 448.0, 448.0, -448.0, 0.0, 0.00390625, f64::NAN];
        t.equals(x.cast(F8E4M3).cast(F32), e4m3);
        let e5m2 = [0.0, -1.0, 1.0, 1.25, 448.0, 57344.0, -57344.0, 0.0009765625, 0.0029296875, f64::NAN];
        t.equals(x.cast(F8E5M2).cast(BF16), e5m2);
        t.equals(t.list(U8, [0x01, 0x08, 0x7e, 0xb8]).bitcast(F8E4M3).cast(F64), [0.001953125, 0.015625, 448.0, -1.0]);
    });
    s.case("every_fp8_converts_as_on_the_cpu", |t| {
        let halves = t.data(U16, &[1 << 16], 0..=u16::MAX).bitcast(F16);
        for dtype in [F8E4M3, F8E5M2] {
            t.as_on_cpu(t.data(U8, &[256], 0..=u8::MAX).bitcast(dtype).cast(F32), Exact);
            t.as_on_cpu(halves.cast(dtype).flip(0).cast(F16), Exact);
        }
    });
    for (codes, dtype) in [([I8, U8], F32), ([F8E4M3, F8E5M2], BF16)] {
        for (name, left, right) in [("row", [1, 400], [1, 400]), ("block", [1, 128], [128, 128]), ("group", [70, 400], [1, 128])] {
            s.twins(format!("{}_is_scaled_by_{name}", codes[0]), move |t| {
                let a = scaled(t, [codes[0], dtype], [70, 400], left);
                t.is_right(a.linear(scaled(t, [codes[1], dtype], [150, 400], right), t.random(dtype, [150])));
            });
        }
    }
    s.twins("sums_of_bytes_are_exact", |t| {
        for (rows, k) in [(70, 144), (5, 4112)] {
            let [a, b] = [[rows, k], [k, 41]].map(|shape| t.random(I8, shape).range(-128, 128).cast(I32));
            t.as_on_cpu(a.matmul(b) + 16_777_217, Exact);
        }
    });
    s.large_twins("fp8_has_wide_accumulators", |t| {
        let [a, b] = [[1100, 8192], [1300, 8192]].map(|shape| t.random(F8E4M3, shape).range(0.5, 2.0).cast(F32));
        t.is_right((a.matmul(b.t()) / 64.0).cast(BF16));
    });
    let uses_the_tensor_cores = |_: &_| {
        for (codes, instruction) in [(F8E4M3, "f32.e4m3.e4m3"), (I8, "s32.s8.s8")] {
            let plan = plan(|g| {
                let [a, b] = ["a", "b"].map(|name| g.input(name, codes, [512, 1024]).cast(BF16) * g.input(format!("{name}.scale"), BF16, [512, 1]));
                g.output("y", a.linear(b, None));
            })?;
            ensure!(plan.launches == 1 && plan.sources[0].text.contains(instruction), "{plan}");
        }
        Ok(())
    };
    s.add("bytes_are_multiplied_as_they_are", uses_the_tensor_cores).too_large_for(&["emulated", "assemble", "cuda"]);
}
