//! Hangs that need GPUs, on constructed tables.

use marey_diagnose::hang;
use marey_format::Trace;
use marey_format::internal::{
    Collective, Group, Kernel, NameId, Nanos, Process, RankTime, Recording, Source, Stack, Table, words,
};

const SECOND: i64 = 1_000_000_000;

/// A rank is its calls, such as `a1` for all-reduce 1 of group `a`, `a>2` for a send to rank 2 and `a<2` for a
/// receive. A call that ends in `?` is unfinished, and one that ends in `!` has also begun. `gemm` and `nccl` are
/// unfinished kernels, and `-` is a rank with no record. Groups `a` and `c` have all ranks; `b` is pairs.
fn job(ranks: &[&str], describe: impl Fn(&mut Process)) -> Trace {
    let size = ranks.len() as i32;
    let record = |(rank, text): (i32, &&str)| {
        let mut recording = Recording { process: Process::new(format!("p{rank}"), rank), ..Recording::default() };
        let Recording { process, tables, .. } = &mut recording;
        for (name, ranks) in [("a", 0..size), ("b", rank & !1..size.min((rank | 1) + 1)), ("c", 0..size)] {
            process.groups.insert(name.to_owned(), Group { ranks: ranks.collect(), ..Group::default() });
        }
        describe(process);
        for (at, word) in (0..).zip(text.split_whitespace()) {
            if matches!(word, "gemm" | "nccl") {
                let (name, stream) = (tables.names.intern(word), Some(word.starts_with('g').into()));
                tables.kernels.push(Kernel { name, stream, correlation: Some(at), ..Kernel::default() });
                continue;
            }
            let number: i32 = word.trim_matches(|letter: char| !letter.is_ascii_digit()).parse().unwrap();
            let op = [('>', words::SEND), ('<', words::RECV)].into_iter().find(|(sign, _)| word.contains(*sign));
            tables.collectives.push(Collective {
                op: op.map_or(words::ALL_REDUCE, |(_, op)| op),
                group_name: Some(tables.names.intern(&word[..1])),
                sequence: op.is_none().then_some(number.into()),
                peer: op.map(|_| number),
                launch_ns: Some(RankTime(at)),
                start_ns: (!word.ends_with('?')).then_some(RankTime(at)),
                duration_ns: (!word.ends_with(['?', '!'])).then_some(Nanos(1)),
                device: Some(0),
                ..Collective::default()
            });
        }
        recording
    };
    Trace::from_recordings((0..).zip(ranks).filter(|(_, text)| **text != "-").map(record).collect())
}

fn as_dump(process: &mut Process) {
    (process.source, process.closed) = (Some(Source { format: "flight_recorder".into(), file: String::new() }), true);
}

/// The verdict, then each culprit's state, and each suspect's with a question mark.
fn verdict(trace: &Trace) -> String {
    let result = hang(trace, RankTime(0)).unwrap();
    assert!(result.to_string().lines().all(|line| line.len() <= 100));
    let json = serde_json::to_value(&result).unwrap();
    let state = |rank: &serde_json::Value| {
        let number = rank["rank"].as_i64()? as i32;
        let doubt = [(&result.culprits, ""), (&result.suspects, "?")].into_iter().find(|it| it.0.contains(&number))?.1;
        Some(format!(" {number}:{}{doubt}", rank["state"].as_str()?))
    };
    json["verdict"].as_str().unwrap().to_owned()
        + &json["ranks"].as_array().unwrap().iter().filter_map(state).collect::<String>()
}

#[track_caller]
fn dumped(ranks: &[&str], expected: &str) {
    assert_eq!(verdict(&job(ranks, as_dump)), expected);
}

/// Of a job that was killed, with the second of each rank's last heartbeat.
#[track_caller]
fn recorded(ranks: &[&str], heartbeats: &[i64], expected: &str) {
    let beat = |process: &mut Process| process.updated_ns = Some(RankTime(heartbeats[process.rank as usize] * SECOND));
    assert_eq!(verdict(&job(ranks, beat)), expected);
}

