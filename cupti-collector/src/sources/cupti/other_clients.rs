//! Noticing a CUPTI client that came before marey, so that CUPTI is left to it.
//!
//! CUPTI keeps one pair of buffer callbacks, and registering ours would silently replace another client's. A client
//! that has subscribed is easy to see, since there is only one subscription. One that has not is found by two signs
//! together, because neither is enough alone:
//!
//! - A loaded library imports the function that registers callbacks. Many libraries do so and never call it.
//! - CUPTI accepts a flush, which its header says it refuses until somebody has registered callbacks. It does not say
//!   who has, and marey and torch.profiler leave theirs registered for good.
//!
//! So the test can err both ways. An idle library is taken for a client if torch.profiler or an earlier recording used
//! CUPTI before that library was first seen. A client is missed, and loses its buffers, if it finds the function with
//! `dlsym`, or if it was idle at one recording and starts before the next. A client that takes over later is noticed
//! when two steps have passed with no buffer coming back, and a forced flush brings none either.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use cupti_sys::{
    CUPTI_ERROR_INVALID_OPERATION, CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED, CUPTI_ERROR_NOT_INITIALIZED, Cupti,
    loaded_libraries,
};
use elf::ElfStream;
use elf::endian::NativeEndian;

use crate::base::threads::lock;

const REGISTER_CALLBACKS: &str = "cuptiActivityRegisterCallbacks";
/// How the file names begin of libraries that every job loads. torch.profiler is lent CUPTI when it starts, and
/// Triton's Proton subscribes when it does.
const ORDINARY_LIBRARIES: [&str; 3] = ["libtorch", "libkineto", "libproton"];

/// Libraries that were already loaded at a time when nobody had registered callbacks.
static IDLE_LIBRARIES: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Takes CUPTI's subscription, or says which other client is in the way. `None` means that CUPTI is free but that
/// torch.profiler has the subscription, which it keeps after it has stopped.
pub(super) fn subscribe_if_free(cupti: &Cupti, kineto_has_run: bool) -> Result<Option<usize>, String> {
    let is_injected = std::env::var_os("CUDA_INJECTION64_PATH").is_some_and(|path| !path.is_empty());
    let subscription = match cupti.subscribe() {
        Ok(subscription) => Some(subscription),
        Err(failure) if failure.code != CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED => {
            return Err(failure.to_string());
        }
        Err(_) if kineto_has_run && !is_injected => None,
        Err(_) => {
            return Err("another tool, such as nsys, ncu or cuda-gdb, holds CUPTI; run the job without it".to_owned());
        }
    };
    let Some(client) = client_without_subscription(cupti) else {
        return Ok(subscription);
    };
    if let Some(subscription) = subscription {
        // SAFETY: the subscription was taken just now, and is not used again.
        drop(unsafe { cupti.unsubscribe(subscription) });
    }
    let name = client.file_name().unwrap_or_default().display();
    Err(format!("another tool, {name}, seems to be using CUPTI; run the job without it"))
}

fn client_without_subscription(cupti: &Cupti) -> Option<PathBuf> {
    let mut idle = lock(&IDLE_LIBRARIES);
    let mut suspects = loaded_libraries();
    suspects.retain(|library| !is_ordinary(library) && !idle.contains(library) && can_register_callbacks(library));
    if suspects.is_empty() {
        return None;
    }
    // A flush that is not forced costs the other client nothing: it only gets its finished buffers a little early.
    let refusal = cupti.flush(false).err().map(|failure| failure.code);
    if matches!(refusal, Some(CUPTI_ERROR_INVALID_OPERATION | CUPTI_ERROR_NOT_INITIALIZED)) {
        idle.append(&mut suspects);
    }
    suspects.into_iter().next()
}

fn is_ordinary(library: &Path) -> bool {
    let name = library.file_name().unwrap_or_default().to_string_lossy();
    ORDINARY_LIBRARIES.iter().any(|prefix| name.starts_with(prefix))
}

/// False too for a file that can no longer be read.
fn can_register_callbacks(library: &Path) -> bool {
    let Ok(file) = File::open(library) else { return false };
    let Ok(mut elf) = ElfStream::<NativeEndian, _>::open_stream(file) else { return false };
    let Ok(Some((symbols, names))) = elf.dynamic_symbol_table() else { return false };
    let mut imports = symbols.iter().filter(|symbol| symbol.is_undefined());
    imports.any(|symbol| names.get(symbol.st_name as usize).is_ok_and(|name| name == REGISTER_CALLBACKS))
}
