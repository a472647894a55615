//! A message is 32-bit words: an exact part, then floats that the wire may round to bfloat16.

use std::ops::{Deref, DerefMut};

use crate::memory::{Buffer, Span};

/// Floats converted at a time. A copy on the stack lets the loop vectorise, though it works in place.
const CHUNK: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    pub words: usize,
    pub exact_words: usize,
}

impl Size {
    pub fn exact(words: usize) -> Self {
        Self { words, exact_words: words }
    }
}

pub struct Message {
    /// `None` if it is empty, as most are in a large job.
    words: Option<Buffer<u32>>,
    exact_words: usize,
}

impl Message {
    /// Its words are still to be written.
    pub fn new(size: Size) -> Self {
        let words = (size.words > 0).then(|| Buffer::new(size.words));
        Self { words, exact_words: size.exact_words }
    }

    /// An exact message. The last word is padded with spaces, which JSON ignores.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let mut message = Self::new(Size::exact(bytes.len().div_ceil(4)));
        let (text, padding) = bytemuck::cast_slice_mut(&mut message).split_at_mut(bytes.len());
        text.copy_from_slice(bytes);
        padding.fill(b' ');
        message
    }

    pub fn size(&self) -> Size {
        Size { words: self.len(), exact_words: self.exact_words }
    }

    /// The words that cross the wire.
    pub(super) fn lend(&mut self, rounded: bool) -> Span {
        let floats = self.len() - self.exact_words;
        let words = self.exact_words + if rounded { floats.div_ceil(2) } else { floats };
        self.words.get_or_insert_with(|| Buffer::new(0)).lend(words)
    }

    /// Packs the inexact part into its own first half.
    pub(super) fn round(&mut self) {
        let exact = self.exact_words;
        let floats = &mut self[exact..];
        for start in (0..floats.len()).step_by(CHUNK) {
            let count = CHUNK.min(floats.len() - start);
            let mut halves = [0; CHUNK];
            for (half, &bits) in halves.iter_mut().zip(&floats[start..start + count]) {
                *half = to_bfloat16(bits);
            }
            bytemuck::cast_slice_mut(floats)[start..start + count]
                .copy_from_slice(&halves[..count]);
        }
    }

    /// Undoes the packing of [`round`](Self::round), from the end backwards.
    pub(super) fn widen(&mut self) {
        let exact = self.exact_words;
        let floats = &mut self[exact..];
        for start in (0..floats.len()).step_by(CHUNK).rev() {
            let count = CHUNK.min(floats.len() - start);
            let mut halves = [0_u16; CHUNK];
            halves[..count].copy_from_slice(&bytemuck::cast_slice(floats)[start..start + count]);
            for (bits, &half) in floats[start..start + count].iter_mut().zip(&halves) {
                *bits = u32::from(half) << 16;
            }
        }
    }
}

/// Rounds to nearest even. Unlike `half`'s, it has no branch, so it vectorises.
#[inline(always)]
fn to_bfloat16(bits: u32) -> u16 {
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    let quiet_nan = bits | 0x0040_0000;
    (if f32::from_bits(bits).is_nan() { quiet_nan } else { rounded } >> 16) as u16
}

impl Deref for Message {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        self.words.as_deref().unwrap_or_default()
    }
}

impl DerefMut for Message {
    fn deref_mut(&mut self) -> &mut [u32] {
        self.words.as_deref_mut().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn rounding_spares_the_exact_part_and_matches_the_half_crate() {
        let mut random = SmallRng::seed_from_u64(1);
        for (exact_words, floats) in [(0, 1), (3, 255), (5, 256), (1, 1001), (4, 0)] {
            let mut words: Vec<u32> = (0..exact_words + floats).map(|_| random.random()).collect();
            *words.last_mut().unwrap() = 0x7f80_0001;
            let size = Size { words: words.len(), exact_words };
            let (mut sent, mut received) = (Message::new(size), Message::new(size));
            sent.copy_from_slice(&words);
            sent.round();
            let wire_words = sent.lend(true).bytes() / 4;
            assert_eq!(wire_words, exact_words + floats.div_ceil(2));
            received[..wire_words].copy_from_slice(&sent[..wire_words]);
            received.widen();

            for word in &mut words[exact_words..] {
                *word = u32::from(half::bf16::from_f32(f32::from_bits(*word)).to_bits()) << 16;
            }
            assert_eq!(*received, *words);
        }
    }
}
