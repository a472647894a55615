//! Whole tables and the dense weights as one plain safetensors file, streamed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::folder::{create_durably, names_in, random_id, sync_folder};
use super::header::key;
use super::open::{EXPORT_FILE, MANIFEST_FILE};
use super::{Checkpoint, Manifest, SavedTable, TensorWriter, fault, refusal, seal};
use crate::error::{Error, Result};
use crate::kernel::{Encoded, VectorPath};
use crate::layout::{Device, DraftBand, Layout, Owner, Rect};
use crate::memory::{Buffer, Matrix};
use crate::ranges::steps;
use crate::table::ElementType;
use crate::tensor_file::{TensorFile, open_regular};

/// Several blocks, so that few are read twice.
const CHUNK_BYTES: usize = 32 << 20;
const DRAFT_PREFIX: &str = ".partial-export-";
/// The rest only serve to train on.
const EXPORTED_OBJECTS: [&str; 2] = ["dense", "extra"];

/// Those of killed exports. A live one keeps its file locked.
fn remove_abandoned_drafts(folder: &Path) {
    for name in names_in(folder).filter(|name| name.starts_with(DRAFT_PREFIX)) {
        let path = folder.join(name);
        // An empty one may be a moment from its lock.
        if open_regular(&path).is_ok_and(|(file, bytes)| bytes > 0 && file.try_lock().is_ok()) {
            let _ = fs::remove_file(path);
        }
    }
}

impl Checkpoint {
    /// `out` is the file if it ends in `.safetensors`, and otherwise its folder. Returns the file.
    /// Without an element type, each table keeps its own.
    pub fn export(&self, out: &Path, element_type: Option<ElementType>) -> Result<PathBuf> {
        let is_file = out.extension().is_some_and(|extension| extension == "safetensors");
        let target = if is_file { out.to_owned() } else { out.join(EXPORT_FILE) };
        let folder = target.parent().unwrap_or(Path::new(""));
        if !is_file && folder.join(MANIFEST_FILE).exists() {
            let cause = "holds a checkpoint, which would hide the export. Give another folder";
            return Err(fault(folder, cause));
        }
        let is_export =
            || TensorFile::open(&target).is_ok_and(|f| f.metadata(key::MANIFEST).is_some());
        if fs::metadata(&target).is_ok_and(|found| found.len() > 0) && !is_export() {
            return Err(fault(
                &target,
                "exists, and is no export. Remove it, or give another path",
            ));
        }
        self.check_shapes()?;
        create_durably(folder).map_err(refusal(folder, "made a folder"))?;
        remove_abandoned_drafts(folder);
        let draft = folder.join(format!("{DRAFT_PREFIX}{}", seal::hex(random_id())));
        let outcome = self.write_export(&draft, element_type).and_then(|_lock| {
            let replaced = fs::rename(&draft, &target).and_then(|()| sync_folder(folder));
            replaced.map_err(refusal(&target, "replaced"))
        });
        outcome.inspect_err(|_| drop(fs::remove_file(&draft)))?;
        Ok(target)
    }

    /// Returns the file, locked.
    fn write_export(&self, path: &Path, element_type: Option<ElementType>) -> Result<File> {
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
            let element_type = element_type.unwrap_or(saved.element_type);
            let whole = SavedTable { optimizer: None, element_type, bands, ..saved.clone() };
            let arrays = 0..whole.table().arrays().len();
            pieces.push(arrays.flat_map(|a| whole.pieces((0, 1), &layout, a)).collect::<Vec<_>>());
            tables.push(whole);
        }
        let specs = pieces.iter().flatten().map(|piece| &piece.tensor).chain(&loose).cloned();
        let manifest = Manifest::new(tables.clone(), objects).to_json();
        let mut writer = TensorWriter::create(path, specs.collect(), Some(manifest))?;
        let lock = File::options().append(true).open(path).map_err(refusal(path, "opened"))?;
        let _ = lock.lock(); // Some shared file systems have no locks.

        for tensor in &loose {
            let file = self.file(0)?;
            file.read(file.tensor(&tensor.name)?, |block| writer.append(&tensor.name, block))?;
        }
        for (table, (whole, pieces)) in tables.iter().zip(&pieces).enumerate() {
            self.stream(table, whole, |array, bytes| {
                writer.append(&pieces[array].tensor.name, bytes)
            })?;
        }
        writer.finish().map(|_| lock)
    }

    /// Gives `take` the arrays of a table as `whole` has them, some whole rows at a time.
    fn stream(
        &self,
        table: usize,
        whole: &SavedTable,
        mut take: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let SavedTable { rows, columns, element_type, .. } = *whole;
        let (mut saved, arrays) = (self.whole_rows(table), 0..element_type.arrays().len());
        let path = VectorPath::from_environment()?;
        for rows in steps(0..rows, (CHUNK_BYTES / size_of::<f32>() / columns).max(1)) {
            if element_type == self.manifest.tables[table].element_type {
                arrays.clone().try_for_each(|array| take(array, &saved.read(array, &rows)?))?;
                continue;
            }
            let mut values = Buffer::new(rows.len() * columns);
            saved.decode(path, &rows, &mut values)?;
            let values = Matrix::new(&values, rows.len(), columns);
            let encoded = Encoded::new(element_type, values, (&whole.name, rows.start))
                .map_err(|error| error.recast(Error::Checkpoint))?;
            arrays.clone().try_for_each(|array| take(array, encoded.bytes(array)))?;
        }
        Ok(())
    }
}
