//! What a graph takes from outside: named sizes, the conditions on them, and named tensors.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Type;
use crate::error::Error;
use crate::id::id;
use crate::origin::{Origin, OriginId};
use crate::size::{Shape, Size, Sizes};

id! {
    /// An input, variable or weight of an [`Interface`].
    SourceId
}

/// The part of a graph that no stage of the compiler changes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Interface {
    /// The named sizes.
    pub symbols: Vec<Symbol>,
    /// What must hold of them.
    pub constraints: Vec<Constraint>,
    /// The named tensors.
    pub sources: Vec<Source>,
    /// The whole shape of each variable that the ranks along the data axis divide. Each holds a run of its elements, in order, and
    /// the last runs are padded.
    pub sharded: BTreeMap<SourceId, Shape>,
    /// The user's operations, for messages and reports.
    pub origins: Vec<Origin>,
}

/// A named size.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Symbol {
    /// Its name.
    pub name: String,
    /// A typical value. Costs are reckoned at it, and random inputs are made with it.
    pub hint: Option<u64>,
    /// The operation that computes its value, if that depends on data.
    pub measured_by: Option<OriginId>,
    /// Its value, if it is the extent of an axis of the mesh.
    pub ranks: Option<u64>,
}

/// A condition on the sizes, checked when they are bound.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Constraint {
    /// What must hold.
    pub condition: Condition,
    /// What to say if it does not. The values of the sizes involved are added.
    pub error: Error,
}

/// What a [`Constraint`] demands.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Condition {
    /// At least one of these is 0.
    AnyZero(Vec<Size>),
    /// This is at least 0.
    NonNegative(Size),
    /// The arithmetic of these sizes and indices fits in 63 bits.
    Fit(Vec<Size>),
}

impl Condition {
    /// The named sizes that it is about.
    pub fn symbols(&self) -> BTreeSet<Arc<str>> {
        match self {
            Condition::AnyZero(all) | Condition::Fit(all) => all.iter().flat_map(Size::symbols).collect(),
            Condition::NonNegative(size) => size.symbols(),
        }
    }
}

/// A tensor that the graph reads but does not compute.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Source {
    /// Its name.
    pub name: String,
    /// How it is supplied.
    pub role: Role,
    /// Its dtype and shape.
    pub ty: Type,
    /// Its value when none is supplied: an input's default, or the initialiser of a variable or a weight.
    pub init: Option<Init>,
    /// The half-open range from which to draw its elements when random data stands in for the user's.
    pub range: Option<(f64, f64)>,
    /// Where it was declared.
    pub origin: OriginId,
}

impl Source {
    /// What comes before the name of a half variable in that of an optimiser's `F32` master copy of it.
    pub const MASTER_PREFIX: &str = "symfuse.master.";

    /// The name of the variable whose master copy this is, if it is one.
    pub fn master_of(&self) -> Option<&str> {
        self.name.strip_prefix(Source::MASTER_PREFIX)
    }
}

/// How a source is supplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Role {
    /// It comes with each run.
    Input,
    /// It stays on the device between runs, which may update it.
    Variable,
    /// It is bound once and never changes.
    Weight,
}

