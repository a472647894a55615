//! route ids -> exchange sizes -> exchange ids -> pool or gather -> exchange rows -> assemble

use std::sync::Arc;

use super::stats::Phase;
use super::{Engine, Plan};
use crate::error::{Error, Result};
use crate::kernel::{Bags, Pool, VectorPath};
use crate::layout::Device;
use crate::memory::{Buffer, Matrix, MatrixMut, release_idle_buffers};
use crate::peers::{Announcement, InFlight, Message, Operation, Size};
use crate::route::{
    Ask, Batch, Blocks, Call, Destination, DistinctIds, Pooling, RawBatch, Segment, decode, encode,
};
use crate::store::{Lookup, Stores, Strip};
use crate::threads;

/// Which forward call this is. All but `learns_weights` must be the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mode {
    pub collection: usize,
    pub training: bool,
    pub records_gradients: bool,
    /// False where the backward pass will only hold its gradients for a later one.
    pub syncs: bool,
    /// Whether the per-id weights need gradients.
    pub learns_weights: bool,
}

/// An ask as it is sent to another rank.
struct Errand {
    destination: usize,
    ask: usize,
    distinct: Option<Arc<DistinctIds>>,
}

/// A routed batch, with what each rank is asked for in the order of its message.
struct Outgoing {
    call: Call,
    errands: Vec<Vec<Errand>>,
}

/// A call whose ids are on their way to their owners.
pub struct Request {
    mode: Mode,
    outgoing: Outgoing,
    flight: InFlight,
    /// Its number among the prefetched ones, from 1. Others have 0.
    serial: u64,
    /// Of a prefetched batch.
    fingerprint: u64,
}

impl Engine {
    /// Collective. Looks up a batch, and returns the call with its outputs.
    ///
    /// `prefetched` is used if every rank brings the same, and the batch and the plan
    /// are still what they were.
    pub fn forward(
        &mut self,
        mode: Mode,
        raw: Result<RawBatch<'_>>,
        prefetched: Option<Request>,
    ) -> Result<(Call, Vec<Buffer<f32>>)> {
        release_idle_buffers();
        self.metered(Phase::Route, |engine| {
            let operation = engine.operation(engine.describe("forward", mode), Error::Batch);
            let asks_for = |mode: Mode| (mode.collection, mode.learns_weights);
            let prefetched = prefetched.filter(|request| {
                let unchanged =
                    raw.as_ref().is_ok_and(|raw| raw.fingerprint() == request.fingerprint);
                unchanged
                    && asks_for(request.mode) == asks_for(mode)
                    && request.outgoing.call.epoch == engine.plan.epoch
            });
            let mut request = match prefetched {
                Some(request) => engine.confirm_prefetched(&operation, request)?,
                None => engine.request(&operation, mode, &raw)?,
            };
            if request.is_none() {
                // Only some ranks had the batch prefetched, so all start again without.
                request = engine.request(&operation, mode, &raw)?;
            }
            engine.respond(request.expect("no rank announces a prefetched batch twice"))
        })
    }

    /// Collective. Starts a later [`forward`](Self::forward). If any rank has no batch or a bad
    /// one, all get `None`, and that forward finds the fault in its turn.
    pub fn prefetch(&mut self, mode: Mode, raw: Result<RawBatch<'_>>) -> Result<Option<Request>> {
        self.metered(Phase::Route, |engine| {
            let operation = engine.operation(engine.describe("prefetch", mode), Error::Call);
            engine.prefetches += 1;
            let (serial, fingerprint) =
                (engine.prefetches, raw.as_ref().map_or(0, RawBatch::fingerprint));
            match engine.request(&operation, mode, &raw) {
                Ok(request) => Ok(request.map(|r| Request { serial, fingerprint, ..r })),
                Err(Error::Batch(_)) => Ok(None),
                Err(error) => Err(error),
            }
        })
    }

    fn describe(&self, verb: &str, mode: Mode) -> String {
        format!(
            "a {verb} of {} ({} mode, gradients {})",
            self.collections[mode.collection].name,
            if mode.training { "train" } else { "eval" },
            match (mode.records_gradients, mode.syncs) {
                (false, _) => "off",
                (true, false) => "held by no_sync()",
                (true, true) => "on",
            }
        )
    }

