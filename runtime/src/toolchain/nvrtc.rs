//! CUDA source to cubins, by NVRTC.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, CString, c_char, c_int};
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::Mutex;

use blake3::Hash;
use cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};
use symfuse_compiler::hash::stable_digest;
use symfuse_compiler::target::Architecture;
use symfuse_templates::{prelude, users_prelude};

use super::library::{Missing, NVRTC, functions};
use super::lines::Lines;
use super::{Source, Toolchain, fingerprint};
use crate::device::ErrorKind;
use crate::sync::lock;
use crate::{Error, Result, cache};

functions! {
    struct Api from sys {
        nvrtcVersion(*mut c_int, *mut c_int) -> nvrtcResult;
        nvrtcGetNumSupportedArchs(*mut c_int) -> nvrtcResult;
        nvrtcGetSupportedArchs(*mut c_int) -> nvrtcResult;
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

/// NVRTC, set to one architecture. A library that the cache knows is not loaded until something is built.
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
        Nvrtc::targeting(arch, &format!("sm_{arch}{}", Architecture::of(arch).name_suffix), Lines::asked_for()?)
    }

    /// The compiler that stops at PTX, which the driver translates for `arch` or any later one.
    pub fn portable(arch: u32) -> Result<Nvrtc> {
        Nvrtc::targeting(arch, &format!("compute_{arch}"), Lines::asked_for()?)
    }

    fn targeting(arch: u32, name: &str, lines: Option<Lines>) -> Result<Nvrtc> {
        let path = choose(Some(arch), remembered_architectures)?;
        let architecture = format!("--gpu-architecture={name}");
        let folder = lines.as_ref().map(|Lines(folder)| folder.as_os_str().as_encoded_bytes());
        let identity = stable_digest(&(fingerprint(&path)?, &architecture, OPTIONS, folder, users_prelude()));
        Ok(Nvrtc { path, architecture, identity, optimises: true, prelude: None, lines })
    }

    /// The compiler that stops at the PTX of a cubin for `arch`, and puts kernels after another version's `prelude`.
    pub fn ptx_after(arch: u32, prelude: &str) -> Result<Nvrtc> {
        let usual = Nvrtc::targeting(arch, &format!("compute_{arch}{}", Architecture::of(arch).name_suffix), None)?;
        let identity = stable_digest(&(usual.identity, prelude));
        Ok(Nvrtc { identity, prelude: Some(prelude.into()), ..usual })
    }

    /// The same compiler, for kernels that will never run.
    pub fn unoptimised(self) -> Nvrtc {
        Nvrtc { identity: stable_digest(&(self.identity, UNOPTIMISED)), optimises: false, ..self }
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

/// The version and path of the NVRTC that builds for `arch`, or without one of the first that loads.
pub(crate) fn describe(arch: Option<u32>) -> Result<String> {
    let path = choose(arch, |path| Api::load(path)?.architectures())?;
    let (major, minor) = Api::load(&path)?.version()?;
    Ok(format!("{major}.{minor}, {}", path.display()))
}

/// The first NVRTC that loads and has `arch` among its `architectures`.
fn choose(arch: Option<u32>, architectures: impl Fn(&Path) -> Result<Vec<u32>>) -> Result<PathBuf> {
    let mut reasons = Vec::new();
    for path in NVRTC.find_all()? {
        reasons.push(match architectures(&path) {
            Ok(known) if arch.is_none_or(|arch| known.contains(&arch)) => return Ok(path),
            Ok(known) => {
                let [oldest, newest] = [known.first(), known.last()].map(|arch| arch.copied().unwrap_or(0));
                format!("{} is for sm_{oldest} to sm_{newest}", path.display())
            }
            Err(Error::Missing { problem, .. }) => problem,
            Err(error) => format!("{}: {error}", path.display()),
        });
    }
    let subject = arch.map_or(String::new(), |arch| format!("no NVRTC that was found knows sm_{arch}: "));
    let help = format!("run `{}`, or add the folder of one to SYMFUSE_CUDA_PATH", NVRTC.install());
    Err(Error::Missing { problem: subject + &reasons.join("; "), help })
}

/// The architectures of the NVRTC at `path`. The answer is cached, so that a run whose kernels are need not load it.
fn remembered_architectures(path: &Path) -> Result<Vec<u32>> {
    let key = stable_digest(&("architectures", fingerprint(path)?));
    if let Some(known) = cache::recall(&key).and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
        return Ok(known);
    }
    let known = Api::load(path)?.architectures()?;
    cache::remember(&key, serde_json::json!(known).to_string().as_bytes());
    Ok(known)
}

impl Api {
    /// Several may be loaded at once, for GPUs that no one of them knows all of.
    fn load(path: &Path) -> Result<&'static Api, Missing> {
        static LOADED: Mutex<BTreeMap<PathBuf, Result<&'static Api, Missing>>> = Mutex::new(BTreeMap::new());
        let open = || {
            let api: &Api = Box::leak(Box::new(NVRTC.load_from(path, Api::bind)?));
            api.open_builtins(path).map(|()| api)
        };
        lock(&LOADED).entry(path.to_owned()).or_insert_with(open).clone()
    }

    /// NVRTC opens its builtins by their bare name, which only works in a wheel if they are open already.
    fn open_builtins(&'static self, path: &Path) -> Result<(), Missing> {
        let (major, minor) = self.version().map_err(|error| NVRTC.broken(error))?;
        let builtins = path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
        if builtins.exists() {
            return NVRTC.open(&builtins).map(drop);
        }
        // They may be elsewhere on the loader's path, which compiling an empty program shows.
        let mut program = Unit { api: self, raw: ptr::null_mut() };
        // SAFETY: the source ends in NUL, the counts are those of the arrays, and a null program is only refused.
        let compiled = unsafe {
            (self.nvrtcCreateProgram)(&mut program.raw, c"".as_ptr(), ptr::null(), 0, ptr::null(), ptr::null());
            (self.nvrtcCompileProgram)(program.raw, 0, ptr::null())
        };
        if compiled == nvrtcResult::NVRTC_ERROR_BUILTIN_OPERATION_FAILURE {
            return Err(NVRTC.broken(format_args!("{} is missing", builtins.display())));
        }
        Ok(())
    }

    /// What it can compile for, in ascending order, as 90 for `sm_90`.
    fn architectures(&self) -> Result<Vec<u32>> {
        let mut count = 0;
        // SAFETY: the pointer is to an integer.
        check("nvrtcGetNumSupportedArchs", unsafe { (self.nvrtcGetNumSupportedArchs)(&mut count) })?;
        let mut known = vec![0u32; count as usize];
        // SAFETY: there is room for as many integers as NVRTC said that it would write.
        check("nvrtcGetSupportedArchs", unsafe { (self.nvrtcGetSupportedArchs)(known.as_mut_ptr().cast()) })?;
        Ok(known)
    }

    fn version(&self) -> Result<(c_int, c_int)> {
        let mut major = 0;
        let mut minor = 0;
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
    let Ok(nvrtc) = Nvrtc::targeting(90, "sm_90", Some(Lines(folder.path().into()))) else {
        return eprintln!("not run: line information, because there is no NVRTC");
    };
    let text = "extern \"C\" __global__ void one(f32* out) { *out = 1.0f; }";
    let kernels = [Source { name: "one", text, users: None }];
    let image = nvrtc.announce(&kernels).and_then(|()| nvrtc.build(&kernels)).unwrap();
    for part in [".debug_line", "one.cu", folder.path().to_str().unwrap()] {
        assert!(image.windows(part.len()).any(|window| window == part.as_bytes()), "{part}");
    }
    assert_eq!(std::fs::read_to_string(folder.path().join("one.cu")).unwrap(), text);
    assert_ne!(nvrtc.identity(), Nvrtc::targeting(90, "sm_90", None).unwrap().identity());
}
