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

use crate::Error;
use crate::assemble::UNTIMED;
use crate::import::Progress;
use crate::stage::{CaptureId, Stage};

const COLUMNS: [&str; 7] = ["dp_rank", "stage", "rank", "step", "optype", "start_ts", "duration"];
const MAX_ROWS: usize = 20_000_000;
/// Each lists all the others in its description.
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
    /// Its replica, and its stage.
    worker: (i64, i64),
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

    let mut lengths = BTreeMap::<i64, Nanos>::new();
    for operation in &operations {
        let length = lengths.entry(operation.step).or_default();
        *length = (*length).max(operation.start + operation.duration);
    }
    let (mut origins, mut next) = (BTreeMap::new(), RankTime(0));
    for (step, length) in lengths {
        origins.insert(step, next);
        next = next + length + BETWEEN_STEPS;
    }
    let mut ranks = BTreeMap::new();
    let mut stage_counts = BTreeMap::<i64, i64>::new();
    for operation in &operations {
        if ranks.insert(operation.worker, operation.rank).is_none() {
            *stage_counts.entry(operation.worker.0).or_default() += 1;
        }
    }
    let mut job = Job { names, ranks, stage_counts, groups: BTreeMap::new(), kernels: 0 };
    let is_partial = job.ranks.values().max().is_some_and(|&highest| highest as usize >= job.ranks.len());

    for own in operations.chunk_by(|a, b| a.rank == b.rank) {
        let id = stage.add_capture();
        for step in own.chunk_by(|a, b| a.step == b.step) {
            progress.check()?;
            job.add_step(step, origins[&step[0].step], id, stage);
        }
        let capture = stage.capture(id);
        (capture.rank, capture.base, capture.has_separate_steps) = (Some(own[0].rank), Some(Nanos(0)), true);
        capture.process.clock = Some("job".to_owned());
        capture.count(UNTIMED, if id == 0 { incomplete } else { 0 });
        if is_partial {
            capture.warn("this kind of trace has one rank of each tensor-parallel group, which stands for all of it");
        }
    }
    for (name, ranks) in job.groups {
        let members: Arc<[i32]> = ranks.iter().copied().collect();
        for capture in stage.captures.iter_mut().filter(|it| it.rank.is_some_and(|rank| ranks.contains(&rank))) {
            capture.process.groups.entry(name.clone()).or_default().ranks = Arc::clone(&members);
        }
    }
    stage.check()
}

struct Job {
    names: Names,
    ranks: BTreeMap<(i64, i64), i32>,
    /// By replica.
    stage_counts: BTreeMap<i64, i64>,
    groups: BTreeMap<String, BTreeSet<i32>>,
    kernels: i64,
}

impl Job {
    /// One worker's, in order of time.
    fn add_step(&mut self, operations: &[Operation], origin: RankTime, id: CaptureId, stage: &mut Stage) {
        let (step, mut streams) = (Some(operations[0].step), Vec::<Nanos>::new());
        let end = operations.iter().map(|operation| operation.start + operation.duration).max().unwrap_or_default();
        let (start_ns, duration_ns) = (origin + operations[0].start, Some(end - operations[0].start));
        stage.capture(id).add_step(Step { step, start_ns, duration_ns, detail: Some(words::FULL), ..Step::default() });

        // A send and a receive that were made in one batch have the same times, and share a kernel.
        let is_batch = |a: &Operation, b: &Operation| {
            (a.start, a.duration) == (b.start, b.duration) && [a, b].iter().all(|it| self.message(it).is_some())
        };
        for batch in operations.chunk_by(is_batch).collect::<Vec<_>>() {
            let Operation { start, duration, name, .. } = batch[0];
            let stream = streams.iter().position(|&free| free <= start + ROUNDING);
            let stream = stream.unwrap_or(streams.len().min(MAX_STREAMS - 1));
            let idle_since = streams.iter().copied().max().unwrap_or(start).min(start) + Nanos(1);
            streams.resize(streams.len().max(stream + 1), Nanos(0));
            streams[stream] = streams[stream].max(start + duration);
            self.kernels += 1;
            let (start_ns, duration_ns) = (Some(origin + start), Some(duration));
            let (device, stream, correlation) = (Some(0), Some(stream as i64), Some(self.kernels));
            let calls: Vec<_> = batch.iter().filter_map(|operation| self.call(operation, stage)).collect();
            // Workers wait for each other here in a call that the source leaves out. Without a row, that would be a cost.
            if &self.names[name] == "layernorm-grads-all-reduce" {
                let (start_ns, duration_ns) = (Some(origin + idle_since), Some((start - idle_since).max(Nanos(0))));
                let [group_name, source] = ["job", "inferred"].map(|text| Some(stage.texts.intern(text)));
                let wait = Collective { op: words::UNKNOWN, group_name, source, ..Collective::default() };
                stage.collective(id, Collective { step, start_ns, duration_ns, device, stream, ..wait });
            }
            // The format knows communication kernels by NCCL's name.
            let name = match (&self.names[name], self.message(&batch[0])) {
                (_, Some(_)) => "nccl:send-recv".to_owned(),
                (name, None) if !calls.is_empty() => format!("nccl:{name}"),
                (name, None) => name.to_owned(),
            };
            let (name, kind) = (stage.texts.intern(&name), words::KERNEL);
            let kernel =
                Kernel { step, start_ns, duration_ns, device, stream, name, kind, correlation, ..Kernel::default() };
            stage.kernel(id, kernel, None);
            for call in calls {
                stage.collective(id, Collective { step, start_ns, duration_ns, device, stream, correlation, ..call });
            }
        }
    }

