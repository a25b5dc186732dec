//! The parts of the process's memory limit that other people's data may fill.
//!
//! Each cache and each answer has a limit of its own, but enough of them together would still end the process.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

/// In bytes. The shipped Deployments set it to the container's limit. Without it the pools have no end.
const LIMIT_VARIABLE: &str = "CAPKV_MEMORY_LIMIT";
/// A share of this size is granted however full the pool is, so that large users cannot shut out small ones.
pub const ASSURED_BYTES: usize = 1024 * 1024;

/// For cached objects.
pub static CACHES: LazyLock<Pool> = LazyLock::new(|| Pool::of_percent(40));
/// For the text of answers that are being read. Reading one takes up to three times its length.
pub static ANSWERS: LazyLock<Pool> = LazyLock::new(|| Pool::of_percent(5));

/// The process's limit, if it has been given one.
pub fn limit() -> anyhow::Result<Option<usize>> {
    let text = std::env::var(LIMIT_VARIABLE).unwrap_or_default();
    let bytes = Some(text.trim()).filter(|text| !text.is_empty()).map(str::parse);
    bytes
        .transpose()
        .map_err(|_| anyhow::anyhow!("{LIMIT_VARIABLE} must be a number of bytes, such as 536870912"))
}

pub struct Pool {
    size: usize,
    used: AtomicUsize,
}

impl Pool {
    pub const fn new(size: usize) -> Self {
        Self {
            size,
            used: AtomicUsize::new(0),
        }
    }

    fn of_percent(percent: usize) -> Self {
        Self::new(limit().ok().flatten().unwrap_or(usize::MAX) / 100 * percent)
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn share(&'static self) -> Share {
        Share { pool: self, bytes: 0 }
    }
}

/// Bytes of a pool, which return to it when this is dropped.
pub struct Share {
    pool: &'static Pool,
    bytes: usize,
}

impl Share {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether the pool has room for the share to be of this size.
    pub fn fits(&self, bytes: usize) -> bool {
        self.fits_within(bytes, self.pool.size)
    }

    /// As [`Self::fits`], with a quarter more room. That is kept for changes to what is held already.
    pub fn fits_with_reserve(&self, bytes: usize) -> bool {
        self.fits_within(bytes, self.pool.size + self.pool.size / 4)
    }

    fn fits_within(&self, bytes: usize, size: usize) -> bool {
        bytes <= self.bytes || self.pool.used.load(Ordering::Relaxed) - self.bytes + bytes <= size
    }

    pub fn resize(&mut self, bytes: usize) {
        self.pool.used.fetch_add(bytes, Ordering::Relaxed);
        self.pool.used.fetch_sub(self.bytes, Ordering::Relaxed);
        self.bytes = bytes;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_grows_only_into_what_the_others_leave() {
        static POOL: Pool = Pool::new(100);
        let (mut first, mut second) = (POOL.share(), POOL.share());
        first.resize(70);
        assert!(second.fits(30) && !second.fits(31));
        assert!(second.fits_with_reserve(55) && !second.fits_with_reserve(56));
        second.resize(55);
        assert!(first.fits(70) && !first.fits(71));
        drop(second);
        assert!(first.fits(100));
    }
}
