//! Checks that memory is free before it is taken, counting all ranks that draw on the same.

use crate::error::{Result, ensure};
use crate::layout::{Device, Layout};
use crate::memory::allowances;
use crate::table::Table;

pub(super) struct Headroom {
    /// For each rank, the ids of its allowances.
    pub allowances_by_rank: Vec<Vec<u64>>,
}

impl Headroom {
    /// `need` gives the bytes that a group of ranks will take together, beyond what they have now.
    pub fn check(&self, purpose: &str, need: impl Fn(&[usize]) -> usize) -> Result<()> {
        for allowance in allowances() {
            let draws = |rank: &usize| self.allowances_by_rank[*rank].contains(&allowance.id);
            let ranks: Vec<_> = (0..self.allowances_by_rank.len()).filter(draws).collect();
            let bytes = need(&ranks);
            ensure!(
                bytes <= allowance.free_bytes,
                Plan,
                "there is not enough memory for {purpose}: ranks {ranks:?} need {:.1} MiB more, \
                 and their {} has {:.1} MiB free.",
                bytes as f64 / f64::from(1 << 20),
                allowance.name,
                allowance.free_bytes as f64 / f64::from(1 << 20)
            );
        }
        Ok(())
    }
}

/// For each rank, the main memory that its tiles and their state take.
pub(super) fn ram_by_rank(tables: &[Table], layouts: &[Layout], world_size: usize) -> Vec<usize> {
    let mut bytes = vec![0; world_size];
    for (table, layout) in tables.iter().zip(layouts) {
        for (band, tile) in layout.tiles().filter(|(_, tile)| tile.device == Device::Cpu) {
            let tile_bytes = band.rows.len() * table.row_bytes(tile.columns.len());
            bytes[tile.owner.ranks(world_size)].iter_mut().for_each(|total| *total += tile_bytes);
        }
    }
    bytes
}
