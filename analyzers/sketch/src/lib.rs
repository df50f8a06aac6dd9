//! Small traces for tests, written as what each rank does in a step.
//!
//! A program is a list of actions with times in milliseconds, such as `load 5, work 20, all_reduce 2`:
//!
//! - `work MS`, `heavy MS` (the same operator on three times the input), `python MS` (no operator), `load MS`,
//!   `gc MS`, `sleep MS`, and `contended MS` (work that spends as long again in the run queue);
//! - `all_reduce MS`, `all_gather MS` and `broadcast MS`, and `launch MS` for an all-reduce that a later `wait` awaits;
//! - `send RANK` and `recv RANK`, which take a millisecond once both sides are there.

pub mod damage;
pub mod gpu;
pub mod script;

use std::collections::BTreeMap;

use marey_format::Trace;
use marey_format::internal::{
    Collective, Group, Kernel, NameId, Nanos, OsProcess, Process, RankTime, Recording, Span, Step, Table, ThreadTime,
    words,
};

const EPOCH: RankTime = RankTime(1_700_000_000_000_000_000);
const THREAD: i64 = 7;

/// A job whose ranks each repeat one program.
pub fn repeat(programs: &[&str], steps: i64) -> Trace {
    Trace::from_recordings(record(programs.len(), steps, true, |rank, _| programs[rank].to_owned()))
}

/// Runs `program(rank, step)` on one host.
///
/// # Panics
/// If a program is misspelt, or the job would hang.
pub fn record(ranks: usize, steps: i64, full: bool, program: impl Fn(usize, i64) -> String) -> Vec<Recording> {
    let mut runners: Vec<_> = (0..ranks).map(|rank| Runner::new(rank, ranks, full)).collect();
    let actions = |rank| {
        let programs: Vec<_> = (0..steps).map(|step| program(rank, step) + ", mark").collect();
        let text = programs.join(", ").replace("all_reduce", "launch_and_wait");
        text.split(',').map(|action| action.trim().to_owned()).collect::<Vec<_>>()
    };
    let mut programs: Vec<_> = (0..ranks).map(|rank| actions(rank).into_iter().peekable()).collect();
    let mut arrivals = Arrivals::new();
    while runners.iter().any(|runner| runner.step < steps) {
        let mut progressed = false;
        for (runner, actions) in runners.iter_mut().zip(&mut programs) {
            while runner.finish_waiting(&arrivals)
                && let Some(action) = actions.next()
            {
                runner.act(&action, &mut arrivals);
                progressed = true;
            }
        }
        assert!(progressed, "the sketched job hangs");
    }
    runners.into_iter().map(|runner| runner.recording).collect()
}

/// Moves a recording to a host of its own, whose clock is ahead by `offset`.
pub fn move_to_another_host(recording: &mut Recording, offset: Nanos) {
    move_to_a_drifting_host(recording, offset, 0.0);
}

/// That clock also gains `drift` in each nanosecond.
pub fn move_to_a_drifting_host(recording: &mut Recording, offset: Nanos, drift: f64) {
    let (process, tables) = (&mut recording.process, &mut recording.tables);
    process.os_process = Some(OsProcess { boot_id: process.name.clone(), ..OsProcess::default() });
    let at = |time: RankTime| time + offset + Nanos(((time - EPOCH).0 as f64 * drift) as i64);
    let lasting = |start: Option<RankTime>, length: Option<Nanos>| Some(at(start? + length?) - at(start?));
    change_rows(&mut tables.steps, |row| Step {
        start_ns: at(row.start_ns),
        duration_ns: lasting(Some(row.start_ns), row.duration_ns),
        ..row
    });
    change_rows(&mut tables.spans, |row| Span {
        start_ns: at(row.start_ns),
        duration_ns: lasting(Some(row.start_ns), row.duration_ns),
        ..row
    });
    change_rows(&mut tables.thread_times, |row| ThreadTime { start_ns: at(row.start_ns), ..row });
    change_rows(&mut tables.kernels, |row| Kernel {
        start_ns: row.start_ns.map(at),
        duration_ns: lasting(row.start_ns, row.duration_ns),
        ..row
    });
    change_rows(&mut tables.collectives, |row| Collective {
        start_ns: row.start_ns.map(at),
        duration_ns: lasting(row.start_ns, row.duration_ns),
        launch_ns: row.launch_ns.map(at),
        ..row
    });
}

