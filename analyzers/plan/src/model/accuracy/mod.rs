//! How far two of the models are off on public measurements, which come with no traces to ask a planner about.
//!
//! These are benchmarks, written as ignored tests because the models are private. `benches/across_gpus.py` and
//! `benches/scaling_out.py` run them, with the folder of measurements in `MAREY_BENCH_DATA`.

mod data;
mod gpus;
mod nccl_times;
