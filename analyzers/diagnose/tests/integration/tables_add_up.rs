//! Small traces whose figures were worked out from their lines.

use marey_diagnose::{Selection, SummaryTable, Value, summary_table, table_names};
use marey_format::Trace;
use marey_format::internal::{Allocation, Kernel, Nanos, Process, RankTime, Recording, Span, Step, Table, words};
use marey_sketch::{Random, change_rows};

const US: i64 = 1000;

/// A line is `KIND NAME START..END KEY=VALUE...`, in microseconds. A `step` line opens the step that later lines are
/// in.
fn recording(rank: i32, lines: &str) -> Recording {
    let mut recording =
        Recording { process: Process { closed: true, ..Process::new("p", rank) }, ..Recording::default() };
    let (tables, mut step) = (&mut recording.tables, None);
    for line in lines.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let parts: Vec<_> = line.split(' ').collect();
        let text = |key: &str| parts[3..].iter().find_map(|part| part.strip_prefix(key)?.strip_prefix('='));
        let number = |key: &str| text(key).map(|value| value.parse::<i64>().unwrap());
        let mut intern = |text: Option<&str>| text.map(|text| tables.names.intern(&text.replace('~', " ")));
        let [kind, name, shapes, args, module, operator, detail] =
            [Some(parts[0]), Some(parts[1]), text("shapes"), text("args"), text("module"), text("op"), text("detail")]
                .map(&mut intern);
        let (kind, name, correlation, bytes) = (kind.unwrap(), name.unwrap(), number("id"), number("bytes"));
        let (start, end) = parts[2].split_once("..").unwrap();
        let [start_ns, end] = [start, end].map(|time| RankTime(time.parse::<i64>().unwrap() * US));
        let (duration_ns, thread) = (Some(end - start_ns), number("thread").or(Some(1)));
        let (device, external_id) = (Some(number("device").unwrap_or(0) as i32), number("external"));
        match (parts[0], kind) {
            ("step", _) => {
                step = parts[1].parse().ok();
                let (memory_allocated_bytes, memory_peak_bytes) = (bytes, number("peak"));
                let row = Step { step, start_ns, duration_ns, thread, detail, ..Step::default() };
                tables.steps.push(Step { memory_allocated_bytes, memory_peak_bytes, ..row });
            }
            ("allocation", _) => {
                let row = Allocation { step, start_ns, thread, device, bytes: bytes.unwrap(), ..Allocation::default() };
                tables.allocations.push(Allocation { allocated_bytes: number("level"), ..row });
            }
            (_, words::KERNEL | words::MEMCPY | words::BUSY) => {
                let (busy_ns, kernel_count) =
                    (number("busy").map(|us| Nanos(us * US)), number("count").map(|n| n as i32));
                let (start_ns, stream) = (Some(start_ns), number("stream").or(Some(7)));
                let row = Kernel { step, start_ns, duration_ns, device, stream, name, kind, ..Kernel::default() };
                tables.kernels.push(Kernel { correlation, operator, bytes, busy_ns, kernel_count, external_id, ..row });
            }
            _ => {
                let row = Span { step, start_ns, duration_ns, thread, kind, name, correlation, ..Span::default() };
                tables.spans.push(Span { shapes, args, module, external_id, ..row });
            }
        }
    }
    recording
}

fn table(lines: &str, name: &str, by: &str) -> SummaryTable {
    let by: Vec<_> = by.split_terminator(',').map(str::to_owned).collect();
    summary_table(&Trace::from_recordings(vec![recording(0, lines)]), &Selection::default(), name, Some(&by)).unwrap()
}

/// These columns of each row, with times in microseconds.
fn rows(table: &SummaryTable, columns: &str) -> Vec<String> {
    let cell = |row: &[Value], name: &str| match &row[table.columns.iter().position(|it| it.name == name).unwrap()] {
        Value::Null => "-".to_owned(),
        Value::Integer(number) => (number / if name.ends_with("_ns") { US } else { 1 }).to_string(),
        Value::Real(number) => number.to_string(),
        Value::Text(text) => text.clone(),
        Value::List(texts) => texts.join("+"),
    };
    table.rows.iter().map(|row| columns.split(' ').map(|name| cell(row, name)).collect::<Vec<_>>().join(" ")).collect()
}

const SPLIT: &str = "total_ns compute_ns exposed_comm_ns memory_ns idle_ns overlap_ns";