/// Gives rank `r` the number `numbers[r]`.
pub fn renumber(recordings: &mut [Recording], numbers: &[i32]) {
    for Recording { process, tables, .. } in recordings {
        process.rank = numbers[process.rank as usize];
        for Group { ranks, .. } in process.groups.values_mut() {
            *ranks = ranks.iter().map(|&rank| numbers[rank as usize]).collect();
        }
        change_rows(&mut tables.collectives, |row| Collective {
            peer: row.peer.map(|peer| numbers[peer as usize]),
            ..row
        });
    }
}

fn process(rank: usize, world: usize) -> Process {
    Process {
        world_size: Some(world as i32),
        host: Some("node".to_owned()),
        os_process: Some(OsProcess { boot_id: "boot".to_owned(), ..OsProcess::default() }),
        clock_origin_ns: Some(0),
        closed: true,
        groups: [("0".to_owned(), Group { ranks: (0..world as i32).collect(), ..Group::default() })].into(),
        ..Process::new(format!("rank{rank}"), rank as i32)
    }
}

pub fn change_rows<T: Table>(table: &mut T, change: impl FnMut(T::Row) -> T::Row) {
    let rows: Vec<_> = table.rows().map(change).collect();
    table.truncate(0);
    rows.into_iter().for_each(|row| table.push(row));
}

/// The ranks of a message, if it is one, and its sequence number.
type Key = (Option<(usize, usize)>, i64);
type Arrivals = BTreeMap<Key, Vec<RankTime>>;

struct Runner {
    recording: Recording,
    rank: usize,
    world: usize,
    full: bool,
    step: i64,
    step_start: RankTime,
    now: RankTime,
    cpu: Nanos,
    run_queue: Nanos,
    sequences: BTreeMap<Option<(usize, usize)>, i64>,
    /// Launched calls, each with the length of its transfer as its duration.
    pending: Vec<(Key, Collective)>,
    waiting: bool,
}

impl Runner {
    fn new(rank: usize, world: usize, full: bool) -> Self {
        let mut runner = Self {
            recording: Recording { process: process(rank, world), ..Recording::default() },
            rank,
            world,
            full,
            step: 0,
            step_start: EPOCH,
            now: EPOCH,
            cpu: Nanos(0),
            run_queue: Nanos(0),
            sequences: BTreeMap::new(),
            pending: Vec::new(),
            waiting: false,
        };
        runner.read_counters();
        runner
    }

    fn act(&mut self, action: &str, arrivals: &mut Arrivals) {
        let (verb, number) = action.split_once(' ').unwrap_or((action, "0"));
        let number: f64 = number.parse().expect("an action is a word and a number");
        let (length, peer, none) = (Nanos((number * 1e6) as i64), number as usize, Nanos(0));
        let message = Nanos::from_millis(1);
        match verb {
            "work" => self.span(words::OPERATOR, "aten::mm", 1000, [length, none, none]),
            "heavy" => self.span(words::OPERATOR, "aten::mm", 3000, [length, none, none]),
            "contended" => self.span(words::OPERATOR, "aten::mm", 1000, [length, length, none]),
            "load" => self.span(words::DATA_LOADING, "DataLoader", 0, [none, none, length]),
            "gc" => self.span(words::GC, "generation 2", 0, [length, none, none]),
            "python" => self.pass([length, none, none]),
            "sleep" => self.pass([none, none, length]),
            "launch" | "launch_and_wait" => self.launch(words::ALL_REDUCE, None, length, arrivals),
            "broadcast" => self.launch(words::BROADCAST, None, length, arrivals),
            "all_gather" => self.launch(words::ALL_GATHER, None, length, arrivals),
            "send" => self.launch(words::SEND, Some((self.rank, peer)), message, arrivals),
            "recv" => self.launch(words::RECV, Some((peer, self.rank)), message, arrivals),
            "wait" => {}
            "mark" => self.mark(),
            _ => panic!("no such action: {action}"),
        }
        self.waiting = matches!(verb, "launch_and_wait" | "broadcast" | "all_gather" | "send" | "recv" | "wait");
    }

    fn pass(&mut self, [running, queued, asleep]: [Nanos; 3]) {
        self.now = self.now + running + queued + asleep;
        self.cpu += running;
        self.run_queue += queued;
    }

