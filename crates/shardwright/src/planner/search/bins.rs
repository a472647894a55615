//! The ranks while they are being filled, and which of them should get a tile.

use crate::layout::{Owner, Tile};
use crate::planner::model::{Bytes, Ledger, Load};
use crate::planner::problem::{Problem, WORK_OF_A_TILE};

/// Which rank gets a tile that fits on several.
#[derive(Clone, Copy, PartialEq)]
pub enum Fit {
    /// The busiest, which keeps large gaps for later tables.
    Tight,
    Loose,
}

/// Memory that large tiles leave on a rank with time to spare, so that small ones can use that time.
#[derive(Clone, Copy, Default)]
pub struct Headroom {
    pub bytes_per_ns: f64,
    pub most_bytes: f64,
}

pub struct Bins<'a> {
    pub problem: &'a Problem<'a>,
    pub ledger: Ledger,
    /// The longest that a rank may serve.
    pub target: f64,
    /// The least memory to leave on every rank for what all share, which grows with each cut.
    pub reserved: Bytes,
    pub headroom: Headroom,
    pub fit: Fit,
}

impl Bins<'_> {
    pub fn room(&self, rank: usize) -> Load {
        let (capacity, shared) = (&self.problem.capacity[rank], &self.ledger.shared.bytes);
        let bytes = std::array::from_fn(|d| capacity[d] - shared[d].max(self.reserved[d]));
        Load { ns: self.target, bytes } - self.ledger.own[rank]
    }

    pub fn takes(&self, rank: usize, load: Load) -> bool {
        load.is_within(&self.room_for(rank, load, load.ns))
    }

    /// The best ranks for tiles of this load: those that take it all, or else the roomiest.
    /// `holders` have its rows now.
    pub fn choose(&self, load: Load, count: usize, holders: &[Tile]) -> Vec<usize> {
        let holds = |rank| holders.iter().any(|tile| tile.owner == Owner::Rank(rank));
        if count == 1 {
            let holder = holders.first().filter(|tile| self.problem.is_open(tile.owner));
            let holder = holder.map(|tile| tile.owner.nearest(0)).filter(|&rank| holds(rank));
            if let Some(rank) = holder.filter(|&r| self.takes(r, load)).or_else(|| self.best(load))
            {
                return vec![rank];
            }
        }
        // Finding how many rows fit comes next.
        self.problem.count_work(self.problem.open.len() + 4 * WORK_OF_A_TILE);
        let inverse = |amount: f64| if amount > 0.0 { 1.0 / amount } else { f64::NAN };
        let (per_ns, per_byte) = (inverse(load.ns), load.bytes.map(inverse));
        let score = |rank: usize| {
            let room = self.room_for(rank, load, 0.0);
            // `min` skips the NaN of whatever is not needed.
            let memory = (0..per_byte.len()).map(|device| room.bytes[device] * per_byte[device]);
            match memory.fold(f64::MAX, f64::min).min(room.ns * per_ns) {
                part if part < 1.0 => (0, part),
                _ => (1 + u8::from(holds(rank)), self.preference(rank)),
            }
        };
        let mut scored: Vec<_> = self.problem.open.iter().map(|&r| (score(r), r)).collect();
        scored.select_nth_unstable_by(count - 1, |(a, first), (b, second)| {
            b.0.cmp(&a.0).then(b.1.total_cmp(&a.1)).then(first.cmp(second))
        });
        let mut ranks: Vec<_> = scored[..count].iter().map(|(_, rank)| *rank).collect();
        ranks.sort_unstable();
        ranks
    }

    /// Of the ranks that take it all. Most time is spent here, so it looks at memory last.
    fn best(&self, load: Load) -> Option<usize> {
        let (mut best, mut preference, most_busy) =
            (None, f64::NEG_INFINITY, self.target - load.ns);
        self.problem.count_work(self.problem.open.len() / 4);
        for &rank in &self.problem.open {
            let is_better =
                self.ledger.own[rank].ns <= most_busy && self.preference(rank) > preference;
            if is_better && self.takes(rank, load) {
                (best, preference) = (Some(rank), self.preference(rank));
            }
        }
        best
    }

    fn preference(&self, rank: usize) -> f64 {
        self.ledger.own[rank].ns * if self.fit == Fit::Tight { 1.0 } else { -1.0 }
    }

    /// The room for a tile like `load`, of which `taken_ns` will go to this rank.
    fn room_for(&self, rank: usize, load: Load, taken_ns: f64) -> Load {
        let (mut room, home) = (self.room(rank), self.problem.home() as usize);
        let Headroom { bytes_per_ns, most_bytes } = self.headroom;
        if most_bytes > 0.0 && load.bytes[home] > load.ns * bytes_per_ns {
            room.bytes[home] -= ((room.ns - taken_ns) * bytes_per_ns).clamp(0.0, most_bytes);
        }
        room
    }
}