    /// `None` if some other rank announced a prefetched batch instead.
    fn request(
        &mut self,
        operation: &Operation<'_>,
        mode: Mode,
        raw: &Result<RawBatch<'_>>,
    ) -> Result<Option<Request>> {
        let (rank, collection) = (self.peers.rank, &self.collections[mode.collection]);
        let prepared = raw.clone().and_then(|raw| {
            let batch = Batch::new(&raw, collection, &self.tables, self.on_bad_id, rank)?;
            let call = Call::new(batch, collection, &self.tables, mode.learns_weights);
            let call = call.routed(&self.plan.routes, self.plan.epoch, rank);
            let outgoing = Outgoing::new(call, &self.plan, rank, self.world.size);
            let outbox: Vec<_> = (0..self.world.size).map(|peer| outgoing.message(peer)).collect();
            Ok((outgoing, outbox))
        });

        self.meter.enter(Phase::ExchangeIds);
        let tell = |(_, outbox): &(_, Vec<Message>), peer: usize| Announcement {
            size: outbox[peer].size(),
            token: 0,
        };
        let ((outgoing, outbox), told) = self.peers.announce(operation, prepared, tell)?;
        if told.iter().any(|announcement| announcement.token != 0) {
            return Ok(None);
        }
        let sizes: Vec<_> = told.iter().map(|announcement| announcement.size).collect();
        let flight = self.peers.post(outbox, &sizes)?;
        Ok(Some(Request { mode, outgoing, flight, serial: 0, fingerprint: 0 }))
    }

    fn confirm_prefetched(
        &mut self,
        operation: &Operation<'_>,
        request: Request,
    ) -> Result<Option<Request>> {
        self.meter.enter(Phase::ExchangeIds);
        let tell = |r: &Request, _| Announcement { token: r.serial, ..Announcement::default() };
        let (request, told) = self.peers.announce(operation, Ok(request), tell)?;
        Ok(told.iter().all(|other| other.token == request.serial).then_some(request))
    }

    fn respond(&mut self, request: Request) -> Result<(Call, Vec<Buffer<f32>>)> {
        let (Request { outgoing, flight, .. }, rank) = (request, self.peers.rank);
        let requests = self.peers.wait(flight)?;

        self.meter.enter(Phase::LookUp);
        let (replies, served) = serve(&self.stores, &self.plan, rank, &requests);
        let layouts: Vec<_> = (0..self.world.size)
            .map(|peer| Blocks::new(&outgoing.segments(peer), &self.plan.routes, peer, 0))
            .collect();
        let sizes: Vec<_> = layouts.iter().map(|blocks| blocks.size).collect();
        self.meter.enter(Phase::ExchangeRows);
        let flight = self.peers.post(replies, &sizes)?;

        // This rank's own share, straight into the outputs, while the rest is on the wire.
        self.meter.enter(Phase::LookUp);
        let call = &outgoing.call;
        let mut outputs: Vec<_> = call.shapes.iter().map(|(r, c)| Buffer::new(r * c)).collect();
        let mut windows = output_windows(call, &mut outputs);
        let own = look_up_own(&self.stores, &self.plan, rank, call, &mut windows);

        self.meter.enter(Phase::ExchangeRows);
        let replies = self.peers.wait(flight)?;
        self.plan.confirm(&mut self.peers, "a look-up", served.and(own))?;

        self.meter.enter(Phase::Assemble);
        assemble(self.path, &outgoing, layouts, &replies, windows);
        let mut call = outgoing.call;
        call.rows_of_ids = outputs.split_off(call.output_count());
        self.count_ids(&call);
        Ok((call, outputs))
    }

    fn count_ids(&mut self, call: &Call) {
        let rank = self.peers.rank;
        for Destination { feature, table, asks, .. } in call.visible() {
            self.meter.bad_ids[*table] += call.batch.features[*feature].bad_ids as u64;
            for ask in asks {
                let route = self.plan.route(*table, ask.route);
                let own = route.tiles_on(rank).next().map(|_| rank);
                for server in route.remote_servers(rank).chain(own) {
                    self.meter.ids[*table][server] += ask.bags().ids.len() as u64;
                }
            }
        }
    }
}

/// Whether an ask's rows are written to the output. A pooled feature's later asks are added to it.
fn overwrites(destination: &Destination, ask: usize) -> bool {
    ask == 0 || destination.pooling == Pooling::Sequence
}

