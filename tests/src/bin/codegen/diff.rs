//! Comparing two dumps: first their plans, and then the kernels that the same steps launch.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use crate::tokens::{Prelude, nameless_ptx};
use crate::{BEFORE_HASH, KERNEL, PRELUDE, USERS_PRELUDE};

/// The most cases whose plans are shown to differ, line by line.
const SHOWN: usize = 8;

#[derive(clap::Args)]
pub struct Arguments {
    old: PathBuf,
    /// It may have fewer cases than the old one
    new: PathBuf,
    /// Compile nothing to PTX: kernels differ if their tokens do
    #[arg(long)]
    no_ptx: bool,
    /// Compile at most N kernels of each template to PTX, and let them stand for the others
    #[arg(long, value_name = "N", conflicts_with = "no_ptx")]
    sample: Option<usize>,
    /// Show every difference, and not only one of each kind
    #[arg(long)]
    all: bool,
}

/// The old and the new kernel of some step, by their hashes.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Pair {
    old: String,
    new: String,
    arch: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Likeness {
    SameText,
    SameTokens,
    SamePtx,
    NotSampled,
    Different,
}

struct Dump<'a> {
    folder: &'a Path,
    prelude: Prelude,
    users_prelude: Prelude,
}

struct Kernel<'a> {
    path: PathBuf,
    template: String,
    is_users: bool,
    prelude: &'a Prelude,
    text: String,
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

impl Dump<'_> {
    fn open(folder: &Path) -> Result<Dump<'_>> {
        let prelude = |name| read(&folder.join(name)).map(Prelude::new);
        Ok(Dump { folder, prelude: prelude(PRELUDE)?, users_prelude: prelude(USERS_PRELUDE)? })
    }

    fn kernel(&self, hash: &str) -> Result<Kernel<'_>> {
        let path = self.folder.join(format!("kernels/{hash}.cu"));
        let file = read(&path)?;
        let (head, text) = file.split_once('\n').context("a kernel is empty")?;
        let is_users = head.ends_with(USERS_PRELUDE);
        let template = head.split(' ').nth(1).context("a kernel names no template")?.into();
        let prelude = if is_users { &self.users_prelude } else { &self.prelude };
        Ok(Kernel { path, template, is_users, prelude, text: text.into() })
    }
}

impl Kernel<'_> {
    /// Its PTX without names, which is also saved beside it.
    fn ptx(&self, arch: u32) -> Result<String> {
        let ptx = symfuse::ptx(arch, &self.prelude.text, KERNEL, &self.text, self.is_users);
        let ptx = nameless_ptx(&ptx.with_context(|| format!("{} for sm_{arch}", self.path.display()))?);
        fs::write(self.ptx_path(arch), &ptx)?;
        Ok(ptx)
    }

    fn ptx_path(&self, arch: u32) -> PathBuf {
        self.path.with_extension(format!("sm_{arch}.ptx"))
    }
}

pub fn are_same(arguments: &Arguments) -> Result<bool> {
    let (old, new) = (Dump::open(&arguments.old)?, Dump::open(&arguments.new)?);
    let mut pairs = BTreeMap::new();
    let plans_are_same = compare_plans(arguments, &mut pairs)?;
    Ok(compare_kernels(arguments, &old, &new, &pairs)? && plans_are_same)
}

/// Prints the plans that differ. `pairs` gets the kernels of the others, each with a case that launches it.
fn compare_plans(arguments: &Arguments, pairs: &mut BTreeMap<Pair, String>) -> Result<bool> {
    let files = fs::read_dir(arguments.new.join("plans"))?.map(|entry| Ok(entry?.file_name().display().to_string()));
    let files = files.collect::<Result<BTreeSet<_>>>()?;
    ensure!(!files.is_empty(), "{} has no plans", arguments.new.display());
    // For each case, the targets on which it differs, and the first difference.
    let mut differing: BTreeMap<&str, (Vec<&str>, String)> = BTreeMap::new();
    for file in &files {
        let (case, target) = file.trim_end_matches(".txt").split_once('@').context("a plan is misnamed")?;
        let arch = target.trim_matches(|letter: char| !letter.is_ascii_digit()).parse()?;
        let [old_path, new_path] = [&arguments.old, &arguments.new].map(|dump| dump.join("plans").join(file));
        let (old_text, new_text) = (read(&old_path)?, read(&new_path)?);
        let lines = Vec::from_iter(steps(&old_text).zip(steps(&new_text)));
        if let Some(at) = lines.iter().position(|((old, _), (new, _))| old != new) {
            let ((old, _), (new, _)) = lines[at];
            let command = format!("diff {} {}", old_path.display(), new_path.display());
            let first = format!("    {command}    # line {}\n    - {old:.200}\n    + {new:.200}", at + 1);
            differing.entry(case).or_insert((Vec::new(), first)).0.push(target);
            continue;
        }
        for ((_, old), (_, new)) in lines.into_iter().filter(|((_, hash), _)| !hash.is_empty()) {
            pairs.entry(Pair { old: old.into(), new: new.into(), arch }).or_insert_with(|| case.into());
        }
    }

    let count: usize = differing.values().map(|(targets, _)| targets.len()).sum();
    println!("plans: {} are the same, {count} differ", files.len() - count);
    let shown = if arguments.all { usize::MAX } else { SHOWN };
    for (case, (targets, first)) in differing.iter().take(shown) {
        println!("  {case} on {}\n{first}", targets.join(", "));
    }
    if differing.len() > shown {
        println!("  and {}", Vec::from_iter(differing.keys().skip(shown).copied()).join(", "));
    }
    Ok(differing.is_empty())
}

