//! The CUDA driver. Holding a [`Driver`] proves that a real one answers.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::loader::reason;

const MULTIPROCESSOR_COUNT: c_int = 16;
const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
const COMPUTE_CAPABILITY_MINOR: c_int = 76;

type ReadText = unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int;

pub struct Driver {
    pub(crate) library: &'static Library,
    initialise: unsafe extern "C" fn(u32) -> c_int,
    device_count: unsafe extern "C" fn(*mut c_int) -> c_int,
    has_started: AtomicBool,
}

#[derive(Debug)]
pub struct DeviceProperties {
    pub name: Option<String>,
    pub uuid: Option<[u8; 16]>,
    pub pci_address: Option<String>,
    pub memory_bytes: Option<usize>,
    pub multiprocessors: Option<i32>,
    pub compute_capability: Option<(i32, i32)>,
}

impl Driver {
    /// Initialises CUDA, after which a forked child cannot use it.
    pub fn start() -> Result<Self, String> {
        let driver = Self::starting()?;
        driver.wait_for_start()?;
        Ok(driver)
    }

    /// For a library that the driver is injecting from inside `cuInit`, which proves as much. Nothing else may be
    /// asked of it before [`Self::wait_for_start`] has returned on another thread.
    pub fn starting() -> Result<Self, String> {
        // SAFETY: these are the driver's documented signatures. The library is leaked, so they stay mapped.
        unsafe {
            let library =
                Library::open(Some("libcuda.so.1"), RTLD_LAZY).map_err(|_| "no NVIDIA driver is installed")?;
            let library: &'static Library = Box::leak(Box::new(library));
            let broken = |error| format!("the NVIDIA driver is incomplete: {}", reason(&error));
            Ok(Self {
                library,
                initialise: *library.get("cuInit").map_err(broken)?,
                device_count: *library.get("cuDeviceGetCount").map_err(broken)?,
                has_started: AtomicBool::new(false),
            })
        }
    }

    pub fn wait_for_start(&self) -> Result<(), String> {
        // SAFETY: its flags must be 0, and any thread may call it any number of times.
        match unsafe { (self.initialise)(0) } {
            0 => self.has_started.store(true, Relaxed),
            100 => return Err("the NVIDIA driver sees no GPU".to_owned()),
            code => return Err(format!("the NVIDIA driver did not start (cuInit gave error {code})")),
        }
        Ok(())
    }

    pub fn has_started(&self) -> bool {
        self.has_started.load(Relaxed)
    }

    pub fn device_count(&self) -> i32 {
        let mut count = 0;
        // SAFETY: `count` is a valid place for the result.
        unsafe { (self.device_count)(&mut count) };
        count
    }

    /// Such as "13.0": the newest CUDA that the driver supports.
    pub fn version(&self) -> Option<String> {
        // SAFETY: the documented signature.
        let read =
            unsafe { self.library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("cuDriverGetVersion") }.ok()?;
        let mut version = 0;
        // SAFETY: `version` is a valid place for the result.
        (unsafe { read(&mut version) } == 0).then(|| format!("{}.{}", version / 1000, version % 1000 / 10))
    }

    /// It creates no context on the device.
    pub fn properties(&self, ordinal: i32) -> Option<DeviceProperties> {
        // SAFETY: each of these functions writes one value of the type asked for, and takes one integer.
        let (device, uuid, memory_bytes) = unsafe {
            let device = self.value("cuDeviceGet", ordinal)?;
            (device, self.value("cuDeviceGetUuid_v2", device), self.value("cuDeviceTotalMem_v2", device))
        };
        Some(DeviceProperties {
            name: self.text("cuDeviceGetName", device),
            uuid,
            pci_address: self.text("cuDeviceGetPCIBusId", device),
            memory_bytes,
            multiprocessors: self.attribute(MULTIPROCESSOR_COUNT, device),
            compute_capability: self
                .attribute(COMPUTE_CAPABILITY_MAJOR, device)
                .zip(self.attribute(COMPUTE_CAPABILITY_MINOR, device)),
        })
    }

    /// # Safety
    /// The function must be `CUresult (T *, int)`.
    unsafe fn value<T: Default>(&self, function: &str, argument: c_int) -> Option<T> {
        let mut value = T::default();
        // SAFETY: the caller's promise.
        let code = unsafe {
            self.library.get::<unsafe extern "C" fn(*mut T, c_int) -> c_int>(function).ok()?(&mut value, argument)
        };
        (code == 0).then_some(value)
    }

    fn text(&self, function: &str, device: c_int) -> Option<String> {
        let mut text = [0_u8; 256];
        // SAFETY: both callers name a function of this signature, and the length leaves the last zero in place.
        let code = unsafe { self.library.get::<ReadText>(function).ok()?(text.as_mut_ptr().cast(), 255, device) };
        CStr::from_bytes_until_nul(&text).ok().filter(|_| code == 0).map(|text| text.to_string_lossy().into_owned())
    }

    fn attribute(&self, attribute: c_int, device: c_int) -> Option<i32> {
        type Read = unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int;
        let mut value = 0;
        // SAFETY: the documented signature, and a valid place for the result.
        (unsafe { self.library.get::<Read>("cuDeviceGetAttribute").ok()?(&mut value, attribute, device) } == 0)
            .then_some(value)
    }
}
