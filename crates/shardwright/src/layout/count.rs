//! Holds layouts and plans to their limits of tiles.

use super::Layout;
use crate::error::{Result, ensure};
use crate::limits::{MAX_LAYOUT_TILES, MAX_PLAN_TILES};

pub(super) fn check_layout_tiles(tiles: usize) -> Result<()> {
    ensure!(
        tiles <= MAX_LAYOUT_TILES,
        Plan,
        "has {tiles} tiles, past the limit of {MAX_LAYOUT_TILES}. Use larger tiles."
    );
    Ok(())
}

/// A plan's tiles so far, so that it is refused before the rest of its layouts take memory.
#[derive(Default)]
pub struct TileCount(usize);

impl TileCount {
    pub fn add(&mut self, tiles: usize) -> Result<()> {
        self.0 += tiles;
        ensure!(
            self.0 <= MAX_PLAN_TILES,
            Plan,
            "the plan is past the limit of {MAX_PLAN_TILES} tiles. Keep small tables whole."
        );
        Ok(())
    }

    pub fn admit(&mut self, layout: Layout) -> Result<Layout> {
        self.add(layout.tiles().count()).map(|()| layout)
    }
}