impl Outgoing {
    fn new(call: Call, plan: &Plan, rank: usize, world_size: usize) -> Self {
        let mut errands: Vec<Vec<Errand>> = (0..world_size).map(|_| Vec::new()).collect();
        for (index, destination) in call.destinations.iter().enumerate() {
            for (place, ask) in destination.asks.iter().enumerate() {
                let route = plan.route(destination.table, ask.route);
                // A store only overwrites, so rows to be added come as a message from this rank.
                let to_self = !overwrites(destination, place) && route.tiles_on(rank).count() > 0;
                let mut distinct = None;
                for peer in route.remote_servers(rank).chain(to_self.then_some(rank)) {
                    if destination.pooling == Pooling::Sequence {
                        distinct.get_or_insert_with(|| Arc::new(ask.distinct_ids()));
                    }
                    let distinct = distinct.clone();
                    errands[peer].push(Errand { destination: index, ask: place, distinct });
                }
            }
        }
        for list in &mut errands {
            list.sort_by_key(|errand| errand.distinct.is_none());
        }
        Self { call, errands }
    }

    fn ask(&self, errand: &Errand) -> &Ask {
        &self.call.destinations[errand.destination].asks[errand.ask]
    }

    fn segments(&self, peer: usize) -> Vec<Segment<'_>> {
        let segments = self.errands[peer].iter().map(|errand| Segment {
            table: self.call.destinations[errand.destination].table,
            route: self.ask(errand).route,
            pooled: errand.distinct.is_none(),
            bags: match &errand.distinct {
                Some(distinct) => Bags::single(&distinct.ids),
                None => self.ask(errand).bags(),
            },
        });
        segments.collect()
    }

    fn message(&self, peer: usize) -> Message {
        let segments = self.segments(peer);
        if segments.is_empty() {
            return Message::new(Size::default());
        }
        let mut message = Message::new(Size::exact(Segment::encoded_words(&segments)));
        encode(&segments, &mut message);
        message
    }
}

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
fn serve(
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

/// Each destination's columns of its output.
fn output_windows<'a>(call: &Call, outputs: &'a mut [Buffer<f32>]) -> Vec<MatrixMut<'a, f32>> {
    let by_output = call.destinations.chunk_by(|a, b| a.output == b.output);
    (outputs.iter_mut().zip(&call.shapes).zip(by_output))
        .flat_map(|((output, &(rows, columns)), destinations)| {
            let widths = destinations.iter().map(|destination| destination.columns.len());
            MatrixMut::new(output, rows, columns).split_columns(widths)
        })
        .collect()
}

fn look_up_own(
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

/// Puts the replies' rows in their places, and turns sums into means.
fn assemble(
    path: VectorPath,
    outgoing: &Outgoing,
    layouts: Vec<Blocks<'_>>,
    replies: &[Message],
    windows: Vec<MatrixMut<'_, f32>>,
) {
    let call = &outgoing.call;
    let mut arrivals: Vec<Vec<(&Errand, _, Matrix<'_, f32>)>> = vec![Vec::new(); windows.len()];
    for ((errands, blocks), reply) in outgoing.errands.iter().zip(layouts).zip(replies) {
        for (block, rows) in blocks.read(reply) {
            let errand = &errands[block.segment];
            arrivals[errand.destination].push((errand, &block.tile.columns, rows));
        }
    }
    let in_order = Buffer::collect(call.batch.samples, 0..);
    let bytes = replies.iter().map(|reply| size_of_val(&**reply)).sum();
    let tasks = call.destinations.iter().zip(windows).zip(arrivals);
    threads::for_each(tasks, bytes, |((destination, mut window), mut arrivals)| {
        arrivals.sort_by_key(|(errand, ..)| errand.ask);
        for (errand, columns, source) in arrivals {
            let ids =
                errand.distinct.as_ref().map_or_else(|| &in_order[..source.rows()], |d| &d.places);
            path.run(Pool {
                source,
                bags: Bags::single(ids),
                range: 0..ids.len(),
                output: window.reborrow().with_columns(columns.clone()),
                targets: outgoing.ask(errand).targets.as_deref(),
                accumulate: !overwrites(destination, errand.ask),
            });
        }
        if destination.pooling == Pooling::Mean {
            let bags = call.batch.features[destination.feature].bags().enumerate();
            for (sample, bag) in bags.filter(|(_, bag)| bag.len() > 1) {
                window.row_mut(sample).iter_mut().for_each(|sum| *sum /= bag.len() as f32);
            }
        }
    });
}
