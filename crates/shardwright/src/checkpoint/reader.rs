//! Reads one of our safetensors files, and checks each block that it reads.

use std::collections::HashMap;
use std::fs::File;
use std::hash::Hasher;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use twox_hash::XxHash3_64;

use super::header::{BLOCK_BYTES, Placed, TensorSpec, key, place};
use super::{FileEntry, fault, refusal, seal};
use crate::error::Result;
use crate::ranges::steps;
use crate::tensor_file::TensorFile;

/// A block is read this much at a time, so that its checksum finds it in the cache.
pub const SIP_BYTES: usize = 256 << 10;

pub struct CheckedFile {
    pub path: PathBuf,
    pub file: File,
    pub bytes: u64,
    /// Of the header, and so of every block.
    pub checksum: String,
    pub data_start: usize,
    tensors: HashMap<String, Placed>,
    block_checksums: String,
}

impl CheckedFile {
    pub fn new(plain: TensorFile) -> Result<Self> {
        let altered = || fault(&plain.path, "was altered: its header does not match its checksum");
        let checksum = seal::intact(&plain.header_text).ok_or_else(altered)?;
        let malformed = || fault(&plain.path, "has a header whose blocks do not fit its tensors");
        let block_bytes = plain.metadata(key::BLOCK_BYTES).and_then(|bytes| bytes.parse().ok());
        let block_bytes = block_bytes.filter(|&b| b <= BLOCK_BYTES.end).ok_or_else(malformed)?;
        let specs = plain.header.offset_keys().into_iter().filter_map(|name| {
            let info = plain.header.info(&name)?;
            Some(TensorSpec { name, dtype: info.dtype, shape: info.shape.clone() })
        });
        let placed = place(specs, block_bytes);
        let blocks = placed.last().map_or(0, |last| last.blocks.end);
        let block_checksums = (plain.metadata(key::BLOCK_CHECKSUMS))
            .filter(|digits| Some(digits.len()) == blocks.checked_mul(seal::DIGITS))
            .ok_or_else(malformed)?
            .to_owned();
        let tensors = placed.into_iter().map(|tensor| (tensor.spec.name.clone(), tensor)).collect();
        let TensorFile { path, file, bytes, header_bytes: data_start, .. } = plain;
        Ok(Self { path, file, bytes, checksum, data_start, tensors, block_checksums })
    }

    /// Opens a file that a manifest in `folder` lists.
    pub fn open(folder: &Path, entry: &FileEntry) -> Result<Self> {
        let file = Self::new(TensorFile::open(&folder.join(&entry.path))?)?;
        if (&file.checksum, file.bytes) != (&entry.checksum, entry.bytes) {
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
        let bytes = tensor.block(block).len();
        let room = scratch.try_reserve_exact(bytes.saturating_sub(scratch.len()));
        room.map_err(|error| refusal(&self.path, "read")(error.into()))?;
        scratch.resize(bytes.max(scratch.len()), 0);
        self.read_block(tensor, block, &mut scratch[..bytes])?;
        Ok(&scratch[..bytes])
    }

    /// Reads and checks a block. If `into` is shorter, but has [`SIP_BYTES`], it is only checked.
    pub fn read_block(&self, tensor: &Placed, block: usize, into: &mut [u8]) -> Result<()> {
        let (within, mut hasher) = (tensor.block(block), XxHash3_64::new());
        let place = self.data_start + within.start..self.data_start + within.end;
        let keeps = into.len() >= place.len();
        for sip in steps(place.clone(), SIP_BYTES) {
            let into = &mut into[if keeps { sip.start - place.start } else { 0 }..][..sip.len()];
            self.file.read_exact_at(into, sip.start as u64).map_err(refusal(&self.path, "read"))?;
            hasher.write(into);
        }
        let digits = (tensor.blocks.start + block) * seal::DIGITS;
        let listed = &self.block_checksums.as_bytes()[digits..digits + seal::DIGITS];
        if seal::hex(hasher.finish()).as_bytes() != listed {
            let name = &tensor.spec.name;
            let cause = format!("was altered: bytes {place:?}, of {name:?}, fail their checksum");
            return Err(fault(&self.path, cause));
        }
        Ok(())
    }

    /// Gives each block of a tensor to `take`, in order.
    pub fn read(&self, tensor: &Placed, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut scratch = Vec::new();
        (0..tensor.blocks.len()).try_for_each(|b| take(self.block(tensor, b, &mut scratch)?))
    }
}
