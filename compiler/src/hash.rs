//! A stable hash, for whatever outlives a process: kernel names, tuning signatures and cache keys.
//!
//! The standard library may change the algorithm of `DefaultHasher` in any release, which would rename every kernel and
//! so empty every cache. This one is BLAKE3, over integers that are written little-endian and at a fixed width.

use std::hash::{Hash, Hasher};

/// The stable hash of `value`. To hash several values, pass a tuple.
pub fn stable_hash(value: &(impl Hash + ?Sized)) -> u64 {
    let mut hasher = StableHasher::default();
    value.hash(&mut hasher);
    hasher.finish()
}

/// All 256 bits of the stable hash of `value`, for a key that must not collide.
pub fn stable_digest(value: &(impl Hash + ?Sized)) -> blake3::Hash {
    let mut hasher = StableHasher::default();
    value.hash(&mut hasher);
    hasher.0.finalize()
}

/// SplitMix64's number at `position` in the stream of `seed`.
pub fn split_mix(seed: u64, position: u64) -> u64 {
    let z = seed.wrapping_add(position.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// A [`Hasher`] whose result depends on neither the release of Rust nor the platform.
///
/// Which bytes a value feeds it is up to the value's [`Hash`]. A test pins that for the standard types. A slice of
/// integers arrives as its memory, which is the same on all of CUDA's hosts, since they are 64-bit and little-endian.
#[derive(Clone, Default)]
pub struct StableHasher(blake3::Hasher);

// The methods for signed integers call these.
impl Hasher for StableHasher {
    fn finish(&self) -> u64 {
        let mut first = [0; 8];
        self.0.finalize_xof().fill(&mut first);
        u64::from_le_bytes(first)
    }

    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn write_u16(&mut self, value: u16) {
        self.write(&value.to_le_bytes());
    }

    fn write_u32(&mut self, value: u32) {
        self.write(&value.to_le_bytes());
    }

    fn write_u64(&mut self, value: u64) {
        self.write(&value.to_le_bytes());
    }

    fn write_u128(&mut self, value: u128) {
        self.write(&value.to_le_bytes());
    }

    fn write_usize(&mut self, value: usize) {
        self.write_u64(value as u64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_of_nothing_is_that_of_the_blake3_specification() {
        assert_eq!(stable_hash(&()).to_le_bytes(), [0xaf, 0x13, 0x49, 0xb9, 0xf5, 0xf9, 0xa1, 0xa6]);
    }

    #[test]
    fn standard_types_feed_the_same_bytes_as_ever() {
        let digest = stable_digest(&("ab", Some(-2i16), vec![3u32], true));
        let text = b"ab\xff".as_slice();
        let option = &[1, 0, 0, 0, 0, 0, 0, 0, 0xfe, 0xff];
        let list = &[1, 0, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0];
        assert_eq!(digest, blake3::hash(&[text, option, list, &[1]].concat()));
    }
}
