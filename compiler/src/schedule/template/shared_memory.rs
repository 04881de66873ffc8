//! The layout of a block's dynamic shared memory. Templates get offsets into it, and compute none of their own.

/// Buffers laid one after another.
#[derive(Clone, Copy, Debug, Default)]
pub struct SharedMemory {
    bytes: u32,
}

impl SharedMemory {
    /// Adds a buffer of `bytes`, and returns its offset.
    pub fn allocate(&mut self, bytes: u32) -> u32 {
        self.bytes += bytes;
        self.bytes - bytes
    }

    /// The bytes of all the buffers so far.
    pub fn bytes(self) -> u32 {
        self.bytes
    }
}
