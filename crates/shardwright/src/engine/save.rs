//! A save: each rank writes its own tiles to one file, and rank 0 commits them all.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::Engine;
use crate::checkpoint::{
    FileEntry, Manifest, Object, SavedTable, Staging, TensorSpec, TensorWriter, Usage,
};
use crate::error::{Error, Result, ensure};
use crate::layout::{Device, Rect};
use crate::memory::{Buffer, MatrixMut};
use crate::peers::{Announcement, Operation, Peers, Wire};
use crate::store::{Area, Stores};

/// Small enough to stay in the cache from the tile to the checksum and the file.
const CHUNK_BYTES: usize = 1 << 20;

pub struct SaveRequest<'a> {
    pub path: PathBuf,
    /// For each table.
    pub usages: Vec<Usage>,
    /// Only rank 0's are saved.
    pub objects: BTreeMap<String, Object>,
    /// Those of the objects.
    pub tensors: Vec<(TensorSpec, &'a [u8])>,
}

/// A save that all ranks have agreed to.
struct Save {
    root: PathBuf,
    id: u64,
    /// On rank 0.
    staging: Option<Staging>,
    manifest: Manifest,
}

enum Source<'a> {
    Tile(Device, Area),
    Bytes(&'a [u8]),
}

/// A copy of all that this rank saves, which needs its engine no more.
pub struct Snapshot {
    save: Save,
    specs: Vec<TensorSpec>,
    /// The tensors, end to end.
    bytes: Buffer<u8>,
    peers: Peers,
}

impl Engine {
    /// Collective. Once it returns on any rank, the checkpoint is on the disk.
    pub fn save(&mut self, request: Result<SaveRequest<'_>>) -> Result<()> {
        let (save, tensors) = self.begin_save("a save", request)?;
        let specs = tensors.iter().map(|(spec, _)| spec.clone()).collect();
        save.write(&mut self.peers, specs, |writer| {
            let mut scratch = Vec::new();
            tensors.iter().try_for_each(|(spec, source)| match source {
                Source::Bytes(bytes) => append(writer, spec, bytes),
                Source::Tile(device, area) => chunks(area, spec).try_for_each(|chunk| {
                    scratch.resize(chunk.rect.rows.len() * spec.row_bytes(), 0);
                    read(&self.stores, *device, &chunk, &mut scratch)?;
                    writer.append(&spec.name, &scratch)
                }),
            })
        })
    }

    /// Collective. `wire` must be another than the engine's, as both will be in use at once.
    pub fn snapshot(
        &mut self,
        request: Result<SaveRequest<'_>>,
        wire: Box<dyn Wire>,
    ) -> Result<Snapshot> {
        let name = "a snapshot for a save";
        let (save, tensors) = self.begin_save(name, request)?;
        let operation = self.operation(name, Error::Checkpoint);
        let total = tensors.iter().map(|(spec, _)| spec.bytes()).sum();
        let tell = |_: &(), _| Announcement { token: total as u64, ..Announcement::default() };
        let ((), sizes) = self.peers.announce(&operation, Ok(()), tell)?;
        let need = |ranks: &[usize]| ranks.iter().map(|&rank| sizes[rank].token as usize).sum();
        let room = self.headroom.check(Device::Cpu, "a snapshot (wait=True needs none)", need);
        // Before any rank takes its share, which the others would count twice.
        self.peers.agree(&operation, room).map_err(|error| error.recast(Error::Checkpoint))?;

        let copied = self.copy(&tensors, total).map_err(|error| error.recast(Error::Checkpoint));
        let bytes = self.peers.agree(&operation, copied)?;
        let specs = tensors.into_iter().map(|(spec, _)| spec).collect();
        Ok(Snapshot { save, specs, bytes, peers: Peers::new(self.rank(), self.world.size, wire) })
    }

