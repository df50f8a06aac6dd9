fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").as_deref() == Ok("linux") {
        // NCCL finds the module that Python has loaded by this name, so plugin and collector are one instance.
        println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libnccl-profiler-marey.so");
        // NCCL closes its plugin after the last communicator, while CUPTI and torch still hold our callbacks.
        println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
        link_to_injected_library();
    }
}

/// maturin builds one library, and takes further files from this script's output folder once cargo has finished.
fn link_to_injected_library() {
    let link = std::path::Path::new(&std::env::var_os("OUT_DIR").expect("cargo sets it")).join("libmarey_inject.so");
    if !link.is_symlink() {
        std::os::unix::fs::symlink("../../../deps/libmarey_inject.so", link).expect("the output folder is writable");
    }
}
