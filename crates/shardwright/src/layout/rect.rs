//! The one routine that intersects two sets of rectangles.

use std::ops::Range;

use crate::ranges::steps;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rect {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Rect {
    pub fn elements(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    /// Counted from the corner of a rectangle that contains it.
    pub fn within(&self, outer: &Self) -> Self {
        let shift = |range: &Range<usize>, by| range.start - by..range.end - by;
        Self {
            rows: shift(&self.rows, outer.rows.start),
            columns: shift(&self.columns, outer.columns.start),
        }
    }

    /// Cuts it into pieces of at most `rows` rows.
    pub fn split(&self, rows: usize) -> impl Iterator<Item = Self> {
        steps(self.rows.clone(), rows).map(|rows| Self { rows, columns: self.columns.clone() })
    }

    pub(crate) fn intersection(&self, other: &Self) -> Option<Self> {
        let common = |a: &Range<usize>, b: &Range<usize>| {
            Some(a.start.max(b.start)..a.end.min(b.end)).filter(|range| !range.is_empty())
        };
        let rows = common(&self.rows, &other.rows)?;
        Some(Self { rows, columns: common(&self.columns, &other.columns)? })
    }
}

/// Every pair that shares an element, as `(index in left, index in right, what they share)`.
///
/// It sweeps down the rows, so only rectangles that share a row are ever compared.
pub fn intersections(left: &[Rect], right: &[Rect]) -> Vec<(usize, usize, Rect)> {
    let sets = [left, right];
    let mut openings: Vec<(usize, usize)> =
        (0..2).flat_map(|side| (0..sets[side].len()).map(move |index| (side, index))).collect();
    openings.sort_by_key(|&(side, index)| sets[side][index].rows.start);

    let mut open = [Vec::new(), Vec::new()];
    let mut found = Vec::new();
    for (side, index) in openings {
        let (rect, others) = (&sets[side][index], sets[1 - side]);
        open[1 - side].retain(|&other: &usize| others[other].rows.end > rect.rows.start);
        found.extend(open[1 - side].iter().filter_map(|&other| {
            let shared = rect.intersection(&others[other])?;
            Some(if side == 0 { (index, other, shared) } else { (other, index, shared) })
        }));
        open[side].push(index);
    }
    found
}
