//! The six named layouts, as constraints on a table.

use serde::Deserialize;

use crate::layout::{Device, Layout, Owner, Recipe, World};
use crate::table::Table;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    TableWise,
    RowWise,
    ColumnWise,
    DataParallel,
    TableRowWise,
    GridShard,
}

impl Kind {
    /// Rows and columns may be cut unevenly, but over two ranks or more wherever that can be.
    pub fn describes(self, layout: &Layout, table: &Table, world: World, open: usize) -> bool {
        let (bands, first) = (layout.bands(), &layout.bands()[0].tiles);
        let owners = || layout.tiles().map(|(_, tile)| tile.owner);
        let owned = owners().all(|owner| owner != Owner::Replicated);
        let is_spread =
            |length: usize| length.min(open) == 1 || owners().any(|owner| owner != first[0].owner);
        let hosts = || first.iter().map(|t| (t.owner.nearest(0) / world.ranks_per_host) as i64);
        let is_grid = || {
            let grid = Recipe::GridShard { host_indexes: hosts().collect() };
            grid.resolve(table, world, first[0].device).is_ok_and(|grid| grid == *layout)
        };
        match self {
            Self::TableWise => owned && owners().count() == 1,
            Self::RowWise => owned && owners().count() == bands.len() && is_spread(table.rows),
            Self::ColumnWise => owned && bands.len() == 1 && is_spread(table.columns),
            Self::DataParallel => !owned && bands.len() == 1,
            Self::TableRowWise => first.len() == 1 && is_grid(),
            Self::GridShard => is_grid(),
        }
    }

    /// The narrowest name for a layout, if it has one.
    pub fn name_of(layout: &Layout) -> &'static str {
        let replicated = layout.tiles().filter(|(_, tile)| tile.owner == Owner::Replicated);
        match (layout.bands().len(), layout.tiles().count(), replicated.count()) {
            (1, 1, 0) => "table_wise",
            (1, 1, _) => "data_parallel",
            (1, ..) => "column_wise",
            (bands, tiles, 0) if bands == tiles => "row_wise",
            _ => "mixed",
        }
    }
}

/// The devices that a model on `home` can use, the fastest first.
pub fn devices_from(home: Device) -> impl Iterator<Item = Device> {
    [Device::Cuda, Device::Cpu, Device::Ssd].into_iter().skip_while(move |device| *device != home)
}
