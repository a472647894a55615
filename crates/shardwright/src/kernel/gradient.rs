//! A tile's gradient: for each distinct row, which rows of the incoming gradients add up to it.
//!
//! The sums themselves are never stored. Their addends are few and stay in the cache, so a kernel
//! forms each sum when it reaches the row.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use super::pool::Bags;
use super::sort::Groups;
use super::sum::Addends;
use super::vector::prefetch;
use crate::memory::{Buffer, Matrix};

/// The gradients of some bags.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub bags: Bags<'a>,
    pub gradients: Matrix<'a, f32>,
    /// Each bag's row in `gradients`. Without them, bag `i` has row `i`.
    pub rows: Option<&'a [u32]>,
    /// A factor for each bag.
    pub scales: Option<&'a [f32]>,
}

impl Part<'_> {
    /// Ids of one bag share a term, unless each has a weight of its own.
    fn term_count(&self) -> usize {
        if self.bags.weights.is_some() { self.bags.ids.len() } else { self.bags.count() }
    }
}

/// A row of some part's `gradients`, and its factor.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
struct Term {
    address: usize,
    scale: f32,
}

// SAFETY: two numbers, with no padding.
unsafe impl Zeroable for Term {}
// SAFETY: as above.
unsafe impl Pod for Term {}

pub struct Gradient<'a> {
    /// Its values index `terms`.
    groups: Groups,
    terms: Buffer<Term>,
    columns: usize,
    _parts: PhantomData<&'a [f32]>,
}

impl<'a> Gradient<'a> {
    /// A row's addends keep the order of the parts, which must all have `columns` columns.
    pub fn new(parts: &[Part<'a>], columns: usize) -> Self {
        let id_count: usize = parts.iter().map(|part| part.bags.ids.len()).sum();
        assert!(u32::try_from(id_count).is_ok(), "over 2^32 ids for one tile in one step");
        let mut keys = Buffer::new(id_count);
        let mut terms = Buffer::new(parts.iter().map(Part::term_count).sum());
        let (mut first_key, mut first_term) = (0, 0);
        for part in parts {
            assert_eq!(part.gradients.columns(), columns);
            list_terms(part, &mut keys[first_key..], &mut terms[first_term..], first_term);
            first_key += part.bags.ids.len();
            first_term += part.term_count();
        }
        Self { groups: Groups::new(keys), terms, columns, _parts: PhantomData }
    }

    /// The distinct ids, ascending.
    pub fn ids(&self) -> &[u32] {
        &self.groups.ids
    }

    pub fn into_ids(self) -> Buffer<u32> {
        self.groups.ids
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// A bag of terms for each of [`ids`](Self::ids).
    pub fn sums(&self) -> Bags<'_> {
        Bags { ids: &self.groups.values, ends: Some(&self.groups.ends), weights: None }
    }

    /// Every term's row and factor, for a store that cannot follow addresses.
    pub fn terms(&self) -> impl ExactSizeIterator<Item = (&[f32], f32)> {
        self.terms.iter().map(|term| {
            let start = std::ptr::with_exposed_provenance(term.address);
            // SAFETY: it is a row of a part's `gradients`, which are borrowed for `'a`.
            (unsafe { std::slice::from_raw_parts(start, self.columns) }, term.scale)
        })
    }

    /// The terms in the order of [`sums`](Self::sums). Each row has `columns()` values.
    pub(super) fn addends(&self) -> impl Addends {
        SortedTerms { order: &self.groups.values, terms: &self.terms }
    }
}

fn list_terms(part: &Part<'_>, keys: &mut [u64], terms: &mut [Term], first_term: usize) {
    let Part { bags, gradients, rows, scales } = *part;
    // Every key and term must be written, since the buffers start with stale addresses.
    assert_eq!(bags.start(bags.count()), bags.ids.len());
    for bag in 0..bags.count() {
        let row = gradients.row(rows.map_or(bag, |rows| rows[bag] as usize));
        let address = row.as_ptr().expose_provenance();
        let scale = scales.map_or(1.0, |scales| scales[bag]);
        let range = bags.start(bag)..bags.start(bag + 1);
        if let Some(weights) = bags.weights {
            for index in range {
                terms[index] = Term { address, scale: scale * weights[index] };
                keys[index] = Groups::key(bags.ids[index], (first_term + index) as u32);
            }
        } else {
            terms[bag] = Term { address, scale };
            for (key, &id) in keys[range.clone()].iter_mut().zip(&bags.ids[range]) {
                *key = Groups::key(id, (first_term + bag) as u32);
            }
        }
    }
}

#[derive(Clone, Copy)]
struct SortedTerms<'a> {
    order: &'a [u32],
    terms: &'a [Term],
}

impl Addends for SortedTerms<'_> {
    type Cell = f32;
    const WEIGHTED: bool = true;

    #[inline(always)]
    fn get(self, index: usize) -> (*const f32, f32) {
        let term = self.terms[self.order[index] as usize];
        (std::ptr::with_exposed_provenance(term.address), term.scale)
    }

    #[inline(always)]
    fn look_ahead(self, index: usize, column: usize, columns: usize) {
        /// Gradients are mostly in the last-level cache, which is much nearer than a table's rows.
        const AHEAD: usize = 8;
        if let Some(&term) = self.order.get(index + AHEAD) {
            let row = std::ptr::without_provenance::<f32>(self.terms[term as usize].address);
            prefetch(row.wrapping_add(column), columns);
        }
    }
}
