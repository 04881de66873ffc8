//! Mistakes and accidents that must not cost a user a file.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use symfuse::Array;
use symfuse::files::{self, Checkpoint};
use tempfile::TempDir;

/// Learns a scale for each row's dot product with the frozen weights.
const FIT: &str = r#"(format: 1, outputs: ["loss", "y"], nodes: {
    "x": Input(F32, ["n", 2]), "frozen": Weight(F32, [2], Normal(std: 1)), "shift": Weight(F32, [1], Normal(std: 1)),
    "w": Variable(F32, [], 1), "h": Matmul("x", "frozen"), "scaled": Mul("h", "w"), "y": Add("scaled", "shift"),
    "loss": Mean("y"), "step": Adam("loss", 0.01),
})"#;

const SUM: &str = r#"(format: 1, outputs: ["new"], nodes: {
    "x": Input(F32, ["n"]), "total": Variable(F32, [], 0), "sum": Sum("x"), "new": Add("total", "sum"),
    "step": Update("total", "new"),
})"#;

struct Folder(TempDir);

impl Folder {
    /// It holds `fit.ron`, `sum.ron`, `x.npy`, and the checkpoint `m` of two steps.
    fn new() -> Folder {
        let folder = Folder(tempfile::tempdir().unwrap());
        fs::write(folder.path("fit.ron"), FIT).unwrap();
        fs::write(folder.path("sum.ron"), SUM).unwrap();
        folder.write("x.npy", &[("x", rows(1.0))]);
        folder.run("run fit.ron x.npy --steps 2 --save m", 0, &[]);
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, tensors: &[(&str, Array)]) {
        files::write(self.path(name), tensors.iter().map(|(name, array)| (name, array))).unwrap();
    }

    /// The line runs in the shell's place, after `prefix`.
    fn command(&self, prefix: &str, line: &str) -> Command {
        let device = if line.starts_with("run") && !line.contains("--device") { "--device cpu" } else { "" };
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("{prefix} exec \"$0\" {line} {device}"), env!("CARGO_BIN_EXE_symfuse")]);
        shell.current_dir(&self.0).stdout(Stdio::piped()).stderr(Stdio::piped());
        shell
    }

    /// The command must end with `status`, and say `remarks` on standard error. Returns its standard output.
    #[track_caller]
    fn run(&self, line: &str, status: i32, remarks: &[&str]) -> String {
        let output = self.command("", line).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(status) && remarks.iter().all(|it| said.contains(it)), "{line}: {said}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// The command must fail and leave every file as it was.
    #[track_caller]
    fn refused(&self, line: &str, remarks: &[&str]) -> String {
        let contents = || {
            let paths = fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().path());
            paths.map(|path| (path.clone(), fs::read(path).ok())).collect::<BTreeMap<_, _>>()
        };
        let before = contents();
        let printed = self.run(line, 1, remarks);
        assert!(contents() == before, "{line}");
        printed
    }

    /// Starts the command, and waits for a line that starts with `sign`.
    fn start(&self, prefix: &str, line: &str, sign: &str) -> Running {
        let mut child = self.command(prefix, line).spawn().unwrap();
        let mut out = BufReader::new(child.stdout.take().unwrap());
        assert!(out.by_ref().lines().any(|line| line.unwrap().starts_with(sign)));
        Running(child, out)
    }
}

struct Running(Child, BufReader<ChildStdout>);

impl Running {
    fn signal(&self, name: &str) {
        assert!(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.0.id())]).status().unwrap().success());
    }

    #[track_caller]
    fn finish(self, status: i32) -> String {
        let output = self.0.wait_with_output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(status), "{said}");
        said
    }
}

/// Six rows, of which the fourth holds `odd`.
fn rows(odd: f32) -> Array {
    Array::new([6, 2], [1., 2., 3., 4., 5., 6., odd, 8., 9., 10., 11., 12.]).unwrap()
}

#[test]
fn a_step_that_diverges_is_named_and_not_saved() {
    let folder = Folder::new();
    let line = "run fit.ron x=bad.npy --batch n=1 --resume m --save m";
    // With 1e30 only the optimiser's state overflows.
    for bad in [f32::NAN, f32::NEG_INFINITY, 1e30] {
        folder.write("bad.npy", &[("x", rows(bad))]);
        for flags in ["--steps 4", "--steps 100", "--steps 100 --save-every 6", "--steps 100 --device emulated"] {
            folder.refused(&format!("{line} {flags}"), &["in step 6: ", "now holds"]);
        }
        folder.refused("run fit.ron x=bad.npy --resume m --save m", &["in step 3: "]);
    }
    folder.run(&format!("{line} --steps 100 --save-every 1"), 1, &["in step 6: "]);
    assert_eq!(Checkpoint::read(folder.path("m")).unwrap().notes["steps"], "5");
    folder.run("run fit.ron x=bad.npy --steps 3", 0, &[]);
    folder.run(&format!("{line} --steps 3 --allow-non-finite"), 0, &[]);
}

