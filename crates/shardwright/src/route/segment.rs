//! The wire format of a step, in 32-bit words. Only ranks of one job ever read it.
//!
//! A request is a list of segments. Its reply is their [`Blocks`] of rows. A gradient message is a
//! list of segments followed by their blocks.

use std::ops::Range;

use super::routes::Routes;
use crate::kernel::Bags;
use crate::layout::Tile;
use crate::memory::{Matrix, MatrixMut};
use crate::peers::Size;

const HEADER_WORDS: usize = 5;
const WORDS_PER_CACHE_LINE: usize = 16;
const POOLED: u32 = 1;
const HAS_ENDS: u32 = 2;
const HAS_WEIGHTS: u32 = 4;

/// Bags for one route of one table.
#[derive(Clone, Copy)]
pub struct Segment<'a> {
    pub table: usize,
    pub route: usize,
    /// Whether its rows may be rounded on the wire. Such segments come last in a message.
    pub pooled: bool,
    pub bags: Bags<'a>,
}

impl Segment<'_> {
    fn arrays(&self) -> [&[u32]; 3] {
        let Bags { ids, ends, weights } = self.bags;
        [ids, ends.unwrap_or_default(), bytemuck::cast_slice(weights.unwrap_or_default())]
    }

    /// The words that [`encode`] writes for a list.
    pub fn encoded_words(segments: &[Self]) -> usize {
        let arrays = segments.iter().flat_map(Self::arrays).map(<[u32]>::len);
        1 + segments.len() * HEADER_WORDS + arrays.sum::<usize>()
    }
}

pub fn encode(segments: &[Segment<'_>], mut words: &mut [u32]) {
    let mut put = |values: &[u32]| {
        let slots = words.split_off_mut(..values.len()).expect("sized by `encoded_words`");
        slots.copy_from_slice(values);
    };
    put(&[segments.len() as u32]);
    for segment in segments {
        let Segment { table, route, pooled, bags } = *segment;
        let flags = u32::from(pooled) * POOLED
            + u32::from(bags.ends.is_some()) * HAS_ENDS
            + u32::from(bags.weights.is_some()) * HAS_WEIGHTS;
        put(&[table as u32, route as u32, flags, bags.ids.len() as u32, bags.count() as u32]);
        segment.arrays().into_iter().for_each(&mut put);
    }
}

/// No words at all are an empty list.
pub fn decode(mut words: &[u32]) -> Vec<Segment<'_>> {
    let count = words.split_off_first().map_or(0, |&count| count);
    let mut take = |count: u32| words.split_off(..count as usize).expect("written by `encode`");
    let segment = |_| {
        let header = take(HEADER_WORDS as u32);
        let [table, route, flags, id_count, bag_count] = std::array::from_fn(|word| header[word]);
        let ids = take(id_count);
        let ends = (flags & HAS_ENDS != 0).then(|| take(bag_count));
        let weights = (flags & HAS_WEIGHTS != 0).then(|| bytemuck::cast_slice(take(id_count)));
        let (table, route, pooled) = (table as usize, route as usize, flags & POOLED != 0);
        Segment { table, route, pooled, bags: Bags { ids, ends, weights } }
    };
    (0..count).map(segment).collect()
}

/// A row for each bag of one segment, over the columns of one tile.
pub struct Block<'a> {
    /// Its index in the list.
    pub segment: usize,
    pub tile: &'a Tile,
    rows: usize,
    words: Range<usize>,
}

/// The place in a message of every block that one rank's tiles have for some segments. Sender and
/// receiver each work it out from the segments.
pub struct Blocks<'a> {
    blocks: Vec<Block<'a>>,
    pub size: Size,
}

impl<'a> Blocks<'a> {
    /// The blocks follow the message's first `start` words.
    pub fn new(segments: &[Segment<'_>], routes: &'a [Routes], owner: usize, start: usize) -> Self {
        debug_assert!(segments.is_sorted_by_key(|segment| segment.pooled));
        let mut blocks = Vec::new();
        let mut size = Size::exact(start);
        for (index, segment) in segments.iter().enumerate() {
            for tile in routes[segment.table].all()[segment.route].tiles_on(owner) {
                let rows = segment.bags.count();
                let start = size.words.next_multiple_of(WORDS_PER_CACHE_LINE);
                size.words = start + rows * tile.columns.len();
                if !segment.pooled {
                    size.exact_words = size.words;
                }
                blocks.push(Block { segment: index, tile, rows, words: start..size.words });
            }
        }
        Self { blocks, size }
    }

    pub fn read(self, words: &[u32]) -> impl Iterator<Item = (Block<'a>, Matrix<'_, f32>)> {
        self.blocks.into_iter().map(|block| {
            let values = bytemuck::cast_slice(&words[block.words.clone()]);
            let matrix = Matrix::new(values, block.rows, block.tile.columns.len());
            (block, matrix)
        })
    }

    pub fn write(self, words: &mut [u32]) -> impl Iterator<Item = (Block<'a>, MatrixMut<'_, f32>)> {
        let (mut rest, mut reached) = (words, 0);
        self.blocks.into_iter().map(move |block| {
            let (own, after) = std::mem::take(&mut rest).split_at_mut(block.words.end - reached);
            let values = bytemuck::cast_slice_mut(&mut own[block.words.start - reached..]);
            (rest, reached) = (after, block.words.end);
            let matrix = MatrixMut::new(values, block.rows, block.tile.columns.len());
            (block, matrix)
        })
    }
}
