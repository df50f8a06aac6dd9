//! The collector's choices, by the words that Python has for them.

use marey_collector::internal::{Carrier, CuptiAccess, Detail, Level, Scope};
use pyo3::prelude::*;

use crate::calling::to_python;

pub(super) fn choose<T: Copy>(word: &str, choices: &[(&str, T)]) -> PyResult<T> {
    let chosen = choices.iter().find(|(name, _)| *name == word);
    chosen.map(|&(_, value)| value).ok_or_else(|| to_python(format!("unknown choice `{word}`")))
}

pub(super) fn detail(word: &str) -> PyResult<Detail> {
    choose(word, &[("off", Detail::Off), ("light", Detail::Light), ("full", Detail::Full)])
}

pub(super) fn scope(kind: &str) -> PyResult<Scope> {
    Scope::of_kind(kind).map_or_else(|| choose(kind, &[("module", Scope::Module)]), Ok)
}

pub(super) fn level(word: &str) -> PyResult<Level> {
    choose(word, &[("off", Level::Off), ("light", Level::Light), ("auto", Level::Auto), ("full", Level::Full)])
}

pub(super) fn access(word: &str) -> PyResult<CuptiAccess> {
    use CuptiAccess::*;
    choose(word, &[("free", Free), ("after_kineto", AfterKineto), ("taken", Taken)])
}

pub(super) fn carrier(word: &str) -> PyResult<Carrier> {
    use Carrier::*;
    choose(word, &[("gloo", Gloo), ("device", Device), ("call", Call), ("unseen", Unseen)])
}

pub(super) fn word_for(detail: Detail) -> &'static str {
    match detail {
        Detail::Off => "off",
        Detail::Light => "light",
        Detail::Full => "full",
    }
}
