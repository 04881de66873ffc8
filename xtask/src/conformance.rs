//! The tests that others wrote: ONNX's node tests, PyTorch's operator samples, and models of Transformers.

use std::ffi::OsString;
use std::process::Command;

use anyhow::Result;

use crate::{cargo, nvrtc, python};

/// The arguments of `opinfo.py` for each row of the table in `docs/pytorch.md`, and for `emulated`.
const OPINFO_SWEEPS: [&[&str]; 6] = [
    &[],
    &["--gradients"],
    &["--dtype", "bfloat16"],
    &["--dtype", "bfloat16", "--gradients"],
    &["--dtype", "int64"],
    &["--options", r#"{"device": "emulated"}"#],
];

/// Runs the suite that the first of `arguments` names on the others. ONNX's needs no name, and with no arguments all run.
pub fn run(arguments: &[OsString]) -> Result<()> {
    let Some((suite, rest)) = arguments.split_first() else {
        return ["onnx", "opinfo", "transformers", "resnet", "language"]
            .into_iter()
            .try_for_each(|suite| run(&[suite.into()]));
    };
    match suite.to_str() {
        Some("opinfo") if rest.is_empty() => {
            OPINFO_SWEEPS.iter().try_for_each(|sweep| with_pytorch("opinfo.py", sweep))
        }
        Some("opinfo") => with_pytorch("opinfo.py", rest),
        Some("transformers") => with_pytorch("transformers_models.py", rest),
        Some("resnet") => with_pytorch("resnet_training.py", rest),
        Some("language") => language(rest),
        Some("onnx") => onnx(rest),
        _ => onnx(arguments),
    }
}

fn with_pytorch(script: &str, arguments: &[impl AsRef<std::ffi::OsStr>]) -> Result<()> {
    crate::run(python::with_package("release")?.arg(format!("tests/conformance/{script}")).args(arguments))
}

fn language(arguments: &[OsString]) -> Result<()> {
    cargo::build(&["build", "--release", "--package", "symfuse-models", "--example", "generate", "--example", "lora"])?;
    let mut script = Command::new(python::environment("python", "python/tests/requirements.txt")?);
    script
        .arg(cargo::root().join("tests/conformance/language_models.py"))
        .arg(cargo::target()?.join("release/examples"));
    crate::run(script.args(arguments))
}

/// Judges the command on the cases that ONNX's package generates, and on our own.
fn onnx(arguments: &[OsString]) -> Result<()> {
    let symfuse = cargo::build(&["build", "--release", "--package", "symfuse-cli"])?.binary("symfuse")?;
    let python = python::environment("conformance", "tests/conformance/requirements.txt")?;
    let (source, folder) = (cargo::root().join("tests/conformance"), cargo::target()?.join("conformance"));
    let (script, cases, partial) = (source.join("onnx_cases.py"), folder.join("cases"), folder.join("partial"));
    if !cases.exists() {
        crate::run(Command::new(&python).arg(&script).arg("export").arg(&partial))?;
        std::fs::rename(partial, &cases)?;
    }
    for writer in ["reported.py", "language_operators.py"] {
        crate::run(Command::new(&python).arg(source.join(writer)).arg(&cases))?;
    }
    let mut judge = nvrtc::Found::by(&symfuse)?.command(python)?;
    judge.env("SYMFUSE_CACHE_DIR", cargo::target()?.join("kernel-cache"));
    crate::run(judge.arg(script).arg("run").arg(cases).arg("--program").arg(symfuse).args(arguments))
}
