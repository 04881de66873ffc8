//! A machine whose driver and libraries are mocks.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, thread};

use tempfile::TempDir;

const CHILD: &str = "SYMFUSE_TEST_CHILD";

/// Libraries are searched for in the folder `first`, and then in `second`.
pub struct Machine {
    folder: TempDir,
    variables: Vec<(&'static str, String)>,
}

/// Makes the test that calls this run `on_machine`, and end, if it was started by [`Machine::run`].
pub fn in_child(on_machine: impl FnOnce() -> symfuse::Result<()>) {
    if env::var_os(CHILD).is_some() {
        on_machine().unwrap();
        std::process::exit(0);
    }
}

impl Machine {
    /// It has a driver, and GPUs of the `architectures` that spaces separate.
    pub fn new(architectures: &str) -> Machine {
        let mut machine = Machine { folder: tempfile::tempdir().unwrap(), variables: Vec::new() };
        ["first", "second"].iter().for_each(|name| fs::create_dir(machine.path(name)).unwrap());
        machine.set("MOCK_GPUS", architectures).build("cuda", "first/libcuda.so", &[]);
        machine
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    pub fn set(&mut self, variable: &'static str, value: &str) -> &mut Machine {
        self.variables.push((variable, value.into()));
        self
    }

    /// Compiles the mock called `source` to `file`, with the macros `defined`.
    pub fn build(&self, source: &str, file: &str, defined: &[&str]) {
        let source = format!("{}/tests/mock_gpu/libraries/{source}.cc", env!("CARGO_MANIFEST_DIR"));
        let mut command = Command::new("c++");
        command.args(["-shared", "-fPIC", &source, "-o"]).arg(self.path(file));
        assert!(command.args(defined.iter().map(|name| format!("-D{name}"))).status().unwrap().success());
    }

    /// Runs the calling test again, in a process on this machine, and gives all that it printed.
    pub fn run(&self) -> String {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env_clear().env(CHILD, "1");
        let folders = env::join_paths(["first", "second"].map(|name| self.path(name))).unwrap();
        command.env("LD_LIBRARY_PATH", folders).env("SYMFUSE_CACHE_DIR", self.path("cache"));
        let output = command.envs(self.variables.clone()).output().unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.success(), "{}\n{printed}", output.status);
        printed
    }
}

#[track_caller]
pub fn has(printed: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(printed.contains(part), "no {part:?} in:\n{printed}"));
}
