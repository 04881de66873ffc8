//! Allocations on a device, and the order of the streams that use them.

use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, ThreadId};

use super::context::Context;
use super::driver::{Address, Operation, Owner, Space, on_drop};
use super::queue::{Mark, Queue};
use crate::Result;
use crate::sync::lock;

/// Some bytes that a device can reach, freed on drop once no stream can be using them.
///
/// It orders uses on the device. Its owner must see to it that, on the host, a write is not being queued at the same
/// time as any other use.
pub(crate) struct Memory {
    context: &'static Context,
    space: Space,
    address: Address,
    bytes: usize,
    uses: Mutex<Uses>,
    owner: Option<Owner>,
}

#[derive(Default)]
struct Uses {
    /// The last write and the thread that queued it, unless it is known to be done.
    writer: Option<(Use, ThreadId)>,
    /// Each stream's last use since that write was queued, the write included.
    users: Vec<Use>,
}

#[derive(Clone)]
struct Use {
    stream: Arc<Queue>,
    /// Where the use ends. Without it, to wait for the use is to wait for all that its stream has now.
    end: Option<Arc<OnceLock<Mark>>>,
}

impl Use {
    fn end(&self) -> Option<&Mark> {
        self.end.as_deref()?.get()
    }

    fn wait(&self) -> Result<()> {
        self.end().map_or_else(|| self.stream.synchronize(), Mark::wait)
    }
}

/// Puts a stream behind the other streams' conflicting uses of the memory that its next operation touches.
///
/// Work that stays on one stream costs no call to the driver. Memory that came from another stream is likely to go back,
/// so the end of its use is marked: that stream then waits for this operation, and not for those queued after it.
pub(crate) struct Access<'a> {
    stream: &'a Arc<Queue>,
    end: Option<Arc<OnceLock<Mark>>>,
    leaders: Vec<Arc<Queue>>,
}

impl<'a> Access<'a> {
    pub fn on(stream: &'a Arc<Queue>) -> Access<'a> {
        Access { stream, end: None, leaders: Vec::new() }
    }

    /// For an operation whose end is worth marking in any case.
    pub fn marked(stream: &'a Arc<Queue>) -> Access<'a> {
        Access { end: Some(Arc::default()), ..Access::on(stream) }
    }

    pub fn read(&mut self, memory: &Memory) -> Result<Address> {
        let mut uses = lock(&memory.uses);
        match uses.users.iter_mut().find(|user| Arc::ptr_eq(&user.stream, self.stream)) {
            Some(user) => user.end.clone_from(&self.end),
            None => {
                uses.writer.iter().try_for_each(|(writer, _)| self.follow(writer))?;
                uses.users.push(self.this_use());
            }
        }
        Ok(memory.address)
    }

    pub fn write(&mut self, memory: &Memory) -> Result<Address> {
        let mut uses = lock(&memory.uses);
        uses.users.iter().try_for_each(|user| self.follow(user))?;
        uses.users.clear();
        uses.users.push(self.this_use());
        uses.writer = Some((self.this_use(), thread::current().id()));
        Ok(memory.address)
    }

    /// Says that the operation has been queued. Leaving this out costs overlap, and never order.
    pub fn finish(self) -> Result<()> {
        if let Some(end) = &self.end {
            let _ = end.set(self.stream.mark(false)?);
        }
        Ok(())
    }

    fn this_use(&self) -> Use {
        Use { stream: self.stream.clone(), end: self.end.clone() }
    }

    fn follow(&mut self, leader: &Use) -> Result<()> {
        if self.leaders.iter().chain([self.stream]).any(|known| Arc::ptr_eq(known, &leader.stream)) {
            return Ok(());
        }
        self.end.get_or_insert_default();
        match leader.end() {
            Some(end) => self.stream.follow_mark(end),
            None => self.stream.follow(&leader.stream).map(|()| self.leaders.push(leader.stream.clone())),
        }
    }
}

impl Memory {
    /// `bytes` of the device's own memory, with any contents.
    pub fn new(context: &'static Context, bytes: usize) -> Result<Arc<Memory>> {
        let bytes = bytes.max(1);
        let address = context.driver.allocate(bytes)?;
        // SAFETY: the driver allocated it with this size, and an owner is dropped when the work that used it is done.
        let owner = on_drop(move || unsafe { context.driver.free(address, bytes) });
        Ok(Memory::owned_by(context, Space::Device, address, bytes, owner))
    }

    /// The bytes that `owner` keeps alive.
    pub fn owned_by(
        context: &'static Context,
        space: Space,
        address: Address,
        bytes: usize,
        owner: Owner,
    ) -> Arc<Memory> {
        Arc::new(Memory { context, space, address, bytes, uses: Mutex::default(), owner: Some(owner) })
    }

    /// Waits until no stream is using it.
    pub fn into_owner(mut self) -> Option<Owner> {
        self.owner.take()
    }

    pub fn context(&self) -> &'static Context {
        self.context
    }

    pub fn space(&self) -> Space {
        self.space
    }

    /// Where it starts, for a use that needs no [`Access`]: all on one stream, or only reads after [`Memory::settle`].
    pub fn address(&self) -> Address {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Overwrites its start with `bytes`, and waits for that.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() <= self.bytes);
        let stream = self.context.stream()?;
        let to = Access::on(&stream).write(self)?;
        // SAFETY: the range is within this allocation, and the stream is behind its other users.
        unsafe { self.context.driver.write(stream.raw(), to, bytes)? };
        self.forget_uses();
        Ok(())
    }

