//! The views of sketched jobs, read back as the page reads them.

use flate2::read::GzDecoder;
use marey_format::Trace;
use marey_format::internal::{Collective, Nanos, Recording, words};
use marey_graph::Selection;
use marey_sketch::gpu::{self, Witness};
use marey_sketch::{self as sketch, move_to_another_host, script};
use serde_json::{Value, json};

/// The overview, and the step on which it opens.
fn views(recordings: Vec<Recording>) -> (Value, Value) {
    let report = marey_views::report(&Trace::from_recordings(recordings), &Selection::default()).unwrap();
    let unpack = |packed: &[u8]| serde_json::from_reader(GzDecoder::new(packed)).unwrap();
    (unpack(&report.overview), unpack(&report.steps[0].1))
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn number(value: &Value) -> i64 {
    value.as_i64().unwrap_or(0)
}

fn millis(step: &Value, ticks: i64) -> i64 {
    ((ticks * number(&step["tick_ns"])) as f64 / 1e6).round() as i64
}

/// Each cell as its band, its kind and its times in milliseconds.
fn row_in_words(step: &Value, row: usize) -> String {
    let words = list(&step["rows"][row]["cells"]).iter().map(|cell| {
        let (band, start) = (number(&cell["band"]), number(&cell["start"]));
        let [from, to] = [start, start + number(&cell["length"])].map(|ticks| millis(step, ticks));
        let wait = cell.get("wait").map(|wait| format!(" ({} for {})", millis(step, number(wait)), cell["last"]));
        let kind = step["bands"][band as usize]["kind"].as_str().unwrap();
        format!(
            "{band} {kind} {from}-{to}{}{}",
            wait.unwrap_or_default(),
            if cell["outlier"] == true { "!" } else { "" }
        )
    });
    words.collect::<Vec<_>>().join(", ")
}

#[test]
fn bands_join_ranks_on_one_clock_and_the_ghost_is_the_fixed_job() {
    let mut job = sketch::record(2, 9, true, |rank, _| format!("load {}, work 20, all_reduce 4", 1 + 30 * rank));
    move_to_another_host(&mut job[1], Nanos::from_millis(700));
    let (overview, step) = views(job);
    assert_eq!(row_in_words(&step, 0), "0 data_loading 0-1, 1 compute 1-21, 2 transfer 21-55 (30 for 1)");
    assert_eq!(row_in_words(&step, 1), "0 data_loading 0-31!, 1 compute 31-51, 2 transfer 51-55 (0 for 1)");
    assert_eq!([&step["rows"][0]["late"], &step["rows"][1]["late"]], [false, true]);
    assert_eq!(millis(&step, number(&step["ghosts"][0]["end"])), 25);
    let kinds = json!({"compute": 20_000_000, "data_loading": 1_000_000, "transfer": 4_000_000, "waiting": 30_000_000});
    assert_eq!(overview["average_steps"][0][0], json!({"rank": 0, "kinds": kinds, "work_while_waiting_ns": 0}));
    assert!(list(&overview["analysis"]["findings"][0]["steps"]).contains(&overview["card_steps"][0]));
    assert_eq!([&step["evidence"][0]["rows"], &step["evidence"][0]["bands"]], [&json!([1]), &json!([0])]);
}

#[test]
fn messages_cross_stages_and_work_does_not() {
    let programs = ["work 10, send 1, recv 1", "recv 0, work 20, send 0"];
    let (overview, step) = views(sketch::record(2, 6, true, |rank, _| programs[rank].to_owned()));
    let bands_of = |row: usize| list(&step["rows"][row]["cells"]).iter().map(|cell| number(&cell["band"]));
    assert!(bands_of(0).all(|band| bands_of(1).all(|other| other != band)));
    assert_eq!(step["messages"], json!([[[0, 1], [1, 1]], [[1, 2], [0, 2]]]));
    assert_eq!(list(&step["flow"]).len(), 2);
    assert_eq!(overview["strategies"][0]["groups"], json!(["stage 0: rank 0", "stage 1: rank 1"]));
}

#[test]
fn many_ranks_fold_and_an_outlier_survives() {
    let program = |rank, step| {
        let (pace, odd) = (if rank == 41 { 2 } else { 1 }, if rank == 7 { 0.5 } else { 0.1 });
        let once = if (rank, step) == (20, 333) { 40 } else { 0 };
        format!("kernels 1 {odd}, kernels 9 {pace}, kernels 1 {once}.1, all_reduce 2, wait, sync")
    };
    let (overview, _) = views(gpu::record(64, 340, Witness::Full, program));
    let heat = &overview["heat_maps"][0];
    assert!(list(&heat["rows"]).len() < 20 && list(&heat["columns"]).len() < 340);
    let worst = list(&heat["blame"]).iter().flat_map(list).max_by_key(|cell| number(&cell[0])).unwrap();
    assert_eq!([&worst[1], &worst[2], &overview["first_step"]], [20, 333, 333]);

    let (overview, step) = views(gpu::record(64, 6, Witness::Full, program));
    let rows = list(&step["rows"]);
    assert_eq!(rows.iter().map(|row| list(&row["ranks"]).len()).sum::<usize>(), 64);
    assert!(rows.len() <= 8 && rows.iter().any(|row| row["ranks"] == json!([41]) && row["late"] == true));
    let odd = &rows.iter().find(|row| list(&row["ranks"]).contains(&json!(7))).unwrap()["cells"][0];
    assert_eq!((&odd["outlier"], &odd["envelope"]["longest_rank"]), (&json!(true), &json!(7)));
    let may_merge = |band: usize| step["bands"][band].get("gap").is_some();
    assert_eq!([may_merge(1), may_merge(2)], [false, true]);
    assert!(list(&overview["left_out"]).iter().any(|line| line.as_str().unwrap().contains("folds ranks")));
}

#[test]
fn a_strategy_is_named_only_where_the_trace_tells() {
    let strategy = |witness, program: &str| {
        let (overview, _) = views(gpu::record(4, 2, witness, |_, _| format!("{program}, ").repeat(8) + "wait, sync"));
        let found = &overview["strategies"][0];
        format!("{}: {}", found["name"].as_str().unwrap(), found["groups"])
    };
    let blocking = "kernels 2 1, pair_reduce 1";
    assert_eq!(strategy(Witness::Full, blocking), r#"tensor parallel: ["ranks 0 and 1","ranks 2 and 3"]"#);
    assert_eq!(strategy(Witness::Full, "kernels 4 1, all_reduce 3"), r#"data parallel: ["ranks 0-3"]"#);
    assert!(strategy(Witness::Light, blocking).starts_with("data or tensor parallel"));
}

#[test]
fn exchanges_there_and_back_are_expert_parallelism() {
    let mut job = gpu::record(4, 2, Witness::Full, |_, _| "kernels 2 1, pair_reduce 1, ".repeat(2) + "sync");
    for recording in &mut job {
        sketch::change_rows(&mut recording.tables.collectives, |row| Collective { op: words::ALL_TO_ALL, ..row });
    }
    let found: Vec<_> = list(&views(job).0["strategies"]).iter().map(|it| json!([it["name"], it["groups"]])).collect();
    assert_eq!(found, [json!(["expert parallel", ["ranks 0 and 1", "ranks 2 and 3"]])]);
}

#[test]
fn in_any_job_time_adds_up_and_the_flow_holds_each_operation_once() {
    fn leaves(nodes: &[Value], mut next: i64) -> i64 {
        for node in nodes {
            assert_eq!(number(&node["leaves"]["start"]), next);
            let end = number(&node["leaves"]["end"]);
            node.get("children").into_iter().for_each(|children| assert_eq!(leaves(list(children), next), end));
            next = end;
        }
        next
    }
    for job in (0..40).flat_map(|seed| [sketch::random_job(seed), gpu::random_job(seed)]) {
        let (overview, step) = views(job);
        let steady: Vec<_> = list(&overview["steps"]).iter().filter(|it| it["steady"] == true).collect();
        let mean = steady.iter().map(|it| number(&it["duration_ns"])).sum::<i64>() / steady.len() as i64;
        for row in list(&overview["average_steps"][0]) {
            assert!((row["kinds"].as_object().unwrap().values().map(number).sum::<i64>() - mean).abs() < 10);
        }
        let lanes = list(&step["flow"]);
        let cells = |lane: &Value| {
            list(&list(&step["rows"]).iter().find(|row| row["ranks"][0] == lane["rank"]).unwrap()["cells"]).len() as i64
        };
        let on_hosts = list(&step["leaves"]).iter().filter(|leaf| leaf.is_object()).count() as i64;
        assert_eq!(
            lanes.iter().fold(0, |next, lane| leaves(list(&lane["nodes"]), next)),
            lanes.iter().map(cells).sum::<i64>() + on_hosts
        );
        assert_eq!(list(&step["path"]["legs"]).last().unwrap()["end"], step["end"]);
    }
}

#[test]
fn in_any_job_waiting_has_one_value_in_the_terminal_the_charts_and_the_graph() {
    for job in (0..20).flat_map(|seed| [sketch::random_job(seed), gpu::random_job(seed)]) {
        let (overview, step) = views(job);
        let in_terminal = list(&overview["analysis"]["ranks"]);
        for row in list(&overview["average_steps"][0]) {
            let own = in_terminal.iter().find(|rank| rank["rank"] == row["rank"]).unwrap();
            assert_eq!(number(&row["kinds"]["waiting"]), number(&own["wait_ns"]));
        }
        let in_heat_map: Vec<_> = list(&overview["heat_maps"][0]["waiting"]).iter().flat_map(list).collect();
        for row in list(&step["rows"]) {
            assert!(in_heat_map.contains(&&json!([row["wait_ns"], row["ranks"][0], step["step"]])));
            let waits: Vec<_> = list(&row["cells"]).iter().filter_map(|cell| cell["wait"].as_i64()).collect();
            let missing = number(&row["wait_ns"]) - waits.iter().sum::<i64>() * number(&step["tick_ns"]);
            assert!(missing.abs() <= waits.len() as i64 * number(&step["tick_ns"]), "{missing} ns");
        }
    }
}

#[test]
fn a_collective_is_waiting_only_once_it_holds_the_rank_up() {
    let (_, step) =
        views(sketch::record(2, 6, true, |rank, _| format!("load {}, launch 2, work 8, wait", 1 + 48 * rank)));
    let call = list(&step["rows"][0]["cells"]).last().unwrap();
    // Rank 0 also begins 6 ms ahead, since rank 1 works on after the transfer.
    assert_eq!(["pending", "wait_offset", "wait"].map(|key| millis(&step, number(&call[key]))), [54, 8, 46]);
}

#[test]
fn a_wait_leads_to_the_rank_with_which_it_began() {
    let programs = ["work 50, send 1, recv 1", "recv 0, work 5, send 2, recv 2, send 0", "recv 1, work 5, send 1"];
    let (_, step) = views(sketch::record(3, 6, true, |rank, _| programs[rank].to_owned()));
    let longest_wait = |row: usize| {
        let call = list(&step["rows"][row]["cells"]).iter().max_by_key(|cell| number(&cell["wait"])).unwrap();
        json!([call["last"], call["origin"]])
    };
    assert_eq!([longest_wait(1), longest_wait(2)], [json!([0, null]), json!([1, 0])]);
}

#[test]
fn an_extra_operation_on_one_rank_does_not_shift_the_others() {
    let rank = |number: i32, logs: bool| {
        let mut job = script::record(3, |job| {
            for operator in ["aten::item", "aten::mm", "aten::relu", "aten::item"].into_iter().skip(usize::from(!logs))
            {
                job.operator(operator, "kernel", 1.0);
            }
            job.sync();
        });
        sketch::renumber(&mut job, &[number]);
        job.remove(0)
    };
    let (_, step) = views(vec![rank(0, true), rank(1, false), rank(2, true)]);
    let bands = |row: usize| list(&step["rows"][row]["cells"]).iter().map(|it| number(&it["band"])).collect::<Vec<_>>();
    assert_eq!([bands(0), bands(1), bands(2)], [vec![0, 1, 2, 3], vec![1, 2, 3], vec![0, 1, 2, 3]]);
}

fn labels(nodes: &Value) -> Vec<&str> {
    list(nodes).iter().map(|node| node["label"].as_str().unwrap()).collect()
}

#[test]
fn an_idle_gpu_is_explained_by_its_gaps_its_stacks_its_flow_and_its_card() {
    let (overview, step) = views(script::record(6, |job| {
        job.span(words::PYTHON, "train.py(1): train", |job| {
            job.call(words::DATA_LOADING, "next batch", 20.0);
            job.call(words::PYTHON, "images.py(7): normalize", 60.0);
            job.operator("aten::mm", "gemm", 20.0);
            job.sync();
        });
    }));
    let row = &step["rows"][0];
    assert_eq!((millis(&step, number(&row["gaps"][0][1])), &row["gaps"][0][2]), (80, &json!("host")));
    let text = |index: &Value| step["texts"][number(index) as usize].as_str().unwrap();
    let calls =
        list(&row["python"]).iter().map(|call| (number(&call[0]), text(&call[1]), millis(&step, number(&call[3]))));
    assert_eq!(calls.collect::<Vec<_>>(), [(0, "train (train.py:1)", 100), (1, "normalize (images.py:7)", 60)]);
    assert_eq!(labels(&step["flow"][0]["nodes"]), ["data loading", "normalize", "aten::mm"]);
    let normalize = &overview["flames"][0]["nodes"][0]["children"][0];
    assert_eq!(normalize["time_ns"], overview["analysis"]["bottlenecks"][0]["where"][0]["duration_ns"]);
    let words: Vec<_> = list(&step["evidence"]).iter().filter_map(|evidence| evidence["words"].as_str()).collect();
    assert_eq!(words, ["the calls of normalize", "the host's waits for its GPU", "data loading"]);
}

#[test]
fn a_late_hosts_node_in_the_flow_has_its_time_beyond_its_peers() {
    let program = |rank, _| format!("load {}, kernels 4 1, all_reduce 2, wait, sync", if rank == 2 { 31 } else { 1 });
    let (_, step) = views(gpu::record(3, 6, Witness::Full, program));
    let loading = &step["flow"][0]["nodes"][0];
    assert_eq!((&step["flow"][0]["rank"], &loading["label"]), (&json!(2), &json!("data loading")));
    assert_eq!(["host", "excess"].map(|key| millis(&step, number(&loading[key]))), [31, 30]);
}

#[test]
fn a_group_of_repeats_is_not_named_like_an_operator() {
    let (_, step) = views(script::record(2, |job| {
        for _ in 0..40 {
            job.operator("aten::matmul", "gemm", 1.0);
            job.operator("aten::gelu", "gelu", 0.2);
        }
        job.sync();
    }));
    let repeat = &step["flow"][0]["nodes"][0];
    assert_eq!((&repeat["repeats"], &repeat["label"]), (&json!(40), &json!("[aten::matmul, aten::gelu]")));
    assert_eq!(labels(&repeat["children"])[..2], ["repeats 1 to 4", "repeats 5 to 8"]);
    assert_eq!(labels(&repeat["children"][1]["children"]), ["repeat 5", "repeat 6", "repeat 7", "repeat 8"]);
}

#[test]
fn absurd_values_give_a_report_or_an_error() {
    let reports = (0..300).map(|seed| marey_views::report(&sketch::damage::damaged_job(seed), &Selection::default()));
    assert!(reports.flatten().filter(|report| !report.steps.is_empty()).count() > 250);
}
