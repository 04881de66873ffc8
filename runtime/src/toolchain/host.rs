//! CUDA source to shared libraries for the emulated device, by the host's C++ compiler.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use blake3::Hash;
use symfuse_compiler::hash::stable_digest;
use symfuse_templates::{EMULATED, EMULATED_TENSOR_CORES, EMULATOR, EMULATOR_EXTRAS, HELPERS, TYPES, USERS};

use super::{Source, Toolchain, entry, fingerprint};
use crate::device::ErrorKind;
use crate::{Error, Result};

/// The command that installs a C++ compiler.
pub(crate) const INSTALL: &str = "sudo apt install g++";

const FLAGS: &[&str] = &[
    "-std=c++17",
    "-O1",
    "-w",
    // As on a GPU: no multiply-add unasked, integers wrap, and memory may be read as any type.
    "-ffp-contract=off",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    // The shim switches stacks, which leaves nothing to unwind or to guard.
    "-fno-exceptions",
    "-fno-asynchronous-unwind-tables",
    "-fno-stack-protector",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-pipe",
    // Linking the C++ library would take longer than compiling a kernel.
    "-nostdlib",
];

const LIBRARIES: &[&str] = &["-lm", "-lc", "-lgcc"];

pub(crate) struct HostCompiler {
    pub path: PathBuf,
    /// Those for this processor, and then the user's.
    flags: Vec<String>,
    identity: Hash,
}

impl HostCompiler {
    /// The compiler that `CXX` names, or else the first of the usual ones on `PATH`. `CXXFLAGS` adds to its flags.
    pub fn find() -> Result<HostCompiler> {
        let chosen = env::var_os("CXX").filter(|name| !name.is_empty());
        HostCompiler::find_in(chosen.as_deref(), &env::var_os("PATH").unwrap_or_default())
    }

    fn find_in(chosen: Option<&OsStr>, path_list: &OsStr) -> Result<HostCompiler> {
        let names = chosen.map_or_else(|| ["c++", "g++", "clang++"].map(OsStr::new).to_vec(), |name| vec![name]);
        let mut files = names.iter().flat_map(|name| env::split_paths(path_list).map(move |folder| folder.join(name)));
        let Some(path) = files.find(|file| file.is_file()) else {
            let names = names.join(OsStr::new(", "));
            return Err(Error::Missing {
                problem: format!("the emulated device needs a C++ compiler, and found none of: {}", names.display()),
                help: format!("install one, as with `{INSTALL}`, or set CXX to the path of one"),
            });
        };
        let added = env::var("CXXFLAGS").unwrap_or_default();
        let flags: Vec<_> = features().into_iter().chain(added.split_whitespace()).collect();
        let options = [FLAGS, LIBRARIES, &flags].concat().join(" ");
        let prelude = [TYPES, EMULATOR, EMULATED, HELPERS, EMULATED_TENSOR_CORES, EMULATOR_EXTRAS, USERS].concat();
        let identity = stable_digest(&(fingerprint(&path)?, options, prelude));
        let flags = flags.into_iter().map(String::from).collect();
        Ok(HostCompiler { identity, flags, path })
    }
}

/// Flags for what this processor has. Without the instruction, every `fma` is a call to the C library.
fn features() -> Vec<&'static str> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("fma") {
        return vec!["-mfma"];
    }
    Vec::new()
}

impl Toolchain for HostCompiler {
    fn identity(&self) -> Hash {
        self.identity
    }

    fn least_batch(&self) -> usize {
        6
    }

    fn build(&self, kernels: &[Source<'_>]) -> Result<Vec<u8>> {
        let entered = |kernel: &str| format!("EMULATED_ENTRY({}, {kernel})\n", entry(kernel));
        let mut unit;
        if let [source @ Source { users: Some(names), .. }] = kernels {
            unit = [TYPES, EMULATOR, "namespace symfuse {", EMULATED, HELPERS, "}", EMULATOR_EXTRAS, USERS].join("\n");
            unit += &with_dynamic_shared(&source.numbered());
            unit.extend(names.iter().map(|name| entered(name)));
        } else {
            unit = [TYPES, EMULATOR, EMULATED, HELPERS, EMULATED_TENSOR_CORES].join("\n");
            unit.extend(kernels.iter().map(|kernel| kernel.numbered() + &entered(kernel.name)));
        }
        let folder = tempfile::tempdir().map_err(Error::io(env::temp_dir()))?;
        let source = folder.path().join("prelude.cpp");
        let library = folder.path().join("kernels.so");
        fs::write(&source, unit).map_err(Error::io(&source))?;
        self.compile(&source, &library)?;
        fs::read(&library).map_err(Error::io(&library))
    }
}

/// Turns each `extern __shared__ T name[];`, which no macro can give a meaning, into a pointer to the block's memory.
fn with_dynamic_shared(text: &str) -> String {
    let rewritten = |statement: &str| {
        let (before, declaration) = statement.rsplit_once("__shared__")?;
        let lead = before.trim_end().strip_suffix("extern")?;
        let declared =
            declaration.strip_suffix(';')?.trim_end().strip_suffix(']')?.trim_end().strip_suffix('[')?.trim_end();
        let element = declared.trim_end_matches(|letter: char| letter.is_alphanumeric() || letter == '_');
        Some(format!("{lead}static thread_local{element}* const {} = emulator::Dynamic();", &declared[element.len()..]))
    };
    text.split_inclusive(';').map(|statement| rewritten(statement).unwrap_or_else(|| statement.into())).collect()
}

impl HostCompiler {
    fn compile(&self, source: &Path, library: &Path) -> Result<()> {
        let mut command = Command::new(&self.path);
        command.args(FLAGS).args(&self.flags).arg(source).arg("-o").arg(library).args(LIBRARIES);
        let output = command.output().map_err(Error::io(&self.path))?;
        if output.status.success() {
            return Ok(());
        }
        let log = format!("{}{}: {}", String::from_utf8_lossy(&output.stderr), self.path.display(), output.status);
        Err(ErrorKind::Compile { log }.of("c++"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_compiler_says_how_to_get_one() {
        let empty = tempfile::tempdir().unwrap();
        for (chosen, named) in [(None, "c++, g++, clang++"), (Some(OsStr::new("my-c++")), "my-c++")] {
            let message = HostCompiler::find_in(chosen, empty.path().as_os_str()).err().unwrap().to_string();
            assert!(message.contains(named) && message.contains(INSTALL), "{message}");
        }
    }
}
