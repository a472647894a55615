//! What a checkpoint holds, and in which file.

use std::collections::{BTreeMap, HashSet};
use std::path::{Component, Path};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{TensorSpec, fault, seal};
use crate::error::{Error, Result, ensure};
use crate::layout::{Device, DraftBand, Layout, Rect, validate};
use crate::route::Pooling;
use crate::table::{ElementType, Extent, Optimizer, Table};

const FORMAT: &str = "shardwright-checkpoint";
const VERSION: u64 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub checksum: String,
    format: String,
    pub version: u64,
    /// One for each rank that saved. An export lists none, and is itself the only one.
    pub files: Vec<FileEntry>,
    pub tables: Vec<SavedTable>,
    pub objects: BTreeMap<String, Object>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileEntry {
    pub path: String,
    pub bytes: u64,
    pub checksum: String,
}

/// Something of the caller's, such as the dense weights. Its tensors are in the first file.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Object {
    pub value: Box<RawValue>,
    pub tensors: Vec<String>,
}

/// How the model knows a table, and looks it up.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Usage {
    /// Of its weights, in a state dict.
    pub key: String,
    pub features: Vec<String>,
    pub pooling: Pooling,
    pub weighted: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SavedTable {
    pub name: String,
    pub usage: Usage,
    pub rows: usize,
    pub columns: usize,
    pub element_type: ElementType,
    /// `None` where only the weights are kept.
    pub optimizer: Option<Optimizer>,
    pub step: u64,
    pub bands: Vec<DraftBand>,
}

/// Some cells of one array, as one tensor of one file.
pub struct Piece {
    pub file: usize,
    pub tensor: TensorSpec,
    pub cells: Rect,
}

impl Manifest {
    pub fn new(tables: Vec<SavedTable>, objects: BTreeMap<String, Object>) -> Self {
        let (checksum, format) = (seal::BLANK.to_owned(), FORMAT.to_owned());
        Self { checksum, format, version: VERSION, files: Vec::new(), tables, objects }
    }

    pub fn to_json(&self) -> String {
        let mut text = serde_json::to_string(self).expect("every key of a manifest is a string");
        seal::seal(&mut text);
        text
    }

    /// A save may replace only our own manifest. One that is damaged is known by the saves beside it.
    pub fn check_replaceable(path: &Path, text: &[u8], has_saves: bool) -> Result<()> {
        let cause = match serde_json::from_slice::<serde_json::Value>(text) {
            Ok(json) if json["format"] != FORMAT => "belongs to something else",
            Ok(json) if json["version"].as_u64() > Some(VERSION) => "is from a newer release",
            Err(_) if !has_saves => "belongs to something else",
            _ => return Ok(()),
        };
        Err(fault(path, format_args!("{cause}. Save to another folder")))
    }

    /// The manifest, with each table's layout. All of it is checked, and then trusted.
    pub fn parse(path: &Path, text: &str) -> Result<(Self, Vec<Layout>)> {
        /// Read first, since a newer version may differ in everything else.
        #[derive(Deserialize)]
        #[serde(expecting = "an object with \"format\" and \"version\"")]
        struct Versioned {
            format: String,
            version: u64,
        }
        let malformed = |error| fault(path, format_args!("is damaged, or no manifest: {error}"));
        let Versioned { format, version } = serde_json::from_str(text).map_err(malformed)?;
        if format != FORMAT {
            return Err(fault(path, format_args!("has the format {format:?}, not {FORMAT:?}")));
        }
        if version != VERSION {
            let reads = format!("but this release reads version {VERSION}. Upgrade Shardwright");
            return Err(fault(path, format_args!("has format version {version}, {reads}")));
        }
        let mut manifest: Self = serde_json::from_str(text).map_err(malformed)?;
        let invalid = |cause| Error::Checkpoint(format!("{path:?} is invalid: {cause}"));
        let layouts = manifest.check().map_err(invalid)?;
        let altered = || fault(path, "was altered: it does not match its checksum");
        manifest.checksum = seal::intact(text).ok_or_else(altered)?;
        Ok((manifest, layouts))
    }

    pub fn file_count(&self) -> usize {
        self.files.len().max(1)
    }

    fn check(&self) -> Result<Vec<Layout>> {
        for FileEntry { path, .. } in &self.files {
            let mut parts = Path::new(path).components();
            let inside = !path.is_empty() && parts.all(|part| matches!(part, Component::Normal(_)));
            ensure!(inside, Checkpoint, "the file {path:?} lies outside the checkpoint's folder.");
        }
        let (mut names, mut keys) = (HashSet::new(), HashSet::new());
        let layouts = self.tables.iter().map(|saved| {
            let (name, table) = (&saved.name, saved.table());
            let unique = names.insert(name) && keys.insert(&saved.usage.key);
            ensure!(unique, Checkpoint, "table {name:?} is listed twice.");
            ensure!(saved.step < 1 << 63, Checkpoint, "table {name:?} has an absurd step count.");
            table.check()?;
            validate(&saved.bands, &table, self.file_count(), Device::Cpu)
                .map_err(|e| e.reworded(|cause| format!("the layout of table {name:?} {cause}")))
        });
        layouts.collect()
    }
}

impl SavedTable {
    pub fn new(table: &Table, usage: Usage, step: u64, layout: &Layout) -> Self {
        let Table { rows, columns, element_type, .. } = *table;
        let (name, optimizer) = (table.name.clone(), Some(table.optimizer));
        let bands = layout.bands().iter().map(DraftBand::from).collect();
        Self { name, usage, rows, columns, element_type, optimizer, step, bands }
    }

    /// A table with the same arrays.
    pub fn table(&self) -> Table {
        Table {
            name: self.name.clone(),
            stream: String::new(),
            rows: self.rows,
            columns: self.columns,
            element_type: self.element_type,
            optimizer: self.optimizer.unwrap_or(Optimizer::Sgd),
            initial_range: (0.0, 0.0),
            initial_state: 0.0,
        }
    }

    /// Where one array lies. The files take turns at tables' replicated bands, by the table's
    /// `position` in the manifest.
    pub fn pieces(
        &self,
        (position, files): (usize, usize),
        layout: &Layout,
        array: usize,
    ) -> Vec<Piece> {
        let spec = self.table().arrays()[array];
        let key = &self.usage.key;
        let stem = if array == 0 { key.clone() } else { format!("{key}_{}", spec.name) };
        let whole = Rect { rows: 0..self.rows, columns: spec.cells(&(0..self.columns)) };
        let pieces = layout.tiles().filter_map(|(band, tile)| {
            // Where several tiles of a band have a cell, the first saves it.
            let cells = Rect { rows: band.rows.clone(), columns: spec.new_cells(&tile.columns, 0) };
            let Rect { rows, columns } = &cells;
            let name = match spec.extent {
                _ if columns.is_empty() => return None,
                _ if cells == whole => stem.clone(),
                Extent::Row | Extent::RowPair => format!("{stem}[{}:{}]", rows.start, rows.end),
                Extent::Element => {
                    format!("{stem}[{}:{},{}:{}]", rows.start, rows.end, columns.start, columns.end)
                }
            };
            let file = tile.owner.nearest(position % files);
            Some(Piece { file, tensor: TensorSpec::of_cells(name, &spec, &cells), cells })
        });
        pieces.collect()
    }
}
