//! A request, checked and priced: what the search, the bound and the report all work from.

use std::cell::Cell;
use std::rc::Rc;

use super::Request;
use super::kinds::{Kind, devices_from};
use super::model::{Bill, Bytes, Charge, Ledger, Load, Priced, Rates};
use crate::error::{Result, ensure};
use crate::layout::{Device, Layout, Owner, World};
use crate::reshard::transfers;

/// Of a cap on the model's device, for the dense part's activations and the allocator's waste.
const RESERVED_PART: f64 = 0.1;
/// With no cap, a rank holds up to this much of an even share, and this many bytes more.
const EVEN_SHARES: f64 = 1.15;
const EVEN_SLACK: f64 = (1 << 20) as f64;

/// Pricing a tile takes about as long as this many looks at a rank.
pub const WORK_OF_A_TILE: usize = 40;

/// A table in a layout.
#[derive(Debug)]
pub struct Placed {
    pub layout: Layout,
    pub bill: Bill,
    /// The pause of getting there from the current layout, spread over the steps of the horizon.
    pub moving_ns: f64,
}

pub struct Entry<'a> {
    pub priced: Priced<'a>,
    pub kinds: Option<&'a [Kind]>,
    pub pinned: Option<Rc<Placed>>,
    pub current: Option<Rc<Placed>>,
    /// As one tile on the model's device.
    pub whole: Charge,
}

impl Entry<'_> {
    pub fn allows(&self, kind: Kind) -> bool {
        self.kinds.is_none_or(|kinds| kinds.contains(&kind))
    }
}

/// A whole plan.
#[derive(Clone)]
pub struct Solution {
    pub tables: Vec<Rc<Placed>>,
    pub ledger: Ledger,
    /// What the search makes small: the step, with the move spread over it.
    pub cost: f64,
}

pub struct Problem<'a> {
    pub request: &'a Request<'a>,
    pub entries: Vec<Entry<'a>>,
    pub world: World,
    pub rates: Rates,
    /// Those that tiles may go to, the fastest first. The first is the model's.
    pub devices: Vec<Device>,
    /// The ranks that may hold tiles.
    pub open: Vec<usize>,
    /// What every rank pays under any plan.
    pub fixed: Load,
    /// For each rank's tiles and buffers.
    pub capacity: Vec<Bytes>,
    /// What has been taken off the cap of the model's device.
    pub reserve: f64,
    /// The model's device has no limit. Its `capacity` only keeps memory even, and may be raised.
    pub unlimited: bool,
    /// What the search has done so far, in looks at a rank. It stands in for a clock.
    pub work: Cell<usize>,
}

impl<'a> Problem<'a> {
    pub fn new(request: &'a Request<'a>) -> Result<Self> {
        let Request { tables, demands, world, device, wishes, .. } = *request;
        let open = Vec::from_iter((0..world.size).filter(|rank| !request.drained.contains(rank)));
        ensure!(!open.is_empty(), Plan, "no rank would be left to hold the tables.");
        ensure!(tables.len() == demands.len(), Plan, "each table needs its traffic.");
        let rates = Rates::new(request.costs, world, device);
        let entries = (tables.iter().zip(demands).enumerate()).map(|(index, (table, demand))| {
            let priced = Priced::new(table, demand, rates);
            let current = request.current.get(index).cloned().flatten().map(|layout| {
                Rc::new(Placed { bill: priced.bill(layout.bands()), layout, moving_ns: 0.0 })
            });
            let kinds = wishes.constraints.get(index).and_then(|given| given.kinds.as_deref());
            let whole = priced.tile(priced.rows.total(), priced.whole, device);
            Entry { priced, kinds, pinned: None, current, whole }
        });
        let entries: Vec<_> = entries.collect();
        let idle = Load { ns: rates.idle_ns(), ..Load::default() };
        let mut problem = Self {
            fixed: idle + entries.iter().map(|entry| entry.priced.fixed()).sum(),
            devices: Vec::new(),
            capacity: Vec::new(),
            reserve: 0.0,
            unlimited: false,
            work: Cell::new(0),
            request,
            entries,
            world,
            rates,
            open,
        };
        for (index, (table, constraint)) in tables.iter().zip(&wishes.constraints).enumerate() {
            if let Some(layout) = request.resolve(table, constraint.pinned.as_ref())? {
                ensure!(
                    problem.admits(index, &layout),
                    Plan,
                    "table {:?} is pinned to a layout that uses a drained rank, or that is not \
                     among its sharding_types.",
                    table.name
                );
                problem.entries[index].pinned = Some(problem.place(index, layout));
            }
        }
        problem.measure_capacity();
        Ok(problem)
    }

    pub fn home(&self) -> Device {
        self.request.device
    }

    pub fn count_work(&self, looks: usize) {
        self.work.update(|work| work + looks);
    }

    pub fn is_open(&self, owner: Owner) -> bool {
        !self.request.drained.iter().any(|&rank| owner.includes(rank))
    }

    /// Whether the constraints allow it, pins aside.
    pub fn admits(&self, table: usize, layout: &Layout) -> bool {
        let Entry { priced, kinds, .. } = &self.entries[table];
        let describes = |k: &Kind| k.describes(layout, priced.table, self.world, self.open.len());
        kinds.is_none_or(|kinds| kinds.iter().any(describes))
            && layout.tiles().all(|(_, tile)| self.is_open(tile.owner))
    }

