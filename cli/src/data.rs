//! The flags that name a graph's data, and matching that to the graph.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use symfuse::files::{self, Checkpoint, Entries, Tensors};
use symfuse::{Array, Feed, Graph, Role};

use crate::remark;
use crate::used_files::UsedFiles;

#[derive(clap::Args)]
pub struct DataArgs {
    /// A .safetensors or .npz file of named tensors, NAME=FILE.npy or NAME=NUMBER [default: random data]
    #[arg(long, value_name = "DATA")]
    inputs: Vec<String>,
    /// More data, as for --inputs
    #[arg(value_name = "DATA")]
    more: Vec<String>,
    /// The seed of the random data, and of a shuffle
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Let weights take their initialisers' values, although others are supplied or a tensor of their shape is unused
    #[arg(long)]
    pub partial_weights: bool,
}

/// Where the tensors come from. A later part overrides an earlier one.
#[derive(Default)]
pub struct Data(Vec<Part>);

struct Part {
    kind: Kind,
    /// The file, or what was typed.
    from: PathBuf,
    entries: Entries,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// A file of named tensors. A real one often holds some that the graph does not declare.
    File,
    /// `NAME=FILE`.
    Named,
    /// `NAME=NUMBER`, which has no dtype of its own.
    Number,
    /// A checkpoint, which has no say in the inputs and is never converted.
    Resumed,
}

impl DataArgs {
    pub fn is_empty(&self) -> bool {
        self.inputs.is_empty() && self.more.is_empty()
    }

    pub fn read(&self, used: &mut UsedFiles) -> Result<Data> {
        let mut parts = Vec::new();
        for text in self.inputs.iter().chain(&self.more) {
            let (kind, entries) = match text.split_once('=').filter(|_| !Path::new(text).exists()) {
                Some((name, value)) => {
                    let (kind, array) = match number(value) {
                        Some(array) => (Kind::Number, array),
                        None => {
                            used.reads("an input", value)?;
                            (Kind::Named, files::read_array(value)?)
                        }
                    };
                    (kind, Entries { tensors: [(name.into(), array)].into(), ..Entries::default() })
                }
                None => {
                    used.reads("an input", text)?;
                    (Kind::File, files::read_entries(text)?)
                }
            };
            parts.push(Part { kind, from: text.into(), entries });
        }
        parts.sort_by_key(|part| part.kind != Kind::File);
        Ok(Data(parts))
    }
}

impl Data {
    /// Adds the graph's own weights, which all else overrides.
    pub fn add_weights(&mut self, from: PathBuf, tensors: Tensors) {
        self.0.insert(0, Part { kind: Kind::File, from, entries: Entries { tensors, ..Entries::default() } });
    }

    /// Adds a checkpoint, which overrides all else.
    pub fn add_resumed(&mut self, from: &Path, checkpoint: &Checkpoint) {
        let entries = Entries { tensors: checkpoint.tensors.clone(), unreadable: checkpoint.unreadable() };
        self.0.push(Part { kind: Kind::Resumed, from: from.into(), entries });
    }

    pub fn tensors(&self) -> Tensors {
        self.0.iter().flat_map(|part| part.entries.tensors.clone()).collect()
    }

    pub fn remove(&mut self, names: &[String]) {
        self.0.iter_mut().for_each(|part| part.entries.tensors.retain(|name, _| !names.contains(name)));
    }

    /// Fails if an entry that `is_needed` cannot be read, and no later part takes its place.
    pub fn require_readable(&self, is_needed: impl Fn(&str) -> bool) -> Result<()> {
        for (at, part) in self.0.iter().enumerate() {
            for (name, cause) in part.entries.unreadable.iter().filter(|(name, _)| is_needed(name)) {
                let is_overridden = self.0[at..].iter().any(|later| later.entries.tensors.contains_key(name));
                ensure!(is_overridden, files::unreadable(&part.from, name, cause));
            }
        }
        Ok(())
    }

    /// Refuses another value for a constant of `graph`, such as an input that `convert` froze, and drops an equal one.
    pub fn check_frozen(&mut self, graph: &Graph) -> Result<()> {
        let constants = Tensors::from_iter(graph.named_constants());
        let given = self.tensors();
        self.require_readable(|name| constants.contains_key(name))?;
        for (name, frozen) in &constants {
            given.get(name).map_or(Ok(()), |given| require_same(name, frozen, given))?;
        }
        self.remove(&Vec::from_iter(constants.into_keys()));
        Ok(())
    }

    /// Gives `feed`, which is for `graph`, the tensors that it declares.
    pub fn supply(mut self, graph: &Graph, feed: &mut Feed) -> Result<()> {
        self.check_frozen(graph)?;
        self.require_readable(|name| feed.role(name).is_some())?;
        self.0.into_iter().try_for_each(|part| part.supply(feed))
    }
}

impl Part {
    fn supply(self, feed: &mut Feed) -> Result<()> {
        let from = self.from.display().to_string();
        let Entries { tensors, unreadable } = self.entries;
        feed.note_offer(&from, &tensors);
        let declared: BTreeSet<_> = feed.declared().map(|(name, _)| name.to_owned()).collect();
        let unused = tensors.keys().chain(unreadable.keys()).filter(|name| !declared.contains(*name));
        let unused: Vec<_> = unused.map(|name| format!("{name:?}")).collect();
        if self.kind == Kind::File && !unused.is_empty() {
            remark("note", format_args!("{from}: the graph has no use for {}", shortened(&unused)));
        }
        for (name, array) in tensors {
            match self.kind {
                Kind::File if declared.contains(&name) => supply(feed, &name, array).context(from.clone())?,
                Kind::Named => supply(feed, &name, array)?,
                Kind::Number => feed.set_number(&name, &array)?,
                // One of another dtype is left for `restore` to refuse, with all the others that do not fit.
                Kind::Resumed if feed.role(&name).is_some_and(|role| role != Role::Input) => {
                    if feed.dtype(&name)? == array.dtype() {
                        feed.set(&name, array)?;
                    }
                }
                Kind::File | Kind::Resumed => {}
            }
        }
        Ok(())
    }
}

fn supply(feed: &mut Feed, name: &str, array: Array) -> Result<()> {
    let given = array.dtype();
    let dtype = feed.dtype(name)?;
    feed.set_converted(name, array)?;
    if given != dtype {
        remark("note", format_args!("{name:?} was converted from {given} to {dtype}"));
    }
    Ok(())
}

fn require_same(name: &str, frozen: &Array, given: &Array) -> Result<()> {
    let is_same = || -> Result<bool> {
        let converted = given.cast(frozen.dtype())?;
        let may_round = frozen.dtype().is_float();
        Ok(converted == *frozen && (may_round || converted.cast(given.dtype())? == *given))
    };
    ensure!(
        given.shape() == frozen.shape() && is_same()?,
        "{name:?} is frozen in this graph as the constant {frozen}, but was given {given}\n  \
         help: leave it out, or change the graph; `symfuse convert` freezes an input at the value that it is given"
    );
    Ok(())
}

fn number(text: &str) -> Option<Array> {
    let integer = || text.parse::<i64>().map(Array::from).or_else(|_| text.parse::<u64>().map(Array::from)).ok();
    let float = || text.parse::<f64>().map(Array::from).ok();
    // An integer has no -0.
    let integer = || integer().filter(|_| text != "-0");
    text.parse::<bool>().map(Array::from).ok().or_else(integer).or_else(float)
}

/// The names with commas between them, cut short if there are many.
pub fn shortened(names: &[String]) -> String {
    match names.split_at_checked(5) {
        Some((first, rest @ [_, _, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
