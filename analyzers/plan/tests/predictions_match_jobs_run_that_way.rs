//! Each prediction is held against a sketched job that was run the other way.

use marey_format::Trace;
use marey_format::internal::{Collective, Device, Recording, Span, Step};
use marey_graph::Selection;
use marey_plan::{ElasticRequest, PredictRequest};
use marey_sketch::gpu::Witness;
use marey_sketch::{self as sketch, change_rows};
use serde_json::{Value, json};

const STEPS: i64 = 8;

fn sized(mut recordings: Vec<Recording>, batch_sizes: &[i64], bytes: i64) -> Vec<Recording> {
    for (recording, &size) in recordings.iter_mut().zip(batch_sizes.iter().cycle()) {
        recording.process.batch_size = Some(size);
        change_rows(&mut recording.tables.collectives, |row| Collective { bytes: Some(bytes), ..row });
    }
    recordings
}

fn on_cpus(programs: &[String], batch_sizes: &[i64]) -> Trace {
    Trace::from_recordings(sized(
        sketch::record(programs.len(), STEPS, true, |rank, _| programs[rank].clone()),
        batch_sizes,
        10_000_000,
    ))
}

/// 2 GiB rest, and each sample needs 1 GiB of the 40 that an A100 has.
fn on_gpus(ranks: usize, witness: Witness, batch_size: i64, program: &str) -> Trace {
    let mut recordings =
        sized(sketch::gpu::record(ranks, STEPS, witness, |_, _| program.to_owned()), &[batch_size], 100_000_000);
    for recording in &mut recordings {
        let name = Some("NVIDIA A100-SXM4-40GB".to_owned());
        recording.process.devices = vec![Device { name, memory_bytes: Some(40 << 30), ..Device::default() }];
        let (memory_allocated_bytes, memory_peak_bytes) = (Some(2 << 30), Some((2 + batch_size) << 30));
        change_rows(&mut recording.tables.steps, |row| Step { memory_allocated_bytes, memory_peak_bytes, ..row });
    }
    Trace::from_recordings(recordings)
}

fn answer(result: Result<impl serde::Serialize, marey_plan::Error>) -> Value {
    result.map_or_else(|error| json!({"refused": error.to_string()}), |found| json!(found))
}

fn predict(traces: &[&Trace], config: Value) -> Value {
    let request =
        PredictRequest { configs: vec![serde_json::from_value(config).unwrap()], ..PredictRequest::default() };
    answer(marey_plan::predict(traces, &Selection::default(), &request))
}

fn elastic(traces: &[&Trace], request: Value) -> Value {
    answer(marey_plan::elastic(
        traces,
        &Selection::default(),
        &serde_json::from_value::<ElasticRequest>(request).unwrap(),
    ))
}

fn millis(found: &Value, key: &str) -> f64 {
    found[key].as_f64().unwrap_or_else(|| panic!("no {key} in {found}")) / 1e6
}

#[track_caller]
fn takes(found: &Value, expected_ms: f64) {
    let step = millis(found, "predicted_step_ns");
    assert!((step / expected_ms - 1.0).abs() < 0.015, "{step} is not {expected_ms}: {found}");
}

#[track_caller]
fn takes_as_long_as(found: &Value, real: &Trace) {
    takes(found, millis(&predict(&[real], json!({})), "measured_step_ns"));
}

#[track_caller]
fn says(found: &Value, key: &str, words: &str) {
    assert!(found[key].to_string().contains(words), "{key} lacks {words:?}: {found}");
}

#[test]
fn two_batch_sizes_tell_what_grows_from_what_does_not() {
    let job = |size: i64| {
        on_cpus(&vec![format!("load {}, work {}, gc 3, all_reduce 10", size / 8, 6 + size / 2); 2], &[size])
    };
    let (small, large) = (job(16), job(32));
    for size in [8, 24, 128] {
        takes_as_long_as(&predict(&[&small, &large], json!({"batch_size": size})), &job(size));
    }
    let from_one = predict(&[&large], json!({"batch_size": 128}));
    says(&from_one, "warnings", "one recorded size");
    assert!(millis(&from_one, "low_step_ns") < 99.0 && millis(&from_one, "predicted_step_ns") > 110.0);
}

