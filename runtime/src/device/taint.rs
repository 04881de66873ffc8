//! The mark on a variable that a failed run has updated.
//!
//! Kernels update variables in place, and a fault is seen only by a later wait. To keep the old values would cost a copy
//! in every run. So the wait that finds a fault marks the variables instead, and programs refuse to use them.

use std::sync::{Arc, Mutex, Weak};

use symfuse_compiler::fault::Fault;

use super::queue::{Queue, StatusWord};
use crate::Result;
use crate::sync::lock;

/// Whether a variable holds what a failed run computed.
#[derive(Default)]
pub(crate) struct Taint {
    fault: Mutex<Option<Fault>>,
    /// Where the runs that update the variable report their faults.
    words: Mutex<Vec<(Weak<StatusWord>, Weak<Queue>)>>,
}

impl Taint {
    /// The fault of the failed run, if a wait has found one.
    pub fn fault(&self) -> Option<Fault> {
        lock(&self.fault).clone()
    }

    /// Says that the variable has a new value.
    pub fn clear(&self) {
        *lock(&self.fault) = None;
    }

    /// Waits for every thread's runs that update the variables, and looks for faults that no wait has found yet. Those
    /// are still reported by the waits that they are owed to.
    pub fn refresh<'a>(taints: impl Iterator<Item = &'a Taint>) -> Result<()> {
        let mut words: Vec<_> = taints.flat_map(|taint| lock(&taint.words).clone()).collect();
        words.sort_by_key(|(word, _)| word.as_ptr());
        words.dedup_by_key(|(word, _)| word.as_ptr());
        let mut alive = words.iter().filter_map(|(word, stream)| word.upgrade().zip(stream.upgrade()));
        alive.try_for_each(|(word, stream)| word.peek(&stream).map(drop))
    }

    pub(super) fn mark(&self, fault: &Fault) {
        lock(&self.fault).get_or_insert_with(|| fault.clone());
    }

    pub(super) fn follow(&self, word: &Arc<StatusWord>, stream: &Arc<Queue>) {
        let mut words = lock(&self.words);
        words.retain(|(word, _)| word.strong_count() > 0);
        words.push((Arc::downgrade(word), Arc::downgrade(stream)));
    }
}
