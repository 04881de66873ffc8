//! The command, as a user runs it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use symfuse::{Array, Device, files};
use tempfile::TempDir;

const SCALE: &str = r#"(
    format: 1,
    sizes: {"n": 4},
    nodes: {
        "x": Input(F32, ["n"]),
        "at": Input(I32, []),
        "picked": Take("x", "at"),
        "y": Mul("x", "picked"),
    },
    outputs: ["y"],
)"#;

/// A folder that holds `scale.ron` and, in NumPy's default dtypes, `x.npy` and `data.npz`.
struct Folder(TempDir);

impl Folder {
    fn new() -> Folder {
        let folder = Folder(tempfile::tempdir().unwrap());
        fs::write(folder.path("scale.ron"), SCALE).unwrap();
        let (x, at) = (Array::from(vec![1.0, 2.0, 3.5]), Array::from(1i64));
        files::write(folder.path("x.npy"), [("x", &x)]).unwrap();
        files::write(folder.path("data.npz"), [("x", &x), ("at", &at), ("spare", &at)]).unwrap();
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_symfuse"));
        command.args(line.split(' ')).current_dir(&self.0);
        command
    }

    /// Runs the command, and returns its standard output. It must end with `status`, and say `remarks` on standard error.
    #[track_caller]
    fn run(&self, line: &str, status: i32, remarks: &[&str]) -> String {
        let output = self.command(line).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(status), "{stderr}");
        has(&stderr, remarks);
        String::from_utf8(output.stdout).unwrap()
    }
}

#[track_caller]
fn has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in:\n{text}"));
}

