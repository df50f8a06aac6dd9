/// Whether the whole name fits a pattern in which `*` stands for any text. Kernels' names are full of brackets, so
/// nothing else is special.
pub fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == name && !name.is_empty() };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inside = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
    inside.and_then(|inside| middle.split('*').try_fold(inside, |rest, part| Some(rest.split_once(part)?.1))).is_some()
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
