//! Anonymous memory. Addresses cost nothing until they are written, and read as zero until then.

use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};

pub const HUGE_PAGE_BYTES: usize = 2 << 20;
/// A multiple of the base page size on every system that we run on.
const SMALL_UNIT_BYTES: usize = 64 << 10;

pub struct Mapping {
    map: ManuallyDrop<MmapRaw>,
    /// From the start of `map` to the first aligned address.
    padding: usize,
    length: usize,
    unit: usize,
    /// Set where forked children do not inherit the memory.
    only_in_process: Option<u32>,
}

impl Mapping {
    /// Reserves at least `bytes` of addresses, on huge pages if they fill one.
    pub fn new(bytes: usize) -> io::Result<Self> {
        let unit = if bytes >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { SMALL_UNIT_BYTES };
        let length = bytes.next_multiple_of(unit);
        let map =
            MmapRaw::from(MmapOptions::new().len(length + unit).no_reserve_swap().map_anon()?);
        #[cfg(target_os = "linux")]
        if unit == HUGE_PAGE_BYTES {
            // Only a hint: a kernel without huge pages refuses it.
            let _ = map.advise(memmap2::Advice::HugePage);
        }
        let padding = map.as_ptr().addr().next_multiple_of(unit) - map.as_ptr().addr();
        Ok(Self { map: ManuallyDrop::new(map), padding, length, unit, only_in_process: None })
    }

    /// Hides the memory from forked children. While one lives, such as a data loader's worker,
    /// each write would otherwise copy a page and split the huge page around it.
    pub fn hidden_from_forks(mut self) -> Self {
        #[cfg(target_os = "linux")]
        if self.map.advise(memmap2::Advice::DontFork).is_ok() {
            self.only_in_process = Some(std::process::id());
        }
        self
    }

    /// False in a forked child, where these addresses may since have been put to another use.
    pub fn is_mapped(&self) -> bool {
        self.only_in_process.is_none_or(|process| process == std::process::id())
    }

    pub fn start(&self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.padding)
    }

    pub fn len(&self) -> usize {
        self.length
    }

    /// Faults pages in ahead of a write, in one system call. It changes no byte.
    pub fn populate(&self, bytes: Range<usize>) {
        #[cfg(target_os = "linux")]
        {
            // Only a hint: kernels before 5.14 refuse it, and the write faults them in instead.
            let advice = memmap2::Advice::PopulateWrite;
            let _ = self.map.advise_range(advice, self.padding + bytes.start, bytes.len());
        }
    }

    /// Gives back the pages that lie wholly within `bytes`. Part of a huge page would free nothing.
    ///
    /// # Safety
    /// Nothing may rely on those bytes, and the mapping must be [mapped](Self::is_mapped).
    pub unsafe fn release(&self, bytes: Range<usize>) {
        let start = bytes.start.next_multiple_of(self.unit);
        let end = bytes.end.min(self.length) / self.unit * self.unit;
        if start < end {
            let (advice, offset) = (UncheckedAdvice::DontNeed, self.padding + start);
            // SAFETY: the caller's promise. A refusal, as for locked memory, only costs memory.
            let _ = unsafe { self.map.unchecked_advise_range(advice, offset, end - start) };
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.is_mapped() {
            // SAFETY: `map` is not used again.
            unsafe { ManuallyDrop::drop(&mut self.map) }
        }
    }
}
