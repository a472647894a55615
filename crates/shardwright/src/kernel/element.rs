//! How weights of each element type are read and written. Arithmetic is always in `f32`.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::vector::{LANES, Vector};
use crate::table::random::RowStream;

/// What rows are made of. The safety contract of `load` is that of [`Vector`]'s.
pub trait Cell: Pod + Send + Sync {
    const COLUMNS: usize = 1;

    unsafe fn load<V: Vector>(from: *const Self, lanes: usize) -> V;
}

/// A cell that can be trained. The safety contract of `store` is that of [`Vector`]'s.
pub trait Element: Cell {
    /// `column` is the first lane's, counted in the whole table.
    unsafe fn store<V: Vector>(v: V, to: *mut Self, lanes: usize, noise: RowStream, column: usize);

    fn nearest(value: f32) -> Self;
}

impl Cell for f32 {
    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const Self, lanes: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe { V::load(from, lanes) }
    }
}

impl Element for f32 {
    #[inline(always)]
    unsafe fn store<V: Vector>(v: V, to: *mut Self, lanes: usize, _: RowStream, _: usize) {
        // SAFETY: the caller's promise.
        unsafe { v.store(to, lanes) }
    }

    #[inline(always)]
    fn nearest(value: f32) -> Self {
        value
    }
}

impl Cell for f16 {
    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const Self, lanes: usize) -> V {
        let mut halves = [f16::ZERO; LANES];
        // SAFETY: the caller's promise.
        unsafe {
            from.copy_to_nonoverlapping(halves.as_mut_ptr(), lanes);
            V::from_halves(&halves)
        }
    }
}

impl Element for f16 {
    #[inline(always)]
    unsafe fn store<V: Vector>(v: V, to: *mut Self, lanes: usize, noise: RowStream, column: usize) {
        let mut values = v.to_array();
        for (lane, value) in values.iter_mut().enumerate() {
            *value = round_stochastically(*value, noise.bits(column as u32 + lane as u32));
        }
        // SAFETY: the caller's promise.
        unsafe {
            let halves = V::load(values.as_ptr(), LANES).to_halves();
            to.copy_from_nonoverlapping(halves.as_ptr(), lanes);
        }
    }

    #[inline(always)]
    fn nearest(value: f32) -> Self {
        f16::from_f32(value)
    }
}

impl Cell for u8 {
    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const Self, lanes: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe { V::from_bytes(&padded(from, lanes)) }
    }
}

/// Two codes of 4 bits. The even column's is the low half.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Nibbles(u8);

impl Cell for Nibbles {
    const COLUMNS: usize = 2;

    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const Self, lanes: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe { V::from_nibbles(&padded(from.cast(), lanes.div_ceil(2))) }
    }
}

/// # Safety
/// `from` must be good for `count` bytes, at most `N`.
#[inline(always)]
unsafe fn padded<const N: usize>(from: *const u8, count: usize) -> [u8; N] {
    let mut bytes = [0; N];
    // SAFETY: the caller's promise.
    unsafe { from.copy_to_nonoverlapping(bytes.as_mut_ptr(), count) };
    bytes
}

/// One of the two `f16` values around `value`, the nearer more often, so that updates smaller than
/// their spacing still add up. A value that `f16` holds exactly never changes.
#[inline(always)]
pub fn round_stochastically(value: f32, random: u32) -> f32 {
    const BIAS: u32 = 127;
    /// Adding it leaves no bits for a fraction, so the sum is rounded to an integer.
    const TO_INTEGER: f32 = (3 << 22) as f32;
    // The spacing of `f16` is 2^(exponent - 10), and stays at 2^-24 among the subnormals.
    let exponent = ((value.to_bits() >> 23) & 0xff).clamp(BIAS - 14, BIAS + 15);
    let spacing = f32::from_bits((exponent - 10) << 23);
    let in_spacings = value * f32::from_bits((2 * BIAS + 10 - exponent) << 23);
    // 4,096 levels strictly within ±1/2: the finest that add exactly to a number below 2,048.
    let dither = ((random >> 20) as i32 * 2 - 4095) as f32 / 8192.0;
    ((in_spacings + dither + TO_INTEGER) - TO_INTEGER) * spacing
}
