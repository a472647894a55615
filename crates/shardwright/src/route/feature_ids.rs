//! One feature's ids, copied out of a batch and checked against their table in one pass.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::limits::ROUTE_ROWS;
use crate::memory::Buffer;

/// What to do with an id outside its table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnBadId {
    Raise,
    Skip,
    /// Read row 0.
    Zero,
}

/// Every id is a row of its table.
pub struct FeatureIds {
    /// The lower 32 bits, which are what a route needs: its base is a multiple of 2^32.
    pub ids: Arc<Buffer<u32>>,
    /// Only for a table with more rows than that.
    pub upper_bits: Option<Buffer<u32>>,
    /// Where in `ids` each sample's bag ends.
    pub ends: Buffer<u32>,
    pub weights: Option<Buffer<f32>>,
    /// Ids that were skipped, or read as row 0.
    pub bad_ids: usize,
    /// The feature's place among the user's values.
    first_value: usize,
    /// If any id was skipped, the places within the feature of those that are left.
    survivors: Option<Vec<u32>>,
}

impl FeatureIds {
    /// `offsets` bound the feature's bags within `values` and `weights`. The error is a bad id.
    pub fn new<T: Copy + Into<i64>>(
        values: &[T],
        weights: Option<&[f32]>,
        offsets: &[u32],
        rows: usize,
        on_bad_id: OnBadId,
    ) -> Result<Self, i64> {
        let range = offsets[0] as usize..offsets[offsets.len() - 1] as usize;
        let (values, weights) = (&values[range.clone()], weights.map(|all| &all[range.clone()]));
        let given = values.iter().map(|&id| id.into());
        let ends = offsets[1..].iter().map(|end| end - offsets[0]);
        let (copy, all_valid) = Self::copy(given.clone(), ends.clone(), weights, rows, range.start);
        if all_valid {
            return Ok(copy);
        }

        let is_valid = |id: &i64| (0..rows as i64).contains(id);
        let mut bad = given.clone().filter(|id| !is_valid(id));
        let (mended, survivors) = match on_bad_id {
            OnBadId::Raise => return Err(bad.next().unwrap_or_default()),
            OnBadId::Zero => {
                let ids = given.clone().map(|id| if is_valid(&id) { id } else { 0 });
                (Self::copy(ids, ends, weights, rows, range.start).0, None)
            }
            OnBadId::Skip => {
                let kept = (0..).zip(given.clone()).filter(|(_, id)| is_valid(id));
                let (places, ids): (Vec<u32>, Vec<i64>) = kept.unzip();
                let ends = ends.map(|end| places.partition_point(|&place| place < end) as u32);
                let weights =
                    weights.map(|all| Vec::from_iter(places.iter().map(|&p| all[p as usize])));
                let (copy, _) =
                    Self::copy(ids.into_iter(), ends, weights.as_deref(), rows, range.start);
                (copy, Some(places))
            }
        };
        Ok(Self { bad_ids: bad.count(), survivors, ..mended })
    }

    /// Also says whether all ids are valid.
    fn copy(
        given: impl ExactSizeIterator<Item = i64> + Clone,
        ends: impl ExactSizeIterator<Item = u32>,
        weights: Option<&[f32]>,
        rows: usize,
        first_value: usize,
    ) -> (Self, bool) {
        let (count, last_row) = (given.len(), rows as i64 - 1);
        let (mut ids, mut signs) = (Buffer::new(count), 0);
        for (slot, id) in ids.iter_mut().zip(given.clone()) {
            // One of these is negative for any bad id. Unlike comparing, it vectorises on any CPU.
            signs |= id | last_row.wrapping_sub(id);
            *slot = id as u32;
        }
        let copy = Self {
            ids: Arc::new(ids),
            upper_bits: (rows > ROUTE_ROWS)
                .then(|| Buffer::collect(count, given.map(|id| (id >> 32) as u32))),
            ends: Buffer::collect(ends.len(), ends),
            weights: weights.map(|weights| Buffer::collect(count, weights.iter().copied())),
            bad_ids: 0,
            first_value,
            survivors: None,
        };
        (copy, signs >= 0)
    }

    /// The whole ids.
    pub fn rows(&self) -> impl Iterator<Item = u64> {
        let upper_bits = self.upper_bits.as_deref();
        let upper = move |index| upper_bits.map_or(0, |bits: &[u32]| u64::from(bits[index]) << 32);
        self.ids.iter().enumerate().map(move |(index, &id)| upper(index) | u64::from(id))
    }

    /// For each sample, its range of `ids`.
    pub fn bags(&self) -> impl Iterator<Item = Range<usize>> {
        self.ends.iter().scan(0, |start, &end| Some(std::mem::replace(start, end as usize)..*start))
    }

    /// The place among the user's values that an id came from.
    pub fn origin(&self, index: usize) -> usize {
        self.first_value + self.survivors.as_ref().map_or(index, |kept| kept[index] as usize)
    }
}