#[test]
fn a_rank_that_only_passes_the_wait_on_is_not_blamed() {
    dumped(&["b1 a1?", "b1 a1?", "b1?", ""], "hung 3:never_called");
}

#[test]
fn when_all_arrived_nobody_is_blamed() {
    dumped(&["b1?", "b1? a1?", "b1 a1?", "b1 a1?"], "hung 0:all_arrived? 1:all_arrived?");
    recorded(&["a1? nccl gemm", "a1? nccl gemm"], &[60, 60], "hung 0:all_arrived? 1:all_arrived?");
}

#[test]
fn a_rank_that_stopped_calling_behind_a_stuck_collective_failed_unless_it_may_be_logging() {
    dumped(&["a1? a2?", "a1?", "a1? a2?"], "hung 1:never_called");
    dumped(&["a1?", "a1? a2?", "a1? a2?"], "hung 0:all_arrived? 1:all_arrived? 2:all_arrived?");
}

#[test]
fn a_device_that_never_began_the_collective_is_stuck_before_it() {
    dumped(&["a1!", "a1?", "a1!"], "hung 1:stuck_in_kernel");
}

#[test]
fn a_stuck_kernel_is_told_from_those_queued_behind_a_collective() {
    recorded(&["a1? nccl gemm", "gemm a1? nccl", "a1? nccl gemm"], &[60; 3], "hung 1:stuck_in_kernel");
    recorded(&["gemm"], &[60], "hung 0:stuck_in_kernel");
}

#[test]
fn ranks_in_one_unknown_kernel_may_be_waiting_in_it() {
    recorded(&["gemm", "gemm", ""], &[60; 3], "hung 0:stuck_in_kernel? 1:stuck_in_kernel?");
}

#[test]
fn the_heartbeat_tells_dead_from_stuck_on_the_host() {
    recorded(&["a1?", ""], &[60, 60], "hung 1:stuck_on_host");
    recorded(&["a1?", ""], &[60, 0], "hung 1:dead");
    recorded(&["a1?", "a1?"], &[60, 0], "hung 1:dead");
    recorded(&["a1?", ""], &[8, 0], "hung 1:never_called");
}

#[test]
fn a_rank_that_died_of_waiting_is_not_blamed() {
    recorded(&["a1?", "", "a1?"], &[2, 60, 60], "hung 1:stuck_on_host");
}

#[test]
fn a_job_that_was_killed_as_it_ran_blames_nobody() {
    recorded(&["a1 a2?", "a1"], &[0, 0], "inconclusive 1:never_called?");
    recorded(&["a1", "a1"], &[0, 0], "not_hung");
}

#[test]
fn a_rank_that_others_got_past_has_failed() {
    dumped(&["a1 a2?", "a1?", "a1 a2?"], "hung 1:left_behind");
    dumped(&["a1 a2 a3?", "a1? a2? a3?", "a1? a2? a3?", "a1 a2 a3?"], "hung 1:left_behind 2:left_behind");
    // Either may have been cut off by the other.
    dumped(&["a1 a2?", "a1?", "a1?"], "hung 1:all_arrived? 2:all_arrived?");
}

#[test]
fn dumps_of_different_moments_blame_nobody() {
    dumped(&["a1 a2?", "a1 a2 a3 a4 a5?"], "inconclusive 0:left_behind?");
    dumped(&["a1 a2", "a1 a2"], "not_hung");
    dumped(&["", ""], "inconclusive");
}

#[test]
fn an_open_send_is_no_excuse_if_a_peer_went_on_with_one() {
    dumped(&["a>2? b1?", "a>3?", "a<1?", "a<0? a<0?"], "hung 1:never_called");
    // Here another rank explains the send.
    dumped(&["a>2? b1?", "a>2?", "", ""], "hung 1:never_called? 2:never_called");
}

