//! The outputs that `print` and `check_finite` add, which the caller never sees.

use std::io::Write;
use std::sync::Arc;

use symfuse_compiler::error::printable;
use symfuse_compiler::ir::Watch;

use super::{Outputs, Program};
use crate::{Array, DType, Result};

/// Those of `outputs` that are the caller's.
pub(super) fn visible(outputs: &[(String, DType)]) -> Arc<[(String, DType)]> {
    outputs.iter().filter(|(name, _)| Watch::of(name).is_none()).cloned().collect()
}

impl Program {
    /// Whether a run prints anything.
    pub(super) fn prints(&self) -> bool {
        self.outputs.len() > self.visible.len()
            && self.outputs.iter().any(|(name, _)| matches!(Watch::of(name), Some(Watch::Print(_))))
    }

    /// Prints those of a run's `values` that are to be printed, and returns those that are the caller's.
    pub(super) fn deliver<T>(&self, mut values: Vec<T>, fetch: impl Fn(&T) -> Result<Array>) -> Result<Outputs<T>> {
        let mut watches = self.outputs.iter().map(|(name, _)| Watch::of(name));
        for (watch, value) in watches.clone().zip(&values) {
            if let Some(Watch::Print(label)) = watch {
                let (label, array) = (printable(label), fetch(value)?);
                // A closed standard error is no reason to fail the run.
                let _ = writeln!(std::io::stderr(), "{label}: {}{:?}\n{array}", array.dtype(), array.shape());
            }
        }
        values.retain(|_| watches.next().flatten().is_none());
        Ok(Outputs { names: self.visible.clone(), values })
    }
}
