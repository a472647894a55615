//! Anonymous memory. Addresses cost nothing until they are written, and read as zero until then.

use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;

use memmap2::{MmapOptions, MmapRaw};

pub const HUGE_PAGE_BYTES: usize = 2 << 20;

pub struct Mapping {
    map: ManuallyDrop<MmapRaw>,
    /// From the start of `map` to the first aligned address.
    padding: usize,
    length: usize,
    /// Set where forked children do not inherit the memory.
    only_in_process: Option<u32>,
}

/// What `madvise` can be told without changing a byte. Only Linux takes any of it.
#[derive(Clone, Copy)]
enum Hint {
    HugePages,
    SmallPages,
    /// Given for part of a huge page, it splits the page.
    Cold,
    Collapse,
    Populate,
    HideFromForks,
    ShowToForks,
}

fn page_bytes() -> usize {
    // SAFETY: it only reads a constant of the system.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

impl Mapping {
    /// Reserves at least `bytes` of addresses, on huge pages if they fill one.
    pub fn new(bytes: usize) -> io::Result<Self> {
        let unit = if bytes >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { page_bytes() };
        let length = bytes.next_multiple_of(unit);
        let map =
            MmapRaw::from(MmapOptions::new().len(length + unit).no_reserve_swap().map_anon()?);
        let padding = map.as_ptr().addr().next_multiple_of(unit) - map.as_ptr().addr();
        let mapping = Self { map: ManuallyDrop::new(map), padding, length, only_in_process: None };
        if mapping.has_huge_pages() {
            mapping.hint(Hint::HugePages, 0..length);
        }
        Ok(mapping)
    }

    /// Hides the memory from forked children. While one lives, such as a data loader's worker,
    /// each write would otherwise copy a page and split the huge page around it.
    pub fn hidden_from_forks(mut self) -> Self {
        if self.hint(Hint::HideFromForks, 0..self.length) {
            self.only_in_process = Some(std::process::id());
        }
        self
    }

    /// Suspends or restores [`hidden_from_forks`](Self::hidden_from_forks), for later children.
    pub fn show_to_forks(&self, shown: bool) {
        self.hint(if shown { Hint::ShowToForks } else { Hint::HideFromForks }, 0..self.length);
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

    pub fn has_huge_pages(&self) -> bool {
        self.length >= HUGE_PAGE_BYTES
    }

    /// Faults pages in ahead of a write, in one system call.
    pub fn populate(&self, bytes: Range<usize>) {
        self.hint(Hint::Populate, bytes.start / page_bytes() * page_bytes()..bytes.end);
    }

    /// Puts the huge page at `start` on small pages, so that part of it can be taken or given back.
    pub fn split_huge_page(&self, start: usize) {
        self.hint(Hint::SmallPages, start..start + HUGE_PAGE_BYTES);
        self.hint(Hint::Cold, start..start + page_bytes());
    }

    /// Undoes [`split_huge_page`](Self::split_huge_page): at once if it is `in_use`.
    pub fn join_huge_page(&self, start: usize, in_use: bool) {
        self.hint(Hint::HugePages, start..start + HUGE_PAGE_BYTES);
        if in_use {
            self.hint(Hint::Collapse, start..start + HUGE_PAGE_BYTES);
        }
    }

    /// Gives back the pages that lie wholly within `bytes`. Part of a huge page frees nothing.
    ///
    /// # Safety
    /// Nothing may rely on those bytes, and the mapping must be [mapped](Self::is_mapped).
    pub unsafe fn release(&self, bytes: Range<usize>) {
        let page = page_bytes();
        // SAFETY: the caller's promise. A refusal, as for locked memory, only costs memory.
        unsafe {
            self.advise(
                libc::MADV_DONTNEED,
                bytes.start.next_multiple_of(page)..bytes.end / page * page,
            )
        };
    }

    /// Whether the kernel took it. An old one refuses some, which costs only speed or memory.
    fn hint(&self, hint: Hint, bytes: Range<usize>) -> bool {
        // Linux's numbers, since not every C library names them all.
        let advice = match hint {
            Hint::HideFromForks => 10,
            Hint::ShowToForks => 11,
            Hint::HugePages => 14,
            Hint::SmallPages => 15,
            Hint::Cold => 20,
            Hint::Populate => 23,
            Hint::Collapse => 25,
        };
        // SAFETY: none of these changes a byte in this process.
        cfg!(target_os = "linux") && unsafe { self.advise(advice, bytes) }
    }

    unsafe fn advise(&self, advice: libc::c_int, bytes: Range<usize>) -> bool {
        assert!(bytes.end <= self.length);
        let start = self.start().wrapping_add(bytes.start).cast();
        // SAFETY: the range is ours, and the caller answers for the advice.
        !bytes.is_empty() && unsafe { libc::madvise(start, bytes.len(), advice) } == 0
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
