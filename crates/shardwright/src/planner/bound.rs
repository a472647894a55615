//! A step time that no plan can beat under the cost model. It never sees the plan that was found.
//!
//! A step takes what all ranks share, and the most that any one rank serves. That is at least the
//! average rank's time: each table's least cost over the ranks, summed. And if no rank serves for
//! longer than some limit, no tile does, so a large table must pay for being cut. Rows that the
//! model's device cannot hold pay for a slower one.

use super::model::{Charge, Heat, Kernels, Load, Priced, Stretch, Width};
use super::problem::Problem;
use crate::layout::Device;

/// Between one share of a table's ids that is tried for a tile, and the next.
const SHARE_STEP: f64 = 1.02;

pub fn lower_bound_ns(problem: &Problem<'_>) -> f64 {
    let ranks = problem.open.len();
    let pinned = || problem.entries.iter().flat_map(|entry| &entry.pinned).map(|pin| &pin.bill);
    let free = problem.entries.iter().filter(|entry| entry.pinned.is_none());
    let mut floors: Vec<_> = free.map(|entry| Floor::new(problem, &entry.priced)).collect();

    let mut pinned_own = vec![0.0; problem.world.size];
    pinned().flat_map(|bill| &bill.own).for_each(|(rank, load)| pinned_own[*rank] += load.ns);
    let settled = problem.fixed.ns + pinned().map(|bill| bill.shared.ns).sum::<f64>();
    let shared = settled + floors.iter().map(|floor| floor.cheapest(0.0).1).sum::<f64>();
    let served = pinned_own.iter().sum::<f64>() + spilling_ns(problem, &floors);
    let settled = settled + served / ranks as f64;
    let capacity = problem.capacity.iter().map(|bytes| bytes.iter().sum::<f64>());
    let room = match problem.unlimited {
        true => f64::INFINITY,
        false => capacity.fold(0.0, f64::max) - problem.fixed.total_bytes(),
    };
    let mut average =
        |limit| settled + floors.iter_mut().map(|floor| floor.within(limit, room)).sum::<f64>();

    // Either some rank serves for longer than the limit, or none does.
    let mut bound =
        average(f64::INFINITY).max(shared + pinned_own.iter().fold(0.0, |a, b| b.max(a)));
    let mut leap = bound / 8.0;
    while leap > bound * 1e-4 {
        if average(bound + leap - shared) >= bound + leap {
            bound += leap;
            leap *= 1.25;
        } else {
            leap /= 4.0;
        }
    }
    bound
}

/// What all ranks together lose if the rows that lose least for each byte leave the model's device.
fn spilling_ns(problem: &Problem<'_>, floors: &[Floor<'_>]) -> f64 {
    let slower = problem.devices[1..].iter().map(|&device| problem.rates.costs.kernels(device));
    let Some(Kernels { row, row_byte, .. }) = slower.reduce(Kernels::least) else { return 0.0 };
    let mut stretches = Vec::new();
    for Floor { priced, kernels, .. } in floors {
        for &Stretch { heat, .. } in priced.rows.stretches() {
            let on = |kernels| priced.tile_with(kernels, heat, priced.whole, Device::Cpu).own.ns;
            let bytes = heat.rows * priced.whole.row_bytes;
            let loss = on(Kernels { row, row_byte, ..*kernels }) - on(*kernels);
            stretches.push((loss / bytes, bytes));
        }
    }
    stretches.sort_by(|a, b| b.0.total_cmp(&a.0));

    let (home, pins) = (problem.home() as usize, problem.pins());
    let free = |&rank: &usize| (problem.capacity[rank][home] - pins.of(rank).bytes[home]).max(0.0);
    let mut room: f64 = problem.open.iter().map(free).sum();
    let lost = |(loss, bytes): (f64, f64)| {
        let kept = bytes.min(room);
        room -= kept;
        loss * (bytes - kept)
    };
    stretches.into_iter().map(lost).sum()
}

