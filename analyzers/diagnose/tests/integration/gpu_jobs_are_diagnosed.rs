//! Simulated jobs on GPUs, as each kind of recorder would have seen them.

use expect_test::{Expect, expect};
use marey_diagnose::{Changes, Selection, Stragglers, analyze, stragglers, what_if};
use marey_format::Trace;
use marey_format::internal::{
    Collective, Device, DeviceSample, Kernel, Nanos, RankTime, Recording, Span, Step, Table, Tables, words,
};
use marey_graph::RankNumber;
use marey_sketch::gpu::{Witness, record};
use marey_sketch::{change_rows, move_to_a_drifting_host, renumber};

const WITNESSES: [Witness; 3] = [Witness::Full, Witness::Light, Witness::Profiler];
const SOUND: &str =
    "load 1, python 0, kernels 40 0.5, all_reduce 3, kernels 40 0.5, all_reduce 3, wait, kernels 4 0.5, sync";

fn slow() -> String {
    SOUND.replace("0.5", "0.75")
}

/// Four ranks, of which rank 2 runs `faulty`.
fn job(witness: Witness, sound: &str, faulty: &str) -> Vec<Recording> {
    record(4, 12, witness, |rank, _| if rank == 2 { faulty } else { sound }.to_owned())
}

fn diagnose(recordings: Vec<Recording>) -> Stragglers {
    stragglers(&Trace::from_recordings(recordings), &Selection::default()).unwrap()
}

fn outline(result: &Stragglers) -> String {
    let findings = result.findings.iter().map(|it| {
        format!(
            ", {:?} {} {} ms",
            it.ranks.iter().map(|rank| rank.0).collect::<Vec<_>>(),
            it.cause,
            (it.gain_ns.0 + 500_000) / 1_000_000
        )
    });
    format!("{:?}{}", result.verdict, findings.collect::<String>())
}

#[track_caller]
fn check(faulty: &str, expected: Expect) {
    let outlines = WITNESSES.map(|witness| outline(&diagnose(job(witness, SOUND, faulty))));
    assert!(outlines.iter().all(|outline| *outline == outlines[0]), "{outlines:?}");
    expected.assert_eq(&outlines[0]);
}

#[test]
fn every_witness_gives_the_same_cause_and_gain() {
    check(SOUND, expect!["Healthy"]);
    check(&slow(), expect!["Stragglers, [2] slow_device 21 ms"]);
    check(&slow().replace("kernels", "heavy"), expect!["Stragglers, [2] more_work 16 ms"]);
    check(&SOUND.replace("load 1", "load 31"), expect!["Stragglers, [2] data_loading 30 ms"]);
}

#[test]
fn a_host_that_stalls_is_named_where_its_operators_were_recorded() {
    let stalling = |witness| outline(&diagnose(job(witness, SOUND, &SOUND.replace("python 0", "python 30"))));
    assert_eq!(stalling(Witness::Profiler), "Stragglers, [2] host_stall 30 ms");
    assert!(stalling(Witness::Light).starts_with("Stragglers, [2] "));
}

#[test]
fn a_pause_that_the_queue_hides_is_no_finding() {
    let ahead = SOUND.replace(", sync", "");
    for witness in WITNESSES {
        assert_eq!(
            outline(&diagnose(job(witness, &ahead, &ahead.replace("load 1", "load 20")))),
            "Healthy",
            "{witness:?}"
        );
    }
}

