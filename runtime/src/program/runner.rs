//! What the threads that run a program's plans share.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use symfuse_compiler::program::{Planner, Streams};
use symfuse_compiler::schedule::Choices;

use super::fallback;
use super::folded::Folded;
use super::lru::Lru;
use super::prepared::Prepared;
use super::ranks::Ranks;
use super::stream_context::StreamContext;
use crate::device::driver::LIBRARY_WORKSPACE;
use crate::device::{Context, Memory, Queue};
use crate::sync::lock;
use crate::threads::joined;
use crate::toolchain::Source;
use crate::{Result, Sizes};

/// How many sets of sizes keep their plans.
pub(super) const PLANS: usize = 64;

pub(super) struct Runner {
    pub context: &'static Context,
    pub planner: Arc<dyn Planner>,
    pub constants: Vec<Arc<Memory>>,
    pub folded: Folded,
    /// The least arena that each stream allocates.
    reserved: AtomicU64,
    /// Plans that are kept for the sake of their kernels.
    covering: Mutex<Vec<Arc<Prepared>>>,
    plans: Mutex<Lru<Arc<Prepared>, PLANS>>,
    /// What tuning chose, by the sizes that it was done at.
    choices: Mutex<HashMap<Sizes, Choices>>,
    /// Held while planning, so that threads that meet new sizes together build their kernels once.
    preparing: Mutex<()>,
    /// A context for each stream that has run the program.
    streams: Mutex<Vec<(Arc<Queue>, SharedContext)>>,
    ranks: Option<Arc<Ranks>>,
}

type SharedContext = Arc<Mutex<StreamContext>>;

impl Runner {
    pub fn new(context: &'static Context, planner: Arc<dyn Planner>, ranks: Option<Arc<Ranks>>) -> Result<Runner> {
        let constants = upload_constants(context, &*planner)?;
        let plans = Mutex::new(Lru::new());
        Ok(Runner {
            context,
            planner,
            constants,
            folded: Folded::new(context),
            reserved: AtomicU64::new(0),
            covering: Mutex::default(),
            plans,
            choices: Mutex::default(),
            preparing: Mutex::default(),
            streams: Mutex::default(),
            ranks,
        })
    }

    /// The plan for `sizes`, if it has been prepared.
    pub fn known(&self, sizes: &Sizes) -> Option<Arc<Prepared>> {
        lock(&self.plans).find(|prepared| prepared.sizes == *sizes).cloned()
    }

    /// The plan for `sizes`, which are bound.
    pub fn prepared(&self, sizes: &Sizes) -> Result<Arc<Prepared>> {
        self.context.driver.check_process()?;
        if let Some(prepared) = self.known(sizes) {
            return Ok(prepared);
        }
        let _alone = lock(&self.preparing);
        if let Some(prepared) = self.known(sizes) {
            return Ok(prepared);
        }
        let choices = lock(&self.choices).get(sizes).cloned().unwrap_or_default();
        let prepare =
            |streams| fallback::prepare(self.context, self.ranks.as_deref(), &*self.planner, sizes, &choices, streams);
        let is_first = lock(&self.plans).find(|_| true).is_none();
        let mut prepared = std::thread::scope(|scope| {
            let folding = self.planner.folding().filter(|_| is_first);
            let folding = folding.map(|folding| scope.spawn(|| self.folded.prepared(folding)));
            let prepared = prepare(Streams::Any);
            folding.map(joined).transpose().and(prepared)
        })?;
        // Streams give way to a promise not to grow the arena.
        if (1..prepared.arena_bytes).contains(&self.reserved()) {
            let lean = prepare(Streams::One)?;
            prepared = if lean.arena_bytes <= self.reserved() { lean } else { prepared };
        }
        let prepared = Arc::new(prepared);
        lock(&self.plans).insert(prepared.clone());
        Ok(prepared)
    }

    /// Keeps the kernels of the plans at all of `sizes`, and sets aside an arena for sizes like them. Returns its size.
    pub fn reserve(&self, sizes: &[Sizes]) -> Result<u64> {
        let plans = sizes
            .iter()
            .map(|sizes| self.planner.plan(sizes, &Choices::new(), Streams::Any))
            .collect::<Result<Vec<_>, _>>()?;
        let sources = plans.iter().flat_map(|plan| &plan.kernels).map(|kernel| (&kernel.name, Source::from(kernel)));
        // SAFETY: the sources are the compiler's own. They are built together, which uses every core.
        let _loaded = unsafe { self.context.kernels(&Vec::from_iter(BTreeMap::from_iter(sources).into_values()))? };
        let plans = sizes.iter().map(|sizes| self.prepared(sizes)).collect::<Result<Vec<_>>>()?;

        // Smaller values may pack less well, and may lead a library to another algorithm.
        let most = plans.iter().map(|plan| plan.arena_bytes).max().unwrap_or(0);
        let workspace = if plans.iter().any(|plan| plan.calls_libraries) { LIBRARY_WORKSPACE as u64 } else { 0 };
        let bytes = most.saturating_add(most / 8).saturating_add(workspace).max(self.reserved());
        self.on_stream(|stream| stream.grow_arena(self.context, bytes))?;
        self.reserved.fetch_max(bytes, Relaxed);
        let mut covering = lock(&self.covering);
        covering.retain(|kept| !sizes.contains(&kept.sizes));
        covering.extend(plans);
        Ok(bytes)
    }

    /// The least arena that each stream allocates.
    pub fn reserved(&self) -> u64 {
        self.reserved.load(Relaxed)
    }

    /// Makes runs at `sizes` use other kernels than the usual ones.
    pub fn choose(&self, sizes: &Sizes, choices: Choices) {
        lock(&self.choices).insert(sizes.clone(), choices);
        *lock(&self.plans) = Lru::new();
        self.forget_bindings();
    }

    /// What has been chosen, by sizes.
    pub fn choices(&self) -> HashMap<Sizes, Choices> {
        lock(&self.choices).clone()
    }

    /// Does `work` in the context of the calling thread's stream.
    pub fn on_stream<T>(&self, work: impl FnOnce(&mut StreamContext) -> Result<T>) -> Result<T> {
        let stream = self.context.stream()?;
        let context = {
            let mut streams = lock(&self.streams);
            let position = streams.iter().position(|(known, _)| Arc::ptr_eq(known, &stream)).unwrap_or_else(|| {
                streams.push((stream.clone(), Arc::new(Mutex::new(StreamContext::new(stream)))));
                streams.len() - 1
            });
            streams[position].1.clone()
        };
        work(&mut lock(&context))
    }

    /// Forgets what the weights were folded to, and which sizes went with which inputs, since the variables and weights
    /// had a say in that.
    pub fn forget_state(&self) {
        self.folded.forget();
        self.forget_bindings();
    }

    fn forget_bindings(&self) {
        lock(&self.streams).iter().for_each(|(_, context)| lock(context).forget_bindings());
    }
}

/// The constants that the plans of `planner` read, on the device.
pub(super) fn upload_constants(context: &'static Context, planner: &dyn Planner) -> Result<Vec<Arc<Memory>>> {
    let upload = |bytes: &[u8]| Memory::new(context, bytes.len()).and_then(|to| to.write(bytes).map(|()| to));
    planner.constants().iter().map(|array| upload(array.as_bytes())).collect()
}
