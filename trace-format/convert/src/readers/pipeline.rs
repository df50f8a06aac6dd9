//! Operation-level traces of pipeline-parallel jobs, as ByteDance's StragglerAnalysis publishes them: one Parquet
//! table with a row for each forward pass, backward pass and communication of each worker.
//!
//! Passes become kernels, and communications become kernels with collectives. There is no host.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Float64Type};
use arrow_array::{Array, RecordBatch};
use marey_format::internal::{Collective, Column, Kernel, NameId, Names, Nanos, RankTime, Step, words};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use rustc_hash::FxHashSet;

use crate::base::error::Error;
use crate::base::progress::Progress;
use crate::stage::UNTIMED;
use crate::stage::{CaptureId, Stage};

const COLUMNS: [&str; 7] = ["dp_rank", "stage", "rank", "step", "optype", "start_ts", "duration"];
const MAX_ROWS: usize = 20_000_000;
/// Each worker lists all the others in its description.
const MAX_WORKERS: usize = 8192;
/// Summed over the workers.
const MAX_STEPS: usize = 1_000_000;
const MAX_NAMES: usize = 10_000;
/// A worker runs a few operations at once. Further ones share the last stream.
const MAX_STREAMS: usize = 64;
/// The source's clock starts again in each step, so the steps are laid out one after another, this far apart.
const BETWEEN_STEPS: Nanos = Nanos::from_millis(1000);
/// Times are 32-bit floats, so an operation may seem to start a little before the last has ended.
const ROUNDING: Nanos = Nanos(200_000);

type Table = ParquetRecordBatchReaderBuilder<File>;

#[derive(Clone, Copy)]
struct Operation {
    rank: i32,
    step: i64,
    start: Nanos,
    duration: Nanos,
    name: NameId,
    worker: Worker,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Worker {
    replica: i64,
    stage: i64,
}

/// A send or a receive between two stages.
struct Message {
    op: NameId,
    pass: &'static str,
    other_stage: i64,
}

/// Parquet names its columns at the end, so the first bytes are not enough.
pub(crate) fn recognises(path: &Path, head: &[u8]) -> bool {
    let has_columns = |table: Table| COLUMNS.iter().all(|column| table.schema().column_with_name(column).is_some());
    head.starts_with(b"PAR1") && catch_unwind(|| open(path).is_ok_and(has_columns)).unwrap_or(false)
}

fn open(path: &Path) -> Result<Table, String> {
    Table::try_new(File::open(path).map_err(|error| error.to_string())?).map_err(|error| error.to_string())
}

pub(crate) fn read(path: &Path, stage: &mut Stage, progress: &Progress) -> Result<(), Error> {
    let mut names = Names::default();
    // Parquet's decoder panics on some corrupt input.
    let read = catch_unwind(AssertUnwindSafe(|| read_rows(path, &mut names, progress)));
    let read = read.unwrap_or_else(|_| Err("its contents are corrupt".to_owned()));
    let (mut operations, incomplete) = read.map_err(|reason| Error::refused(path, reason))?;
    progress.check()?;
    operations.sort_by_key(|operation| (operation.rank, operation.step, operation.start, operation.duration));
    if operations.chunk_by(|a, b| (a.rank, a.step) == (b.rank, b.step)).count() > MAX_STEPS {
        return Err(Error::refused(
            path,
            format!("its workers have over {MAX_STEPS} steps in all, which is the limit"),
        ));
    }

    let origins = lay_out_steps(&operations);
    let mut job = Job::new(names, &operations);
    let is_partial = job.ranks.values().max().is_some_and(|&highest| highest as usize >= job.ranks.len());
    for of_rank in operations.chunk_by(|a, b| a.rank == b.rank) {
        let id = stage.add_capture();
        for of_step in of_rank.chunk_by(|a, b| a.step == b.step) {
            progress.check()?;
            job.add_step(of_step, origins[&of_step[0].step], id, stage);
        }
        let capture = stage.capture(id);
        capture.rank = Some(of_rank[0].rank);
        capture.base = Some(Nanos(0));
        capture.has_separate_steps = true;
        capture.process.clock = Some("job".to_owned());
        capture.count(UNTIMED, if id == 0 { incomplete } else { 0 });
        if is_partial {
            capture.warn("this kind of trace has one rank of each tensor-parallel group, which stands for all of it");
        }
    }
    for (name, ranks) in job.groups {
        let members: Arc<[i32]> = ranks.iter().copied().collect();
        for capture in &mut stage.captures {
            if capture.rank.is_some_and(|rank| ranks.contains(&rank)) {
                capture.process.groups.entry(name.clone()).or_default().ranks = Arc::clone(&members);
            }
        }
    }
    stage.check()
}

/// When each step's clock starts.
fn lay_out_steps(operations: &[Operation]) -> BTreeMap<i64, RankTime> {
    let mut lengths = BTreeMap::<i64, Nanos>::new();
    for operation in operations {
        let length = lengths.entry(operation.step).or_default();
        *length = (*length).max(operation.start + operation.duration);
    }
    let mut origins = BTreeMap::new();
    let mut next = RankTime(0);
    for (step, length) in lengths {
        origins.insert(step, next);
        next = next + length + BETWEEN_STEPS;
    }
    origins
}

/// When each of a worker's streams is free again.
#[derive(Default)]
struct Streams(Vec<Nanos>);

impl Streams {
    /// Puts an operation on the first stream that is free, and returns that.
    fn occupy(&mut self, start: Nanos, duration: Nanos) -> usize {
        let free = self.0.iter().position(|&free| free <= start + ROUNDING);
        let stream = free.unwrap_or(self.0.len().min(MAX_STREAMS - 1));
        if stream == self.0.len() {
            self.0.push(Nanos(0));
        }
        self.0[stream] = self.0[stream].max(start + duration);
        stream
    }

