//! A trace's JSON files, which people and other tools may have written or edited.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::base::error::Error;

const MAX_FILE_BYTES: u64 = 64 << 20;
/// A list or an object takes up to 700 bytes in memory, however few it takes in the file.
const MAX_CONTAINERS: usize = 2_000_000;

pub(crate) fn read_small(path: &Path) -> Result<Vec<u8>, Error> {
    if fs::metadata(path).map_err(Error::io(path))?.len() > MAX_FILE_BYTES {
        return Err(Error::damaged(path, "it is over the limit of 64 MiB for a process file or a graph"));
    }
    let bytes = fs::read(path).map_err(Error::io(path))?;
    if bytes.len() > MAX_CONTAINERS && bytes.iter().filter(|byte| b"[{".contains(byte)).count() > MAX_CONTAINERS {
        return Err(Error::damaged(path, format!("it is over the limit of {MAX_CONTAINERS} lists and objects")));
    }
    Ok(bytes)
}

pub(crate) fn parse_json(bytes: &[u8], path: &Path) -> Result<Value, Error> {
    let mut json = serde_json::from_str(&decode_text(bytes)).map_err(|error| Error::damaged(path, error))?;
    tidy(&mut json);
    Ok(json)
}

/// Null is the same as absent, and other tools write a whole number as `1.0`.
fn tidy(json: &mut Value) {
    match json {
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(tidy);
        }
        Value::Array(values) => values.iter_mut().for_each(tidy),
        Value::Number(number) if number.is_f64() => {
            if let Some(whole) = number.as_f64().filter(|float| float.fract() == 0.0 && float.abs() < 2f64.powi(63)) {
                *json = (whole as i64).into();
            }
        }
        _ => {}
    }
}

/// Editors on Windows add a byte-order mark, and some save UTF-16.
fn decode_text(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match bytes {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}
