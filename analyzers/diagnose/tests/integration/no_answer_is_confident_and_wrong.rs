//! Traces that lack something, or that mislead, and what may then be said of them.

use marey_diagnose::{
    Analysis, Break, Changes, Selection, Verdict, WhatIf, analyze, critical_path, summary, summary_table, what_if,
};
use marey_format::Trace;
use marey_format::internal::{
    Collective, Kernel, NameId, Nanos, Recording, Retired, Span, Step, Table, WarningKind, words,
};
use marey_format::stored;
use marey_graph::{RankNumber, TimeKind};
use marey_sketch::gpu::{self, Witness};
use marey_sketch::{change_rows, move_to_another_host, record};

fn analysed(recordings: Vec<Recording>) -> Analysis {
    analyze(&Trace::from_recordings(recordings), &Selection::default()).unwrap()
}

fn changed(recordings: Vec<Recording>, changes: &Changes) -> WhatIf {
    what_if(&Trace::from_recordings(recordings), &Selection::default(), changes).unwrap()
}

fn millis(length: Nanos) -> i64 {
    (length.0 + 500_000) / 1_000_000
}

fn on_path(analysis: &Analysis, kind: TimeKind) -> i64 {
    analysis.path.iter().filter(|part| part.kind == kind).map(|part| millis(part.duration_ns)).sum()
}

fn bottleneck_kinds(analysis: &Analysis) -> Vec<&'static str> {
    analysis.bottlenecks.iter().map(|bottleneck| bottleneck.kind).collect()
}

/// Puts a span around the operators of each of these steps, from the one at index `first` on.
fn enclose(recording: &mut Recording, kind: NameId, name: &str, first: usize, has_step: impl Fn(i64) -> bool) {
    let tables = &mut recording.tables;
    let name = tables.names.intern(name);
    for step in tables.steps.step.iter().flatten().filter(|&step| has_step(step)).collect::<Vec<_>>() {
        let operators: Vec<_> =
            tables.spans.rows().filter(|row| row.step == Some(step) && row.kind == words::OPERATOR).collect();
        let (first, last) = (operators[first], operators[operators.len() - 1]);
        let duration_ns = last.duration_ns.map(|length| last.start_ns + length - first.start_ns);
        tables.spans.push(Span { kind, name, duration_ns, input_elements: None, ..first });
    }
}

#[test]
fn dropped_events_rule_out_a_verdict_and_lesser_losses_do_not() {
    let verdict = |loss: &str| {
        let mut recordings = record(2, 12, true, |_, _| "load 20, work 30, all_reduce 2".to_owned());
        recordings[1].process.losses.insert(loss.to_owned(), 500);
        let analysis = analysed(recordings);
        (analysis.stragglers.verdict, bottleneck_kinds(&analysis))
    };
    for loss in ["events_dropped_because_a_ring_was_full", "rows_were_lost_to_a_tornado"] {
        assert_eq!(verdict(loss), (Verdict::Inconclusive, vec![]), "{loss}");
    }
    for loss in [stored::TORN_BATCHES, stored::MISSING_SHAPES] {
        assert_eq!(verdict(loss), (Verdict::Healthy, vec!["input_pipeline"]), "{loss}");
    }
}

#[test]
fn events_that_were_dropped_in_a_few_known_steps_cost_only_those() {
    let analysed_with = |lossy_steps: [i64; 2]| {
        let mut recordings = record(2, 50, true, |_, _| "load 20, work 30, all_reduce 2".to_owned());
        recordings[1].process.losses.insert("events_dropped_because_a_ring_was_full".to_owned(), 500);
        recordings[1].process.lossy_steps.push(lossy_steps);
        let analysis = analysed(recordings);
        (analysis.stragglers.verdict, analysis.steps.iter().filter(|step| step.steady).count())
    };
    assert_eq!(analysed_with([10, 13]), (Verdict::Healthy, 45));
    assert_eq!(analysed_with([10, 30]), (Verdict::Inconclusive, 49));
}

