//! A file's strings, on disk, since some never repeat. A string's id is where it lies there.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use marey_format::internal::{NameId, words};
use rustc_hash::FxHashMap;

use super::spill::Spill;
use crate::base::error::Error;

/// Strings start at multiples of this, so that 32-bit ids reach further.
const ALIGNMENT: usize = 16;
const FIRST_STORED: u32 = words::ALL.len() as u32;
const FIRST_ADDED: u32 = 0xF000_0000;
const BUFFER_BYTES: usize = 1 << 20;
const MEMO_BYTES: usize = 8 << 20;

/// Remembers what was worked out from recent texts, and starts afresh when it is full.
pub(crate) struct Memo<V> {
    known: FxHashMap<Box<[u8]>, V>,
    bytes: usize,
}

impl<V> Default for Memo<V> {
    fn default() -> Self {
        Self { known: FxHashMap::default(), bytes: 0 }
    }
}

impl<V: Copy> Memo<V> {
    #[inline]
    pub(crate) fn get(&mut self, text: &[u8], work_out: impl FnOnce() -> V) -> V {
        if let Some(&value) = self.known.get(text) {
            return value;
        }
        if self.bytes > MEMO_BYTES {
            *self = Self::default();
        }
        self.bytes += text.len() + size_of::<(Box<[u8]>, V)>();
        *self.known.entry(text.into()).or_insert(work_out())
    }
}

/// The format's [`words`] keep their ids. Any other text may have several. Clones are one pool.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Texts(Arc<Mutex<Pool>>);

#[derive(serde::Serialize, serde::Deserialize)]
struct Pool {
    spill: Spill,
    buffer: Vec<u8>,
    #[serde(skip)]
    recent: Memo<NameId>,
}

impl Texts {
    pub(super) fn new(path: PathBuf) -> Self {
        Self(Arc::new(Mutex::new(Pool { spill: Spill::new(path), buffer: Vec::new(), recent: Memo::default() })))
    }

    fn pool(&self) -> MutexGuard<'_, Pool> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn bytes(&self) -> u64 {
        self.pool().spill.length
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        self.pool().spill.check()
    }

    pub(crate) fn intern(&mut self, text: &str) -> NameId {
        let Pool { spill, buffer, recent } = &mut *self.pool();
        recent.get(text.as_bytes(), || {
            if let Some(word) = words::ALL.iter().position(|&word| word == text) {
                return NameId(word as u32);
            }
            let id = (spill.length + buffer.len() as u64) / ALIGNMENT as u64 + u64::from(FIRST_STORED);
            if id >= FIRST_ADDED.into() {
                spill.failure = Some(io::Error::other("the file has over 60 GiB of distinct text, which is the limit"));
            }
            buffer.extend((text.len() as u32).to_ne_bytes());
            buffer.extend(text.as_bytes());
            buffer.resize(buffer.len().next_multiple_of(ALIGNMENT), 0);
            if buffer.len() >= BUFFER_BYTES {
                spill.append(&std::mem::take(buffer));
            }
            NameId(id as u32)
        })
    }

    pub(super) fn park(&mut self) {
        let Pool { spill, buffer, recent } = &mut *self.pool();
        spill.append(&std::mem::take(buffer));
        *recent = Memo::default();
    }

    /// It must have been parked.
    pub(crate) fn into_reader(self) -> Result<TextReader, Error> {
        let path = self.pool().spill.path.clone();
        Ok(TextReader { file: File::open(&path).map_err(Error::io(&path))?, path, added: Mutex::default() })
    }
}

pub(crate) struct TextReader {
    file: File,
    path: PathBuf,
    added: Mutex<Vec<String>>,
}

impl TextReader {
    pub(crate) fn get(&self, NameId(id): NameId) -> Result<String, Error> {
        let read = |offset: u64| {
            let mut length = [0; 4];
            self.file.read_exact_at(&mut length, offset)?;
            let mut bytes = vec![0; u32::from_ne_bytes(length) as usize];
            self.file.read_exact_at(&mut bytes, offset + 4)?;
            String::from_utf8(bytes).map_err(io::Error::other)
        };
        match id {
            ..FIRST_STORED => Ok(words::ALL[id as usize].to_owned()),
            FIRST_ADDED.. => Ok(self.added()[(id - FIRST_ADDED) as usize].clone()),
            _ => read(u64::from(id - FIRST_STORED) * ALIGNMENT as u64).map_err(Error::io(&self.path)),
        }
    }

    /// For the few texts that only the assembly can make, such as the paths of modules.
    pub(crate) fn add(&self, text: String) -> NameId {
        let mut added = self.added();
        added.push(text);
        NameId(FIRST_ADDED + added.len() as u32 - 1)
    }

    fn added(&self) -> MutexGuard<'_, Vec<String>> {
        self.added.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
