//! Sixteen `f32` lanes, whatever registers the CPU has for them.

use std::ops::{Add, Div, Mul, Sub};

use half::f16;
use half::slice::HalfFloatSliceExt;

pub const LANES: usize = 16;
pub const CACHE_LINE_BYTES: usize = 64;

/// Making a vector is unsafe, since the CPU must have its instructions. Holding one proves that
/// it does, so arithmetic is safe.
///
/// A load or store touches only its first `lanes` values, from 1 to 16. The other lanes load as 0.
pub trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32, lanes: usize) -> Self;
    unsafe fn store(self, to: *mut f32, lanes: usize);
    unsafe fn from_halves(halves: &[f16; LANES]) -> Self;
    unsafe fn from_bytes(bytes: &[u8; LANES]) -> Self;
    /// Each byte gives two lanes, its low half first.
    unsafe fn from_nibbles(bytes: &[u8; LANES / 2]) -> Self;
    /// Rounds to nearest.
    fn to_halves(self) -> [f16; LANES];
    fn sqrt(self) -> Self;

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        let mut lanes = [0.0; LANES];
        // SAFETY: the array has room for every lane.
        unsafe { self.store(lanes.as_mut_ptr(), LANES) };
        lanes
    }

    /// Adds the lanes as a tree, in the same order on every path.
    #[inline(always)]
    fn total(self) -> f32 {
        let lanes = self.to_array();
        let eight: [f32; 8] = std::array::from_fn(|lane| lanes[lane] + lanes[lane + 8]);
        let four: [f32; 4] = std::array::from_fn(|lane| eight[lane] + eight[lane + 4]);
        (four[0] + four[2]) + (four[1] + four[3])
    }
}

/// Runs the body for each vector of a row: the full ones, then the tail.
macro_rules! for_each_vector {
    ($width:expr, |$column:ident, $lanes:ident| $body:expr) => {{
        let (width, mut $column) = ($width, 0);
        while $column + LANES <= width {
            let $lanes = LANES;
            $body;
            $column += LANES;
        }
        if $column < width {
            let $lanes = width - $column;
            $body;
        }
    }};
}
pub(super) use for_each_vector;

/// Compiles the body once more for each common width, so that its loops unroll.
macro_rules! specialise_width {
    ($width:expr, |$name:ident| $body:expr) => {
        specialise_width!($width, |$name| $body, 16, 32, 64, 128)
    };
    ($width:expr, |$name:ident| $body:expr, $($common:literal),+) => {
        match $width {
            $($common => {
                let $name: usize = $common;
                $body
            })+
            $name => $body,
        }
    };
}
pub(super) use specialise_width;

/// Asks for the cache lines of `values` values. Any address is harmless.
#[inline(always)]
pub fn prefetch<T>(start: *const T, values: usize) {
    let (start, bytes) = (start.cast::<u8>(), values * size_of::<T>());
    for line in 0..bytes.div_ceil(CACHE_LINE_BYTES) {
        prefetch_line(start.wrapping_add(line * CACHE_LINE_BYTES));
    }
    // Rows of such a size start anywhere in a line, so their ends may reach one more.
    if !bytes.is_multiple_of(CACHE_LINE_BYTES) && !CACHE_LINE_BYTES.is_multiple_of(bytes) {
        prefetch_line(start.wrapping_add(bytes - 1));
    }
}

#[inline(always)]
fn prefetch_line(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every AArch64 CPU has the instruction, and it never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Plain arrays, which the compiler turns into SSE2 or NEON.
#[derive(Clone, Copy)]
pub struct Portable([f32; LANES]);

macro_rules! portable_operator {
    ($($operator:ident $method:ident),+) => {$(
        impl $operator for Portable {
            type Output = Self;

            #[inline(always)]
            fn $method(mut self, other: Self) -> Self {
                for lane in 0..LANES {
                    self.0[lane] = self.0[lane].$method(other.0[lane]);
                }
                self
            }
        }
    )+};
}
portable_operator!(Add add, Sub sub, Mul mul, Div div);

impl Vector for Portable {
    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    unsafe fn load(from: *const f32, lanes: usize) -> Self {
        let mut values = [0.0; LANES];
        // SAFETY: the caller promises `lanes` values, and at most 16.
        unsafe { from.copy_to_nonoverlapping(values.as_mut_ptr(), lanes) };
        Self(values)
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, lanes: usize) {
        // SAFETY: the caller promises room for `lanes` values, and at most 16.
        unsafe { to.copy_from_nonoverlapping(self.0.as_ptr(), lanes) }
    }

    #[inline(always)]
    unsafe fn from_halves(halves: &[f16; LANES]) -> Self {
        let mut values = [0.0; LANES];
        halves.convert_to_f32_slice(&mut values);
        Self(values)
    }

    #[inline(always)]
    unsafe fn from_bytes(bytes: &[u8; LANES]) -> Self {
        Self(std::array::from_fn(|lane| f32::from(bytes[lane])))
    }

    #[inline(always)]
    unsafe fn from_nibbles(bytes: &[u8; LANES / 2]) -> Self {
        Self(std::array::from_fn(|lane| f32::from(bytes[lane / 2] >> (lane % 2 * 4) & 15)))
    }

    #[inline(always)]
    fn to_halves(self) -> [f16; LANES] {
        let mut halves = [f16::ZERO; LANES];
        halves.convert_from_f32_slice(&self.0);
        halves
    }

    #[inline(always)]
    fn sqrt(mut self) -> Self {
        for lane in 0..LANES {
            self.0[lane] = self.0[lane].sqrt();
        }
        self
    }
}
