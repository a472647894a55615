//! Prices one table's layouts, by counting what the engine does for each of its routes in a step.

use super::costs::{Costs, Kernels};
use super::demand::Demand;
use super::load::{Bill, Charge, Load};
use super::rows::{Heat, Rows};
use crate::layout::{Band, Device, Owner, World};
use crate::table::Table;

/// An id on the wire, and a value of a sum or of a gradient.
const WORD: f64 = 4.0;
/// What grouping by row holds for each id: two keys, its place, and its term.
const GROUPING_BYTES: f64 = 32.0;

/// The costs on one set of machines.
#[derive(Clone, Copy, Debug)]
pub struct Rates {
    pub costs: Costs,
    ranks: f64,
    /// Over the mix of peers within and beyond a rank's host.
    wire_byte: f64,
    pub move_byte: f64,
    /// The model's device, on which all buffers are counted.
    home: Device,
}

impl Rates {
    pub fn new(costs: Costs, world: World, home: Device) -> Self {
        let World { size, ranks_per_host } = world;
        let last = size % ranks_per_host;
        let near_pairs = (size - last) * ranks_per_host + last * last;
        let far = (size * size - near_pairs) as f64 / (size * (size - 1)).max(1) as f64;
        let [wire_byte, move_byte] =
            [costs.host_byte, costs.move_byte].map(|near| near + far * costs.network_byte);
        Self { costs, ranks: size as f64, wire_byte, move_byte, home }
    }

    /// What a step takes with no tables.
    pub fn idle_ns(&self) -> f64 {
        self.costs.step + (self.ranks - 1.0) * self.costs.peer
    }
}

/// The columns of a tile.
#[derive(Clone, Copy, Debug)]
pub struct Width {
    pub columns: f64,
    /// With the optimizer's state.
    pub row_bytes: f64,
    /// How many tiles its band has.
    pub tiles: usize,
}

pub struct Priced<'a> {
    pub table: &'a Table,
    pub demand: &'a Demand,
    pub rows: Rows,
    pub rates: Rates,
    pub whole: Width,
    /// On one rank in one step.
    ids: f64,
    /// 2 for a forward and a backward pass.
    passes: f64,
}

impl<'a> Priced<'a> {
    pub fn new(table: &'a Table, demand: &'a Demand, rates: Rates) -> Self {
        let rows = demand.spread_over(table.rows, rates.ranks as usize);
        let (whole, passes) = (Self::width(table, table.columns, 1), 1 + u8::from(demand.trains));
        Self { table, demand, rows, rates, whole, ids: demand.ids(), passes: passes.into() }
    }

    pub fn width(table: &Table, columns: usize, tiles: usize) -> Width {
        Width { columns: columns as f64, row_bytes: table.row_bytes(columns) as f64, tiles }
    }

    /// What every rank pays under any layout: checking ids, and the outputs with their gradients.
    pub fn fixed(&self) -> Load {
        let Rates { costs, home, .. } = self.rates;
        let samples = self.demand.features.iter().map(|flow| flow.samples).sum();
        let rows = if self.demand.pooled { samples } else { self.ids };
        let bytes = rows * self.whole.columns * WORD;
        let ns = self.ids * costs.check_id + bytes * costs.output_byte * self.passes / 2.0;
        Load::new(ns, home, bytes * self.passes + self.ids * WORD)
    }

    /// What every rank pays for rows that are not the table's only route.
    pub fn splitting_ns(&self, heat: Heat) -> f64 {
        self.ids * heat.share * self.rates.costs.split_id
    }

    pub fn tile(&self, heat: Heat, width: Width, device: Device) -> Charge {
        self.tile_with(self.rates.costs.kernels(device), heat, width, device)
    }

    /// A pooled bag sends a partial sum from each route that it touches, and each tile of a route
    /// gets all of its ids. A sequence asks once for each distinct id.
    pub fn tile_with(&self, kernels: Kernels, heat: Heat, width: Width, device: Device) -> Charge {
        let Rates { costs, ranks, wire_byte, home, .. } = self.rates;
        let (ids, bags) = match self.demand.pooled {
            true => (self.ids * heat.share, self.demand.bags_touched(heat.share)),
            false => (heat.on_one_rank, heat.on_one_rank),
        };
        let (value_bytes, half) = (width.columns * WORD, self.passes / 2.0);
        let segments = self.demand.features.len() as f64 * costs.segment * half;
        let bag_ends = if self.demand.pooled { bags } else { 0.0 };
        let message = (ids + bag_ends) * WORD + bags * value_bytes;
        let asking = if ranks > 1.0 { self.passes * message * wire_byte + segments } else { 0.0 };

        let each_id = kernels.id + value_bytes * kernels.id_byte;
        let mut serving = ranks * half * (ids * each_id + bags * value_bytes * kernels.bag_byte);
        serving += heat.on_all_ranks * self.row_ns(kernels, width) + segments;
        if width.tiles > 1 && self.demand.trains && self.table.optimizer.needs_row_norms() {
            // The gradients are summed once more, for norms that go to the band's other tiles.
            let norm_bytes = heat.on_all_ranks * WORD * (width.tiles - 1) as f64;
            serving += ranks * ids * each_id / 2.0 + 2.0 * norm_bytes * wire_byte;
            serving += heat.on_all_ranks * costs.norm_row;
        }
        // The owner is at the other end for every rank but itself, and does not ask itself.
        serving += (ranks - 2.0).max(0.0) * asking;

        let buffers = self.passes * (ranks - 1.0) * message + ranks * ids * self.grouping_bytes();
        let mut shared = Load::new(asking, home, self.passes * message * (ranks - 1.0).min(1.0));
        if !self.demand.pooled {
            shared.ns += self.ids * heat.share * self.local_sum_ns(value_bytes) * half;
        }
        let held = Load::new(serving, device, heat.rows * width.row_bytes);
        Charge { shared, own: held + Load::new(0.0, home, buffers) }
    }

