//! Taking this machine's absolute paths out of all text that goes into a trace, since traces get shared.
//!
//! A path below a folder that Python imports from, or below the trace, becomes relative to that folder. Of any other
//! path only the file's name stays.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use arc_swap::ArcSwapOption;

/// Not behind a lock, which a fork could leave held for good.
static FOLDERS: ArcSwapOption<Folders> = ArcSwapOption::const_empty();

/// Packages lie in these, also where their folder was not known at the start.
const PACKAGE_FOLDERS: [&str; 2] = ["/site-packages/", "/dist-packages/"];

struct Folders {
    /// Each ends with a slash, and the longest is first.
    bases: Vec<String>,
    /// The names in `/`. They tell a path from a name that only looks like one, such as `/v1/predict`.
    top_level: HashSet<String>,
}

/// From now on, paths below these folders are relative to them.
pub(crate) fn set_bases(bases: impl Iterator<Item = PathBuf>) {
    let entries = std::fs::read_dir("/").into_iter().flatten().flatten();
    let top_level = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
    let bases = bases.map(|base| base.to_string_lossy().into_owned());
    FOLDERS.store(Some(Arc::new(Folders::new(bases, top_level))));
}

/// For a text that is one path and nothing else.
pub(crate) fn shorten_path(path: &str) -> String {
    FOLDERS.load().as_ref().map_or(path, |folders| folders.shorten(path)).to_owned()
}

/// For a name or a sentence, which may hold paths anywhere.
pub fn shorten_paths_in(text: &str) -> String {
    match FOLDERS.load().as_ref() {
        Some(folders) => folders.shorten_all(text),
        None => text.to_owned(),
    }
}

impl Folders {
    fn new(bases: impl Iterator<Item = String>, top_level: impl Iterator<Item = String>) -> Self {
        let bases = bases.map(|base| format!("{}/", base.trim_end_matches('/')));
        let mut bases: Vec<_> = bases.filter(|base| base.starts_with('/') && base != "/").collect();
        bases.sort_by_key(|base| std::cmp::Reverse(base.len()));
        Self { bases, top_level: top_level.collect() }
    }

    fn shorten<'a>(&self, path: &'a str) -> &'a str {
        if !path.starts_with('/') {
            return path;
        }
        let path = path.trim_end_matches('/');
        let in_package = PACKAGE_FOLDERS.iter().find_map(|folder| Some(path.rsplit_once(folder)?.1));
        let below_base = self.bases.iter().find_map(|base| path.strip_prefix(base));
        let is_base = self.bases.iter().any(|base| base.strip_suffix('/') == Some(path));
        match in_package.or(below_base) {
            Some(relative) if !is_base => relative.trim_start_matches('/'),
            _ => path.rsplit('/').next().unwrap_or_default(),
        }
    }

    fn shorten_all(&self, text: &str) -> String {
        let mut result = String::with_capacity(text.len());
        let mut rest = text;
        while let Some(slash) = rest.find('/') {
            result.push_str(&rest[..slash]);
            rest = &rest[slash..];
            let before = &text[..text.len() - rest.len()];
            if let Some(length) = self.length_of_path(before, rest) {
                result.push_str(self.shorten(&rest[..length]));
                rest = &rest[length..];
            } else {
                result.push('/');
                rest = &rest[1..];
            }
        }
        result + rest
    }

    /// `None` unless a path of this machine begins at the slash that `text` starts with.
    fn length_of_path(&self, before: &str, text: &str) -> Option<usize> {
        let is_inside_word = before.ends_with(|last: char| last.is_alphanumeric() || "./".contains(last));
        if is_inside_word && !before.ends_with("file://") {
            return None;
        }
        // A known folder may have spaces in its name.
        let mut bases = self.bases.iter().map(|base| base.trim_end_matches('/'));
        let known = bases.find(|base| text.starts_with(base)).map_or(0, str::len);
        let quote = before.chars().next_back().filter(|last| "'\"`".contains(*last));
        let ends_path = |character: char| match quote {
            Some(quote) => character == quote,
            None => character.is_whitespace() || "'\"`,;:()[]{}<>".contains(character),
        };
        let length = text[known..].find(ends_path).map_or(text.len(), |end| known + end);
        let (first_folder, _) = text[1..length].split_once('/')?;
        self.top_level.contains(first_folder).then_some(length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folders() -> Folders {
        let bases = ["/home/ada/my project", "/home/ada/my project/runs/a", "/usr/lib/python3.11", "/", "relative"];
        Folders::new(bases.map(String::from).into_iter(), ["home", "usr", "mnt"].map(String::from).into_iter())
    }

    #[test]
    fn paths_become_relative_to_the_nearest_base_or_lose_their_folders() {
        for (text, expected) in [
            ("/home/ada/my project/models/net.py:12", "models/net.py:12"),
            ("/home/ada/my project/runs/a/journals/x.arrows: No space", "journals/x.arrows: No space"),
            ("/home/ada/my project/runs/a has not answered", "a has not answered"),
            ("in /usr/lib/python3.11/json/decoder.py", "in json/decoder.py"),
            ("/home/ada/my project/.venv/lib/site-packages/torch/optim/sgd.py", "torch/optim/sgd.py"),
            ("No such file: '/mnt/secret data/shard 1.bin'", "No such file: 'shard 1.bin'"),
            ("copy(/mnt/a/b,/mnt/ü/d/) to=/mnt/e/f save_/mnt/g/h", "copy(b,d) to=f save_h"),
            ("file:///mnt/secret/store", "file://store"),
        ] {
            assert_eq!(folders().shorten_all(text), expected);
        }
        assert_eq!(folders().shorten("/opt/two words/train.py"), "train.py");
    }

    #[test]
    fn names_that_only_have_slashes_stay() {
        for text in ["train/mnt/forward", "POST /v1/predict", "Region: 0/1", "s3://mnt/a", "../mnt/a", "a / b", "/", ""]
        {
            assert_eq!(folders().shorten_all(text), text);
        }
    }
}
