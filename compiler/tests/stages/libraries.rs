use symfuse_compiler::dtype::DType::{self, *};
use symfuse_compiler::graph::{Conv, Graph, Tensor};
use symfuse_compiler::options::Options;

use crate::{compiled, explain, explain_with, graph};

/// The steps of `g` where each group takes its first candidate that mentions `name`. A generated kernel is "kernel".
fn steps(g: &Graph, name: &str, options: &Options) -> Vec<String> {
    let (compiled, sizes) = (compiled(g, options), g.core().unwrap().interface.hints());
    let candidates = compiled.candidates(&sizes).unwrap().into_iter();
    let choices = candidates.filter_map(|(group, all)| Some((group, all.iter().position(|it| it.contains(name))?)));
    let report = compiled.report(&compiled.plan_with(&sizes, &choices.collect()).unwrap(), &sizes);
    report
        .steps
        .into_iter()
        .map(|it| if it.extent.ends_with("threads") { "kernel".into() } else { it.extent })
        .collect()
}

fn with_cudnn(build: impl for<'g> FnOnce(&'g Graph) -> Tensor<'g>) -> Vec<String> {
    steps(&graph(|g| [build(g)]), "Cudnn", &Options::default())
}

#[test]
fn cudnn_reads_whole_tensors_where_they_lie() {
    let last = with_cudnn(|g| {
        let x = g.input("x", BF16, (g.size("batch").hint(8), 56, 57, 64)).permute([0, 3, 1, 2]);
        let options = Conv::new().stride([2, 1]).padding([1, 2]).dilation([1, 2]);
        x.conv(g.weight("w", BF16, [32, 64, 3, 3]), None, options).permute([0, 2, 3, 1])
    });
    assert_eq!(
        last,
        ["[8, 64, 56, 57] * [32, 64, 3, 3], stride [2, 1], padding [1, 2], dilation [1, 2], channels last"]
    );
    let first = with_cudnn(|g| {
        let x = g.input("x", F64, (1, 256, g.size("height").hint(50), g.size("width").hint(60)));
        x.conv(g.input("w", F64, [128, 64, 3, 3]), None, Conv::new().padding(1).groups(4)).relu()
    });
    assert_eq!(first[0], "[1, 256, 50, 60] * [128, 64, 3, 3], padding [1, 1], channels first");
    let unread_end = with_cudnn(|g| {
        g.input("x", F64, [4, 64, 1000]).conv(g.input("w", F64, [32, 64, 5]), None, Conv::new().stride(3)).relu()
    });
    assert_eq!(unread_end, ["[4, 64, 1000] * [32, 64, 5], stride [3], channels first", "kernel"]);
}

#[test]
fn uneven_padding_is_copied_into_the_image() {
    let steps = with_cudnn(|g| {
        let options = Conv::new().stride(2).padding_after(1);
        g.input("x", F32, [4, 64, 56, 56]).conv(g.input("w", F32, [32, 64, 3, 3]), None, options).relu()
    });
    assert_eq!(steps, ["kernel", "[4, 64, 57, 57] * [32, 64, 3, 3], stride [2, 2], channels first", "kernel"]);
}

#[test]
fn cudnn_gets_nothing_but_large_convolutions_of_floats() {
    let is_offered = |dtype: DType, build: for<'g> fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>| {
        let steps = with_cudnn(|g| build(g.input("x", dtype, [4, 64, 56, 56]), g.input("w", dtype, [64, 64, 3, 3])));
        steps.iter().any(|step| step.contains("channels"))
    };
    assert!(is_offered(F32, |x, w| x.conv(w, None, Conv::new())));
    // It is a forward convolution with a flipped filter.
    assert!(is_offered(F32, |x, w| x.conv_transpose(w, None, Conv::new())));
    assert!(is_offered(F32, |x, w| x.conv(w, None, Conv::new().padding(1)).vjp([w], x)[0]));
    assert!(!is_offered(I32, |x, w| x.conv(w, None, Conv::new())));
    assert!(!is_offered(F32, |x, w| x.slice(2, ..3).slice(3, ..3).conv(w, None, Conv::new())));
    assert!(!is_offered(F32, |x, w| x.conv(w.slice(2, ..1).slice(3, ..1), None, Conv::new().stride(2))));
    assert!(!is_offered(F32, |x, w| x.conv(w, None, Conv::new().stride(3))));
    assert!(!is_offered(F32, |x, _| x.matmul(x)));
    let joined_heads = with_cudnn(|g| {
        let x = g.input("x", F32, [8, 12, 128, 64]).transpose(1, 2).reshape([1024, 768]);
        x.matmul(g.input("w", F32, [768, 768]))
    });
    assert!(joined_heads.iter().all(|step| !step.contains("channels")));
}

