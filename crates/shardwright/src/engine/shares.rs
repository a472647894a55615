//! A step's gradients on their way from the calls that got them to the tiles that they update.

use std::collections::BTreeMap;

use super::Plan;
use crate::kernel::{Bags, Gradient, Part, Pool, Totals, VectorPath};
use crate::layout::{Device, Tile};
use crate::memory::{Buffer, Matrix, MatrixMut};
use crate::peers::Message;
use crate::route::{Blocks, Call, Pooling, Segment, decode, encode};
use crate::table::Hyperparameters;
use crate::threads;

/// Gradients for one route, over all of its table's columns.
#[derive(Clone, Copy)]
pub(super) struct Share<'a> {
    table: usize,
    route: usize,
    pub pooled: bool,
    part: Part<'a>,
}

/// A route's shares, summed into one row for each distinct id.
pub(super) struct Summed {
    pub table: usize,
    pub route: usize,
    pub ids: Buffer<u32>,
    pub rows: Buffer<f32>,
}

/// A tile on this rank that takes an update.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub table: usize,
    pub route: usize,
    pub tile: &'a Tile,
}

impl Target<'_> {
    /// Tells one from another, and sorts them by device.
    pub fn key(&self) -> (Device, usize, usize, usize) {
        (self.tile.device, self.table, self.route, self.tile.columns.start)
    }
}

/// Adds a call's shares to the list, and sets the bit of each table that they step.
pub(super) fn list_shares<'a>(
    call: &'a Call,
    gradients: &[Option<&'a [f32]>],
    settings: &[Hyperparameters],
    shares: &mut Vec<Share<'a>>,
    stepping: &mut [u32],
) {
    for destination in call.visible() {
        let (table, (rows, columns)) = (destination.table, call.shape(destination.output));
        let Some(values) = gradients[destination.output].filter(|_| !settings[table].frozen) else {
            continue;
        };
        stepping[table / 32] |= 1 << (table % 32);
        let gradients =
            Matrix::new(values, rows, columns).with_columns(destination.columns.clone());
        shares.extend(destination.asks.iter().map(|ask| {
            let (rows, scales) = (ask.targets.as_deref(), ask.scales.as_deref());
            let part = Part { bags: ask.bags(), gradients, rows, scales };
            Share {
                table,
                route: ask.route,
                pooled: destination.pooling != Pooling::Sequence,
                part,
            }
        }));
    }
}

/// Takes out and sums the shares that are smaller that way on the wire: those of sequences, which
/// have a row for every id, and those of replicas, which go to every rank.
pub(super) fn sum_before_sending(
    path: VectorPath,
    plan: &Plan,
    rank: usize,
    shares: &mut Vec<Share<'_>>,
) -> Vec<Summed> {
    let mut by_route: BTreeMap<_, Vec<Part<'_>>> = BTreeMap::new();
    shares.retain(|share| {
        let route = plan.route(share.table, share.route);
        let summed = route.holders != [rank] && (!share.pooled || route.is_replicated());
        if summed {
            by_route.entry((share.table, share.route)).or_default().push(share.part);
        }
        !summed
    });
    let size = |part: &Part<'_>| part.bags.ids.len() * part.gradients.columns() * size_of::<f32>();
    let bytes = by_route.values().flatten().map(size).sum();
    let mut slots: Vec<_> = by_route.into_iter().map(|entry| (entry, None)).collect();
    threads::for_each(&mut slots, bytes, |((route, parts), slot)| {
        let gradient = Gradient::new(parts, parts[0].gradients.columns());
        *slot = Some(Summed::new(path, *route, gradient));
    });
    slots.into_iter().filter_map(|(_, summed)| summed).collect()
}

impl Summed {
    pub fn new(path: VectorPath, (table, route): (usize, usize), gradient: Gradient<'_>) -> Self {
        let (count, columns) = (gradient.ids().len(), gradient.columns());
        let mut rows = Buffer::new(count * columns);
        let output = MatrixMut::new(&mut rows, count, columns);
        path.run(Totals { gradient: &gradient, range: 0..count, output });
        Self { table, route, ids: gradient.into_ids(), rows }
    }