    /// Just after the last operation before `time` ended.
    fn idle_since(&self, time: Nanos) -> Nanos {
        self.0.iter().copied().max().unwrap_or(time).min(time) + Nanos(1)
    }
}

struct Job {
    names: Names,
    ranks: BTreeMap<Worker, i32>,
    /// By replica.
    stage_counts: BTreeMap<i64, i64>,
    groups: BTreeMap<String, BTreeSet<i32>>,
    /// How many kernels there are so far, which gives each its correlation id.
    kernels: i64,
}

impl Job {
    fn new(names: Names, operations: &[Operation]) -> Self {
        let mut ranks = BTreeMap::new();
        let mut stage_counts = BTreeMap::new();
        for operation in operations {
            if ranks.insert(operation.worker, operation.rank).is_none() {
                *stage_counts.entry(operation.worker.replica).or_default() += 1;
            }
        }
        Self { names, ranks, stage_counts, groups: BTreeMap::new(), kernels: 0 }
    }

    /// Takes one worker's operations in one step, in order of time.
    fn add_step(&mut self, operations: &[Operation], origin: RankTime, id: CaptureId, stage: &mut Stage) {
        let first = operations[0];
        let end = operations.iter().map(|operation| operation.start + operation.duration).max().unwrap_or_default();
        stage.capture(id).add_step(Step {
            step: Some(first.step),
            start_ns: origin + first.start,
            duration_ns: Some(end - first.start),
            detail: Some(words::FULL),
            ..Step::default()
        });
        // A send and a receive that were made in one batch have the same times, and share a kernel.
        let is_batch = |a: &Operation, b: &Operation| {
            a.start == b.start && a.duration == b.duration && self.message(a).is_some() && self.message(b).is_some()
        };
        let batches: Vec<_> = operations.chunk_by(is_batch).collect();
        let mut streams = Streams::default();
        for batch in batches {
            self.add_kernel(batch, origin, &mut streams, id, stage);
        }
    }

    /// Adds the kernel that runs these operations, and their collectives.
    fn add_kernel(
        &mut self,
        batch: &[Operation],
        origin: RankTime,
        streams: &mut Streams,
        id: CaptureId,
        stage: &mut Stage,
    ) {
        let Operation { step, start, duration, name, .. } = batch[0];
        let idle_since = streams.idle_since(start);
        let step = Some(step);
        let device = Some(0);
        let stream = Some(streams.occupy(start, duration) as i64);
        let calls: Vec<_> = batch.iter().filter_map(|operation| self.call(operation, stage)).collect();

        // Workers wait for each other here in a call that the source leaves out. Without a row, that would be a cost.
        if &self.names[name] == "layernorm-grads-all-reduce" {
            let wait = Collective {
                step,
                start_ns: Some(origin + idle_since),
                duration_ns: Some((start - idle_since).max(Nanos(0))),
                device,
                stream,
                op: words::UNKNOWN,
                group_name: Some(stage.texts.intern("job")),
                source: Some(stage.texts.intern("inferred")),
                ..Collective::default()
            };
            stage.collective(id, wait);
        }

        // The format knows communication kernels by NCCL's name.
        let name = if self.message(&batch[0]).is_some() {
            "nccl:send-recv".to_owned()
        } else if calls.is_empty() {
            self.names[name].to_owned()
        } else {
            format!("nccl:{}", &self.names[name])
        };
        let name = stage.texts.intern(&name);
        self.kernels += 1;
        let correlation = Some(self.kernels);
        let start_ns = Some(origin + start);
        let duration_ns = Some(duration);
        let kind = words::KERNEL;
        let kernel =
            Kernel { step, start_ns, duration_ns, device, stream, name, kind, correlation, ..Kernel::default() };
        stage.kernel(id, kernel, None);
        for call in calls {
            stage.collective(id, Collective { step, start_ns, duration_ns, device, stream, correlation, ..call });
        }
    }

    fn message(&self, operation: &Operation) -> Option<Message> {
        let stage = operation.worker.stage;
        Some(match &self.names[operation.name] {
            "forward-send" => Message { op: words::SEND, pass: "forward", other_stage: stage + 1 },
            "forward-recv" => Message { op: words::RECV, pass: "forward", other_stage: stage - 1 },
            "backward-send" => Message { op: words::SEND, pass: "backward", other_stage: stage - 1 },
            "backward-recv" => Message { op: words::RECV, pass: "backward", other_stage: stage + 1 },
            _ => return None,
        })
    }

