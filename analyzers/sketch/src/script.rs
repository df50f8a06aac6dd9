//! A job of one rank that is written as calls, for tests that need operators, kernels and spans with particular names.
//!
//! Times are in milliseconds. Kernels run on one stream of an A100, and a script that launches none is a CPU job.

use marey_format::internal::{Device, Kernel, NameId, Nanos, RankTime, Recording, Span, Step, Table, words};

use crate::{EPOCH, THREAD, process};

/// The host's time for a launch, and between two calls.
const CALL: Nanos = Nanos(5_000);
const BETWEEN_CALLS: Nanos = Nanos(1_000);

pub struct Script {
    /// The step that is being written.
    pub step: i64,
    recording: Recording,
    now: RankTime,
    device_free_at: RankTime,
    correlation: i64,
    operator: Option<NameId>,
    module: Option<NameId>,
}

/// Runs `write_step` once for each step.
pub fn record(steps: i64, write_step: impl Fn(&mut Script)) -> Vec<Recording> {
    let start = EPOCH;
    let mut recording = Recording { process: process(0, 1), ..Recording::default() };
    let memory_bytes = Some(40 << 30);
    recording.process.devices = vec![Device { name: Some("NVIDIA A100".into()), memory_bytes, ..Device::default() }];
    let mut script =
        Script { step: 0, recording, now: start, device_free_at: start, correlation: 0, operator: None, module: None };
    for step in 0..steps {
        script.step = step;
        let start_ns = script.now;
        write_step(&mut script);
        script.recording.tables.steps.push(Step {
            step: Some(step),
            start_ns,
            duration_ns: Some(script.now - start_ns),
            detail: Some(words::FULL),
            thread: Some(THREAD),
            ..Step::default()
        });
    }
    vec![script.recording]
}

fn nanos(milliseconds: f64) -> Nanos {
    Nanos((milliseconds * 1e6) as i64)
}

impl Script {
    /// The host runs, in no new span.
    pub fn run(&mut self, milliseconds: f64) {
        self.now = self.now + nanos(milliseconds);
    }

    /// A span of this kind, such as `words::ANNOTATION`, around whatever `inside` does.
    pub fn span(&mut self, kind: NameId, name: &str, inside: impl FnOnce(&mut Self)) {
        let name = self.recording.tables.names.intern(name);
        let (outer_operator, outer_module) = (self.operator, self.module);
        match kind {
            words::OPERATOR => self.operator = Some(name),
            words::MODULE => self.module = Some(name),
            _ => {}
        }
        let start_ns = self.now;
        let correlation = (kind == words::API).then(|| {
            self.correlation += 1;
            self.correlation
        });
        self.now = self.now + BETWEEN_CALLS;
        inside(self);
        self.recording.tables.spans.push(Span {
            step: Some(self.step),
            start_ns,
            duration_ns: Some(self.now - start_ns),
            thread: Some(THREAD),
            module: self.module,
            kind,
            name,
            correlation,
            ..Span::default()
        });
        self.now = self.now + BETWEEN_CALLS;
        (self.operator, self.module) = (outer_operator, outer_module);
    }

    /// A span of this kind with nothing inside it.
    pub fn call(&mut self, kind: NameId, name: &str, milliseconds: f64) {
        self.span(kind, name, |script| script.run(milliseconds));
    }

    pub fn backward(&mut self, inside: impl FnOnce(&mut Self)) {
        self.span(words::OPERATOR, "autograd::engine::evaluate_function: Backward0", inside);
    }

    /// An operator that launches one kernel.
    pub fn operator(&mut self, operator: &str, kernel: &str, milliseconds: f64) {
        self.span(words::OPERATOR, operator, |script| script.launch(kernel, milliseconds));
    }

    pub fn launch(&mut self, kernel: &str, milliseconds: f64) {
        self.span(words::API, "cudaLaunchKernel", |script| {
            script.now = script.now + CALL;
            script.enqueue(words::KERNEL, kernel, milliseconds);
        });
    }

    /// A launch that returns only when its kernel has ended.
    pub fn launch_blocking(&mut self, kernel: &str, milliseconds: f64) {
        self.span(words::API, "cudaLaunchKernel", |script| {
            script.enqueue(words::KERNEL, kernel, milliseconds);
            script.now = script.device_free_at + CALL;
        });
    }

    /// An operator that copies, and waits for the copy if it `blocks`.
    pub fn copy(&mut self, operator: &str, copy: &str, milliseconds: f64, blocks: bool) {
        self.span(words::OPERATOR, operator, |script| {
            script.span(words::API, "cudaMemcpyAsync", |script| script.enqueue(words::MEMCPY, copy, milliseconds));
            if blocks {
                script.wait("cudaStreamSynchronize");
            }
        });
    }

    /// An API call that waits for the device.
    pub fn wait(&mut self, call: &str) {
        self.span(words::API, call, |script| script.now = script.now.max(script.device_free_at) + BETWEEN_CALLS);
    }

    pub fn sync(&mut self) {
        self.wait("cudaDeviceSynchronize");
    }

    fn enqueue(&mut self, kind: NameId, name: &str, milliseconds: f64) {
        let start = (self.now + CALL).max(self.device_free_at + BETWEEN_CALLS);
        self.device_free_at = start + nanos(milliseconds);
        let name = self.recording.tables.names.intern(name);
        self.recording.tables.kernels.push(Kernel {
            step: Some(self.step),
            start_ns: Some(start),
            duration_ns: Some(nanos(milliseconds)),
            device: Some(0),
            stream: Some(7),
            correlation: Some(self.correlation),
            operator: self.operator,
            module: self.module,
            name,
            kind,
            ..Kernel::default()
        });
    }
}
