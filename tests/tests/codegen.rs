//! `codegen` sees each change to a plan or a kernel, and no change of a name.

use std::fs;
use std::path::Path;
use std::process::Command;

/// Whether it succeeded, and what it printed.
fn codegen(folder: &Path, arguments: &str) -> (bool, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_codegen")).current_dir(folder).args(arguments.split(' ')).output();
    let output = output.unwrap();
    (output.status.success(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
}

#[test]
fn the_samples_reach_every_template() {
    let (is_fine, report) = codegen(tempfile::tempdir().unwrap().path(), "dump all --quick --only sample-");
    assert!(is_fine && !report.contains("not reached"), "{report}");
}

#[test]
fn changes_are_seen_and_names_are_not() {
    let folder = tempfile::tempdir().unwrap();
    let run = |arguments: &str| codegen(folder.path(), arguments);
    let cases = "--only small_operands,seed- --seeds 1 --arch 90";
    assert!(run(&format!("dump old {cases}")).0);
    let diff_after = |from: &str, to: &str, flags: &str| {
        assert!(run(&format!("dump new --graphs-from old {cases}")).0);
        let files = ["plans", "kernels"].map(|part| fs::read_dir(folder.path().join("new").join(part)).unwrap());
        let files = files.into_iter().flatten().map(|entry| entry.unwrap().path());
        for file in files.chain([folder.path().join("new/prelude.cuh")]) {
            fs::write(&file, fs::read_to_string(&file).unwrap().replace(from, to)).unwrap();
        }
        run(&format!("diff old new {flags}"))
    };
    for (from, to, is_same) in [
        ("// ", "// Note: ", true),
        ("out0", "result_of_it", true),
        ("await_predecessors", "grid_dependency_wait", true),
        ("threadIdx.x", "threadIdx.y", false),
        ("sinf", "cosf", false),
        ("stream 0", "stream 1", false),
    ] {
        let (found_same, report) = diff_after(from, to, "--no-ptx");
        assert!(found_same == is_same && (!is_same || !report.contains(" 0 the same tokens")), "{from}: {report}");
    }

    if let Err(symfuse::Error::Missing { .. }) = symfuse::assemble(90, &[]) {
        return eprintln!("not run: comparing PTX, because there is no NVRTC");
    }
    let (is_same, report) = diff_after("threadIdx.x", "(threadIdx.x + 0)", "--sample 1");
    assert!(is_same && !report.contains(" 0 the same PTX"), "{report}");
    assert!(!diff_after("threadIdx.x", "(threadIdx.x ^ 1)", "--sample 1").0);
}
