//! The vector in AVX2 and in AVX-512.
//!
//! Every `unsafe` block here rests on the contract of [`Vector`]: the CPU has the instructions,
//! and a pointer is good for `lanes` values. A masked-off lane touches no memory.

#![allow(clippy::undocumented_unsafe_blocks)]

use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

use half::f16;

use super::vector::{LANES, Vector};

#[derive(Clone, Copy)]
pub struct Avx2(__m256, __m256);

#[derive(Clone, Copy)]
pub struct Avx512(__m512);

macro_rules! operators {
    ($($operator:ident $method:ident $avx2:ident $avx512:ident),+) => {$(
        impl $operator for Avx2 {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                unsafe { Self($avx2(self.0, other.0), $avx2(self.1, other.1)) }
            }
        }

        impl $operator for Avx512 {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                unsafe { Self($avx512(self.0, other.0)) }
            }
        }
    )+};
}
operators!(
    Add add _mm256_add_ps _mm512_add_ps,
    Sub sub _mm256_sub_ps _mm512_sub_ps,
    Mul mul _mm256_mul_ps _mm512_mul_ps,
    Div div _mm256_div_ps _mm512_div_ps
);

impl Avx2 {
    /// All ones in the lanes below `lanes`, for the register that starts at lane `first`.
    #[inline(always)]
    unsafe fn mask(lanes: usize, first: i32) -> __m256i {
        unsafe {
            let positions = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            _mm256_cmpgt_epi32(_mm256_set1_epi32(lanes as i32 - first), positions)
        }
    }

    #[inline(always)]
    unsafe fn nibbles(word: i32) -> __m256 {
        unsafe {
            let shifts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
            let shifted = _mm256_srlv_epi32(_mm256_set1_epi32(word), shifts);
            _mm256_cvtepi32_ps(_mm256_and_si256(shifted, _mm256_set1_epi32(15)))
        }
    }
}

impl Vector for Avx2 {
    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        unsafe { Self(_mm256_set1_ps(value), _mm256_set1_ps(value)) }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32, lanes: usize) -> Self {
        let upper = from.wrapping_add(8);
        unsafe {
            if lanes == LANES {
                Self(_mm256_loadu_ps(from), _mm256_loadu_ps(upper))
            } else if lanes >= 8 {
                Self(_mm256_loadu_ps(from), _mm256_maskload_ps(upper, Self::mask(lanes, 8)))
            } else {
                Self(_mm256_maskload_ps(from, Self::mask(lanes, 0)), _mm256_setzero_ps())
            }
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, lanes: usize) {
        unsafe {
            if lanes < 8 {
                return _mm256_maskstore_ps(to, Self::mask(lanes, 0), self.0);
            }
            _mm256_storeu_ps(to, self.0);
            if lanes == LANES {
                _mm256_storeu_ps(to.add(8), self.1);
            } else if lanes > 8 {
                _mm256_maskstore_ps(to.add(8), Self::mask(lanes, 8), self.1);
            }
        }
    }

    #[inline(always)]
    unsafe fn from_halves(halves: &[f16; LANES]) -> Self {
        let from = halves.as_ptr().cast::<__m128i>();
        unsafe {
            let (lower, upper) = (_mm_loadu_si128(from), _mm_loadu_si128(from.add(1)));
            Self(_mm256_cvtph_ps(lower), _mm256_cvtph_ps(upper))
        }
    }

    #[inline(always)]
    unsafe fn from_bytes(bytes: &[u8; LANES]) -> Self {
        unsafe {
            let lower = _mm256_cvtepu8_epi32(_mm_loadl_epi64(bytes.as_ptr().cast()));
            let upper = _mm256_cvtepu8_epi32(_mm_loadl_epi64(bytes.as_ptr().add(8).cast()));
            Self(_mm256_cvtepi32_ps(lower), _mm256_cvtepi32_ps(upper))
        }
    }

    #[inline(always)]
    unsafe fn from_nibbles(bytes: &[u8; LANES / 2]) -> Self {
        let [lower, upper]: [i32; 2] = bytemuck::cast(*bytes);
        unsafe { Self(Self::nibbles(lower), Self::nibbles(upper)) }
    }

    #[inline(always)]
    fn to_halves(self) -> [f16; LANES] {
        unsafe {
            let lower = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0);
            let upper = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.1);
            bytemuck::cast([lower, upper])
        }
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        unsafe { Self(_mm256_sqrt_ps(self.0), _mm256_sqrt_ps(self.1)) }
    }
}

impl Vector for Avx512 {
    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        unsafe { Self(_mm512_set1_ps(value)) }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32, lanes: usize) -> Self {
        unsafe {
            match lanes {
                LANES => Self(_mm512_loadu_ps(from)),
                _ => Self(_mm512_maskz_loadu_ps((1 << lanes) - 1, from)),
            }
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, lanes: usize) {
        unsafe {
            match lanes {
                LANES => _mm512_storeu_ps(to, self.0),
                _ => _mm512_mask_storeu_ps(to, (1 << lanes) - 1, self.0),
            }
        }
    }

    #[inline(always)]
    unsafe fn from_halves(halves: &[f16; LANES]) -> Self {
        unsafe { Self(_mm512_cvtph_ps(_mm256_loadu_si256(halves.as_ptr().cast()))) }
    }

    #[inline(always)]
    unsafe fn from_bytes(bytes: &[u8; LANES]) -> Self {
        unsafe { Self(_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(bytemuck::cast(*bytes)))) }
    }

    #[inline(always)]
    unsafe fn from_nibbles(bytes: &[u8; LANES / 2]) -> Self {
        unsafe {
            // Each pair of lanes is one 64-bit word. It takes a byte, and its upper lane the same
            // byte shifted down. A table of 16 then converts each lane's lowest four bits.
            let words = _mm512_cvtepu8_epi64(_mm_loadl_epi64(bytes.as_ptr().cast()));
            let lanes = _mm512_or_si512(words, _mm512_slli_epi64::<28>(words));
            let codes: [f32; LANES] = std::array::from_fn(|code| code as f32);
            Self(_mm512_permutexvar_ps(lanes, _mm512_loadu_ps(codes.as_ptr())))
        }
    }

    #[inline(always)]
    fn to_halves(self) -> [f16; LANES] {
        bytemuck::cast(unsafe { _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0) })
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        unsafe { Self(_mm512_sqrt_ps(self.0)) }
    }
}