#[test]
fn what_was_not_matched_is_not_priced() {
    let job = || gpu::record(2, 8, Witness::Full, |_, _| "kernels 10 1, all_reduce 30, wait, sync".to_owned());
    let faster = Changes { transfer_speed: Some(2.0), ..Changes::default() };
    assert_eq!(bottleneck_kinds(&analysed(job())), ["exposed_communication"]);
    assert_eq!(millis(changed(job(), &faster).gain_ns), 15);

    let alone = || job()[..1].to_vec();
    let analysis = analysed(alone());
    assert_eq!(bottleneck_kinds(&analysis), [""; 0]);
    assert_eq!((on_path(&analysis, TimeKind::Unmatched), on_path(&analysis, TimeKind::Transfer)), (30, 0));
    let result = changed(alone(), &faster);
    assert_eq!(result.gain_ns, Nanos(0));
    assert!(result.to_string().starts_with("The trace cannot tell"), "{result}");
}

#[test]
fn unnamed_groups_are_inferred_on_any_clock() {
    let program = |rank, _| {
        let layer = format!("kernels 1 {}, pair_reduce 1", if rank == 2 { 3 } else { 2 });
        format!("{}, all_reduce 2, wait, sync", [&*layer; 6].join(", "))
    };
    let mut recordings = gpu::record(4, 6, Witness::Profiler, program);
    for (recording, offset) in recordings.iter_mut().zip([0, 7, -40, 900]) {
        move_to_another_host(recording, Nanos::from_millis(offset));
    }
    let result = analysed(recordings).stragglers;
    assert_eq!(result.warnings.texts(), [""; 0]);
    let offsets: Vec<_> = result.ranks.iter().map(|rank| rank.clock_offset_ns.unwrap().0 / 1_000_000).collect();
    assert_eq!(offsets, [0, 7, -40, 900]);
    let mut sizes: Vec<_> = result.collectives.iter().map(|kind| kind.group_size).collect();
    sizes.sort_unstable();
    assert_eq!(sizes, [2, 2, 4]);
    assert_eq!(result.findings[0].ranks, [RankNumber(2)]);
}

#[test]
fn groups_that_finish_together_are_told_apart_by_their_places() {
    let mut recordings =
        gpu::record(4, 6, Witness::Profiler, |_, _| "kernels 2 2, pair_reduce 1, all_reduce 2, wait, sync".to_owned());
    for Recording { process, tables, .. } in &mut recordings {
        change_rows(&mut tables.collectives, |row| {
            let place = if row.stream == Some(0) { process.rank % 2 } else { process.rank };
            Collective { group_rank: Some(place), ..row }
        });
    }
    let mut sizes: Vec<_> = analysed(recordings).stragglers.collectives.iter().map(|kind| kind.group_size).collect();
    sizes.sort_unstable();
    assert_eq!(sizes, [2, 2, 4]);
}

#[test]
fn one_slow_kernel_is_named_and_the_device_is_not_blamed() {
    let program =
        |rank, _| format!("kernels 40 1, heavy 1 {}, all_reduce 1, wait, sync", if rank == 1 { 30 } else { 2 });
    let mut recordings = gpu::record(2, 8, Witness::Full, program);
    for tables in recordings.iter_mut().map(|recording| &mut recording.tables) {
        let [operator, heavy, kernel] =
            ["aten::index_put_", "large_gemm", "void at::indexing_backward_kernel<half>(long*)"]
                .map(|name| tables.names.intern(name));
        change_rows(&mut tables.spans, |row| Span {
            name: if row.input_elements == Some(3000) { operator } else { row.name },
            ..row
        });
        change_rows(&mut tables.kernels, |row| Kernel {
            name: if row.name == heavy { kernel } else { row.name },
            ..row
        });
    }
    let finding = analysed(recordings).stragglers.findings.remove(0);
    assert_eq!((finding.cause, millis(finding.gain_ns)), ("slow_operator", 28));
    assert!(
        finding.text.starts_with("rank 1 spends 28 ms a step more in indexing_backward_kernel while"),
        "{}",
        finding.text
    );
}