#[test]
fn work_that_did_not_grow_is_not_taken_to_stay_flat() {
    let [small, large] = [8, 16].map(|size| on_cpus(&vec!["work 20, all_reduce 1".to_owned(); 2], &[size]));
    let found = predict(&[&small, &large], json!({"batch_size": 160}));
    takes(&found, 201.0);
    says(&found, "warnings", "none at which the work differs");
    assert_eq!(elastic(&[&small, &large], json!({"global_batch": 320}))["batch_sizes"], json!([160, 160]));
}

#[test]
fn restating_the_measured_link_changes_nothing() {
    let trace = on_cpus(&vec!["work 9, all_reduce 2, work 9, all_reduce 2, work 9, all_reduce 11".to_owned(); 2], &[8]);
    let measured = &predict(&[&trace], json!({}))["links"][0];
    takes_as_long_as(&predict(&[&trace], json!({"latency_ns": measured["latency_ns"]})), &trace);
}

#[test]
fn overlapped_transfers_take_turns_on_a_slower_link() {
    let trace = on_cpus(&vec!["work 30, launch 10, work 30, launch 10, wait, work 5".to_owned(); 2], &[8]);
    let found = predict(&[&trace], json!({"bandwidth_bytes_per_second": 1e8 / 0.94, "latency_ns": 0}));
    takes(&found, 30.0 + 200.0 + 5.0);
    assert_eq!(
        ["compute_ns", "exposed_communication_ns", "idle_ns"].map(|key| millis(&found, key).round()),
        [65.0, 170.0, 0.0]
    );
}

#[test]
fn each_strategy_has_its_own_hops_and_bytes() {
    let trace = on_cpus(&vec!["work 50, all_reduce 10".to_owned(); 2], &[8]);
    for (strategy, transfer_ms) in [("ring", 30.0 + 18.75), ("tree", 8.0 + 20.0), ("parameter_server", 2.0 + 300.0)] {
        let link = 1e9 / 0.94;
        let asked = json!({"world_size": 16, "nodes": 16, "bandwidth_bytes_per_second": link, "latency_ns": 1_000_000, "strategy": strategy});
        takes(&predict(&[&trace], asked), 50.0 + transfer_ms);
    }
    takes(&predict(&[&trace], json!({"world_size": 1})), 50.0);
}

#[test]
fn a_link_that_was_never_used_must_be_given() {
    let trace = on_gpus(4, Witness::Full, 8, "kernels 10 2, all_reduce 3, wait, kernels 1 1, sync");
    takes(&predict(&[&trace], json!({"world_size": 8})), 21.0 + 3.5);
    says(&predict(&[&trace], json!({"world_size": 16})), "refused", "between nodes is; give its rate");
    let found =
        predict(&[&trace], json!({"world_size": 16, "bandwidth_bytes_per_second": 1e10 / 0.94, "latency_ns": 0}));
    takes(&found, 21.0 + 18.75);
    assert_eq!(found["nodes"], 2);
}

#[test]
fn a_faster_gpu_leaves_the_host_as_it_is() {
    let job = |python: i64| on_gpus(1, Witness::Full, 8, &format!("python {python}, kernels 10 2"));
    let (busy, starved) = (predict(&[&job(1)], json!({"gpu": "H100"})), predict(&[&job(15)], json!({"gpu": "H100"})));
    let speedup = millis(&busy, "measured_step_ns") / millis(&busy, "predicted_step_ns");
    assert!((2.15..3.43).contains(&speedup), "between the ratios of bandwidth and of arithmetic, not {speedup}");
    takes(&starved, 15.1);
    assert_eq!([&busy["is_host_bound"], &starved["is_host_bound"]], [false, true]);
    takes_as_long_as(&predict(&[&job(1)], json!({"gpu": "A100 40GB"})), &job(1));
    says(&predict(&[&job(1)], json!({"gpu": "Z9"})), "refused", "not in the table");
}

