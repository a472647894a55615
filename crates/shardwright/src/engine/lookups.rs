//! Turns other ranks' requests, and this rank's own share, into look-ups for the stores.

use super::Plan;
use super::outgoing::overwrites;
use crate::error::Result;
use crate::layout::Device;
use crate::memory::MatrixMut;
use crate::peers::Message;
use crate::route::{Blocks, Call, Destination, Pooling, Segment, decode};
use crate::store::{Lookup, Stores, Strip};

/// Look-ups, gathered so that each store is called once.
#[derive(Default)]
struct Lookups<'a>([Vec<Lookup<'a>>; Device::ALL.len()]);

impl<'a> Lookups<'a> {
    fn push(&mut self, device: Device, lookup: Lookup<'a>) {
        self.0[device as usize].push(lookup);
    }

    fn run(self, stores: &Stores) -> Result<()> {
        let mut busy = Device::ALL.into_iter().zip(self.0).filter(|(_, list)| !list.is_empty());
        busy.try_for_each(|(device, mut list)| stores.get(device)?.lookup(&mut list))
    }
}

/// The reply to each request. They have their right sizes even if a store fails.
pub(super) fn serve(
    stores: &Stores,
    plan: &Plan,
    rank: usize,
    requests: &[Message],
) -> (Vec<Message>, Result<()>) {
    let asked: Vec<_> = requests.iter().map(|request| decode(request)).collect();
    let layouts: Vec<_> = asked.iter().map(|s| Blocks::new(s, &plan.routes, rank, 0)).collect();
    let mut replies: Vec<_> = layouts.iter().map(|blocks| Message::new(blocks.size)).collect();

    let mut lookups = Vec::new();
    for ((segments, blocks), reply) in asked.iter().zip(layouts).zip(&mut replies) {
        for (block, output) in blocks.write(reply) {
            let Segment { table, route, bags, .. } = segments[block.segment];
            let strip = Strip { table, columns: block.tile.columns.clone() };
            let base = plan.route(table, route).base;
            lookups.push((block.tile.device, Lookup { strip, base, bags, output, targets: None }));
        }
    }
    // Table by table, so that rows which several ranks want are still in the cache.
    lookups.sort_by_key(|(_, lookup)| lookup.strip.table);
    let mut by_device = Lookups::default();
    lookups.into_iter().for_each(|(device, lookup)| by_device.push(device, lookup));
    let outcome = by_device.run(stores);
    (replies, outcome)
}

/// Writes this rank's own rows straight into the outputs, and zeroes what nothing will write.
pub(super) fn look_up_own(
    stores: &Stores,
    plan: &Plan,
    rank: usize,
    call: &Call,
    windows: &mut [MatrixMut<'_, f32>],
) -> Result<()> {
    let mut lookups = Lookups::default();
    for (destination, window) in call.destinations.iter().zip(windows) {
        let Destination { table, asks, pooling, .. } = destination;
        if *pooling != Pooling::Sequence && asks.first().is_none_or(|ask| ask.targets.is_some()) {
            // Some samples get nothing from the first ask.
            (0..window.as_matrix().rows()).for_each(|sample| window.row_mut(sample).fill(0.0));
        }
        let window = &*window;
        for (_, ask) in asks.iter().enumerate().filter(|(place, _)| overwrites(destination, *place))
        {
            let route = plan.route(*table, ask.route);
            for tile in route.tiles_on(rank) {
                // SAFETY: a route's tiles share no column, and a sequence's asks no row.
                let output = unsafe { window.alias() }.with_columns(tile.columns.clone());
                let strip = Strip { table: *table, columns: tile.columns.clone() };
                let (bags, targets) = (ask.bags(), ask.targets.as_deref());
                lookups
                    .push(tile.device, Lookup { strip, base: route.base, bags, output, targets });
            }
        }
    }
    lookups.run(stores)
}
