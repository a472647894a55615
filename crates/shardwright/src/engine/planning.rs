//! Plans for a job's own tables. Rank 0 plans and tells the others, so all have the same plan
//! whatever calibration or memory each sees.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::traffic::Traffic;
use super::{Engine, Setup};
use crate::digest::digest;
use crate::error::{Error, Result, ensure};
use crate::layout::{Device, Layout, PlanFile, Recipe, TileCount, World};
use crate::peers::{Message, Operation, Peers, Size};
use crate::planner::{self, Costs, Report, Request, Wishes};
use crate::table::Table;

/// Of what is free, the part that a new plan may take.
const SPARE_PART: f64 = 0.8;

/// What a running model is asked to plan for.
#[derive(Debug, Deserialize)]
pub struct Replan {
    pub wishes: Wishes,
    /// A rank to empty.
    pub drain: Option<i64>,
    /// On this rank's GPU. The engine knows of memory and disks itself.
    pub free_gpu_bytes: f64,
}

/// Collective. The layouts that a model starts with: those given, and the rest planned.
pub(super) fn first_plan(
    peers: &mut Peers,
    setup: &Setup,
    world: World,
    traffic: &Traffic,
) -> Result<Result<Vec<Layout>>> {
    let mut count = TileCount::default();
    let resolve = |(table, recipe): (_, &Option<_>)| {
        let resolve = |json| Recipe::from_json(json, table)?.resolve(table, world, setup.device);
        recipe.as_ref().map(|json| count.admit(resolve(json)?)).transpose()
    };
    let given: Result<Vec<_>> = setup.tables.iter().zip(&setup.recipes).map(resolve).collect();
    let planned = from_rank_0(peers, || {
        if given.is_err() || setup.recipes.iter().all(Option::is_some) {
            return Ok(None);
        }
        let demands = traffic.assumed(!setup.for_inference);
        let wishes = Wishes::pinning(&setup.recipes);
        let model = (&setup.tables[..], &demands[..]);
        let request = Request::new(model, world, setup.device, Costs::load()?, &wishes);
        let layouts = planner::plan(&request)?;
        Ok(Some(PlanFile::new(setup.tables.iter().map(|table| &*table.name).zip(&layouts))))
    })?;
    Ok(given.and_then(|given| {
        let mut planned = planned?.into_iter().flat_map(PlanFile::into_recipes);
        let layout = |(table, given): (&Table, Option<Layout>)| match (given, planned.next()) {
            (Some(layout), _) => Ok(layout),
            (None, Some(recipe)) => count.admit(recipe.resolve(table, world, setup.device)?),
            (None, None) => Err(Error::Plan(format!(
                "its plan leaves out table {:?}, which rank 0's does not. It must be the same \
                     on every rank.",
                table.name
            ))),
        };
        setup.tables.iter().zip(given).map(layout).collect()
    }))
}

impl Engine {
    /// Collective. Plans from the measured traffic and the plan in force, and moves nothing.
    pub fn replan(&mut self, replan: Result<Replan>) -> Result<Report> {
        let replan = replan.and_then(|replan| self.check_replan(replan));
        let general = self.operation("planning a reshard", Error::Reshard);
        let describe = &|fact| match fact {
            0 => (general.describe)(fact),
            _ => "the rank to drain, or the planner's settings".to_owned(),
        };
        let asked = replan.as_ref().map_or(0, |r| digest(&format!("{:?}", (&r.wishes, r.drain))));
        let (name, facts) = (general.name.clone(), vec![self.identity, asked]);
        let replan = self.peers.agree(&Operation { name, facts, describe, ..general }, replan)?;

        // A rank stays drained until a plan gives it a tile.
        let layouts = &self.plan.layouts;
        self.drained.retain(|&rank| layouts.iter().all(|l| l.tiles_on(rank).next().is_none()));
        let mut drained = self.drained.clone();
        drained
            .extend(replan.drain.map(|rank| rank as usize).filter(|r| !self.drained.contains(r)));

        let mut spare = Device::ALL.map(|device| self.headroom.share_of_free_bytes(device));
        spare[Device::Cuda as usize] = replan.free_gpu_bytes;
        let spare = self.peers.share(&spare.map(|bytes| bytes * SPARE_PART))?;
        let sums = sum_on_rank_0(&mut self.peers, &self.traffic.counts)?;
        let report = from_rank_0(&mut self.peers, || {
            let measured = self.traffic.demands(&sums, self.world.size);
            let demands = measured.unwrap_or_else(|| self.traffic.assumed(!self.for_inference));
            let (model, costs) = ((&self.tables[..], &demands[..]), Costs::load()?);
            planner::explain(&Request {
                current: layouts.iter().cloned().map(Some).collect(),
                spare: Some(spare),
                drained: &drained,
                ..Request::new(model, self.world, self.device, costs, &replan.wishes)
            })
        })??;
        self.drained = drained;
        Ok(report)
    }

    fn check_replan(&self, replan: Replan) -> Result<Replan> {
        self.check_no_move()?;
        let (rank, last) = (replan.drain.unwrap_or(0), self.world.size as i64 - 1);
        ensure!(
            (0..=last).contains(&rank),
            Plan,
            "rank {rank} cannot be drained: the job has ranks 0 to {last}."
        );
        Ok(replan)
    }
}

/// Collective. The outer error is the transport's, and the inner one the work's.
fn from_rank_0<T: Serialize + DeserializeOwned>(
    peers: &mut Peers,
    work: impl FnOnce() -> Result<T>,
) -> Result<Result<T>> {
    let outcome = (peers.rank == 0).then(work);
    let told = peers.share(&outcome)?.swap_remove(0);
    Ok(told.unwrap_or_else(|| Err(Error::Call("rank 0 sent no plan.".into()))))
}

/// Collective. Each rank sums one part, so that none has to take in every rank's whole vector.
fn sum_on_rank_0(peers: &mut Peers, values: &[f32]) -> Result<Vec<f32>> {
    let (rank, size) = (peers.rank, peers.size);
    let part = |rank: usize| values.len() * rank / size..values.len() * (rank + 1) / size;
    let message = |values: &[f32]| Message::from_bytes(bytemuck::cast_slice(values));
    let outbox = (0..size).map(|peer| message(&values[part(peer)])).collect();
    let mut sums = vec![0.0; part(rank).len()];
    for words in peers.exchange(outbox, &vec![Size::exact(sums.len()); size])? {
        sums.iter_mut().zip(words.iter()).for_each(|(sum, &bits)| *sum += f32::from_bits(bits));
    }
    let outbox = (0..size).map(|peer| message(if peer == 0 { &sums } else { &[] })).collect();
    let expected = |peer| Size::exact(if rank == 0 { part(peer).len() } else { 0 });
    let inbox = peers.exchange(outbox, &Vec::from_iter((0..size).map(expected)))?;
    Ok(inbox.iter().flat_map(|words| words.iter().map(|&bits| f32::from_bits(bits))).collect())
}
