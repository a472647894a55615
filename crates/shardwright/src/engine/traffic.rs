//! Counts the ids that each table gets, by range of rows. Old counts fade.
//!
//! Only a sample of each batch is sorted into ranges, which keeps the cost far below a step's.

use std::ops::Range;

use super::shares::Target;
use crate::digest::digest;
use crate::planner::{Demand, Flow};
use crate::route::{Call, Collection, Pooling};
use crate::store::Update;
use crate::table::Table;

/// After this many steps, a count weighs half.
const HALF_LIFE: f32 = 16.0;
const STEPS_BETWEEN_FADES: u64 = 4;
/// A table's rows fall into at most 2^7 ranges of one size. The first is halved again and again,
/// since ids that are numbered by frequency crowd there.
const RANGE_BITS: u32 = 7;
/// Of a feature's ids in one call: one in this many, and at most so many.
const LEAST_STRIDE: usize = 16;
const MOST_SAMPLED: usize = 256;
/// Two ranges are told apart if their counts differ by this many standard deviations.
const SIGNIFICANT: f64 = 4.5;

/// A table's counts: these, then samples and ids for each feature, then ids for each range.
const SAMPLED: usize = 0;
const ROWS_UPDATED: usize = 1;
const FIRST_FEATURE: usize = 2;

struct Section {
    start: usize,
    features: usize,
    pooled: bool,
    rows: usize,
    /// A range of the usual size has 2^shift rows.
    shift: u32,
}

impl Section {
    fn range_of(&self, row: u64) -> usize {
        match row >> self.shift {
            0 => (u64::BITS - row.leading_zeros()) as usize,
            index => self.shift as usize + index as usize,
        }
    }

    fn end_of(&self, range: usize) -> usize {
        let end = match range.checked_sub(self.shift as usize) {
            None => 1 << range,
            Some(index) => (index + 1) << self.shift,
        };
        self.rows.min(end)
    }

    fn ranges(&self) -> Range<usize> {
        let first = self.start + FIRST_FEATURE + 2 * self.features;
        first..first + self.range_of(self.rows as u64 - 1) + 1
    }
}

pub(super) struct Traffic {
    /// Every rank's has the same shape, and their sum describes the job. The first counts steps.
    pub counts: Vec<f32>,
    sections: Vec<Section>,
    /// For each collection and feature, the place of its count of samples.
    features: Vec<Vec<usize>>,
    /// For each collection. The one that is called most counts the steps.
    calls: Vec<u64>,
    steps: u64,
    trained: bool,
}

impl Traffic {
    pub fn new(tables: &[Table], collections: &[Collection]) -> Self {
        let section = |table: &Table| {
            let bits = usize::BITS - (table.rows - 1).leading_zeros();
            let shift = bits.saturating_sub(RANGE_BITS);
            Section { start: 0, features: 0, pooled: true, rows: table.rows, shift }
        };
        let mut sections: Vec<_> = tables.iter().map(section).collect();
        let mut features: Vec<Vec<usize>> = vec![Vec::new(); collections.len()];
        for (collection, places) in collections.iter().zip(&mut features) {
            for feature in &collection.features {
                let section = &mut sections[feature.table];
                places.push(FIRST_FEATURE + 2 * section.features);
                section.features += 1;
                section.pooled = feature.pooling != Pooling::Sequence;
            }
        }
        let mut length = 1;
        for section in &mut sections {
            section.start = length;
            length = section.ranges().end;
        }
        let (counts, calls) = (vec![0.0; length], vec![0; collections.len()]);
        Self { counts, sections, features, calls, steps: 0, trained: false }
    }

    /// Once a model has trained, evaluation does not count.
    pub fn count_call(&mut self, collection: usize, call: &Call, records_gradients: bool) {
        if self.trained && !records_gradients {
            return;
        }
        // A collection that has been idle must not have to catch up before it counts steps again.
        self.calls[collection] = self.steps.max(self.calls[collection] + 1);
        if self.calls[collection] > self.steps {
            self.begin_step();
        }
        let chance = digest(&(self.steps, collection)) as usize;
        for (destination, place) in call.visible().iter().zip(&self.features[collection]) {
            let (section, feature) =
                (&self.sections[destination.table], &call.batch.features[destination.feature]);
            let (ids, upper_bits) = (&feature.ids[..], feature.upper_bits.as_deref());
            // Odd, so that it does not keep meeting one place in bags of an even length.
            let stride = LEAST_STRIDE.max(ids.len() / MOST_SAMPLED) | 1;
            let (ranges, first) = (&mut self.counts[section.ranges()], chance % stride);
            for index in (first..ids.len()).step_by(stride) {
                let upper = upper_bits.map_or(0, |bits| u64::from(bits[index]) << 32);
                ranges[section.range_of(upper | u64::from(ids[index]))] += stride as f32;
            }
            let counts = &mut self.counts[section.start..];
            counts[SAMPLED] += ids.len().saturating_sub(first).div_ceil(stride) as f32;
            counts[*place] += call.batch.samples as f32;
            counts[place + 1] += ids.len() as f32;
        }
    }

