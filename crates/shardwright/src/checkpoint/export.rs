//! Whole tables and the dense weights as one plain safetensors file, streamed.

use std::fs;
use std::path::{Path, PathBuf};

use super::folder::{create_durably, random_id, sync_folder};
use super::open::{EXPORT_FILE, MANIFEST_FILE};
use super::{Checkpoint, Manifest, SavedTable, TensorWriter, fault, refusal, seal};
use crate::error::Result;
use crate::layout::{Device, DraftBand, Layout, Owner, Rect};
use crate::memory::MatrixMut;

/// Several blocks, so that few are read twice.
const CHUNK_BYTES: usize = 32 << 20;
/// The rest only serve to train on.
const EXPORTED_OBJECTS: [&str; 2] = ["dense", "extra"];

impl Checkpoint {
    /// `out` is the file if it ends in `.safetensors`, and otherwise its folder. Returns the file.
    pub fn export(&self, out: &Path) -> Result<PathBuf> {
        let is_file = out.extension().is_some_and(|extension| extension == "safetensors");
        let target = if is_file { out.to_owned() } else { out.join(EXPORT_FILE) };
        let folder = target.parent().unwrap_or(Path::new(""));
        if !is_file && folder.join(MANIFEST_FILE).exists() {
            let cause = "holds a checkpoint, which would hide the export. Give another folder";
            return Err(fault(folder, cause));
        }
        create_durably(folder).map_err(refusal(folder, "made a folder"))?;
        let draft = target.with_extension(format!("{}.partial", seal::hex(random_id())));
        let outcome = self.write_export(&draft).and_then(|()| {
            let replaced = fs::rename(&draft, &target).and_then(|()| sync_folder(folder));
            replaced.map_err(refusal(&target, "replaced"))
        });
        outcome.inspect_err(|_| drop(fs::remove_file(&draft)))?;
        Ok(target)
    }

    fn write_export(&self, path: &Path) -> Result<()> {
        let mut objects = self.manifest.objects.clone();
        objects.retain(|name, _| EXPORTED_OBJECTS.contains(&name.as_str()));
        let mut loose = Vec::new();
        for name in objects.keys() {
            loose.extend(self.object(name)?.into_iter().flat_map(|(_, tensors)| tensors));
        }
        let (mut tables, mut pieces) = (Vec::new(), Vec::new());
        for saved in &self.manifest.tables {
            let shape = Rect { rows: 0..saved.rows, columns: 0..saved.columns };
            let layout = Layout::whole(shape, Owner::Rank(0), Device::Cpu);
            let bands = layout.bands().iter().map(DraftBand::from).collect();
            let whole = SavedTable { optimizer: None, bands, ..saved.clone() };
            let arrays = 0..whole.table().arrays().len();
            pieces.push(arrays.flat_map(|a| whole.pieces((0, 1), &layout, a)).collect::<Vec<_>>());
            tables.push(whole);
        }
        let specs = pieces.iter().flatten().map(|piece| &piece.tensor).chain(&loose).cloned();
        let manifest = Manifest::new(tables, objects).to_json();
        let mut writer = TensorWriter::create(path, specs.collect(), Some(manifest))?;

        for tensor in &loose {
            let file = self.file(0)?;
            file.read(file.tensor(&tensor.name)?, |block| writer.append(&tensor.name, block))?;
        }
        for (table, pieces) in pieces.iter().enumerate() {
            for (array, piece) in pieces.iter().enumerate() {
                let (cells, row_bytes) = (&piece.cells, piece.tensor.row_bytes());
                self.stream((table, array), cells, row_bytes, |rows| {
                    writer.append(&piece.tensor.name, rows)
                })?;
            }
        }
        writer.finish().map(drop)
    }

    /// Gives `take` all cells of an array, in order, some whole rows at a time.
    fn stream(
        &self,
        (table, array): (usize, usize),
        cells: &Rect,
        row_bytes: usize,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let (pieces, mut scratch, mut bytes) = (self.pieces(table, array), Vec::new(), Vec::new());
        for chunk in cells.split((CHUNK_BYTES / row_bytes).max(1)) {
            bytes.resize(chunk.rows.len() * row_bytes, 0);
            let mut rows = MatrixMut::new(&mut bytes, chunk.rows.len(), row_bytes);
            self.read(&pieces, std::slice::from_ref(&chunk), &mut scratch, |_, part, values| {
                rows.reborrow().cells(&part.within(&chunk), chunk.columns.len()).copy_from(values);
                Ok(())
            })?;
            take(&bytes)?;
        }
        Ok(())
    }
}