#[test]
fn cudnn_is_the_default_only_for_large_convolutions_off_the_tensor_cores() {
    let is_default = |dtype: DType, batch: usize, change: fn(&mut Options)| {
        let g = graph(|g| {
            [g.input("x", dtype, [batch, 64, 56, 56]).conv(g.weight("w", dtype, [64, 64, 3, 3]), None, Conv::new())]
        });
        explain_with(&g, change).steps.iter().any(|step| step.name == "cudnnConvolutionForward")
    };
    let strict = |options: &mut Options| options.strict = true;
    assert!(is_default(F32, 32, strict) && is_default(F64, 32, |_| ()));
    assert!(!is_default(F32, 1, strict) && !is_default(F16, 32, |_| ()) && !is_default(F32, 32, |_| ()));
    assert!(!is_default(F32, 32, |options| options.tf32 = true));
    assert!(!is_default(F64, 32, |options| options.libraries = false));
}

/// What cuBLASLt does of `after`, which is given a product, a vector and a matrix. `None` if a kernel follows it.
fn epilogue(dtype: DType, strict: bool, after: for<'g> fn([Tensor<'g>; 3]) -> Tensor<'g>) -> Option<String> {
    let g = graph(|g| {
        let [x, w, r] = ["x", "w", "r"].map(|name| g.input(name, dtype, [512, 512]));
        [after([x.matmul(w), g.input("b", dtype, [512]), r])]
    });
    let mut options = Options::default();
    options.strict = strict;
    let [only] = &steps(&g, "CublasLt", &options)[..] else { return None };
    Some(only.strip_prefix("1 x [512, 512] @ [512, 512]").unwrap().into())
}

#[test]
fn cublaslt_scales_and_adds() {
    for dtype in [BF16, F32, F64] {
        assert_eq!(epilogue(dtype, true, |[p, b, r]| r + (p + b)).unwrap(), " + bias + residual");
        assert_eq!(epilogue(dtype, true, |[p, b, _]| p * 0.3 + b).unwrap(), " * scale + bias");
        assert_eq!(epilogue(dtype, true, |[p, _, r]| r - p).unwrap(), " * scale + residual");
        assert_eq!(epilogue(dtype, true, |[p, b, _]| (p + b) * 0.3), None);
        assert_eq!(epilogue(dtype, true, |[p, _, r]| p - r), None);
        assert_eq!(epilogue(dtype, true, |[p, _, r]| p + r.t()), None);
        assert_eq!(epilogue(dtype, true, |[p, b, _]| p + b.unsqueeze(1)), None);
        assert_eq!(epilogue(dtype, true, |[p, _, r]| p * 0.0 + r), None);
        assert_eq!(epilogue(dtype, true, |[p, _, r]| (p * 3.0).cast(F16).cast(r.dtype()) + r), None);
    }
}

#[test]
fn cublaslt_activates_only_by_gelu_tanh_of_halves() {
    for dtype in [F16, BF16] {
        assert_eq!(epilogue(dtype, false, |[p, b, _]| (p + b).gelu_tanh()).unwrap(), " + bias, gelu_tanh");
        assert_eq!(epilogue(dtype, true, |[p, b, _]| (p + b).gelu_tanh()), None);
        assert_eq!(epilogue(dtype, false, |[p, _, r]| p.gelu_tanh() + r), None);
        assert_eq!(epilogue(dtype, false, |[p, ..]| p.gelu()), None);
        assert_eq!(epilogue(dtype, false, |[p, ..]| p.silu()), None);
        assert_eq!(epilogue(dtype, false, |[p, ..]| p.relu()), None);
    }
    assert_eq!(epilogue(F32, false, |[p, ..]| p.gelu_tanh()), None);
}

#[test]
fn cublaslt_updates_a_variable_in_place() {
    let report = explain(|g| {
        let (v, x) = (g.variable("v", F32, [512, 512]), g.input("x", F32, [512, 512]));
        g.update(v, v - x.matmul(x) * 0.1);
        []
    });
    assert_eq!((report.launches, report.kernels, report.arena_bytes), (1, 0, 0));
}