const TWO_STEPS: &str = "
    kernel early -50..-40
    kernel early -20..-10
    step 1 0..100
    kernel gemm 10..50
    kernel ncclDevKernel 40..80 stream=9
    memcpy HtoD 70..90 stream=3
    kernel gemm 95..130
    step 2 100..200
    kernel cross_device_reduce_1stage 140..160";

#[test]
fn a_step_lasts_until_its_device_work_ends_and_its_parts_add_up() {
    let split = rows(&table(TWO_STEPS, "time", "step"), &format!("step {SPLIT} overlap_share"));
    assert_eq!(split, ["1 130 75 30 10 15 10 0.25", "2 70 0 20 0 50 0 0", "- 40 20 0 0 20 0 -"]);
}

#[test]
fn ranks_and_devices_are_summed_and_steps_select() {
    let both = "step 1 0..100 \n kernel gemm 0..60 \n kernel gemm 0..30 device=1";
    let trace = Trace::from_recordings(vec![recording(0, TWO_STEPS), recording(1, both)]);
    let select = |steps| summary_table(&trace, &Selection { ranks: None, steps: Some(steps) }, "time", Some(&[]));
    assert_eq!(rows(&select(1..2).unwrap(), SPLIT), ["330 165 30 10 125 10"]);
    assert!(select(5..6).unwrap_err().to_string().ends_with("its steps are from 1 to 2"));
}

#[test]
fn time_between_windows_is_not_idle_and_a_trace_without_marks_is_one_step() {
    let windows = "step 1 0..100 \n kernel a 0..60 \n step 9 50000..50100 \n kernel a 50000..50050";
    assert_eq!(rows(&table(windows, "time", "step"), "step total_ns idle_ns"), ["1 100 40", "9 100 50"]);
    assert_eq!(rows(&table("kernel a 5..10 \n kernel a 20..30", "time", "step"), "step total_ns idle_ns"), ["0 25 10"]);
}

#[test]
fn idle_time_goes_to_what_the_next_work_waited_for() {
    let lines = "
        step 0 0..2000
        data_loading loader 0..300
        gc collection 250..350 thread=2
        api cudaLaunchKernel 400..410 id=1
        kernel a 420..500 id=1
        api cudaLaunchKernel 430..440 id=2
        kernel b 502..600 id=2
        api cudaLaunchKernel 450..460 id=3
        kernel c 700..800 id=3
        api cudaStreamSynchronize 470..805
        api cudaLaunchKernel 1000..1005 id=4
        kernel d 1010..1100 id=4
        kernel e 1500..1600";
    let causes = rows(&table(lines, "idle", "cause"), "cause idle_ns");
    let expected =
        ["host 450", "unknown 400", "data_loading 250", "after_sync 200", "gc 100", "queued 70", "between_kernels 32"];
    assert_eq!(causes, [&expected[..], &["launch 30"]].concat());
    assert_eq!(rows(&table(lines, "time", ""), "idle_ns"), ["1532"]);
    let host = ["other 1315", "synchronization 335", "data_loading 250", "gc 100"];
    assert_eq!(rows(&table(lines, "host", "kind"), "kind total_ns"), host);
}

#[test]
fn light_steps_give_totals_and_claim_no_more() {
    let lines = "
        step 0 0..1000 detail=light bytes=64 peak=96
        data_loading loader 0..100
        data_loading loader 650..700
        busy busy 100..900 busy=500 count=40
        kernel ncclDevKernel 900..1000 stream=9";
    assert_eq!(rows(&table(lines, "time", ""), SPLIT), ["1000 500 100 0 400 0"]);
    assert_eq!(rows(&table(lines, "idle", "cause"), "cause idle_ns"), ["unknown 300", "data_loading 100"]);
    let kernels = table(lines, "kernels", "name");
    assert_eq!(rows(&kernels, "name count total_ns max_ns"), ["busy 40 500 -", "ncclDevKernel 1 100 100"]);
    assert!(kernels.warnings.texts()[0].contains("`light`"));
    assert_eq!(rows(&table(lines, "memory", "step"), "allocated_bytes peak_bytes peak_so_far_bytes"), ["64 - 96"]);
    assert!(table(lines, "launches", "").warnings.texts().iter().any(|warning| warning.contains("is empty")));
}