#[test]
fn a_mismatch_is_found_though_a_member_left_no_record() {
    let mut recordings: Vec<_> = (0..3).map(|at| job(&["a1?", "a1?", "a1?", "-"], as_dump).read(at).unwrap()).collect();
    recordings[1].tables.collectives.op.set(0, words::ALL_GATHER);
    assert_eq!(verdict(&Trace::from_recordings(recordings)), "hung 1:mismatch 3:no_record?");
}

#[test]
fn in_a_cycle_the_few_who_went_elsewhere_are_blamed() {
    dumped(&["a1?", "a1?", "a1?", "c1?"], "hung 3:deadlock");
    dumped(&["a1?", "a1?", "a1?", "b1?"], "hung 2:deadlock 3:deadlock");
    dumped(&["a>1?", "a>0?"], "hung 0:deadlock 1:deadlock");
    dumped(&["a>1?", "b1?"], "hung 0:deadlock 1:deadlock?");
    dumped(&["a>1? a<1?", "b1? b2?"], "hung 0:deadlock? 1:deadlock?");
}

#[test]
fn a_rank_that_only_posted_its_receive_makes_a_deadlock_unsure() {
    let stalled_in = |frames: [&str; 2]| {
        let stall = |process: &mut Process| {
            let stack = Stack { is_training: true, frames: vec![frames[process.rank as usize].to_owned()] };
            process.groups.get_mut("a").unwrap().backend = Some("gloo".to_owned());
            process.stall.get_or_insert_default().stacks.push(stack);
            process.updated_ns = Some(RankTime(60 * SECOND));
        };
        verdict(&job(&["a<1?", "a<0?"], stall))
    };
    let receive = "recv (distributed_c10d.py:3000)";
    assert_eq!(stalled_in([receive, receive]), "hung 0:deadlock 1:deadlock");
    assert_eq!(stalled_in(["load (train.py:12)", receive]), "hung 0:deadlock? 1:deadlock?");
}

#[test]
fn a_rank_that_is_saving_a_checkpoint_is_only_a_suspect_for_half_an_hour() {
    let culprits = |frame: &str, seconds: i64| {
        let stall = |process: &mut Process| {
            process
                .stall
                .get_or_insert_default()
                .stacks
                .push(Stack { is_training: true, frames: vec![frame.to_owned()] });
            process.updated_ns = Some(RankTime::wall_clock());
        };
        let result = hang(&job(&["a1", "a1 a2?"], stall), RankTime(seconds * SECOND)).unwrap();
        (result.culprits, result.suspects)
    };
    let save = "save (torch/serialization.py:900)";
    assert_eq!(culprits(save, 60), (vec![], vec![0]));
    assert_eq!(culprits(save, 3600), (vec![0], vec![]));
    assert_eq!(culprits("load (train.py:12)", 60), (vec![0], vec![]));
}

#[test]
fn one_rank_with_no_record_can_be_the_root_and_several_are_suspects() {
    dumped(&["a1?", "-", "a1?", "a1?"], "hung 1:no_record");
    dumped(&["a1?", "-", "-", "a1?"], "hung 1:no_record? 2:no_record?");
    dumped(&["a1?", "-", "", "a1?"], "hung 1:no_record? 2:never_called");
}

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound
    }
}

