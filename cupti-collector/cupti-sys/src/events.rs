//! The driver's events, which note when a stream reaches them. No function here waits for the device.

use std::ffi::{c_int, c_uint};

use crate::driver::Driver;
use crate::loader::reason;

const NOT_READY: c_int = 600;
const CAPTURE_STATUS_NONE: c_int = 0;
const CAPTURE_MODE_RELAXED: c_int = 2;
/// With timing, and for this process only.
const DEFAULT_EVENT: c_uint = 0;

/// A `CUcontext`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Context(usize);

/// A `CUstream`, which is also a `cudaStream_t`. 0 is the default stream.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stream(pub usize);

/// A `CUevent` that has not been destroyed.
#[derive(Debug)]
pub struct Event(usize);

/// A call that the driver refused.
#[derive(Clone, Copy, Debug)]
pub struct Refusal {
    call: &'static str,
    code: c_int,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} gave error {}", self.call, self.code)
    }
}

#[derive(Clone, Copy)]
pub struct Events {
    current_context: unsafe extern "C" fn(*mut Context) -> c_int,
    set_context: unsafe extern "C" fn(Context) -> c_int,
    current_device: unsafe extern "C" fn(*mut c_int) -> c_int,
    exchange_capture_mode: unsafe extern "C" fn(*mut c_int) -> c_int,
    is_capturing: unsafe extern "C" fn(Stream, *mut c_int) -> c_int,
    create: unsafe extern "C" fn(*mut usize, c_uint) -> c_int,
    destroy: unsafe extern "C" fn(usize) -> c_int,
    record: unsafe extern "C" fn(usize, Stream) -> c_int,
    query: unsafe extern "C" fn(usize) -> c_int,
    elapsed: unsafe extern "C" fn(*mut f32, usize, usize) -> c_int,
}

fn checked(call: &'static str, code: c_int) -> Result<(), Refusal> {
    if code == 0 { Ok(()) } else { Err(Refusal { call, code }) }
}

impl Events {
    pub fn load(driver: &Driver) -> Result<Self, String> {
        Self::bind(driver).map_err(|error| format!("the NVIDIA driver is incomplete: {}", reason(&error)))
    }

    fn bind(Driver { library, .. }: &Driver) -> Result<Self, libloading::Error> {
        // SAFETY: these are the driver's documented signatures, and the library is never closed.
        unsafe {
            Ok(Self {
                current_context: *library.get("cuCtxGetCurrent")?,
                set_context: *library.get("cuCtxSetCurrent")?,
                current_device: *library.get("cuCtxGetDevice")?,
                exchange_capture_mode: *library.get("cuThreadExchangeStreamCaptureMode")?,
                is_capturing: *library.get("cuStreamIsCapturing")?,
                create: *library.get("cuEventCreate")?,
                destroy: *library.get("cuEventDestroy_v2")?,
                record: *library.get("cuEventRecord")?,
                query: *library.get("cuEventQuery")?,
                elapsed: *library.get("cuEventElapsedTime")?,
            })
        }
    }

    /// `None` if this thread has none. It never creates one.
    pub fn current_context(&self) -> Option<Context> {
        let mut context = Context(0);
        // SAFETY: a valid place for the result.
        let code = unsafe { (self.current_context)(&mut context) };
        (code == 0 && context != Context(0)).then_some(context)
    }

    pub fn current_device(&self) -> Result<i32, Refusal> {
        let mut device = 0;
        // SAFETY: a valid place for the result.
        checked("cuCtxGetDevice", unsafe { (self.current_device)(&mut device) }).map(|()| device)
    }

    /// Lets this thread ask after a context's events, even while another thread captures a graph. By default that would
    /// make the capture fail.
    pub fn prepare_polling_thread(&self, context: Context) -> Result<(), Refusal> {
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: a valid place for the mode, and a context that the driver gave.
        unsafe {
            checked("cuThreadExchangeStreamCaptureMode", (self.exchange_capture_mode)(&mut mode))?;
            checked("cuCtxSetCurrent", (self.set_context)(context))
        }
    }

    /// Also true if the driver will not say, as for the default stream while a blocking one is being captured.
    ///
    /// # Safety
    /// The stream must not have been destroyed.
    pub unsafe fn may_be_capturing(&self, stream: Stream) -> bool {
        let mut status = CAPTURE_STATUS_NONE;
        // SAFETY: the caller's promise, and a valid place for the result.
        unsafe { (self.is_capturing)(stream, &mut status) != 0 || status != CAPTURE_STATUS_NONE }
    }

    /// In this thread's context.
    pub fn create(&self) -> Result<Event, Refusal> {
        let mut event = 0;
        // SAFETY: a valid place for the result.
        checked("cuEventCreate", unsafe { (self.create)(&mut event, DEFAULT_EVENT) }).map(|()| Event(event))
    }

    /// It returns at once, even if the event is still queued.
    pub fn destroy(&self, event: Event) {
        // SAFETY: the event is live, and is given up here.
        unsafe { (self.destroy)(event.0) };
    }

    /// # Safety
    /// The stream must not have been destroyed.
    pub unsafe fn record(&self, event: &Event, stream: Stream) -> Result<(), Refusal> {
        // SAFETY: the event is live, and the stream is the caller's promise.
        checked("cuEventRecord", unsafe { (self.record)(event.0, stream) })
    }

    pub fn is_reached(&self, event: &Event) -> Result<bool, Refusal> {
        // SAFETY: the event is live.
        match unsafe { (self.query)(event.0) } {
            NOT_READY => Ok(false),
            code => checked("cuEventQuery", code).map(|()| true),
        }
    }

    /// Both must have been reached. The result has 24 significant bits, and is negative if `to` came first.
    pub fn nanoseconds_between(&self, from: &Event, to: &Event) -> Result<i64, Refusal> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are live, and there is a valid place for the result.
        checked("cuEventElapsedTime", unsafe { (self.elapsed)(&mut milliseconds, from.0, to.0) })?;
        Ok((f64::from(milliseconds) * 1e6).round() as i64)
    }
}
