//! Reads parts of the tensors in a safetensors file, whoever wrote it.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use safetensors::tensor::Metadata;

use crate::error::{Error, Result, ensure};
use crate::limits::MAX_HEADER_BYTES;

/// A shorter gap between wanted bytes is read and dropped: a disk reads no less than a sector.
const SECTOR_BYTES: usize = 512;
/// The most that one read through gaps may span.
const SPAN_BYTES: usize = 1 << 20;

/// An open file whose header is valid and agrees with its length.
///
/// It is read, not mapped, so that a file cut while it is open gives an error and not a signal.
pub struct TensorFile {
    pub(crate) path: PathBuf,
    pub(crate) file: File,
    pub(crate) bytes: u64,
    pub(crate) header_text: String,
    pub header: Metadata,
    /// Where the tensors' bytes start.
    pub header_bytes: usize,
}

/// A file and its size. Anything else, such as a pipe, could block for ever as it is opened.
pub fn open_regular(path: &Path) -> Result<(File, u64)> {
    let unopened = |error| Error::Checkpoint(format!("{path:?} could not be opened: {error}."));
    let is_file = fs::metadata(path).map_err(unopened)?.is_file();
    ensure!(is_file, Checkpoint, "{path:?} is not a regular file.");
    let file = File::open(path).map_err(unopened)?;
    let bytes = file.metadata().map_err(unopened)?.len();
    Ok((file, bytes))
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        let (unreadable, (file, length)) = (|error| unreadable(path, &error), open_regular(path)?);
        let mut first = [0; 8];
        ensure!(length >= 8, Checkpoint, "{path:?} is cut short: it has only {length} bytes.");
        file.read_exact_at(&mut first, 0).map_err(unreadable)?;
        ensure!(
            &first != b"version ",
            Checkpoint,
            "{path:?} is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`."
        );
        let claimed = u64::from_le_bytes(first);
        ensure!(
            claimed <= MAX_HEADER_BYTES as u64,
            Checkpoint,
            "{path:?} is not a safetensors file: it claims a header of {claimed} bytes."
        );
        ensure!(
            claimed <= length - 8,
            Checkpoint,
            "{path:?} is cut short: it ends within its header."
        );
        let mut json = vec![0; claimed as usize];
        file.read_exact_at(&mut json, 8).map_err(unreadable)?;
        let bad =
            |cause: &dyn Display| Error::Checkpoint(format!("{path:?} has a bad header: {cause}."));
        let header_text = String::from_utf8(json).map_err(|cause| bad(&cause))?;
        let header: Metadata = serde_json::from_str(&header_text).map_err(|cause| bad(&cause))?;

        let (found, described) = (length - 8 - claimed, header.data_len() as u64);
        ensure!(
            found == described,
            Checkpoint,
            "{path:?} is {}: its header describes {described} bytes of tensors, but it has {found}.",
            if found < described { "cut short" } else { "too long" }
        );
        let header_bytes = 8 + header_text.len();
        Ok(Self { path: path.to_owned(), file, bytes: length, header_text, header, header_bytes })
    }

    pub(crate) fn metadata(&self, key: &str) -> Option<&str> {
        self.header.metadata().as_ref()?.get(key).map(String::as_str)
    }

    /// Fills `into` with the part of a tensor that has a range in each dimension, in row-major
    /// order. Returns how many bytes it read.
    pub fn read(&self, name: &str, part: &[Range<usize>], into: &mut [u8]) -> Result<usize> {
        let unfit = || Error::Call(format!("{:?} has no part {part:?} of {name:?}.", self.path));
        let tensor = self.header.info(name).ok_or_else(unfit)?;
        let unit = tensor.dtype.bitsize() / 8;
        let inside = part.len() == tensor.shape.len()
            && part.iter().zip(&tensor.shape).all(|(range, &size)| range.end <= size);
        if !inside
            || unit == 0
            || part.iter().map(Range::len).product::<usize>() * unit != into.len()
        {
            return Err(unfit());
        }
        if into.is_empty() {
            return Ok(0);
        }

        let (run, starts) = runs(&tensor.shape, part, unit);
        let base = self.header_bytes + tensor.data_offsets.0;
        let mut starts = starts.map(|start| base + start).peekable();
        let (mut rest, mut total) = (into, 0);
        let (mut near, mut span) = (Vec::new(), Vec::new());
        while let Some(first) = starts.next() {
            let mut end = first + run;
            near.clear();
            near.push(0);
            while let Some(next) =
                starts.next_if(|next| next - end < SECTOR_BYTES && next + run - first <= SPAN_BYTES)
            {
                near.push(next - first);
                end = next + run;
            }
            let target;
            (target, rest) = rest.split_at_mut(near.len() * run);
            if near.len() == 1 {
                self.read_at(first, target)?;
            } else {
                span.resize(end - first, 0);
                self.read_at(first, &mut span)?;
                for (target, &start) in target.chunks_exact_mut(run).zip(&near) {
                    target.copy_from_slice(&span[start..start + run]);
                }
            }
            total += end - first;
        }
        Ok(total)
    }

    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(into, offset as u64).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => unreadable(&self.path, &"it was cut while it was open"),
            _ => unreadable(&self.path, &error),
        })
    }
}

/// The length of a part's contiguous runs of bytes, and where each starts, in ascending order.
fn runs(
    shape: &[usize],
    part: &[Range<usize>],
    unit: usize,
) -> (usize, impl Iterator<Item = usize>) {
    let stride = |dimension: usize| shape[dimension + 1..].iter().product::<usize>() * unit;
    // A run spans the last dimension that is cut, and all after it.
    let cut = part.iter().zip(shape).rposition(|(range, &size)| range.len() < size).unwrap_or(0);
    let run = part[cut..].iter().map(Range::len).product::<usize>() * unit;
    let corner: usize = part.iter().enumerate().map(|(d, range)| range.start * stride(d)).sum();
    let outer: Vec<_> = (0..cut).rev().map(|d| (part[d].len(), stride(d))).collect();
    let count = outer.iter().map(|(size, _)| size).product();
    let starts = (0..count).map(move |index: usize| {
        let step = |(start, left), &(size, stride)| (start + left % size * stride, left / size);
        outer.iter().fold((corner, index), step).0
    });
    (run, starts)
}

fn unreadable(path: &Path, cause: &dyn Display) -> Error {
    Error::Checkpoint(format!("{path:?} cannot be read: {cause}."))
}
