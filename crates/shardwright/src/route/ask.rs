//! Splits one feature's ids by route.

use std::ops::Range;
use std::sync::Arc;

use super::collection::Pooling;
use super::feature_ids::FeatureIds;
use super::routes::Routes;
use crate::kernel::{Bags, Groups};
use crate::memory::Buffer;

/// The ids of one feature that follow one route, in bags that are never empty.
pub struct Ask {
    pub route: usize,
    ids: Arc<Buffer<u32>>,
    ends: Option<Buffer<u32>>,
    weights: Option<Buffer<f32>>,
    /// Each bag's row in the output. Without them, the bags are all of its rows in order.
    pub targets: Option<Buffer<u32>>,
    /// For a mean, one over the length of the whole bag that each bag is part of.
    pub scales: Option<Buffer<f32>>,
}

/// A sequence's ids as another rank is asked for them: each once.
pub struct DistinctIds {
    pub ids: Buffer<u32>,
    /// For each id of the ask, its place in `ids`.
    pub places: Buffer<u32>,
}

impl Ask {
    /// An ask for each route that any of the ids follows.
    pub fn split(feature: &FeatureIds, routes: &Routes, pooling: Pooling) -> Vec<Self> {
        let pooled = pooling != Pooling::Sequence;
        let plain = feature.weights.is_none() && feature.upper_bits.is_none();
        let mut asks = match routes.all().len() {
            _ if feature.ids.is_empty() => Vec::new(),
            1 => vec![Self::whole(feature, pooled)],
            _ => match routes.few_ranges().filter(|_| pooled && plain) {
                Some(ranges) => (ranges.enumerate())
                    .filter_map(|(route, rows)| Self::filter(feature, route, rows))
                    .collect(),
                None => Self::scatter(feature, routes, pooled),
            },
        };
        for ask in &mut asks {
            // Leave out whatever says nothing, so that it is neither sent nor read.
            let output_rows = if pooled { feature.ends.len() } else { feature.ids.len() };
            let (bags, ids) = (ask.bags().count(), ask.ids.len());
            ask.ends.take_if(|_| bags == ids);
            ask.targets.take_if(|_| bags == output_rows);
            if pooling == Pooling::Mean {
                ask.scales = Some(ask.mean_scales(feature));
            }
        }
        asks
    }