const NESTED: &str = "
    step 0 0..1000
    annotation forward 0..200
    operator aten::linear 10..110 module=head shapes=[[2,3]]
    operator aten::addmm 20..90 module=head shapes=[[4],[2,3],[3,4]]
    api cudaLaunchKernel 30..40 id=1
    api cuLaunchKernel 32..38 id=2
    kernel gemm 50..150 id=2
    api cudaLaunchKernel 60..80 id=3
    kernel bias 150..155 id=3
    annotation backward 300..600
    operator autograd::engine::evaluate_function:~Mm 310..400 thread=2
    operator aten::mm 320..360 thread=2 external=8
    kernel triton 370..400 external=8
    api cudaGraphLaunch 700..720 id=5
    kernel gemm 730..750 id=5 op=aten::bmm
    kernel gemm 750..760 id=5 op=aten::bmm";

#[test]
fn operators_have_self_and_device_time_and_nothing_counts_twice() {
    let times = "count host_ns self_host_ns device_ns self_device_ns";
    let by_name = rows(&table(NESTED, "operators", "name"), &format!("name {times}"));
    assert_eq!(by_name[1..], ["aten::addmm 1 70 40 105 105", "aten::mm 1 40 40 30 30", "aten::linear 1 100 30 105 0"]);
    let by_module = rows(&table(NESTED, "operators", "module"), &format!("module {times}"));
    assert_eq!(by_module, ["- 2 90 90 30 30", "head 2 100 70 105 105"]);
    let calls = rows(&table(NESTED, "api_calls", "name"), "name count host_ns");
    assert_eq!(calls, ["cudaLaunchKernel 2 30", "cudaGraphLaunch 1 20"]);
}

#[test]
fn kernels_know_their_operator_and_annotation_across_threads_and_graphs() {
    let annotations = rows(&table(NESTED, "annotations", "name"), "name self_host_ns device_ns");
    assert_eq!(annotations, ["backward 300 30", "forward 100 105"]);
    let kernels = rows(&table(NESTED, "kernels", "operator,shapes,annotation"), "operator shapes annotation total_ns");
    assert_eq!(kernels, ["aten::addmm [[4],[2,3],[3,4]] forward 105", "aten::bmm - - 30", "aten::mm - backward 30"]);
    assert_eq!(rows(&table(NESTED, "sequences", "operator"), "operator kernels count"), ["aten::addmm gemm+bias 1"]);
}

#[test]
fn a_launch_has_a_delay_and_a_place_in_the_queue() {
    let launches = table(NESTED, "launches", "start");
    let columns = "start_ns call_ns max_delay_ns short_count median_prelude_ns";
    assert_eq!(rows(&launches, columns), ["30 10 10 0 10", "60 20 70 1 40", "700 20 10 0 -"]);
    assert!(launches.warnings.texts()[0].contains("no record of its launch"));
    let json = serde_json::to_value(&launches).unwrap();
    assert_eq!((json["origin_ns"].as_str(), json["rows"][1]["start_ns"].as_i64()), (Some("30000"), Some(30_000)));

    let launch =
        |id| format!("api launch {}..{} id={id}\nkernel k {}..{} id={id}\n", 2 * id, 2 * id + 1, 5000 + id, 5001 + id);
    let lines: String =
        (1..=1004).map(launch).collect::<String>() + "api launch 9000..9001 id=0\nkernel k 9002..9003 id=0";
    assert_eq!(rows(&table(&lines, "queue", ""), "count max_depth median_depth blocked_ns"), ["1005 1004 502 5"]);
}

#[test]
fn bandwidth_comes_only_from_copies_with_a_size() {
    let lines =
        "memcpy in 0..10 bytes=10000\nmemcpy in 10..40 bytes=10000\nmemcpy out 50..60 bytes=500\nmemcpy out 60..70";
    let copies = rows(&table(lines, "copies", "name"), "name bytes bytes_per_second max_bytes_per_second");
    assert_eq!(copies, ["in 20000 500000000 1000000000", "out - 50000000 50000000"]);
}

#[test]
fn memory_peaks_include_what_a_step_began_with() {
    let lines = "
        step 0 0..100
        operator aten::empty 5..15
        allocation - 10..10 bytes=70 level=100
        allocation - 20..20 bytes=-10 level=90
        step 1 100..200
        allocation - 110..110 bytes=-60 level=30";
    let columns = "step allocated_bytes peak_bytes taken_bytes net_bytes";
    assert_eq!(rows(&table(lines, "memory", "step"), columns), ["0 90 100 70 60", "1 30 90 0 -60"]);
    assert_eq!(rows(&table(lines, "memory", "operator"), "operator taken_bytes"), ["aten::empty 70", "- 0"]);
}

