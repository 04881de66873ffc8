//! The plans of one graph in a built file, and the planner that looks them up.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use symfuse_compiler::error::{Error as Refusal, Result as Planned};
use symfuse_compiler::ir::Interface;
use symfuse_compiler::plan::{ParametricPlan, Provenance};
use symfuse_compiler::program::{Planner, Streams};
use symfuse_compiler::schedule::Choices;
use symfuse_compiler::{Compiled, Executable, KernelSource};

use super::{decoded, encoded, entry};
use crate::device::Adopted;
use crate::files::Tensors;
use crate::program::bounds::Bounds;
use crate::{Array, DType, Result, Sizes};

#[derive(Serialize, Deserialize)]
pub(super) struct Plans {
    bounds: Bounds,
    /// For each combination, the number of its plan, unless the graph forbids it.
    plan_of: Vec<Option<usize>>,
    constants: usize,
    output_dtypes: Vec<DType>,
    folding: Option<Box<Plans>>,
}

#[derive(Serialize, Deserialize)]
struct StoredPlan {
    plan: ParametricPlan,
    /// The name of each kernel, and whether it has a unit of its own.
    kernels: Vec<(String, bool)>,
}

/// What the plans of one target add to a file.
#[derive(Default)]
pub(super) struct Output {
    pub entries: Tensors,
    /// By name.
    pub kernels: BTreeMap<String, Arc<KernelSource>>,
}

impl Plans {
    /// Plans `compiled` within `bounds`, wherever `interface` allows. The names of its entries start with `prefix`.
    pub fn write(
        compiled: &Compiled,
        interface: &Interface,
        bounds: Bounds,
        tuned: &HashMap<Sizes, Choices>,
        prefix: &str,
        output: &mut Output,
    ) -> Result<Plans> {
        let bind = |nth| interface.bind(&bounds.combination(nth), &[]);
        let (legal, sizes): (Vec<_>, Vec<_>) =
            (0..bounds.count()).rev().filter_map(|nth| Some((nth, bind(nth).ok()?))).unzip();
        if legal.is_empty() {
            bind(bounds.count() - 1)?;
        }
        let table = compiled.plan_all(&sizes, tuned)?;
        let mut plan_of = vec![None; bounds.count()];
        legal.into_iter().zip(table.plan_of).for_each(|(nth, plan)| plan_of[nth] = Some(plan));
        for (at, (plan, sources)) in table.plans.into_iter().enumerate() {
            let kernels = sources.iter().map(|source| (source.name.clone(), source.alone)).collect();
            output.entries.insert(format!("{prefix}/plan/{at}"), encoded(&StoredPlan { plan, kernels })?);
            output.kernels.extend(sources.into_iter().map(|source| (source.name.clone(), source)));
        }
        let constants = compiled.constants().iter().enumerate();
        output.entries.extend(constants.map(|(at, array)| (format!("{prefix}/constant/{at}"), array.clone())));

        let fold = |folding| {
            Plans::write(folding, &Interface::default(), Bounds::default(), tuned, &format!("{prefix}/folding"), output)
        };
        let folding = compiled.folding().map(fold).transpose()?.map(Box::new);
        let output_dtypes = compiled.output_dtypes().collect();
        Ok(Plans { bounds, plan_of, constants: compiled.constants().len(), output_dtypes, folding })
    }
}

pub(super) struct StoredPlanner {
    plans: Plans,
    prefix: String,
    entries: Arc<Tensors>,
    constants: Vec<Array>,
    folding: Option<Box<StoredPlanner>>,
    _modules: Vec<Arc<Adopted>>,
}

impl StoredPlanner {
    pub fn new(
        mut plans: Plans,
        prefix: String,
        entries: &Arc<Tensors>,
        modules: &[Arc<Adopted>],
    ) -> Planned<StoredPlanner> {
        let constant = |at| entry(entries, &format!("{prefix}/constant/{at}")).cloned();
        let constants = (0..plans.constants).map(constant).collect::<Planned<_>>()?;
        let fold =
            |plans: Box<Plans>| StoredPlanner::new(*plans, format!("{prefix}/folding"), entries, modules).map(Box::new);
        let folding = plans.folding.take().map(fold).transpose()?;
        Ok(StoredPlanner { plans, prefix, entries: entries.clone(), constants, folding, _modules: modules.to_vec() })
    }

    fn plan_of(&self, sizes: &Sizes) -> Planned<usize> {
        let Plans { bounds, plan_of, .. } = &self.plans;
        let outside = |name: &str| {
            let listed = match &bounds.0[name][..] {
                [only] => only.to_string(),
                all @ [first, .., last] if last - first + 1 == all.len() as u64 => format!("{first} to {last}"),
                all @ [first, .., last] if all.len() > 8 => format!("{} values from {first} to {last}", all.len()),
                all => format!("{all:?}"),
            };
            let given = sizes.get(name).copied().unwrap_or_default();
            Refusal::new(format!("the size {name:?} is {given}, but the program was built for {listed}"))
                .help("pad the data to such a size, or build the program with a wider bound")
        };
        let nth = bounds.position(sizes).map_err(outside)?;
        plan_of[nth].ok_or_else(|| Refusal::new(format!("the program has no plan for {sizes:?}")))
    }
}

impl Planner for StoredPlanner {
    fn plan(&self, sizes: &Sizes, _: &Choices, _: Streams) -> Planned<Executable> {
        let StoredPlan { plan, kernels } =
            decoded(&self.entries, &format!("{}/plan/{}", self.prefix, self.plan_of(sizes)?))?;
        let kernels = kernels.iter().map(|(name, alone)| Arc::new(KernelSource::without_text(name, *alone)));
        Ok(Executable { plan: plan.at(sizes)?, kernels: kernels.collect() })
    }

    fn candidates(&self, _: &Sizes) -> Planned<BTreeMap<u64, Vec<String>>> {
        Ok(BTreeMap::new())
    }

    fn cover(&self, sizes: &mut dyn Iterator<Item = Sizes>) -> Planned<Vec<Sizes>> {
        let mut seen = HashSet::new();
        let if_new = |sizes: Sizes| self.plan_of(&sizes).map(|plan| seen.insert(plan).then_some(sizes)).transpose();
        sizes.filter_map(if_new).collect()
    }

    fn signature(&self, _: &Provenance) -> Option<u64> {
        None
    }

    fn constants(&self) -> &[Array] {
        &self.constants
    }

    fn output_dtypes(&self) -> Vec<DType> {
        self.plans.output_dtypes.clone()
    }

    fn folding(&self) -> Option<&dyn Planner> {
        Some(self.folding.as_deref()?)
    }
}
