//! Nouns with their numbers, in the singular or the plural.

/// A list shows this many runs of consecutive numbers, and counts the rest.
const RUNS_SHOWN: usize = 5;

/// Such as `rank 3` or `steps 1-20, 30 and 40`. The numbers must rise.
pub fn numbered<T: Copy + Into<i64>>(noun: &str, numbers: &[T]) -> String {
    let numbers: Vec<i64> = numbers.iter().map(|&number| number.into()).collect();
    let mut items = runs_in_words(&numbers);
    let last = items.pop().unwrap_or_default();
    if numbers.len() == 1 {
        format!("{noun} {last}")
    } else if items.is_empty() {
        format!("{noun}s {last}")
    } else {
        format!("{noun}s {} and {last}", items.join(", "))
    }
}

/// Such as `1 step` or `20 steps`. One time is `once`.
pub fn count(count: usize, noun: &str) -> String {
    match (count, noun) {
        (1, "time") => "once".to_owned(),
        (1, _) => format!("1 {noun}"),
        _ => format!("{count} {noun}s"),
    }
}

/// Such as `1-20`, `30`, `31` and `4 more`.
fn runs_in_words(numbers: &[i64]) -> Vec<String> {
    let mut items = Vec::new();
    let mut left_out = numbers.len();
    for run in numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).take(RUNS_SHOWN) {
        match run {
            [first, _, .., last] => items.push(format!("{first}-{last}")),
            _ => items.extend(run.iter().map(i64::to_string)),
        }
        left_out -= run.len();
    }
    if left_out > 0 {
        items.push(format!("{left_out} more"));
    }
    items
}
