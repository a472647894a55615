//! pack gradients -> exchange sizes -> exchange ids and gradients -> group by row -> update
//!
//! One exchange carries all of a step's calls, so each row is updated once, with its whole gradient.

use std::collections::BTreeMap;

use super::norms::share_norms;
use super::stats::Phase;
use super::{Engine, Plan};
use crate::digest::digest;
use crate::error::{Error, Result, ensure};
use crate::kernel::{Bags, Gradient, Part, Pool, Rule, Totals, VectorPath};
use crate::layout::{Device, Tile};
use crate::memory::{Buffer, Matrix, MatrixMut};
use crate::peers::{Announcement, Message, Operation};
use crate::route::{Blocks, Call, Pooling, Segment, decode, encode};
use crate::store::{Strip, Update};
use crate::table::Hyperparameters;
use crate::threads;

/// A forward call, with the gradient of each output that got one.
pub struct Recorded<'a> {
    pub call: &'a Call,
    pub gradients: Vec<Option<&'a [f32]>>,
}

/// Gradients for one route, over all of its table's columns.
#[derive(Clone, Copy)]
struct Share<'a> {
    table: usize,
    route: usize,
    pooled: bool,
    part: Part<'a>,
}

/// A route's shares, summed into one row for each distinct id.
struct Summed {
    table: usize,
    route: usize,
    ids: Buffer<u32>,
    rows: Buffer<f32>,
}

/// A tile on this rank that takes an update.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub table: usize,
    pub route: usize,
    pub tile: &'a Tile,
}

