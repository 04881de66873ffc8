//! Writing a built program.

use std::collections::HashMap;
use std::path::Path;

use symfuse_compiler::ir::Core;
use symfuse_compiler::program::{Code, CompiledProgram, compile_program};
use symfuse_compiler::schedule::Choices;

use super::planner::{Output, Plans};
use super::{Machine, Manifest, Stage, TargetCode, encoded, release};
use crate::files::{self, Tensors};
use crate::program::bounds::Bounds;
use crate::program::{Engine, loop_kernels};
use crate::toolchain::nvrtc::Nvrtc;
use crate::toolchain::{Source, Toolchain};
use crate::{Array, Device, Error, Feed, Graph, KernelSource, Options, Refusal, Result, Sizes, Target, cache};

/// What tuning chose for each stage, by sizes.
type Tuned = Vec<HashMap<Sizes, Choices>>;

/// Compiles a graph ahead of time, to a file that [`Built`](super::Built) runs with only the driver.
///
/// ```no_run
/// use symfuse::{Build, Built, prelude::*};
///
/// let g = Graph::new();
/// g.output("y", g.input("x", F32, (g.size("batch"), 128)).softmax(-1));
/// Build::new(&g, &Options::default(), [("batch", 1..=64)])?.arch(80)?.arch(90)?.write("model.symfuse", &Default::default())?;
///
/// // SAFETY: the file is our own.
/// let program = unsafe { Built::open("model.symfuse")? }.load(&Device::cuda(0)?)?;
/// # Ok::<(), symfuse::Error>(())
/// ```
#[derive(Debug)]
pub struct Build {
    graph: Graph,
    core: Core,
    options: Options,
    bounds: Bounds,
    targets: Vec<Machine>,
    entries: Tensors,
}

impl Build {
    /// For every combination of the values that `bounds` list, of which there may be a million. Each size needs a bound,
    /// unless it is pinned. No library is called, whatever the options say.
    pub fn new(
        graph: &Graph,
        options: &Options,
        bounds: impl IntoIterator<Item = (impl AsRef<str>, impl IntoIterator<Item = u64>)>,
    ) -> Result<Build> {
        if options.mesh.ranks() > 1 {
            return Err(Error::refused("a program for several GPUs cannot be built", "compile it with a `World`"));
        }
        let mut options = options.clone();
        options.libraries = false;
        let core = graph.core_with(&options)?;
        let mut bounds = Bounds::new(bounds)?;
        let symbols = &core.interface.symbols;
        if let Some(name) = bounds.0.keys().find(|name| symbols.iter().all(|symbol| symbol.name != **name)) {
            let names = Vec::from_iter(symbols.iter().map(|symbol| &symbol.name));
            return Err(Error::refused(
                format!("the graph has no size {name:?} to bound"),
                format!("its sizes are {names:?}"),
            ));
        }
        for symbol in symbols {
            let name = &symbol.name;
            match (options.pinned.get(name).copied().or(symbol.ranks), bounds.0.get(name)) {
                (Some(value), None) => drop(bounds.0.insert(name.clone(), vec![value])),
                (Some(value), Some(listed)) if *listed != [value] => {
                    return Err(Error::refused(format!("the size {name:?} is pinned to {value}"), "give it no bound"));
                }
                (None, None) => {
                    return Err(Error::refused(
                        format!("the size {name:?} has no bound"),
                        "list its values, as in 1..64",
                    ));
                }
                _ => {}
            }
        }
        Ok(Build { graph: graph.clone(), core, options, bounds, targets: Vec::new(), entries: Tensors::new() })
    }

    /// Adds code for a typical card of the architecture `arch`, such as 90. It needs NVRTC, but no GPU.
    pub fn arch(self, arch: u32) -> Result<Build> {
        let target = Target::typical(arch)?;
        self.with_code(Machine::gpu(&target), &target, &Nvrtc::find(arch)?, Tuned::new())
    }

    /// Adds code for the very `device`, which may be `emulated`, in place of any for its architecture.
    pub fn device(self, device: &Device) -> Result<Build> {
        self.on(device, Tuned::new())
    }

