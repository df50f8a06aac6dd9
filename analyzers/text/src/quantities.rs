//! Times, sizes and shares, rounded to two or three digits and given a unit.

use marey_format::internal::Nanos;

/// Such as `1.5 ms` or `104 ms`.
pub fn time(length: Nanos) -> String {
    let nanos = length.0 as f64;
    match nanos.abs() {
        0.0 => "0".to_owned(),
        ..999.5 => format!("{nanos} ns"),
        ..999.5e3 => with_unit(nanos / 1e3, "us"),
        ..9999.5e6 => with_unit(nanos / 1e6, "ms"),
        ..600e9 => with_unit(nanos / 1e9, "s"),
        ..7200e9 => with_unit(nanos / 60e9, "min"),
        _ => with_unit(nanos / 3600e9, "h"),
    }
}

/// Such as `from 104 to 54 ms`. A unit that both times have is written once.
pub fn from_to(before: Nanos, after: Nanos) -> String {
    let before = time(before);
    let after = time(after);
    let unit = after.find(' ').map_or("", |space| &after[space..]);
    let before = before.strip_suffix(unit).unwrap_or(&before);
    format!("from {before} to {after}")
}

/// Such as `25 MB`.
pub fn bytes(count: i64) -> String {
    in_decimal_bytes(count as f64)
}

/// Such as `1.2 GB/s`.
pub fn rate(bytes_per_second: f64) -> String {
    in_decimal_bytes(bytes_per_second) + "/s"
}

/// The rate at which `bytes` move in `length`.
pub fn bandwidth(bytes: i64, length: Nanos) -> String {
    rate(bytes as f64 * 1e9 / length.0.max(1) as f64)
}

/// Such as `25%` for 0.25.
pub fn percent(fraction: f64) -> String {
    format!("{:.0}%", fraction * 100.0)
}

/// Such as `12 TFLOP/s`. The prefixes are powers of 1000, because links and devices are rated that way.
pub fn with_prefix(amount: f64, unit: &str) -> String {
    if amount.abs() < 999.5 {
        return format!("{amount:.0} {unit}");
    }
    let mut scaled = amount;
    for prefix in ["k", "M", "G", "T", "P"] {
        scaled /= 1000.0;
        if scaled.abs() < 999.5 {
            return with_unit(scaled, &format!("{prefix}{unit}"));
        }
    }
    format!("{amount:.1e} {unit}")
}

/// Sizes and rates in a sentence go no higher than gigabytes.
fn in_decimal_bytes(bytes: f64) -> String {
    if bytes.abs() < 999.5e9 { with_prefix(bytes, "B") } else { with_unit(bytes / 1e9, "GB") }
}

/// A value of one digit gets a decimal.
fn with_unit(value: f64, unit: &str) -> String {
    if value.abs() < 9.95 { format!("{value:.1} {unit}") } else { format!("{value:.0} {unit}") }
}
