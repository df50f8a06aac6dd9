//! What is inside strings: escapes, stray backslashes, control bytes and bytes that are not UTF-8.

use super::scan::Scanner;

/// Text, and whether it had to be mended.
pub(crate) struct Decoded {
    pub text: String,
    pub is_mended: bool,
}

/// Decodes what is between a string's quotes.
pub(crate) fn decode(raw: &[u8]) -> Decoded {
    let lossy = String::from_utf8_lossy(raw);
    let is_mended = lossy.as_bytes() != raw || raw.iter().any(|&byte| byte < b' ');
    if !lossy.contains('\\') {
        return Decoded { text: lossy.into_owned(), is_mended };
    }
    match unescape(&lossy).filter(|_| !is_windows_frame(&lossy)) {
        Some(text) => Decoded { text, is_mended },
        // Whoever wrote one bare backslash escaped none, so the `\n` of `src\net.py` is no line break.
        None => Decoded { text: lossy.replace("\\\"", "\""), is_mended: true },
    }
}

/// Every escape in `torch\nn\functional.py(9): relu` happens to be valid.
fn is_windows_frame(text: &str) -> bool {
    let path = text.split_once(".py(").map_or("", |(path, _)| path);
    !path.contains('/')
        && !path.contains("\\\\")
        && ["\\n", "\\t", "\\r", "\\b", "\\f"].iter().any(|e| path.contains(e))
}

fn unescape(mut rest: &str) -> Option<String> {
    let mut text = String::with_capacity(rest.len());
    while let Some((before, after)) = rest.split_once('\\') {
        text.push_str(before);
        if after.starts_with('u') {
            rest = &rest[before.len()..];
            let mut units = Vec::new();
            while let Some(after) = rest.strip_prefix("\\u") {
                let hex = after.get(..4).filter(|hex| hex.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
                units.push(u16::from_str_radix(hex, 16).ok()?);
                rest = &after[4..];
            }
            text.push_str(&String::from_utf16_lossy(&units));
            continue;
        }
        text.push(match after.bytes().next()? {
            b'n' => '\n',
            b't' => '\t',
            b'r' => '\r',
            b'b' => '\u{8}',
            b'f' => '\u{c}',
            same @ (b'"' | b'\\' | b'/') => same.into(),
            _ => return None,
        });
        rest = &after[1..];
    }
    Some(text + rest)
}

pub(crate) fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// A value that the scanner accepted, as valid JSON with no white space.
pub(crate) fn compact(value: &[u8]) -> Decoded {
    let (mut scanner, mut text, mut is_mended) = (Scanner::new(value), String::with_capacity(value.len()), false);
    while let Ok(first) = scanner.peek() {
        if b"{}[],:".contains(&first) {
            text.push(first.into());
            scanner.at += 1;
            continue;
        }
        let rest = &value[scanner.at..];
        match scanner.value().unwrap_or(rest) {
            [b'"', inside @ .., b'"'] => {
                let decoded = decode(inside);
                is_mended |= decoded.is_mended;
                text += &quoted(&decoded.text);
            }
            word => {
                let is_valid = serde_json::from_slice::<serde::de::IgnoredAny>(word).is_ok();
                is_mended |= !is_valid;
                text += &if is_valid { decode(word).text } else { quoted(&decode(word).text) };
            }
        }
    }
    Decoded { text, is_mended }
}
