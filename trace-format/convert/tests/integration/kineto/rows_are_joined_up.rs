use expect_test::expect;
use marey_format::internal::{NameId, Table, Tables};
use serde_json::{Value, json};

use super::common::import_one;

fn host(cat: &str, name: &str, tid: impl Into<Value>, (ts, dur): (i64, i64), args: Value) -> Value {
    json!({"ph": "X", "cat": cat, "name": name, "pid": 9, "tid": tid.into(), "ts": ts, "dur": dur, "args": args})
}

fn launch(tid: i64, ts: i64, correlation: i64) -> Value {
    host("cuda_runtime", "cudaLaunchKernel", tid, (ts, 2), json!({"correlation": correlation}))
}

fn kernel(name: &str, ts: i64, args: Value) -> Value {
    json!({"ph": "X", "cat": "kernel", "name": name, "pid": 1, "tid": 7, "ts": ts, "dur": 10, "args": args})
}

fn file(ranks: &[i32], events: Vec<Value>) -> String {
    let groups = json!([{"pg_name": "tp", "ranks": ranks}]);
    json!({"distributedInfo": {"rank": ranks[0], "world_size": 64, "pg_config": groups}, "traceEvents": events})
        .to_string()
}

/// Kernels come first here, and the host runs a step ahead of them.
pub(crate) fn job() -> String {
    let comm = json!({"Collective name": "allreduce", "In msg nelems": 8, "dtype": "BFloat16", "Seq": 4,
        "Process Group Name": "dp", "Group size": 5, "Process Group Ranks": "[4, 12, ..., 36]"});
    let wait = json!({"cuda_sync_kind": "Stream Wait Event", "stream": 20, "wait_on_stream": 7, "correlation": 5,
        "wait_on_cuda_event_record_corr_id": -1});
    let memory = json!({"Device Type": 1, "Device Id": 1, "Bytes": -512, "Addr": u64::MAX, "Total Allocated": 64});
    file(
        &[4, 5],
        vec![
            kernel("gemm", 150, json!({"correlation": "1", "stream": 90, "original_stream": 8, "grid": [2, 1, 1]})),
            kernel("gemm_grad", 160, json!({"correlation": 2})),
            kernel("ncclDevKernel_Generic", 170, json!({"correlation": 3})),
            kernel("launched before the profile", 12, json!({"correlation": -4})),
            host("gpu_user_annotation", "ProfilerStep#3", 7, (150, 30), json!({})),
            host("user_annotation", "ProfilerStep#3", 9, (10, 88), json!({})),
            host("user_annotation", "ProfilerStep#4", 9, (100, 90), json!({})),
            host("user_annotation", "enumerate(DataLoader)#Iter.__next__", 9, (11, 4), json!({})),
            host("python_function", "nn.Module: Net_0", 9, (20, 20), json!({"Python id": 1, "Python parent id": null})),
            host("python_function", "nn.Module: Linear_0", 9, (20, 18), json!({"Python id": 2, "Python parent id": 1})),
            host(
                "cpu_op",
                "aten::mm",
                9,
                (22, 10),
                json!({"Sequence number": 6, "Input Dims": [[2, 3], [], [[4], [5]]]}),
            ),
            launch(9, 24, 1),
            host(
                "cpu_op",
                "autograd::engine::evaluate_function: MmBackward0",
                10,
                (50, 30),
                json!({"Sequence number": 6}),
            ),
            launch(10, 52, 2),
            host("cpu_op", "c10d::allreduce_", 10, (60, 12), json!({})),
            host("cpu_op", "record_param_comms", 10, (61, 10), comm),
            launch(10, 64, 3),
            host("cuda_sync", "Stream Wait Event", 20, (110, 1), wait),
            json!({"ph": "i", "name": "[memory]", "pid": 9, "tid": 9, "ts": 120, "args": memory}),
        ],
    )
}

fn lines<T: Table>(table: &T, line: impl Fn(T::Row) -> String) -> String {
    table.rows().map(|row| line(row).replace("Some", "").replace(['(', ')', '"'], "") + "\n").collect()
}

fn text(tables: &Tables, id: impl Into<Option<NameId>>) -> &str {
    id.into().map_or("-", |id| &tables.names[id])
}

fn collectives(tables: &Tables) -> String {
    lines(&tables.collectives, |row| {
        let (op, group) = (text(tables, row.op), text(tables, row.group_name));
        let micros = [row.launch_ns, row.start_ns].map(|time| time.map(|time| time.0 / 1000));
        format!("{op} in {group} #{:?}: {:?} B, peer {:?}, at {micros:?}", row.sequence, row.bytes, row.peer)
    })
}