#[test]
fn a_device_whose_graphs_show_no_kernels_is_not_called_idle() {
    let mut recordings = gpu::record(1, 8, Witness::Full, |_, _| "kernels 1 1, heavy 1 40, sync".to_owned());
    let tables = &mut recordings[0].tables;
    let [heavy, graph_launch] = ["large_gemm", "cudaGraphLaunch"].map(|name| tables.names.intern(name));
    let graphs: Vec<_> = tables.kernels.rows().filter(|row| row.name == heavy).map(|row| row.correlation).collect();
    change_rows(&mut tables.spans, |row| Span {
        name: if graphs.contains(&row.correlation) { graph_launch } else { row.name },
        ..row
    });
    assert_eq!(analysed(recordings.clone()).stragglers.verdict, Verdict::Healthy);

    recordings[0].tables.kernels.retain(|row| row.name != heavy);
    let analysis = analysed(recordings.clone());
    assert_eq!((analysis.stragglers.verdict, bottleneck_kinds(&analysis)), (Verdict::Inconclusive, vec![]));
    assert!(analysis.stragglers.warnings.has(WarningKind::UnseenDeviceWork));
    let trace = Trace::from_recordings(recordings);
    let split = summary(&trace, &Selection::default()).unwrap().ranks[0].time_split.unwrap();
    assert_eq!((millis(split.idle_ns), millis(split.unknown_ns) / 8), (0, 40));
    assert!(summary_table(&trace, &Selection::default(), "idle", None).unwrap().rows.is_empty());
}

#[test]
fn kernels_that_outlast_the_host_of_an_unmarked_trace_are_on_its_path() {
    let mut recordings = gpu::record(1, 1, Witness::Full, |_, _| "kernels 10 2".to_owned());
    recordings[0].tables.steps.truncate(0);
    let analysis = analysed(recordings.clone());
    assert_eq!(on_path(&analysis, TimeKind::Compute), 20);
    let split = summary(&Trace::from_recordings(recordings), &Selection::default()).unwrap().ranks[0].time_split;
    assert_eq!(split.unwrap().total_ns, analysis.measured_step_ns);
}

#[test]
fn waiting_for_a_profiler_to_start_is_nobodys_fault() {
    let layers = ["kernels 1 2, pair_reduce 1"; 12].join(", ");
    let mut recordings = gpu::record(2, 1, Witness::Full, |rank, _| format!("python {}, {layers}, sync", 500 * rank));
    recordings.iter_mut().for_each(|recording| recording.tables.steps.truncate(0));
    let result = analysed(recordings).stragglers;
    assert_eq!(result.late_ranks, []);
    assert!(result.ranks.iter().all(|rank| millis(rank.blame_ns) <= 2), "{:?}", result.ranks);
    assert!(result.reason.contains("498 ms of waiting at the start is nobody's fault"), "{}", result.reason);
}

#[test]
fn a_step_has_one_length_wherever_it_is_shown() {
    // The host marks the step long before its device has finished.
    let trace = Trace::from_recordings(gpu::record(1, 1, Witness::Full, |_, _| "kernels 10 2".to_owned()));
    let all = Selection::default();
    let analysis = analyze(&trace, &all).unwrap();
    let (wall_time, rank) = (analysis.wall_time.unwrap(), summary(&trace, &all).unwrap().ranks.remove(0));
    let lengths = [
        wall_time.mean_step_ns,
        wall_time.p99_step_ns,
        critical_path(&trace, &all).unwrap().steps[0].duration_ns,
        rank.median_step_ns.unwrap(),
        rank.time_split.unwrap().total_ns,
    ];
    assert_eq!(millis(analysis.measured_step_ns), 20);
    assert_eq!(lengths, [analysis.measured_step_ns; 5]);
}

