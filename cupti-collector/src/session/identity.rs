//! Which process of which job this is, from what its launcher left in the environment.

use std::hash::{BuildHasher, RandomState};

use marey_format::internal::{OsProcess, Process};

use crate::base::clock::Clock;

/// Traces get shared, so nothing else of the environment is stored.
const STORED_VARIABLES: &[&str] = &[
    "CUDA_VISIBLE_DEVICES",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "NCCL_ALGO",
    "NCCL_PROTO",
    "OMP_NUM_THREADS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
];

/// In order of trust: torchrun inside one SLURM task overrides that task's numbers.
const RANK_VARIABLES: &[(&str, &str)] = &[
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    // Not SLURM_NTASKS, which a batch script that starts a single process has too.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

pub(crate) fn describe_process(clock: Clock) -> Process {
    let (rank, world_size) = rank_and_world_size();
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").ok().map(|name| name.trim().to_owned());
    let name = unique_name(host.as_deref().unwrap_or_default(), clock);
    // Without `--rdzv-id`, torchrun calls every job "none".
    let torchrun_id = variable("TORCHELASTIC_RUN_ID").filter(|id| id != "none");
    Process {
        world_size: world_size.filter(|world| *world > rank),
        host,
        os_process: OsProcess::current(),
        job_id: torchrun_id.or_else(|| variable("SLURM_JOB_ID")),
        restart_count: number("TORCHELASTIC_RESTART_COUNT").or_else(|| number("SLURM_RESTART_COUNT")).map(i64::from),
        clock_origin_ns: Some(clock.origin_ns),
        started_ns: Some(clock.now()),
        versions: [("marey".to_owned(), env!("CARGO_PKG_VERSION").to_owned())].into(),
        environment: STORED_VARIABLES.iter().filter_map(|&name| Some((name.to_owned(), variable(name)?))).collect(),
        ..Process::new(name, rank)
    }
}

fn rank_and_world_size() -> (i32, Option<i32>) {
    for (rank_variable, size_variable) in RANK_VARIABLES {
        if let Some(rank) = number(rank_variable) {
            return (rank, number(size_variable));
        }
    }
    (0, None)
}

fn unique_name(host: &str, clock: Clock) -> String {
    let host: String = host.chars().filter(char::is_ascii_alphanumeric).take(24).collect();
    let random = RandomState::new().hash_one(clock.now()) as u32;
    format!("{host}_{}_{random:08x}", std::process::id())
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn number(name: &str) -> Option<i32> {
    variable(name)?.trim().parse().ok().filter(|number| *number >= 0)
}