#[test]
fn random_data_is_not_saved() {
    let folder = Folder::new();
    for flags in ["--resume m --save m", "--steps 3 --batch n=2 --resume m --save m", "--save new"] {
        folder.refused(&format!("run fit.ron {flags}"), &["no data was given", "\"x\""]);
    }
    folder.run("run fit.ron --steps 3 --resume m", 0, &[]);
}

#[test]
fn what_was_resumed_is_saved() {
    let folder = Folder::new();
    let mut checkpoint = Checkpoint::read(folder.path("m")).unwrap();
    let kept = [("frozen", vec![5f32, 6.]), ("shift", vec![7.]), ("spare", vec![8.; 3])];
    checkpoint.tensors.extend(kept.clone().map(|(name, values)| (name.into(), values.into())));
    checkpoint.write(folder.path("m")).unwrap();
    folder.run("run fit.ron x.npy --resume m --save ./m", 0, &[]);
    let saved = files::read(folder.path("m")).unwrap();
    assert!(
        saved["w"] != checkpoint.tensors["w"] && kept.into_iter().all(|(name, values)| saved[name] == values.into())
    );

    // Weights that came with the data are not drawn anew either.
    folder.write("own.npz", &[("frozen", vec![1f32, 0.].into()), ("shift", vec![0f32].into())]);
    folder.run("run fit.ron x.npy own.npz --save n", 0, &[]);
    assert!(folder.run("run fit.ron x.npy --resume n", 0, &[]).contains("loss: f32[]\n4.95"));
}