    pub fn place(&self, table: usize, layout: Layout) -> Rc<Placed> {
        let Entry { priced, current, .. } = &self.entries[table];
        self.count_work(WORK_OF_A_TILE * layout.tiles().count());
        let mut moving_ns = 0.0;
        if let Some(current) = current {
            if current.layout == layout {
                return current.clone();
            }
            let all = transfers(table, priced.table, &current.layout, &layout, self.world.size);
            self.count_work(WORK_OF_A_TILE * all.len() / 4);
            let bytes: usize = all.iter().filter(|t| !t.stays()).map(|t| t.bytes()).sum();
            // At best, pairs of ranks move side by side.
            let pairs = (self.world.size / 2).max(1) as f64;
            moving_ns = bytes as f64 * self.rates.move_byte / pairs / self.request.wishes.horizon;
        }
        Rc::new(Placed { bill: priced.bill(layout.bands()), layout, moving_ns })
    }

    /// What it adds to the average rank's step, with its move.
    pub fn price(&self, placed: &Placed) -> f64 {
        placed.bill.total().mean(self.open.len()).ns + placed.moving_ns
    }

    pub fn solution(&self, tables: Vec<Rc<Placed>>) -> Solution {
        let mut ledger = Ledger::new(self.fixed, self.world.size);
        tables.iter().for_each(|placed| ledger.add(&placed.bill));
        let cost = ledger.step_ns() + tables.iter().map(|placed| placed.moving_ns).sum::<f64>();
        Solution { tables, ledger, cost }
    }

    /// If every table has a current layout.
    pub fn current(&self) -> Option<Solution> {
        let tables = self.entries.iter().map(|entry| entry.current.clone()).collect::<Option<_>>();
        tables.filter(|_| !self.request.current.is_empty()).map(|tables| self.solution(tables))
    }

    /// The bytes that a move to `found` sends between ranks, and for how long it pauses the job.
    pub fn move_to(&self, found: &Solution) -> (usize, f64) {
        let (mut between_ranks, mut handled) = (0, vec![0; self.world.size]);
        for (index, (entry, new)) in self.entries.iter().zip(&found.tables).enumerate() {
            let Some(old) = entry.current.as_ref().filter(|old| old.layout != new.layout) else {
                continue;
            };
            let (table, size) = (entry.priced.table, self.world.size);
            for transfer in transfers(index, table, &old.layout, &new.layout, size) {
                handled[transfer.to.rank] += if transfer.stays() { 0 } else { transfer.bytes() };
                if transfer.crosses_ranks() {
                    handled[transfer.from.rank] += transfer.bytes();
                    between_ranks += transfer.bytes();
                }
            }
        }
        (between_ranks, handled.into_iter().max().unwrap_or(0) as f64 * self.rates.move_byte)
    }

    /// With only the pinned tables placed.
    pub fn pins(&self) -> Ledger {
        let mut pins = Ledger::new(self.fixed, self.world.size);
        self.entries.iter().flat_map(|e| &e.pinned).for_each(|pinned| pins.add(&pinned.bill));
        pins
    }

    /// The average rank's load, with each table that is not pinned in one tile.
    pub fn plain_load(&self) -> Load {
        let charge = |e: &Entry<'_>| e.pinned.as_ref().map_or(e.whole, |pin| pin.bill.total());
        self.fixed + self.entries.iter().map(|entry| charge(entry).mean(self.open.len())).sum()
    }

    fn measure_capacity(&mut self) {
        let (wishes, home) = (self.request.wishes, self.home() as usize);
        self.capacity = vec![Bytes::default(); self.world.size];
        if let (Some(spare), Some(current)) = (&self.request.spare, self.current()) {
            let with_spare = |(rank, &bytes)| current.ledger.of(rank) + Load { ns: 0.0, bytes };
            self.capacity = spare.iter().enumerate().map(|r| with_spare(r).bytes).collect();
        } else if wishes.caps[home].is_none() {
            self.unlimited = true;
            self.keep_memory_even();
        }
        if let Some(cap) = wishes.caps[home] {
            self.reserve = wishes.reserve.unwrap_or(cap * RESERVED_PART + wishes.dense_bytes);
        }
        for (device, cap) in wishes.caps.iter().enumerate() {
            let Some(cap) = cap else { continue };
            let usable = (cap - if device == home { self.reserve } else { 0.0 }).max(0.0);
            self.capacity.iter_mut().for_each(|bytes| bytes[device] = usable);
        }
        let has_room = |d: &Device| self.capacity.iter().any(|bytes| bytes[*d as usize] > 0.0);
        let slower = devices_from(self.home()).skip(1).filter(|d| !self.unlimited && has_room(d));
        self.devices = std::iter::once(self.home()).chain(slower).collect();
    }

    fn keep_memory_even(&mut self) {
        let home = self.home() as usize;
        let even = self.plain_load().bytes[home] * EVEN_SHARES + EVEN_SLACK;
        let pins = self.pins();
        let asking: f64 = self.entries.iter().map(|entry| entry.whole.shared.bytes[home]).sum();
        for (rank, bytes) in self.capacity.iter_mut().enumerate() {
            *bytes = [f64::INFINITY; Device::ALL.len()];
            bytes[home] = even.max(pins.of(rank).bytes[home] + asking + EVEN_SLACK);
        }
    }
}
