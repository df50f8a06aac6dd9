//! The same for jobs on GPUs. All ranks must run the same actions, with lengths of their own:
//!
//! - `kernels COUNT MS`, and `heavy COUNT MS` for the same operator on three times the input;
//! - `load MS`, `python MS`, and `sync`, which waits for the device;
//! - `all_reduce MS` on a stream of its own, which a later `wait` makes the computing stream wait for;
//! - `pair_reduce MS` on the computing stream, between ranks 0 and 1, 2 and 3, and so on.

use marey_format::internal::{
    Collective, Group, Kernel, NameId, Nanos, RankTime, Recording, Span, Step, Synchronization, Table, words,
};

use crate::{EPOCH, Random, THREAD, process};

const CALL: Nanos = Nanos(5_000);
const LAUNCH_DELAY: Nanos = Nanos(4_000);
const GAP: Nanos = Nanos(1_000);
const QUEUE: usize = 1024;
const COMPUTING: usize = 0;
const COMMUNICATING: usize = 1;

/// Who took the trace.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Witness {
    Full,
    /// Runs of kernels are merged and have no launches, but for step 2.
    Light,
    /// An older torch.profiler: no groups, no sequence numbers, and only the calls of waits.
    Profiler,
}

/// Runs `program(rank, step)`.
///
/// # Panics
/// If a program is misspelt.
pub fn record(ranks: usize, steps: i64, witness: Witness, program: impl Fn(usize, i64) -> String) -> Vec<Recording> {
    let mut runners: Vec<_> = (0..ranks).map(|rank| Runner::new(rank, ranks, witness)).collect();
    for step in 0..steps {
        let programs: Vec<_> = (0..ranks).map(|rank| program(rank, step)).collect();
        let mut programs: Vec<_> = programs.iter().map(|text| text.split(',')).collect();
        while let Some(actions) = programs.iter_mut().map(Iterator::next).collect::<Option<Vec<_>>>() {
            let arrivals: Vec<_> = runners.iter_mut().zip(actions).map(|(runner, action)| runner.act(action)).collect();
            for (rank, runner) in runners.iter_mut().enumerate() {
                let Some(own) = arrivals[rank] else { continue };
                let members =
                    if own.stream == COMPUTING { rank / 2 * 2..(rank / 2 * 2 + 2).min(ranks) } else { 0..ranks };
                let last = arrivals[members].iter().flatten().map(|it| it.start).max().unwrap_or(own.start);
                runner.finish(own, last + own.transfer);
            }
        }
        runners.iter_mut().for_each(Runner::mark);
    }
    runners.into_iter().map(|runner| runner.recording).collect()
}

#[derive(Clone, Copy)]
struct Arrival {
    stream: usize,
    launch: RankTime,
    start: RankTime,
    transfer: Nanos,
}

struct Runner {
    recording: Recording,
    witness: Witness,
    step: i64,
    step_start: RankTime,
    now: RankTime,
    free: [RankTime; 2],
    ends: Vec<RankTime>,
    correlation: i64,
    sequences: [i64; 2],
    run: Option<Kernel>,
}

impl Runner {
    fn new(rank: usize, world: usize, witness: Witness) -> Self {
        let mut process = process(rank, world);
        let pair = (rank / 2 * 2..(rank / 2 * 2 + 2).min(world)).map(|rank| rank as i32).collect();
        process.groups.insert(format!("pair {}", rank / 2), Group { ranks: pair, ..Group::default() });
        let (recording, ends) = (Recording { process, ..Recording::default() }, Vec::new());
        let (step_start, now, free) = (EPOCH, EPOCH, [EPOCH; 2]);
        Self { recording, witness, step: 0, step_start, now, free, ends, correlation: 0, sequences: [0; 2], run: None }
    }

    fn is_full(&self) -> bool {
        self.witness != Witness::Light || self.step == 2
    }

    fn act(&mut self, action: &str) -> Option<Arrival> {
        let mut parts = action.split_whitespace();
        let verb = parts.next().expect("an action has a verb");
        let numbers: Vec<f64> = parts.map(|number| number.parse().expect("a number")).collect();
        let length = Nanos((numbers.last().unwrap_or(&0.0) * 1e6) as i64);
        match verb {
            "kernels" | "heavy" => (0..numbers[0] as usize).for_each(|_| self.compute(length, verb == "heavy")),
            "load" => {
                self.now = self.now + length;
                self.span(words::DATA_LOADING, "DataLoader", self.now - length, None);
            }
            "python" => self.now = self.now + length,
            "sync" => {
                self.end_run();
                self.call("cudaStreamSynchronize", self.free[COMPUTING], true);
            }
            "wait" => self.order(COMPUTING, COMMUNICATING),
            "all_reduce" | "pair_reduce" => {
                self.end_run();
                let stream = if verb == "all_reduce" { COMMUNICATING } else { COMPUTING };
                if stream == COMMUNICATING {
                    self.order(COMMUNICATING, COMPUTING);
                }
                let start = self.launch(stream);
                return Some(Arrival { stream, launch: self.now, start, transfer: length });
            }
            _ => panic!("no such action: {action}"),
        }
        None
    }

    fn span(&mut self, kind: NameId, name: &str, start_ns: RankTime, input_elements: Option<i64>) {
        let name = self.recording.tables.names.intern(name);
        let (step, duration_ns, thread) = (Some(self.step), Some(self.now - start_ns), Some(THREAD));
        let correlation = (kind == words::API).then_some(self.correlation);
        let span =
            Span { step, start_ns, duration_ns, thread, kind, name, correlation, input_elements, ..Span::default() };
        self.recording.tables.spans.push(span);
    }