#[test]
fn a_slow_gpu_is_named_with_its_host_and_its_throttling() {
    let mut recordings =
        record(4, 12, Witness::Full, |rank, step| if rank == 2 && step >= 5 { slow() } else { SOUND.to_owned() });
    for (rank, Recording { process, tables, .. }) in recordings.iter_mut().enumerate() {
        process.host = Some(format!("node-{}", rank / 2));
        let [name, pci_address] = ["H100".to_owned(), format!("0000:{rank}1:00.0")].map(Some);
        process.devices.push(Device { name, pci_address, ..Device::default() });
        let (clock, reasons) = if rank == 2 { (1200, 0x21) } else { (1980, 0x01) };
        let reading = DeviceSample { temperature_celsius: Some(91), ..DeviceSample::default() };
        tables.device_samples.push(DeviceSample {
            sm_clock_mhz: Some(clock),
            throttle_reasons: Some(reasons),
            ..reading
        });
    }
    expect![[r#"
        Straggler: rank 2 spends 21 ms a step more on the same kernels while the others
        wait, from step 5 on; fixing it takes the average step from 59 to 46 ms.
          - rank 2: 63 ms in kernels, against 42 ms on ranks 0, 1 and 3
          - aten::mm takes 63 ms a step against 42 ms on rank 1, on inputs of the same
            size
          - behind in steps 5-11, of 11 steady steps
          - rank 2 runs on GPU 0 (H100, 0000:21:00.0) of host node-1
          - the clock of rank 2's GPU is 1200 MHz, against 1980 on the others, at 91 C;
            heat lowered it in 1 of 1 readings
          Try: Check that GPU's clocks, temperature, power cap and error counters with
               nvidia-smi -q, and whether another process shares it. If it stays slow,
               drain it.

        Waiting in an average step:
          rank  waits for others  keeps others waiting, summed over them
             0             20 ms                                       0
             1             20 ms                                       0
             2                 0                                   61 ms
             3             20 ms                                       0

        The collectives that take the most time, each:
          operation   ranks    size  count  pending  transfer  bus bandwidth
          all_reduce      4  2.0 MB     22   7.6 ms    3.0 ms       1.0 GB/s

        Steps take 1.20 times as long as with all costs spread evenly.
    "#]]
    .assert_eq(&diagnose(recordings).to_string());
}

#[test]
fn a_whole_host_is_one_finding() {
    let mut recordings = record(4, 8, Witness::Full, |rank, _| if rank >= 2 { slow() } else { SOUND.to_owned() });
    recordings.iter_mut().for_each(|it| it.process.host = Some(format!("node-{}", it.process.rank / 2)));
    let [finding] = &diagnose(recordings).findings[..] else { panic!() };
    assert_eq!((&finding.ranks[..], &finding.hosts[..]), (&[2, 3].map(RankNumber)[..], &["node-1".to_owned()][..]));
    assert!(finding.evidence.iter().any(|it| it.text.contains("suspect the host")));
}

#[test]
fn a_straggler_that_stays_is_told_from_one_that_returns_or_moves() {
    let persistence = |is_slow: fn(usize, i64) -> bool| {
        let program =
            |rank, step| if is_slow(rank, step) { SOUND.replace("load 1", "load 40") } else { SOUND.to_owned() };
        let finding = diagnose(record(3, 19, Witness::Full, program)).findings.remove(0);
        format!("{:?} {:?} from {:?}", finding.ranks, finding.persistence, finding.from_step)
    };
    assert_eq!(persistence(|rank, _| rank == 1), "[1] Persistent from None");
    assert_eq!(persistence(|rank, step| rank == 1 && step >= 9), "[1] Persistent from Some(9)");
    assert_eq!(persistence(|rank, step| rank == 1 && step % 4 == 0), "[1] Intermittent from Some(4)");
    assert_eq!(persistence(|rank, step| step % 3 == rank as i64), "[0, 1, 2] Moving from None");
}

const PAIRED: &str = "kernels 10 1, pair_reduce 2, kernels 10 1, pair_reduce 2, all_reduce 3, wait, kernels 1 1, sync";

#[test]
fn a_link_is_slow_against_other_groups_or_other_steps() {
    for witness in [Witness::Full, Witness::Light] {
        let one_pair =
            |rank, _| if rank >= 4 { PAIRED.replace("pair_reduce 2", "pair_reduce 8") } else { PAIRED.to_owned() };
        assert_eq!(outline(&diagnose(record(6, 8, witness, one_pair))), "Stragglers, [4, 5] slow_link 12 ms");
    }
    let from_step_6 =
        |_, step| if step >= 6 { PAIRED.replace("all_reduce 3", "all_reduce 25") } else { PAIRED.to_owned() };
    let finding = diagnose(record(2, 12, Witness::Full, from_step_6)).findings.remove(0);
    expect![[r#"
        slow transfers cost ranks 0 and 1 22 ms a step beyond any waiting, from step 6 on; fixing the link takes the average step from 40 to 28 ms
        between ranks 0 and 1, all_reduce of 2.0 MB takes 25 ms (80 MB/s), against 3.0 ms (667 MB/s) in the other steps
    "#]].assert_eq(&format!("{}\n{}\n", finding.text, finding.evidence[0].text));
}

#[test]
fn groups_that_are_not_recorded_are_told_apart_by_their_ends() {
    let program = |rank, _| if rank == 2 { PAIRED.replace("10 1", "10 1.5") } else { PAIRED.to_owned() };
    let [named, unnamed] = [Witness::Full, Witness::Profiler].map(|witness| diagnose(record(4, 8, witness, program)));
    assert_eq!(outline(&unnamed), "Stragglers, [2] slow_device 10 ms");
    let waits = |result: &Stragglers| result.ranks.iter().map(|rank| (rank.wait_ns, rank.blame_ns)).collect::<Vec<_>>();
    assert_eq!(waits(&unnamed), waits(&named));
    // Rank 3 only passes on the waiting that it is made to do.
    assert!(named.ranks.iter().all(|rank| (rank.blame_ns > Nanos(0)) == (rank.rank.0 == 2)));
}

#[test]
fn a_collective_that_one_profile_missed_does_not_shift_the_others() {
    let program =
        |rank, _| (1..9).map(|n| format!("kernels {n} {}, all_reduce 1, wait", 1 + rank)).collect::<Vec<_>>().join(",");
    let mut recordings = record(2, 6, Witness::Profiler, program);
    let missed = recordings[0].tables.collectives.row(8).correlation;
    recordings[0].tables.collectives.retain(|row| row.correlation != missed);
    recordings[0].tables.kernels.retain(|row| row.correlation != missed);
    let result = diagnose(recordings);
    assert_eq!(
        result.warnings.texts(),
        ["1 of 79 communications could not be matched, so their waiting cannot be told from transfer"]
    );
    assert_eq!(result.findings[0].ranks, [RankNumber(1)]);
}

#[test]
fn a_kernel_that_waits_for_peers_is_no_evidence_of_a_slow_device() {
    let program = |rank, _| format!("load {}, kernels 10 1, pair_reduce 1, sync", 1 + 30 * rank);
    let mut recordings = record(2, 8, Witness::Profiler, program);
    for tables in recordings.iter_mut().map(|recording| &mut recording.tables) {
        let [nccl, own] = ["ncclDevKernel_AllReduce", "void vllm::cross_device_reduce_1stage<half>"]
            .map(|it| tables.names.intern(it));
        change_rows(&mut tables.kernels, |row| Kernel { name: if row.name == nccl { own } else { row.name }, ..row });
        tables.collectives.truncate(0);
    }
    assert_eq!(outline(&diagnose(recordings)), "Stragglers, [1] data_loading 30 ms");
}

#[test]
fn collectives_of_different_sizes_are_not_one() {
    let mut recordings = job(Witness::Full, SOUND, &slow());
    change_rows(&mut recordings[0].tables.collectives, |row| Collective { bytes: Some(7), ..row });
    expect!["88 of 88 communications could not be matched with another rank's"].assert_eq(&diagnose(recordings).reason);
}

#[test]
fn neither_clocks_nor_numbers_change_a_finding() {
    for (witness, faulty) in WITNESSES.into_iter().zip([slow(), SOUND.replace("load 1", "load 31"), slow()]) {
        let (mut recordings, plain) = (job(witness, SOUND, &faulty), diagnose(job(witness, SOUND, &faulty)));
        for (recording, millis) in recordings.iter_mut().zip([-20, 7000, 3, 20]) {
            move_to_a_drifting_host(recording, Nanos::from_millis(millis), (millis % 7) as f64 * 1e-5);
        }
        renumber(&mut recordings, &[3, 2, 0, 1]);
        assert_eq!(outline(&diagnose(recordings)), outline(&plain).replace("[2]", "[0]"), "{witness:?}");
    }
}

/// The prediction from a job's trace against the job that really has the change, within 2%.
#[track_caller]
fn check_prediction(witnesses: &[Witness], before: [&str; 2], changes: &Changes, after: &str) {
    for &witness in witnesses {
        let ask = |programs: [&str; 2], changes| {
            let trace = Trace::from_recordings(job(witness, programs[0], programs[1]));
            what_if(&trace, &Selection::default(), changes).unwrap()
        };
        let none = Changes::default();
        let (predicted, real) = (ask(before, changes), ask([after; 2], &none).measured_step_ns);
        assert!((predicted.measured_step_ns - real).0.abs() > real.0 / 20, "{witness:?}: the change does too little");
        assert!(
            (predicted.predicted_step_ns - real).0.abs() < real.0 / 50,
            "{witness:?}: {predicted:?} against {real:?}"
        );
    }
}

#[test]
fn predictions_come_true() {
    let fix = Changes { fixed_ranks: vec![2], ..Changes::default() };
    check_prediction(&WITNESSES, [SOUND, &slow()], &fix, SOUND);
    let long_load = SOUND.replace("load 1", "load 9");
    let no_loading = Changes { without_data_loading: true, ..Changes::default() };
    check_prediction(&WITNESSES, [&long_load; 2], &no_loading, &SOUND.replace("load 1", "load 0"));
    let no_sync = Changes { without_synchronisation: true, ..Changes::default() };
    check_prediction(&WITNESSES, [&long_load; 2], &no_sync, &long_load.replace(", sync", ""));
    // The first transfer was hidden, and no longer is.
    let slow_links = Changes { transfer_speed: Some(0.1), ..Changes::default() };
    check_prediction(&WITNESSES, [SOUND; 2], &slow_links, &SOUND.replace("all_reduce 3", "all_reduce 30"));
    // The host, which was far ahead, becomes the limit.
    let fast = Changes { scales: vec![("gem*".to_owned(), 0.01)], ..Changes::default() };
    check_prediction(&[Witness::Full, Witness::Profiler], [SOUND; 2], &fast, &SOUND.replace("0.5", "0.005"));
}

#[test]
fn a_host_that_a_full_queue_held_back_keeps_up_once_the_device_is_fixed() {
    let program = |length| {
        format!("kernels 700 {length}, all_reduce 3, kernels 700 {length}, all_reduce 3, wait, kernels 9 {length}")
    };
    let fix = Changes { fixed_ranks: vec![2], ..Changes::default() };
    check_prediction(&WITNESSES, [&program(0.05), &program(0.1)], &fix, &program(0.05));
}

#[test]
fn a_pattern_that_fits_nothing_is_refused() {
    let changes = Changes { scales: vec![("gem".to_owned(), 0.5)], ..Changes::default() };
    let refusal = what_if(&Trace::from_recordings(job(Witness::Full, SOUND, SOUND)), &Selection::default(), &changes);
    assert!(refusal.unwrap_err().to_string().contains("named like gem;"));
}

#[test]
fn a_job_with_no_straggler_is_told_what_holds_it_back() {
    let bottlenecks = |program: &str| {
        let analysis = analyze(&Trace::from_recordings(job(Witness::Full, program, program)), &Selection::default());
        analysis.unwrap().bottlenecks.iter().map(|it| it.kind).collect::<Vec<_>>()
    };
    assert_eq!(bottlenecks("kernels 40 1, all_reduce 0.5, wait, kernels 1 1"), [""; 0]);
    assert_eq!(bottlenecks("kernels 400 0.002, all_reduce 0.01, wait"), ["host_bound"]);
    assert_eq!(bottlenecks("load 60, kernels 40 1, all_reduce 0.5, wait, kernels 1 1"), ["input_pipeline"]);
    assert_eq!(bottlenecks("kernels 40 1, all_reduce 20, wait, kernels 1 1"), ["exposed_communication"]);
    assert_eq!(bottlenecks("load 20, kernels 40 1, all_reduce 0.5, wait, sync"), ["synchronisation", "input_pipeline"]);
}

/// One process that runs three kinds of kernel on each of three devices, and then waits for them all.
fn with_three_devices(length_ms: impl Fn(i32, usize) -> i64, blocks: impl Fn(i32) -> i64) -> Vec<Recording> {
    let mut recording = record(1, 0, Witness::Full, |_, _| String::new()).remove(0);
    let (tables, mut now, mut correlation) = (&mut recording.tables, RankTime(1_000_000_000), 0);
    for step in (0..6).map(Some) {
        let (start_ns, thread, mut free) = (now, Some(1), [now; 3]);
        let mut call = |tables: &mut Tables, name, start_ns, end: RankTime| {
            correlation += 1;
            let (name, duration_ns, correlation) = (tables.names.intern(name), Some(end - start_ns), Some(correlation));
            let kind = words::API;
            tables.spans.push(Span { step, start_ns, duration_ns, thread, kind, name, correlation, ..Span::default() });
            correlation
        };
        for (kind, name) in ["gemm", "softmax", "norm"].into_iter().enumerate() {
            for (device, free) in (0..).zip(&mut free) {
                now = now + Nanos(5_000);
                let (start, length) = (now.max(*free), Nanos::from_millis(length_ms(device, kind)));
                *free = start + length;
                let kernel = Kernel {
                    step,
                    start_ns: Some(start),
                    duration_ns: Some(length),
                    device: Some(device),
                    stream: Some(7),
                    name: tables.names.intern(name),
                    kind: words::KERNEL,
                    correlation: call(tables, "cudaLaunchKernel", now - Nanos(5_000), now),
                    grid: Some(tables.names.intern(&format!("[{},1,1]", blocks(device)))),
                    ..Kernel::default()
                };
                tables.kernels.push(kernel);
            }
        }
        for free in free {
            let end = now.max(free) + Nanos(5_000);
            call(tables, "cudaDeviceSynchronize", std::mem::replace(&mut now, end), end);
        }
        tables.steps.push(Step { step, start_ns, duration_ns: Some(now - start_ns), thread, ..Step::default() });
    }
    vec![recording]
}

#[test]
fn the_devices_of_one_process_are_peers() {
    let second_is_slow = |device, _| if device == 1 { 15 } else { 10 };
    let result = diagnose(with_three_devices(second_is_slow, |_| 64));
    assert_eq!(outline(&result), "Stragglers, [0] slow_device 15 ms");
    assert_eq!(result.findings[0].devices.iter().map(|gpu| gpu.index).collect::<Vec<_>>(), [1]);
    let with_larger_grids = with_three_devices(second_is_slow, |device| if device == 1 { 96 } else { 64 });
    assert_eq!(outline(&diagnose(with_larger_grids)), "Healthy");
    let at_one_kernel = with_three_devices(|device, kind| if (device, kind) == (1, 0) { 25 } else { 10 }, |_| 64);
    assert_eq!(outline(&diagnose(at_one_kernel)), "Healthy");
}

#[test]
fn extra_work_before_one_collective_is_taken_from_there() {
    let program = |first| format!("{first}, all_reduce 1, wait, kernels 40 1, all_reduce 1, wait, kernels 1 1, sync");
    let with = |faulty| outline(&diagnose(job(Witness::Full, &program("kernels 1 1"), &program(faulty))));
    assert_eq!(with("heavy 1 41"), "Stragglers, [2] more_work 30 ms");
    assert_eq!(with("kernels 1 41"), "Stragglers, [2] slow_device 40 ms");
}