    fn copy(&self, tensors: &[(TensorSpec, Source<'_>)], total: usize) -> Result<Buffer<u8>> {
        let mut bytes = Buffer::single_use(total)
            .map_err(|error| Error::Checkpoint(format!("no memory for a snapshot: {error}.")))?;
        let mut rest = &mut bytes[..];
        let mut next = |count| rest.split_off_mut(..count).expect("the total counts every tensor");
        for (spec, source) in tensors {
            match source {
                Source::Bytes(values) => next(values.len()).copy_from_slice(values),
                Source::Tile(device, area) => chunks(area, spec).try_for_each(|chunk| {
                    let into = next(chunk.rect.rows.len() * spec.row_bytes());
                    read(&self.stores, *device, &chunk, into)
                })?,
            }
        }
        Ok(bytes)
    }

    fn begin_save<'a>(
        &mut self,
        name: &str,
        request: Result<SaveRequest<'a>>,
    ) -> Result<(Save, Vec<(TensorSpec, Source<'a>)>)> {
        let (rank, operation) = (self.rank(), self.operation(name, Error::Checkpoint));
        let request = request.and_then(|request| {
            for (spec, bytes) in &request.tensors {
                let fits = spec.bytes() == bytes.len();
                ensure!(fits, Checkpoint, "{:?} has {} bytes.", spec, bytes.len());
            }
            let path = std::path::absolute(&request.path).map_err(|error| {
                Error::Checkpoint(format!("{:?} is no folder's path: {error}.", request.path))
            })?;
            Ok(SaveRequest { path, ..request })
        });
        let SaveRequest { path: root, usages, objects, tensors } =
            self.peers.agree(&operation, request)?;
        let staging = (rank == 0).then(|| Staging::begin(&root)).transpose();
        let tell = |staging: &Option<Staging>, _| Announcement {
            token: staging.as_ref().map_or(0, |staging| staging.id),
            ..Announcement::default()
        };
        let (staging, told) = self.peers.announce(&operation, staging, tell)?;

        let mut sources: Vec<_> =
            tensors.into_iter().map(|(spec, bytes)| (spec, Source::Bytes(bytes))).collect();
        let mut tables = Vec::new();
        for (index, (table, usage)) in self.tables.iter().zip(usages).enumerate() {
            let mut saved = SavedTable::new(table, usage, self.steps[index], self.layout(index));
            saved.optimizer = saved.optimizer.filter(|_| !self.for_inference);
            sources.extend(self.own_pieces(index, &saved));
            tables.push(saved);
        }
        let manifest = Manifest::new(tables, objects);
        Ok((Save { root, id: told[0].token, staging, manifest }, sources))
    }

    /// The parts of a table that go into this rank's file.
    fn own_pieces<'a>(&self, table: usize, saved: &SavedTable) -> Vec<(TensorSpec, Source<'a>)> {
        let mut own = Vec::new();
        for array in 0..self.tables[table].arrays().len() {
            let pieces = saved.pieces((table, self.world.size), self.layout(table), array);
            // Both lists follow the layout's order.
            let mut areas = self.local_areas(table, array).into_iter();
            own.extend(pieces.into_iter().filter(|piece| piece.file == self.rank()).map(|piece| {
                let holds =
                    |rect: &Rect| rect.intersection(&piece.cells).as_ref() == Some(&piece.cells);
                let found = areas.find(|(_, area)| holds(&area.rect));
                let (device, area) = found.expect("a rank saves only what it holds");
                (piece.tensor, Source::Tile(device, Area { rect: piece.cells, ..area }))
            }));
        }
        own
    }
}

fn chunks(area: &Area, spec: &TensorSpec) -> impl Iterator<Item = Area> {
    let rows = (CHUNK_BYTES / spec.row_bytes()).max(1);
    area.rect.split(rows).map(|rect: Rect| Area { rect, ..area.clone() })
}

fn read(stores: &Stores, device: Device, area: &Area, into: &mut [u8]) -> Result<()> {
    let (rows, bytes) = (area.rect.rows.len(), into.len());
    stores.get(device)?.read_rows(area, MatrixMut::new(into, rows, bytes / rows))
}

fn append(writer: &mut TensorWriter, spec: &TensorSpec, bytes: &[u8]) -> Result<()> {
    bytes.chunks(CHUNK_BYTES).try_for_each(|chunk| writer.append(&spec.name, chunk))
}

impl Snapshot {
    /// Collective, among the ranks' snapshots of one save.
    pub fn write(mut self) -> Result<()> {
        self.save.write(&mut self.peers, self.specs.clone(), |writer| {
            let mut rest = &self.bytes[..];
            self.specs.iter().try_for_each(|spec| {
                append(writer, spec, rest.split_off(..spec.bytes()).unwrap_or_default())
            })
        })
    }
}

impl Save {
    fn write(
        mut self,
        peers: &mut Peers,
        specs: Vec<TensorSpec>,
        fill: impl FnOnce(&mut TensorWriter) -> Result<()>,
    ) -> Result<()> {
        let name = Staging::file_name(self.id, peers.rank);
        let path = self.root.join(&name);
        let write = || {
            ensure!(
                path.parent().is_some_and(|folder| folder.is_dir()),
                Checkpoint,
                "{path:?} has no folder. All ranks must save to one path, on a shared file system."
            );
            let mut writer = TensorWriter::create(&path, specs, None)?;
            fill(&mut writer)?;
            let (bytes, checksum) = writer.finish()?;
            Ok(FileEntry { path: name, bytes, checksum })
        };
        let operation = Operation::new("writing a checkpoint", Error::Checkpoint);
        let listed = peers.agree(&operation, write()).and_then(|entry| peers.share(&entry));
        let kept = |cause| format!("{cause} The save was abandoned, and nothing was replaced.");
        self.manifest.files = listed.map_err(|e| e.recast(Error::Checkpoint).reworded(kept))?;
        let committed = self.staging.map_or(Ok(()), |staging| staging.commit(&self.manifest));
        let operation = Operation::new("committing a checkpoint", Error::Checkpoint);
        peers.agree(&operation, committed).map_err(|error| error.recast(Error::Checkpoint))
    }
}
