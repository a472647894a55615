//! Builds a forward call's outputs.

use super::outgoing::{Errand, Outgoing, overwrites};
use crate::kernel::{Bags, Pool, VectorPath};
use crate::memory::{Buffer, Matrix, MatrixMut};
use crate::peers::Message;
use crate::route::{Blocks, Call, Pooling};
use crate::threads;

/// Each destination's columns of its output.
pub(super) fn output_windows<'a>(
    call: &Call,
    outputs: &'a mut [Buffer<f32>],
) -> Vec<MatrixMut<'a, f32>> {
    let by_output = call.destinations.chunk_by(|a, b| a.output == b.output);
    (outputs.iter_mut().zip(&call.shapes).zip(by_output))
        .flat_map(|((output, &(rows, columns)), destinations)| {
            let widths = destinations.iter().map(|destination| destination.columns.len());
            MatrixMut::new(output, rows, columns).split_columns(widths)
        })
        .collect()
}

/// Puts the replies' rows in their places, and turns sums into means.
pub(super) fn assemble(
    path: VectorPath,
    outgoing: &Outgoing,
    layouts: Vec<Blocks<'_>>,
    replies: &[Message],
    windows: Vec<MatrixMut<'_, f32>>,
) {
    let call = &outgoing.call;
    let mut arrivals: Vec<Vec<(&Errand, _, Matrix<'_, f32>)>> = vec![Vec::new(); windows.len()];
    for ((errands, blocks), reply) in outgoing.errands.iter().zip(layouts).zip(replies) {
        for (block, rows) in blocks.read(reply) {
            let errand = &errands[block.segment];
            arrivals[errand.destination].push((errand, &block.tile.columns, rows));
        }
    }
    let in_order = Buffer::collect(call.batch.samples, 0..);
    let bytes = replies.iter().map(|reply| size_of_val(&**reply)).sum();
    let tasks = call.destinations.iter().zip(windows).zip(arrivals);
    threads::for_each(tasks, bytes, |((destination, mut window), mut arrivals)| {
        arrivals.sort_by_key(|(errand, ..)| errand.ask);
        for (errand, columns, source) in arrivals {
            let ids =
                errand.distinct.as_ref().map_or_else(|| &in_order[..source.rows()], |d| &d.places);
            path.run(Pool {
                source,
                bags: Bags::single(ids),
                range: 0..ids.len(),
                output: window.reborrow().with_columns(columns.clone()),
                targets: outgoing.ask(errand).targets.as_deref(),
                accumulate: !overwrites(destination, errand.ask),
            });
        }
        if destination.pooling == Pooling::Mean {
            let bags = call.batch.features[destination.feature].bags().enumerate();
            for (sample, bag) in bags.filter(|(_, bag)| bag.len() > 1) {
                window.row_mut(sample).iter_mut().for_each(|sum| *sum /= bag.len() as f32);
            }
        }
    });
}
