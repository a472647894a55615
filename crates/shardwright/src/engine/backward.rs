//! pack gradients -> exchange sizes -> exchange ids and gradients -> group by row -> update
//!
//! One exchange carries all of a step's calls, so each row is updated once, with its whole gradient.

use super::Engine;
use super::norms::share_norms;
use super::shares::{Summed, Target, list_shares, pack, sum_before_sending, unpack};
use super::stats::Phase;
use crate::digest::digest;
use crate::error::{Error, Result, ensure};
use crate::kernel::{Gradient, Part, Rule};
use crate::layout::Device;
use crate::memory::Buffer;
use crate::peers::{Announcement, Operation};
use crate::route::Call;
use crate::store::{Strip, Update};
use crate::table::Hyperparameters;
use crate::threads;

/// A forward call, with the gradient of each output that got one.
pub struct Recorded<'a> {
    pub call: &'a Call,
    pub gradients: Vec<Option<&'a [f32]>>,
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
        self.traffic.count_updates(rank, &targets, &updates);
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
        ensure!(!self.for_inference, Call, "a quantized model cannot be trained.");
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
