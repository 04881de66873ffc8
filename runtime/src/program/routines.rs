//! The library calls of one plan, each with the algorithm that its library chose.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use symfuse_compiler::plan::{Action, Plan, Routine, Visit};

use super::ranks::Ranks;
use crate::Result;
use crate::device::Context;
use crate::device::driver::{ALIGNMENT, PreparedRoutine, RoutineRequest};
use crate::threads::side_by_side;

/// By the position of the call in the plan's [walk](Plan::walk).
#[derive(Clone, Default)]
pub(super) struct Routines(HashMap<usize, Arc<dyn PreparedRoutine>>);

impl Routines {
    /// Asks the libraries about each distinct call of `plan`.
    pub fn prepare(context: &'static Context, ranks: Option<&Ranks>, plan: &Plan) -> Result<Routines> {
        // Each kind of routine gets a thread, so that different libraries load at the same time.
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for (position, visit) in plan.walk().into_iter().enumerate() {
            if let Action::Library(call) = &visit.step.action {
                by_name.entry(call.routine.name()).or_default().push((position, RoutineRequest::of(call)));
            }
        }
        let prepare_all = |calls: &Vec<(usize, RoutineRequest)>| -> Result<_> {
            let mut prepared = HashMap::new();
            for (_, request) in calls {
                if let Entry::Vacant(entry) = prepared.entry(request) {
                    entry.insert(match (&request.routine, ranks) {
                        (Routine::Exchange(it), Some(ranks)) => ranks.group(&it.axis).routine(context, it),
                        _ => context.driver.prepare_routine(request)?,
                    });
                }
            }
            Ok(Vec::from_iter(calls.iter().map(|(position, request)| (*position, prepared[request].clone()))))
        };
        let mut routines = HashMap::new();
        for prepared in side_by_side(&Vec::from_iter(by_name.into_values()), prepare_all) {
            routines.extend(prepared?);
        }
        Ok(Routines(routines))
    }

    /// The routine for the call at `position`.
    pub fn at(&self, position: usize) -> &Arc<dyn PreparedRoutine> {
        &self.0[&position]
    }

    /// The size of the arena of `plan` with a workspace for each stream after it, and the offsets of those. It is the
    /// whole plan, or the phase that starts at `first_step`.
    pub fn arena_with_workspaces(&self, plan: &Plan, first_step: usize) -> (u64, Vec<u64>) {
        let mut arena_bytes = plan.arena_bytes;
        let reserve = |bytes: usize| {
            let offset = arena_bytes.next_multiple_of(ALIGNMENT as u64);
            arena_bytes = if bytes == 0 { arena_bytes } else { offset + bytes as u64 };
            offset
        };
        let offsets = self.workspace_bytes(plan, first_step).into_iter().map(reserve).collect();
        (arena_bytes, offsets)
    }

    /// The workspace that each stream of the plan needs. Its calls run in turn, so they share one.
    fn workspace_bytes(&self, plan: &Plan, first_step: usize) -> Vec<usize> {
        let mut bytes = vec![0; plan.streams];
        let mut stream = 0;
        for (position, Visit { step, parent, .. }) in (first_step..).zip(plan.walk()) {
            stream = if parent.is_none() { step.stream.index() } else { stream };
            if let Some(routine) = self.0.get(&position) {
                bytes[stream] = routine.workspace_bytes().max(bytes[stream]);
            }
        }
        bytes
    }
}