    pub fn count_updates(&mut self, rank: usize, targets: &[Target<'_>], updates: &[Update<'_>]) {
        self.trained = true;
        for (Target { table, tile, .. }, update) in targets.iter().zip(updates) {
            // Of a row's tiles and replicas, only the first counts it.
            if tile.columns.start == 0 && tile.owner.nearest(0) == rank {
                let place = self.sections[*table].start + ROWS_UPDATED;
                self.counts[place] += update.gradient.ids().len() as f32;
            }
        }
    }

    fn begin_step(&mut self) {
        self.steps += 1;
        if self.steps.is_multiple_of(STEPS_BETWEEN_FADES) {
            let factor = (-(STEPS_BETWEEN_FADES as f32) / HALF_LIFE).exp2();
            // Flushed to zero, since arithmetic on the tiniest floats is slow.
            let fade = |count: &mut f32| *count = if *count > 1e-6 { *count * factor } else { 0.0 };
            self.counts.iter_mut().for_each(fade);
        }
        self.counts[0] += 1.0;
    }

    /// Each table's traffic, given the sum of all ranks' counts. `None` if nothing was looked up.
    pub fn demands(&self, sums: &[f32], ranks: usize) -> Option<Vec<Demand>> {
        let rank_steps = f64::from(sums[0]);
        let demand = |section: &Section| {
            let each = |place: usize| f64::from(sums[section.start + place]) / rank_steps;
            let flow = |feature| FIRST_FEATURE + 2 * feature;
            let flow = |f| Flow { samples: each(flow(f)), ids: each(flow(f) + 1) };
            let trains = each(ROWS_UPDATED) > 0.0;
            Demand {
                features: (0..section.features).map(flow).collect(),
                pooled: section.pooled,
                trains,
                ranges: shares(section, &sums[section.ranges()], each(SAMPLED) * rank_steps),
                distinct_rows: trains.then(|| each(ROWS_UPDATED) * ranks as f64),
            }
        };
        (rank_steps > 0.0).then(|| self.sections.iter().map(demand).collect())
    }

    /// For a model that has not run: 512 samples a rank, with one id in each bag.
    pub fn assumed(&self, trains: bool) -> Vec<Demand> {
        let demand = |section: &Section| Demand {
            features: vec![Flow { samples: 512.0, ids: 512.0 }; section.features],
            pooled: section.pooled,
            trains,
            ranges: Vec::new(),
            distinct_rows: None,
        };
        self.sections.iter().map(demand).collect()
    }
}

/// Joins the ranges that chance alone could have made unequal, so that plans do not follow noise.
fn shares(section: &Section, counts: &[f32], sampled: f64) -> Vec<(usize, f64)> {
    let total: f64 = counts.iter().copied().map(f64::from).sum();
    if total == 0.0 {
        return Vec::new();
    }
    // At each edge between ranges: its row, and the sampled ids before it.
    let mut edges = vec![(0, 0.0)];
    for (range, &count) in counts.iter().enumerate() {
        edges.push((section.end_of(range), edges[range].1 + f64::from(count) / total * sampled));
    }
    let mut kept = Vec::new();
    split(&edges, &mut kept);
    kept.into_iter().map(|(end, ids)| (end, ids / sampled)).collect()
}

/// Cuts where the two sides are least likely to be equally busy, for as long as that is beyond doubt.
fn split(edges: &[(usize, f64)], kept: &mut Vec<(usize, f64)>) {
    let (first, last) = (edges[0], edges[edges.len() - 1]);
    let (rows, ids) = ((last.0 - first.0) as f64, last.1 - first.1);
    let surprise =
        |seen: f64, expected: f64| if seen > 0.0 { seen * (seen / expected).ln() } else { 0.0 };
    let evidence = |index: usize| {
        let (row, before) = edges[index];
        let (seen, expected) = (before - first.1, ids * (row - first.0) as f64 / rows);
        2.0 * (surprise(seen, expected) + surprise(ids - seen, ids - expected))
    };
    let best = (1..edges.len() - 1).map(|i| (i, evidence(i))).max_by(|a, b| a.1.total_cmp(&b.1));
    match best.filter(|(_, evidence)| *evidence > SIGNIFICANT * SIGNIFICANT) {
        Some((index, _)) => {
            split(&edges[..=index], kept);
            split(&edges[index..], kept);
        }
        None => kept.push((last.0, ids)),
    }
}