    /// As [`Build::device`], with the kernels that [tuning](crate::Program::tune) finds quickest at the sizes of `feed`.
    pub fn tuned(self, device: &Device, feed: &Feed) -> Result<Build> {
        let mut program = device.compile_with(&self.graph, &self.options)?;
        let inputs = feed.load(&mut program)?;
        program.tune_at(&feed.sizes()?, inputs.iter().map(|(name, array)| (name, array)), |_| ())?;
        let choices = program.earlier().iter().chain([&program]).map(|stage| match &stage.engine {
            Engine::Planned { runner, .. } => runner.choices(),
            Engine::Reference(_) => HashMap::new(),
        });
        self.on(device, choices.collect())
    }

    /// Writes the file, whole or not at all. Any `weights` go beside it, as for [`files::save_graph`].
    pub fn write(self, path: impl AsRef<Path>, weights: &Tensors) -> Result<()> {
        let Build { graph, options, targets, mut entries, .. } = self;
        if targets.is_empty() {
            return Err(Error::refused("the program is built for nothing", "name an architecture or a device"));
        }
        files::built::write(path.as_ref(), weights, |weights| {
            let manifest = serde_json::to_vec(&Manifest { release: release(), options, weights, targets });
            entries.insert("manifest".into(), manifest.map_err(Refusal::internal)?.into());
            entries.insert("graph".into(), graph.to_ron()?.into_bytes().into());
            Ok(entries)
        })
    }

    fn on(self, device: &Device, tuned: Tuned) -> Result<Build> {
        let no_code = || Error::refused("the cpu device runs no code", "build for a GPU, or for emulated");
        let context = device.context().ok_or_else(no_code)?;
        self.with_code(Machine::of(context), &context.target, context.driver.toolchain()?, tuned)
    }

    fn with_code(
        mut self,
        machine: Machine,
        target: &Target,
        toolchain: &dyn Toolchain,
        mut tuned: Tuned,
    ) -> Result<Build> {
        let name = &machine.name;
        let mut output = Output::default();
        let mut stages = Vec::new();
        let programs = compile_program(self.core.clone(), &self.options, Some(target), false)?;
        tuned.resize_with(programs.len(), HashMap::new);
        for (at, CompiledProgram { interface, outputs, updated, may_hold, code }) in programs.into_iter().enumerate() {
            let Code::Planned(compiled) = code else { return Err(Refusal::internal("a target has no plans").into()) };
            let mut bounds = self.bounds.clone();
            bounds.0.retain(|name, _| interface.symbols.iter().any(|symbol| symbol.name == *name));
            let plans = Plans::write(&compiled, &interface, bounds, &tuned[at], &format!("{name}/{at}"), &mut output)?;
            stages.push(Stage { interface, outputs, updated, may_hold, plans });
        }

        // A loaded program knows its own kernels by their names alone.
        let digest = |source: &Source<'_>| match output.kernels.get(source.name) {
            Some(own) => Source::from(&KernelSource::without_text(&own.name, own.alone).into()).digest(),
            None => source.digest(),
        };
        let of_loops = &loop_kernels::SOURCES[..if name.starts_with("sm_") { 3 } else { 2 }];
        let sources = Vec::from_iter(output.kernels.values().map(Source::from).chain(of_loops.iter().copied()));
        let mut images = Vec::new();
        for (at, image) in cache::fresh_images(toolchain, &sources)?.into_iter().enumerate() {
            images.push(image.kernels.iter().map(|source| digest(source).into()).collect());
            output.entries.insert(format!("{name}/image/{at}"), Array::from(image.bytes));
        }
        output.entries.insert(format!("{name}/code"), encoded(&TargetCode { stages, images })?);

        self.entries.retain(|entry, _| !entry.starts_with(&format!("{name}/")));
        self.entries.extend(output.entries);
        self.targets.retain(|other| other.name != *name);
        self.targets.push(machine);
        Ok(self)
    }
}