    fn span(&mut self, kind: NameId, name: &str, elements: i64, times: [Nanos; 3]) {
        let (start_ns, is_operator) = (self.now, kind == words::OPERATOR);
        if is_operator {
            self.pass(times);
        } else {
            self.read_counters();
            self.pass(times);
            self.read_counters();
        }
        if self.full || !is_operator {
            let name = self.recording.tables.names.intern(name);
            let (step, duration_ns, thread) = (Some(self.step), Some(self.now - start_ns), Some(THREAD));
            let input_elements = is_operator.then_some(elements);
            let span = Span { step, start_ns, duration_ns, thread, kind, name, input_elements, ..Span::default() };
            self.recording.tables.spans.push(span);
        }
    }

    fn launch(&mut self, op: NameId, route: Option<(usize, usize)>, transfer: Nanos, arrivals: &mut Arrivals) {
        self.read_counters();
        let sequence = *self.sequences.entry(route).and_modify(|count| *count += 1).or_default();
        arrivals.entry((route, sequence)).or_default().push(self.now);
        let call = Collective {
            step: Some(self.step),
            start_ns: Some(self.now),
            duration_ns: Some(transfer),
            group_name: Some(self.recording.tables.names.intern("0")),
            sequence: Some(sequence),
            op,
            bytes: Some(1024),
            peer: route.map(|(source, destination)| (source + destination - self.rank) as i32),
            launch_ns: Some(self.now),
            thread: Some(THREAD),
            ..Collective::default()
        };
        self.pending.push(((route, sequence), call));
    }

    /// False while a peer has yet to arrive.
    fn finish_waiting(&mut self, arrivals: &Arrivals) -> bool {
        if !self.waiting {
            return true;
        }
        if self.pending.iter().any(|(key, _)| arrivals[key].len() < key.0.map_or(self.world, |_| 2)) {
            return false;
        }
        for (key, call) in std::mem::take(&mut self.pending) {
            let last_arrival = arrivals[&key].iter().copied().max().unwrap_or(EPOCH);
            let end = last_arrival + call.duration_ns.unwrap_or_default();
            self.now = self.now.max(end);
            let duration_ns = call.start_ns.map(|start| end - start);
            self.recording.tables.collectives.push(Collective { duration_ns, ..call });
        }
        self.waiting = false;
        true
    }

    fn mark(&mut self) {
        self.read_counters();
        self.recording.tables.steps.push(Step {
            step: Some(self.step),
            start_ns: self.step_start,
            duration_ns: Some(self.now - self.step_start),
            detail: Some(if self.full { words::FULL } else { words::LIGHT }),
            thread: Some(THREAD),
            ..Step::default()
        });
        (self.step, self.step_start) = (self.step + 1, self.now);
    }

    fn read_counters(&mut self) {
        self.recording.tables.thread_times.push(ThreadTime {
            step: Some(self.step),
            start_ns: self.now,
            duration_ns: None,
            thread: THREAD,
            cpu_ns: self.cpu,
            run_queue_ns: Some(self.run_queue),
        });
    }
}

/// A seeded generator (SplitMix64), so that a failing case can be run again.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        ((mixed ^ (mixed >> 31)) % bound as u64) as usize
    }
}

/// Eight steps on two to four ranks, with every kind of action in a random order and with random lengths.
pub fn random_job(seed: u64) -> Vec<Recording> {
    let mut random = Random(seed);
    let (ranks, full) = (2 + random.below(3), random.below(2) == 0);
    let plan: Vec<_> = (0..6).map(|_| (random.below(5), random.below(ranks), 1 + random.below(4))).collect();
    record(ranks, 8, full, |rank, step| {
        let mut random = Random(seed ^ ((rank as u64) << 32) ^ ((step as u64) << 40));
        let phase = |&(kind, source, transfer): &(usize, usize, usize)| {
            let verb = ["work", "heavy", "python", "load", "gc", "sleep", "contended"][random.below(7)];
            let destination = (source + 1) % ranks;
            let communication = match kind {
                0 => format!("all_reduce {transfer}"),
                1 => format!("broadcast {transfer}"),
                2 if rank == source => format!("wait, send {destination}"),
                2 if rank == destination => format!("wait, recv {source}"),
                2 => "wait".to_owned(),
                _ => format!("launch {transfer}"),
            };
            format!("{verb} {}.{:03}, {communication}", 1 + random.below(20), random.below(1000))
        };
        plan.iter().map(phase).collect::<Vec<_>>().join(", ") + ", all_reduce 1, work 1"
    })
}
