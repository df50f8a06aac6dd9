fn main() {
    // Cargo would pass the arguments that are meant for a shared library alone on to the Python module too.
    if std::env::var("CARGO_CFG_TARGET_OS").as_deref() == Ok("linux") {
        // NCCL finds the copy that CUDA's driver has loaded by this name, so plugin and collector are one instance.
        println!("cargo::rustc-link-arg=-Wl,-soname,libnccl-profiler-marey-inject.so");
        // NCCL and NVTX may close the library, while its threads still run.
        println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
    }
}
