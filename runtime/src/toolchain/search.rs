//! Where NVIDIA's libraries are looked for. The search only reads folders: it loads and runs nothing.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, OnceLock};
use std::{env, fs};

/// Beneath the user's home, where the commands that `doctor` prints install wheels.
pub(super) const OUR_WHEELS: &str = ".local/share/symfuse";

/// A folder that may hold NVIDIA's libraries.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Folder {
    /// Its path.
    pub path: PathBuf,
    /// What led to it, such as `CUDA_HOME`.
    pub reason: &'static str,
}

static SITE_PACKAGES: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Names the folders of packages of the Python that has loaded this library. It counts before the first search.
pub fn search_site_packages(folders: Vec<PathBuf>) {
    SITE_PACKAGES.get_or_init(|| folders);
}

/// The folders to look in, best first. They all exist.
pub(crate) fn folders() -> &'static [Folder] {
    static FOLDERS: LazyLock<Vec<Folder>> = LazyLock::new(|| {
        folders_from(&|variable| env::var_os(variable).iter().flat_map(env::split_paths).collect(), Path::new("/"))
    });
    &FOLDERS
}

/// The folders that the path lists in `variables` lead to, and the usual ones under `root`.
fn folders_from(variables: &dyn Fn(&str) -> Vec<PathBuf>, root: &Path) -> Vec<Folder> {
    // An empty entry would mean the current folder, from which no code should be loaded unasked.
    let paths = |name| variables(name).into_iter().filter(|path| !path.as_os_str().is_empty()).collect::<Vec<_>>();
    let under = |bases: &[PathBuf], patterns: &[&str]| -> Vec<PathBuf> {
        bases.iter().flat_map(|base| patterns.iter().flat_map(|pattern| expand(base, pattern))).collect()
    };
    let toolkit = ["lib64", "lib", "targets/*/lib"];
    let wheels = ["lib/python3*/*-packages/nvidia/*/lib", "lib64/python3*/*-packages/nvidia/*/lib"];
    let root = [root.to_owned()];
    let python = paths("PATH").into_iter().find(|folder| folder.join("python3").is_file());
    let python: Vec<_> = python.iter().filter_map(|bin| bin.parent()).map(Path::to_owned).collect();
    let configured = under(&root, &["etc/ld.so.conf.d/*.conf"]).into_iter().filter_map(|f| fs::read_to_string(f).ok());
    let configured = configured.flat_map(|text| text.lines().map(|line| line.trim().into()).collect::<Vec<PathBuf>>());

    let groups = [
        ("SYMFUSE_CUDA_PATH", paths("SYMFUSE_CUDA_PATH")),
        ("this Python's wheels", under(SITE_PACKAGES.get().map_or(&[], Vec::as_slice), &["nvidia/*/lib"])),
        ("installed as `doctor` said", under(&under(&paths("HOME"), &[OUR_WHEELS]), &["*/nvidia/*/lib"])),
        ("LD_LIBRARY_PATH", paths("LD_LIBRARY_PATH")),
        ("CUDA_HOME", under(&paths("CUDA_HOME"), &toolkit)),
        ("CUDA_PATH", under(&paths("CUDA_PATH"), &toolkit)),
        ("the loader's path", configured.filter(|path| path.is_absolute()).collect()),
        ("the loader's path", under(&root, &["usr/lib64", "usr/lib"])),
        ("VIRTUAL_ENV", under(&paths("VIRTUAL_ENV"), &wheels)),
        ("CONDA_PREFIX", under(&paths("CONDA_PREFIX"), &[&toolkit[..], &wheels].concat())),
        ("python3's wheels", under(&paths("PYTHONPATH"), &["nvidia/*/lib"])),
        (
            "python3's wheels",
            under(&[python, under(&paths("HOME"), &[".local", ".pyenv/versions/*"])].concat(), &wheels),
        ),
        ("python3's wheels", under(&under(&root, &["usr/local"]), &wheels)),
        ("a usual toolkit", under(&under(&root, &["usr/local/cuda*", "opt/cuda"]), &toolkit)),
    ];
    let mut seen = HashSet::new();
    let all = groups.into_iter().flat_map(|(reason, paths)| paths.into_iter().map(move |path| Folder { path, reason }));
    all.filter(|folder| fs::canonicalize(&folder.path).is_ok_and(|real| seen.insert(real))).collect()
}

/// The paths under `base` that match `pattern`, whose components may each have one `*`.
fn expand(base: &Path, pattern: &str) -> Vec<PathBuf> {
    pattern.split('/').fold(vec![base.to_owned()], |paths, component| {
        let Some((prefix, suffix)) = component.split_once('*') else {
            return paths.iter().map(|path| path.join(component)).filter(|path| path.exists()).collect();
        };
        let matches = |name: &str| name.strip_prefix(prefix).is_some_and(|rest| rest.ends_with(suffix));
        let entries = paths.iter().flat_map(fs::read_dir).flatten().flatten();
        let mut found: Vec<_> =
            entries.filter(|entry| entry.file_name().to_str().is_some_and(matches)).map(|entry| entry.path()).collect();
        found.sort();
        found
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_toolkits_and_wheels_in_order_and_once() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        let expected = [
            ("chosen", "SYMFUSE_CUDA_PATH"),
            ("home/.local/share/symfuse/nvrtc/nvidia/cuda_nvrtc/lib", "installed as `doctor` said"),
            ("toolkit/lib64", "CUDA_HOME"),
            ("configured", "the loader's path"),
            ("conda/lib", "CONDA_PREFIX"),
            ("venv/lib/python3.12/site-packages/nvidia/cu13/lib", "python3's wheels"),
            ("home/.pyenv/versions/3.13.1/lib/python3.13/site-packages/nvidia/cu13/lib", "python3's wheels"),
            ("usr/local/cuda-13.0/targets/x86_64-linux/lib", "a usual toolkit"),
        ];
        for folder in expected.iter().map(|(folder, _)| *folder).chain(["venv/bin", "etc/ld.so.conf.d"]) {
            fs::create_dir_all(at(folder)).unwrap();
        }
        fs::write(at("venv/bin/python3"), "").unwrap();
        fs::write(at("etc/ld.so.conf.d/cuda.conf"), format!("# a comment\n{}\n", at("configured").display())).unwrap();
        let variables = |name: &str| match name {
            "SYMFUSE_CUDA_PATH" => vec![at("absent"), PathBuf::new(), at("chosen")],
            "CUDA_HOME" | "CUDA_PATH" => vec![at("toolkit")],
            "HOME" => vec![at("home")],
            "CONDA_PREFIX" => vec![at("conda")],
            "PATH" => vec![at("chosen"), at("venv/bin")],
            _ => vec![],
        };
        let expected = expected.map(|(folder, reason)| Folder { path: at(folder), reason });
        assert_eq!(folders_from(&variables, root.path()), expected);
    }
}