    pub fn bags(&self) -> Bags<'_> {
        Bags { ids: &self.ids, ends: self.ends.as_deref(), weights: self.weights.as_deref() }
    }

    pub fn distinct_ids(&self) -> DistinctIds {
        let keys = self.ids.iter().zip(0..).map(|(&id, place)| Groups::key(id, place));
        let Groups { ids, ends, values } = Groups::new(Buffer::collect(self.ids.len(), keys));
        let mut places = Buffer::new(values.len());
        let mut group = 0;
        for (sorted, &original) in values.iter().enumerate() {
            group += usize::from(sorted == ends[group] as usize);
            places[original as usize] = group as u32;
        }
        DistinctIds { ids, places }
    }

    fn whole(feature: &FeatureIds, pooled: bool) -> Self {
        let count = feature.ids.len();
        let mut ask = Self {
            route: 0,
            ids: feature.ids.clone(),
            ends: None,
            weights: (feature.weights.as_ref().filter(|_| pooled))
                .map(|weights| Buffer::collect(count, weights.iter().copied())),
            targets: None,
            scales: None,
        };
        if pooled {
            let [mut ends, mut targets] = [(); 2].map(|()| Buffer::new(feature.ends.len()));
            let (mut kept, mut start) = (0, 0);
            for (sample, &end) in feature.ends.iter().enumerate() {
                (ends[kept], targets[kept]) = (end, sample as u32);
                kept += usize::from(end > start);
                start = end;
            }
            ends.truncate(kept);
            targets.truncate(kept);
            (ask.ends, ask.targets) = (Some(ends), Some(targets));
        }
        ask
    }

    /// The bags of the ids within `rows`. Each id is written, and kept by moving on.
    fn filter(feature: &FeatureIds, route: usize, rows: Range<u64>) -> Option<Self> {
        let mut ids = Buffer::new(feature.ids.len());
        let [mut ends, mut targets] = [(); 2].map(|()| Buffer::new(feature.ends.len()));
        let (all_ids, id_slots, end_slots, target_slots) =
            (&feature.ids[..], &mut ids[..], &mut ends[..], &mut targets[..]);
        let (mut kept, mut bags) = (0, 0);
        for (bag, sample) in feature.bags().zip(0..) {
            let before = kept;
            for &id in &all_ids[bag] {
                id_slots[kept] = id;
                kept += usize::from(u64::from(id).wrapping_sub(rows.start) < rows.end - rows.start);
            }
            (end_slots[bags], target_slots[bags]) = (kept as u32, sample);
            bags += usize::from(kept > before);
        }
        ids.truncate(kept);
        ends.truncate(bags);
        targets.truncate(bags);
        let (ids, ends, targets) = (Arc::new(ids), Some(ends), Some(targets));
        (kept > 0).then_some(Self { route, ids, ends, weights: None, targets, scales: None })
    }

    /// A counting sort of the ids' places by route, with no branch that depends on an id.
    fn scatter(feature: &FeatureIds, routes: &Routes, pooled: bool) -> Vec<Self> {
        let count = feature.ids.len();
        let route_of = Buffer::collect(count, feature.rows().map(|row| routes.of_row(row)));
        let mut cursors = vec![0_u32; routes.all().len()];
        for &route in route_of.iter() {
            cursors[route as usize] += 1;
        }
        let mut start = 0;
        for cursor in &mut cursors {
            start += std::mem::replace(cursor, start);
        }
        let mut places = Buffer::<u32>::new(count);
        let slots = &mut places[..];
        for (place, &route) in route_of.iter().enumerate() {
            let cursor = &mut cursors[route as usize];
            slots[*cursor as usize] = place as u32;
            *cursor += 1;
        }

        // The buffer is free again, and now takes each id's sample.
        let mut sample_of = route_of;
        if pooled {
            feature.bags().zip(0..).for_each(|(bag, sample)| sample_of[bag].fill(sample));
        }
        let starts = std::iter::once(0).chain(cursors.iter().copied());
        (starts.zip(&cursors).enumerate())
            .filter(|(_, (start, end))| start < end)
            .map(|(route, (start, &end))| {
                let places = &places[start as usize..end as usize];
                Self::select(feature, route, places, pooled.then_some(&sample_of))
            })
            .collect()
    }

    fn select(feature: &FeatureIds, route: usize, places: &[u32], samples: Option<&[u32]>) -> Self {
        let count = places.len();
        let indices = || places.iter().map(|&place| place as usize);
        let all_ids = &feature.ids[..];
        let ids = Arc::new(Buffer::collect(count, indices().map(|index| all_ids[index])));
        let Some(sample_of) = samples else {
            let targets = Some(Buffer::collect(count, places.iter().copied()));
            return Self { route, ids, ends: None, weights: None, targets, scales: None };
        };
        let weights = (feature.weights.as_deref())
            .map(|weights| Buffer::collect(count, indices().map(|index| weights[index])));

        let [mut ends, mut targets] = [(); 2].map(|()| Buffer::new(count.min(feature.ends.len())));
        let (end_slots, target_slots) = (&mut ends[..], &mut targets[..]);
        let (mut bags, mut previous) = (0, u32::MAX);
        for (taken, index) in indices().enumerate() {
            bags += usize::from(sample_of[index] != previous);
            previous = sample_of[index];
            (end_slots[bags - 1], target_slots[bags - 1]) = (taken as u32 + 1, previous);
        }
        ends.truncate(bags);
        targets.truncate(bags);
        Self { route, ids, ends: Some(ends), weights, targets: Some(targets), scales: None }
    }

    fn mean_scales(&self, feature: &FeatureIds) -> Buffer<f32> {
        let (count, whole) = (self.bags().count(), &feature.ends[..]);
        let scale = |bag: usize| {
            let sample = self.targets.as_ref().map_or(bag, |targets| targets[bag] as usize);
            let start = sample.checked_sub(1).map_or(0, |previous| whole[previous]);
            1.0 / (whole[sample] - start) as f32
        };
        Buffer::collect(count, (0..count).map(scale))
    }
}
