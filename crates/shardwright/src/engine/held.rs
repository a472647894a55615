//! Gradients that wait for a deferred step, as one summed row for each id at the tile that has it.
//!
//! The caller scales or drops them through a factor for each table, which takes effect when they
//! are next used. Those from before a reshard travel to their new tiles then, too.

use std::collections::BTreeMap;

use super::Plan;
use super::shares::{Summed, Target};
use crate::error::{Result, ensure};
use crate::kernel::{Gradient, Part, VectorPath};
use crate::layout::{Owner, Tile};
use crate::memory::Buffer;
use crate::peers::{Message, Peers, Size};
use crate::table::Table;
use crate::threads;

/// What a table's held gradient is to be multiplied by. `None` if it has none, or it is dropped.
pub type Factor = Option<f32>;

/// A NaN that no arithmetic gives.
const NO_FACTOR: u32 = u32::MAX;

/// Ranks work out a clipping factor each for itself, so theirs may differ by rounding.
const FACTOR_TOLERANCE: f32 = 1e-3;

#[derive(Default)]
pub(super) struct Held {
    sums: Vec<HeldSum>,
    /// The count of the plan whose tiles they are at.
    epoch: u64,
}

struct HeldSum {
    /// Over the tile's columns only.
    summed: Summed,
    tile: Tile,
    base: usize,
}

impl HeldSum {
    /// Every rank has the same sum for a replica, and rank 0's stands for all.
    fn counts_on(&self, rank: usize) -> bool {
        self.tile.owner != Owner::Replicated || rank == 0
    }
}

impl Held {
    pub fn new(
        path: VectorPath,
        plan: &Plan,
        targets: &[Target<'_>],
        gradients: Vec<Gradient<'_>>,
    ) -> Self {
        let bytes = gradients.iter().map(|g| size_of_val(g.sums().ids) * g.columns()).sum();
        let mut sums: Vec<_> = targets.iter().map(|_| None).collect();
        let tasks = targets.iter().zip(gradients).zip(&mut sums);
        threads::for_each(tasks, bytes, |((&Target { table, route, tile }, gradient), slot)| {
            let (summed, base) =
                (Summed::new(path, (table, route), gradient), plan.route(table, route).base);
            *slot = Some(HeldSum { summed, tile: tile.clone(), base });
        });
        Self { sums: sums.into_iter().flatten().collect(), epoch: plan.epoch }
    }

    /// Each sum that is kept, with its factor.
    fn kept<'a>(&'a self, factors: &[Factor]) -> impl Iterator<Item = (&'a HeldSum, f32)> {
        self.sums.iter().filter_map(|sum| Some((sum, (*factors.get(sum.summed.table)?)?)))
    }

    /// If the plan has changed, the sums as gradients to be sent again: scaled, split by their new
    /// routes, and with zeros in the columns of other tiles.
    pub fn rerouted(
        &self,
        plan: &Plan,
        tables: &[Table],
        rank: usize,
        factors: &[Factor],
    ) -> Vec<Summed> {
        let mut rerouted = Vec::new();
        let strays =
            self.kept(factors).filter(|(sum, _)| self.epoch != plan.epoch && sum.counts_on(rank));
        for (HeldSum { summed, tile, base }, factor) in strays {
            let (table, Part { bags, gradients, .. }) = (summed.table, summed.part());
            let mut by_route: BTreeMap<_, Vec<_>> = BTreeMap::new();
            for (place, &id) in bags.ids.iter().enumerate() {
                let route = plan.routes[table].of_row((base + id as usize) as u64);
                by_route.entry(route as usize).or_default().push(place);
            }
            for (route, places) in by_route {
                // A row's base is the same under every plan, so its id is too.
                let ids =
                    Buffer::collect(places.len(), places.iter().map(|&place| bags.ids[place]));
                let width = tables[table].columns;
                let mut rows = Buffer::collect(places.len() * width, std::iter::repeat(0.0));
                for (row, &place) in rows.chunks_mut(width).zip(&places) {
                    let slots = row[tile.columns.clone()].iter_mut();
                    slots
                        .zip(gradients.row(place))
                        .for_each(|(slot, value)| *slot = value * factor);
                }
                rerouted.push(Summed { table, route, ids, rows });
            }
        }
        rerouted
    }