/// Each line of a plan and the hash of its kernel, if it has one. A last line marks the end.
fn steps(plan: &str) -> impl Iterator<Item = (&str, &str)> {
    plan.lines().chain(["the end"]).map(|line| line.split_once(BEFORE_HASH).unwrap_or((line, "")))
}

/// Prints the kernels that differ, by template.
fn compare_kernels(arguments: &Arguments, old: &Dump, new: &Dump, pairs: &BTreeMap<Pair, String>) -> Result<bool> {
    let by_source = |pair: &Pair| {
        let (old, new) = (old.kernel(&pair.old)?, new.kernel(&pair.new)?);
        let likeness = if old.text == new.text && old.prelude.text == new.prelude.text {
            Likeness::SameText
        } else if old.prelude.canonical(&old.text) == new.prelude.canonical(&new.text) {
            Likeness::SameTokens
        } else {
            Likeness::Different
        };
        Ok((new.template, likeness))
    };
    let mut verdicts = Vec::from_iter(pairs.keys()).into_par_iter().map(by_source).collect::<Result<Vec<_>>>()?;

    // The pairs are in the order of their hashes, so the first of a template are a fair sample.
    let mut seen: BTreeMap<String, usize> = BTreeMap::new();
    let mut undecided = Vec::new();
    for (pair, (template, likeness)) in pairs.keys().zip(&mut verdicts) {
        if *likeness == Likeness::Different && !arguments.no_ptx {
            let count = seen.entry(template.clone()).or_default();
            *count += 1;
            match arguments.sample {
                Some(most) if *count > most => *likeness = Likeness::NotSampled,
                _ => undecided.push((pair, likeness)),
            }
        }
    }
    if !undecided.is_empty() {
        eprintln!("compiling {} pairs of kernels to PTX", undecided.len());
    }
    undecided.into_par_iter().with_max_len(1).try_for_each(|(pair, likeness)| -> Result<()> {
        if old.kernel(&pair.old)?.ptx(pair.arch)? == new.kernel(&pair.new)?.ptx(pair.arch)? {
            *likeness = Likeness::SamePtx;
        }
        Ok(())
    })?;

    let count = |wanted| verdicts.iter().filter(|(_, likeness)| *likeness == wanted).count();
    println!(
        "kernels of the plans that are the same: {} have the same text, {} the same tokens, {} the same PTX, \
         {} were not sampled, {} differ",
        count(Likeness::SameText),
        count(Likeness::SameTokens),
        count(Likeness::SamePtx),
        count(Likeness::NotSampled),
        count(Likeness::Different),
    );
    let mut differing: BTreeMap<&str, Vec<(&Pair, &String)>> = BTreeMap::new();
    for (pair, (template, _)) in pairs.iter().zip(&verdicts).filter(|(_, verdict)| verdict.1 == Likeness::Different) {
        differing.entry(template).or_default().push(pair);
    }
    for (template, all) in &differing {
        println!("  {template}: {} differ", all.len());
        for (pair, case) in all.iter().take(if arguments.all { usize::MAX } else { 1 }) {
            let (old, new, arch) = (old.kernel(&pair.old)?, new.kernel(&pair.new)?, pair.arch);
            println!("    diff {} {}    # {case} on sm_{arch}", old.path.display(), new.path.display());
            if !arguments.no_ptx {
                println!("    diff {} {}", old.ptx_path(arch).display(), new.ptx_path(arch).display());
            }
        }
    }
    if !differing.is_empty() && old.prelude.canonical("") != new.prelude.canonical("") {
        let [old, new] = [old, new].map(|dump| dump.folder.join(PRELUDE));
        println!("  the preludes differ\n    diff {} {}", old.display(), new.display());
    }
    Ok(differing.is_empty())
}