/// A correct program whose faulty ranks stop launching. The other hosts run some way ahead of their devices, which
/// work in order. Returns each rank's text, and the faulty ranks that another waits for.
fn simulate(random: &mut Random, size: usize, faults: usize) -> (Vec<String>, Vec<i32>) {
    let stops: Vec<_> = (0..faults).map(|_| (random.below(size), 5 + random.below(20))).collect();
    let (mut texts, mut counts) = (vec![String::new(); size], vec![0; size / 2 + 1]);
    let mut ahead: Vec<_> = (0..size).map(|_| 1 + random.below(6)).collect();
    let (mut is_blocked, mut wanted) = (vec![false; size], Vec::new());
    for turn in 0..60 {
        let (one, other) = (random.below(size), random.below(size));
        let mut count = |group: usize| {
            counts[group] += 1;
            counts[group]
        };
        let calls: Vec<_> = match random.below(8) {
            0 => (0..size).zip(std::iter::repeat(format!("a{}", count(size / 2)))).collect(),
            1..4 if one != other => vec![(one, format!("a>{other}")), (other, format!("a<{one}"))],
            _ => [one, one ^ 1].into_iter().zip(std::iter::repeat(format!("b{}", count(one / 2)))).collect(),
        };
        let has_stopped = |rank: usize| stops.iter().any(|&(faulty, at)| faulty == rank && turn >= at);
        let is_stuck = calls.iter().any(|&(rank, _)| is_blocked[rank] || has_stopped(rank));
        let callers: Vec<_> = calls.iter().filter(|(rank, _)| !has_stopped(*rank) && ahead[*rank] > 0).collect();
        wanted.extend(
            calls.iter().map(|it| it.0).filter(|&it| has_stopped(it) && !callers.is_empty()).map(|it| it as i32),
        );
        for (rank, word) in callers {
            texts[*rank] += &format!(" {word}{}", if is_stuck { "?" } else { "" });
            is_blocked[*rank] |= is_stuck;
            ahead[*rank] -= usize::from(is_stuck);
        }
    }
    wanted.sort_unstable();
    wanted.dedup();
    (texts, wanted)
}

#[test]
fn in_random_jobs_only_faulty_ranks_are_blamed_and_a_lone_one_always() {
    let mut random = Random(1);
    for case in 0..1500 {
        let (size, faults) = (2 + 2 * random.below(6), 1 + case % 3);
        let (mut texts, faulty) = simulate(&mut random, size, faults);
        if case % 2 == 0 {
            let unfinished =
                |text: &String| text.split(' ').filter(|it| it.ends_with('?')).collect::<Vec<_>>().join(" ");
            texts = texts.iter().map(unfinished).collect();
        }
        let texts: Vec<_> = texts.iter().map(String::as_str).collect();
        let culprits = hang(&job(&texts, as_dump), RankTime(0)).unwrap().culprits;
        let is_complete = if faults == 1 { culprits == faulty } else { culprits.is_empty() == faulty.is_empty() };
        assert!(
            is_complete && culprits.iter().all(|it| faulty.contains(it)),
            "{culprits:?} for {faulty:?} in {texts:#?}"
        );
    }
}

#[test]
fn absurd_tables_give_an_answer_that_holds_together() {
    const NUMBERS: [i64; 7] = [0, 1, 2, 3, -1, i64::MAX, i64::MIN];
    const OPS: [NameId; 5] = [words::ALL_REDUCE, words::BROADCAST, words::SEND, words::RECV, words::UNKNOWN];
    let mut random = Random(2);
    for case in 0..2000 {
        let mut number = || NUMBERS.get(random.below(NUMBERS.len() + 2)).copied();
        let mut record = |rank: i32| {
            let mut recording = Recording { process: Process::new("p", rank), ..Recording::default() };
            let Recording { process, tables, .. } = &mut recording;
            let ranks = (0..4).filter_map(|_| Some(number()? as i32)).collect();
            process.groups.insert(String::new(), Group { ranks, ..Group::default() });
            (process.closed, process.updated_ns) = (number() > Some(0), number().map(RankTime));
            if case % 2 == 0 {
                as_dump(process);
            }
            for _ in 0..6 {
                tables.collectives.push(Collective {
                    op: OPS[number().unwrap_or(0).rem_euclid(5) as usize],
                    sequence: number(),
                    peer: number().map(|peer| peer as i32),
                    bytes: number(),
                    launch_ns: number().map(RankTime),
                    start_ns: number().map(RankTime),
                    duration_ns: number().filter(|&it| it != 0 && it != 2).map(Nanos),
                    ..Collective::default()
                });
            }
            recording
        };
        let result = hang(&Trace::from_recordings((0..4).map(&mut record).collect()), RankTime(0)).unwrap();
        assert!(result.culprits.iter().all(|rank| !result.suspects.contains(rank)));
        assert!(result.culprits.is_empty() || ["Hung", "Crashed"].iter().any(|it| result.to_string().starts_with(it)));
    }
}
