//! Finding a GPU by its name, among a user's own rows and the built-in ones.

use std::collections::BTreeSet;

use crate::built_in::built_in_gpus;
use crate::gpu::Gpu;

/// The row that fits `name` best. `memory_bytes`, if a driver stated it, tells the forms of one model apart.
///
/// Of rows that fit equally well the first is taken, and the user's own come before the built-in ones.
pub fn find_gpu(name: &str, memory_bytes: Option<i64>, users_own: &[Gpu]) -> Result<Gpu, Error> {
    let asked = words(name);
    let table = [users_own, &built_in_gpus()].concat();
    let mut best = None;
    let mut best_likeness = None;
    for gpu in &table {
        let likeness = likeness(gpu, &asked, memory_bytes);
        if likeness > best_likeness {
            best = Some(gpu);
            best_likeness = likeness;
        }
    }
    let Some(mut gpu) = best.cloned() else {
        let known = table.into_iter().map(|gpu| gpu.name).collect();
        return Err(Error::Unknown { name: name.to_owned(), known });
    };

    // A name may be that of a form with less memory than any row's, or of a slice of one.
    let stated_gib = asked.iter().find_map(|word| word.strip_suffix("gb")?.parse::<f64>().ok());
    if let Some(gib) = stated_gib
        && memory_bytes.is_none()
        && (1.0..0.9 * gpu.memory_gib).contains(&gib)
    {
        gpu.memory_gib = gib;
    }
    Ok(gpu)
}

/// Checks a user's own rows.
pub fn check_gpus(gpus: &[Gpu]) -> Result<(), Error> {
    let mut names = BTreeSet::new();
    for gpu in gpus {
        let origin = gpu.origin.as_deref().unwrap_or("the table of GPUs").to_owned();
        if !has_plausible_figures(gpu) {
            return Err(Error::OutOfRange { origin, name: gpu.name.clone() });
        }
        if !names.insert(words(&gpu.name)) {
            return Err(Error::ListedTwice { origin, name: gpu.name.clone() });
        }
    }
    Ok(())
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the GPU {name:?} is not in the table; describe it in a file for --gpu-table. The table has {}",
        known.join(", ")
    )]
    Unknown { name: String, known: Vec<String> },
    #[error("{origin}: the figures of {name} must be from 0.001 to 10,000,000; leave a precision that it lacks empty")]
    OutOfRange { origin: String, name: String },
    #[error("{origin}: {name} is listed twice; give each form a name of its own")]
    ListedTwice { origin: String, name: String },
}

fn has_plausible_figures(gpu: &Gpu) -> bool {
    let required = [gpu.memory_gib, gpu.bandwidth_gb_per_second, gpu.fp32_tflops];
    let optional = [gpu.tf32_tflops, gpu.fp16_tflops, gpu.fp8_tflops].into_iter().flatten();
    optional.chain(required).all(|figure| (1e-3..=1e7).contains(&figure))
}

/// How well a row fits a name. Each field counts for more than all those below it.
#[derive(PartialEq, PartialOrd)]
struct Likeness {
    has_same_name: bool,
    has_same_memory: bool,
    shared_words: usize,
}

/// `None` if the row is of another model.
fn likeness(gpu: &Gpu, asked: &[String], memory_bytes: Option<i64>) -> Option<Likeness> {
    let known = words(&gpu.name);
    let has_digit = |word: &&String| word.contains(|c: char| c.is_ascii_digit());
    let model = known.iter().find(has_digit).or(known.first())?;
    if !asked.contains(model) {
        return None;
    }
    Some(Likeness {
        has_same_name: known == asked,
        has_same_memory: memory_bytes.is_some_and(|bytes| (bytes as f64 / gpu.memory_bytes() - 1.0).abs() < 0.1),
        shared_words: known.iter().filter(|word| asked.contains(word)).count(),
    })
}

/// The words that tell GPUs apart: `NVIDIA A100-SXM4-40GB` is `a100`, `sxm` and `40gb`.
fn words(name: &str) -> Vec<String> {
    const BRANDS: [&str; 5] = ["nvidia", "tesla", "geforce", "amd", "instinct"];
    let name = name.to_lowercase().replace(" gb", "gb") + " ";
    let name = name.replace("40g ", "40gb ").replace("16g ", "16gb ");
    let mut words = Vec::new();
    for word in name.split(|c: char| !c.is_alphanumeric()) {
        if word.is_empty() || BRANDS.contains(&word) {
            continue;
        }
        let plain = match word.strip_prefix("rtx") {
            Some(number) if !number.is_empty() => number,
            _ if word.starts_with("sxm") => "sxm",
            _ => word,
        };
        words.push(plain.to_owned());
    }
    words
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_driver_s_name_finds_its_row() {
        for (name, gib, row) in [
            ("NVIDIA H100 80GB HBM3", Some(79), "H100 SXM"),
            ("NVIDIA H100 PCIe", Some(79), "H100 PCIe"),
            ("h100", None, "H100 SXM"),
            ("NVIDIA A100-PG509-200", Some(39), "A100 SXM 40GB"),
            ("NVIDIA A100 80GB PCIe", None, "A100 PCIe 80GB"),
            ("Tesla V100-SXM2-16GB", None, "V100 SXM 16GB"),
            ("A100-40G", None, "A100 SXM 40GB"),
            ("rtx4090", None, "RTX 4090"),
            ("NVIDIA L40S", None, "L40S"),
        ] {
            assert_eq!(super::find_gpu(name, gib.map(|gib: i64| gib << 30), &[]).unwrap().name, row);
        }
        assert_eq!(super::find_gpu("Tesla P100-PCIE-12GB", None, &[]).unwrap().memory_gib, 12.0);
        assert!(super::find_gpu("NVIDIA A10G", None, &[]).is_err());
    }
}
