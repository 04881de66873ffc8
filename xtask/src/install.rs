//! Installs symfuse in each way that a user can, and uses it from outside the repository.
//!
//! It all happens in a new folder and with the last commit. Builds are unoptimised, and share `target/check-install`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use xtask::manual::{Outcome, Page, Reader, Snippet};

use crate::{cargo, nvrtc, run};

/// The crates that are published.
const CRATES: [&str; 6] =
    ["symfuse", "symfuse-cli", "symfuse-compiler", "symfuse-models", "symfuse-onnx", "symfuse-templates"];

const VERSION: &str = env!("CARGO_PKG_VERSION");

const FINDS_THE_BACK_END: &str = "
import importlib.metadata, importlib.resources
[back_end] = importlib.metadata.entry_points(group='torch_dynamo_backends', name='symfuse')
assert importlib.resources.files('symfuse').joinpath('pytorch/aten/views.py').is_file(), back_end
";

pub fn check() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let home = Home { path: scratch.path(), target: cargo::target()?.join("check-install") };
    let (clone, packages) = (home.path.join("clone"), home.path.join("packages"));
    run(Command::new("git").args(["clone", "--quiet"]).arg(cargo::root()).arg(&clone))?;

    eprintln!("== cargo package");
    let selected = CRATES.iter().flat_map(|name| ["--package", name]);
    run(home.command("cargo", &clone)?.args(["package", "--locked"]).args(selected))?;
    // Beneath this folder the unpacked crates stand in for the registry's.
    let mut patches = "[patch.crates-io]\n".to_owned();
    fs::create_dir_all(packages.join(".cargo"))?;
    for name in CRATES {
        let archive = home.target.join(format!("package/{name}-{VERSION}.crate"));
        run(Command::new("tar").arg("-xmzf").arg(archive).current_dir(&packages))?;
        patches += &format!("{name}.path = \"{name}-{VERSION}\"\n");
    }
    fs::write(packages.join(".cargo/config.toml"), patches)?;

    let install = ["install", "--debug", "--force"];
    eprintln!("== cargo install, from the packages");
    run(home.command("cargo", &packages)?.args(install).args(["--path", &format!("symfuse-cli-{VERSION}")]))?;
    home.run_a_graph(&clone)?;

    eprintln!("== cargo install --git");
    let url = format!("file://{}", clone.display());
    run(home.command("cargo", home.path)?.args(install).args(["--locked", "--git", &url, "symfuse-cli"]))?;
    home.run_a_graph(&clone)?;

    for (name, source) in [("a clone", clone.display().to_string()), ("git", format!("git+{url}"))] {
        eprintln!("== pip install, from {name}");
        home.use_the_wheel(&clone, &source)?;
    }

    eprintln!("== the README's example, in a new crate that depends on the packages");
    let user = User::new(&home, packages.join("readme"))?;
    run(home.command("cargo", &user.folder)?.args(["init", "--vcs=none"]))?;
    run(home.command("cargo", &user.folder)?.args(["add", "symfuse", "--path", &format!("../symfuse-{VERSION}")]))?;
    let readme = Page::read(&clone, "README.md")?;
    let example = readme.snippets.iter().find(|it| it.program().is_some()).context("the README has no example")?;
    user.run(example)?.is("")?;

    eprintln!("== the tutorial, from an empty folder");
    User::new(&home, home.path.join("tutorial"))?.follow(&Page::read(&clone, "docs/tutorial.md")?)?;
    eprintln!("every way to install works");
    Ok(())
}

/// Where symfuse is cloned and installed.
struct Home<'a> {
    path: &'a Path,
    target: PathBuf,
}

impl Home<'_> {
    /// A command in `folder`, which finds what is installed here first.
    fn command(&self, program: &str, folder: &Path) -> Result<Command> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let path = std::env::join_paths([self.path.join("bin")].into_iter().chain(std::env::split_paths(&path)))?;
        let mut command = Command::new(program);
        command.current_dir(folder).env("PATH", path).env("SYMFUSE", self.path.join("clone"));
        command.env("SYMFUSE_CACHE_DIR", self.path.join("cache")).env("CARGO_INSTALL_ROOT", self.path);
        command.env("CARGO_TARGET_DIR", &self.target).env("CARGO_PROFILE_DEV_DEBUG", "false");
        Ok(command)
    }

    /// Installs the package from `source` into an empty environment, and uses all that it gives there.
    fn use_the_wheel(&self, clone: &Path, source: &str) -> Result<()> {
        let folder = tempfile::tempdir()?;
        let command =
            |program: &str| self.command(&format!("{}/bin/{program}", folder.path().display()), folder.path());
        run(Command::new("python3").args(["-m", "venv"]).arg(folder.path()))?;
        run(command("pip")?.env("MATURIN_PEP517_ARGS", "--profile dev").args(["install", "--quiet", source]))?;
        let graph = clone.join("graphs/mlp.ron");
        Outcome::of(command("symfuse")?.arg("run").arg(graph).args(["--device", "cpu"]))?.is("device: cpu")?;
        let examples = Page::read(clone, "docs/python.md")?.snippets.into_iter().map(|snippet| snippet.text);
        run(command("python")?.arg("-c").arg(String::from_iter(examples) + FINDS_THE_BACK_END))
    }

    /// Has the installed command run a graph on each device, in a folder that holds nothing else, and check the answer.
    fn run_a_graph(&self, clone: &Path) -> Result<()> {
        let (folder, symfuse) = (tempfile::tempdir()?, self.path.join("bin/symfuse"));
        fs::copy(clone.join("graphs/mlp.ron"), folder.path().join("mlp.ron"))?;
        let found = nvrtc::Found::by(&symfuse)?;
        if found.has("driver") && !found.has("nvrtc") {
            found.fetch()?;
        }
        for device in ["cpu", "emulated"].into_iter().chain(found.has("driver").then_some("cuda")) {
            for verb in ["run", "check"] {
                let mut command = found.command(&symfuse)?;
                command.current_dir(&folder).env("SYMFUSE_CACHE_DIR", folder.path().join("cache"));
                Outcome::of(command.args([verb, "mlp.ron", "--device", device]))?.is(&format!("device: {device}"))?;
            }
            eprintln!("it runs on {device}");
        }
        if !found.has("driver") {
            eprintln!("not run: cuda, because there is no GPU");
        }
        Ok(())
    }
}

/// A reader of the manual who really types its `cargo` commands.
struct User<'a> {
    home: &'a Home<'a>,
    folder: PathBuf,
}

impl<'a> User<'a> {
    fn new(home: &'a Home<'a>, folder: PathBuf) -> Result<User<'a>> {
        fs::create_dir(&folder)?;
        Ok(User { home, folder })
    }
}

impl Reader for User<'_> {
    fn folder(&self) -> &Path {
        &self.folder
    }

    fn run(&self, snippet: &Snippet) -> Result<Outcome> {
        fs::write(self.folder.join("src/main.rs"), snippet.program().context("it is not a program")?)?;
        Outcome::of(self.home.command("cargo", &self.folder)?.args(["run", "--quiet"]))
    }

    fn enter(&self, command: &str) -> Result<Option<Outcome>> {
        Outcome::of(self.home.command("sh", &self.folder)?.args(["-c", command])).map(Some)
    }
}