    pub fn replica(&self, heat: Heat, device: Device) -> Load {
        self.replica_with(self.rates.costs.kernels(device), heat, device)
    }

    /// Each rank looks up its own ids, sums their gradients by row, sends those to every other
    /// rank, and makes the whole update itself.
    pub fn replica_with(&self, kernels: Kernels, heat: Heat, device: Device) -> Load {
        let Rates { costs, ranks, wire_byte, home, .. } = self.rates;
        let (ids, value_bytes) = (self.ids * heat.share, self.whole.columns * WORD);
        let bags = if self.demand.pooled { self.demand.bags_touched(heat.share) } else { ids };
        let each_id = kernels.id + value_bytes * kernels.id_byte;
        let segments = self.demand.features.len() as f64 * costs.segment;
        let mut ns = (ids * each_id + bags * value_bytes * kernels.bag_byte) / 2.0 + segments;
        let mut buffers = 0.0;
        if self.demand.trains {
            let sent = heat.on_one_rank * (WORD + value_bytes);
            let summed = ranks * heat.on_one_rank;
            ns += ids * self.local_sum_ns(value_bytes)
                + 2.0 * (ranks - 1.0) * (sent * wire_byte + costs.segment / 2.0)
                + summed * (each_id + value_bytes * kernels.bag_byte) / 2.0
                + heat.on_all_ranks * self.row_ns(kernels, self.whole);
            buffers = 2.0 * ranks * sent + (ids + summed) * GROUPING_BYTES;
        } else {
            ns += heat.on_one_rank * self.row_ns(kernels, self.whole);
        }
        Load::new(ns, device, heat.rows * self.whole.row_bytes) + Load::new(0.0, home, buffers)
    }

    pub fn bill(&self, bands: &[Band]) -> Bill {
        let place = |band: &Band, tile: usize| {
            let tile = &band.tiles[tile];
            (tile.owner.nearest(usize::MAX), tile.device, tile.columns.end)
        };
        let mut sorted: Vec<&Band> = bands.iter().collect();
        sorted.sort_by(|a, b| {
            (0..a.tiles.len()).map(|t| place(a, t)).cmp((0..b.tiles.len()).map(|t| place(b, t)))
        });
        let mut bill = Bill::default();
        for route in sorted.chunk_by(|a, b| a.tiles == b.tiles) {
            let heat: Heat = route.iter().map(|band| self.rows.heat(band.rows.clone())).sum();
            if heat.rows < self.table.rows as f64 {
                bill.shared.ns += self.splitting_ns(heat);
            }
            for tile in &route[0].tiles {
                let Owner::Rank(rank) = tile.owner else {
                    bill.shared += self.replica(heat, tile.device);
                    continue;
                };
                let width = match route[0].tiles.len() {
                    1 => self.whole,
                    tiles => Self::width(self.table, tile.columns.len(), tiles),
                };
                let Charge { shared, own } = self.tile(heat, width, tile.device);
                bill.shared += shared;
                bill.own.push((rank, own));
            }
        }
        bill.own.sort_by_key(|(rank, _)| *rank);
        bill.own.dedup_by(|(rank, load), (kept_rank, kept)| {
            let same = rank == kept_rank;
            *kept += if same { *load } else { Load::default() };
            same
        });
        bill
    }

    /// Reading a row for the first time in a step, and updating it.
    fn row_ns(&self, kernels: Kernels, width: Width) -> f64 {
        let bytes = self.whole.row_bytes * width.columns / self.whole.columns;
        (kernels.row + bytes * kernels.row_byte) * self.passes / 2.0
    }

    /// For each id, summing gradients by row before they are sent, which the host always does.
    fn local_sum_ns(&self, value_bytes: f64) -> f64 {
        let Kernels { id, id_byte, .. } = self.rates.costs.cpu;
        id + value_bytes * id_byte / 2.0
    }

    fn grouping_bytes(&self) -> f64 {
        if self.demand.trains { GROUPING_BYTES } else { 0.0 }
    }
}
