//! What a run returns.

use std::ops::Index;
use std::sync::Arc;

use crate::{Array, DType, Error, Result};

/// The outputs of a run, in the order of their declarations: arrays, or buffers that are still on the device.
///
/// Indexing by a name panics if there is no such output, as a map's does. [`Outputs::get`] returns an error instead.
#[derive(Clone, Debug)]
pub struct Outputs<T = Array> {
    pub(super) names: Arc<[(String, DType)]>,
    pub(super) values: Vec<T>,
}

impl<T> Outputs<T> {
    /// The output named `name`.
    pub fn get(&self, name: &str) -> Result<&T> {
        Ok(&self.values[position(&self.names, name)?])
    }

    /// The output named `name`, without the others.
    pub fn take(mut self, name: &str) -> Result<T> {
        Ok(self.values.swap_remove(position(&self.names, name)?))
    }

    /// The number of outputs.
    pub fn len(&self) -> usize {
        self.values.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// Each output with its name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &T)> {
        self.names.iter().map(|(name, _)| name.as_str()).zip(&self.values)
    }

    /// Each output with its name, as [`Program::launch_into`](crate::Program::launch_into) takes them.
    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = (&str, &mut T)> {
        self.names.iter().map(|(name, _)| name.as_str()).zip(&mut self.values)
    }
}

fn position(outputs: &[(String, DType)], name: &str) -> Result<usize> {
    let names = outputs.iter().map(|(name, _)| name.as_str());
    names.clone().position(|known| known == name).ok_or_else(|| Error::unknown("output", name, names))
}

impl<T> Index<&str> for Outputs<T> {
    type Output = T;

    #[track_caller]
    fn index(&self, name: &str) -> &T {
        match self.get(name) {
            Ok(value) => value,
            Err(error) => panic!("{error}"),
        }
    }
}

impl<T> IntoIterator for Outputs<T> {
    type Item = (String, T);
    type IntoIter = std::vec::IntoIter<(String, T)>;

    fn into_iter(self) -> Self::IntoIter {
        self.names.iter().map(|(name, _)| name.clone()).zip(self.values).collect::<Vec<_>>().into_iter()
    }
}
