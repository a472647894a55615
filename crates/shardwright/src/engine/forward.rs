//! route ids -> exchange sizes -> exchange ids -> pool or gather -> exchange rows -> assemble

use super::Engine;
use super::assemble::{assemble, output_windows};
use super::lookups::{look_up_own, serve};
use super::outgoing::Outgoing;
use super::stats::Phase;
use crate::error::{Error, Result};
use crate::memory::{Buffer, release_idle_buffers};
use crate::peers::{Announcement, InFlight, Message, Operation};
use crate::route::{Batch, Blocks, Call, Destination, RawBatch};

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
            let request = request.expect("no rank announces a prefetched batch twice");
            let (call, outputs) = engine.respond(request)?;
            engine.traffic.count_call(mode.collection, &call, mode.records_gradients);
            Ok((call, outputs))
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

    /// Serves the other ranks' ids, and gathers the rows for this rank's.
    pub(super) fn fetch(
        &mut self,
        outgoing: Outgoing,
        flight: InFlight,
    ) -> Result<(Call, Vec<Buffer<f32>>)> {
        let (rank, requests) = (self.peers.rank, self.peers.wait(flight)?);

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
        Ok((outgoing.call, outputs))
    }

    fn respond(&mut self, request: Request) -> Result<(Call, Vec<Buffer<f32>>)> {
        let (mut call, mut outputs) = self.fetch(request.outgoing, request.flight)?;
        call.rows_of_ids = outputs.split_off(call.output_count());
        self.meter.enter(Phase::CountIds);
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
