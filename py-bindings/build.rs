fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").as_deref() == Ok("linux") {
        // NCCL finds the module that Python has loaded by this name, so plugin and collector are one instance.
        println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libnccl-profiler-marey.so");
        // NCCL closes its plugin after the last communicator, while CUPTI and torch still hold our callbacks.
        println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    }
}
