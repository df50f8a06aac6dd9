//! Whole recordings: the operator path, driven as PyTorch's callbacks drive it, and a source made for the purpose.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use marey_format::Trace;
use marey_format::internal::{Kernel, Nanos, RankTime, Recording, Table, check, words};

use crate::Recorder;
use crate::base::threads::lock;
use crate::events::device::{Activity, ApiCall, CallRole, DeviceRecord, KernelClass};
use crate::events::host::Scope;
use crate::session::Options;
use crate::session::Session;
use crate::session::ring::{Opening, with_ring};
use crate::writer::{Sink, Source};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes each call on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// A process has one recording at a time, so the tests take turns.
fn start(folder: &Path, options: Options) -> (MutexGuard<'static, ()>, Recorder) {
    static TURN: Mutex<()> = Mutex::new(());
    (lock(&TURN), Recorder::start_with(folder, &options).unwrap())
}

fn operator(key: u64, name: &str, dims: &[i32], inside: impl FnOnce()) {
    with_ring(|ring| {
        ring.begin_operator(&Opening { dims: Some(dims), ..Opening::new(key, name.as_bytes(), Scope::Operator) })
    });
    inside();
    with_ring(|ring| ring.end_operator(key));
}

fn read(folder: &Path) -> Recording {
    assert!(check(folder).unwrap().valid);
    Trace::open(folder).unwrap().read(0).unwrap()
}

#[test]
fn a_known_operator_allocates_nothing_whatever_its_shapes() {
    let folder = tempfile::tempdir().unwrap();
    // A ring that may still grow does allocate, three times at most.
    let (_turn, recorder) = start(folder.path(), Options { ring_records: 2048, ..Options::default() });
    operator(2, "mm", &[], || ());
    let before = ALLOCATIONS.get();
    (400..1000).for_each(|size| operator(2, "mm", &[2, size, 3, 6, 1, 2, 3, 4, 5, size], || ()));
    assert_eq!(ALLOCATIONS.get(), before);
    operator(2, "new", &[], || ());
    assert!(ALLOCATIONS.get() > before, "the counter does count");
    recorder.finish().unwrap();

    let tables = read(folder.path()).tables;
    let last = tables.spans.row(600);
    assert_eq!(
        (&tables.names[last.shapes.unwrap()], last.input_elements),
        ("[[999,3],[1,2,3,4,5,999]]", Some(999 * 123))
    );
}

#[test]
fn with_many_threads_and_small_rings_kept_plus_dropped_is_what_was_sent() {
    const THREADS: u64 = 8;
    const PAIRS: u64 = 20_000;
    let folder = tempfile::tempdir().unwrap();
    let (_turn, recorder) =
        start(folder.path(), Options { ring_records: 256, part_bytes: 1 << 12, ..Options::default() });
    std::thread::scope(|scope| {
        for thread in 0..THREADS {
            let pair =
                move |_| operator(4 * thread, "outer", &[1, 8], || operator(4 * thread + 2, "inner", &[], || ()));
            scope.spawn(move || (0..PAIRS).for_each(pair));
        }
    });
    recorder.step();
    recorder.finish().unwrap();

    let Recording { process, tables, .. } = read(folder.path());
    let dropped = process.losses["events_dropped_because_a_ring_was_full"];
    assert!(process.may_have_lost_rows_of(0));
    assert_eq!(tables.spans.len() as u64 + dropped, THREADS * PAIRS * 2);
    assert!(tables.spans.rows().all(|span| span.duration_ns.is_some()), "an operator is kept whole or not at all");
    let warning = format!("rank 0: {dropped} events dropped because a ring was full");
    assert_eq!(Trace::open(folder.path()).unwrap().warnings(), [warning]);
}

#[test]
fn a_last_part_that_was_lost_is_noticed() {
    let folder = tempfile::tempdir().unwrap();
    let (_turn, recorder) = start(folder.path(), Options { part_bytes: 1, ..Options::default() });
    for _ in 0..3 {
        operator(0, "mm", &[], || ());
        recorder.step();
        recorder.flush().unwrap();
    }
    recorder.finish().unwrap();
    assert!(read(folder.path()).damage.is_empty());

    let parts = std::fs::read_dir(folder.path().join("spans")).unwrap().map(|entry| entry.unwrap().path());
    let parts: std::collections::BTreeSet<_> = parts.collect();
    assert!(parts.len() > 1);
    std::fs::remove_file(parts.last().unwrap()).unwrap();
    assert_eq!(check(folder.path()).unwrap().problems, ["rank 0: 1 part(s) of `spans` are missing"]);
}

