//! Text is interned once and handled by id.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// A string in a [`Names`]. Only the ids in [`words`] mean the same in all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NameId(pub u32);

impl NameId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

macro_rules! words {
    ($($constant:ident = $text:literal,)*) => {
        /// The format's vocabulary, interned up front so that a kind can be matched as a constant.
        pub mod words {
            #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
            enum Position { $($constant,)* }
            $(pub const $constant: super::NameId = super::NameId(Position::$constant as u32);)*
            pub const ALL: &[&str] = &[$($text,)*];
        }
    };
}

words! {
    EMPTY = "",
    FULL = "full", LIGHT = "light",
    OPERATOR = "operator", ANNOTATION = "annotation", MODULE = "module", API = "api", DATA_LOADING = "data_loading",
    GC = "gc", COMPILATION = "compilation", CHECKPOINT = "checkpoint", PYTHON = "python", OVERHEAD = "overhead",
    OTHER = "other",
    KERNEL = "kernel", MEMCPY = "memcpy", MEMSET = "memset", BUSY = "busy",
    ALL_REDUCE = "all_reduce", ALL_GATHER = "all_gather", REDUCE_SCATTER = "reduce_scatter", ALL_TO_ALL = "all_to_all",
    BROADCAST = "broadcast", REDUCE = "reduce", GATHER = "gather", SCATTER = "scatter", BARRIER = "barrier",
    SEND = "send", RECV = "recv", UNKNOWN = "unknown",
    EVENT_RECORD = "event_record", STREAM_WAIT = "stream_wait", EVENT_SYNC = "event_sync",
    STREAM_SYNC = "stream_sync", DEVICE_SYNC = "device_sync",
    TORCH = "torch", NCCL = "nccl",
    RECOMPILATION = "recompilation", EVALUATION = "evaluation",
    KERNELS = "kernels", EVENTS = "events", COARSE = "coarse", NONE = "none", LAUNCH = "launch",
}

/// A pool of strings that only grows.
#[derive(Clone, Debug)]
pub struct Names {
    texts: Vec<Arc<str>>,
    ids: FxHashMap<Arc<str>, NameId>,
}

impl Default for Names {
    fn default() -> Self {
        let mut names = Self { texts: Vec::new(), ids: FxHashMap::default() };
        for word in words::ALL {
            names.intern(word);
        }
        names
    }
}

impl Names {
    pub fn intern(&mut self, text: &str) -> NameId {
        self.find(text).unwrap_or_else(|| {
            let (id, text) = (NameId(self.texts.len() as u32), Arc::<str>::from(text));
            self.texts.push(text.clone());
            self.ids.insert(text, id);
            id
        })
    }

    pub fn find(&self, text: &str) -> Option<NameId> {
        self.ids.get(text).copied()
    }

    pub fn share(&self, id: NameId) -> Arc<str> {
        self.texts[id.index()].clone()
    }

    /// One more than the highest [`NameId::index`].
    pub fn count(&self) -> usize {
        self.texts.len()
    }
}

impl std::ops::Index<NameId> for Names {
    type Output = str;
    fn index(&self, id: NameId) -> &str {
        &self.texts[id.index()]
    }
}
