//! The CUPTI that this process uses. It is loaded once, and never unloaded.

use std::path::PathBuf;
use std::sync::OnceLock;

use cupti_sys::{Cupti, Driver};

/// Its first update mended a crash in flushing and a deadlock in turning kernel records off.
const CUPTI_13_0_FIRST_RELEASE: u32 = 130_000;
const LIBRARY_VARIABLE: &str = "MAREY_CUPTI_LIBRARY";
/// The releases that have passed the `detaching` scenario of `tests/gpu` on a device. Detaching has crashed jobs with
/// CUDA graphs in some releases, and left others unable to record again.
const SAFE_TO_DETACH: &[u32] = &[];

pub(super) struct Libraries {
    pub driver: &'static Driver,
    pub cupti: Cupti,
}

impl Libraries {
    pub(super) fn load_once(driver: &'static Driver) -> Result<&'static Self, String> {
        static LIBRARIES: OnceLock<Result<Libraries, String>> = OnceLock::new();
        LIBRARIES.get_or_init(|| Self::load(driver)).as_ref().map_err(Clone::clone)
    }

    fn load(driver: &'static Driver) -> Result<Self, String> {
        let chosen = std::env::var_os(LIBRARY_VARIABLE).map(PathBuf::from);
        let cupti = Cupti::load(driver, chosen.as_deref())?;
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

    pub(super) fn is_safe_to_detach(&self) -> bool {
        SAFE_TO_DETACH.contains(&self.cupti.version)
    }
}