    /// Calls have no sequence numbers, since the source's count only within a step and a name. They match in order.
    fn call(&mut self, operation: &Operation, stage: &mut Stage) -> Option<Collective> {
        let Worker { replica, stage: own_stage } = operation.worker;
        let (op, group, peer) = match (self.message(operation), &self.names[operation.name]) {
            (Some(Message { op, pass, other_stage }), _) => {
                // With interleaved stages, the last passes on to the first.
                let stages = self.stage_counts[&replica];
                let peer = Worker { replica, stage: other_stage.rem_euclid(stages) };
                (op, format!("{pass}-{replica}"), self.ranks.get(&peer).copied())
            }
            (_, "params-all-gather") => (words::ALL_GATHER, format!("stage-{own_stage}"), None),
            (_, "grads-reduce-scatter") => (words::REDUCE_SCATTER, format!("stage-{own_stage}"), None),
            (_, "separate-grads-all-reduce") => (words::ALL_REDUCE, format!("stage-{own_stage}"), None),
            (_, "embedding-grads-all-reduce") => (words::ALL_REDUCE, format!("embedding-{replica}"), None),
            (_, "optimizer-clip-main-grad") => (words::ALL_REDUCE, "job".to_owned(), None),
            // It stays within the worker's tensor-parallel group.
            (_, "layernorm-grads-all-reduce") => (words::ALL_REDUCE, format!("worker-{}", operation.rank), None),
            _ => return None,
        };
        let group_name = Some(stage.texts.intern(&group));
        self.groups.entry(group).or_default().insert(operation.rank);
        Some(Collective { op, group_name, peer, ..Collective::default() })
    }
}

/// The operations, and how many rows lacked a value.
fn read_rows(path: &Path, names: &mut Names, progress: &Progress) -> Result<(Vec<Operation>, u64), String> {
    let builder = open(path)?;
    let mut operations = Vec::new();
    let mut incomplete = 0;
    let over_limit = |limit: usize, what: &str| format!("it has over {limit} {what}, which is the limit");
    if builder.metadata().file_metadata().num_rows() > MAX_ROWS as i64 {
        return Err(over_limit(MAX_ROWS, "rows"));
    }
    let columns = ProjectionMask::columns(builder.parquet_schema(), COLUMNS);
    let mut workers = FxHashSet::default();
    for batch in builder.with_projection(columns).build().map_err(|error| error.to_string())? {
        progress.check().map_err(|error| error.to_string())?;
        let batch = batch.map_err(|error| error.to_string())?;
        let mut numbers = <[Column<Option<i64>>; 4]>::default();
        for (column, name) in numbers.iter_mut().zip(COLUMNS) {
            column.append(name, &batch, names)?;
        }
        let mut kinds = Column::<Option<NameId>>::default();
        kinds.append("optype", &batch, names)?;
        let starts = seconds(&batch, "start_ts")?;
        let durations = seconds(&batch, "duration")?;
        for row in 0..batch.num_rows() {
            let operation = || {
                let [replica, stage, rank, step] = numbers.each_ref().map(|column| column.get(row));
                let small = |number: Option<i64>| i32::try_from(number?).ok().filter(|&number| number >= 0);
                let worker = Worker { replica: small(replica)?.into(), stage: small(stage)?.into() };
                Some(Operation {
                    rank: small(rank)?,
                    step: step?,
                    start: starts[row]?,
                    duration: durations[row]?,
                    name: kinds.get(row)?,
                    worker,
                })
            };
            match operation() {
                Some(operation) => {
                    workers.insert((operation.worker, operation.rank));
                    operations.push(operation);
                }
                None => incomplete += 1,
            }
        }
        // The footer may claim fewer rows than there are.
        if operations.len() + incomplete as usize > MAX_ROWS {
            return Err(over_limit(MAX_ROWS, "rows"));
        }
        if workers.len() > MAX_WORKERS {
            return Err(over_limit(MAX_WORKERS, "workers"));
        }
        if names.count() > MAX_NAMES {
            return Err(over_limit(MAX_NAMES, "kinds of operation"));
        }
    }
    Ok((operations, incomplete))
}

fn seconds(batch: &RecordBatch, name: &str) -> Result<Vec<Option<Nanos>>, String> {
    const DAY: f64 = 86_400.0;
    let column = batch.column_by_name(name).ok_or_else(|| format!("it has no column `{name}`"))?;
    let nanos = |seconds: Option<f64>| {
        let seconds = seconds.filter(|seconds| (0.0..DAY).contains(seconds))?;
        Some(Nanos((seconds * 1e9).round() as i64))
    };
    match (column.as_primitive_opt::<Float32Type>(), column.as_primitive_opt::<Float64Type>()) {
        (Some(floats), _) => Ok(floats.iter().map(|value| nanos(value.map(f64::from))).collect()),
        (_, Some(floats)) => Ok(floats.iter().map(nanos).collect()),
        _ => Err(format!("column `{name}` is {}, not seconds as a float", column.data_type())),
    }
}