/// Steps of 50 ms after ten seconds of start-up. Rank 0 alone spends 200 ms on a checkpoint in every fifth.
fn job_with_checkpoints() -> Vec<Recording> {
    let has_checkpoint = |step: i64| step % 5 == 4;
    let mut recordings = record(2, 21, true, |rank, step| {
        let start_up = if step == 0 { "python 10000, " } else { "" };
        let checkpoint = if rank == 0 && has_checkpoint(step) { ", work 120, work 80" } else { "" };
        format!("{start_up}work 48, all_reduce 2{checkpoint}")
    });
    enclose(&mut recordings[0], words::CHECKPOINT, "save", 1, has_checkpoint);
    recordings
}

#[test]
fn checkpoints_count_in_full_against_the_time_after_start_up_and_blame_nobody() {
    let analysis = analysed(job_with_checkpoints());
    let wall_time = analysis.wall_time.unwrap();
    assert_eq!((millis(wall_time.start_up_ns), millis(wall_time.mean_step_ns)), (10_050, 90));
    let loss = &wall_time.losses[0];
    assert_eq!((loss.kind, millis(loss.duration_ns), (loss.share * 100.0).round()), ("checkpoint", 800, 44.0));
    assert!(analysis.stragglers.ranks.iter().all(|rank| rank.blame_ns == Nanos(0)), "{:?}", analysis.stragglers.ranks);
}

#[test]
fn a_break_is_removed_with_all_that_runs_inside_it() {
    let without = |kind| changed(job_with_checkpoints(), &Changes { without_breaks: vec![kind], ..Changes::default() });
    let result = without(Break::Checkpoint);
    assert_eq!((millis(result.measured_mean_step_ns), millis(result.predicted_mean_step_ns)), (90, 50));
    assert_eq!(without(Break::Evaluation).gain_ns, Nanos(0));
}

#[test]
fn the_table_of_the_host_has_every_kind_of_break() {
    for kind in [words::RECOMPILATION, words::COMPILATION, words::CHECKPOINT, words::EVALUATION] {
        let mut recordings = record(1, 4, true, |_, _| "work 10, work 30".to_owned());
        enclose(&mut recordings[0], kind, "break", 1, |step| step == 2);
        let table = summary_table(&Trace::from_recordings(recordings), &Selection::default(), "host", None).unwrap();
        let row = table.to_string().lines().find(|line| line.contains(words::ALL[kind.index()])).map(str::to_owned);
        assert!(row.is_some_and(|row| row.contains("30 ms")), "{table}");
    }
}

#[test]
fn a_scaled_annotation_takes_its_operators_and_kernels_with_it() {
    let scale = Changes { scales: vec![("Optimizer.step*".to_owned(), 0.3)], ..Changes::default() };
    let on_host = record(1, 6, true, |_, _| "work 20, work 15, work 15".to_owned());
    let on_device = gpu::record(1, 6, Witness::Full, |_, _| "kernels 1 20, kernels 2 15, sync".to_owned());
    for mut recordings in [on_host, on_device] {
        enclose(&mut recordings[0], words::ANNOTATION, "Optimizer.step#Adam.step", 1, |_| true);
        let result = changed(recordings, &scale);
        assert_eq!((millis(result.measured_step_ns), millis(result.predicted_step_ns)), (50, 29));
    }
}

#[test]
fn ranks_that_are_all_short_of_cpu_do_not_blame_communication() {
    let starved = "contended 20, all_reduce 40";
    let analysis = analysed(record(2, 12, true, |_, _| starved.to_owned()));
    assert_eq!(bottleneck_kinds(&analysis), ["cpu_contention"]);

    let from_step_30 = |_, step| if step < 30 { "work 20, all_reduce 5" } else { starved }.to_owned();
    let analysis = analysed(record(2, 60, true, from_step_30));
    assert_eq!(analysis.stragglers.findings.len(), 0, "{analysis}");
    assert!(analysis.changes[0].text.contains("waiting for a CPU"), "{analysis}");
}

