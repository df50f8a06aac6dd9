//! Which process of which job this is, from what its launcher left in the environment.

use std::hash::{BuildHasher, RandomState};

use marey_format::internal::{OsProcess, Process};

use crate::clock::Clock;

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
    let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    let number = |name: &str| variable(name)?.trim().parse::<i32>().ok().filter(|number| *number >= 0);
    let ranked = RANK_VARIABLES.iter().find_map(|(rank, world)| Some((number(rank)?, number(world))));
    let (rank, world_size) = ranked.unwrap_or((0, None));
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").ok().map(|name| name.trim().to_owned());
    let label: String =
        host.iter().flat_map(|host| host.chars()).filter(char::is_ascii_alphanumeric).take(24).collect();
    let (pid, random) = (std::process::id(), RandomState::new().hash_one(clock.now()) as u32);
    Process {
        world_size: world_size.filter(|world| *world > rank),
        host,
        os_process: OsProcess::current(),
        // Without `--rdzv-id`, torchrun calls every job "none".
        job_id: variable("TORCHELASTIC_RUN_ID").filter(|id| id != "none").or_else(|| variable("SLURM_JOB_ID")),
        restart_count: number("TORCHELASTIC_RESTART_COUNT").or_else(|| number("SLURM_RESTART_COUNT")).map(i64::from),
        clock_origin_ns: Some(clock.origin_ns),
        started_ns: Some(clock.now()),
        versions: [("marey".to_owned(), env!("CARGO_PKG_VERSION").to_owned())].into(),
        environment: STORED_VARIABLES.iter().filter_map(|&name| Some((name.to_owned(), variable(name)?))).collect(),
        ..Process::new(format!("{label}_{pid}_{random:08x}"), rank)
    }
}
