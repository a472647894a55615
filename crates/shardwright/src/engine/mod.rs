//! One engine holds all of a model's tables on one rank. Each file here is one thing that it does.
//!
//! A method marked "collective" is called on every rank. It takes its input as a `Result`, so that
//! an error that the caller met on one rank is shared like any other.

mod assemble;
mod backward;
mod convert;
mod fill;
mod forward;
mod headroom;
mod held;
mod lookups;
mod moving;
mod norms;
mod outgoing;
mod planning;
mod restore;
mod rows;
mod save;
mod setup;
mod shares;
mod state;
mod stats;
#[cfg(test)]
mod tests;
mod traffic;

use std::sync::Arc;

pub use backward::Recorded;
pub use forward::{Mode, Request};
pub use held::Factor;
pub use moving::{Pace, Progress};
pub use planning::Replan;
pub use restore::{LoadRequest, Matching};
pub use save::{SaveRequest, Snapshot};
pub use setup::{ExtraStores, Setup};
pub use state::Piece;
pub use stats::{Observer, Phase, Stats};

use crate::error::{Error, Result};
use crate::kernel::VectorPath;
use crate::layout::{Device, Layout, PlanFile, World};
use crate::peers::{Announcement, Operation, Peers, Prompter};
use crate::route::{Collection, OnBadId, Route, Routes};
use crate::store::Stores;
use crate::table::Table;

/// The layouts in force, and all that is derived from them.
struct Plan {
    layouts: Vec<Layout>,
    routes: Vec<Routes>,
    /// Counts the changes, so that work routed under an older plan is recognised.
    epoch: u64,
    /// Whether any tile is in a store whose look-ups and updates can fail.
    fallible: bool,
}

impl Plan {
    fn new(layouts: Vec<Layout>, world_size: usize) -> Self {
        let routes = layouts.iter().map(|layout| Routes::new(layout, world_size)).collect();
        Self { fallible: Self::is_fallible(&layouts), layouts, routes, epoch: 0 }
    }

    fn swap(&mut self, changes: impl Iterator<Item = (usize, Layout, Routes)>) {
        for (table, layout, routes) in changes {
            (self.layouts[table], self.routes[table]) = (layout, routes);
        }
        (self.epoch, self.fallible) = (self.epoch + 1, Self::is_fallible(&self.layouts));
    }

    fn is_fallible(layouts: &[Layout]) -> bool {
        layouts.iter().flat_map(Layout::tiles).any(|(_, tile)| tile.device == Device::Cuda)
    }

    fn route(&self, table: usize, route: usize) -> &Route {
        &self.routes[table].all()[route]
    }

    /// Shares the outcome of a store's work, at no cost where no store can fail.
    fn confirm(&self, peers: &mut Peers, name: &str, outcome: Result<()>) -> Result<()> {
        if self.fallible {
            peers.agree(&Operation::new(name, Error::Call), outcome)
        } else {
            outcome
        }
    }
}

/// It must not be used in a forked child, which has neither its tiles nor its transport.
pub struct Engine {
    tables: Arc<[Table]>,
    collections: Vec<Collection>,
    /// How many updates each table has taken.
    steps: Vec<u64>,
    held: held::Held,
    plan: Plan,
    stores: Stores,
    peers: Peers,
    world: World,
    path: VectorPath,
    on_bad_id: OnBadId,
    for_inference: bool,
    /// Tells this model from others on the same transport.
    identity: u64,
    given_weights: Vec<bool>,
    headroom: headroom::Headroom,
    moving: Option<moving::Move>,
    prefetches: u64,
    meter: stats::Meter,
    traffic: traffic::Traffic,
    /// The model's.
    device: Device,
    /// Ranks that the planner keeps empty.
    drained: Vec<usize>,
}

impl Engine {
    pub fn rank(&self) -> usize {
        self.peers.rank
    }

    pub fn tables(&self) -> &[Table] {
        &self.tables
    }

    pub fn layout(&self, table: usize) -> &Layout {
        &self.plan.layouts[table]
    }

    pub fn plan_file(&self) -> PlanFile {
        PlanFile::new(self.tables.iter().map(|table| &*table.name).zip(&self.plan.layouts))
    }

    pub fn vector_path(&self) -> VectorPath {
        self.path
    }

    /// Collective. Shares the outcome of the caller's own work, and returns each rank's number.
    pub fn agree(&mut self, name: &str, outcome: Result<u64>) -> Result<Vec<u64>> {
        let tell = |&token: &u64, _| Announcement { token, ..Announcement::default() };
        let (_, told) = self.peers.announce(&self.operation(name, Error::Call), outcome, tell)?;
        Ok(told.iter().map(|announcement| announcement.token).collect())
    }

    /// While there is one, ranks may be idle, and it tells them which call to make.
    pub fn set_prompter(&mut self, prompter: Option<Prompter>) {
        self.peers.prompter = prompter;
    }

    /// Waits, idle, for the cue to the other ranks' next call. `None` once all are idle.
    pub fn await_cue(&mut self) -> Result<Option<Vec<u8>>> {
        self.peers.await_cue()
    }

    fn operation(&self, name: impl Into<String>, error: fn(String) -> Error) -> Operation<'static> {
        let describe = &|_| "the model that it is calling".to_owned();
        Operation { name: name.into(), error, facts: vec![self.identity], describe }
    }
}
