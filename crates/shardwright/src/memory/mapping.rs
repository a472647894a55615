//! Anonymous memory, or a file's. Addresses cost nothing until they are written.

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;

use memmap2::{MmapOptions, MmapRaw};

use crate::ranges::steps;

pub const HUGE_PAGE_BYTES: usize = 2 << 20;
/// Linux cuts a longer request short, on a disk with its default read-ahead.
const READ_AHEAD_BYTES: usize = 128 << 10;

pub struct Mapping {
    map: ManuallyDrop<MmapRaw>,
    /// From the start of `map` to the first aligned address.
    padding: usize,
    length: usize,
    has_huge_pages: bool,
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

pub fn page_bytes() -> usize {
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
        let (map, has_huge_pages) = (ManuallyDrop::new(map), length >= HUGE_PAGE_BYTES);
        let mapping = Self { map, padding, length, has_huge_pages, only_in_process: None };
        if mapping.has_huge_pages() {
            mapping.hint(Hint::HugePages, 0..length);
        }
        Ok(mapping)
    }

    /// Whole pages of a file, which need not be that long yet. A fault reads only its own page, and
    /// pages stay small, since a write to one row sends all of its page to the disk.
    pub(super) fn of_file(file: &File, start: usize, length: usize) -> io::Result<Self> {
        let map = MmapOptions::new().offset(start as u64).len(length).map_raw(file)?;
        map.advise(memmap2::Advice::Random)?;
        let (map, only_in_process) = (ManuallyDrop::new(map), Some(std::process::id()));
        let mapping = Self { map, padding: 0, length, has_huge_pages: false, only_in_process };
        mapping.hint(Hint::SmallPages, 0..length);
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
        self.has_huge_pages
    }

    /// Whether the page at `start` can be read without waiting for a disk.
    pub fn is_resident(&self, start: usize) -> bool {
        assert!(start < self.length);
        let mut flags = 0;
        // SAFETY: it asks about one page of the mapping, and writes one byte.
        unsafe { libc::mincore(self.start().add(start).cast(), 1, &raw mut flags) };
        flags & 1 == 1
    }

    /// Starts reading a file's pages, and does not wait for them.
    pub fn read_ahead(&self, bytes: Range<usize>) {
        for part in steps(bytes.start / page_bytes() * page_bytes()..bytes.end, READ_AHEAD_BYTES) {
            // SAFETY: it changes no byte.
            unsafe { self.advise(libc::MADV_WILLNEED, part) };
        }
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