/// A recipe for a tensor's elements. A random one depends on its seed and on the tensor's name, and on nothing else.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub enum Init {
    /// All 0.
    Zeros,
    /// All 1.
    Ones,
    /// One value everywhere.
    Full(f64),
    /// Normally distributed.
    Normal {
        /// The mean.
        #[serde(default)]
        mean: f64,
        /// The standard deviation.
        std: f64,
        /// The seed.
        #[serde(default)]
        seed: u64,
    },
    /// Uniformly distributed over `low..high`, rounded down for an integer dtype.
    Uniform {
        /// The least value.
        low: f64,
        /// The bound that no value reaches.
        high: f64,
        /// The seed.
        #[serde(default)]
        seed: u64,
    },
    /// Glorot's: normal with a deviation of `gain * sqrt(2 / (fan_in + fan_out))`. The shape is `[outputs, inputs,
    /// kernel..]`, and each fan is the inputs or the outputs times the kernel's elements.
    XavierNormal {
        /// The factor, which is 1 unless given.
        #[serde(default = "xavier_gain")]
        gain: f64,
        /// The seed.
        #[serde(default)]
        seed: u64,
    },
    /// Uniform about 0, with the deviation of [`Init::XavierNormal`].
    XavierUniform {
        /// The factor, which is 1 unless given.
        #[serde(default = "xavier_gain")]
        gain: f64,
        /// The seed.
        #[serde(default)]
        seed: u64,
    },
    /// He's: normal with a deviation of `gain / sqrt(fan_in)`.
    KaimingNormal {
        /// The factor, which is `sqrt(2)` unless given.
        #[serde(default = "kaiming_gain")]
        gain: f64,
        /// The seed.
        #[serde(default)]
        seed: u64,
    },
    /// Uniform about 0, with the deviation of [`Init::KaimingNormal`].
    KaimingUniform {
        /// The factor, which is `sqrt(2)` unless given.
        #[serde(default = "kaiming_gain")]
        gain: f64,
        /// The seed.
        #[serde(default)]
        seed: u64,
    },
}

fn xavier_gain() -> f64 {
    1.0
}

/// The gain that suits ReLU.
fn kaiming_gain() -> f64 {
    std::f64::consts::SQRT_2
}

impl Init {
    /// [`Init::XavierNormal`] with the usual gain, and seed 0.
    pub fn xavier_normal() -> Init {
        Init::XavierNormal { gain: xavier_gain(), seed: 0 }
    }

    /// [`Init::XavierUniform`] with the usual gain, and seed 0.
    pub fn xavier_uniform() -> Init {
        Init::XavierUniform { gain: xavier_gain(), seed: 0 }
    }

    /// [`Init::KaimingNormal`] with the usual gain, and seed 0.
    pub fn kaiming_normal() -> Init {
        Init::KaimingNormal { gain: kaiming_gain(), seed: 0 }
    }

    /// [`Init::KaimingUniform`] with the usual gain, and seed 0.
    pub fn kaiming_uniform() -> Init {
        Init::KaimingUniform { gain: kaiming_gain(), seed: 0 }
    }

    /// The gain, if the spread depends on the shape.
    pub(crate) fn gain(&self) -> Option<f64> {
        match *self {
            Init::XavierNormal { gain, .. }
            | Init::XavierUniform { gain, .. }
            | Init::KaimingNormal { gain, .. }
            | Init::KaimingUniform { gain, .. } => Some(gain),
            _ => None,
        }
    }
}

impl Interface {
    /// The value taken for a size that has no hint.
    pub const DEFAULT_HINT: u64 = 64;

    /// The operation `id`, as a report names it.
    pub fn operation(&self, id: OriginId) -> Origin {
        Origin { gradient: id.is_gradient(), ..self.origins[id.index()].clone() }
    }

    /// `sizes`, with its hint for each measured size that has no value there.
    pub fn with_measures_hinted(&self, sizes: &Sizes) -> Sizes {
        let hints = self.hints().into_iter().filter(|(name, _)| self.is_measured(name));
        hints.chain(sizes.clone()).collect()
    }

    /// Whether the size `name` depends on data.
    pub fn is_measured(&self, name: &str) -> bool {
        self.symbols.iter().any(|symbol| symbol.name == name && symbol.measured_by.is_some())
    }

    /// Each size's hint.
    pub fn hints(&self) -> Sizes {
        let hint = |symbol: &Symbol| symbol.ranks.or(symbol.hint).unwrap_or(Self::DEFAULT_HINT);
        self.symbols.iter().map(|symbol| (symbol.name.clone(), hint(symbol))).collect()
    }
}

impl Index<SourceId> for Interface {
    type Output = Source;

    fn index(&self, id: SourceId) -> &Source {
        &self.sources[id.index()]
    }
}
