//! A device is a kind of store. A store keeps strips, and a tile is some rows of one.

mod mapped;
mod pager;
mod region;
mod ssd;

use std::ops::Range;

pub use mapped::MappedStore;
pub use ssd::SsdStore;

use crate::error::{Error, Result};
use crate::kernel::{Bags, Gradient, Rule};
use crate::layout::{Device, Layout, Rect};
use crate::memory::{Buffer, Matrix, MatrixMut, Span};
use crate::ranges::merge;

/// Some columns of a table, in all of its arrays. Every row has a place in it, held or not, so
/// rows that stay never move when others come and go.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Strip {
    pub table: usize,
    pub columns: Range<usize>,
}

/// The rows that a store holds of one strip: ranges that ascend and do not touch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holding {
    pub columns: Range<usize>,
    pub rows: Vec<Range<usize>>,
}

/// Part of one array of a strip, in the whole array's rows and cells. It travels as rows of bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Area {
    pub strip: Strip,
    pub array: usize,
    pub rect: Rect,
}

/// Sums each bag of a strip's rows into a row of `output`. Ids count from row `base`.
pub struct Lookup<'a> {
    pub strip: Strip,
    pub base: usize,
    pub bags: Bags<'a>,
    pub output: MatrixMut<'a, f32>,
    /// Each bag's row in `output`, all distinct. Without them, bag `i` goes to row `i`.
    pub targets: Option<&'a [u32]>,
}

/// One optimizer step on a strip's rows. Ids count from row `base`.
pub struct Update<'a> {
    pub strip: Strip,
    pub base: usize,
    pub gradient: Gradient<'a>,
    pub rule: Rule,
    /// For each id, its whole row's squared norm, where the rule needs more than this strip's.
    pub norms: Option<Buffer<f32>>,
}

impl Update<'_> {
    /// The random bits for rounding each weight to `f16`, by id and then by column.
    pub fn rounding_bits(&self) -> impl Iterator<Item = u32> {
        self.gradient.ids().iter().flat_map(|&id| {
            let stream = self.rule.rounding.row(self.base + id as usize);
            self.strip.columns.clone().map(move |column| stream.bits(column as u32))
        })
    }
}

/// Each call takes all of a step's work for this device, and no two items share a value.
pub trait Store: Send + Sync {
    /// Makes the store hold exactly these rows of a table. Those that it held already keep their
    /// values, and new ones have none yet. Holding fewer rows cannot fail.
    fn hold(&mut self, table: usize, holdings: &[Holding]) -> Result<()>;

    fn lookup(&self, lookups: &mut [Lookup<'_>]) -> Result<()>;

    /// Fills in `norms`, where an update has them, with the squared norms over its own columns.
    fn reduce(&self, updates: &mut [Update<'_>]) -> Result<()>;

    fn update(&mut self, updates: &[Update<'_>]) -> Result<()>;

    fn read_rows(&self, area: &Area, into: MatrixMut<'_, u8>) -> Result<()>;

    fn write_rows(&mut self, area: &Area, from: Matrix<'_, u8>) -> Result<()>;

    /// The area's own memory, if it is one run of bytes that the CPU can reach. Those rows are
    /// never released while the span lives.
    fn span(&self, _area: &Area) -> Option<Span> {
        None
    }

    /// Hints that the area's [`span`](Self::span) is about to be read.
    fn prepare_to_read(&self, _area: &Area) {}

    /// Hints that the area is about to be written for the first time.
    fn prepare_to_write(&self, _area: &Area) {}
}

/// One rank's stores, by device.
#[derive(Default)]
pub struct Stores([Option<Box<dyn Store>>; Device::ALL.len()]);

impl Stores {
    pub fn insert(&mut self, device: Device, store: Box<dyn Store>) {
        self.0[device as usize] = Some(store);
    }

    pub fn get(&self, device: Device) -> Result<&dyn Store> {
        self.0[device as usize].as_deref().ok_or_else(|| missing(device))
    }

    pub fn get_mut(&mut self, device: Device) -> Result<&mut (dyn Store + 'static)> {
        self.0[device as usize].as_deref_mut().ok_or_else(|| missing(device))
    }

    /// Checks that `rank` has a store for each of its tiles.
    pub fn check(&self, table: &str, layout: &Layout, rank: usize) -> Result<()> {
        let found = layout.tiles_on(rank).try_for_each(|(_, tile)| self.get(tile.device).map(drop));
        found.map_err(|error| error.reworded(|cause| format!("in table {table:?}, {cause}")))
    }

    /// Makes the stores hold exactly what `rank` has of a table in any of the layouts.
    pub fn hold(&mut self, table: usize, layouts: &[&Layout], rank: usize) -> Result<()> {
        for device in Device::ALL {
            let holdings = holdings(layouts, rank, device);
            if !holdings.is_empty() || self.get(device).is_ok() {
                self.get_mut(device)?.hold(table, &holdings)?;
            }
        }
        Ok(())
    }
}

fn missing(device: Device) -> Error {
    let reason = match device {
        Device::Ssd => "this rank has no folder for it. Pass ssd_dir to DistributedModelParallel",
        _ => "this rank has no GPU. Use \"cpu\" or \"ssd\"",
    };
    Error::Plan(format!("a tile is on device {:?}, but {reason}.", device.name()))
}

fn holdings(layouts: &[&Layout], rank: usize, device: Device) -> Vec<Holding> {
    let mut tiles: Vec<_> = (layouts.iter().flat_map(|layout| layout.tiles_on(rank)))
        .filter(|(_, tile)| tile.device == device)
        .map(|(band, tile)| (&tile.columns, &band.rows))
        .collect();
    tiles.sort_by_key(|(columns, rows)| (columns.start, columns.end, rows.start));
    (tiles.chunk_by(|a, b| a.0 == b.0))
        .map(|strip| Holding {
            columns: strip[0].0.clone(),
            rows: merge(strip.iter().map(|(_, rows)| (*rows).clone())),
        })
        .collect()
}
