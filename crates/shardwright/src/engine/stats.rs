//! What a rank has spent its time on, and what it has moved.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::Engine;

/// The parts of a step in order, and a reshard's. One that exchanges includes waiting for peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Route,
    ExchangeIds,
    LookUp,
    ExchangeRows,
    Assemble,
    CountIds,
    PackGradients,
    ExchangeGradients,
    Reduce,
    ExchangeNorms,
    Update,
    Reshard,
}

const PHASE_NAMES: [&str; Phase::Reshard as usize + 1] = [
    "route",
    "exchange_ids",
    "look_up",
    "exchange_rows",
    "assemble",
    "count_ids",
    "pack_gradients",
    "exchange_gradients",
    "reduce",
    "exchange_norms",
    "update",
    "reshard",
];

/// Told the name of each phase as it starts, and `None` when the engine goes idle.
pub type Observer = Box<dyn FnMut(Option<&'static str>) + Send>;

/// This rank's totals since they were last reset.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Stats {
    pub seconds: Vec<(&'static str, f64)>,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    /// For each table, how many ids of this rank's batches each rank looked up.
    pub ids: Vec<Vec<u64>>,
    /// For each table, the ids that were skipped or read as row 0.
    pub bad_ids: Vec<u64>,
}

pub(super) struct Meter {
    spent: [Duration; PHASE_NAMES.len()],
    current: Option<(Phase, Instant)>,
    observer: Option<Observer>,
    pub ids: Vec<Vec<u64>>,
    pub bad_ids: Vec<u64>,
}

impl Meter {
    pub fn new(tables: usize, world_size: usize) -> Self {
        let (ids, bad_ids) = (vec![vec![0; world_size]; tables], vec![0; tables]);
        Self { spent: Default::default(), current: None, observer: None, ids, bad_ids }
    }

    pub fn enter(&mut self, phase: Phase) {
        self.switch(Some(phase));
    }

    fn switch(&mut self, next: Option<Phase>) {
        let now = Instant::now();
        if let Some((phase, since)) = self.current {
            self.spent[phase as usize] += now - since;
        }
        self.current = next.map(|phase| (phase, now));
        if let Some(observer) = &mut self.observer {
            observer(next.map(|phase| PHASE_NAMES[phase as usize]));
        }
    }
}

impl Engine {
    pub fn set_observer(&mut self, observer: Option<Observer>) {
        self.meter.observer = observer;
    }

    pub fn stats(&self) -> Stats {
        let seconds = self.meter.spent.iter().map(Duration::as_secs_f64);
        Stats {
            seconds: PHASE_NAMES.into_iter().zip(seconds).collect(),
            bytes_sent: self.peers.bytes_sent,
            bytes_received: self.peers.bytes_received,
            ids: self.meter.ids.clone(),
            bad_ids: self.meter.bad_ids.clone(),
        }
    }

    pub fn reset_stats(&mut self) {
        let observer = self.meter.observer.take();
        self.meter = Meter { observer, ..Meter::new(self.tables.len(), self.world.size) };
        (self.peers.bytes_sent, self.peers.bytes_received) = (0, 0);
    }

    /// Runs work that starts in `phase`, and stops the clock however it ends.
    pub(super) fn metered<T>(&mut self, phase: Phase, work: impl FnOnce(&mut Self) -> T) -> T {
        self.meter.enter(phase);
        let result = work(self);
        self.meter.switch(None);
        result
    }
}
