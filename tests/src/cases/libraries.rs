//! cuDNN's convolutions and cuBLASLt's epilogues, chosen as tuning would choose them.

use anyhow::{Result, ensure};
use symfuse::prelude::*;
use symfuse::{Feed, Reference, Target};
use symfuse_compiler::schedule::Choices;

use super::{INF, NAN};
use crate::suite::{Runner, Suite};

/// A word in the description of a library's candidates, and the name of its steps.
type Library = [&'static str; 2];
const CUDNN: Library = ["Cudnn", "cudnnConvolutionForward"];
const CUDNN_GRADIENT: Library = ["Cudnn", "cudnnConvolutionBackwardFilter"];
const CUBLASLT: Library = ["CublasLt", "cublasLtMatmul"];

/// Builds a graph of one dtype, and returns a text for each step of the library, which its extent must have.
type Build = fn(&Graph, DType, &mut Options) -> Vec<&'static str>;

pub fn cases(s: &mut Suite) {
    let mut add = |library: Library, name: &str, dtypes: &[DType], build: Build| {
        for &dtype in dtypes {
            s.add(format!("{name}_in_{dtype}"), move |runner| run(runner, library, dtype, build))
                .too_large_for(&["cpu", "emulated"]);
        }
    };
    let floats = [F16, BF16, F32, F64];

    add(CUDNN, "cudnn_plain", &floats, |g, dtype, _| {
        let (x, w) = (g.input("x", dtype, [3, 32, 21, 19]), g.input("w", dtype, [40, 32, 3, 3]));
        g.output("y", x.conv(w, None, Conv::new().padding(1)));
        vec!["* [40, 32, 3, 3]"]
    });
    add(CUDNN, "cudnn_channels_last", &floats, |g, dtype, _| {
        let x = g.input("x", dtype, (g.size("batch").hint(3), 22, 19, 32)).permute([0, 3, 1, 2]);
        let w = g.input("w", dtype, [48, 3, 3, 32]).permute([0, 3, 1, 2]);
        g.output("y", x.conv(w, None, Conv::new().padding([1, 0])).permute([0, 2, 3, 1]));
        vec!["* [48, 32, 3, 3]"]
    });
    add(CUDNN, "cudnn_spacing", &floats, |g, dtype, _| {
        let x = g.input("x", dtype, [2, 24, 56, 61]);
        let conv = |name: &str, taps: [usize; 2], options: Conv| {
            g.output(name, x.conv(g.weight(name, dtype, [56, 24, taps[0], taps[1]]), None, options));
        };
        conv("strided", [3, 3], Conv::new().stride(2).padding(1));
        conv("dilated", [3, 2], Conv::new().dilation([2, 3]).padding([2, 4]));
        conv("uneven", [4, 3], Conv::new().stride([2, 1]).padding([0, 2]).padding_after([1, 0]));
        conv("flat", [1, 5], Conv::new().padding([0, 2]));
        conv("unpadded", [5, 5], Conv::new().stride([3, 2]));
        vec!["3, 3], stride [2, 2]", "dilation [2, 3]", "4, 3], stride [2, 1]", "5]", "5, 5], stride [3, 2]"]
    });
    add(CUDNN, "cudnn_network", &floats, |g, dtype, _| {
        let x = g.input("x", dtype, (g.size("batch").hint(2), 3, g.size("height").hint(63), 70));
        let conv = |name: &str, x, shape: [usize; 4], options| {
            Tensor::conv(x, g.weight(name, dtype, shape) * 0.1, g.weight(format!("{name}.b"), dtype, [shape[0]]), options)
        };
        let stem = conv("stem", x, [48, 3, 7, 7], Conv::new().stride(2).padding(3)).relu();
        let inner = conv("a", stem, [37, 48, 3, 3], Conv::new().padding(1)).tanh();
        g.output("y", (conv("b", inner, [48, 37, 3, 3], Conv::new().padding(1)) + stem).relu());
        vec!["[48, 3, 7, 7]", "[37, 48, 3, 3]", "[48, 37, 3, 3]"]
    });
    add(CUDNN, "cudnn_ranks_and_groups", &floats, |g, dtype, _| {
        let conv = |name: &str, image: &[usize], filters: &[usize], options| {
            let x = g.input(format!("{name}.x"), dtype, image);
            g.output(name, x.conv(g.input(format!("{name}.w"), dtype, filters), None, options));
        };
        conv("line", &[2, 40, 1501], &[48, 40, 5], Conv::new().padding(4).dilation(2));
        conv("volume", &[2, 16, 9, 12, 13], &[24, 16, 3, 3, 3], Conv::new().padding(1));
        conv("grouped", &[2, 48, 30, 31], &[72, 16, 3, 3], Conv::new().padding(1).groups(3));
        conv("grey", &[1, 1, 120, 131], &[32, 1, 5, 5], Conv::new().padding(2));
        vec!["[48, 40, 5]", "[24, 16, 3, 3, 3]", "[72, 16, 3, 3]", "[32, 1, 5, 5]"]
    });
    add(CUDNN, "cudnn_views", &[BF16, F32], |g, dtype, _| {
        let (x, w) = (g.input("x", dtype, [2, 35, 33, 34]), g.input("w", dtype, [40, 32, 3, 3]));
        let part = x.slice(1, 3..);
        g.output("sliced", part.slice(3, 1..).conv(w, None, Conv::new().padding(1)));
        g.output("padded", part.transpose(2, 3).pad(2, 2, 1).conv(w, None, Conv::new().padding(1)));
        g.output("computed", part.abs().conv(w.flip(2), None, Conv::new()));
        vec!["[40, 32, 3, 3]"; 3]
    });
    add(CUDNN, "cudnn_tf32", &[F32], |g, dtype, options| {
        options.tf32 = true;
        // Small whole numbers lose nothing in TF32.
        let exact = |name, shape: [usize; 4]| (g.input(name, dtype, shape) * 8.0).round();
        g.output("y", exact("x", [3, 32, 21, 19]).conv(exact("w", [40, 32, 3, 3]), None, Conv::new().padding(1)));
        vec!["[40, 32, 3, 3]"]
    });
    add(CUDNN, "cudnn_keeps_nan_to_its_windows", &[F16, F32], |g, dtype, _| {
        let x = g.input("x", dtype, [3, 32, 21, 19]) + specks(g, dtype, &[21, 19]);
        g.output("y", x.conv(g.input("w", dtype, [40, 32, 3, 3]), None, Conv::new().padding(1)));
        vec!["[40, 32, 3, 3]"]
    });

    add(CUDNN_GRADIENT, "cudnn_filter_gradients", &floats, |g, dtype, _| {
        let x = g.input("x", dtype, [3, 30, 33, 32]).permute([0, 3, 1, 2]);
        let gradient = |name: &str, shape: [usize; 4], options: Conv| {
            let w = g.input(format!("{name}.w"), dtype, shape);
            let y = x.conv(w, None, options);
            g.output(name, y.vjp([w], g.input(format!("{name}.dy"), dtype, y.shape()))[0]);
        };
        gradient("plain", [40, 32, 3, 3], Conv::new().padding(1));
        gradient("spaced", [64, 32, 5, 3], Conv::new().stride([2, 1]).dilation([1, 2]).padding(2));
        gradient("grouped", [96, 16, 3, 3], Conv::new().groups(2));
        vec!["[40, 32, 3, 3]", "[64, 32, 5, 3]", "[96, 16, 3, 3]"]
    });

    add(CUBLASLT, "cublaslt_adds_halves_to_wide_sums", &[F16, BF16], |g, dtype, _| {
        let [x, y] = [("x", 301), ("y", 264)].map(|(name, width)| g.input(name, dtype, [256, width]).cast(F32));
        g.output("sum", g.input("r", F32, [301, 264]) + x.t().matmul(y));
        vec!["264] + residual"]
    });
    add(CUBLASLT, "cublaslt_residual", &floats, |g, dtype, _| {
        let (r, b) = (g.input("r", dtype, [301, 264]), g.input("b", dtype, [264]));
        g.output("alone", matmul(g, "a", dtype, 264) + r);
        g.output("biased", r + (matmul(g, "c", dtype, 264) + b));
        g.output("odd", matmul(g, "d", dtype, 263) + g.input("s", dtype, [301, 263]));
        vec!["264] + residual", "+ bias + residual", "263] + residual"]
    });
    add(CUBLASLT, "cublaslt_scale", &floats, |g, dtype, _| {
        g.output("alone", matmul(g, "a", dtype, 264) * 0.3);
        g.output("biased", matmul(g, "c", dtype, 272) * 3.0 + g.input("b", dtype, [272]));
        let [x, y, r] = ["x", "y", "r"].map(|name| g.input(name, dtype, [3, 200, 200]));
        g.output("batched", r - x.matmul(y));
        vec!["264] * scale", "* scale + bias", "200] * scale + residual"]
    });
    add(CUBLASLT, "cublaslt_in_place", &floats, |g, dtype, _| {
        let (v, x) = (g.variable("v", dtype, [301, 264]), g.input("x", dtype, [264, 264]));
        g.update(v, v - matmul(g, "a", dtype, 264) * 0.125);
        g.output("own_operand", x + x.matmul(x));
        vec!["* scale + residual", "264] + residual"]
    });
    add(CUBLASLT, "cublaslt_keeps_sums_for_a_bias", &[F16], |g, dtype, _| {
        // Each sum is about 80,000.
        let near = |name, shape: &[usize], value: f64| g.input(name, dtype, shape).tanh() + value;
        let y = near("x", &[301, 256], 25.0).linear(near("w", &[264, 256], 12.5), near("b", &[264], -60000.0));
        g.output("y", y.relu());
        vec!["264]"]
    });
    add(CUBLASLT, "cublaslt_gelu", &[F16, BF16], |g, dtype, _| {
        let (r, b) = (g.input("r", dtype, [301, 264]), g.input("b", dtype, [264]));
        g.output("alone", matmul(g, "a", dtype, 263).gelu_tanh());
        g.output("biased", (matmul(g, "c", dtype, 264) + b).gelu_tanh());
        g.output("all", (matmul(g, "d", dtype, 264) * 0.0625 + b + r).gelu_tanh());
        vec!["263], gelu_tanh", "+ bias, gelu_tanh", "* scale + bias + residual, gelu_tanh"]
    });
    add(CUBLASLT, "cublaslt_gelu_tail_and_nan", &[F16, BF16], |g, dtype, _| {
        let tail = Array::from_numbers(dtype, [264], (0..264).map(|at| -2.0 - f64::from(at) / 132.0));
        let tail = g.constant(tail.expect("the values fill the shape"));
        g.output("tail", (matmul(g, "a", dtype, 264) * 0.0078125 + tail).gelu_tanh());
        g.output("nan", (matmul(g, "c", dtype, 272) + specks(g, dtype, &[272])).gelu_tanh());
        vec!["264] * scale + bias, gelu_tanh", "272] + bias, gelu_tanh"]
    });
}

/// A matmul of two inputs, with 301 rows.
fn matmul<'g>(g: &'g Graph, name: &str, dtype: DType, columns: usize) -> Tensor<'g> {
    let x = g.input(format!("{name}.x"), dtype, [301, 256]);
    x.matmul(g.input(format!("{name}.w"), dtype, [columns, 256]).t())
}

