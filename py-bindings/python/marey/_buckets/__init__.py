"""Traces in object stores. Rust sees only local folders, which this keeps in step with a bucket."""
