//! A program as a file, which runs without the compiler or NVRTC.
//!
//! | Entry | Holds | Read by |
//! | --- | --- | --- |
//! | `manifest` | JSON: the options, the name of the weights file, and the targets | every later release |
//! | `graph` | RON | every later release |
//! | `TARGET/code` | each stage's interface, and which plan serves which sizes | the release that wrote it |
//! | `TARGET/image/N` | a cubin | the same |
//! | `TARGET/STAGE/plan/N`, `TARGET/STAGE/constant/N` | a parametric plan; an array that plans read | the same |

mod build;
mod planner;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blake3::Hash;
pub use build::Build;
use planner::{Plans, StoredPlanner};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use symfuse_compiler::hash::stable_digest;
use symfuse_compiler::ir::{Interface, NonFinite, Output};
use symfuse_compiler::program::{Code, CompiledProgram};

use crate::device::Context;
use crate::error::located;
use crate::files::{self, Tensors};
use crate::warning::warn_once;
use crate::{Array, DType, Device, Error, Graph, Options, Program, Result, Target};

/// Goes up whenever what a target's entries hold, or what their kernels expect of the runtime, changes within a version.
const REVISION: u32 = 2;

#[derive(Debug, Serialize, Deserialize)]
struct Manifest {
    /// The [`release`] that wrote it.
    release: String,
    options: Options,
    weights: Option<String>,
    targets: Vec<Machine>,
}

/// What some code runs on.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Machine {
    /// Such as `sm_90`, or `emulated` and the host's architecture.
    name: String,
    shared_bytes: u32,
}

#[derive(Serialize, Deserialize)]
struct TargetCode {
    stages: Vec<Stage>,
    /// For each image, the digests of its kernels.
    images: Vec<Vec<[u8; 32]>>,
}

/// A [`CompiledProgram`], with its plans.
#[derive(Serialize, Deserialize)]
struct Stage {
    interface: Interface,
    outputs: Vec<(Output, DType)>,
    updated: Vec<bool>,
    may_hold: Vec<NonFinite>,
    plans: Plans,
}

/// A file that [`Build`] or `symfuse build` wrote.
#[derive(Debug)]
pub struct Built {
    path: PathBuf,
    manifest: Manifest,
    entries: Arc<Tensors>,
}

impl Built {
    /// Reads the file at `path`, and checks its checksum.
    ///
    /// # Safety
    /// The file is code, which can do anything. The checksum finds damage, and does not tell who wrote it.
    pub unsafe fn open(path: impl AsRef<Path>) -> Result<Built> {
        let path = path.as_ref();
        let entries = files::built::read(path)?;
        let manifest = serde_json::from_slice(entry(&entries, "manifest")?.as_bytes());
        let manifest = manifest.map_err(|cause| Error::io(path)(files::invalid(cause)))?;
        Ok(Built { path: path.into(), manifest, entries: Arc::new(entries) })
    }

    /// Whether the file at `path` says that it is one.
    #[doc(hidden)]
    pub fn is_at(path: &Path) -> bool {
        let mut head = Vec::new();
        let read = |file: File| file.take(files::built::HEAD_BYTES as u64).read_to_end(&mut head);
        path.is_file() && File::open(path).and_then(read).is_ok() && files::built::is_built(&head)
    }

    /// The graph that it was built from.
    pub fn graph(&self) -> Result<Graph> {
        let text = String::from_utf8_lossy(entry(&self.entries, "graph")?.as_bytes());
        // SAFETY: whoever opened the file vouched for it.
        unsafe { files::parse_graph_with_kernels(&text, &self.path.display().to_string()) }
    }

    /// The options that it was built with.
    pub fn options(&self) -> &Options {
        &self.manifest.options
    }

    /// The file beside it that has its weights, if it was built with any.
    pub fn weights_file(&self) -> Result<Option<PathBuf>> {
        self.manifest.weights.as_ref().map(|name| files::beside(&self.path, name)).transpose()
    }

