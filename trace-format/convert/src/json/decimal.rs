//! Decimal text to integers, never through a float: an epoch time in nanoseconds has more digits than one holds.

use super::scan::unquoted;

/// Microseconds as nanoseconds. `None` if it is no number or does not fit.
#[inline]
pub(crate) fn nanos_of_micros(value: &[u8]) -> Option<i64> {
    let text = unquoted(value);
    let usual = match text {
        [whole @ .., b'.', _, _, _] => digits(whole).zip(digits(&text[whole.len() + 1..])),
        whole => digits(whole).zip(Some(0)),
    };
    match usual {
        Some((whole, fraction)) => whole.checked_mul(1000)?.checked_add(fraction),
        None => scaled(text, 3)?.try_into().ok(),
    }
}

/// An unsigned 64-bit value, such as an address, keeps its bits.
#[inline]
pub(crate) fn integer(value: &[u8]) -> Option<i64> {
    let text = unquoted(value);
    digits(text).or_else(|| {
        if let Some(number) = text.strip_prefix(b"-").and_then(digits) {
            return Some(-number);
        }
        let number = scaled(text, 0)?;
        i64::try_from(number).ok().or(u64::try_from(number).ok().map(u64::cast_signed))
    })
}

#[inline]
fn digits(text: &[u8]) -> Option<i64> {
    if !(1..=18).contains(&text.len()) {
        return None;
    }
    let (eights, rest) = text.as_chunks();
    let number = eights.iter().try_fold(0, |number, &eight| Some(number * 100_000_000 + eight_digits(eight)?))?;
    rest.iter().try_fold(number, |number, byte| byte.is_ascii_digit().then(|| number * 10 + i64::from(byte - b'0')))
}

/// Neighbouring digits are joined into twos, fours and then all eight.
#[inline]
fn eight_digits(text: [u8; 8]) -> Option<i64> {
    let ones = u64::from_le_bytes(text) ^ each(b'0');
    if (ones | ones.wrapping_add(each(6))) & each(0xF0) != 0 {
        return None;
    }
    let twos = (ones * 10 + (ones >> 8)) & 0x00FF_00FF_00FF_00FF;
    let fours = (twos * 100 + (twos >> 16)) & 0x0000_FFFF_0000_FFFF;
    Some(((fours & 0xFFFF) * 10_000 + (fours >> 32)).cast_signed())
}

const fn each(byte: u8) -> u64 {
    u64::from_le_bytes([byte; 8])
}

/// The number times ten to the power of `shift`, rounded half to even.
fn scaled(text: &[u8], shift: i32) -> Option<i128> {
    let text = str::from_utf8(text).ok()?.trim();
    let (sign, text) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    let all = || whole.bytes().chain(fraction.bytes());
    if all().next().is_none() || !all().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let kept = whole.len() as i64 + i64::from(exponent.parse::<i16>().ok()?) + i64::from(shift);
    let Ok(kept) = usize::try_from(kept) else { return Some(0) };
    let mut rest = all().map(|byte| i128::from(byte - b'0'));
    let number =
        (0..kept).try_fold(0_i128, |number, _| number.checked_mul(10)?.checked_add(rest.next().unwrap_or(0)))?;
    let rounds_up = match rest.next() {
        Some(5) => rest.any(|digit| digit != 0) || number % 2 == 1,
        next => next > Some(5),
    };
    Some(sign * number.checked_add(rounds_up.into())?)
}
