//! Time and memory, and who pays them.
//!
//! Every rank is taken to bring the same traffic. So a tile costs every rank the same for asking
//! it, and its owner more for serving it.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul, Sub, SubAssign};

use crate::layout::Device;

/// On each device.
pub type Bytes = [f64; Device::ALL.len()];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    /// In one step.
    pub ns: f64,
    pub bytes: Bytes,
}

impl Load {
    pub fn new(ns: f64, device: Device, bytes: f64) -> Self {
        let mut load = Self { ns, ..Self::default() };
        load.bytes[device as usize] = bytes;
        load
    }

    pub fn total_bytes(&self) -> f64 {
        self.bytes.iter().sum()
    }

    pub fn has_bytes_within(&self, limit: &Bytes) -> bool {
        // Half a byte absorbs rounding.
        self.bytes.iter().zip(limit).all(|(bytes, limit)| *bytes <= limit.max(0.0) + 0.5)
    }

    pub fn is_within(&self, limit: &Self) -> bool {
        self.ns <= limit.ns && self.has_bytes_within(&limit.bytes)
    }
}

impl Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let bytes = std::array::from_fn(|device| self.bytes[device] + other.bytes[device]);
        Self { ns: self.ns + other.ns, bytes }
    }
}

impl Mul<f64> for Load {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self { ns: self.ns * factor, bytes: self.bytes.map(|bytes| bytes * factor) }
    }
}

impl Sub for Load {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + other * -1.0
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Load {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for Load {
    fn sum<I: Iterator<Item = Self>>(loads: I) -> Self {
        loads.fold(Self::default(), Add::add)
    }
}

/// What a tile costs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Charge {
    /// Every rank.
    pub shared: Load,
    /// Its owner, on top of that.
    pub own: Load,
}

impl Charge {
    /// What it adds to the average of so many ranks.
    pub fn mean(&self, ranks: usize) -> Load {
        self.shared + self.own * (1.0 / ranks as f64)
    }
}

/// What a layout costs.
#[derive(Clone, Debug, Default)]
pub struct Bill {
    pub shared: Load,
    /// By ascending rank, each once.
    pub own: Vec<(usize, Load)>,
}

impl Bill {
    /// As if one rank owned it all.
    pub fn total(&self) -> Charge {
        Charge { shared: self.shared, own: self.own.iter().map(|(_, load)| *load).sum() }
    }
}

/// What a plan costs, or the part of one that is placed.
#[derive(Clone, Debug)]
pub struct Ledger {
    pub shared: Load,
    pub own: Vec<Load>,
}

impl Ledger {
    pub fn new(fixed: Load, ranks: usize) -> Self {
        Self { shared: fixed, own: vec![Load::default(); ranks] }
    }

    pub fn add(&mut self, bill: &Bill) {
        self.shared += bill.shared;
        bill.own.iter().for_each(|&(rank, load)| self.own[rank] += load);
    }

    pub fn remove(&mut self, bill: &Bill) {
        self.shared -= bill.shared;
        bill.own.iter().for_each(|&(rank, load)| self.own[rank] -= load);
    }

    pub fn of(&self, rank: usize) -> Load {
        self.shared + self.own[rank]
    }

    pub fn most_own_ns(&self) -> f64 {
        self.own.iter().map(|load| load.ns).fold(0.0, f64::max)
    }

    /// The slowest rank's.
    pub fn step_ns(&self) -> f64 {
        self.shared.ns + self.most_own_ns()
    }

    pub fn fits(&self, capacity: &[Bytes]) -> bool {
        capacity.iter().enumerate().all(|(rank, limit)| self.of(rank).has_bytes_within(limit))
    }
}
