//! The driver and the CUPTI that this process uses. They are loaded once, and never unloaded.

use std::path::PathBuf;
use std::sync::OnceLock;

use cupti_sys::{Cupti, Driver};
use marey_format::internal::Device;

/// Its first update mended a crash in flushing and a deadlock in turning kernel records off.
const CUPTI_13_0_FIRST_RELEASE: u32 = 130_000;
const LIBRARY_VARIABLE: &str = "MAREY_CUPTI_LIBRARY";

pub(super) struct Libraries {
    pub driver: Driver,
    pub cupti: Cupti,
}

impl Libraries {
    /// The first call initialises CUDA.
    pub(super) fn load_once() -> Result<&'static Self, String> {
        static LIBRARIES: OnceLock<Result<Libraries, String>> = OnceLock::new();
        LIBRARIES.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self, String> {
        let driver = Driver::start()?;
        let chosen = std::env::var_os(LIBRARY_VARIABLE).map(PathBuf::from);
        let cupti = Cupti::load(&driver, chosen.as_deref())?;
        if cupti.version == CUPTI_13_0_FIRST_RELEASE && chosen.is_none() {
            return Err(format!(
                "the first release of CUPTI 13.0 can crash or deadlock a job that is being recorded. Install its \
                 update with `pip install --no-deps nvidia-cuda-cupti==13.0.85`, or accept the risk with \
                 {LIBRARY_VARIABLE}={}",
                cupti.path.display()
            ));
        }
        Ok(Self { driver, cupti })
    }

    pub(super) fn describe_devices(&self) -> Vec<Device> {
        let mut devices = Vec::new();
        for index in 0..self.driver.device_count() {
            let Some(properties) = self.driver.properties(index) else { continue };
            devices.push(Device {
                index,
                name: properties.name,
                uuid: properties.uuid.map(spell_uuid),
                pci_address: properties.pci_address,
                memory_bytes: properties.memory_bytes.map(|bytes| bytes as i64),
                multiprocessors: properties.multiprocessors,
                compute_capability: properties.compute_capability.map(|(major, minor)| format!("{major}.{minor}")),
            });
        }
        devices
    }
}

/// As nvidia-smi spells it.
fn spell_uuid(bytes: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}
