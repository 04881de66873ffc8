//! A small cache that evicts the least recently used item.

/// At most `N` items, the last used first. Finding the first again, as a loop of runs does, is one comparison.
pub(super) struct Lru<T, const N: usize>(Vec<T>);

impl<T, const N: usize> Lru<T, N> {
    pub fn new() -> Self {
        Lru(Vec::new())
    }

    /// The item that `wanted` picks, if there is one.
    pub fn find(&mut self, wanted: impl FnMut(&T) -> bool) -> Option<&mut T> {
        let position = self.0.iter().position(wanted)?;
        self.0[..=position].rotate_right(1);
        self.0.first_mut()
    }

    /// The item that `wanted` picks, or else a new one from `make`.
    pub fn find_or<E>(
        &mut self,
        wanted: impl FnMut(&T) -> bool,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<&mut T, E> {
        if self.find(wanted).is_none() {
            self.insert(make()?);
        }
        Ok(&mut self.0[0])
    }

    pub fn insert(&mut self, item: T) {
        self.0.truncate(N - 1);
        self.0.insert(0, item);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn evicts_the_least_recently_used() {
        let mut lru = Lru::<u32, 3>::new();
        for number in [1, 2, 3, 1, 4] {
            assert_eq!(lru.find_or(|&known| known == number, || Ok::<_, ()>(number)), Ok(&mut { number }));
        }
        assert_eq!(lru.0, [4, 1, 3]);
    }
}