    /// The operation, the pass, and the stage at the other end.
    fn message(&self, operation: &Operation) -> Option<(NameId, &'static str, i64)> {
        let stage = operation.worker.1;
        Some(match &self.names[operation.name] {
            "forward-send" => (words::SEND, "forward", stage + 1),
            "forward-recv" => (words::RECV, "forward", stage - 1),
            "backward-send" => (words::SEND, "backward", stage - 1),
            "backward-recv" => (words::RECV, "backward", stage + 1),
            _ => return None,
        })
    }

    /// Calls have no sequence numbers, since the source's count only within a step and a name. They match in order.
    fn call(&mut self, operation: &Operation, stage: &mut Stage) -> Option<Collective> {
        let (replica, own_stage) = operation.worker;
        let (op, group, peer) = match (self.message(operation), &self.names[operation.name]) {
            (Some((op, pass, other)), _) => {
                // With interleaved stages, the last passes on to the first.
                let stages = self.stage_counts[&replica];
                (op, format!("{pass}-{replica}"), self.ranks.get(&(replica, other.rem_euclid(stages))).copied())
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
    let (builder, mut operations, mut incomplete) = (open(path)?, Vec::new(), 0);
    let over_limit = |limit: usize, what: &str| format!("it has over {limit} {what}, which is the limit");
    if builder.metadata().file_metadata().num_rows() > MAX_ROWS as i64 {
        return Err(over_limit(MAX_ROWS, "rows"));
    }
    let columns = ProjectionMask::columns(builder.parquet_schema(), COLUMNS);
    let mut workers = FxHashSet::default();
    for batch in builder.with_projection(columns).build().map_err(|error| error.to_string())? {
        progress.check().map_err(|error| error.to_string())?;
        let batch = batch.map_err(|error| error.to_string())?;
        let (mut numbers, mut kinds) = (<[Column<Option<i64>>; 4]>::default(), Column::<Option<NameId>>::default());
        numbers.iter_mut().zip(COLUMNS).try_for_each(|(column, name)| column.append(name, &batch, names))?;
        kinds.append("optype", &batch, names)?;
        let (starts, durations) = (seconds(&batch, "start_ts")?, seconds(&batch, "duration")?);
        for row in 0..batch.num_rows() {
            let operation = || {
                let [replica, stage, rank, step] = numbers.each_ref().map(|column| column.get(row));
                let small = |number: Option<i64>| i32::try_from(number?).ok().filter(|&number| number >= 0);
                let worker = (small(replica)?.into(), small(stage)?.into());
                let (start, duration) = (starts[row]?, durations[row]?);
                Some(Operation { rank: small(rank)?, step: step?, start, duration, name: kinds.get(row)?, worker })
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
    let nanos =
        |value: Option<f64>| value.filter(|it| (0.0..DAY).contains(it)).map(|it| Nanos((it * 1e9).round() as i64));
    match (column.as_primitive_opt::<Float32Type>(), column.as_primitive_opt::<Float64Type>()) {
        (Some(floats), _) => Ok(floats.iter().map(|value| nanos(value.map(f64::from))).collect()),
        (_, Some(floats)) => Ok(floats.iter().map(nanos).collect()),
        _ => Err(format!("column `{name}` is {}, not seconds as a float", column.data_type())),
    }
}