#[test]
fn merged_kernels_move_like_those_of_the_full_steps() {
    let moved = |witness| predict(&[&on_gpus(1, witness, 8, "kernels 10 2, sync")], json!({"gpu": "V100"}));
    takes(&moved(Witness::Light), millis(&moved(Witness::Full), "predicted_step_ns"));
}

#[test]
fn memory_grows_with_the_batch_until_it_does_not_fit() {
    let trace = on_gpus(1, Witness::Full, 8, "kernels 10 2, sync");
    let (fits, too_large) =
        (predict(&[&trace], json!({"batch_size": 32})), predict(&[&trace], json!({"batch_size": 64})));
    assert_eq!((&fits["peak_memory_bytes"], &fits["fits"]), (&json!(34_i64 << 30), &json!(true)));
    assert_eq!(
        predict(&[&trace], json!({"batch_size": 4}))["peak_memory_bytes"],
        7_i64 << 30,
        "gradients do not shrink"
    );
    says(&too_large, "warnings", "will probably not fit");
    assert_eq!(predict(&[&trace], json!({"batch_size": 64, "gpu": "H100"}))["fits"], true);
}

#[test]
fn more_microbatches_shrink_the_bubble() {
    let job = |count: usize| {
        let stage = |at: usize| {
            let (take, give) = (|from: usize| format!("recv {from}, "), |to: usize| format!(", send {to}"));
            let forward = format!(
                "{}work {}{}",
                if at > 0 { take(at - 1) } else { String::new() },
                960 / count,
                if at < 3 { give(at + 1) } else { String::new() }
            );
            let backward = format!(
                "{}work {}{}",
                if at < 3 { take(at + 1) } else { String::new() },
                1920 / count,
                if at > 0 { give(at - 1) } else { String::new() }
            );
            [vec![forward; count], vec![backward; count]].concat().join(", ")
        };
        on_cpus(&(0..4).map(stage).collect::<Vec<_>>(), &[96])
    };
    for count in [2, 16] {
        takes_as_long_as(&predict(&[&job(6)], json!({"microbatches": count})), &job(count));
    }
    says(&predict(&[&job(6)], json!({"world_size": 6})), "refused", "multiple");
    says(&predict(&[&on_cpus(&["work 5".to_owned()], &[8])], json!({"microbatches": 2})), "refused", "no pipeline");
}

#[test]
fn the_planned_split_runs_as_predicted() {
    let job = |sizes: [i64; 3]| {
        let program = |(size, pace): (&i64, i64)| format!("work {}, all_reduce 5", 4 + size * pace);
        on_cpus(&sizes.iter().zip([1, 2, 4]).map(program).collect::<Vec<_>>(), &sizes)
    };
    let plan = elastic(&[&job([8; 3]), &job([16; 3])], json!({"global_batch": 70}));
    assert_eq!(plan["batch_sizes"], json!([40, 20, 10]));
    takes_as_long_as(&plan, &job([40, 20, 10]));
    assert_eq!(millis(&plan, "even_step_ns").round(), 4.0 + 23.0 * 4.0 + 5.0);

    let limited =
        elastic(&[&job([8; 3]), &job([16; 3])], json!({"global_batch": 70, "max_batch_sizes": [16, 100, 100]}));
    assert_eq!((&limited["batch_sizes"], &limited["accumulation"]), (&json!([37, 22, 11]), &json!([3, 1, 1])));
}