    /// The program on `device`, with the values that are in its weights file.
    ///
    /// Where the file has code for the device, nothing is compiled, and sizes outside its bounds are refused. For another
    /// GPU, or in another release, the graph is compiled again after a warning.
    #[track_caller]
    pub fn load(&self, device: &Device) -> Result<Program> {
        let mut program = self.without_weights(device)?;
        let weights = self.weights_file()?.map(files::read).transpose()?.unwrap_or_default();
        let stored =
            program.tensors().filter(|(name, role)| *role != crate::Role::Input && weights.contains_key(*name));
        let names = Vec::from_iter(stored.map(|(name, _)| name.to_owned()));
        names.iter().try_for_each(|name| program.set(name, &weights[name]))?;
        Ok(program)
    }

    /// As [`Built::load`], where the caller sets the weights.
    #[track_caller]
    pub fn without_weights(&self, device: &Device) -> Result<Program> {
        let Manifest { release: written_by, options, targets, .. } = &self.manifest;
        if let Some(context) = device.context() {
            let own = Machine::of(context);
            let fits = |machine: &&Machine| machine.name == own.name && machine.shared_bytes <= own.shared_bytes;
            let (file, name) = (self.path.display(), &own.name);
            match targets.iter().find(fits) {
                Some(machine) if *written_by == release() => {
                    return located(|| {
                        Program::of_stages(device, self.stages(context, &machine.name)?, None, options, None)
                    });
                }
                Some(_) => {
                    warn_once(format!("{file} is from another release of symfuse, so its graph is compiled again"))
                }
                None => warn_once(format!("{file} has no code for {name}, so its graph is compiled again")),
            }
        }
        device.compile_with(&self.graph()?, options)
    }

    fn stages(&self, context: &'static Context, target: &str) -> Result<Vec<CompiledProgram>> {
        let TargetCode { stages, images } = decoded(&self.entries, &format!("{target}/code"))?;
        let adopt = |(at, digests): (usize, Vec<[u8; 32]>)| {
            let image = entry(&self.entries, &format!("{target}/image/{at}"))?;
            // SAFETY: whoever opened the file vouched for it.
            unsafe { context.adopt(image.as_bytes(), digests.into_iter().map(Hash::from).collect()) }
        };
        let modules = images.into_iter().enumerate().map(adopt).collect::<Result<Vec<_>>>()?;
        let stage = |(at, stage): (usize, Stage)| {
            let Stage { interface, outputs, updated, may_hold, plans } = stage;
            let planner = StoredPlanner::new(plans, format!("{target}/{at}"), &self.entries, &modules)?;
            Ok(CompiledProgram { interface, outputs, updated, may_hold, code: Code::Stored(Box::new(planner)) })
        };
        stages.into_iter().enumerate().map(stage).collect()
    }
}

impl Machine {
    fn gpu(target: &Target) -> Machine {
        Machine { name: format!("sm_{}", target.arch), shared_bytes: target.shared_bytes }
    }

    fn of(context: &Context) -> Machine {
        let gpu = Machine::gpu(&context.target);
        if context.driver.is_host() {
            Machine { name: format!("emulated_{}", std::env::consts::ARCH), ..gpu }
        } else {
            gpu
        }
    }
}

/// What the plans and the kernels in a file depend on.
fn release() -> String {
    let prelude = stable_digest(&symfuse_templates::prelude()).to_hex();
    format!("{}.{REVISION}.{}", env!("CARGO_PKG_VERSION"), &prelude[..8])
}

fn entry<'a>(entries: &'a Tensors, name: &str) -> Result<&'a Array, crate::Refusal> {
    entries
        .get(name)
        .ok_or_else(|| crate::Refusal::new(format!("the built program has no {name:?}")).help("build it again"))
}

fn decoded<T: DeserializeOwned>(entries: &Tensors, name: &str) -> Result<T, crate::Refusal> {
    let unreadable = |cause| crate::Refusal::new(format!("the built program's {name:?} cannot be read: {cause}"));
    postcard::from_bytes(entry(entries, name)?.as_bytes()).map_err(|cause| unreadable(cause).help("build it again"))
}

fn encoded(value: &impl Serialize) -> Result<Array> {
    Ok(postcard::to_stdvec(value).map_err(crate::Refusal::internal)?.into())
}

pub(super) fn has_no_report() -> Error {
    Error::refused("a built program has no reports", "compile its graph, which `Built::graph` gives")
}
