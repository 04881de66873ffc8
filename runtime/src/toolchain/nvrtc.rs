//! CUDA source to cubins, by NVRTC.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char, c_int};
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::OnceLock;

use blake3::Hash;
use cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};

use symfuse_templates::{prelude, users_prelude};

use super::library::{NVRTC, functions};
use super::lines::Lines;
use super::{Source, Toolchain, digest, fingerprint, search};
use crate::Result;
use crate::device::ErrorKind;

functions! {
    struct Api from sys {
        nvrtcVersion(*mut c_int, *mut c_int) -> nvrtcResult;
        nvrtcCreateProgram(
            *mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char
        ) -> nvrtcResult;
        nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char) -> nvrtcResult;
        nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> nvrtcResult;
        nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> nvrtcResult;
        nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> nvrtcResult;
        nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> nvrtcResult;
        nvrtcGetPTXSize(nvrtcProgram, *mut usize) -> nvrtcResult;
        nvrtcGetPTX(nvrtcProgram, *mut c_char) -> nvrtcResult;
        nvrtcAddNameExpression(nvrtcProgram, *const c_char) -> nvrtcResult;
        nvrtcGetLoweredName(nvrtcProgram, *const c_char, *mut *const c_char) -> nvrtcResult;
        nvrtcDestroyProgram(*mut nvrtcProgram) -> nvrtcResult;
    }
}

/// The options, each with the first version of NVRTC that has it, and whether it is for the user's source too.
const OPTIONS: [((c_int, c_int), &str, bool); 4] = [
    ((12, 0), "--std=c++17", true),
    // A value that is computed twice must have the same bits both times, so kernels spell out their own `fma`s.
    ((12, 0), "--fmad=false", false),
    // Skips parsing declarations that no kernel uses.
    ((12, 4), "--minimal", false),
    // NVRTC's own cache would start the driver, only to keep a second copy.
    ((13, 0), "--no-cache", true),
];

/// Turns the optimiser off, which takes three quarters of the time. The result is as legal, or not, as with it.
const UNOPTIMISED: ((c_int, c_int), &str, bool) = ((12, 9), "--Ofast-compile=max", true);

/// In an image of the user's source this follows the cubin, and is followed by each kernel's C++ name and its symbol,
/// every one of which ends in NUL.
const NAMES: &[u8] = b"\0symfuse: names\0";

/// The symbol of each kernel that `image` names.
pub(crate) fn lowered_names(image: &[u8]) -> HashMap<String, String> {
    // The names are text, so only the tail that is text needs searching.
    let tail = &image[image.iter().rposition(|byte| matches!(byte, 1..=8 | 14..=31)).unwrap_or(0)..];
    let start = tail.windows(NAMES.len()).rposition(|window| window == NAMES).map_or(tail.len(), |at| at + NAMES.len());
    let names: Vec<_> = tail[start..].split(|&byte| byte == 0).map(String::from_utf8_lossy).collect();
    names.chunks_exact(2).map(|pair| (pair[0].to_string(), pair[1].to_string())).collect()
}

/// NVRTC, set to one architecture. The library is not loaded until something is built.
pub(crate) struct Nvrtc {
    path: PathBuf,
    architecture: String,
    identity: Hash,
    optimises: bool,
    /// What stands in place of the usual prelude.
    prelude: Option<String>,
    lines: Option<Lines>,
}

impl Nvrtc {
    pub fn find(arch: u32) -> Result<Nvrtc> {
        // Hopper's own instructions need the suffix. The cubin is for this one architecture either way.
        Nvrtc::targeting(format!("sm_{arch}{}", if arch == 90 { "a" } else { "" }), Lines::asked_for()?)
    }

    /// The compiler that stops at PTX, which the driver translates for `arch` or any later one.
    pub fn portable(arch: u32) -> Result<Nvrtc> {
        Nvrtc::targeting(format!("compute_{arch}"), Lines::asked_for()?)
    }