    /// Says that the last write is done, and with it every use.
    pub fn forget_uses(&self) {
        *lock(&self.uses) = Uses::default();
    }

    /// Waits for the last write, and reports a fault in the work of the thread that queued it.
    pub fn settle(&self) -> Result<()> {
        // A forked child does not inherit pinned memory either.
        self.context.driver.check_process()?;
        let Some((writer, thread)) = lock(&self.uses).writer.clone() else { return Ok(()) };
        writer.wait()?;
        writer.stream.context().report_faults(thread)
    }

    /// Waits until the host may read it, and if `exclusively` write it.
    pub fn reach(&self, exclusively: bool) -> Result<()> {
        self.settle()?;
        if exclusively {
            let users = lock(&self.uses).users.clone();
            users.iter().try_for_each(Use::wait)?;
            self.forget_uses();
        }
        Ok(())
    }

    /// Copies its start to `bytes`, once it has settled.
    pub fn read(&self, bytes: &mut [u8]) -> Result<()> {
        assert!(bytes.len() <= self.bytes);
        self.settle()?;
        // SAFETY: the range is within this allocation, and no write to it is pending.
        unsafe { self.context.driver.read(self.context.stream()?.raw(), self.address, bytes) }
    }

    /// Queues a copy of the first `bytes` of `source`, another allocation on the same device.
    pub fn copy_from(&self, source: &Memory, bytes: usize) -> Result<()> {
        assert!(bytes <= self.bytes.min(source.bytes) && self.context == source.context);
        let stream = self.context.stream()?;
        let mut access = Access::on(&stream);
        let copy = Operation::Copy { from: access.read(source)?, to: access.write(self)?, bytes };
        // SAFETY: both ranges are within their allocations, and the stream is behind their other users.
        unsafe { self.context.driver.issue(stream.raw(), &copy)? };
        access.finish()
    }

    /// Queues setting every byte.
    pub fn fill(&self, byte: u8) -> Result<()> {
        let stream = self.context.stream()?;
        let fill = Operation::Fill { to: Access::on(&stream).write(self)?, byte, bytes: self.bytes };
        // SAFETY: the range is this allocation, and the stream is behind its other users.
        unsafe { self.context.driver.issue(stream.raw(), &fill) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.context.drain();
        // Another device's stream may be copying it. One that fails here has stopped for good.
        let uses = std::mem::take(&mut *lock(&self.uses));
        uses.users.iter().filter(|user| user.stream.context() != self.context).for_each(|user| drop(user.wait()));
    }
}