#[test]
fn run_prints_and_saves_its_outputs() {
    let folder = Folder::new();
    let notes = [r#""x" was converted from f64 to f32"#, r#"no use for "spare""#];
    let printed = folder.run("run scale.ron --inputs data.npz --device cpu --out y.safetensors", 0, &notes);
    has(&printed, &["device: cpu\n", "y: f32[3]\n[2. 4. 7.]", "compiled in", "ran in"]);
    assert_eq!(files::read(folder.path("y.safetensors")).unwrap(), [("y".into(), vec![2f32, 4.0, 7.0].into())].into());

    let printed = folder.run("run scale.ron --inputs x=x.npy at=-1 --device emulated", 0, &[]);
    has(&printed, &["device: emulated", "[ 3.5   7.   12.25]"]);
}

#[test]
fn a_graph_with_a_kernel_needs_leave() {
    let manual = include_str!("../../docs/kernels.md");
    let node = manual.split("```ron").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    let (folder, input) = (Folder::new(), r#""x": Input(F32, ["n"])"#);
    fs::write(folder.path("own.ron"), format!(r#"(format: 1, nodes: {{{input}, {node}}}, outputs: ["y"])"#)).unwrap();
    folder.run("run own.ron x=x.npy", 1, &["own.ron:2", "--allow-kernels"]);
    has(&folder.run("run own.ron x=x.npy --allow-kernels --device cpu", 0, &[]), &["[0.5  1.   1.75]"]);
}

#[test]
fn run_needs_only_a_graph() {
    let printed = Folder::new().run("run scale.ron --size n=2000", 0, &[]);
    has(&printed, &[r#"random data (seed 0) for "x", "at""#, "y: f32[2000]", " ... "]);
    let no_gpu = Device::best().unwrap() == Device::cpu();
    has(
        &printed,
        if no_gpu { &["device: cpu, since no GPU was found", "plan: launches"] } else { &["device: cuda:0"] },
    );
}

#[test]
fn bad_data_is_refused_and_spares_the_old_output() {
    let folder = Folder::new();
    fs::write(folder.path("y.npy"), "old").unwrap();
    for (data, remark) in [
        ("x=x.npy", r#"no value was given for "at": i32[]"#),
        ("x=x.npy at=3", "index 3 is out of range for an axis of size 3"),
        ("x=x.npy at=4294967297", "would become 1"),
        ("x=x.npy at=1.5", "would become 1"),
        ("x=x.npy ta=1", r#"there is no tensor named "ta""#),
        ("x=absent.npy", "absent.npy"),
        ("scale.ron", "is not a safetensors file"),
        ("data.npz --size n=4", "n = 4 was given"),
        ("data.npz --size m=4", r#"no size called "m""#),
    ] {
        folder.run(&format!("run scale.ron --device cpu --out y.npy --inputs {data}"), 1, &["error: ", remark]);
    }
    assert_eq!(fs::read(folder.path("y.npy")).unwrap(), b"old");
}

#[test]
fn a_mistake_in_a_graph_names_its_line() {
    let folder = Folder::new();
    fs::write(folder.path("bad.ron"), SCALE.replace(r#"Mul("x", "picked")"#, r#"Mul("x", "at")"#)).unwrap();
    for command in ["run", "check", "explain"] {
        folder.run(&format!("{command} bad.ron"), 1, &["bad.ron:8:", "help: "]);
    }
}

#[test]
fn wrong_usage_has_status_2() {
    let folder = Folder::new();
    for line in
        ["run", "walk", "run scale.ron --size n", "explain scale.ron --json --cuda out", "explain scale.ron --arch x"]
    {
        folder.run(line, 2, &["error: "]);
    }
}

#[test]
fn check_judges_each_output() {
    let printed = Folder::new().run("check scale.ron --device emulated", 0, &[]);
    has(&printed, &["device: emulated", r#"output "y": right"#]);
}

#[test]
fn each_stage_has_a_switch() {
    let folder = Folder::new();
    let graph = symfuse::Graph::new();
    for name in ["a", "b"] {
        let x = graph.input(name, symfuse::DType::F32, [64, 64]);
        graph.output(format!("{name}.out"), (0..6).fold(x, |h, _| (h.matmul(x) * 1.0).tanh()));
    }
    fs::write(folder.path("chains.ron"), graph.to_ron().unwrap()).unwrap();
    let count = |flags: &str, key: &str| {
        let json = folder.run(&format!("explain chains.ron --json --arch 90{flags}"), 0, &[]);
        serde_json::from_str::<serde_json::Value>(&json).unwrap()[key].as_u64().unwrap()
    };
    for (flag, key) in [(" --no-rewrite", "flops"), (" --no-fuse", "launches"), (" --no-reuse", "arena_bytes")] {
        assert!(count(flag, key) > count("", key), "{flag}");
    }
    assert_eq!([count("", "streams"), count(" --no-streams", "streams")], [2, 1]);
}

#[test]
fn explain_reports_in_three_forms() {
    let folder = Folder::new();
    let json = folder.run("explain scale.ron --json --arch sm_80 --size n=1000", 0, &[]);
    let plan: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert!(plan["arch"] == 80 && plan["sizes"]["n"] == 1000 && plan["rewrites"].is_array(), "{plan}");
    assert!(["launches", "kernels", "streams", "arena_bytes", "flops"].iter().all(|key| plan[key].is_u64()), "{plan}");
    has(&folder.run("explain scale.ron --arch 75", 0, &[]), &["sm_75"]);

    let listed = folder.run("explain scale.ron --cuda kernels --arch sm_80 --size n=1000", 0, &[]);
    assert_eq!(plan["kernels"], listed.lines().count());
    for file in listed.lines() {
        let name = Path::new(file).file_stem().unwrap().to_str().unwrap();
        has(&fs::read_to_string(folder.path(file)).unwrap(), &["__global__", name]);
    }
}

#[test]
fn values_are_printed_and_nans_are_traced() {
    let folder = Folder::new();
    let nodes = r#""x": Input(F32, [3]), "gap": Sub(2, "x"), "shown": Print("gap", "the gap"), "root": Sqrt("gap"),
        "sums": Loop({"one": Each("x"), "seen": Print("one", "in the loop"), "sums": Collect("one")})"#;
    fs::write(folder.path("root.ron"), format!(r#"(format: 1, nodes: {{{nodes}}}, outputs: ["root"])"#)).unwrap();
    let printed = ["the gap: f32[3]\n[ 1.   0.  -1.5]", "in the loop: f32[3]\n[1.  2.  3.5]"];
    assert!(!folder.run("run root.ron x=x.npy --device cpu", 0, &printed).contains("gap"));
    folder.run("run root.ron x=x.npy --device cpu --check-nan", 1, &[r#"element 2 is NaN, in sqrt "root""#]);
}

#[test]
fn doctor_reports_on_each_dependency() {
    has(
        &Folder::new().run("doctor", 0, &[]),
        &["driver", "NVRTC", "cuBLASLt", "cuDNN", "C++ compiler", "SYMFUSE_CUDA_PATH"],
    );
}

#[test]
fn a_closed_pipe_is_quiet() {
    let (folder, (reader, writer)) = (Folder::new(), std::io::pipe().unwrap());
    drop(reader);
    let mut command = folder.command("run scale.ron --device cpu --out y.npy");
    let output = command.stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    assert!(folder.path("y.npy").exists());
}