#[test]
fn kernels_get_the_step_operator_and_module_of_their_launch() {
    let recording = import_one(job()).recordings.remove(0);
    let tables = &recording.tables;
    let kernels = lines(&tables.kernels, |row| {
        let [name, operator, module] = [Some(row.name), row.operator, row.module].map(|id| text(tables, id));
        format!("{name}: step {:?}, stream {:?}, {operator}, {module}", row.step, row.stream)
    });
    expect![[r#"
        launched before the profile: step 3, stream 7, -, -
        gemm_grad: step 3, stream 7, autograd::engine::evaluate_function: MmBackward0, Net_0.Linear_0
        ncclDevKernel_Generic: step 3, stream 7, record_param_comms, Net_0.Linear_0
        gemm: step 3, stream 8, aten::mm, Net_0.Linear_0
    "#]]
    .assert_eq(&kernels);
    assert_eq!(collectives(tables), "all_reduce in dp #4: 16 B, peer None, at [60, 170]\n");
    assert_eq!(*recording.process.groups["dp"].ranks, [4, 12, 20, 28, 36]);
}

#[test]
fn steps_spans_waits_and_memory_are_kept() {
    let tables = &import_one(job()).recordings[0].tables;
    let steps = lines(&tables.steps, |row| format!("{:?} {} {:?}", row.step, row.start_ns.0, row.duration_ns));
    assert_eq!(steps, "3 10000 Nanos88000\n4 98000 Nanos92000\n");
    let span = |name| tables.spans.rows().find(|row| tables.names[row.name].contains(name)).unwrap();
    assert_eq!(text(tables, span("DataLoader").kind), "data_loading");
    assert_eq!((text(tables, span("mm").shapes), span("mm").input_elements), ("[[2,3],[],[[4],[5]]]", Some(15)));
    assert_eq!((span("Linear").python_id, span("Linear").python_parent_id), (Some(2), Some(1)));
    let (wait, freed) = (tables.syncs.row(0), tables.allocations.row(0));
    assert_eq!(
        (wait.step, wait.stream, wait.awaited_stream, wait.awaited_correlation),
        (Some(4), Some(20), Some(7), None)
    );
    assert_eq!((freed.step, freed.device, freed.bytes, freed.address), (Some(4), Some(1), -512, Some(-1)));
}

#[test]
fn a_batch_of_messages_shares_its_kernel() {
    let message = |ts, name: &str, peer: &str| {
        let args = json!({"Collective name": name, "In msg nelems": 2, "Out msg nelems": 3, "dtype": "Float", peer: 5});
        host("cpu_op", "record_param_comms", 9, (ts, 2), args)
    };
    let events = vec![
        message(10, "send", "Dst Rank"),
        message(20, "recv", "Src Rank"),
        host("user_annotation", "nccl:coalesced", 9, (30, 9), json!({})),
        launch(9, 32, 1),
        kernel("ncclDevKernel_SendRecv", 40, json!({"correlation": 1})),
        host(
            "user_annotation",
            "nccl:send 0->1",
            9,
            (50, 9),
            json!({"Input Dims": [[4]], "Input type": ["c10::Half"]}),
        ),
        launch(9, 52, 2),
        kernel("ncclDevKernel_SendRecv", 60, json!({"correlation": 2})),
        kernel("ncclKernel_AllGather_RING_LL_Sum_int8_t", 80, json!({"correlation": 3})),
    ];
    expect![[r#"
        send in tp #None: 8 B, peer 5, at [10, 40]
        recv in tp #None: 12 B, peer 5, at [20, 40]
        send in tp #None: 8 B, peer 5, at [50, 60]
        all_gather in tp #None: None B, peer None, at [None, 80]
    "#]]
    .assert_eq(&collectives(&import_one(file(&[4, 5], events)).recordings[0].tables));
}

#[test]
fn gloo_workers_find_their_calls_in_either_order() {
    let call = |ts, size| host("cpu_op", "c10d::allreduce_", 9, (ts, 2), json!({"Input Dims": [[[size]], []]}));
    let work = |tid: i64, ts, size| {
        host(
            "user_annotation",
            "gloo:all_reduce",
            tid,
            (ts, 9),
            json!({"Input Dims": [[size]], "Input type": ["float"]}),
        )
    };
    let events = vec![work(11, 5, 7), call(10, 1), call(20, 2), work(11, 30, 2), work(12, 31, 1)];
    expect![[r#"
        all_reduce in tp #None: 28 B, peer None, at [None, 5]
        all_reduce in tp #None: 8 B, peer None, at [20, 30]
        all_reduce in tp #None: 4 B, peer None, at [10, 31]
    "#]]
    .assert_eq(&collectives(&import_one(file(&[0, 1], events)).recordings[0].tables));
}

#[test]
fn the_oldest_schema_names_threads_in_two_ways() {
    let events = vec![
        host("Operator", "aten::mm", "9", (10, 10), json!({"External id": 2})),
        host("Runtime", "cudaLaunchKernel", "3100200300", (12, 2), json!({"correlation": 0, "external id": 2})),
        host("Operator", "aten::add", "9", (30, 10), json!({"External id": 3})),
        host("Runtime", "cudaLaunchKernel", "3100200300", (32, 2), json!({"correlation": 0, "external id": 0})),
        host("Kernel", "gemm", "stream 7", (20, 5), json!({"correlation": 0})),
        host("Kernel", "add", "stream 7", (40, 5), json!({"correlation": 0})),
    ];
    let tables = &import_one(file(&[0], events)).recordings[0].tables;
    assert!(tables.spans.thread.iter().all(|thread| thread == Some(9)));
    let kernels = lines(&tables.kernels, |row| format!("{:?} {}", row.stream, text(tables, row.operator)));
    assert_eq!(kernels, "7 aten::mm\n7 aten::add\n");
}

#[test]
fn work_from_before_the_profile_stays_out_of_later_steps() {
    let step =
        |number: i64| host("user_annotation", &format!("ProfilerStep#{number}"), 9, (number * 100, 100), json!({}));
    let kernels = [(210, 40), (230, 50), (250, 60)].map(|(ts, id)| kernel("gemm", ts, json!({"correlation": id})));
    let imported = import_one(file(&[0], [step(1), step(2), launch(9, 110, 50)].into_iter().chain(kernels).collect()));
    assert_eq!(imported.recordings[0].tables.kernels.step.iter().flatten().collect::<Vec<_>>(), [1, 1, 2]);
}
