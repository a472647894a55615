//! Checks that memory and disk space are free before they are taken, counting all ranks that draw
//! on the same.

use std::sync::Arc;

use crate::error::{Result, ensure};
use crate::layout::{Device, Layout};
use crate::memory::{Allowance, Folder, allowances};
use crate::table::Table;

/// A GPU needs no check: it refuses cleanly what it has no room for.
pub(super) const CHECKED_DEVICES: [Device; 2] = [Device::Cpu, Device::Ssd];

pub(super) struct Headroom {
    pub ssd_folder: Option<Arc<Folder>>,
    /// For each rank, its [`ids`](Self::ids).
    pub allowances_by_rank: Vec<Vec<u64>>,
}

impl Headroom {
    /// This rank's even part of what is free on a device. 0 where the system does not say.
    pub fn share_of_free_bytes(&self, device: Device) -> f64 {
        let sharers = |id| self.allowances_by_rank.iter().filter(|ids| ids.contains(&id)).count();
        let shares =
            self.allowances(device).into_iter().map(|a| a.free_bytes / sharers(a.id).max(1));
        shares.min().unwrap_or(0) as f64
    }

    /// Those of all this rank's allowances.
    pub fn ids(&self) -> Vec<u64> {
        let all = CHECKED_DEVICES.into_iter().flat_map(|device| self.allowances(device));
        all.map(|allowance| allowance.id).collect()
    }

    /// `need` gives the bytes that a group of ranks will take together, beyond what they have now.
    pub fn check(
        &self,
        device: Device,
        purpose: &str,
        need: impl Fn(&[usize]) -> usize,
    ) -> Result<()> {
        for allowance in self.allowances(device) {
            let draws = |rank: &usize| self.allowances_by_rank[*rank].contains(&allowance.id);
            let ranks: Vec<_> = (0..self.allowances_by_rank.len()).filter(draws).collect();
            let bytes = need(&ranks);
            ensure!(
                bytes <= allowance.free_bytes,
                Plan,
                "there is not enough {} for {purpose}: ranks {ranks:?} need {:.1} MiB more, \
                 and their {} has {:.1} MiB free.",
                if device == Device::Ssd { "disk space" } else { "memory" },
                bytes as f64 / f64::from(1 << 20),
                allowance.name,
                allowance.free_bytes as f64 / f64::from(1 << 20)
            );
        }
        Ok(())
    }

    fn allowances(&self, device: Device) -> Vec<Allowance> {
        match device {
            Device::Cpu => allowances(),
            Device::Ssd => self.ssd_folder.iter().filter_map(|folder| folder.allowance()).collect(),
            Device::Cuda => Vec::new(),
        }
    }
}

/// For each rank, what its tiles and their state take on a device.
pub(super) fn bytes_by_rank(
    tables: &[Table],
    layouts: &[Layout],
    world_size: usize,
    device: Device,
) -> Vec<usize> {
    let mut bytes = vec![0; world_size];
    for (table, layout) in tables.iter().zip(layouts) {
        for (band, tile) in layout.tiles().filter(|(_, tile)| tile.device == device) {
            let tile_bytes = band.rows.len() * table.row_bytes(tile.columns.len());
            bytes[tile.owner.ranks(world_size)].iter_mut().for_each(|total| *total += tile_bytes);
        }
    }
    bytes
}
