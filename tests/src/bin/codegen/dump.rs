//! Writing a dump.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use symfuse::{KernelSource, Target};

use crate::cases::{Built, Case};
use crate::{KERNEL, PRELUDE, USERS_PRELUDE, plan};

#[derive(clap::Args)]
pub struct Arguments {
    /// A new folder, or an earlier dump to replace
    folder: PathBuf,
    /// Take the random graphs of this dump, since the generator may have changed
    #[arg(long, value_name = "DUMP")]
    graphs_from: Option<PathBuf>,
    /// Only the cases whose names hold one of these, such as attention, full-, small-, sample- or seed-
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<String>,
    /// The architectures [default: 75,80,86,90,120, or 75,80,90 with --quick]
    #[arg(long, value_delimiter = ',')]
    arch: Vec<u32>,
    /// The number of random graphs [default: 300, or 40 with --quick]
    #[arg(long)]
    seeds: Option<u64>,
    /// Leave out whole models, small sizes, and the libraries on all architectures but the last
    #[arg(long)]
    quick: bool,
}

/// The kernels of a dump, as they are saved.
struct Kernels<'a> {
    dump: &'a Path,
    hashes: Mutex<HashSet<String>>,
    templates: Mutex<BTreeSet<&'static str>>,
}

impl Kernels<'_> {
    fn save(&self, kernel: &KernelSource) -> Result<String> {
        let prelude = if kernel.alone { USERS_PRELUDE } else { PRELUDE };
        let text = format!("// {} after {prelude}\n{}", kernel.skeleton, kernel.text.replace(&kernel.name, KERNEL));
        let hash = blake3::hash(text.as_bytes()).to_hex()[..16].to_owned();
        if self.hashes.lock().expect("no thread panics with it").insert(hash.clone()) {
            self.templates.lock().expect("no thread panics with it").insert(kernel.skeleton);
            fs::write(self.dump.join(format!("kernels/{hash}.cu")), text)?;
        }
        Ok(hash)
    }
}

impl Arguments {
    fn cases(&self) -> Result<Vec<Case>> {
        let mut cases = Case::all(self.seeds.unwrap_or(if self.quick { 40 } else { 300 }))?;
        cases.retain(|case| !self.quick || case.is_quick());
        cases.retain(|case| self.only.is_empty() || self.only.iter().any(|part| case.name().contains(part)));
        ensure!(!cases.is_empty(), "no case's name holds any of {:?}", self.only);
        Ok(cases)
    }

    /// Each architecture, and whether NVIDIA's libraries are used there.
    fn targets(&self) -> Vec<(u32, bool)> {
        let usual: &[u32] = if self.quick { &[75, 80, 90] } else { &[75, 80, 86, 90, 120] };
        let architectures = if self.arch.is_empty() { usual } else { &self.arch };
        let with_libraries = &architectures[if self.quick { architectures.len() - 1 } else { 0 }..];
        architectures.iter().map(|&arch| (arch, false)).chain(with_libraries.iter().map(|&arch| (arch, true))).collect()
    }
}

pub fn dump(arguments: &Arguments) -> Result<()> {
    let (folder, cases, targets) = (&arguments.folder, arguments.cases()?, arguments.targets());
    prepare(folder, arguments.graphs_from.as_deref())?;
    let kernels = Kernels { dump: folder, hashes: Mutex::default(), templates: Mutex::default() };
    cases.par_iter().with_max_len(1).try_for_each(|case| {
        let built = case.build(folder, arguments.graphs_from.as_deref());
        built.and_then(|built| write_plans(&case.name(), built, &targets, &kernels)).with_context(|| case.name())
    })?;

    let (count, reached) = (kernels.hashes.into_inner()?.len(), kernels.templates.into_inner()?);
    println!("{}: {} graphs on {} targets, {count} kernels", folder.display(), cases.len(), targets.len());
    let missed = Vec::from_iter(symfuse_tests::skeletons().into_iter().filter(|name| !reached.contains(name)));
    if !missed.is_empty() {
        println!("templates that were not reached: {}", missed.join(", "));
    }
    Ok(())
}

/// Makes `folder` a dump with no cases.
fn prepare(folder: &Path, graphs_from: Option<&Path>) -> Result<()> {
    fs::create_dir_all(folder)?;
    let is_dump = folder.join(PRELUDE).exists() && folder.join("plans").exists();
    ensure!(is_dump || fs::read_dir(folder)?.next().is_none(), "{folder:?} is neither empty nor a dump");
    if let Some(earlier) = graphs_from {
        let earlier = earlier.canonicalize().with_context(|| format!("cannot read {earlier:?}"))?;
        ensure!(earlier != folder.canonicalize()?, "a dump cannot take its graphs from the one that it replaces");
    }
    for part in ["plans", "kernels", "graphs"].map(|part| folder.join(part)) {
        if part.exists() {
            fs::remove_dir_all(&part)?;
        }
        fs::create_dir(part)?;
    }
    fs::write(folder.join(PRELUDE), symfuse_templates::prelude())?;
    Ok(fs::write(folder.join(USERS_PRELUDE), symfuse_templates::users_prelude())?)
}

fn write_plans(name: &str, built: Built, targets: &[(u32, bool)], kernels: &Kernels<'_>) -> Result<()> {
    let Built { graph, options, sizes } = built;
    let core = graph.core()?;
    let hinted = core.interface.hints().into_iter().chain(options.pinned.clone()).collect();
    // The hints of a random graph may break its constraints.
    let all_sizes = BTreeSet::from_iter(core.interface.bind(&hinted, &[]).into_iter().chain(sizes));
    ensure!(!all_sizes.is_empty(), "its hints are not valid sizes");
    targets.par_iter().try_for_each(|&(arch, libraries)| {
        let mut options = options.clone();
        options.libraries = libraries;
        let compiled = symfuse_compiler::compile(&core, &options, &Target::typical(arch)?)?;
        let mut lines = Vec::new();
        for sizes in &all_sizes {
            match plan::plans(&compiled, sizes, &|kernel| kernels.save(kernel)) {
                // The sizes may be past a limit.
                Err(error) if error.is::<symfuse::Refusal>() && !error.to_string().contains("internal error") => {
                    lines.push(format!("== refused at {sizes:?}"));
                }
                plans => lines.extend(plans?),
            }
        }
        let file = format!("plans/{name}@sm_{arch}{}.txt", if libraries { "+libraries" } else { "" });
        Ok(fs::write(kernels.dump.join(file), lines.join("\n") + "\n")?)
    })
}
