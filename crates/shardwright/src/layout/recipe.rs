//! The six named layouts, as recipes for bands and tiles. Nothing below this file knows their names.

use serde::Deserialize;

use super::count::check_layout_tiles;
use super::draft::{DraftBand, DraftOwner, DraftTile, validate};
use super::{Device, Layout};
use crate::error::{Error, Result, ensure};
use crate::table::Table;

/// The ranks of a job. Each host has `ranks_per_host` consecutive ones; the last may have fewer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct World {
    pub size: usize,
    pub ranks_per_host: usize,
}

impl World {
    fn ranks_of_host(self, host: i64) -> Result<Vec<i64>> {
        let (size, per_host) = (self.size as i64, self.ranks_per_host as i64);
        let hosts = self.size.div_ceil(self.ranks_per_host) as i64;
        ensure!(
            (0..hosts).contains(&host),
            Plan,
            "names host {host}, which does not exist: with {size} ranks and LOCAL_WORLD_SIZE \
             {per_host}, the job has hosts 0 to {}.",
            hosts - 1
        );
        Ok((host * per_host..size.min((host + 1) * per_host)).collect())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(untagged, expecting = "a device (\"cpu\", \"ssd\" or \"cuda\"), or a list of them")]
pub enum Devices {
    Same(Device),
    Each(Vec<Device>),
}

/// One axis cut into a piece for each entry of `ranks`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Cut {
    pub ranks: Option<Vec<i64>>,
    pub sizes: Option<Vec<i64>>,
    pub devices: Option<Devices>,
}

/// A layout before it has met its table and its world.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Recipe {
    TableWise { rank: i64, device: Option<Device> },
    RowWise(Cut),
    ColumnWise(Cut),
    DataParallel {},
    TableRowWise { host_index: i64 },
    GridShard { host_indexes: Vec<i64> },
    Bands(Vec<DraftBand>),
}

impl Recipe {
    pub fn from_json(json: &serde_json::Value, table: &Table) -> Result<Self> {
        Self::deserialize(json).map_err(|error| {
            Error::Plan(format!("the layout of table {:?} is malformed: {error}.", table.name))
        })
    }

    /// A tile that names no device gets `default_device`.
    pub fn resolve(&self, table: &Table, world: World, default_device: Device) -> Result<Layout> {
        self.draft(table, world)
            .and_then(|bands| validate(&bands, table, world.size, default_device))
            .map_err(|error| {
                error.reworded(|cause| format!("the layout of table {:?} {cause}", table.name))
            })
    }

    fn draft(&self, table: &Table, world: World) -> Result<Vec<DraftBand>> {
        let (rows, columns) = ((0, table.rows as i64), (0, table.columns as i64));
        let band = |rows, rank, device| DraftBand {
            rows,
            tiles: vec![DraftTile { columns, rank, device }],
        };
        Ok(match self {
            Self::TableWise { rank, device } => vec![band(rows, DraftOwner::Rank(*rank), *device)],
            Self::DataParallel {} => vec![band(rows, DraftOwner::Replicated, None)],
            Self::RowWise(cut) => (cut.pieces(table.rows, "rows", world)?.into_iter())
                .map(|(rows, rank, device)| band(rows, rank, device))
                .collect(),
            Self::ColumnWise(cut) => {
                let pieces = cut.pieces(table.columns, "columns", world)?.into_iter();
                let tiles =
                    pieces.map(|(columns, rank, device)| DraftTile { columns, rank, device });
                vec![DraftBand { rows, tiles: tiles.collect() }]
            }
            Self::TableRowWise { host_index } => grid(&[*host_index], table, world)?,
            Self::GridShard { host_indexes } => grid(host_indexes, table, world)?,
            Self::Bands(bands) => bands.clone(),
        })
    }
}

type Piece = ((i64, i64), DraftOwner, Option<Device>);

impl Cut {
    fn pieces(&self, length: usize, axis: &str, world: World) -> Result<Vec<Piece>> {
        let ranks = self.ranks.clone().unwrap_or_else(|| (0..world.size as i64).collect());
        let count = ranks.len();
        ensure!(count > 0, Plan, "has no ranks.");
        let sizes = self.sizes.clone().unwrap_or_else(|| even_sizes(length, count));
        let devices = match &self.devices {
            None => vec![None; count],
            Some(Devices::Same(device)) => vec![Some(*device); count],
            Some(Devices::Each(devices)) => devices.iter().copied().map(Some).collect(),
        };
        for (name, given) in [("sizes", sizes.len()), ("devices", devices.len())] {
            ensure!(given == count, Plan, "has {given} {name} for {count} ranks. Give one each.");
        }
        ensure!(sizes.iter().all(|&size| size >= 0), Plan, "has a negative size in {sizes:?}.");
        let total: i128 = sizes.iter().map(|&size| i128::from(size)).sum();
        ensure!(
            total == length as i128,
            Plan,
            "has sizes that add up to {total}, but the table has {length} {axis}."
        );
        let placed = intervals(sizes).zip(ranks).zip(devices);
        Ok(placed.map(|((range, rank), device)| (range, DraftOwner::Rank(rank), device)).collect())
    }
}

/// Columns are cut across the hosts, and rows across the ranks of each host.
fn grid(hosts: &[i64], table: &Table, world: World) -> Result<Vec<DraftBand>> {
    ensure!(!hosts.is_empty(), Plan, "has no hosts.");
    check_layout_tiles(hosts.len().saturating_mul(world.ranks_per_host))?;
    let hosts: Vec<_> =
        hosts.iter().map(|&host| world.ranks_of_host(host)).collect::<Result<_>>()?;
    let band_count = hosts.iter().map(Vec::len).max().unwrap_or(1);
    let band = |(index, rows): (usize, _)| {
        let columns = intervals(even_sizes(table.columns, hosts.len()));
        let tiles = columns.zip(&hosts).map(|(columns, ranks)| DraftTile {
            columns,
            rank: DraftOwner::Rank(ranks[index % ranks.len()]),
            device: None,
        });
        DraftBand { rows, tiles: tiles.collect() }
    };
    Ok(intervals(even_sizes(table.rows, band_count)).enumerate().map(band).collect())
}

/// Sizes that differ by at most one, the larger first.
fn even_sizes(length: usize, count: usize) -> Vec<i64> {
    (0..count).map(|index| (length / count + usize::from(index < length % count)) as i64).collect()
}

fn intervals(sizes: Vec<i64>) -> impl Iterator<Item = (i64, i64)> {
    sizes.into_iter().scan(0, |end, size| {
        *end += size;
        Some((*end - size, *end))
    })
}
