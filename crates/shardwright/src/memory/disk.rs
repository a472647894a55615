//! Disk space behind mappings. The files have no names, so jobs that share a folder never meet,
//! and the system takes the space back however a job ends.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::allowance::{Allowance, host_id};
use super::mapping::{Mapping, page_bytes};
use crate::ranges::steps;

/// Extents share a file up to here, since a process may have only about 1,000 open. Most of a file
/// is holes, and ext4 allows it 16 TiB.
const SHARED_FILE_BYTES: usize = 1 << 40;

pub struct Folder {
    path: PathBuf,
    newest: Mutex<Weak<SharedFile>>,
}

struct SharedFile {
    file: File,
    /// From each extent's start to its end.
    extents: Mutex<BTreeMap<usize, usize>>,
    /// A forked child has the file too, and must leave its parent's rows alone.
    process: u32,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Folder {
    /// Fails unless a file can be made there.
    pub fn open(path: &Path) -> io::Result<Self> {
        fs::metadata(path)?;
        tempfile::tempfile_in(path)?;
        Ok(Self { path: path.to_owned(), newest: Mutex::default() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The space on its file system, if that says.
    pub fn allowance(&self) -> Option<Allowance> {
        let path = CString::new(self.path.as_os_str().as_bytes()).ok()?;
        // SAFETY: the struct is all integers, and the call only fills it in.
        let status = unsafe {
            let mut status: libc::statvfs = std::mem::zeroed();
            (libc::statvfs(path.as_ptr(), &raw mut status) == 0).then_some(status)?
        };
        let id = host_id(Path::new("/")) ^ fs::metadata(&self.path).ok()?.dev();
        let free_bytes = (status.f_bavail as usize).saturating_mul(status.f_frsize as usize);
        (status.f_blocks > 0).then_some(Allowance { id, name: "ssd_dir", free_bytes })
    }

    /// Places for `bytes` in some file, which take no space yet.
    pub fn extent(&self, bytes: usize) -> io::Result<Extent> {
        let length = bytes.next_multiple_of(page_bytes());
        let end = |file: &SharedFile| lock(&file.extents).last_key_value().map_or(0, |(_, e)| *e);
        let mut newest = lock(&self.newest);
        let shared = match newest.upgrade() {
            Some(shared) if end(&shared) + length <= SHARED_FILE_BYTES => shared,
            _ => Arc::new(SharedFile {
                file: tempfile::tempfile_in(&self.path)?,
                extents: Mutex::default(),
                process: std::process::id(),
            }),
        };
        *newest = Arc::downgrade(&shared);
        let start = end(&shared);
        lock(&shared.extents).insert(start, start + length);
        Ok(Extent { shared, start, length })
    }
}

/// A range of a file. Its methods take whole pages, counted in bytes from its own start.
pub struct Extent {
    shared: Arc<SharedFile>,
    start: usize,
    length: usize,
}

enum Space {
    Take,
    GiveBack,
}

impl Extent {
    /// Only [reserved](Self::reserve) bytes of it may be touched.
    pub fn map(&self) -> io::Result<Mapping> {
        Mapping::of_file(&self.shared.file, self.start, self.length)
    }

    /// Takes space for bytes that have none. A write through a mapping that found the disk full
    /// would be a SIGBUS. After a failure, some of them may have space.
    pub fn reserve(&self, bytes: Range<usize>) -> io::Result<()> {
        match self.change(Space::Take, bytes.clone()) {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => self.write_zeros(bytes),
            outcome => outcome,
        }
    }

    /// A file system that cannot punch holes keeps the space until the file is closed.
    pub fn release(&self, bytes: Range<usize>) {
        drop(self.change(Space::GiveBack, bytes));
    }

    fn write_zeros(&self, bytes: Range<usize>) -> io::Result<()> {
        let (file, zeros) = (&self.shared.file, vec![0; bytes.len().min(1 << 20)]);
        for part in steps(bytes, zeros.len()) {
            file.write_all_at(&zeros[..part.len()], (self.start + part.start) as u64)?;
        }
        // Some find out only now that they are full.
        file.sync_data()
    }

    #[cfg(target_os = "linux")]
    fn change(&self, space: Space, bytes: Range<usize>) -> io::Result<()> {
        let mode = match space {
            Space::Take => 0,
            Space::GiveBack => libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE,
        };
        let file = std::os::fd::AsRawFd::as_raw_fd(&self.shared.file);
        let (start, length) = ((self.start + bytes.start) as i64, bytes.len() as i64);
        // SAFETY: the file is open, and the call takes no pointer.
        while unsafe { libc::fallocate(file, mode, start, length) } != 0 {
            let error = io::Error::last_os_error();
            match error.raw_os_error() {
                Some(libc::EINTR) => {}
                Some(libc::EOPNOTSUPP) => return Err(io::ErrorKind::Unsupported.into()),
                _ => return Err(error),
            }
        }
        Ok(())
    }

    #[cfg(not(target_os = "linux"))]
    fn change(&self, _: Space, _: Range<usize>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        if self.shared.process == std::process::id() {
            self.release(0..self.length);
            lock(&self.shared.extents).remove(&self.start);
        }
    }
}

#[cfg(test)]
impl Extent {
    /// Of its whole file.
    pub fn bytes_on_disk(&self) -> usize {
        self.shared.file.metadata().unwrap().blocks() as usize * 512
    }

    /// Leaves none of its file in the page cache, but for pages that are mapped.
    #[cfg(target_os = "linux")]
    pub fn evict(&self) {
        self.shared.file.sync_data().unwrap();
        let file = std::os::fd::AsRawFd::as_raw_fd(&self.shared.file);
        // SAFETY: the file is open, and the call takes no pointer.
        assert_eq!(unsafe { libc::posix_fadvise(file, 0, 0, libc::POSIX_FADV_DONTNEED) }, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extents_share_a_file_without_overlap_until_it_is_too_long() {
        let folder = Folder::open(&std::env::temp_dir()).unwrap();
        let (first, second) = (folder.extent(1).unwrap(), folder.extent(1).unwrap());
        assert!(Arc::ptr_eq(&first.shared, &second.shared));
        assert_eq!((first.start, second.start), (0, page_bytes()));
        drop(second);
        assert_eq!(folder.extent(1).unwrap().start, page_bytes());
        assert!(!Arc::ptr_eq(&first.shared, &folder.extent(SHARED_FILE_BYTES).unwrap().shared));
    }

    #[test]
    fn writing_zeros_takes_the_space_of_just_those_bytes() {
        let folder = Folder::open(&std::env::temp_dir()).unwrap();
        let (_before, extent) = (folder.extent(1).unwrap(), folder.extent(64 << 20).unwrap());
        extent.write_zeros(32 << 20..35 << 20).unwrap();
        assert_eq!(extent.bytes_on_disk() >> 20, 3);
        assert_eq!(
            extent.shared.file.metadata().unwrap().len() as usize,
            extent.start + (35 << 20)
        );
    }
}
