//! A checkpoint or an export, open for reading. Its files are opened as they are needed.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use serde_json::{Value, json};

use super::header::{TensorSpec, key};
use super::manifest::Piece;
use super::reader::CheckedFile;
use super::{FileEntry, Manifest, fault, refusal};
use crate::error::Result;
use crate::layout::Layout;
use crate::limits::MAX_MANIFEST_BYTES;
use crate::tensor_file::{TensorFile, open_regular};

pub const MANIFEST_FILE: &str = "manifest.json";
pub const EXPORT_FILE: &str = "model.safetensors";

pub struct Checkpoint {
    pub(crate) path: PathBuf,
    pub(crate) manifest: Manifest,
    pub(crate) layouts: Vec<Layout>,
    files: Vec<OnceLock<Result<CheckedFile>>>,
}

pub fn read_manifest_file(path: &Path) -> Result<Vec<u8>> {
    let (mut file, bytes) = open_regular(path)?;
    if bytes > MAX_MANIFEST_BYTES as u64 {
        let cause = format!("has {bytes} bytes, past a manifest's limit of {MAX_MANIFEST_BYTES}");
        return Err(fault(path, cause));
    }
    let mut text = Vec::new();
    file.read_to_end(&mut text).map_err(refusal(path, "read"))?;
    Ok(text)
}

impl Checkpoint {
    /// Takes a checkpoint's folder or its manifest, or an export or its folder.
    pub fn open(path: &Path) -> Result<Self> {
        let mut path = path.to_owned();
        if path.is_dir() {
            let found = [MANIFEST_FILE, EXPORT_FILE].iter().find(|name| path.join(name).exists());
            let cause = format!("holds no checkpoint: it has no {MANIFEST_FILE} or {EXPORT_FILE}");
            path.push(found.ok_or_else(|| fault(&path, cause))?);
        }
        if path.ends_with(MANIFEST_FILE) {
            Self::open_manifest(path)
        } else {
            Self::open_export(path)
        }
    }

    fn open_manifest(path: PathBuf) -> Result<Self> {
        let text = String::from_utf8(read_manifest_file(&path)?)
            .map_err(|error| fault(&path, format_args!("is damaged, or no manifest: {error}")))?;
        let (manifest, layouts) = Manifest::parse(&path, &text)?;
        if manifest.files.is_empty() {
            return Err(fault(&path, "is invalid: it lists no files"));
        }
        let files = manifest.files.iter().map(|_| OnceLock::new()).collect();
        Ok(Self { path, manifest, layouts, files })
    }

    fn open_export(path: PathBuf) -> Result<Self> {
        let header = TensorFile::open(&path)?;
        let plain = "has no manifest, so it is no export. load_safetensors reads plain files";
        let text = header.metadata(key::MANIFEST).ok_or_else(|| fault(&path, plain))?;
        let (mut manifest, layouts) = Manifest::parse(&path, text)?;
        if !manifest.files.is_empty() {
            return Err(fault(&path, "is invalid: an export lists no other files"));
        }
        let file = CheckedFile::new(header)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        manifest.files =
            vec![FileEntry { path: name, bytes: file.bytes, checksum: file.checksum.clone() }];
        Ok(Self { path, manifest, layouts, files: vec![OnceLock::from(Ok(file))] })
    }

    /// The file that has the manifest.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn file(&self, index: usize) -> Result<&CheckedFile> {
        let folder = self.path.parent().unwrap_or(Path::new(""));
        let explain = |error| match Self::open(&self.path) {
            Ok(now) if now.manifest.checksum != self.manifest.checksum => {
                fault(&self.path, "was replaced by a newer save while it was read. Read it again")
            }
            _ => error,
        };
        let open = || CheckedFile::open(folder, &self.manifest.files[index]).map_err(explain);
        self.files[index].get_or_init(open).as_ref().map_err(Clone::clone)
    }

    pub(crate) fn pieces(&self, table: usize, array: usize) -> Vec<Piece> {
        self.manifest.tables[table].pieces((table, self.files.len()), &self.layouts[table], array)
    }

    /// Opens every file, and checks that it has the tensors that the manifest gives it.
    pub(super) fn check_shapes(&self) -> Result<()> {
        for (index, saved) in self.manifest.tables.iter().enumerate() {
            for piece in (0..saved.table().arrays().len()).flat_map(|a| self.pieces(index, a)) {
                self.file(piece.file)?.tensor_like(&piece.tensor)?;
            }
        }
        self.manifest.objects.keys().try_for_each(|name| self.object(name).map(drop))
    }

    /// Reads and checks every byte of every file.
    pub fn verify(&self) -> Result<()> {
        self.check_shapes()?;
        (0..self.files.len()).try_for_each(|index| {
            let file = self.file(index)?;
            file.tensors().try_for_each(|tensor| file.read(tensor, |_| Ok(())))
        })
    }

    /// The manifest without its objects' values, and with each table's size. It reads no more.
    pub fn describe(&self) -> Value {
        let Manifest { checksum, version, files, tables, objects, .. } = &self.manifest;
        let tables = tables.iter().map(|saved| {
            let mut table = json!(saved);
            table["bytes"] = json!(saved.rows * saved.table().row_bytes(saved.columns));
            table
        });
        json!({
            "path": self.path.to_string_lossy(),
            "version": version,
            "checksum": checksum,
            "files": files,
            "tables": tables.collect::<Vec<_>>(),
            "objects": objects.keys().collect::<Vec<_>>(),
        })
    }

    /// An object's JSON and its tensors, if there is one of that name.
    pub fn object(&self, name: &str) -> Result<Option<(&str, Vec<TensorSpec>)>> {
        let Some(object) = self.manifest.objects.get(name) else { return Ok(None) };
        let specs = object.tensors.iter().map(|name| Ok(self.file(0)?.tensor(name)?.spec.clone()));
        Ok(Some((object.value.get(), specs.collect::<Result<_>>()?)))
    }

    /// Fills `into` with one of an object's tensors, which must have as many bytes.
    pub fn read_tensor(&self, name: &str, mut into: &mut [u8]) -> Result<()> {
        let file = self.file(0)?;
        let tensor = file.tensor(name)?;
        assert_eq!(into.len(), tensor.spec.bytes());
        file.read(tensor, |block| {
            into.split_off_mut(..block.len()).expect("the sizes agree").copy_from_slice(block);
            Ok(())
        })
    }
}
