//! Reads one of our safetensors files, and checks each block that it reads.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use safetensors::tensor::Metadata;
use xxhash_rust::xxh3::xxh3_64;

use super::header::{BLOCK_BYTES, LENGTH_BYTES, Placed, TensorSpec, key, place};
use super::{FileEntry, fault, refusal, seal};
use crate::error::Result;
use crate::limits::MAX_HEADER_BYTES;

pub struct TensorFile {
    pub path: PathBuf,
    pub file: File,
    pub bytes: u64,
    /// Of the header, and so of every block.
    pub checksum: String,
    pub data_start: usize,
    tensors: HashMap<String, Placed>,
    block_checksums: String,
}

/// A file and its size. Anything else, such as a pipe, could block for ever.
pub fn open_regular(path: &Path) -> Result<(File, u64)> {
    if !fs::metadata(path).map_err(refusal(path, "opened"))?.is_file() {
        return Err(fault(path, "is not a regular file"));
    }
    let file = File::open(path).map_err(refusal(path, "opened"))?;
    let bytes = file.metadata().map_err(refusal(path, "opened"))?.len();
    Ok((file, bytes))
}

/// The header of any safetensors file. Nothing of ours in it is checked yet.
pub struct Header {
    path: PathBuf,
    file: File,
    bytes: u64,
    text: String,
    parsed: Metadata,
}

impl Header {
    pub fn read(path: &Path, expected_bytes: Option<u64>) -> Result<Self> {
        let (file, bytes) = open_regular(path)?;
        if let Some(expected) = expected_bytes {
            check_size(path, bytes, expected)?;
        }
        let unreadable = |cause: &dyn std::fmt::Display| {
            fault(path, format_args!("is damaged, or not a safetensors file: {cause}"))
        };
        let mut length = [0; LENGTH_BYTES];
        file.read_exact_at(&mut length, 0).map_err(|error| unreadable(&error))?;
        let length = u64::from_le_bytes(length);
        if length > bytes.saturating_sub(LENGTH_BYTES as u64).min(MAX_HEADER_BYTES as u64) {
            return Err(unreadable(&format_args!("its header claims {length} bytes of {bytes}")));
        }
        let mut text = vec![0; length as usize];
        file.read_exact_at(&mut text, LENGTH_BYTES as u64).map_err(refusal(path, "read"))?;
        let text = String::from_utf8(text).map_err(|error| unreadable(&error))?;
        let parsed = serde_json::from_str(&text).map_err(|error| unreadable(&error))?;
        Ok(Self { path: path.to_owned(), file, bytes, text, parsed })
    }

    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.parsed.metadata().as_ref()?.get(key).map(String::as_str)
    }

    pub fn check(self) -> Result<TensorFile> {
        let altered = || fault(&self.path, "was altered: its header does not match its checksum");
        let checksum = seal::intact(&self.text).ok_or_else(altered)?;
        let data_start = LENGTH_BYTES + self.text.len();
        let expected = data_start.saturating_add(self.parsed.data_len());
        check_size(&self.path, self.bytes, expected as u64)?;

        let malformed = || fault(&self.path, "has a header whose blocks do not fit its tensors");
        let block_bytes = self.metadata(key::BLOCK_BYTES).and_then(|bytes| bytes.parse().ok());
        let block_bytes = block_bytes.filter(|&b| b <= BLOCK_BYTES.end).ok_or_else(malformed)?;
        let specs = self.parsed.offset_keys().into_iter().filter_map(|name| {
            let info = self.parsed.info(&name)?;
            Some(TensorSpec { name, dtype: info.dtype, shape: info.shape.clone() })
        });
        let placed = place(specs, block_bytes);
        let blocks = placed.last().map_or(0, |last| last.blocks.end);
        let block_checksums = (self.metadata(key::BLOCK_CHECKSUMS))
            .filter(|digits| Some(digits.len()) == blocks.checked_mul(seal::DIGITS))
            .ok_or_else(malformed)?
            .to_owned();
        let tensors = placed.into_iter().map(|tensor| (tensor.spec.name.clone(), tensor)).collect();
        let Self { path, file, bytes, .. } = self;
        Ok(TensorFile { path, file, bytes, checksum, data_start, tensors, block_checksums })
    }
}

fn check_size(path: &Path, bytes: u64, expected: u64) -> Result<()> {
    if bytes == expected {
        return Ok(());
    }
    let cause = if bytes < expected { "is cut short" } else { "is too long" };
    Err(fault(path, format_args!("{cause}: it has {bytes} bytes, and should have {expected}")))
}

impl TensorFile {
    /// Opens a file that a manifest in `folder` lists.
    pub fn open(folder: &Path, entry: &FileEntry) -> Result<Self> {
        let file = Header::read(&folder.join(&entry.path), Some(entry.bytes))?.check()?;
        if file.checksum != entry.checksum {
            return Err(fault(
                &file.path,
                "is from another save: its checksum is not the listed one",
            ));
        }
        Ok(file)
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Placed> {
        self.tensors.values()
    }

    pub fn tensor(&self, name: &str) -> Result<&Placed> {
        let missing = || fault(&self.path, format_args!("lacks the tensor {name:?}"));
        self.tensors.get(name).ok_or_else(missing)
    }

    /// The tensor, if it has the given type and shape.
    pub fn tensor_like(&self, spec: &TensorSpec) -> Result<&Placed> {
        let tensor = self.tensor(&spec.name)?;
        if tensor.spec != *spec {
            let TensorSpec { name, dtype, shape } = &tensor.spec;
            let listed = format!("but the manifest has {} {:?}", spec.dtype, spec.shape);
            return Err(fault(
                &self.path,
                format_args!("has {name:?} as {dtype} {shape:?}, {listed}"),
            ));
        }
        Ok(tensor)
    }

    /// Reads a tensor's block into `scratch`, which grows as needed.
    pub fn block<'s>(
        &self,
        tensor: &Placed,
        block: usize,
        scratch: &'s mut Vec<u8>,
    ) -> Result<&'s [u8]> {
        let start = block * tensor.block_bytes;
        let bytes = tensor.block_bytes.min(tensor.spec.bytes() - start);
        let room = scratch.try_reserve_exact(bytes.saturating_sub(scratch.len()));
        room.map_err(|error| refusal(&self.path, "read")(error.into()))?;
        scratch.resize(bytes.max(scratch.len()), 0);
        let (into, start) = (&mut scratch[..bytes], self.data_start + tensor.offset + start);
        self.file.read_exact_at(into, start as u64).map_err(refusal(&self.path, "read"))?;

        let digits = (tensor.blocks.start + block) * seal::DIGITS;
        let listed = &self.block_checksums.as_bytes()[digits..digits + seal::DIGITS];
        if seal::hex(xxh3_64(into)).as_bytes() != listed {
            let (place, name) = (start..start + bytes, &tensor.spec.name);
            let cause = format!("was altered: bytes {place:?}, of {name:?}, fail their checksum");
            return Err(fault(&self.path, cause));
        }
        Ok(into)
    }

    /// Gives each block of a tensor to `take`, in order.
    pub fn read(&self, tensor: &Placed, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut scratch = Vec::new();
        (0..tensor.blocks.len()).try_for_each(|b| take(self.block(tensor, b, &mut scratch)?))
    }
}
