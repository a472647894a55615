//! What a forward call asks of each rank.

use std::sync::Arc;

use super::Plan;
use crate::kernel::Bags;
use crate::peers::{Message, Size};
use crate::route::{Ask, Call, Destination, DistinctIds, Pooling, Segment, encode};

/// An ask as it is sent to another rank.
pub(super) struct Errand {
    pub destination: usize,
    pub ask: usize,
    pub distinct: Option<Arc<DistinctIds>>,
}

/// A routed batch, with what each rank is asked for in the order of its message.
pub(super) struct Outgoing {
    pub call: Call,
    pub errands: Vec<Vec<Errand>>,
}

/// Whether an ask's rows are written to the output. A pooled feature's later asks are added to it.
pub(super) fn overwrites(destination: &Destination, ask: usize) -> bool {
    ask == 0 || destination.pooling == Pooling::Sequence
}

impl Outgoing {
    pub fn new(call: Call, plan: &Plan, rank: usize, world_size: usize) -> Self {
        let mut errands: Vec<Vec<Errand>> = (0..world_size).map(|_| Vec::new()).collect();
        for (index, destination) in call.destinations.iter().enumerate() {
            for (place, ask) in destination.asks.iter().enumerate() {
                let route = plan.route(destination.table, ask.route);
                // A store only overwrites, so rows to be added come as a message from this rank.
                let to_self = !overwrites(destination, place) && route.tiles_on(rank).count() > 0;
                let mut distinct = None;
                for peer in route.remote_servers(rank).chain(to_self.then_some(rank)) {
                    if destination.pooling == Pooling::Sequence {
                        distinct.get_or_insert_with(|| Arc::new(ask.distinct_ids()));
                    }
                    let distinct = distinct.clone();
                    errands[peer].push(Errand { destination: index, ask: place, distinct });
                }
            }
        }
        for list in &mut errands {
            list.sort_by_key(|errand| errand.distinct.is_none());
        }
        Self { call, errands }
    }

    pub fn ask(&self, errand: &Errand) -> &Ask {
        &self.call.destinations[errand.destination].asks[errand.ask]
    }

    pub fn segments(&self, peer: usize) -> Vec<Segment<'_>> {
        let segments = self.errands[peer].iter().map(|errand| Segment {
            table: self.call.destinations[errand.destination].table,
            route: self.ask(errand).route,
            pooled: errand.distinct.is_none(),
            bags: match &errand.distinct {
                Some(distinct) => Bags::single(&distinct.ids),
                None => self.ask(errand).bags(),
            },
        });
        segments.collect()
    }

    pub fn message(&self, peer: usize) -> Message {
        let segments = self.segments(peer);
        if segments.is_empty() {
            return Message::new(Size::default());
        }
        let mut message = Message::new(Size::exact(Segment::encoded_words(&segments)));
        encode(&segments, &mut message);
        message
    }
}
