//! Preparing for every size that a service will meet.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Engine, Footprint, Program};
use crate::error::located;
use crate::{Error, Result, Sizes};

/// Each combination of sizes is looked at, which takes some tens of microseconds.
const MAX_COMBINATIONS: usize = 1 << 20;

impl Program {
    /// Builds every kernel that a run can need while each size has one of the values listed for it, and sets aside an
    /// arena that is large enough. No such run then compiles anything or grows the arena.
    ///
    /// Other sizes are as for [`Program::prepare`]. Combinations that the graph forbids are passed over, and there may
    /// be a million in all. The footprint is that of the last, with the arena that each thread's runs will use.
    ///
    /// ```
    /// use symfuse::prelude::*;
    ///
    /// let g = Graph::new();
    /// g.output("y", g.input("x", F32, (g.size("batch"), g.size("length"))).softmax(-1));
    /// let program = Device::best()?.compile(&g)?;
    /// program.prepare_all([("batch", 1..=64), ("length", 8..=128)])?;
    /// # Ok::<(), symfuse::Error>(())
    /// ```
    #[track_caller]
    pub fn prepare_all(
        &self,
        bounds: impl IntoIterator<Item = (impl AsRef<str>, impl IntoIterator<Item = u64>)>,
    ) -> Result<Footprint> {
        let bounds = Bounds::new(bounds)?;
        let (top, reserved) = located(|| {
            let count = bounds.count();
            let bind = |nth| self.bind(&self.interface.with_measures_hinted(&bounds.combination(nth)), &[]);
            let legal = (0..count).rev().filter_map(|nth| bind(nth).ok());
            let Some(top) = legal.clone().next() else { return bind(count - 1).map(|sizes| (sizes, 0)) };
            let reserve = |stage: &Program| match &stage.engine {
                Engine::Reference(_) => Ok(0),
                Engine::Planned { runner, .. } => {
                    runner.reserve(&runner.planner.cover(&mut legal.clone().map(|sizes| stage.known_of(&sizes)))?)
                }
            };
            Ok((top, self.earlier().iter().chain([self]).map(reserve).sum::<Result<u64>>()?))
        })?;
        Ok(Footprint { arena_bytes: reserved, ..self.prepare(&top)? })
    }
}

/// The values of each size, in ascending order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Bounds(pub BTreeMap<String, Vec<u64>>);

impl Bounds {
    pub fn new(bounds: impl IntoIterator<Item = (impl AsRef<str>, impl IntoIterator<Item = u64>)>) -> Result<Bounds> {
        let mut listed = Bounds::default();
        for (name, values) in bounds {
            let name = name.as_ref();
            let mut values = Vec::from_iter(values.into_iter().take(MAX_COMBINATIONS + 1));
            values.sort_unstable();
            values.dedup();
            if values.is_empty() {
                return Err(Error::refused(format!("no value is listed for the size {name:?}"), "list at least one"));
            }
            if listed.count() * values.len() > MAX_COMBINATIONS {
                let message = format!("with {name:?} there are more than {MAX_COMBINATIONS} combinations of sizes");
                return Err(Error::refused(message, "pad the data to fewer sizes, and list only those"));
            }
            if listed.0.insert(name.to_owned(), values).is_some() {
                return Err(Error::refused(format!("the size {name:?} is listed twice"), "list it once"));
            }
        }
        Ok(listed)
    }

    /// The number of combinations. The last has the greatest of each.
    pub fn count(&self) -> usize {
        self.0.values().map(Vec::len).product()
    }

    pub fn combination(&self, mut nth: usize) -> Sizes {
        let digit = |(name, values): (&String, &Vec<u64>)| {
            let value = values[nth % values.len()];
            nth /= values.len();
            (name.clone(), value)
        };
        self.0.iter().map(digit).collect()
    }

    /// Which combination `sizes` are, or else the name of one that is not listed.
    pub fn position(&self, sizes: &Sizes) -> Result<usize, &str> {
        self.0.iter().rev().try_fold(0, |nth, (name, values)| {
            let digit = sizes.get(name).and_then(|value| values.binary_search(value).ok());
            Ok(nth * values.len() + digit.ok_or(name.as_str())?)
        })
    }
}
