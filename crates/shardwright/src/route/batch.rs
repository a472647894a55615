//! A user's batch is checked once, into a [`Batch`] that cannot be wrong.

use std::collections::HashMap;

use twox_hash::XxHash3_64;

use super::collection::Collection;
use super::feature_ids::{FeatureIds, OnBadId};
use crate::digest::digest;
use crate::error::{Error, Result, ensure};
use crate::limits::MAX_BATCH_IDS;
use crate::memory::Buffer;
use crate::table::Table;

#[derive(Clone, Copy, Debug)]
pub enum Integers<'a> {
    I32(&'a [i32]),
    I64(&'a [i64]),
}

/// Runs the body on the slice, whichever its type.
macro_rules! with_slice {
    ($integers:expr, |$slice:ident| $body:expr) => {
        match $integers {
            Integers::I32($slice) => $body,
            Integers::I64($slice) => $body,
        }
    };
}

impl Integers<'_> {
    fn len(self) -> usize {
        with_slice!(self, |values| values.len())
    }
}

/// A keyed jagged tensor as the user gave it: for each key in turn, a bag for each sample.
#[derive(Clone, Copy, Debug)]
pub struct RawBatch<'a> {
    pub keys: &'a [String],
    pub values: Integers<'a>,
    pub lengths: Option<Integers<'a>>,
    pub offsets: Option<Integers<'a>>,
    pub weights: Option<&'a [f32]>,
    pub stride: Option<i64>,
}

impl RawBatch<'_> {
    /// Changes if the user changes anything in the batch, however they do it.
    pub fn fingerprint(&self) -> u64 {
        let of_integers = |integers: Integers<'_>| {
            with_slice!(integers, |values| (
                values.len(),
                XxHash3_64::oneshot(bytemuck::cast_slice(values))
            ))
        };
        let integers = [Some(self.values), self.lengths, self.offsets].map(|i| i.map(of_integers));
        let weights =
            self.weights.map(|weights| XxHash3_64::oneshot(bytemuck::cast_slice(weights)));
        digest(&(self.keys, integers, weights, self.stride))
    }
}

/// A copy of the user's ids, so that a backward pass needs nothing that the user might change.
pub struct Batch {
    pub samples: usize,
    /// In the collection's order.
    pub features: Vec<FeatureIds>,
    /// How many values the user's batch had, under all of its keys.
    pub value_count: usize,
}

impl Batch {
    pub fn new(
        raw: &RawBatch<'_>,
        collection: &Collection,
        tables: &[Table],
        on_bad_id: OnBadId,
        rank: usize,
    ) -> Result<Self> {
        let in_batch =
            |error: Error| error.reworded(|why| format!("the batch on rank {rank} {why}"));
        let keys = find_keys(raw.keys, collection).map_err(in_batch)?;
        let offsets = check_offsets(raw).map_err(in_batch)?;
        let samples = count_samples(raw, offsets.len() - 1).map_err(in_batch)?;
        let weights = check_weights(raw, collection).map_err(in_batch)?;

        let features = collection.features.iter().zip(keys).map(|(feature, key)| {
            let table = &tables[feature.table];
            let offsets = &offsets[key * samples..=(key + 1) * samples];
            let checked = with_slice!(raw.values, |values| {
                FeatureIds::new(values, weights, offsets, table.rows, on_bad_id)
            });
            checked.map_err(|id| {
                Error::Batch(format!(
                    "feature {:?} on rank {rank} has id {id}, but table {:?} has rows 0..{}. \
                     Map the ids into range, or pass on_bad_id=\"skip\".",
                    feature.name,
                    table.name,
                    table.rows - 1
                ))
            })
        });
        Ok(Self {
            samples,
            features: features.collect::<Result<_>>()?,
            value_count: raw.values.len(),
        })
    }
}