    fn targeting(name: String, lines: Option<Lines>) -> Result<Nvrtc> {
        let (path, architecture) = (NVRTC.find()?, format!("--gpu-architecture={name}"));
        let parts = [fingerprint(&path)?, architecture.clone(), format!("{OPTIONS:?} {lines:?}"), users_prelude()];
        Ok(Nvrtc {
            path,
            architecture,
            identity: digest(parts.iter().map(String::as_bytes)),
            optimises: true,
            prelude: None,
            lines,
        })
    }

    /// The compiler that stops at the PTX of a cubin for `arch`, and puts kernels after another version's `prelude`.
    pub fn ptx_after(arch: u32, prelude: &str) -> Result<Nvrtc> {
        let usual = Nvrtc::targeting(format!("compute_{arch}{}", if arch == 90 { "a" } else { "" }), None)?;
        let identity = digest([usual.identity.as_bytes(), prelude.as_bytes()]);
        Ok(Nvrtc { identity, prelude: Some(prelude.into()), ..usual })
    }

    /// The same compiler, for kernels that will never run.
    pub fn unoptimised(self) -> Nvrtc {
        Nvrtc { identity: digest([self.identity.as_bytes(), UNOPTIMISED.1.as_bytes()]), optimises: false, ..self }
    }
}

impl Toolchain for Nvrtc {
    fn identity(&self) -> Hash {
        self.identity
    }

