//! Raw buffers from an H200 with NCCL 2.28.9 and, unless named otherwise, CUPTI 13.0, taped by the scenarios of
//! `tests/gpu`. In `eager-no-calls`, CUPTI's API records were off. In `nccl-graph`, only those of waits, graphs and
//! NCCL's launches were on.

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

fn replay_cleanly(name: &str) -> Tables {
    let (tables, warnings) = replay(name);
    assert_eq!(warnings, [""; 0], "{name}");
    tables
}

#[test]
fn a_stream_waits_for_the_event_recorded_after_the_copy() {
    for name in ["streams-12.8", "streams-13.0"] {
        let tables = replay_cleanly(name);
        let waits: Vec<_> = tables.syncs.rows().filter(|row| row.kind == words::STREAM_WAIT).collect();
        let (copies, negations) = (named(&tables, "Memcpy HtoD (Pinned -> Device)"), named(&tables, "neg_kernel"));
        assert_eq!([waits.len(), copies.len(), negations.len()], [3; 3]);
        for ((wait, copy), negation) in waits.iter().zip(copies).zip(negations) {
            assert_eq!((copy.bytes, text(&tables, negation.operator)), (Some(4 << 20), "aten::neg_"));
            assert_eq!((wait.step, wait.stream, wait.awaited_stream), (copy.step, negation.stream, copy.stream));
            assert!(copy.correlation < wait.awaited_correlation && wait.awaited_correlation < wait.correlation);
        }
        assert_eq!(tables.spans.rows().filter(|row| &tables.names[row.name] == "produce").count(), 3);
    }
}

#[test]
fn each_collective_has_its_kernel_and_the_plugins_word() {
    let tables = replay_cleanly("nccl");
    let mut rows: Vec<_> = tables.collectives.rows().collect();
    rows.sort_by_key(|row| row.launch_id);
    assert_eq!(
        rows.iter().map(|row| &tables.names[row.op]).collect::<Vec<_>>(),
        ["all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all", "send", "recv", "barrier"]
    );
    let kernels = named(&tables, "ncclDevKernel");
    for (row, kernel) in rows.iter().zip([0, 1, 2, 3, 4, 5, 5, 6].map(|index| kernels[index])) {
        assert_eq!(
            (row.start_ns, row.duration_ns, row.source),
            (kernel.start_ns, kernel.duration_ns, Some(words::NCCL))
        );
    }
    assert_eq!([rows[0].algorithm, rows[0].protocol].map(|name| text(&tables, name)), ["RING", "LL"]);
}

#[test]
fn each_replay_has_collectives_of_its_own() {
    let (tables, warnings) = replay("nccl-graph");
    // The tape lacks the events that place a plan reported from a callback thread, as before NCCL 2.28.
    assert!(matches!(&warnings[..], [only] if only.contains("plugin did not report")), "{warnings:?}");
    let finished = tables.collectives.rows().filter(|row| row.duration_ns.is_some());
    let mut rows: Vec<_> = finished.map(|row| [row.sequence, row.step, row.bytes].map(Option::unwrap)).collect();
    rows.sort_unstable();
    let replayed =
        (1..=6).map(|sequence| [sequence, (sequence + 1) / 2, if sequence % 2 == 1 { 4096 } else { 16_384 }]);
    assert_eq!(rows, [[0, 0, 4096]].into_iter().chain(replayed).collect::<Vec<_>>());
}

#[test]
fn a_replayed_kernel_has_the_operator_and_module_of_its_capture() {
    let tables = replay_cleanly("graph");
    let kernels = named(&tables, "GeluBackward");
    let read = kernels.iter().map(|row| (row.step.unwrap(), text(&tables, row.operator), text(&tables, row.module)));
    let expected =
        (3..6).flat_map(|step| ["Sequential.1", "Sequential.0"].map(|module| (step, "aten::gelu_backward", module)));
    assert_eq!(read.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
}

#[test]
fn a_full_step_among_light_ones_gets_its_own_kernels_though_the_host_is_far_ahead() {
    let kernels = replay_cleanly("light").kernels;
    let steps: Vec<_> = kernels.rows().filter(|row| row.kind == words::KERNEL).map(|row| row.step).collect();
    assert_eq!(steps, [Some(10); 66]);
}

#[test]
fn a_forced_flush_shows_what_did_not_finish() {
    let (tables, warnings) = replay("stuck-kernel");
    assert_eq!(
        tables.kernels.duration_ns.iter().map(|duration| duration.is_some()).collect::<Vec<_>>(),
        [true, false, false]
    );
    assert_eq!(warnings, ["kernels_or_copies_were_not_seen_to_finish"]);
}
