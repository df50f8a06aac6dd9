//! The patterns by which users and tables name kernels and operators.

/// Whether the whole name fits a pattern in which `*` stands for any text. Kernels' names are full of brackets, so
/// nothing else is special.
pub fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == name && !name.is_empty() };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let Some(mut inside) = name.strip_prefix(first).and_then(|name| name.strip_suffix(last)) else { return false };
    for part in middle.split('*') {
        let Some((_, after)) = inside.split_once(part) else { return false };
        inside = after;
    }
    true
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn only_the_star_is_special() {
        for (pattern, name) in [("*gemm*", "gemm"), ("a*b*c", "a_c_b_c"), ("f<[1]>", "f<[1]>"), ("*", "x")] {
            assert!(matches(pattern, name), "{pattern}");
        }
        for (pattern, name) in [("gemm", "sgemm"), ("ab*ba", "aba"), ("*b*a*", "ab"), ("", ""), ("g?mm", "gemm")] {
            assert!(!matches(pattern, name), "{pattern}");
        }
    }
}