    fn call(&mut self, name: &str, until: RankTime, is_always_kept: bool) {
        let start = self.now;
        (self.now, self.correlation) = (self.now.max(until) + CALL, self.correlation + 1);
        if is_always_kept || self.is_full() {
            self.span(words::API, name, start, None);
        }
    }

    /// Returns when the work starts.
    fn launch(&mut self, stream: usize) -> RankTime {
        let room = self.ends.len().checked_sub(QUEUE).map_or(EPOCH, |oldest| self.ends[oldest]);
        self.call("cudaLaunchKernel", room, false);
        (self.now + LAUNCH_DELAY).max(self.free[stream] + GAP)
    }

    fn order(&mut self, stream: usize, after: usize) {
        self.call("cudaEventRecord", EPOCH, false);
        self.call("cudaStreamWaitEvent", EPOCH, false);
        self.free[stream] = self.free[stream].max(self.free[after]);
        if self.is_full() && self.witness != Witness::Profiler {
            self.recording.tables.syncs.push(Synchronization {
                start_ns: self.now,
                kind: words::STREAM_WAIT,
                correlation: Some(self.correlation),
                stream: Some(stream as i64),
                awaited_stream: Some(after as i64),
                awaited_correlation: Some(self.correlation - 1),
                ..Synchronization::default()
            });
        }
    }

    fn kernel(&mut self, name: &str, stream: usize, start: RankTime, end: RankTime) -> Kernel {
        self.free[stream] = end;
        self.ends.push(end);
        Kernel {
            step: Some(self.step),
            start_ns: Some(start),
            duration_ns: Some(end - start),
            device: Some(0),
            stream: Some(stream as i64),
            name: self.recording.tables.names.intern(name),
            kind: words::KERNEL,
            correlation: Some(self.correlation),
            ..Kernel::default()
        }
    }

    fn compute(&mut self, length: Nanos, is_heavy: bool) {
        let began = self.now;
        self.now = self.now + CALL;
        let start = self.launch(COMPUTING);
        let kernel = self.kernel(if is_heavy { "large_gemm" } else { "gemm" }, COMPUTING, start, start + length);
        if self.is_full() {
            self.span(words::OPERATOR, "aten::mm", began, Some(if is_heavy { 3000 } else { 1000 }));
            return self.recording.tables.kernels.push(kernel);
        }
        let run = self.run.get_or_insert(Kernel { name: words::BUSY, kind: words::BUSY, ..kernel });
        run.duration_ns = run.start_ns.map(|first| start + length - first);
        run.busy_ns = Some(run.busy_ns.unwrap_or_default() + length);
        run.kernel_count = Some(run.kernel_count.unwrap_or(0) + 1);
    }

    fn end_run(&mut self) {
        self.run.take().into_iter().for_each(|run| self.recording.tables.kernels.push(run));
    }

    fn finish(&mut self, Arrival { stream, launch, start, .. }: Arrival, end: RankTime) {
        let kernel = self.kernel("ncclDevKernel_AllReduce", stream, start, end);
        let Kernel { step, start_ns, duration_ns, device, correlation, .. } = kernel;
        let group =
            if stream == COMPUTING { format!("pair {}", self.recording.process.rank / 2) } else { "0".to_owned() };
        let (tables, is_named) = (&mut self.recording.tables, self.witness != Witness::Profiler);
        self.sequences[stream] += 1;
        tables.kernels.push(kernel);
        tables.collectives.push(Collective {
            step,
            start_ns,
            duration_ns,
            group_name: is_named.then(|| tables.names.intern(&group)),
            sequence: is_named.then_some(self.sequences[stream]),
            op: words::ALL_REDUCE,
            bytes: Some(1_000_000 << stream),
            launch_ns: Some(launch),
            correlation,
            thread: Some(THREAD),
            device,
            stream: kernel.stream,
            ..Collective::default()
        });
    }

    fn mark(&mut self) {
        self.end_run();
        self.now = self.now + CALL;
        self.recording.tables.steps.push(Step {
            step: Some(self.step),
            start_ns: self.step_start,
            duration_ns: Some(self.now - self.step_start),
            detail: Some(if self.is_full() { words::FULL } else { words::LIGHT }),
            thread: Some(THREAD),
            ..Step::default()
        });
        (self.step, self.step_start) = (self.step + 1, self.now);
    }
}

/// Eight steps on two to four ranks, with every kind of action in a random order and with random lengths.
pub fn random_job(seed: u64) -> Vec<Recording> {
    let mut random = Random(seed);
    let (ranks, witness) = (2 + random.below(3), [Witness::Full, Witness::Light, Witness::Profiler][random.below(3)]);
    let plan: Vec<_> =
        (0..8).map(|_| (random.below(6), 1 + random.below(4), [1, 2, 3, 8, 20, 150][random.below(6)])).collect();
    record(ranks, 8, witness, |rank, step| {
        let mut random = Random(seed ^ ((rank as u64) << 32) ^ ((step as u64) << 40));
        let phase = |&(kind, transfer, count): &(usize, usize, usize)| {
            let between = match kind {
                0 | 1 => format!("all_reduce {transfer}"),
                2 if witness != Witness::Profiler => format!("pair_reduce {transfer}"),
                3 => "sync".to_owned(),
                4 => format!("load {}", random.below(9)),
                _ => "wait".to_owned(),
            };
            format!(
                "kernels {count} 0.{:03}, python 0.{}, {between}",
                1 + random.below(6000 / count.max(20)),
                random.below(9)
            )
        };
        plan.iter().map(phase).collect::<Vec<_>>().join(", ") + ", all_reduce 1, wait, kernels 1 1"
    })
}
