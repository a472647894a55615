//! Scratch buffers that are reused from step to step, because a fresh page is slow.

use std::alloc::{Layout, handle_alloc_error};
use std::io;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bytemuck::Pod;

use super::mapping::{HUGE_PAGE_BYTES, Mapping};
use super::span::Span;

/// A buffer that no step has wanted for this long goes back to the system.
const IDLE_LIFETIME: Duration = Duration::from_secs(20);

#[repr(align(64))]
#[derive(Clone, Copy)]
struct CacheLine(#[expect(dead_code, reason = "reached through a pointer")] [u8; 64]);

/// Initialised memory whose size is a power of two.
struct Block {
    start: *mut u8,
    size_class: usize,
    _memory: Box<dyn Send + Sync>,
}

// SAFETY: a block owns what `start` points to, and never reads or writes it.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    /// From `mapped_from` bytes on, it bypasses the allocator, which may keep what is freed.
    fn new(size_class: usize, mapped_from: usize) -> io::Result<Self> {
        let bytes = 1 << size_class;
        if bytes >= mapped_from {
            let mapping = Mapping::new(bytes)?;
            return Ok(Self { start: mapping.start(), size_class, _memory: Box::new(mapping) });
        }
        let mut lines = Vec::new();
        lines.try_reserve_exact(bytes / size_of::<CacheLine>())?;
        lines.resize(bytes / size_of::<CacheLine>(), CacheLine([0; 64]));
        Ok(Self { start: lines.as_mut_ptr().cast(), size_class, _memory: Box::new(lines) })
    }
}

struct Shelves {
    /// For each size class, free blocks with the `era` in which they came back, oldest first.
    free: [Vec<(u64, Arc<Block>)>; 64],
    era: u64,
    era_began: Option<Instant>,
}

static SHELVES: Mutex<Shelves> =
    Mutex::new(Shelves { free: [const { Vec::new() }; 64], era: 0, era_began: None });

/// A fork can leave the lock held for ever, so give up after a while and do without the shelves.
fn shelves() -> Option<MutexGuard<'static, Shelves>> {
    (0..1000).find_map(|_| SHELVES.try_lock().inspect_err(|_| std::hint::spin_loop()).ok())
}

/// Gives back the buffers that have lain idle, so that one huge batch is not paid for for ever.
pub fn release_idle_buffers() {
    let Some(mut shelves) = shelves() else { return };
    if shelves.era_began.is_some_and(|began| began.elapsed() < IDLE_LIFETIME) {
        return;
    }
    let era = shelves.era;
    for shelf in &mut shelves.free {
        shelf.retain(|(returned, _)| *returned == era);
    }
    (shelves.era, shelves.era_began) = (era + 1, Some(Instant::now()));
}

/// A slice aligned to a cache line. It starts with whatever its last user left in it.
pub struct Buffer<T> {
    block: ManuallyDrop<Arc<Block>>,
    len: usize,
    reusable: bool,
    _values: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    /// Like a `Vec`, it aborts if the system has no memory.
    pub fn new(len: usize) -> Self {
        let size_class = Self::size_class(len);
        // The next class serves too, so that a size that hovers at a power of two needs one block.
        let reused = shelves().and_then(|mut shelves| {
            shelves.free[size_class..].iter_mut().take(2).find_map(|shelf| shelf.pop())
        });
        let block = reused.map(|(_, block)| block).unwrap_or_else(|| {
            match Block::new(size_class, HUGE_PAGE_BYTES) {
                Ok(block) => Arc::new(block),
                Err(_) => handle_alloc_error(Layout::array::<T>(len).unwrap_or(Layout::new::<T>())),
            }
        });
        Self { block: ManuallyDrop::new(block), len, reusable: true, _values: PhantomData }
    }

    /// A buffer for rare work, which goes back to the system when it is dropped.
    pub fn single_use(len: usize) -> io::Result<Self> {
        let block = ManuallyDrop::new(Arc::new(Block::new(Self::size_class(len), 64 << 10)?));
        Ok(Self { block, len, reusable: false, _values: PhantomData })
    }

    /// The first `len` of `values`, or all if there are fewer.
    pub fn collect(len: usize, values: impl IntoIterator<Item = T>) -> Self {
        let mut buffer = Self::new(len);
        let filled = buffer.iter_mut().zip(values).map(|(slot, value)| *slot = value).count();
        buffer.truncate(filled);
        buffer
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Lends the first `len` values. Leave them alone until the borrower is done.
    pub fn lend(&mut self, len: usize) -> Span {
        Span::new(self.block.start, size_of_val(&self[..len]), Arc::clone(&self.block) as _)
    }

    /// Gives the buffer away. It is reused once the last clone of the span is dropped.
    pub fn into_span(self) -> Span
    where
        T: Send + Sync,
    {
        Span::new(self.block.start, size_of_val(&self[..]), Arc::new(self))
    }

    fn size_class(len: usize) -> usize {
        (len * size_of::<T>()).max(size_of::<CacheLine>()).next_power_of_two().ilog2() as usize
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the block is aligned, initialised and large enough, and any bits are a `Pod`.
        unsafe { std::slice::from_raw_parts(self.block.start.cast(), self.len) }
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and a block belongs to one buffer at a time.
        unsafe { std::slice::from_raw_parts_mut(self.block.start.cast(), self.len) }
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        // SAFETY: `self.block` is not used again.
        let block = unsafe { ManuallyDrop::take(&mut self.block) };
        // A block that is still lent, as to a transport that timed out, must never be reused.
        if self.reusable
            && Arc::strong_count(&block) == 1
            && let Some(mut shelves) = shelves()
        {
            let era = shelves.era;
            shelves.free[block.size_class].push((era, block));
        }
    }
}