#[test]
fn a_second_recorder_is_refused_until_the_first_has_finished() {
    let folder = tempfile::tempdir().unwrap();
    let (_turn, first) = start(folder.path(), Options::default());
    assert!(matches!(Recorder::start(folder.path()), Err(crate::Error::AlreadyRecording)));
    first.finish().unwrap();
    drop(crate::span("between"));
    let second = Recorder::start(folder.path()).unwrap();
    drop(crate::span("second"));
    second.finish().unwrap();
    let spans = Trace::open(folder.path()).unwrap().events("spans").unwrap().rows;
    assert_eq!(spans.iter().map(|span| span.name.as_deref()).collect::<Vec<_>>(), [Some("second")]);
}

/// A device that holds its kernels back until it is flushed or stopped.
#[derive(Default)]
struct ToyDevice {
    launched: Arc<Mutex<Vec<ToyLaunch>>>,
    /// The methods that were called, apart from those of every round.
    calls: Arc<Mutex<Vec<&'static str>>>,
    is_holding_back: bool,
    polled: Vec<ToyLaunch>,
    correlation: i64,
}

struct ToyLaunch {
    name: &'static str,
    thread: i64,
    time: RankTime,
}

impl ToyLaunch {
    fn now(name: &'static str) -> Self {
        // SAFETY: `gettid` takes no arguments and cannot fail.
        let thread = unsafe { libc::syscall(libc::SYS_gettid) };
        Self { name, thread, time: crate::internal::now().unwrap() }
    }
}

impl Source for ToyDevice {
    fn name(&self) -> &'static str {
        "toy"
    }

    fn start(&mut self, sink: &mut Sink) {
        lock(&self.calls).push("start");
        self.is_holding_back = true;
        sink.assembler.expect_device_work();
    }

    fn poll(&mut self, _: &Session) {
        if !std::mem::replace(&mut self.is_holding_back, true) {
            self.polled.append(&mut lock(&self.launched));
        }
    }

    fn deliver(&mut self, sink: &mut Sink) {
        for ToyLaunch { name, thread, time } in self.polled.drain(..) {
            self.correlation += 1;
            let correlation = self.correlation;
            let name = sink.assembler.output.tables.names.intern(name);
            let call = ApiCall { correlation, role: CallRole::Launch, name, thread, start: time, end: time };
            let row = Kernel {
                name,
                kind: words::KERNEL,
                start_ns: Some(time),
                duration_ns: Some(Nanos(5)),
                correlation: Some(correlation),
                ..Kernel::default()
            };
            sink.assembler.device(Activity::Api(call));
            sink.assembler.device(Activity::Device(DeviceRecord { row, context: 0, class: KernelClass::Local }));
        }
    }

    fn flush(&mut self) {
        lock(&self.calls).push("flush");
        self.is_holding_back = false;
    }

    fn stop(&mut self) {
        lock(&self.calls).push("stop");
        self.is_holding_back = false;
    }
}

/// Such as `gemm in mm, step 0`.
fn kernels_in(folder: &Path) -> Vec<String> {
    let tables = Trace::open(folder).unwrap().read(0).unwrap().tables;
    let describe = |row: Kernel| {
        let operator = row.operator.map_or("nothing", |operator| &tables.names[operator]);
        format!("{} in {operator}, step {}", &tables.names[row.name], row.step.unwrap())
    };
    tables.kernels.rows().map(describe).collect()
}

#[test]
fn a_new_source_is_started_flushed_and_stopped_and_its_kernels_get_steps_and_operators() {
    let folder = tempfile::tempdir().unwrap();
    let (_turn, recorder) = start(folder.path(), Options::default());
    let device = ToyDevice::default();
    let launched = device.launched.clone();
    let calls = device.calls.clone();
    recorder.writer.add_source(device);
    recorder.flush().unwrap();

    operator(2, "mm", &[], || lock(&launched).push(ToyLaunch::now("gemm")));
    recorder.step();
    recorder.flush().unwrap();
    assert_eq!(kernels_in(folder.path()), ["gemm in mm, step 0"]);

    operator(2, "relu", &[], || lock(&launched).push(ToyLaunch::now("clamp")));
    recorder.step();
    recorder.finish().unwrap();
    assert_eq!(kernels_in(folder.path()), ["gemm in mm, step 0", "clamp in relu, step 1"]);
    assert_eq!(*lock(&calls), ["start", "flush", "flush", "stop"]);
}

#[test]
fn a_source_that_is_replaced_is_stopped_once_and_loses_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (_turn, recorder) = start(folder.path(), Options::default());
    let first = ToyDevice::default();
    let calls = first.calls.clone();
    lock(&first.launched).push(ToyLaunch::now("gemm"));
    recorder.writer.add_source(first);
    recorder.writer.add_source(ToyDevice::default());
    recorder.step();
    recorder.finish().unwrap();
    assert_eq!(kernels_in(folder.path()), ["gemm in nothing, step 0"]);
    assert_eq!(*lock(&calls), ["start", "stop"]);
}
