//! Medians, means and shares.

use marey_format::internal::Nanos;

/// The middle value, or the lower of the two in the middle.
pub fn median<T: Ord + Copy>(values: impl IntoIterator<Item = T>) -> Option<T> {
    quantile(values, 1, 2)
}

/// The value that lies `numerator / denominator` of the way from the least to the greatest, or the next one below.
pub fn quantile<T: Ord + Copy>(values: impl IntoIterator<Item = T>, numerator: usize, denominator: usize) -> Option<T> {
    let mut values: Vec<_> = values.into_iter().collect();
    let position = values.len().checked_sub(1)? * numerator / denominator;
    Some(*values.select_nth_unstable(position).1)
}

/// The middle value, or the mean of the two in the middle. It is zero if there are no values.
pub fn median_f64(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    if values.is_empty() {
        return 0.0;
    }
    values.sort_by(f64::total_cmp);
    mean_f64(values[(values.len() - 1) / 2..=values.len() / 2].iter().copied())
}

/// The mean, or zero if there are no lengths.
pub fn mean(lengths: impl IntoIterator<Item = Nanos>) -> Nanos {
    let mut total = 0;
    let mut count = 0;
    for length in lengths {
        total += i128::from(length.0);
        count += 1;
    }
    Nanos(total.checked_div(count).unwrap_or(0) as i64)
}

/// The mean, or zero if there are no values.
pub fn mean_f64(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut total = 0.0;
    let mut count = 0.0;
    for value in values {
        total += value;
        count += 1.0;
    }
    total / f64::max(count, 1.0)
}

/// `part / whole`. A whole of no length counts as one nanosecond.
pub fn ratio(part: Nanos, whole: Nanos) -> f64 {
    part.0 as f64 / whole.0.max(1) as f64
}

/// `whole * fraction`, rounded towards zero.
pub fn share(whole: Nanos, fraction: f64) -> Nanos {
    Nanos((whole.0 as f64 * fraction) as i64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_median_of_floats_falls_between_two_values() {
        assert_eq!(median([4, 1, 3, 2]), Some(2));
        assert_eq!(quantile(0..20, 9, 10), Some(17));
        assert_eq!(median::<i32>([]), None);
        assert_eq!([median_f64([4.0, 1.0, 3.0, 2.0]), median_f64([5.0, 1.0, 2.0]), median_f64([])], [2.5, 2.0, 0.0]);
    }
}