impl Engine {
    /// Collective. Takes one optimizer step on every table for which any rank has a gradient.
    pub fn backward(
        &mut self,
        step: Result<(Vec<Recorded<'_>>, Vec<Hyperparameters>)>,
    ) -> Result<()> {
        self.metered(Phase::PackGradients, |engine| engine.exchange_and_update(step))
    }

    fn exchange_and_update(
        &mut self,
        step: Result<(Vec<Recorded<'_>>, Vec<Hyperparameters>)>,
    ) -> Result<()> {
        let (rank, plan, tables) = (self.peers.rank, &self.plan, &self.tables);
        let (recorded, settings, outcome) = match step.and_then(|step| self.check_step(step)) {
            Ok((recorded, settings)) => (recorded, settings, Ok(())),
            Err(error) => (Vec::new(), Vec::new(), Err(error)),
        };
        // A call from before a reshard is routed again.
        let rerouted: Vec<_> = (recorded.iter().map(|recorded| recorded.call))
            .map(|call| {
                (call.epoch != plan.epoch).then(|| call.routed(&plan.routes, plan.epoch, rank))
            })
            .collect();
        let mut stepping = vec![0_u32; tables.len().div_ceil(32)];
        let mut shares = Vec::new();
        for (recorded, rerouted) in recorded.iter().zip(&rerouted) {
            let call = rerouted.as_ref().unwrap_or(recorded.call);
            list_shares(call, &recorded.gradients, &settings, &mut shares, &mut stepping);
        }
        let summed = sum_before_sending(self.path, plan, rank, &mut shares);
        let mut shares: Vec<_> = summed.iter().map(Summed::share).chain(shares).collect();
        shares.sort_by_key(|share| share.pooled);
        let outbox = pack(self.path, plan, (rank, self.world.size), &shares, &stepping);

        self.meter.enter(Phase::ExchangeGradients);
        let describe = &|fact: usize| match fact.checked_sub(1) {
            Some(table) => format!("the optimizer settings of table {:?}", tables[table].name),
            None => "the model that it is calling".to_owned(),
        };
        let mut operation =
            Operation { describe, ..self.operation("a backward pass", Error::Call) };
        operation.facts.extend(settings.iter().map(|settings| digest(&settings.bits())));
        let tell = |_: &(), peer: usize| Announcement { size: outbox[peer].size(), token: 0 };
        let ((), told) = self.peers.announce(&operation, outcome, tell)?;
        let sizes: Vec<_> = told.iter().map(|announcement| announcement.size).collect();
        let inbox = self.peers.exchange(outbox, &sizes)?;

        self.meter.enter(Phase::Reduce);
        for (table, step) in self.steps.iter_mut().enumerate() {
            *step +=
                u64::from(inbox.iter().any(|words| words[table / 32] >> (table % 32) & 1 == 1));
        }
        let parts = unpack(plan, rank, &shares, &inbox, stepping.len());
        let (targets, mut updates) = self.group_by_row(parts, &settings);
        let by_device = || {
            let counts = Device::ALL.map(|d| targets.iter().filter(|t| t.tile.device == d).count());
            (Device::ALL.into_iter().zip(counts))
                .scan(0, |end, (d, count)| Some((d, std::mem::replace(end, *end + count)..*end)))
                .filter(|(_, range)| !range.is_empty())
        };
        let reduced =
            by_device().try_for_each(|(d, range)| self.stores.get(d)?.reduce(&mut updates[range]));
        plan.confirm(&mut self.peers, "a gradient reduction", reduced)?;

        self.meter.enter(Phase::ExchangeNorms);
        share_norms(&mut self.peers, plan, &targets, &mut updates)?;

        self.meter.enter(Phase::Update);
        let updated =
            by_device().try_for_each(|(d, range)| self.stores.get_mut(d)?.update(&updates[range]));
        plan.confirm(&mut self.peers, "an update", updated)
    }

    fn check_step<'a>(
        &self,
        (recorded, settings): (Vec<Recorded<'a>>, Vec<Hyperparameters>),
    ) -> Result<(Vec<Recorded<'a>>, Vec<Hyperparameters>)> {
        let (groups, tables) = (settings.len(), self.tables.len());
        ensure!(groups == tables, Call, "the optimizer has {groups} groups for {tables} tables.");
        settings.iter().zip(&*self.tables).try_for_each(|(s, table)| s.check(&table.name))?;
        Ok((recorded, settings))
    }

    /// An update for each target, in order of device.
    fn group_by_row<'p, 'g>(
        &self,
        mut parts: Vec<(Target<'p>, Part<'g>)>,
        settings: &[Hyperparameters],
    ) -> (Vec<Target<'p>>, Vec<Update<'g>>) {
        let key = |t: &Target<'_>| (t.tile.device, t.table, t.route, t.tile.columns.start);
        // A stable sort, so each row's gradients are added in rank order, and replicas stay equal.
        parts.sort_by_key(|(target, _)| key(target));
        let mut groups: Vec<_> =
            parts.chunk_by(|a, b| key(&a.0) == key(&b.0)).map(|group| (group, None)).collect();
        let bytes = parts.iter().map(|(_, part)| part.bags.ids.len() * SORT_BYTES_PER_ID).sum();
        threads::for_each(&mut groups, bytes, |(group, gradient)| {
            let parts: Vec<_> = group.iter().map(|(_, part)| *part).collect();
            *gradient = Some(Gradient::new(&parts, group[0].0.tile.columns.len()));
        });
        let updates = groups.into_iter().filter_map(|(group, gradient)| {
            let (target @ Target { table, route, tile }, gradient) = (group[0].0, gradient?);
            let (route, spec) = (self.plan.route(table, route), &self.tables[table]);
            let needs_norms = spec.optimizer.needs_row_norms() && route.tiles.len() > 1;
            let update = Update {
                strip: Strip { table, columns: tile.columns.clone() },
                base: route.base,
                rule: Rule::new(spec, &settings[table], self.steps[table], self.world.size),
                norms: needs_norms.then(|| Buffer::new(gradient.ids().len())),
                gradient,
            };
            Some((target, update))
        });
        updates.unzip()
    }
}

/// About how much memory grouping touches for each id, over all of its passes.
const SORT_BYTES_PER_ID: usize = 64;

/// Adds a call's shares to the list, and sets the bit of each table that they step.
fn list_shares<'a>(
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
fn sum_before_sending(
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
    threads::for_each(&mut slots, bytes, |(((table, route), parts), slot)| {
        let gradient = Gradient::new(parts, parts[0].gradients.columns());
        let (count, columns) = (gradient.ids().len(), gradient.columns());
        let mut rows = Buffer::new(count * columns);
        let output = MatrixMut::new(&mut rows, count, columns);
        path.run(Totals { gradient: &gradient, range: 0..count, output });
        *slot = Some(Summed { table: *table, route: *route, ids: gradient.into_ids(), rows });
    });
    slots.into_iter().filter_map(|(_, summed)| summed).collect()
}

impl Summed {
    fn share(&self) -> Share<'_> {
        let gradients = Matrix::new(&self.rows, self.ids.len(), self.rows.len() / self.ids.len());
        let part = Part { bags: Bags::single(&self.ids), gradients, rows: None, scales: None };
        Share { table: self.table, route: self.route, pooled: false, part }
    }
}

/// A message for each rank: the bits of the tables that step, segments, and their blocks. This
/// rank's own shares are read where they are.
fn pack(
    path: VectorPath,
    plan: &Plan,
    (rank, world_size): (usize, usize),
    shares: &[Share<'_>],
    stepping: &[u32],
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
        let start = stepping.len() + Segment::encoded_words(&segments);
        let blocks = Blocks::new(&segments, &plan.routes, peer, start);
        let mut message = Message::new(blocks.size);
        message[..stepping.len()].copy_from_slice(stepping);
        encode(&segments, &mut message[stepping.len()..]);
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
fn unpack<'p, 'g>(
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
