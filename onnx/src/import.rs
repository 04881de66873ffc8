//! The attempts at importing a model, each with more of it fixed than the last.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;

use symfuse_compiler::array::Array;
use symfuse_compiler::dtype::DType;
use symfuse_compiler::error::{Error, Location, Result, printable};
use symfuse_compiler::graph::Graph;
use symfuse_compiler::size::Sizes;

use crate::known::Known;
use crate::scope::Scope;
use crate::source::{Source, is_parameter};
use crate::sub_byte::unpacked;
use crate::value::{Cause, Form, Lineage, Value};
use crate::{External, Model, Options, fold, proto};

pub struct Importer<'a> {
    pub file: &'a str,
    pub model: &'a proto::Model,
    pub external: External<'a>,
    /// The dtype of the products, if they are narrowed.
    pub half: Option<DType>,
    pub options: &'a Options,
    /// The values of those dynamic axes that the options tell.
    pub at_hand: Sizes,
    /// The initialisers that may become constants whatever their size, where no input has to.
    tables: BTreeSet<Cause>,
    /// The causes that could be removed, since a value for them is at hand.
    removable: BTreeSet<Cause>,
    /// The causes that earlier attempts stopped at, and this one removes.
    pub removed: BTreeSet<Cause>,
    /// The causes that this attempt stopped at.
    wanted: RefCell<BTreeSet<Cause>>,
    pub lineage: Lineage,
    /// How many nodes of functions and subgraphs this attempt has come to.
    pub copied: Cell<usize>,
    weights: RefCell<BTreeMap<String, Array>>,
}

impl<'a> Importer<'a> {
    pub fn new(file: &'a str, model: &'a proto::Model, external: External<'a>, options: &'a Options) -> Result<Self> {
        if let Some(dtype) = options.dtype.filter(|dtype| !dtype.is_half() && *dtype != DType::F32) {
            return Err(Error::new(format!("a model cannot be run in {dtype}")).help("use f16, bf16 or f32"));
        }
        let half = options.dtype.filter(|dtype| dtype.is_half());
        let (at_hand, tables, removable, removed, wanted, lineage, copied, weights) = Default::default();
        Ok(Importer {
            file,
            model,
            external,
            half,
            options,
            at_hand,
            tables,
            removable,
            removed,
            wanted,
            lineage,
            copied,
            weights,
        })
    }

    /// Imports `graph` with as little fixed as will do.
    pub fn import(mut self, graph: &'a proto::Graph) -> Result<Model> {
        let sources = self.sources(graph)?;
        self.at_hand = self.sizes_at_hand(&sources)?;
        let small = sources.iter().filter(|(_, source)| source.array().is_some_and(|array| array.len() <= fold::LIMIT));
        self.removable.extend(small.map(|(name, _)| Cause::Source(name.to_string())));
        self.removable.extend(self.at_hand.keys().cloned().map(Cause::Size));
        let tables =
            sources.iter().filter(|(_, it)| matches!(it, Source::Initializer(it, _) if it.len() <= fold::RAISED_LIMIT));
        self.tables.extend(tables.map(|(name, _)| Cause::Source(name.to_string())));
        loop {
            let mut fixed = self.at_hand.clone();
            fixed.retain(|name, _| {
                self.options.sizes.contains_key(name) || self.removed.contains(&Cause::Size(name.clone()))
            });
            let g = Graph::new();
            let outcome = self.attempt(&g, graph, &sources, &fixed);
            let weights = self.weights.take();
            let wanted = self.wanted.take();
            if let Err(error) = outcome {
                let wanted = least_drastic(wanted);
                if !self.can_remove(&wanted) {
                    return Err(error);
                }
                self.removed.extend(wanted);
                (self.lineage, self.copied) = Default::default();
                continue;
            }
            let bound = sources.iter().filter(|(name, source)| match source {
                Source::Input(..) => self.is_bound(name),
                Source::Initializer(..) => self.options.inputs.contains_key(*name) && !weights.contains_key(*name),
                Source::Packed(..) => false,
            });
            let bound: Vec<_> = bound.map(|(name, _)| name.to_string()).collect();
            // A saved graph keeps what was frozen under its name, so that another value for it can be refused.
            for (name, source) in sources.iter().filter(|(name, _)| !weights.contains_key(*name)) {
                let is_input = graph.inputs.iter().any(|input| input.name == *name);
                let is_default = is_input && matches!(source, Source::Initializer(..));
                let is_frozen = is_default || self.is_bound(name) || bound.iter().any(|it| it == name);
                if let Some(array) = source.array().filter(|_| is_frozen) {
                    g.constant(array.clone()).named(*name);
                }
            }
            g.blame(None);
            return Ok(Model { graph: g, weights, bound, fixed, external_files: BTreeSet::new() });
        }
    }

