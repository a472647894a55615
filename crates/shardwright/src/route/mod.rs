//! A batch and a plan become what this rank asks of each other, and the way back.
//!
//! [`Batch`] checks the ids, [`Routes`] says where each row lives, an [`Ask`] is one feature's ids
//! for one route, and a [`Segment`] is an ask on the wire.

mod ask;
mod batch;
mod call;
mod collection;
mod feature_ids;
mod routes;
mod segment;

pub use ask::{Ask, DistinctIds};
pub use batch::{Batch, Integers, RawBatch};
pub use call::{Call, Destination};
pub use collection::{Collection, Feature, Pooling};
pub use feature_ids::OnBadId;
pub use routes::{Route, Routes};
pub use segment::{Blocks, Segment, decode, encode};
