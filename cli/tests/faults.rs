//! The command on files that are wrong, disks that are full, and a cache that others use too.

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use symfuse::{Array, files};
use tempfile::TempDir;

const GRAPH: &str = r#"(format: 1, outputs: ["y"], nodes: {
    "x": Input(F32, ["n"]), "w": Variable(F32, ["n"], 1), "y": Add("x", "w"), "step": Update("w", "y"),
})"#;

fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("g.ron"), GRAPH).unwrap();
    folder
}

/// Starts a line of the shell, in which `$0` is the command.
fn start(folder: &Path, line: &str) -> Child {
    let mut shell = Command::new("sh");
    shell.args(["-c", line, env!("CARGO_BIN_EXE_symfuse")]).current_dir(folder);
    shell.env("SYMFUSE_CACHE_DIR", "cache").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Waits for the exit `status`, and returns all that was said.
#[track_caller]
fn finish(child: Child, status: i32) -> String {
    let output = child.wait_with_output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(status), "{said}");
    said
}

#[test]
fn a_wrong_file_is_named_with_the_cause() {
    let folder = folder();
    let path = |name: &str| folder.path().join(name);
    fs::write(path("latin.ron"), [GRAPH.as_bytes(), b"// caf\xe9"].concat()).unwrap();
    fs::write(path("pointer.npz"), "version https://git-lfs.github.com/spec/v1").unwrap();
    fs::File::create(path("vast.ron")).unwrap().set_len(1 << 40).unwrap();
    fs::File::create(path("vast.onnx")).unwrap().set_len(1 << 40).unwrap();
    let [two, three] = [2, 3].map(|n| Array::from(vec![0f32; n]));
    files::write(path("unequal.npz"), [("x", &two), ("w", &three)]).unwrap();
    for (arguments, parts) in [
        ("latin.ron", ["latin.ron", "line 3 is not UTF-8"]),
        ("g.ron pointer.npz", ["pointer.npz", "git lfs pull"]),
        ("vast.ron", ["vast.ron", "too many bytes"]),
        ("vast.onnx", ["vast.onnx", "too many bytes"]),
        ("g.ron unequal.npz", ["g.ron:2", r#""x" has [2], which makes n = 2"#]),
        ("g.ron --size n=1000000000000000", ["making the inputs", "8000000000000000 bytes"]),
        ("g.ron --size n=9223372036854775807", ["g.ron:2", "too many elements"]),
    ] {
        let said = finish(start(folder.path(), &format!("$0 run {arguments} --device cpu")), 1);
        assert!(parts.iter().all(|part| said.contains(part)), "{said}");
    }
}

#[test]
fn a_full_disk_spares_the_old_output_and_checkpoint() {
    let folder = folder();
    files::write(folder.path().join("x.npy"), [("x", &Array::from(vec![0f32; 600]))]).unwrap();
    for (flag, name) in [("out", "y.npy"), ("out", "y.npz"), ("out", "y.safetensors"), ("save", "w.safetensors")] {
        fs::write(folder.path().join(name), "old").unwrap();
        let line = format!("trap '' XFSZ; ulimit -f 1; $0 run g.ron x.npy --device cpu --{flag} {name}");
        assert!(finish(start(folder.path(), &line), 1).contains(&format!("{name}: ")));
        assert_eq!(fs::read(folder.path().join(name)).unwrap(), b"old");
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 6);
}

#[test]
fn eight_processes_share_a_cache_and_one_that_is_unusable_warns_once() {
    let (folder, line) = (folder(), "$0 check g.ron --device emulated");
    let all: Vec<_> = (0..8).map(|_| start(folder.path(), line)).collect();
    all.into_iter().for_each(|child| assert!(!finish(child, 0).contains("warning")));

    // A file where a folder belongs stops every write, even by the superuser.
    let kernels = folder.path().join("cache/kernels");
    fs::remove_dir_all(&kernels).and_then(|()| fs::write(&kernels, "")).unwrap();
    assert_eq!(finish(start(folder.path(), line), 0).matches("cannot cache kernels").count(), 1);
}

#[test]
fn no_control_character_of_a_name_reaches_the_terminal() {
    let (folder, name) = (folder(), r"a\u{1b}[2J\u{9b}\r\nb");
    let text = r#"(format: 1, outputs: ["y@"], nodes: {
        "x@": Input(F32, ["'n@'"]), "p@": Print("x@", "@"), "y@": Max("p@"),
    })"#;
    fs::write(folder.path().join("odd\u{1b}.ron"), text.replace('@', name)).unwrap();
    let empty = Array::from(Vec::<f32>::new());
    files::write(folder.path().join("empty.safetensors"), [("xa\u{1b}[2J\u{9b}\r\nb", &empty), ("\u{1b}", &empty)])
        .unwrap();
    for (arguments, status) in [
        ("run odd*.ron --device cpu", 0),
        ("run odd*.ron --device cpu empty.safetensors", 1),
        ("run odd*.ron --device cpu --size other=1", 1),
        ("run odd*.ron --device cpu $(printf 'no\\033file.npz')", 1),
        ("explain odd*.ron", 0),
        ("explain odd*.ron --json", 0),
        ("check odd*.ron --device emulated", 0),
        ("profile odd*.ron --device emulated", 0),
        ("profile odd*.ron --device emulated --json", 0),
    ] {
        let said = finish(start(folder.path(), &format!("$0 {arguments}")), status);
        assert!(
            !said.contains(|c: char| c.is_control() && c != '\n') && !said.contains("\nb"),
            "{arguments}: {said:?}"
        );
    }
}