    /// Whether another attempt could do without all of `causes`.
    pub fn can_remove(&self, causes: &BTreeSet<Cause>) -> bool {
        let needs_no_input = !causes.iter().any(|cause| self.is_input(cause));
        let can = |cause: &Cause| match cause {
            Cause::Loop(_) | Cause::Limit | Cause::Unmeasured { .. } => true,
            Cause::Source(_) if needs_no_input => true,
            _ => self.removable.contains(cause),
        };
        !causes.is_empty() && causes.iter().all(|cause| can(cause) && !self.removed.contains(cause))
    }

    /// Whether `cause` is a tensor that comes with the run, and not one that the model stores.
    pub fn is_input(&self, cause: &Cause) -> bool {
        matches!(cause, Cause::Source(_)) && !self.tables.contains(cause)
    }

    /// Whether another attempt will be made, if this one stops at `causes`.
    pub fn would_retry(&self, causes: BTreeSet<Cause>) -> bool {
        self.can_remove(&if causes.is_empty() { [Cause::Limit].into() } else { least_drastic(causes) })
    }

    /// `value`, which is called `name`, as sizes if an earlier attempt has found that it must be measured.
    pub fn measured_if_needed<'g>(&self, name: &str, value: Value<'g>) -> Value<'g> {
        let is_needed = |&signed: &bool| self.removed.contains(&Cause::Unmeasured { name: name.into(), signed });
        match [true, false].into_iter().find(is_needed) {
            Some(signed) => self.lineage.record(value.measured(signed), None, &[]),
            None => value,
        }
    }

    /// The most elements that a known tensor has in this attempt.
    pub fn known_limit(&self) -> usize {
        if self.removed.contains(&Cause::Limit) { fold::RAISED_LIMIT } else { fold::LIMIT }
    }

    /// The error for `what`, which has to be known and is not. The next attempt removes the `causes`, if it can.
    pub fn unknown(&self, causes: BTreeSet<Cause>, what: &str) -> Error {
        let names = |pick: fn(&Cause) -> Option<&String>| causes.iter().filter_map(pick).collect::<Vec<_>>();
        let mut inputs = names(|cause| if let Cause::Source(name) = cause { Some(name) } else { None });
        inputs.retain(|name| !self.weights.borrow().contains_key(*name));
        let sizes = names(|cause| if let Cause::Size(name) = cause { Some(name) } else { None });
        let error = |depends: String| Error::new(format!("{what} must be known before the run, but {depends}"));
        let error = match (&inputs[..], &sizes[..]) {
            ([], []) => error(format!("is computed in a loop, or from over {} elements", fold::RAISED_LIMIT)),
            ([], [size, ..]) => error(format!("depends on the sizes {sizes:?}"))
                .help(format!("fix them, as with `--size {}=N`, unless they depend on data", printable(size))),
            _ => {
                let mut error = error(format!("depends on the values of {inputs:?}"));
                error.help = self.advice_on(&inputs);
                error
            }
        };
        self.stop_at(causes);
        error
    }

    /// Tells the next attempt what to remove.
    pub fn stop_at(&self, causes: BTreeSet<Cause>) {
        self.wanted.replace(if causes.is_empty() { [Cause::Limit].into() } else { causes });
    }

    /// What keeps `inputs` from becoming constants, if anything does.
    fn advice_on(&self, inputs: &[&String]) -> Option<String> {
        let stuck = || inputs.iter().filter(|name| !self.removable.contains(&Cause::Source(name.to_string())));
        let limit = fold::LIMIT;
        Some(match stuck().find_map(|name| self.options.inputs.get_key_value(*name)) {
            Some((name, given)) if given.len() > limit => {
                format!(
                    "only an input of up to {limit} elements can become a constant, and {name:?} has {}",
                    given.len()
                )
            }
            Some((name, _)) => format!("{name:?} does not have the dtype and the shape that the model declares"),
            None => format!("supply {:?}: an input of up to {limit} elements then becomes a constant", stuck().next()?),
        })
    }

    fn is_bound(&self, source: &str) -> bool {
        self.removed.contains(&Cause::Source(source.into()))
    }

    fn attempt(&self, g: &Graph, graph: &proto::Graph, sources: &[(&str, Source)], fixed: &Sizes) -> Result<()> {
        let mut scope = Scope::new(self, g);
        for (name, source) in sources {
            g.blame(Some(Location::named(&format!("{}, {name:?}", self.file))));
            let value = match (source, source.array()) {
                (_, Some(array)) if self.is_bound(name) => Known::from(array).into(),
                (Source::Initializer(array, _), _) if !is_parameter(name, array) => Known::from(array).into(),
                (Source::Initializer(array, stored), _) => self.weight(g, name, array.dtype(), stored.clone()),
                (Source::Packed(narrow, shape, bytes), _) => {
                    let codes = unpacked(self.weight(g, name, DType::U8, bytes.clone()).tensor(g)?, narrow.bits());
                    let codes = codes.flatten().narrow(0, 0, shape.iter().product::<usize>()).reshape(&shape[..]);
                    Form::SubByte(narrow.decoded(codes), *narrow).into()
                }
                (Source::Input(dtype, axes, _), _) => {
                    let input = g.input(name, *dtype, axes.iter().map(|axis| axis.dim(g, fixed)).collect::<Vec<_>>());
                    // The range concerns only random data, which for a mask must be ones and zeros to mean anything.
                    if dtype.is_integer() && name.ends_with("mask") { input.range(0, 2) } else { input }.into()
                }
            };
            let value = self.lineage.record(value, Some(Cause::Source(name.to_string())), &[]);
            self.lineage.offer_to_measure(&value, name, false);
            scope.define(name, self.measured_if_needed(name, value));
        }
        for (name, &extent) in self.at_hand.iter().filter(|(name, extent)| !fixed.contains_key(*name) && **extent > 0) {
            g.size(name).hint(extent);
        }
        scope.run(&graph.nodes)?;
        g.blame(Some(Location::named(self.file)));
        let mut named = BTreeSet::new();
        for output in graph.outputs.iter().filter(|output| named.insert(&output.name)) {
            g.output(&output.name, scope.get(&output.name)?.tensor(g)?);
        }
        g.check()
    }

    /// A new weight that holds `stored` and is `dtype` in the model. It is called `name` unless something else is.
    pub fn weight<'g>(&self, g: &'g Graph, name: &str, dtype: DType, stored: Array) -> Value<'g> {
        let mut weights = self.weights.borrow_mut();
        let mut name = name.to_owned();
        while weights.contains_key(&name) {
            name.push('\'');
        }
        let tensor = g.weight(&name, stored.dtype(), stored.shape());
        weights.insert(name, stored);
        if tensor.dtype() == dtype { Form::Tensor(tensor) } else { Form::Narrowed(tensor) }.into()
    }
}

/// Only the least drastic kind of cause is removed at a time, which may be enough.
fn least_drastic(causes: BTreeSet<Cause>) -> BTreeSet<Cause> {
    let kind = causes.first().map(discriminant);
    causes.into_iter().filter(|cause| Some(discriminant(cause)) == kind).collect()
}
