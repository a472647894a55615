//! Picks the CPU's vector unit at run time.

use super::vector::{Portable, Vector};
use crate::error::{Error, Result};

const VARIABLE: &str = "SHARDWRIGHT_VECTOR_PATH";

/// Work that can run on any vector.
pub trait Kernel {
    /// Must be `#[inline(always)]`, as must all that it calls with a `V`: only code inlined into
    /// the entry points below is compiled with their instructions.
    ///
    /// # Safety
    /// The CPU must have `V`'s instructions.
    unsafe fn run<V: Vector>(self);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Unit {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

/// Holding one proves that this CPU has the path's instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VectorPath(Unit);

impl VectorPath {
    /// The paths that this CPU has, fastest first.
    pub fn available() -> Vec<Self> {
        #[cfg_attr(not(target_arch = "x86_64"), expect(unused_mut))]
        let mut units = Vec::new();
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            if is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("fma") {
                units.push(Unit::Avx512);
            }
            units.push(Unit::Avx2);
        }
        units.into_iter().chain([Unit::Portable]).map(Self).collect()
    }

    /// The path that `SHARDWRIGHT_VECTOR_PATH` forces, or else the fastest.
    pub fn from_environment() -> Result<Self> {
        let paths = Self::available();
        let forced = std::env::var_os(VARIABLE).unwrap_or_default();
        let found = paths.iter().find(|path| forced.is_empty() || forced == path.name());
        found.copied().ok_or_else(|| {
            let names: Vec<_> = paths.iter().map(|path| path.name()).collect();
            Error::Call(format!("{VARIABLE} is {forced:?}, but this CPU has only {names:?}."))
        })
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Unit::Avx512 => "avx512",
            #[cfg(target_arch = "x86_64")]
            Unit::Avx2 => "avx2",
            Unit::Portable => "portable",
        }
    }

    pub(crate) fn run(self, kernel: impl Kernel) {
        // SAFETY: `self` came from `available`.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Unit::Avx512 => run_avx512(kernel),
                #[cfg(target_arch = "x86_64")]
                Unit::Avx2 => run_avx2(kernel),
                Unit::Portable => run_portable(kernel),
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
fn run_avx512(kernel: impl Kernel) {
    // SAFETY: this function runs only where its features exist.
    unsafe { kernel.run::<super::x86::Avx512>() }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
fn run_avx2(kernel: impl Kernel) {
    // SAFETY: this function runs only where its features exist.
    unsafe { kernel.run::<super::x86::Avx2>() }
}

/// Unsafe only to match the others, so that `run` reads the same on every CPU.
#[inline(never)]
unsafe fn run_portable(kernel: impl Kernel) {
    // SAFETY: it needs no special instructions.
    unsafe { kernel.run::<Portable>() }
}