/// For each feature, the index of its key.
fn find_keys(keys: &[String], collection: &Collection) -> Result<Vec<usize>> {
    let names = collection.features.iter().map(|feature| &feature.name);
    // `None` marks a key that comes twice.
    let mut places: HashMap<&String, Option<usize>> = HashMap::with_capacity(keys.len());
    for (index, key) in keys.iter().enumerate() {
        places.entry(key).and_modify(|place| *place = None).or_insert(Some(index));
    }
    let find = |name| match places.get(name) {
        Some(Some(index)) => Ok(*index),
        Some(None) => Err(Error::Batch(format!("has the key {name:?} more than once."))),
        None => Err(Error::Batch(format!(
            "is missing feature {name:?}, which {} needs. Its keys are {:?}{}.",
            collection.name,
            &keys[..keys.len().min(12)],
            if keys.len() > 12 { " and more" } else { "" }
        ))),
    };
    names.map(find).collect()
}

/// Where each bag starts among the values, and where the last ends.
fn check_offsets(raw: &RawBatch<'_>) -> Result<Buffer<u32>> {
    let ids = raw.values.len();
    let bags = raw.lengths.or(raw.offsets).map_or(0, Integers::len);
    ensure!(
        ids.max(bags) <= MAX_BATCH_IDS,
        Batch,
        "has {ids} ids in {bags} bags, past the limit of {MAX_BATCH_IDS}. Use smaller batches."
    );
    let summed = raw.lengths.map(|lengths| with_slice!(lengths, |l| from_lengths(l, ids)));
    let given = raw.offsets.map(|offsets| with_slice!(offsets, |o| from_offsets(o, ids)));
    match (summed.transpose()?, given.transpose()?) {
        (Some(summed), Some(given)) if *summed != *given => {
            Err(Error::Batch("has lengths and offsets that disagree. Give only one.".into()))
        }
        (Some(offsets), _) | (_, Some(offsets)) => Ok(offsets),
        (None, None) => Err(Error::Batch("has neither lengths nor offsets. Give one.".into())),
    }
}

fn from_lengths<T: Copy + Ord + Into<i64>>(lengths: &[T], ids: usize) -> Result<Buffer<u32>> {
    let least = lengths.iter().copied().min().map_or(0, Into::into);
    ensure!(least >= 0, Batch, "has the negative length {least}.");
    let mut offsets = Buffer::new(lengths.len() + 1);
    offsets[0] = 0;
    let mut total = 0_u64;
    for (offset, &length) in offsets[1..].iter_mut().zip(lengths) {
        total = total.saturating_add(length.into() as u64);
        *offset = total as u32;
    }
    ensure!(total == ids as u64, Batch, "has lengths that add up to {total}, but {ids} values.");
    Ok(offsets)
}

fn from_offsets<T: Copy + Ord + Into<i64>>(offsets: &[T], ids: usize) -> Result<Buffer<u32>> {
    let (Some(&first), Some(&last)) = (offsets.first(), offsets.last()) else {
        return Err(Error::Batch("has empty offsets. They start with 0, even for no bags.".into()));
    };
    let (first, last) = (first.into(), last.into());
    ensure!(first == 0, Batch, "has offsets that start at {first}, not at 0.");
    ensure!(offsets.is_sorted(), Batch, "has offsets that decrease.");
    ensure!(
        last == ids as i64,
        Batch,
        "has offsets that end at {last}, but {ids} values. The last offset must be their number."
    );
    Ok(Buffer::collect(offsets.len(), offsets.iter().map(|&offset| offset.into() as u32)))
}

fn count_samples(raw: &RawBatch<'_>, bags: usize) -> Result<usize> {
    let keys = raw.keys.len();
    ensure!(
        bags.is_multiple_of(keys),
        Batch,
        "has {bags} lengths for {keys} keys. Every key needs one length for each sample."
    );
    let samples = bags.checked_div(keys).unwrap_or(0);
    let stride = raw.stride.unwrap_or(samples as i64);
    ensure!(stride == samples as i64, Batch, "has stride {stride}, but {samples} lengths a key.");
    Ok(samples)
}

fn check_weights<'a>(raw: &RawBatch<'a>, collection: &Collection) -> Result<Option<&'a [f32]>> {
    if !collection.weighted {
        return Ok(None);
    }
    let Some(weights) = raw.weights else {
        return Err(Error::Batch(format!("has no weights, but {} is weighted.", collection.name)));
    };
    let (count, ids) = (weights.len(), raw.values.len());
    ensure!(count == ids, Batch, "has {count} weights for {ids} values. Give one for each.");
    Ok(Some(weights))
}
