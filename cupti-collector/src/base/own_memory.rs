//! Reading this process's memory through the kernel, so that a wrong guess at a pointer is an error and not a crash.

use std::os::unix::fs::FileExt;

pub(crate) struct OwnMemory(std::fs::File);

impl OwnMemory {
    pub(crate) fn open() -> Option<Self> {
        std::fs::File::open("/proc/self/mem").ok().map(Self)
    }

    pub(crate) fn word(&self, address: usize) -> Option<usize> {
        let mut bytes = [0; 8];
        self.0.read_exact_at(&mut bytes, address as u64).ok().map(|()| usize::from_ne_bytes(bytes))
    }
}