/// The least that one table adds to the average rank, on a device as good as any at everything.
pub struct Floor<'a> {
    problem: &'a Problem<'a>,
    priced: &'a Priced<'a>,
    kernels: Kernels,
    unlimited: f64,
    whole: Charge,
    /// For each share that is tried, falling: a tile of 1 column, of 2, and of all.
    tiles: Vec<(f64, [Charge; 3])>,
}

impl<'a> Floor<'a> {
    pub fn new(problem: &'a Problem<'a>, priced: &'a Priced<'a>) -> Self {
        let of = |device: &Device| problem.rates.costs.kernels(*device);
        let kernels = problem.devices.iter().map(of).fold(of(&problem.home()), Kernels::least);
        let (whole, tiles) = (Charge::default(), Vec::new());
        let mut floor = Self { problem, priced, kernels, unlimited: 0.0, whole, tiles };
        floor.whole = floor.tile(priced.rows.total(), priced.whole);
        floor.unlimited = floor.cheapest(floor.weight()).1;
        floor
    }

    /// The stretches to replicate in the cheapest layout, memory aside.
    pub fn hot_stretches(&self) -> Vec<&'a Stretch> {
        self.cheapest(self.weight()).0
    }

    fn weight(&self) -> f64 {
        1.0 / self.problem.open.len() as f64
    }

    /// Over all layouts, with an owner's time counted at `weight`.
    ///
    /// Joining tiles never costs more, so one tile has all the rows that are not replicated. Costs
    /// are linear in the rows, but for terms that are concave in their share of the ids. So the
    /// replicated rows are those that gain most for each id, and only their number is in question.
    fn cheapest(&self, weight: f64) -> (Vec<&'a Stretch>, f64) {
        let owned = |heat| {
            let Charge { shared, own } = self.tile(heat, self.priced.whole);
            shared.ns + own.ns * weight
        };
        let total = self.priced.rows.total();
        let mut order: Vec<_> = self.priced.rows.stretches().iter().collect();
        if !self.problem.request.drained.is_empty() {
            return (Vec::new(), owned(total));
        }
        let gain = |stretch: &Stretch| {
            let bare = Heat { share: stretch.heat.share, ..Heat::default() };
            let linear = owned(stretch.heat) - owned(bare);
            let gain = linear - (self.replica(stretch.heat) - self.replica(bare));
            if bare.share > 0.0 { gain / bare.share } else { f64::NEG_INFINITY }
        };
        if order.len() > 1 {
            let mut gains: Vec<_> = order.iter().map(|stretch| (gain(stretch), *stretch)).collect();
            gains.sort_by(|a, b| b.0.total_cmp(&a.0));
            order = gains.into_iter().map(|(_, stretch)| stretch).collect();
        }
        let (mut best, mut hot) = ((0, owned(total)), Heat::default());
        for (index, stretch) in order.iter().enumerate() {
            hot = hot + stretch.heat;
            let rest = match index + 1 == order.len() {
                true => 0.0,
                false => owned(total - hot) + self.priced.splitting_ns(total),
            };
            if self.replica(hot) + rest < best.1 {
                best = (index + 1, self.replica(hot) + rest);
            }
        }
        order.truncate(best.0);
        (order, best.1)
    }

    /// Over the layouts in which every tile fits in `room`, and is served within `limit`.
    fn within(&mut self, limit: f64, room: f64) -> f64 {
        if self.whole.own.ns <= limit && self.whole.own.total_bytes() <= room {
            return self.unlimited;
        }
        // Each row is then replicated, or pays the best price that any such tile has for an id.
        let (price, leanest) = (self.best_price(limit, room), self.leanest());
        let mean = |heat| self.tile(heat, self.priced.whole).mean(self.problem.open.len()).ns;
        let (total, replicas) = (self.priced.rows.total(), self.problem.request.drained.is_empty());
        let least = |&Stretch { heat, .. }: &Stretch| {
            let owned = price * heat.share + mean(heat) - mean(leanest * heat.share);
            let bare = |share| self.replica(Heat { share, ..Heat::default() });
            let replicated = self.replica(heat) - bare(heat.share) + bare(total.share) * heat.share;
            if replicas { owned.min(replicated) } else { owned }
        };
        self.unlimited.max(self.priced.rows.stretches().iter().map(least).sum())
    }

    /// For all of the ids, the fewest rows and distinct rows that any stretch would need.
    fn leanest(&self) -> Heat {
        let busy = || {
            self.priced
                .rows
                .stretches()
                .iter()
                .map(|stretch| stretch.heat)
                .filter(|h| h.share > 0.0)
        };
        let least = |of: fn(Heat) -> f64| busy().map(|h| of(h) / h.share).fold(f64::MAX, f64::min);
        let (on_one_rank, on_all_ranks) = (least(|h| h.on_one_rank), least(|h| h.on_all_ranks));
        Heat { rows: least(|h| h.rows), share: 1.0, on_one_rank, on_all_ranks }
    }

    /// The least cost of a tile within the limits, over its part of the ids and of the columns.
    ///
    /// That falls as either part grows. So between two shares, a tile is at most as wide as the
    /// smaller allows, and at best as cheap as the larger.
    fn best_price(&mut self, limit: f64, room: f64) -> f64 {
        if self.tiles.is_empty() {
            self.tiles = self.trial_tiles();
        }
        let (ranks, columns) = (self.problem.open.len(), self.priced.whole.columns);
        let fits = |own: Load| own.ns <= limit && own.total_bytes() <= room;
        let widest = |[one, two, _]: &[Charge; 3]| {
            let more = two.own - one.own;
            let by_time = (limit - one.own.ns) / more.ns;
            let by_memory = (room - one.own.total_bytes()) / more.total_bytes();
            (1.0 + by_time.min(by_memory)).floor().min(columns - 1.0)
        };
        let splitting = self.priced.splitting_ns(self.priced.rows.total());
        let price = |(share, [one, two, all]): &(f64, [Charge; 3]), smaller: &[Charge; 3]| {
            let [one, two, all] = [one, two, all].map(|charge| charge.mean(ranks).ns / share);
            match widest(smaller) {
                _ if fits(smaller[2].own) => all,
                width if width >= 1.0 => (one + (two - one) * (width - 1.0)) * columns / width,
                _ => f64::MAX,
            }
        };
        let (first, last) = (&self.tiles[0], &self.tiles[self.tiles.len() - 1]);
        let cut = self.tiles.windows(2).map(|pair| price(&pair[0], &pair[1].1));
        let smallest = last.1[2].mean(ranks).ns / last.0;
        // Only tiles that have every id can do without splitting.
        (cut.fold(smallest, f64::min) + splitting).min(price(first, &first.1))
    }

    fn trial_tiles(&self) -> Vec<(f64, [Charge; 3])> {
        let (leanest, whole) = (self.leanest(), self.priced.whole);
        let narrow = |columns| Width {
            columns,
            row_bytes: whole.row_bytes * columns / whole.columns,
            tiles: 2,
        };
        let least_share = 0.25 / self.problem.open.len() as f64;
        let mut shares = vec![1.0];
        while shares[shares.len() - 1] > least_share {
            shares.push(shares[shares.len() - 1] / SHARE_STEP);
        }
        let tiles =
            |share| [narrow(1.0), narrow(2.0), whole].map(|w| self.tile(leanest * share, w));
        shares.into_iter().map(|share| (share, tiles(share))).collect()
    }

    fn tile(&self, heat: Heat, width: Width) -> Charge {
        self.priced.tile_with(self.kernels, heat, width, Device::Cpu)
    }

    fn replica(&self, heat: Heat) -> f64 {
        self.priced.replica_with(self.kernels, heat, Device::Cpu).ns
    }
}