#[test]
fn a_device_that_costs_more_than_it_does_is_left_out() {
    let job =
        |size: i64| on_cpus(&[0, 0, 80].map(|stall| format!("sleep {stall}, work {size}, all_reduce 6")), &[size]);
    let plan = elastic(&[&job(8), &job(16)], json!({"global_batch": 60}));
    assert_eq!((&plan["batch_sizes"], &plan["left_out"]), (&json!([30, 30, 0]), &json!([2])));
    takes(&plan, 30.0 + 4.5);
}

#[test]
fn memory_limits_become_accumulation() {
    let trace = on_gpus(2, Witness::Full, 8, "kernels 10 2, all_reduce 1, wait, sync");
    let plan = elastic(&[&trace], json!({"global_batch": 64, "memory_bytes": [40_i64 << 30, 12_i64 << 30]}));
    assert_eq!((&plan["batch_sizes"], &plan["accumulation"]), (&json!([32, 32]), &json!([1, 4])));
    says(&elastic(&[&trace], json!({"global_batch": 64, "memory_bytes": [1 << 30]})), "refused", "marey place");
}

#[test]
fn a_resize_pays_only_if_enough_steps_are_left() {
    let trace = on_cpus(&vec!["work 1000, all_reduce 0.001".to_owned(); 2], &[100]);
    let follow = |steps_left: i64, events: Value| {
        elastic(
            &[&trace],
            json!({"global_batch": 200, "steps_left": steps_left, "restart_ns": 60_000_000_000_i64, "schedule": events}),
        )
    };
    let event = |time_s: f64, event: &str, rank: i32| json!({"time_s": time_s, "event": event, "rank": rank, "like": 0, "origin": "here"});
    let joining = json!([event(100.5, "join", 2), event(100.5, "join", 3)]);
    for (steps_left, pays, finish_s, gain_s) in [(200, false, 200.0, -10.0), (1100, true, 660.0, 440.0)] {
        let found = follow(steps_left, joining.clone());
        assert_eq!(found["resizes"][0]["pays"], pays);
        assert!((millis(&found, "finish_ns") / 1e3 - finish_s).abs() < 1.0, "{found}");
        assert!((millis(&found["resizes"][0], "gain_ns") / 1e3 - gain_s).abs() < 1.0, "{found}");
    }
    let replaced = follow(1000, json!([event(100.0, "leave", 0), event(100.0, "join", 0)]));
    assert_eq!((&replaced["resizes"][0]["pays"], &replaced["resizes"][0]["leaving"]), (&json!(true), &json!([0])));
    // One that leaves soon is not worth the restart that it would force.
    assert_eq!(follow(100, json!([event(20.0, "leave", 1)]))["periods"][0]["batch_sizes"], json!([200]));
    says(&follow(100, json!([event(20.0, "leave", 1), event(30.0, "leave", 0)])), "refused", "cannot finish");
    says(&follow(100, json!([event(20.0, "leave", 7)])), "refused", "here: rank 7 leaves, and is not there");
}

#[test]
fn one_bucket_gives_the_backward_pass_back_what_gloos_threads_took() {
    let in_one_bucket = |beside_a_bucket: &str| {
        let program = format!("heavy 1, launch 20, {beside_a_bucket} 10, heavy 1, launch 20, wait");
        let mut recordings = sized(sketch::record(2, STEPS, true, |_, _| program.clone()), &[8], 10_000_000);
        for Recording { tables, .. } in &mut recordings {
            let [gradient, node, shapes] =
                ["torch::autograd::AccumulateGrad", "MmBackward0", "[[3000]]"].map(|text| tables.names.intern(text));
            change_rows(&mut tables.spans, |row| match row.input_elements {
                Some(3000) => Span { name: gradient, shapes: Some(shapes), ..row },
                _ => Span { name: node, ..row },
            });
        }
        let asked = json!({"bucket_bytes": 1 << 30, "bandwidth_bytes_per_second": 1e12, "latency_ns": 0});
        predict(&[&Trace::from_recordings(recordings)], asked)
    };
    takes(&in_one_bucket("work"), 12.0);
    takes(&in_one_bucket("contended"), 12.0);
}
