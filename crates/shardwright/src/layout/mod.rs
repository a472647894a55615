//! A layout is data: a table's rows are cut into bands, and a band's columns into tiles.

mod count;
mod draft;
mod plan_file;
mod recipe;
mod rect;
#[cfg(test)]
mod tests;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use count::TileCount;
pub use draft::{DraftBand, validate};
pub use plan_file::PlanFile;
pub use recipe::{Cut, Recipe, World};
pub use rect::{Rect, intersections};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    Cpu,
    Ssd,
    Cuda,
}

impl Device {
    pub const ALL: [Self; 3] = [Self::Cpu, Self::Ssd, Self::Cuda];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Ssd => "ssd",
            Self::Cuda => "cuda",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    Rank(usize),
    /// Every rank. Such a tile is alone in its band.
    Replicated,
}

impl Owner {
    /// The ranks that hold the tile.
    pub fn ranks(self, world_size: usize) -> Range<usize> {
        match self {
            Self::Rank(rank) => rank..rank + 1,
            Self::Replicated => 0..world_size,
        }
    }

    /// The rank from which `reader` gets the tile's rows.
    pub fn nearest(self, reader: usize) -> usize {
        match self {
            Self::Rank(rank) => rank,
            Self::Replicated => reader,
        }
    }

    pub fn includes(self, rank: usize) -> bool {
        self.nearest(rank) == rank
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub columns: Range<usize>,
    pub owner: Owner,
    pub device: Device,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Band {
    pub rows: Range<usize>,
    /// In order of columns.
    pub tiles: Vec<Tile>,
}

/// Bands in order of rows, none empty, whose tiles cover a table exactly once.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    bands: Vec<Band>,
}

impl Layout {
    /// The caller vouches for the bands. Users' layouts come through [`Recipe::resolve`].
    pub(crate) fn trusted(bands: Vec<Band>) -> Self {
        Self { bands }
    }

    /// A table of the given shape in one tile.
    pub(crate) fn whole(shape: Rect, owner: Owner, device: Device) -> Self {
        let tiles = vec![Tile { columns: shape.columns, owner, device }];
        Self::trusted(vec![Band { rows: shape.rows, tiles }])
    }

    pub fn bands(&self) -> &[Band] {
        &self.bands
    }

    pub fn tiles(&self) -> impl Iterator<Item = (&Band, &Tile)> {
        self.bands.iter().flat_map(|band| band.tiles.iter().map(move |tile| (band, tile)))
    }

    pub fn tiles_on(&self, rank: usize) -> impl Iterator<Item = (&Band, &Tile)> {
        self.tiles().filter(move |(_, tile)| tile.owner.includes(rank))
    }

    /// The device that holds most of the table.
    pub(crate) fn main_device(&self) -> Device {
        let elements = |device: &Device| -> usize {
            let tiles = self.tiles().filter(|(_, tile)| tile.device == *device);
            tiles.map(|(band, tile)| band.rows.len() * tile.columns.len()).sum()
        };
        Device::ALL.into_iter().max_by_key(elements).unwrap_or(Device::Cpu)
    }
}
