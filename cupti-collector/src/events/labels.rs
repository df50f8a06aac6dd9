//! Strings on the way from the job's threads to the writer. A thread locks only for one it has not seen.

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use crate::base::paths::shorten_paths_in;
use crate::base::threads::lock;
use crate::events::host::Label;

/// Bounds memory when a job makes up a new name in every step.
const MAX_LABELS: usize = 100_000;
/// Room past that for the names of operators, groups and Gloo's spans, without which collectives would be lost too.
const RESERVED_LABELS: usize = 10_000;
const MAX_LABEL_BYTES: usize = 512;

impl Label {
    pub(crate) const EMPTY: Self = Self(0);
    /// Stands for every name past the limit.
    pub(crate) const OVERFLOW: Self = Self(1);
}

pub(crate) struct Labels(Mutex<Pool>);

#[derive(Default)]
struct Pool {
    texts: Vec<Arc<[u8]>>,
    ids: FxHashMap<Arc<[u8]>, Label>,
}

impl Default for Labels {
    fn default() -> Self {
        let labels = Self(Mutex::default());
        labels.intern(b"", false);
        labels.intern(b"(too many names)", false);
        labels
    }
}

impl Labels {
    /// `None` past the limit, which is lower for a name that the job has made up.
    fn intern(&self, text: &[u8], is_made_up: bool) -> Option<(Arc<[u8]>, Label)> {
        let mut pool = lock(&self.0);
        if let Some((text, &label)) = pool.ids.get_key_value(text) {
            return Some((text.clone(), label));
        }
        let limit = MAX_LABELS + if is_made_up { 0 } else { RESERVED_LABELS };
        if pool.texts.len() >= limit {
            return None;
        }
        let text: Arc<[u8]> = Arc::from(text);
        let label = Label(pool.texts.len() as u32);
        pool.texts.push(Arc::clone(&text));
        pool.ids.insert(Arc::clone(&text), label);
        Some((text, label))
    }

    /// For a text that may be longer than a name. It is [`Label::EMPTY`] past the limit.
    pub(crate) fn intern_whole(&self, text: &str) -> Label {
        self.intern(text.as_bytes(), true).map_or(Label::EMPTY, |(_, label)| label)
    }

    /// The texts of the labels from this one on.
    pub(crate) fn since(&self, first: usize) -> Vec<String> {
        let texts = lock(&self.0).texts[first..].to_vec();
        texts.iter().map(|text| shorten_paths_in(&String::from_utf8_lossy(text))).collect()
    }
}

/// One thread's copy of the labels that it has used.
#[derive(Default)]
pub(crate) struct LabelCache(FxHashMap<Arc<[u8]>, Label>);

impl LabelCache {
    #[inline(always)]
    pub(crate) fn get(&mut self, text: &[u8], is_made_up: bool, labels: &Labels) -> Label {
        let text = &text[..text.len().min(MAX_LABEL_BYTES)];
        if let Some(&label) = self.0.get(text) {
            return label;
        }
        self.learn(text, is_made_up, labels)
    }

    #[cold]
    fn learn(&mut self, text: &[u8], is_made_up: bool, labels: &Labels) -> Label {
        let Some((text, label)) = labels.intern(text, is_made_up) else {
            return Label::OVERFLOW;
        };
        self.0.insert(text, label);
        label
    }
}