#[test]
fn flops_are_those_of_the_call_that_ran_and_null_where_unknown() {
    let attention = "operator aten::_scaled_dot_product_flash_attention";
    let shapes = "shapes=[[1,2,4,8],[1,2,4,8],[1,2,4,8]]";
    let lines = format!(
        r#"operator aten::mm 0..100 shapes=[[20,30],[30,40]]
        operator aten::mm 10..90 shapes=[[10,30],[30,40]]
        api launch 20..30 id=1
        kernel gemm 40..50 id=1
        operator aten::convolution 100..200 shapes=[[1,3,8,8],[4,3,3,3]]
        operator aten::addmm 110..120 shapes=[[4],[2,3],[3,4]]
        {attention} 200..210 {shapes} args={{"Concrete~Inputs":["","","","0.","True"]}}
        {attention} 220..230 {shapes}"#
    );
    let figures = rows(&table(&lines, "flops", "start,kind"), "kind flops flops_per_second unknown_count");
    assert_eq!(figures, ["matmul 24000 2400000000 0", "convolution - - 1", "attention 640 - 0", "attention - - 1"]);
}

#[test]
fn text_fits_a_terminal_and_cannot_drive_it() {
    let long = "x".repeat(300);
    let lines = format!(
        "operator {long} 0..9 module={long} shapes={long}\napi a 1..2 id=1\nkernel void~at::f<c10::Half>\u{1b}[2J{long} 3..4 id=1"
    );
    let text = table(&lines, "kernels", "rank,step,start,device,stream,name,kind,operator,shapes,module").to_string();
    assert!(text.lines().all(|line| line.chars().count() <= 80), "{text}");
    assert!(text.contains(r"f<Half>\u{1b}[2J") && text.contains("module: ...xxx"), "{text}");
}

#[test]
fn rows_can_be_sorted_and_cut_within_each_step() {
    let mut kernels = table(TWO_STEPS, "kernels", "name,step");
    kernels.sort_by("min_ns").unwrap();
    kernels.keep_top(1);
    assert_eq!(rows(&kernels, "step name"), ["1 ncclDevKernel", "2 cross_device_reduce_1stage", "- early"]);
    assert!(kernels.to_string().ends_with("and 2 smaller rows; --top N shows more\n"));
}

#[test]
fn with_absurd_times_every_table_is_made_and_idle_time_still_adds_up() {
    for seed in 0..200 {
        let (mut random, mut damaged) = (Random(seed), recording(0, &format!("{NESTED}{TWO_STEPS}")));
        let is_extreme = seed % 2 == 0;
        let mut spoil = |value: i64| {
            let near = random.below(1000) as i64 * US;
            [value, value, near, 0, -1, i64::MAX, i64::MIN + 1][random.below(if is_extreme { 7 } else { 5 })]
        };
        let tables = &mut damaged.tables;
        change_rows(&mut tables.steps, |row| Step { start_ns: RankTime(spoil(row.start_ns.0)), ..row });
        change_rows(&mut tables.spans, |row| {
            let duration_ns = row.duration_ns.map(|length| Nanos(spoil(length.0)));
            Span { start_ns: RankTime(spoil(row.start_ns.0)), duration_ns, ..row }
        });
        change_rows(&mut tables.kernels, |row| Kernel {
            start_ns: row.start_ns.map(|start| RankTime(spoil(start.0))),
            duration_ns: row.duration_ns.map(|length| Nanos(spoil(length.0))),
            correlation: row.correlation.map(&mut spoil),
            ..row
        });
        let trace = Trace::from_recordings(vec![damaged]);
        let make = |name| summary_table(&trace, &Selection::default(), name, None).unwrap();
        for name in table_names() {
            assert!(make(name).to_string().lines().all(|line| line.chars().count() <= 80), "seed {seed}: {name}");
        }
        let idle = |table: SummaryTable| -> i64 {
            let at = table.columns.iter().position(|column| column.name == "idle_ns").unwrap();
            table.rows.iter().filter_map(|row| row[at].integer()).sum()
        };
        assert!(is_extreme || idle(make("idle")) == idle(make("time")), "seed {seed}");
    }
}
