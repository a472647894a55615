//! Row-wise Adagrad has one accumulator for a whole row, however its columns are cut.
//!
//! The tiles of a route see the same ids, so they exchange their partial squared norms as plain
//! vectors, with no sizes announced, and each adds them in column order to get the same bits.

use super::Plan;
use super::shares::Target;
use crate::error::Result;
use crate::memory::Buffer;
use crate::peers::{Message, Peers, Size};
use crate::store::Update;

/// Replaces the partial norms of the updates that have any with those of whole rows.
pub(super) fn share_norms(
    peers: &mut Peers,
    plan: &Plan,
    targets: &[Target<'_>],
    updates: &mut [Update<'_>],
) -> Result<()> {
    let rank = peers.rank;
    let mut own: Vec<_> = (targets.iter().zip(updates))
        .filter_map(|(target, update)| Some((target, update.norms.as_mut()?)))
        .collect();
    own.sort_by_key(|(target, _)| (target.table, target.route, target.tile.columns.start));
    let same_route = |a: &(&Target<'_>, _), b: &(&Target<'_>, _)| {
        (a.0.table, a.0.route) == (b.0.table, b.0.route)
    };

    let mut outgoing: Vec<Vec<&[f32]>> = vec![Vec::new(); peers.size];
    let mut incoming_words = vec![0; peers.size];
    for tiles in own.chunk_by(same_route) {
        let route = plan.route(tiles[0].0.table, tiles[0].0.route);
        for peer in route.remote_servers(rank) {
            outgoing[peer].extend(tiles.iter().map(|(_, norms)| &norms[..]));
            incoming_words[peer] += route.tiles_on(peer).count() * tiles[0].1.len();
        }
    }
    let outbox = outgoing.iter().map(|vectors| concatenate(vectors)).collect();
    let sizes: Vec<_> = incoming_words.into_iter().map(Size::exact).collect();
    let inbox = peers.exchange(outbox, &sizes)?;

    let mut unread: Vec<&[f32]> = inbox.iter().map(|words| bytemuck::cast_slice(words)).collect();
    for tiles in own.chunk_by_mut(same_route) {
        let count = tiles[0].1.len();
        let mut totals = Buffer::collect(count, std::iter::repeat(0.0));
        let mut own_norms = tiles.iter().map(|(_, norms)| &norms[..]);
        for tile in &plan.route(tiles[0].0.table, tiles[0].0.route).tiles {
            let partial = match tile.owner.nearest(rank) {
                owner if owner == rank => own_norms.next(),
                owner => unread[owner].split_off(..count),
            };
            let partial = partial.expect("every tile of a route gets the same ids");
            totals.iter_mut().zip(partial).for_each(|(total, norm)| *total += norm);
        }
        tiles.iter_mut().for_each(|(_, norms)| norms.copy_from_slice(&totals));
    }
    Ok(())
}

fn concatenate(vectors: &[&[f32]]) -> Message {
    let mut message = Message::new(Size::exact(vectors.iter().map(|vector| vector.len()).sum()));
    let mut start = 0;
    for vector in vectors {
        message[start..start + vector.len()].copy_from_slice(bytemuck::cast_slice(vector));
        start += vector.len();
    }
    message
}
