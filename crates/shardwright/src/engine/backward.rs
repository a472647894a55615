//! pack gradients -> exchange sizes -> exchange ids and gradients -> group by row -> update
//!
//! One exchange carries all of a step's calls, so each row is updated once, with its whole gradient.
//! A deferred update stops after grouping, and later takes the same path with what it held.

use super::Engine;
use super::held::{Factor, Held, Scaled, agree_on_factors, encode_factor};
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

/// What becomes of the gradients once they are at their tiles.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Update,
    Hold,
    UpdateFromHeld,
}

#[derive(Default)]
struct Step<'a> {
    recorded: Vec<Recorded<'a>>,
    settings: Vec<Hyperparameters>,
    /// Empty unless updates are deferred.
    factors: Vec<Factor>,
}

impl Engine {
    /// Collective. Takes one optimizer step on every table for which any rank has a gradient.
    pub fn backward(
        &mut self,
        step: Result<(Vec<Recorded<'_>>, Vec<Hyperparameters>)>,
    ) -> Result<()> {
        let step = step.map(|(recorded, settings)| Step { recorded, settings, factors: vec![] });
        self.metered(Phase::PackGradients, |engine| engine.deliver(Purpose::Update, step)).map(drop)
    }

    /// Collective. Adds the gradients to those that are held, once these are scaled by the
    /// factors. Returns the 2-norm of each table's whole gradient, if it has one.
    pub fn hold_gradients(
        &mut self,
        step: Result<(Vec<Recorded<'_>>, Vec<Hyperparameters>, Vec<Factor>)>,
    ) -> Result<Vec<Option<f64>>> {
        let step = step.map(|(recorded, settings, factors)| Step { recorded, settings, factors });
        self.metered(Phase::PackGradients, |engine| {
            let has_gradient = engine.deliver(Purpose::Hold, step)?;
            engine.meter.enter(Phase::ExchangeNorms);
            let norms = engine.held.norms(&mut engine.peers, engine.tables.len())?;
            Ok(has_gradient.into_iter().zip(norms).map(|(has, norm)| has.then_some(norm)).collect())
        })
    }

    /// Collective. Takes one optimizer step on every table that has a factor, and holds nothing.
    pub fn apply_held(&mut self, step: Result<(Vec<Hyperparameters>, Vec<Factor>)>) -> Result<()> {
        let step = step.map(|(settings, factors)| Step { recorded: vec![], settings, factors });
        self.metered(Phase::PackGradients, |engine| engine.deliver(Purpose::UpdateFromHeld, step))?;
        self.held = Held::default();
        Ok(())
    }

    /// Returns whether each table has a gradient.
    fn deliver(&mut self, purpose: Purpose, step: Result<Step<'_>>) -> Result<Vec<bool>> {
        let (rank, plan, tables) = (self.peers.rank, &self.plan, &self.tables);
        let (Step { recorded, settings, factors }, outcome) =
            match step.and_then(|step| self.check_step(step)) {
                Ok(step) => (step, Ok(())),
                Err(error) => (Step::default(), Err(error)),
            };
        // A call from before a reshard is routed again.
        let rerouted: Vec<_> = (recorded.iter().map(|recorded| recorded.call))
            .map(|call| {
                (call.epoch != plan.epoch).then(|| call.routed(&plan.routes, plan.epoch, rank))
            })
            .collect();
        // A bit for each table that gets a new gradient, and then the factors.
        let first_factor = tables.len().div_ceil(32);
        let mut header = vec![0_u32; first_factor];
        header.extend(factors.iter().map(encode_factor));
        let strays = self.held.rerouted(plan, tables, rank, &factors);
        let mut shares: Vec<_> = strays.iter().map(Summed::share).collect();
        for (recorded, rerouted) in recorded.iter().zip(&rerouted) {
            let call = rerouted.as_ref().unwrap_or(recorded.call);
            list_shares(call, &recorded.gradients, &settings, &mut shares, &mut header);
        }
        let summed = sum_before_sending(self.path, plan, rank, &mut shares);
        let mut shares: Vec<_> = summed.iter().map(Summed::share).chain(shares).collect();
        shares.sort_by_key(|share| share.pooled);
        let outbox = pack(self.path, plan, (rank, self.world.size), &shares, &header);

        self.meter.enter(Phase::ExchangeGradients);
        let describe = &|fact: usize| match fact.checked_sub(1) {
            Some(table) => format!("the optimizer settings of table {:?}", tables[table].name),
            None => "the model that it is calling".to_owned(),
        };
        let name = match purpose {
            Purpose::Update => "a backward pass",
            Purpose::Hold => "a backward pass with defer_update=True",
            Purpose::UpdateFromHeld => "fused_optimizer.step()",
        };
        let mut operation = Operation { describe, ..self.operation(name, Error::Call) };
        operation.facts.extend(settings.iter().map(|settings| digest(&settings.bits())));
        let tell = |_: &(), peer: usize| Announcement { size: outbox[peer].size(), token: 0 };
        let ((), told) = self.peers.announce(&operation, outcome, tell)?;
        let sizes: Vec<_> = told.iter().map(|announcement| announcement.size).collect();
        let inbox = self.peers.exchange(outbox, &sizes)?;

        self.meter.enter(Phase::Reduce);
        let factors = agree_on_factors(&inbox, first_factor..header.len(), tables)?;
        let has_gradient = Vec::from_iter((0..tables.len()).map(|table| {
            factors.get(table).is_some_and(Option::is_some)
                || inbox.iter().any(|words| words[table / 32] >> (table % 32) & 1 == 1)
        }));
        let held = self.held.in_place(plan, &factors);
        let mut parts = unpack(plan, rank, &shares, &inbox, header.len());
        parts.extend(held.iter().map(Scaled::part));
        let (targets, gradients) = group_by_row(parts);
        if purpose == Purpose::Hold {
            self.held = Held::new(self.path, plan, &targets, gradients);
            return Ok(has_gradient);
        }

        self.steps.iter_mut().zip(&has_gradient).for_each(|(step, &has)| *step += u64::from(has));
        let mut updates = self.updates(&targets, gradients, &settings);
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
        plan.confirm(&mut self.peers, "an update", updated).map(|()| has_gradient)
    }

    fn check_step<'a>(&self, step: Step<'a>) -> Result<Step<'a>> {
        ensure!(!self.for_inference, Call, "a quantized model cannot be trained.");
        let (groups, tables) = (step.settings.len(), self.tables.len());
        ensure!(groups == tables, Call, "the optimizer has {groups} groups for {tables} tables.");
        step.settings.iter().zip(&*self.tables).try_for_each(|(s, table)| s.check(&table.name))?;
        Ok(step)
    }