#[test]
fn no_output_replaces_an_input_or_another_output() {
    let folder = Folder::new();
    folder.write("w.safetensors", &[("frozen", vec![1f32, 0.].into()), ("shift", vec![0f32].into())]);
    fs::write(folder.path("g.ron"), FIT.replace("format: 1,", r#"format: 1, weights: "w.safetensors","#)).unwrap();
    fs::create_dir(folder.path("sub")).unwrap();
    fs::hard_link(folder.path("x.npy"), folder.path("hard.npz")).unwrap();
    for (target, link) in [("g.ron", "soft"), ("new", "dangling"), (".", "here")] {
        symlink(target, folder.path(link)).unwrap();
    }
    for line in [
        "run g.ron x.npy --out sub/../x.npy",
        "run g.ron x=x.npy --out hard.npz",
        "run g.ron x.npy --save soft",
        "run g.ron x.npy --save ./w.safetensors",
        "run g.ron x.npy --out here/w.safetensors",
        "run g.ron x.npy m --save m",
        "run g.ron x.npy --resume m --out m",
        "run g.ron x.npy --resume m --save m --out ./m",
        "run g.ron x.npy --save new --out sub/../new",
        "run g.ron x.npy --save dangling --out here/new",
        "explain g.ron --html soft",
        "explain g.ron --html w.safetensors",
        "profile g.ron x.npy --trace x.npy",
        "profile g.ron --trace new --html ./new",
        "convert g.ron --out ./g.ron",
        "convert g.ron --out w.ron",
    ] {
        assert_eq!(folder.refused(line, &["the same file"]), "");
    }
}

#[test]
fn a_bad_destination_is_refused_before_the_first_step() {
    let folder = Folder::new();
    fs::create_dir(folder.path("folder")).unwrap();
    for (flag, remark) in [
        ("--out o.csv", ".npz"),
        ("--out o.xyz", ".npz"),
        ("--out o.npy", "holds one tensor, not 2"),
        ("--out absent/o.npz", "absent/o.npz"),
        ("--out folder", "not a regular file"),
        ("--out o.npz/", "o.npz/"),
        (&format!("--out {}.npz", "o".repeat(300)), "too long"),
        ("--save m.pt", "a PyTorch file"),
    ] {
        assert_eq!(folder.refused(&format!("run fit.ron x.npy --steps 2 {flag}"), &[remark]), "");
    }
    folder.refused("profile fit.ron --trace t.json --html absent/page.html", &["absent/page.html"]);
}

#[test]
fn a_closed_terminal_saves_unless_it_is_ignored() {
    let folder = Folder::new();
    let line = "run fit.ron x.npy --steps 1000000000 --save stopped";
    let running = folder.start("", line, "step 1 ");
    running.signal("HUP");
    let said = running.finish(130);
    let steps = &Checkpoint::read(folder.path("stopped")).unwrap().notes["steps"];
    assert!(said.contains(&format!("after step {steps}\n")), "{said}");

    let mut running = folder.start("trap '' HUP;", line, "step 1 ");
    running.signal("HUP");
    assert_eq!(running.1.by_ref().lines().take(2).count(), 2);
    running.signal("TERM");
    running.finish(130);
}

#[test]
fn a_second_interrupt_does_not_wait_for_the_step() {
    let folder = Folder::new();
    // The step prints more than a pipe holds to one that nobody reads, and so never ends.
    let prints = (0..200).map(|at| format!(r#""p{at}": Print("w", "{}"),"#, "long ".repeat(200)));
    let nodes = String::from_iter(prints) + r#""w": Variable(F32, [], 0)"#;
    fs::write(folder.path("stuck.ron"), format!("(format: 1, nodes: {{{nodes}}})")).unwrap();
    let mut running = folder.start("", "run stuck.ron --steps 2 --save c", "device: ");
    running.0.stderr.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    running.signal("INT");
    sleep(Duration::from_millis(500));
    assert!(running.0.try_wait().unwrap().is_none());
    running.signal("INT");
    assert_eq!(running.0.wait().unwrap().code(), Some(130));
    assert!(!folder.path("c").exists());
}

#[test]
fn a_large_input_that_is_rewritten_stops_the_run_after_a_save() {
    let folder = Folder::new();
    folder.write("large.npy", &[("x", vec![1u8; 65 << 20].into())]);
    let running = folder.start("", "run sum.ron x=large.npy --batch n=1 --steps 1000000000 --save c", "step 1 ");
    File::create(folder.path("large.npy")).unwrap();
    let said = running.finish(1);
    assert!(said.contains("large.npy: the file was changed") && said.contains("was saved to c"), "{said}");
    let Checkpoint { tensors, notes, .. } = Checkpoint::read(folder.path("c")).unwrap();
    assert_eq!(tensors["total"], notes["steps"].parse::<f32>().unwrap().into());
    assert_eq!(notes["position"], notes["steps"]);
}

#[test]
fn a_killed_save_is_cleared_by_the_next() {
    let folder = Folder::new();
    let count = || fs::read_dir(&folder.0).unwrap().count();
    let (before, line) = (count(), "run fit.ron x.npy --resume m --save m");
    // The first byte that is written raises SIGXFSZ.
    assert_eq!(folder.command("ulimit -c 0; ulimit -f 0;", line).output().unwrap().status.code(), None);
    assert_eq!(count(), before + 1);
    folder.run(line, 0, &[]);
    assert_eq!(count(), before);
}

#[test]
fn weights_that_were_meant_to_be_supplied_are_not_drawn() {
    let folder = Folder::new();
    let (pair, one) = (Array::from(vec![1f32, 0.]), Array::from(vec![0f32]));
    folder.write("misnamed.npz", &[("x", rows(1.0)), ("Frozen", pair.clone())]);
    folder.write("partial.npz", &[("frozen", pair)]);
    folder.write("extra.npz", &[("x", rows(1.0)), ("test_x", rows(2.0))]);
    folder.write("shift.npy", &[("shift", one)]);
    for command in ["run", "check", "profile"] {
        let remarks = [r#"for "frozen": f32[2]"#, r#"misnamed.npz supplies "x""#, r#"holds "Frozen": f32[2]"#];
        folder.refused(&format!("{command} fit.ron misnamed.npz"), &remarks);
    }
    folder.refused("run fit.ron x.npy partial.npz", &[r#"for "shift""#, "--partial-weights"]);
    for data in ["x.npy partial.npz --partial-weights", "x.npy partial.npz shift.npy", "extra.npz"] {
        folder.run(&format!("run fit.ron {data}"), 0, &[]);
    }
}

#[test]
fn data_that_was_supplied_is_not_asked_for() {
    let folder = Folder::new();
    folder.write("data.npy", &[("data", vec![1f32].into())]);
    for flags in ["", "--steps 1 --batch n=1"] {
        folder.refused(&format!("run sum.ron data.npy {flags}"), &[r#"data.npy holds "data""#, "NAME=FILE.npy"]);
    }
    let header = r#"{"x":{"dtype":"F8_E8M0","shape":[1],"data_offsets":[0,1]}}"#;
    fs::write(folder.path("fp8"), [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0]].concat()).unwrap();
    folder.refused("run sum.ron fp8", &[r#"fp8: "x": the dtype "F8_E8M0" is not supported"#]);
    folder.run("run sum.ron fp8 x=data.npy", 0, &[]);
}
