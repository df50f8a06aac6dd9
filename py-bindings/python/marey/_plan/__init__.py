"""The planners' arguments and results. The planning itself is done in Rust."""
