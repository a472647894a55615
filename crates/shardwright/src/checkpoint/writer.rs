//! Writes a safetensors file piece by piece, with a checksum for each block.
//!
//! The `safetensors` crate wants each tensor whole in memory, which a table need not fit in.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::hash::Hasher;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use safetensors::tensor::TensorInfo;
use serde::Serialize;
use twox_hash::XxHash3_64;

use super::header::{BLOCK_BYTES, LENGTH_BYTES, Placed, TensorSpec, key, place};
use super::{fault, refusal, seal};
use crate::error::Result;
use crate::limits::MAX_HEADER_BYTES;

/// The data starts on a page, so that mapped rows lie in cache lines as they do in memory.
const DATA_ALIGNMENT: usize = 4096;
const BLOCKS_PER_FILE: usize = 256;

pub struct TensorWriter {
    path: PathBuf,
    file: File,
    tensors: HashMap<String, Progress>,
    metadata: BTreeMap<&'static str, String>,
    checksums: Vec<u64>,
    data_start: usize,
}

struct Progress {
    placed: Placed,
    written: usize,
    open_block: Option<Box<XxHash3_64>>,
}

impl TensorWriter {
    /// Makes a new file. An export has its `manifest` within.
    pub fn create(
        path: &Path,
        mut specs: Vec<TensorSpec>,
        manifest: Option<String>,
    ) -> Result<Self> {
        // No gaps are allowed, and this order aligns each tensor as well as its size can be.
        specs.sort_by_key(|spec| Reverse(spec.bytes().trailing_zeros()));
        let bytes: usize = specs.iter().map(TensorSpec::bytes).sum();
        let block_bytes = (bytes / BLOCKS_PER_FILE).clamp(BLOCK_BYTES.start, BLOCK_BYTES.end);
        let placed = place(specs.into_iter(), block_bytes);
        let checksums = vec![0; placed.last().map_or(0, |last| last.blocks.end)];
        let mut tensors = HashMap::new();
        for placed in placed {
            let name = placed.spec.name.clone();
            let progress = Progress { placed, written: 0, open_block: None };
            if name == "__metadata__" || tensors.insert(name.clone(), progress).is_some() {
                return Err(fault(path, format_args!("would have two entries named {name:?}")));
            }
        }
        let mut metadata = BTreeMap::from([
            // Hugging Face's loaders ask for it.
            ("format", "pt".to_owned()),
            (key::CHECKSUM, seal::BLANK.to_owned()),
            (key::BLOCK_BYTES, block_bytes.to_string()),
        ]);
        metadata.extend(manifest.map(|manifest| (key::MANIFEST, manifest)));

        let file = File::create_new(path).map_err(refusal(path, "created"))?;
        let path = path.to_owned();
        let mut writer = Self { path, file, tensors, metadata, checksums, data_start: 0 };
        writer.data_start = LENGTH_BYTES + writer.header().len();
        if writer.data_start > MAX_HEADER_BYTES {
            let cause = format!("would have a header past the limit of {MAX_HEADER_BYTES} bytes");
            return Err(fault(&writer.path, cause));
        }
        Ok(writer)
    }

    /// Writes the next bytes of a tensor.
    pub fn append(&mut self, tensor: &str, mut bytes: &[u8]) -> Result<()> {
        let Progress { placed, written, open_block } =
            self.tensors.get_mut(tensor).expect("the tensor was declared");
        let (start, total) = (self.data_start + placed.offset + *written, placed.spec.bytes());
        assert!(*written + bytes.len() <= total);
        self.file.write_all_at(bytes, start as u64).map_err(refusal(&self.path, "written"))?;
        start_write_back(&self.file, start, bytes.len());

        while !bytes.is_empty() {
            let block = *written / placed.block_bytes;
            let block_end = total.min((block + 1) * placed.block_bytes);
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(block_end - *written));
            let hasher = open_block.get_or_insert_default();
            hasher.write(part);
            *written += part.len();
            if *written == block_end {
                self.checksums[placed.blocks.start + block] = hasher.finish();
                *open_block = None;
            }
        }
        Ok(())
    }

    /// Writes the header and syncs. Returns the file's size and the header's checksum.
    pub fn finish(mut self) -> Result<(u64, String)> {
        assert!(self.tensors.values().all(|tensor| tensor.written == tensor.placed.spec.bytes()));
        let mut header = self.header();
        let checksum = seal::seal(&mut header);
        let start = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
        let written = self.file.write_all_at(&start, 0).and_then(|()| self.file.sync_all());
        written.map_err(refusal(&self.path, "written"))?;
        let data: usize = self.tensors.values().map(|tensor| tensor.written).sum();
        Ok(((self.data_start + data) as u64, checksum))
    }

    /// Its length does not depend on the checksums.
    fn header(&mut self) -> String {
        #[derive(Serialize)]
        struct Header<'a> {
            __metadata__: &'a BTreeMap<&'static str, String>,
            #[serde(flatten)]
            tensors: BTreeMap<&'a str, TensorInfo>,
        }
        let checksums = self.checksums.iter().map(|&checksum| seal::hex(checksum));
        self.metadata.insert(key::BLOCK_CHECKSUMS, checksums.collect());
        let tensors = self.tensors.values().map(|Progress { placed, .. }| {
            let TensorSpec { name, dtype, shape } = &placed.spec;
            let data_offsets = (placed.offset, placed.offset + placed.spec.bytes());
            (name.as_str(), TensorInfo { dtype: *dtype, shape: shape.clone(), data_offsets })
        });
        let header = Header { __metadata__: &self.metadata, tensors: tensors.collect() };
        let text = serde_json::to_string(&header).expect("a header holds strings and integers");
        let end = LENGTH_BYTES + text.len();
        text + &" ".repeat(end.next_multiple_of(DATA_ALIGNMENT) - end)
    }
}

/// Has the disk work while the next piece is prepared, so that little is left for the sync.
#[cfg(target_os = "linux")]
fn start_write_back(file: &File, start: usize, bytes: usize) {
    use std::os::fd::AsRawFd;

    if bytes >= BLOCK_BYTES.start {
        let (file, flags) = (file.as_raw_fd(), libc::SYNC_FILE_RANGE_WRITE);
        // SAFETY: it touches no memory. The sync reports whatever fails.
        unsafe { libc::sync_file_range(file, start as i64, bytes as i64, flags) };
    }
}

#[cfg(not(target_os = "linux"))]
fn start_write_back(_: &File, _: usize, _: usize) {}
