//! Bytes lent to code outside Rust: a transport, or a user's tensor.

use std::any::Any;
use std::sync::Arc;

/// A range of memory that stays valid for as long as the span lives.
///
/// A transport that timed out may still write to it later, so it must own its memory, not borrow.
#[derive(Clone)]
pub struct Span {
    start: *mut u8,
    bytes: usize,
    _owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: a span only carries an address, and its owner is `Send` and `Sync`.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

impl Span {
    /// `owner` must keep the bytes valid. Whoever follows the pointer relies on that.
    pub(crate) fn new(start: *mut u8, bytes: usize, owner: Arc<dyn Any + Send + Sync>) -> Self {
        Self { start, bytes, _owner: owner }
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}