    fn updates<'g>(
        &self,
        targets: &[Target<'_>],
        gradients: Vec<Gradient<'g>>,
        settings: &[Hyperparameters],
    ) -> Vec<Update<'g>> {
        let update = |(&Target { table, route, tile }, gradient): (_, Gradient<'g>)| {
            let (route, spec) = (self.plan.route(table, route), &self.tables[table]);
            let needs_norms = spec.optimizer.needs_row_norms() && route.tiles.len() > 1;
            Update {
                strip: Strip { table, columns: tile.columns.clone() },
                base: route.base,
                rule: Rule::new(spec, &settings[table], self.steps[table], self.world.size),
                norms: needs_norms.then(|| Buffer::new(gradient.ids().len())),
                gradient,
            }
        };
        targets.iter().zip(gradients).map(update).collect()
    }
}

/// A gradient for each target, in order of device.
fn group_by_row<'p, 'g>(
    mut parts: Vec<(Target<'p>, Part<'g>)>,
) -> (Vec<Target<'p>>, Vec<Gradient<'g>>) {
    // A stable sort, so each row's gradients are added in rank order, and replicas stay equal.
    parts.sort_by_key(|(target, _)| target.key());
    let mut groups: Vec<_> =
        parts.chunk_by(|a, b| a.0.key() == b.0.key()).map(|group| (group, None)).collect();
    let bytes = parts.iter().map(|(_, part)| part.bags.ids.len() * SORT_BYTES_PER_ID).sum();
    threads::for_each(&mut groups, bytes, |(group, gradient)| {
        let parts: Vec<_> = group.iter().map(|(_, part)| *part).collect();
        *gradient = Some(Gradient::new(&parts, group[0].0.tile.columns.len()));
    });
    groups.into_iter().filter_map(|(group, gradient)| Some((group[0].0, gradient?))).unzip()
}

/// About how much memory grouping touches for each id, over all of its passes.
const SORT_BYTES_PER_ID: usize = 64;
