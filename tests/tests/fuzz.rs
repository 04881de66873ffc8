//! A quick run of the fuzzer, and a sign that it can fail.

use std::fs;
use std::path::Path;
use std::process::Command;

use symfuse::Graph;

/// Whether all agreed, and what was printed.
fn fuzz(out: &Path, arguments: &[&str]) -> (bool, String) {
    let mut fuzz = Command::new(env!("CARGO_BIN_EXE_fuzz"));
    let output = fuzz.args(["--elements", "16384", "--out"]).arg(out).args(arguments).output().unwrap();
    (output.status.success(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
}

#[test]
fn random_graphs_agree() {
    for (device, graphs, least) in [("emulated", "32", 24), ("cpu", "160", 130)] {
        let out = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let (agree, report) = fuzz(out, &["--device", device, "--graphs", graphs]);
        let count = report.split_once(" agree").and_then(|(before, _)| before.rsplit(' ').next()?.parse().ok());
        assert!(agree && count >= Some(least), "{report}");
    }
}

#[test]
fn an_unsound_rule_is_caught_and_its_graph_shrunk() {
    let out = tempfile::tempdir().unwrap();
    let (agree, report) =
        fuzz(out.path(), &["--device", "cpu", "--from", "40", "--graphs", "20", "--identity", "(abs ?x)", "?x"]);
    let files = report.lines().filter_map(|line| Some(line.split_once(".ron: ")?.0.to_owned() + ".ron"));
    let smallest = files.map(|file| fs::read_to_string(file).unwrap()).min_by_key(String::len);
    assert!(!agree && smallest.is_some(), "{report}");
    let text = Graph::from_ron(&smallest.unwrap(), "shrunk.ron").unwrap().to_ron().unwrap();
    assert!(text.to_lowercase().contains("abs(") && text.lines().count() <= 16, "{text}");
}
