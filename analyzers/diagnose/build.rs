//! Copies the comment at the top of each rule's file into the library, where `marey explain` finds it.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    for folder in ["job", "rank"] {
        let rules = Path::new("src/rules").join(folder);
        println!("cargo::rerun-if-changed={}", rules.display());
        fs::write(out.join(format!("{folder}_entries.rs")), format!("&{:?}", entries(&rules)?))?;
    }
    Ok(())
}

/// In alphabetical order. Each begins with its rule's kind.
fn entries(rules: &Path) -> io::Result<Vec<String>> {
    let mut entries = Vec::new();
    for file in fs::read_dir(rules)? {
        let path = file?.path();
        if path.extension().is_some_and(|ending| ending == "rs") && !path.ends_with("mod.rs") {
            entries.push(opening_comment(&fs::read_to_string(path)?));
        }
    }
    entries.sort();
    Ok(entries)
}

fn opening_comment(source: &str) -> String {
    let mut comment = String::new();
    for line in source.lines().map_while(|line| line.strip_prefix("//!")) {
        comment += line.strip_prefix(' ').unwrap_or(line);
        comment.push('\n');
    }
    comment
}
