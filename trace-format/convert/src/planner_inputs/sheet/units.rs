//! The kinds of values, and their units as people write them in headings, cells and options.

use serde::Deserialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    #[default]
    Text,
    /// Yes or no.
    Flag,
    Whole,
    /// A factor, or a percentage.
    Ratio,
    /// In seconds. Its heading cannot say `min`, which is as likely a minimum.
    Time,
    /// In seconds, and long enough for minutes.
    LongTime,
    /// In bytes.
    Size,
    /// In bytes a second. Links are rated in bits as often as in bytes.
    LinkRate,
    /// In bytes a second, as memory always is.
    MemoryRate,
    /// In operations a second.
    Flops,
}

impl Kind {
    pub(super) fn is_numeric(self) -> bool {
        !matches!(self, Self::Text | Self::Flag)
    }

    /// One for messages. `None` if a plain number will do.
    pub(super) fn usual_unit(self) -> Option<&'static str> {
        match self {
            Self::Text | Self::Flag | Self::Whole | Self::Ratio => None,
            Self::Time => Some("ms"),
            Self::LongTime => Some("s"),
            Self::Size => Some("MiB"),
            Self::LinkRate => Some("Gbit/s"),
            Self::MemoryRate => Some("GB/s"),
            Self::Flops => Some("TFLOP/s"),
        }
    }

    /// How many of its kind's base unit make this one. `None` if it is of another kind, or could be read in two ways.
    pub fn unit_factor(self, unit: &str) -> Option<f64> {
        let unit = unit.replace(['/', '_', ' '], "");
        let lower = unit.to_ascii_lowercase();
        match self {
            Kind::Text | Kind::Flag | Kind::Whole => None,
            Kind::Ratio => match lower.as_str() {
                "x" | "×" => Some(1.0),
                "%" | "percent" | "pct" => Some(0.01),
                _ => None,
            },
            Kind::Time | Kind::LongTime => seconds(&lower),
            Kind::Size => {
                let (multiple, rest) = split_prefix(&lower);
                ["b", "byte", "bytes"].contains(&rest).then_some(multiple)
            }
            Kind::LinkRate | Kind::MemoryRate => bytes_per_second(self, &unit),
            Kind::Flops => {
                let (multiple, rest) = split_prefix(&lower);
                let time = rest.strip_prefix("flops").or(rest.strip_prefix("flop"))?;
                is_per_second(time).then_some(multiple)
            }
        }
    }
}

fn seconds(unit: &str) -> Option<f64> {
    match unit {
        "ns" | "nsec" | "nanosecond" | "nanoseconds" => Some(1e-9),
        // The micro sign, and the Greek letter.
        "us" | "\u{b5}s" | "\u{3bc}s" | "usec" | "microsecond" | "microseconds" => Some(1e-6),
        "ms" | "msec" | "millis" | "millisecond" | "milliseconds" => Some(1e-3),
        "s" | "sec" | "secs" | "second" | "seconds" => Some(1.0),
        "m" | "min" | "mins" | "minute" | "minutes" => Some(60.0),
        "h" | "hr" | "hrs" | "hour" | "hours" => Some(3600.0),
        "d" | "day" | "days" => Some(86_400.0),
        _ => None,
    }
}

fn bytes_per_second(kind: Kind, unit: &str) -> Option<f64> {
    const BIT: f64 = 0.125;
    let lower = unit.to_ascii_lowercase();
    let (multiple, rest) = split_prefix(&lower);
    for (word, bytes) in [("bytes", 1.0), ("byte", 1.0), ("bits", BIT), ("bit", BIT)] {
        if rest.strip_prefix(word).is_some_and(is_per_second) {
            return Some(multiple * bytes);
        }
    }
    if !rest.strip_prefix('b').is_some_and(is_per_second) {
        return None;
    }
    // Only its case tells a `B` from a `b`, and that says nothing where all letters have one case.
    let (prefix, rest) = unit.split_at(unit.len() - rest.len());
    let has_small_prefix = prefix.starts_with(|letter: char| letter.is_ascii_lowercase());
    let bytes = match (rest, kind) {
        ("BPS", _) => return None,
        _ if rest.starts_with('B') => 1.0,
        ("bps", Kind::MemoryRate) => return None,
        ("bps", _) => BIT,
        (_, Kind::MemoryRate) => 1.0,
        _ if has_small_prefix => return None,
        _ => BIT,
    };
    Some(multiple * bytes)
}

/// A rate may leave it out, as in `100Gbit`.
fn is_per_second(ending: &str) -> bool {
    ["", "s", "sec", "second", "ps", "pers", "persec", "persecond"].contains(&ending)
}

/// `gib` is 2^30 and `b`.
fn split_prefix(unit: &str) -> (f64, &str) {
    const DECIMAL: [[&str; 2]; 5] = [["kilo", "k"], ["mega", "m"], ["giga", "g"], ["tera", "t"], ["peta", "p"]];
    const BINARY: [[&str; 2]; 5] = [["kibi", "ki"], ["mebi", "mi"], ["gibi", "gi"], ["tebi", "ti"], ["pebi", "pi"]];
    for (power, (decimal, binary)) in (1..).zip(DECIMAL.into_iter().zip(BINARY)) {
        for (prefix, base) in [(decimal[0], 1000.0), (binary[0], 1024.0), (binary[1], 1024.0), (decimal[1], 1000.0)] {
            // `gibit` is `gi` and `bit`, so a spelled-out prefix must leave the unit's first letter.
            if let Some(rest) = unit.strip_prefix(prefix).filter(|rest| rest.starts_with(['b', 'f'])) {
                return (f64::powi(base, power), rest);
            }
        }
    }
    (1.0, unit)
}
