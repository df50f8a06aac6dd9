//! Makes the names in a trace short enough to show.

use marey_format::internal::printable;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

const ELLIPSIS: &str = "...";

/// The name, safe to print, and without the return type and the namespaces that would fill a kernel's cell.
pub fn readable(name: &str) -> String {
    if let Some(node) = name.strip_prefix("autograd::engine::evaluate_function: ") {
        return format!("autograd: {}", printable(node));
    }
    let name = printable(name);
    match name.strip_prefix("void ") {
        Some(signature) => without_namespaces(signature),
        None => name,
    }
}

fn without_namespaces(signature: &str) -> String {
    let signature = signature.replace("(anonymous namespace)::", "");
    let mut parts: Vec<&str> = signature.split("::").collect();
    let last = parts.pop().unwrap_or_default();
    // Every other part ends with the name of a namespace.
    let is_in_name = |character: char| character.is_alphanumeric() || character == '_';
    parts.iter().map(|part| part.trim_end_matches(is_in_name)).chain([last]).collect()
}

/// How many columns of a terminal the text takes.
pub fn width(text: &str) -> usize {
    text.width()
}

/// The text or, if that takes more than `columns`, its start and `...`.
pub fn keep_start(text: &str, columns: usize) -> String {
    if text.width() <= columns {
        return text.to_owned();
    }
    let end = bytes_that_fit(text.chars(), columns);
    format!("{}{ELLIPSIS}", &text[..end])
}

/// The text or, if that takes more than `columns`, `...` and its end.
pub fn keep_end(text: &str, columns: usize) -> String {
    if text.width() <= columns {
        return text.to_owned();
    }
    let start = text.len() - bytes_that_fit(text.chars().rev(), columns);
    format!("{ELLIPSIS}{}", &text[start..])
}

/// The length of as many of the characters as fit in `columns` beside an ellipsis.
fn bytes_that_fit(characters: impl Iterator<Item = char>, columns: usize) -> usize {
    let mut used = ELLIPSIS.len();
    let mut bytes = 0;
    for character in characters {
        used += character.width().unwrap_or(0);
        if used > columns {
            break;
        }
        bytes += character.len_utf8();
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_cut_by_the_columns_that_it_takes() {
        assert_eq!(keep_start("encoder.layers", 10), "encoder...");
        assert_eq!(keep_end("encoder.layers", 10), "....layers");
        assert_eq!(keep_start("注意力机制层", 10), "注意力...");
        assert_eq!(keep_end("注意力机制层", 12), "注意力机制层");
    }
}
