//! Ranges of rows, bytes or pages, and lists of them that ascend and do not touch.

use std::ops::Range;

/// Cuts a range into pieces of at most `step`.
pub fn steps(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(step).map(move |start| start..end.min(start + step))
}

/// Joins ranges that touch or overlap. They must come in order of their starts.
pub fn merge(ranges: impl IntoIterator<Item = Range<usize>>) -> Vec<Range<usize>> {
    let mut merged: Vec<Range<usize>> = Vec::new();
    for range in ranges {
        match merged.last_mut() {
            Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
            _ => merged.push(range),
        }
    }
    merged
}

/// What `list` covers and `others` does not.
pub fn without(list: &[Range<usize>], others: &[Range<usize>]) -> Vec<Range<usize>> {
    let mut left = Vec::new();
    for range in list {
        let mut start = range.start;
        let later = &others[others.partition_point(|other| other.end <= start)..];
        for other in later.iter().take_while(|other| other.start < range.end) {
            left.push(start..other.start);
            start = other.end;
        }
        left.push(start..range.end);
    }
    left.retain(|range| !range.is_empty());
    left
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_is_the_difference_of_every_two_small_sets() {
        let list = |set: u32| merge((0..7).filter(|bit| set >> bit & 1 == 1).map(|i| i..i + 1));
        for (left, right) in (0..128).flat_map(|left| (0..128).map(move |right| (left, right))) {
            assert_eq!(without(&list(left), &list(right)), list(left & !right));
        }
    }
}