    fn announce(&self, kernels: &[Source<'_>]) -> Result<()> {
        self.lines.iter().try_for_each(|lines| lines.write(kernels))
    }

    fn least_batch(&self) -> usize {
        2
    }

    fn build(&self, kernels: &[Source<'_>]) -> Result<Vec<u8>> {
        let api = Api::load(&self.path)?;
        let version = api.version()?;
        let users = kernels.first().and_then(|source| source.users);
        let options = OPTIONS.iter().chain((!self.optimises).then_some(&UNOPTIMISED));
        let options = options.filter(|(since, _, for_all)| version >= *since && (*for_all || users.is_none()));
        let options = options.map(|(_, option, _)| *option).chain(self.lines.as_ref().map(|_| Lines::OPTION));
        let options = options.chain([self.architecture.as_str()]).map(c_string).collect::<Result<Vec<_>>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let names = users.unwrap_or_default().iter().map(|name| c_string(name)).collect::<Result<Vec<_>>>()?;
        let sources = String::from_iter(kernels.iter().map(Source::numbered));
        let after = |usual: String| self.prelude.clone().unwrap_or(usual) + &sources;
        let unit = c_string(&match (users, &self.lines) {
            (Some(_), _) => after(users_prelude()),
            (None, Some(lines)) => lines.unit(kernels),
            (None, None) => after(prelude()),
        })?;

        let mut program = Unit { api, raw: ptr::null_mut() };
        let name = c"prelude.cuh".as_ptr();
        // SAFETY: the strings end in NUL and outlive the calls, and the counts are those of the arrays.
        let compiled = unsafe {
            let created = (api.nvrtcCreateProgram)(&mut program.raw, unit.as_ptr(), name, 0, ptr::null(), ptr::null());
            check("nvrtcCreateProgram", created)?;
            for name in &names {
                check("nvrtcAddNameExpression", (api.nvrtcAddNameExpression)(program.raw, name.as_ptr()))?;
            }
            (api.nvrtcCompileProgram)(program.raw, options.len() as c_int, options.as_ptr())
        };
        if compiled != nvrtcResult::NVRTC_SUCCESS {
            let log = program.fetch("nvrtcGetProgramLog", api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)?;
            let log = format!("{}\n{compiled:?}", String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']));
            return Err(ErrorKind::Compile { log }.of("nvrtcCompileProgram"));
        }
        let mut image = match self.architecture.contains("=compute_") {
            true => program.fetch("nvrtcGetPTX", api.nvrtcGetPTXSize, api.nvrtcGetPTX)?,
            false => program.fetch("nvrtcGetCUBIN", api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)?,
        };
        image.extend(users.map_or(&[][..], |_| NAMES));
        for name in &names {
            let mut symbol = ptr::null();
            // SAFETY: the program is alive, and so is the string that it gives.
            unsafe {
                check("nvrtcGetLoweredName", (api.nvrtcGetLoweredName)(program.raw, name.as_ptr(), &mut symbol))?;
                image.extend([name.as_bytes_with_nul(), CStr::from_ptr(symbol).to_bytes_with_nul()].concat());
            }
        }
        Ok(image)
    }
}

/// The major and minor version of the NVRTC at `path`, which this loads.
pub(crate) fn version(path: &Path) -> Result<(c_int, c_int)> {
    Api::load(path)?.version()
}

impl Api {
    /// The search gives one path for the life of the process, so the first is kept.
    fn load(path: &Path) -> Result<&'static Api> {
        static API: OnceLock<Api> = OnceLock::new();
        if let Some(api) = API.get() {
            return Ok(api);
        }
        let api = Api::bind(NVRTC.open(path)?).map_err(|error| NVRTC.broken(&error))?;
        // NVRTC opens its builtins by their bare name, which only works in a wheel if they are open already.
        let (major, minor) = api.version()?;
        let builtins = format!("libnvrtc-builtins.so.{major}.{minor}");
        for file in path.parent().iter().flat_map(|folder| search::expand(folder, &builtins)) {
            NVRTC.open(&file)?;
        }
        Ok(API.get_or_init(|| api))
    }

    fn version(&self) -> Result<(c_int, c_int)> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are to integers.
        check("nvrtcVersion", unsafe { (self.nvrtcVersion)(&mut major, &mut minor) })?;
        Ok((major, minor))
    }
}

/// A translation unit that NVRTC holds.
struct Unit {
    api: &'static Api,
    raw: nvrtcProgram,
}

impl Unit {
    /// The bytes that `get` writes, whose number `size` tells.
    fn fetch(
        &self,
        call: &'static str,
        size: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        get: unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>> {
        let mut length = 0;
        // SAFETY: the program is alive.
        check(call, unsafe { size(self.raw, &mut length) })?;
        let mut bytes = vec![0u8; length];
        // SAFETY: as above, and there is room for what NVRTC said that it would write.
        check(call, unsafe { get(self.raw, bytes.as_mut_ptr().cast()) })?;
        Ok(bytes)
    }
}

impl Drop for Unit {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: the program is alive, and is not used again.
            unsafe { (self.api.nvrtcDestroyProgram)(&mut self.raw) };
        }
    }
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|error| ErrorKind::Compile { log: error.to_string() }.of("nvrtcCreateProgram"))
}

fn check(call: &'static str, result: nvrtcResult) -> Result<()> {
    result.result().map_err(|_| ErrorKind::Other(format!("{result:?}")).of(call))
}

#[test]
fn line_information_points_to_files_that_are_there() {
    let folder = tempfile::tempdir().unwrap();
    let Ok(nvrtc) = Nvrtc::targeting("sm_90".into(), Some(Lines(folder.path().into()))) else {
        return eprintln!("not run: line information, because there is no NVRTC");
    };
    let text = "extern \"C\" __global__ void one(f32* out) { *out = 1.0f; }";
    let kernels = [Source { name: "one", text, users: None }];
    let image = nvrtc.announce(&kernels).and_then(|()| nvrtc.build(&kernels)).unwrap();
    for part in [".debug_line", "one.cu", folder.path().to_str().unwrap()] {
        assert!(image.windows(part.len()).any(|window| window == part.as_bytes()), "{part}");
    }
    assert_eq!(std::fs::read_to_string(folder.path().join("one.cu")).unwrap(), text);
    assert_ne!(nvrtc.identity(), Nvrtc::targeting("sm_90".into(), None).unwrap().identity());
}
