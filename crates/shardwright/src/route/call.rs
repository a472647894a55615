//! One forward call on one rank: its batch, routed, and the shape of its outputs.

use std::ops::Range;
use std::sync::Arc;

use super::ask::Ask;
use super::batch::Batch;
use super::collection::{Collection, Pooling};
use super::routes::Routes;
use crate::memory::{Buffer, Matrix};
use crate::table::Table;
use crate::threads;

/// Where one feature's rows go, and the asks that fetch them.
pub struct Destination {
    pub feature: usize,
    pub table: usize,
    pub pooling: Pooling,
    pub output: usize,
    pub columns: Range<usize>,
    /// One with a tile on this rank comes first, if any has.
    pub asks: Vec<Ask>,
}

/// All that a backward pass needs. It lives on the rank that asked: an owner keeps nothing between
/// a forward and its backward, so any number of calls, and a reshard, may come between them.
pub struct Call {
    pub(crate) batch: Arc<Batch>,
    pub(crate) destinations: Vec<Destination>,
    /// Rows and columns. Pooled features share one output, and each sequence has its own.
    pub(crate) shapes: Vec<(usize, usize)>,
    /// The count of the plan under which it was routed.
    pub(crate) epoch: u64,
    /// Each pooled feature's rows, one for each id, where its weights need gradients.
    pub(crate) rows_of_ids: Vec<Buffer<f32>>,
}

impl Call {
    /// Lays out the outputs, and routes nothing yet. With `learns_weights`, the pooled output is
    /// followed by a sequence for each feature.
    pub fn new(
        batch: Batch,
        collection: &Collection,
        tables: &[Table],
        learns_weights: bool,
    ) -> Self {
        let declared = collection.features.iter().map(|feature| feature.pooling).enumerate();
        let for_weights = (0..collection.features.len()).filter(|_| learns_weights);
        let mut shapes: Vec<(usize, usize)> = Vec::new();
        let mut destinations = Vec::new();
        for (feature, pooling) in declared.chain(for_weights.map(|f| (f, Pooling::Sequence))) {
            if pooling == Pooling::Sequence {
                shapes.push((batch.features[feature].ids.len(), 0));
            } else if shapes.is_empty() {
                shapes.push((batch.samples, 0));
            }
            let (table, output) = (collection.features[feature].table, shapes.len() - 1);
            let columns = shapes[output].1..shapes[output].1 + tables[table].columns;
            shapes[output].1 = columns.end;
            let asks = Vec::new();
            destinations.push(Destination { feature, table, pooling, output, columns, asks });
        }
        Self { batch: Arc::new(batch), destinations, shapes, epoch: 0, rows_of_ids: Vec::new() }
    }

    /// The same call, routed under the given plan.
    pub fn routed(&self, routes: &[Routes], epoch: u64, rank: usize) -> Self {
        let mut destinations: Vec<_> = (self.destinations.iter())
            .map(|old| Destination { columns: old.columns.clone(), asks: Vec::new(), ..*old })
            .collect();
        let bytes = self.batch.features.iter().map(|feature| size_of_val(&feature.ids[..])).sum();
        threads::for_each(&mut destinations, bytes, |destination| {
            let routes = &routes[destination.table];
            let ids = &self.batch.features[destination.feature];
            destination.asks = Ask::split(ids, routes, destination.pooling);
            let is_remote = |ask: &Ask| routes.all()[ask.route].tiles_on(rank).next().is_none();
            destination.asks.sort_by_key(is_remote);
        });
        let (batch, shapes) = (self.batch.clone(), self.shapes.clone());
        Self { batch, destinations, shapes, epoch, rows_of_ids: Vec::new() }
    }

    /// How many of the outputs the caller sees.
    pub fn output_count(&self) -> usize {
        self.visible().last().map_or(0, |destination| destination.output + 1)
    }

    /// The rows and columns of an output.
    pub fn shape(&self, output: usize) -> (usize, usize) {
        self.shapes[output]
    }

    /// For each feature in turn, the length of each sample's bag, without skipped ids.
    pub fn lengths(&self) -> Buffer<i64> {
        let bags = self.batch.features.iter().flat_map(|feature| feature.bags());
        let count = self.batch.features.len() * self.batch.samples;
        Buffer::collect(count, bags.map(|bag| bag.len() as i64))
    }

    /// The gradient of each of the user's per-id weights, given the pooled output's.
    pub fn weight_gradients(&self, gradient: &[f32]) -> Buffer<f32> {
        let gradient = Matrix::new(gradient, self.shapes[0].0, self.shapes[0].1);
        let mut result = Buffer::collect(self.batch.value_count, std::iter::repeat(0.0));
        for (destination, rows) in self.visible().iter().zip(&self.rows_of_ids) {
            let feature = &self.batch.features[destination.feature];
            let gradient = gradient.with_columns(destination.columns.clone());
            let rows = Matrix::new(rows, feature.ids.len(), gradient.columns());
            for (sample, bag) in feature.bags().enumerate() {
                let divisor = if destination.pooling == Pooling::Mean { bag.len() } else { 1 };
                for index in bag {
                    let products = rows.row(index).iter().zip(gradient.row(sample));
                    let dot: f32 = products.map(|(value, slope)| value * slope).sum();
                    result[feature.origin(index)] += dot / divisor as f32;
                }
            }
        }
        result
    }

    /// The destinations of the collection's own features.
    pub(crate) fn visible(&self) -> &[Destination] {
        &self.destinations[..self.batch.features.len()]
    }
}
