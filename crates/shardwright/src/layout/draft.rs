//! Bands as a user wrote them, and the one check that turns them into a [`Layout`].

use serde::{Deserialize, Serialize};

use super::count::check_layout_tiles;
use super::{Band, Device, Layout, Owner, Tile};
use crate::error::{Error, Result, ensure};
use crate::table::Table;

/// A half-open range that may be anything, negative or backwards included.
type Interval = (i64, i64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", expecting = "a rank, or \"replicated\"")]
pub enum DraftOwner {
    Replicated,
    #[serde(untagged)]
    Rank(i64),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DraftTile {
    pub columns: Interval,
    pub rank: DraftOwner,
    pub device: Option<Device>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DraftBand {
    pub rows: Interval,
    pub tiles: Vec<DraftTile>,
}

impl From<&Band> for DraftBand {
    fn from(band: &Band) -> Self {
        let tile = |tile: &Tile| DraftTile {
            columns: (tile.columns.start as i64, tile.columns.end as i64),
            rank: match tile.owner {
                Owner::Rank(rank) => DraftOwner::Rank(rank as i64),
                Owner::Replicated => DraftOwner::Replicated,
            },
            device: Some(tile.device),
        };
        let rows = (band.rows.start as i64, band.rows.end as i64);
        Self { rows, tiles: band.tiles.iter().map(tile).collect() }
    }
}

/// Sorts the bands and tiles, drops the empty ones, and checks that the rest cover the table once.
pub fn validate(
    drafts: &[DraftBand],
    table: &Table,
    world_size: usize,
    default_device: Device,
) -> Result<Layout> {
    check_layout_tiles(drafts.iter().map(|band| band.tiles.len()).sum())?;
    // Before empty tiles are dropped, so that a small table does not hide a wrong rank.
    for tile in drafts.iter().flat_map(|band| &band.tiles) {
        if let DraftOwner::Rank(rank) = tile.rank {
            ensure!(
                (0..world_size as i64).contains(&rank),
                Plan,
                "names rank {rank}, which does not exist: the job has ranks 0 to {}.",
                world_size - 1
            );
        }
    }
    let validate_band = |band: &DraftBand| {
        let rows = band.rows.0 as usize..band.rows.1 as usize;
        let within = format!(" of rows {rows:?}");
        let drafts = cover(&band.tiles, |tile| tile.columns, table.columns, "columns", &within)?;
        ensure!(
            drafts.len() == 1 || drafts.iter().all(|tile| tile.rank != DraftOwner::Replicated),
            Plan,
            "replicates only some columns{within}. A replicated band has one tile."
        );
        let tiles = drafts.iter().map(|tile| Tile {
            columns: tile.columns.0 as usize..tile.columns.1 as usize,
            owner: match tile.rank {
                DraftOwner::Rank(rank) => Owner::Rank(rank as usize),
                DraftOwner::Replicated => Owner::Replicated,
            },
            device: tile.device.unwrap_or(default_device),
        });
        Ok(Band { rows, tiles: tiles.collect() })
    };
    let bands = cover(drafts, |band| band.rows, table.rows, "rows", "")?;
    Ok(Layout::trusted(bands.into_iter().map(validate_band).collect::<Result<_>>()?))
}

/// The pieces that are not empty, in order, if they cover `0..length` exactly once.
fn cover<'a, T>(
    pieces: &'a [T],
    interval: impl Fn(&T) -> Interval,
    length: usize,
    axis: &str,
    within: &str,
) -> Result<Vec<&'a T>> {
    let length = length as i64;
    for (start, end) in pieces.iter().map(&interval) {
        ensure!(
            start == end || (0 <= start && start < end && end <= length),
            Plan,
            "has {axis} {start}..{end}{within}, outside the table's {axis} 0..{length}."
        );
    }
    let mut sorted: Vec<&T> = pieces.iter().filter(|p| interval(p).0 < interval(p).1).collect();
    sorted.sort_by_key(|piece| interval(piece));

    let gap = |from: i64, to: i64| {
        Error::Plan(format!("has a gap: no tile holds {axis} {from}..{to}{within}."))
    };
    let mut reached = 0;
    for (start, end) in sorted.iter().map(|piece| interval(piece)) {
        ensure!(
            start >= reached,
            Plan,
            "has an overlap: two tiles hold {axis} {start}..{}{within}.",
            reached.min(end)
        );
        if start > reached {
            return Err(gap(reached, start));
        }
        reached = end;
    }
    if reached < length { Err(gap(reached, length)) } else { Ok(sorted) }
}
