//! A device that runs plans: its driver, the streams of the threads that use it, and its loaded kernels.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, Weak};
use std::thread::ThreadId;

use super::driver::Driver;
use super::function::{Adopted, Loaded};
use super::interrupt::Interruptions;
use super::queue::Queue;
use super::texture::Scratch;
use crate::sync::lock;
use crate::{Result, Target};

pub(crate) struct Context {
    pub driver: Box<dyn Driver>,
    pub target: Target,
    pub(super) interruptions: Interruptions,
    pub(super) loaded: Loaded,
    pub(super) adopted: Mutex<Vec<Weak<Adopted>>>,
    pub(super) scratch: Scratch,
    /// By the [`Seat`] of the thread, or the user's stream, that it belongs to.
    streams: Mutex<Vec<Option<Arc<Queue>>>>,
}

impl Context {
    pub fn new(driver: impl Driver + 'static, target: Target) -> Context {
        Context {
            driver: Box::new(driver),
            target,
            interruptions: Interruptions::default(),
            loaded: Loaded::default(),
            adopted: Mutex::default(),
            scratch: Scratch::default(),
            streams: Mutex::default(),
        }
    }

    /// The stream that the calling thread has [`entered`], or else its own.
    pub fn stream(&'static self) -> Result<Arc<Queue>> {
        self.driver.check_process()?;
        let innermost =
            |entered: &RefCell<Vec<Arc<Queue>>>| entered.borrow().iter().rfind(|it| it.context() == self).cloned();
        match ENTERED.try_with(innermost) {
            Ok(Some(stream)) => Ok(stream),
            // A thread that is already destroying its locals borrows another's stream, which is slower but no less right.
            _ => self.stream_at(SEAT.try_with(|seat| seat.0).unwrap_or(0)),
        }
    }

    pub(super) fn stream_at(&'static self, seat: usize) -> Result<Arc<Queue>> {
        self.driver.check_process()?;
        let mut streams = lock(&self.streams);
        if streams.len() <= seat {
            streams.resize(seat + 1, None);
        }
        match &mut streams[seat] {
            Some(stream) => Ok(stream.clone()),
            vacant => Ok(vacant.insert(Queue::new(self)?).clone()),
        }
    }

    fn streams(&self) -> Result<Vec<Arc<Queue>>> {
        self.driver.check_process()?;
        Ok(lock(&self.streams).iter().flatten().cloned().collect())
    }

    /// Waits for every stream, and reports a fault.
    ///
    /// Streams are waited for one by one because `cuCtxSynchronize` would break a capture on another thread.
    pub fn wait(&self) -> Result<()> {
        let outcomes: Vec<_> = self.streams()?.iter().map(|stream| stream.wait(None)).collect();
        outcomes.into_iter().collect()
    }

    /// Reports a fault in the work that `thread` queued, on whichever stream. It waits only for work that can fault.
    pub(super) fn report_faults(&self, thread: ThreadId) -> Result<()> {
        let mut streams = self.streams()?.into_iter().filter(|stream| stream.may_have_fault(thread));
        streams.try_for_each(|stream| stream.wait(Some(thread)))
    }

    /// Waits until nothing queued so far can touch memory or code that is about to be freed.
    pub(super) fn drain(&self) {
        for stream in self.streams().unwrap_or_default() {
            // A stream that fails here has stopped for good, and says so again at its next wait.
            let _ = stream.synchronize();
        }
    }
}

impl PartialEq for Context {
    fn eq(&self, other: &Context) -> bool {
        std::ptr::eq(self, other)
    }
}

/// Does `work` with `stream` as the calling thread's on its device.
pub(super) fn entered<R>(stream: &Arc<Queue>, work: impl FnOnce() -> R) -> R {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            let _ = ENTERED.try_with(|entered| entered.borrow_mut().pop());
        }
    }
    let _leave = ENTERED.try_with(|entered| entered.borrow_mut().push(stream.clone())).map(|()| Leave);
    work()
}

/// A small number that no other living thread or stream of the user's has. Since it is handed on, streams and arenas are
/// only ever as many as were in use at once.
pub(super) struct Seat(pub usize);

static TAKEN: Mutex<Vec<bool>> = Mutex::new(Vec::new());

thread_local! {
    static SEAT: Seat = Seat::take();
    static ENTERED: RefCell<Vec<Arc<Queue>>> = const { RefCell::new(Vec::new()) };
}

impl Seat {
    pub fn take() -> Seat {
        let mut taken = lock(&TAKEN);
        let seat = taken.iter().position(|taken| !taken).unwrap_or(taken.len());
        if seat == taken.len() {
            taken.push(false);
        }
        taken[seat] = true;
        Seat(seat)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        lock(&TAKEN)[self.0] = false;
    }
}
