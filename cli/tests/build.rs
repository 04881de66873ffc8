//! `symfuse build`, and running what it writes.

use std::fs;
use std::process::Command;

use symfuse::{Array, files};

const GRAPH: &str = r#"(format: 1, nodes: {
    "x": Input(F32, ["batch", 2]), "w": Weight(F32, [2]), "scaled": Mul("x", "w"), "y": Sum(x: "scaled", axes: [1]),
}, outputs: ["y"])"#;

#[test]
fn a_built_file_runs_with_no_compiler_and_only_within_its_bounds() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    fs::write(path("graph.ron"), GRAPH).unwrap();
    files::write(path("trained.npz"), [("w", &Array::from([1f32, 10.0]))]).unwrap();
    for (name, rows) in [("three.npz", 3), ("five.npz", 5)] {
        files::write(path(name), [("x", &Array::new([rows, 2], vec![2f32; 2 * rows]).unwrap())]).unwrap();
    }
    let said = |line: &str, has_compiler: bool| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_symfuse"));
        if !has_compiler {
            // The device looks for a compiler as it opens. This one fails whenever it is used.
            command.env("CXX", "false").env("SYMFUSE_CACHE_DIR", path("cache"));
        }
        let output = command.current_dir(&folder).args(line.split(' ')).output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    let has = |text: String, part: &str| assert!(text.contains(part), "{part:?} is not in {text}");

    let build = "build graph.ron --inputs trained.npz --device emulated --out model.symfuse";
    has(said(build, true), "\"batch\" has no bound");
    assert_eq!(said(&format!("{build} --bound batch=1..4,8"), true), "model.symfuse\nmodel.safetensors\n");
    fs::remove_file(path("graph.ron")).unwrap();

    let run = "run model.symfuse --device emulated --out y.npy --inputs";
    has(said(&format!("{run} three.npz"), false), "--allow-kernels");
    has(said(&format!("{run} three.npz --allow-kernels"), false), "ran in");
    assert_eq!(files::read_array(path("y.npy")).unwrap(), Array::from([22f32; 3]));
    has(
        said(&format!("{run} five.npz --allow-kernels"), false),
        "\"batch\" is 5, but the program was built for [1, 2, 3, 4, 8]",
    );
    has(said(&format!("{run} three.npz --allow-kernels --no-fuse"), false), "give them to `symfuse build`");
}
