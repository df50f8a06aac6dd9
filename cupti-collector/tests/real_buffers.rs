//! Raw buffers from an H200 with CUPTI 13.0 and NCCL 2.28.9, taped by the scenarios of `tests/gpu`.
//!
//! In the tapes named `no-calls`, CUPTI's API records were off.

use marey_collector::internal::replay_tape;
use marey_format::internal::{Kernel, NameId, Table, Tables, words};

fn replay(name: &str) -> (Tables, Vec<String>) {
    let file = std::fs::File::open(format!("{}/tests/fixtures/{name}.jsonl.gz", env!("CARGO_MANIFEST_DIR"))).unwrap();
    replay_tape(&std::io::read_to_string(flate2::read::GzDecoder::new(file)).unwrap()).unwrap()
}

fn named(tables: &Tables, part: &str) -> Vec<Kernel> {
    tables.kernels.rows().filter(|row| tables.names[row.name].contains(part)).collect()
}

fn text(tables: &Tables, name: Option<NameId>) -> &str {
    &tables.names[name.unwrap()]
}

#[test]
fn kernels_read_as_torch_profiler_reported_them_in_the_same_process() {
    let (tables, _) = replay("eager-no-calls");
    let layer_norm =
        "void at::native::(anonymous namespace)::vectorized_layer_norm_kernel<c10::BFloat16, float, false>(int, ";
    for (name, count, launch) in [
        (layer_norm, 6, ("[8192,1,1]", "[32,4,1]", 32, 24)),
        ("nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_bias_TNT", 18, ("[2,66,1]", "[384,1,1]", 168, 213_188)),
        ("sdpa_sm90_flash_fprop_wgmma_f16_knob_7_64x128x64", 6, ("[132,1,1]", "[384,1,1]", 168, 134_144)),
    ] {
        let read = |row: &Kernel| {
            (text(&tables, row.grid), text(&tables, row.block), row.registers.unwrap(), row.shared_bytes.unwrap())
        };
        assert_eq!(named(&tables, name).iter().map(read).collect::<Vec<_>>(), vec![launch; count], "{name}");
    }
}

#[test]
fn work_whose_calls_are_missing_comes_with_a_warning() {
    let (_, warnings) = replay("eager-no-calls");
    assert!(warnings.iter().any(|warning| warning.contains("wrong step")), "{warnings:?}");
}

#[test]
fn copies_and_nvtx_ranges_are_decoded() {
    let (tables, _) = replay("streams-no-calls");
    let copies = named(&tables, "Memcpy HtoD (Pinned -> Device)");
    assert_eq!(copies.iter().map(|row| (row.kind, row.bytes)).collect::<Vec<_>>(), [(words::MEMCPY, Some(4 << 20)); 3]);
    for (spin, copy) in named(&tables, "spin_kernel").iter().zip(&copies) {
        assert_eq!(spin.stream, copy.stream);
        assert!(spin.start_ns.unwrap() + spin.duration_ns.unwrap() <= copy.start_ns.unwrap());
    }
    assert_eq!(tables.spans.rows().filter(|row| &tables.names[row.name] == "produce").count(), 3);
}

#[test]
fn the_real_nccl_kernels_are_recognised() {
    let (tables, _) = replay("nccl-no-calls");
    let carried: Vec<_> =
        tables.collectives.rows().filter(|row| row.duration_ns.is_some()).map(|row| &tables.names[row.op]).collect();
    assert_eq!(
        carried,
        ["all_reduce", "all_gather", "reduce_scatter", "broadcast", "unknown", "unknown", "all_reduce"]
    );
}
