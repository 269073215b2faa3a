//! The operations by which external memory passes to CUDA and back.

use smallvec::SmallVec;

use super::memory::{ExternalMemory, PlaneBuffers};
use super::semaphore::ExternalSemaphore;
use crate::base::call::Call;
use crate::base::error::{Error, Result};
use crate::objects::stream::Stream;
use crate::objects::usage::Use;
use crate::operations::request::Request;
use crate::operations::submit::Submission;
use crate::schedule::external_waits::NewExternalWait;

impl Stream {
    /// Takes `memories` over from the API that allocated them, such as Vulkan, so that CUDA can use
    /// them. Does not block.
    ///
    /// If `wait` gives a semaphore, this stream first waits for that semaphore. For a timeline
    /// semaphore, the `u64` is the value to wait for. A binary semaphore ignores the value. All
    /// later work on the buffers of `memories`, on any stream, starts after that wait. `memories`
    /// may be empty, to make only this stream wait.
    ///
    /// An acquire cannot be captured in a graph, but you can replay a graph between an acquire and
    /// a [`release`](Self::release).
    ///
    /// If the semaphore is never signalled, the later work never starts. Even then, waits with a
    /// timeout still end, dropping curail's objects does not hang, and the process can exit.
    ///
    /// Binary semaphores have two rules. Submit the other API's signal before this call, and use
    /// separate semaphores for acquiring and for releasing.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if one of the memories is acquired
    /// already. A call that fails acquires none of the memories.
    #[track_caller]
    pub fn acquire(
        &self,
        memories: &[&ExternalMemory],
        wait: Option<(&ExternalSemaphore, u64)>,
    ) -> Result<()> {
        self.call(Call::new("acquire external memory"), |call| {
            let planes = self.planes_of(memories, wait)?;
            let uses = uses_of(&planes, wait.map(|(semaphore, _)| semaphore.use_to_wait()));
            self.submit(request_for(call, memories, &uses), |on| {
                // Any earlier, this would keep out the free that ends a deleted tensor's hold on the memory.
                let wait = wait.map(|wait| (wait, NewExternalWait::begin()));
                memories.iter().try_for_each(|memory| memory.check_turn(false))?;
                for (taken, memory) in memories.iter().enumerate() {
                    memory.take(on).inspect_err(|_| drop(give_back(on, &memories[..taken])))?;
                }
                if let Some(((semaphore, value), new_wait)) = &wait {
                    semaphore
                        .queue_wait(on, *value)
                        .inspect_err(|_| drop(give_back(on, memories)))?;
                    new_wait.note(&on.fence());
                }
                Ok(())
            })
        })
    }

    /// Gives `memories` back to the API that allocated them, after all the work that has been
    /// queued on their buffers, on any stream. Does not block.
    ///
    /// If `signal` gives a semaphore, this stream then signals that semaphore. For a timeline
    /// semaphore, the `u64` is the value to signal. A binary semaphore ignores the value.
    /// `memories` may be empty, to signal after this stream's work only.
    ///
    /// A release cannot be captured in a graph.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if one of the memories is not
    /// acquired, or if the value for a timeline semaphore is not greater than the last value that
    /// was signalled through this semaphore.
    #[track_caller]
    pub fn release(
        &self,
        memories: &[&ExternalMemory],
        signal: Option<(&ExternalSemaphore, u64)>,
    ) -> Result<()> {
        self.call(Call::new("release external memory"), |call| {
            let planes = self.planes_of(memories, signal)?;
            let uses = uses_of(&planes, signal.map(|(semaphore, _)| Use::write(&semaphore.order)));
            let released = self.submit_for_fence(request_for(call, memories, &uses), |on| {
                memories.iter().try_for_each(|memory| memory.check_turn(true))?;
                signal.map_or(Ok(()), |(semaphore, value)| semaphore.check_signal(value))?;
                give_back(on, memories)?;
                signal.map_or(Ok(()), |(semaphore, value)| semaphore.queue_signal(on, value))
            })?;
            // WDDM holds work back until it is queried, and the other API may wait for this without calling
            // CUDA. If the work has failed, the next wait reports that.
            drop(released.poll());
            Ok(())
        })
    }

    /// The planes of all the memories. Fails if anything is of another context, or is given twice.
    fn planes_of(
        &self,
        memories: &[&ExternalMemory],
        semaphore: Option<(&ExternalSemaphore, u64)>,
    ) -> Result<PlaneBuffers> {
        if let Some((semaphore, _)) = semaphore {
            self.core().accept("the semaphore", semaphore.order.context().core())?;
        }
        let mut sorted =
            SmallVec::<[_; 8]>::from_iter(memories.iter().map(|&it| std::ptr::from_ref(it)));
        sorted.sort_unstable();
        if sorted.windows(2).any(|pair| pair[0] == pair[1]) {
            return Err(Error::invalid("the list has the same memory twice"));
        }
        let mut planes = PlaneBuffers::new();
        for memory in memories {
            self.core().accept("the memory", memory.context.core())?;
            planes.extend(memory.planes.lock().iter().cloned());
        }
        Ok(planes)
    }
}

fn uses_of<'a>(planes: &'a PlaneBuffers, semaphore: Option<Use<'a>>) -> SmallVec<[Use<'a>; 4]> {
    planes.iter().map(Use::write).chain(semaphore).collect()
}

/// A call with no memory is about the stream's own work, so on an out-of-order stream it is a barrier.
fn request_for<'a>(call: Call, memories: &[&ExternalMemory], uses: &'a [Use<'a>]) -> Request<'a> {
    Request { has_undeclared_memory: memories.is_empty(), ..call.to_hand_over(uses) }
}

/// Only an unmap can fail, so OpenGL's memory goes first. If its context is not current, nothing changes.
fn give_back(on: &Submission, memories: &[&ExternalMemory]) -> Result<()> {
    let of_kind = |is_gl| memories.iter().filter(move |memory| memory.gl.is_some() == is_gl);
    of_kind(true).chain(of_kind(false)).try_for_each(|memory| memory.give_back(on))
}