/// Zeros, with a NaN and both infinities far apart.
fn specks<'g>(g: &'g Graph, dtype: DType, shape: &[usize]) -> Tensor<'g> {
    let mut values = vec![0.0; shape.iter().product()];
    [values[45], values[125], values[255]] = [NAN, INF, -INF];
    g.constant(Array::from_numbers(dtype, shape, values).expect("the values fill the shape"))
}

/// Checks the graph with the first of the library's candidates for each group, and with the last.
fn run(runner: &Runner, [candidate, step]: Library, dtype: DType, build: Build) -> Result<()> {
    let (g, mut options) = (Graph::new(), Options::default());
    let expected = build(&g, dtype, &mut options);
    let device = if let Runner::Device(device) = runner { Some(device) } else { None };
    let target = device.and_then(Device::target).cloned().map_or_else(|| Target::typical(90), Ok)?;
    let has_cudnn = target.cudnn && (dtype != BF16 || target.arch >= 80);
    if !(if candidate == CUDNN[0] { has_cudnn } else { target.cublaslt }) {
        eprintln!("not run: a case of {step}, which this machine lacks");
        return Ok(());
    }
    let (core, mut feed) = (g.core()?, Feed::new(&g)?);
    let (compiled, sizes) = (symfuse_compiler::compile(&core, &options, &target)?, core.interface.hints());
    feed.randomize(0)?;
    let reference = device.map(|_| Reference::new(&feed, &core)).transpose()?;

    let candidates = compiled.candidates(&sizes)?;
    let is_library = |name: &String| name.contains(candidate);
    let choose = |pick: &dyn Fn(&[String]) -> Option<usize>| -> Choices {
        candidates.iter().map(|(&group, all)| (group, pick(all).unwrap_or(0))).collect()
    };
    let mut ways = vec![choose(&|all| all.iter().position(is_library)), choose(&|all| all.iter().rposition(is_library))];
    ways.dedup();
    for choices in ways {
        let report = compiled.report(&compiled.plan_with(&sizes, &choices)?, &sizes);
        let calls = Vec::from_iter(report.steps.iter().filter(|it| it.name == step).map(|it| &it.extent));
        let is_found = |text: &&str| calls.iter().any(|extent| extent.contains(text));
        ensure!(calls.len() == expected.len() && expected.iter().all(is_found), "expected {expected:?}:\n{report}");
        let Some((device, reference)) = device.zip(reference.as_ref()) else {
            symfuse::assemble(target.arch, &report.sources)?;
            continue;
        };
        let (mut program, mut picks) = (device.compile_with(&g, &options)?, choices.into_values());
        program.choose(&sizes, |_| picks.next().unwrap_or(0))?;
        for (at, verdict) in reference.judge(&reference.run(&feed, &mut program)?).iter().enumerate() {
            ensure!(verdict.is_right(), "result {at}: {verdict}\n{report}");
        }
        let ran = program.explain(&sizes)?;
        ensure!(ran.steps.iter().filter(|it| it.name == step).count() == calls.len(), "a call was declined:\n{ran}");
    }
    Ok(())
}
