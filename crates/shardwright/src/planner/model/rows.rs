//! Sets of a table's rows, with the traffic that they get.

use std::iter::Sum;
use std::ops::{Add, Mul, Range, Sub};

/// Each of these adds up over sets of rows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Heat {
    pub rows: f64,
    /// Of the table's ids.
    pub share: f64,
    /// The distinct rows that one rank's batch touches.
    pub on_one_rank: f64,
    pub on_all_ranks: f64,
}

impl Add for Heat {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            rows: self.rows + other.rows,
            share: self.share + other.share,
            on_one_rank: self.on_one_rank + other.on_one_rank,
            on_all_ranks: self.on_all_ranks + other.on_all_ranks,
        }
    }
}

impl Mul<f64> for Heat {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self {
            rows: self.rows * factor,
            share: self.share * factor,
            on_one_rank: self.on_one_rank * factor,
            on_all_ranks: self.on_all_ranks * factor,
        }
    }
}

impl Sub for Heat {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + other * -1.0
    }
}

impl Sum for Heat {
    fn sum<I: Iterator<Item = Self>>(heats: I) -> Self {
        heats.fold(Self::default(), Add::add)
    }
}

/// Neighbouring rows that are equally busy.
#[derive(Clone, Debug)]
pub struct Stretch {
    pub rows: Range<usize>,
    pub heat: Heat,
}

impl Stretch {
    pub fn share_of_each_row(&self) -> f64 {
        self.heat.share / self.heat.rows
    }

    /// `rows` lies within its own.
    pub fn part(&self, rows: Range<usize>) -> Self {
        let heat = self.heat * (rows.len() as f64 / self.heat.rows);
        Self { heat: Heat { rows: rows.len() as f64, ..heat }, rows }
    }
}

/// Stretches laid end to end, in any order. A position counts rows along them, so in all of a
/// table's rows in order, it is a row.
#[derive(Clone, Debug)]
pub struct Rows {
    stretches: Vec<Stretch>,
    /// For each stretch and for the end: its position, and the heat of all before it.
    starts: Vec<(usize, Heat)>,
}

impl Rows {
    pub fn new(stretches: Vec<Stretch>) -> Self {
        let mut starts = vec![(0, Heat::default())];
        for (index, stretch) in stretches.iter().enumerate() {
            let (position, heat) = starts[index];
            starts.push((position + stretch.rows.len(), heat + stretch.heat));
        }
        Self { stretches, starts }
    }

    pub fn stretches(&self) -> &[Stretch] {
        &self.stretches
    }

    pub fn count(&self) -> usize {
        self.starts[self.stretches.len()].0
    }

    pub fn total(&self) -> Heat {
        self.starts[self.stretches.len()].1
    }

    pub fn heat(&self, positions: Range<usize>) -> Heat {
        let heat = self.heat_before(positions.end) - self.heat_before(positions.start);
        Heat { rows: positions.len() as f64, ..heat }
    }

    pub fn slice(&self, positions: Range<usize>) -> impl Iterator<Item = Stretch> {
        let first = self.index_at(positions.start);
        (self.stretches[first..].iter().zip(&self.starts[first..])).map_while(
            move |(stretch, &(start, _))| {
                let from = positions.start.saturating_sub(start);
                let to = positions.end.saturating_sub(start).min(stretch.rows.len());
                (from < to)
                    .then(|| stretch.part(stretch.rows.start + from..stretch.rows.start + to))
            },
        )
    }

    fn index_at(&self, position: usize) -> usize {
        self.starts.partition_point(|&(start, _)| start <= position) - 1
    }

    fn heat_before(&self, position: usize) -> Heat {
        let index = self.index_at(position);
        let (start, before) = self.starts[index];
        let within = |s: &Stretch| s.heat * ((position - start) as f64 / s.heat.rows);
        before + self.stretches.get(index).map(within).unwrap_or_default()
    }
}