    pub fn part(&self) -> Part<'_> {
        let gradients = Matrix::new(&self.rows, self.ids.len(), self.rows.len() / self.ids.len());
        Part { bags: Bags::single(&self.ids), gradients, rows: None, scales: None }
    }

    pub fn share(&self) -> Share<'_> {
        Share { table: self.table, route: self.route, pooled: false, part: self.part() }
    }
}

/// A message for each rank: the header, segments, and their blocks. This
/// rank's own shares are read where they are.
pub(super) fn pack(
    path: VectorPath,
    plan: &Plan,
    (rank, world_size): (usize, usize),
    shares: &[Share<'_>],
    header: &[u32],
) -> Vec<Message> {
    let mut by_peer = vec![Vec::new(); world_size];
    for share in shares {
        for &peer in plan.route(share.table, share.route).holders.iter().filter(|&&p| p != rank) {
            by_peer[peer].push(share);
        }
    }
    let (mut outbox, mut layouts) = (Vec::new(), Vec::new());
    for (peer, shares) in by_peer.iter().enumerate() {
        let segments: Vec<_> = (shares.iter())
            .map(|&&Share { table, route, pooled, part }| Segment {
                table,
                route,
                pooled,
                bags: part.bags,
            })
            .collect();
        let start = header.len() + Segment::encoded_words(&segments);
        let blocks = Blocks::new(&segments, &plan.routes, peer, start);
        let mut message = Message::new(blocks.size);
        message[..header.len()].copy_from_slice(header);
        encode(&segments, &mut message[header.len()..]);
        outbox.push(message);
        layouts.push(blocks);
    }

    let most_bags = by_peer.iter().flatten().map(|share| share.part.bags.count()).max();
    let in_order = Buffer::collect(most_bags.unwrap_or(0), 0..);
    let bytes = outbox.iter().map(|message| size_of_val(&**message)).sum();
    let tasks =
        (by_peer.iter().zip(layouts).zip(&mut outbox)).flat_map(|((shares, blocks), words)| {
            blocks
                .write(words)
                .map(|(block, output)| (shares[block.segment].part, block.tile, output))
        });
    threads::for_each(tasks, bytes, |(part, tile, output)| {
        let ids = part.rows.unwrap_or_else(|| &in_order[..part.bags.count()]);
        let source = part.gradients.with_columns(tile.columns.clone());
        let bags = Bags { ids, ends: None, weights: part.scales };
        path.run(Pool {
            source,
            bags,
            range: 0..ids.len(),
            output,
            targets: None,
            accumulate: false,
        });
    });
    outbox
}

/// Every rank's parts for this rank's tiles, in rank order.
pub(super) fn unpack<'p, 'g>(
    plan: &'p Plan,
    rank: usize,
    own: &[Share<'g>],
    inbox: &'g [Message],
    first_word: usize,
) -> Vec<(Target<'p>, Part<'g>)> {
    let mut parts = Vec::new();
    for (peer, message) in inbox.iter().enumerate() {
        if peer == rank {
            for &Share { table, route, part, .. } in own {
                parts.extend(plan.route(table, route).tiles_on(rank).map(|tile| {
                    let gradients = part.gradients.with_columns(tile.columns.clone());
                    (Target { table, route, tile }, Part { gradients, ..part })
                }));
            }
            continue;
        }
        let segments = decode(&message[first_word..]);
        let start = first_word + Segment::encoded_words(&segments);
        for (block, gradients) in Blocks::new(&segments, &plan.routes, rank, start).read(message) {
            let Segment { table, route, bags, .. } = segments[block.segment];
            let part = Part { bags, gradients, rows: None, scales: None };
            parts.push((Target { table, route, tile: block.tile }, part));
        }
    }
    parts
}