#[test]
fn a_link_that_slows_is_found_among_ranks_that_were_short_of_cpu_all_along() {
    let from_step_15 = |_, step| format!("contended 20, all_reduce {}", if step < 15 { 10 } else { 40 });
    let analysis = analysed(record(2, 30, true, from_step_15));
    let causes: Vec<_> = analysis.stragglers.findings.iter().map(|finding| finding.cause).collect();
    assert_eq!(causes, ["slow_link"], "{analysis}");
}

#[test]
fn the_work_of_light_steps_is_not_called_unexplained() {
    let mut recordings = record(1, 60, true, |_, _| "work 20".to_owned());
    let tables = &mut recordings[0].tables;
    let detail_of = |step| Some(if step < Some(30) { words::FULL } else { words::LIGHT });
    change_rows(&mut tables.steps, |row| Step { detail: detail_of(row.step), ..row });
    tables.spans.truncate(tables.spans.rows().take_while(|row| row.step < Some(30)).count());
    let text = analysed(recordings).to_string();
    assert!(text.contains("light steps record no operators") && !text.contains("is untraced time"), "{text}");
}

#[test]
fn the_first_step_that_was_kept_is_not_warm_up() {
    let mut recordings = record(2, 40, true, |_, _| "work 20, all_reduce 2".to_owned());
    for recording in &mut recordings {
        recording.process.retired = Some(Retired { first_whole_step: Some(25), ..Retired::default() });
    }
    let analysis = analysed(recordings);
    assert_eq!(analysis.warm_up_steps, []);
    assert_eq!(millis(analysis.wall_time.unwrap().mean_step_ns), 22);
}

#[test]
fn a_host_that_polls_for_a_kernel_is_waiting_and_not_working() {
    let mut recordings =
        gpu::record(1, 6, Witness::Full, |_, _| "kernels 1 20, heavy 1 2, python 22, kernels 1 5, sync".to_owned());
    let tables = &mut recordings[0].tables;
    let [heavy, notify] =
        ["large_gemm", "void deep_ep::intranode::notify_dispatch<8>()"].map(|it| tables.names.intern(it));
    change_rows(&mut tables.kernels, |row| Kernel { name: if row.name == heavy { notify } else { row.name }, ..row });
    assert_eq!(on_path(&analysed(recordings), TimeKind::Compute), 25);
}

#[test]
fn ranks_that_exchange_messages_in_a_ring_are_peers_and_not_stages() {
    let mut recordings = gpu::record(2, 8, Witness::Full, |_, _| {
        "kernels 4 2, pair_reduce 1, kernels 4 2, all_reduce 1, wait, sync".to_owned()
    });
    // The pair's kernel now carries a send and a receive.
    for Recording { process, tables, .. } in &mut recordings {
        let exchanges: Vec<_> = tables.collectives.rows().filter(|row| row.stream == Some(0)).collect();
        tables.collectives.retain(|row| row.stream != Some(0));
        for (row, op) in exchanges.iter().flat_map(|row| [(row, words::SEND), (row, words::RECV)]) {
            tables.collectives.push(Collective { op, peer: Some(1 - process.rank), ..*row });
        }
    }
    let analysis = analysed(recordings);
    assert_eq!((analysis.stages.len(), analysis.stragglers.verdict), (0, Verdict::Healthy));
}

#[test]
fn a_what_if_is_only_a_best_case_where_waits_between_streams_were_not_recorded() {
    let faster_kernels = Changes { scales: vec![("*".to_owned(), 0.5)], ..Changes::default() };
    let predicted = |witness, changes| {
        let program = |_, _| "kernels 10 1, all_reduce 4, kernels 10 1, wait, kernels 2 1, sync".to_owned();
        changed(gpu::record(2, 8, witness, program), changes)
    };
    let light = predicted(Witness::Light, &faster_kernels);
    assert!(light.is_best_case && light.to_string().contains("best case"), "{light}");
    assert!(!predicted(Witness::Full, &faster_kernels).is_best_case);
    assert!(!predicted(Witness::Profiler, &faster_kernels).is_best_case);
    assert!(!predicted(Witness::Light, &Changes::default()).is_best_case);
}
