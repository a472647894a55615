//! All threading. Work is cut into tasks that share no output, so results never depend on how
//! many threads take them.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

/// Below this many bytes of work, waking a thread costs more than it saves.
const MIN_SHARED_BYTES: usize = 256 << 10;

static THREADS: AtomicUsize = AtomicUsize::new(1);
/// The helpers of the calling thread, and the process that started them.
static HELPERS: Mutex<Option<(u32, Arc<ThreadPool>)>> = Mutex::new(None);

/// Sets how many threads work on a call, the caller's included.
pub fn set_threads(count: usize) {
    THREADS.store(count.max(1), Ordering::Relaxed);
}

/// Runs `work` on every task. `bytes` is about how much memory all of them touch.
pub fn for_each<T>(
    tasks: impl IntoIterator<Item = T, IntoIter: Send>,
    bytes: usize,
    work: impl Fn(T) + Sync,
) {
    let wanted = (THREADS.load(Ordering::Relaxed) - 1).min(bytes / MIN_SHARED_BYTES);
    let Some(pool) = (wanted > 0).then(helpers).flatten() else {
        return tasks.into_iter().for_each(work);
    };
    let queue = Mutex::new(tasks.into_iter());
    let next = || queue.lock().ok()?.next();
    let drain = || std::iter::from_fn(next).for_each(&work);
    pool.in_place_scope(|scope| {
        for _ in 0..wanted {
            scope.spawn(|_| drain());
        }
        drain();
    });
}

/// `None` where the system will start no thread: the caller then works alone.
fn helpers() -> Option<Arc<ThreadPool>> {
    let count = THREADS.load(Ordering::Relaxed).max(2) - 1;
    // A fork can leave the lock held for ever, so never wait for it.
    let mut slot = HELPERS.try_lock().ok()?;
    let process = std::process::id();
    if slot.as_ref().is_some_and(|(owner, _)| *owner != process) {
        // A forked child has none of its parent's threads, and must not signal them.
        std::mem::forget(slot.take());
    }
    if slot.as_ref().is_none_or(|(_, pool)| pool.current_num_threads() != count) {
        let builder = ThreadPoolBuilder::new().num_threads(count);
        let pool = builder.thread_name(|index| format!("shardwright-{index}")).build().ok()?;
        *slot = Some((process, Arc::new(pool)));
    }
    slot.as_ref().map(|(_, pool)| pool.clone())
}