    /// If the plan is still the same, the sums that are kept.
    pub fn in_place(&self, plan: &Plan, factors: &[Factor]) -> Vec<Scaled<'_>> {
        let kept = self.kept(factors).filter(|_| self.epoch == plan.epoch);
        kept.map(|(sum, factor)| {
            let count = sum.summed.ids.len();
            Scaled { sum, scales: Buffer::collect(count, std::iter::repeat(factor)) }
        })
        .collect()
    }

    /// Collective. The 2-norm of each table's gradient, averaged over ranks. All get the same bits.
    pub fn norms(&self, peers: &mut Peers, tables: usize) -> Result<Vec<f64>> {
        let mut own = vec![0.0; tables];
        for HeldSum { summed, .. } in self.sums.iter().filter(|sum| sum.counts_on(peers.rank)) {
            own[summed.table] += sum_of_squares(&summed.rows);
        }
        let outbox = (0..peers.size).map(|_| Message::from_bytes(bytemuck::cast_slice(&own)));
        let inbox = peers.exchange(outbox.collect(), &vec![Size::exact(2 * tables); peers.size])?;
        let norm = |table| {
            let parts = inbox.iter().map(|words| bytemuck::cast_slice::<_, f64>(words)[table]);
            parts.sum::<f64>().sqrt() / peers.size as f64
        };
        Ok((0..tables).map(norm).collect())
    }
}

pub(super) struct Scaled<'a> {
    sum: &'a HeldSum,
    scales: Buffer<f32>,
}

impl Scaled<'_> {
    pub fn part(&self) -> (Target<'_>, Part<'_>) {
        let HeldSum { summed, tile, .. } = self.sum;
        let target = Target { table: summed.table, route: summed.route, tile };
        (target, Part { scales: Some(&self.scales), ..summed.part() })
    }
}

/// In `f64`, since the squares of a scaled loss's gradients overflow `f32` long before they do.
fn sum_of_squares(values: &[f32]) -> f64 {
    let square = |&value: &f32| f64::from(value) * f64::from(value);
    let (chunks, mut lanes) = (values.chunks_exact(16), [0.0; 16]);
    let rest: f64 = chunks.remainder().iter().map(square).sum();
    for chunk in chunks {
        lanes.iter_mut().zip(chunk).for_each(|(lane, value)| *lane += square(value));
    }
    lanes.iter().sum::<f64>() + rest
}

pub(super) fn encode_factor(factor: &Factor) -> u32 {
    factor.map_or(NO_FACTOR, f32::to_bits)
}

/// Rank 0's factors, so that replicas stay equal. `words` is where each message has its rank's.
pub(super) fn agree_on_factors(
    inbox: &[Message],
    words: std::ops::Range<usize>,
    tables: &[Table],
) -> Result<Vec<Factor>> {
    let agree = |(word, table): (usize, &Table)| {
        let of =
            |message: &Message| (message[word] != NO_FACTOR).then(|| f32::from_bits(message[word]));
        let first = of(&inbox[0]);
        for (rank, other) in inbox.iter().map(of).enumerate() {
            let close = |(a, b): (f32, f32)| (a - b).abs() <= FACTOR_TOLERANCE * a.abs();
            ensure!(
                first == other || first.zip(other).is_some_and(close),
                Call,
                "ranks 0 and {rank} scaled, clipped or zeroed the gradient of table {:?} \
                 differently. Do the same on every rank, and call fused_optimizer.zero_grad() to \
                 go on.",
                table.name
            );
        }
        Ok(first)
    };
    words.zip(tables).map(agree).collect()
}
