//! Groups equal ids with a radix sort.

use crate::memory::Buffer;

/// Its counters and open cache lines fit the first-level cache.
const MAX_DIGIT_BITS: u32 = 10;
/// Below this, clearing the counters costs more than comparing.
const MIN_RADIX_KEYS: usize = 48;

/// Values grouped by id: ids ascend, and each id's values keep their order.
pub struct Groups {
    /// Distinct.
    pub ids: Buffer<u32>,
    /// Where in `values` each id's group ends.
    pub ends: Buffer<u32>,
    pub values: Buffer<u32>,
}

impl Groups {
    #[inline(always)]
    pub fn key(id: u32, value: u32) -> u64 {
        u64::from(id) << 32 | u64::from(value)
    }

    /// Takes [keys](Self::key) whose values never descend.
    pub fn new(keys: Buffer<u64>) -> Self {
        let keys = sort(keys);
        let [mut ids, mut ends, mut values] = [(); 3].map(|()| Buffer::<u32>::new(keys.len()));
        let (mut count, mut previous) = (0, u64::MAX);
        let (id_slots, end_slots) = (&mut ids[..], &mut ends[..]);
        // It rewrites the current group at every key, rather than branch on a coin toss.
        for (position, (&key, value)) in keys.iter().zip(values.iter_mut()).enumerate() {
            count += usize::from(key >> 32 != previous);
            previous = key >> 32;
            id_slots[count - 1] = previous as u32;
            end_slots[count - 1] = position as u32 + 1;
            *value = key as u32;
        }
        ids.truncate(count);
        ends.truncate(count);
        Self { ids, ends, values }
    }
}

fn sort(mut keys: Buffer<u64>) -> Buffer<u64> {
    if keys.len() < MIN_RADIX_KEYS {
        keys.sort_unstable();
        return keys;
    }
    let id_bits = u64::BITS - (keys.iter().fold(0, |all, key| all | key) >> 32).leading_zeros();
    let passes = id_bits.div_ceil(keys.len().ilog2().min(MAX_DIGIT_BITS));
    let mut spare = Buffer::new(keys.len());
    for pass in 0..passes {
        let digit_bits = id_bits.div_ceil(passes);
        sort_by_digit(&keys, &mut spare, 32 + pass * digit_bits, digit_bits);
        std::mem::swap(&mut keys, &mut spare);
    }
    keys
}

fn sort_by_digit(keys: &[u64], sorted: &mut [u64], shift: u32, bits: u32) {
    let mask = ((1 << bits) - 1) & ((1 << MAX_DIGIT_BITS) - 1);
    let digit = |key: u64| (key >> shift) as usize & mask;
    let mut cursors = [0_u32; 1 << MAX_DIGIT_BITS];
    for &key in keys {
        cursors[digit(key)] += 1;
    }
    let mut start = 0;
    for cursor in &mut cursors[..=mask] {
        start += std::mem::replace(cursor, start);
    }
    for &key in keys {
        let cursor = &mut cursors[digit(key)];
        sorted[*cursor as usize] = key;
        *cursor += 1;
    }
}
