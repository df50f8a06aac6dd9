//! Which processes are ranks, and what the export says of each. Nothing else of its environment is kept.

use std::collections::BTreeMap;

use marey_format::internal::{Device, Nanos};
use rustc_hash::FxHashMap;

use super::database::{Database, Row};
use crate::stage::{CaptureId, Stage};

/// A global id packs the host, the process and the thread, which takes the lowest bits.
const ID_BITS: u32 = 24;
const ID_MASK: i64 = (1 << ID_BITS) - 1;
/// One host runs far fewer, and each costs a set of files.
const MAX_PROCESSES: usize = 1024;
const MAX_DEVICES: usize = 256;
/// Times past this count from the epoch already, as `--ts-normalize` makes them.
const EPOCH_TIMES: i64 = 1 << 59;
/// The variables that give a rank and the number of ranks, best first.
const LAUNCHERS: [(&str, &str); 4] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
];

pub(super) struct Processes {
    captures: FxHashMap<i64, CaptureId>,
    are_times_absolute: bool,
    left_out: u64,
}

impl Processes {
    /// Adds a capture for each process with rows in `work_tables`, in the order of their GPUs, which is how launchers
    /// number the ranks of a host.
    pub(super) fn find(database: &Database, work_tables: &[&'static str], stage: &mut Stage) -> Self {
        // How many rows each process has on each device.
        let mut work = BTreeMap::<i64, BTreeMap<Option<i32>, u64>>::new();
        let mut rows = 0_u64;
        let mut absolute_rows = 0;
        let mut left_out = 0;
        for &table in work_tables {
            database.scan(table, &["start", "globalPid", "deviceId"], |row| {
                let Some(start) = row.integer("start") else { return };
                let process = process_of(row, "globalPid");
                if work.len() == MAX_PROCESSES && !work.contains_key(&process) {
                    left_out += 1;
                    return;
                }
                *work.entry(process).or_default().entry(row.small("deviceId")).or_default() += 1;
                rows += 1;
                absolute_rows += u64::from(start > EPOCH_TIMES);
            });
        }
        let busiest = |devices: &BTreeMap<_, u64>| devices.iter().max_by_key(|(_, rows)| **rows).map(|(id, _)| *id);
        let mut order: Vec<_> = work.iter().map(|(&process, devices)| (busiest(devices), process)).collect();
        order.sort_unstable();
        let mut captures = FxHashMap::default();
        for (_, process) in order {
            let id = stage.add_capture();
            stage.capture(id).pid = Some(process & ID_MASK);
            captures.insert(process, id);
        }
        Self { captures, are_times_absolute: 2 * absolute_rows > rows, left_out }
    }

    /// The capture of a row with a `globalPid`.
    #[inline]
    pub(super) fn owner(&self, row: &Row) -> Option<CaptureId> {
        self.captures.get(&process_of(row, "globalPid")).copied()
    }

    /// The capture of a row with a `globalTid`, and its thread.
    #[inline]
    pub(super) fn caller(&self, row: &Row) -> Option<(CaptureId, Option<i64>)> {
        // Old exports do not say whose a kernel is.
        let capture = self.captures.get(&process_of(row, "globalTid")).or(self.captures.get(&0))?;
        Some((*capture, row.integer("globalTid").map(|id| id & ID_MASK)))
    }

    pub(super) fn describe(&self, database: &Database, stage: &mut Stage) {
        let mut base = None;
        database.scan("TARGET_INFO_SESSION_START_TIME", &["utcEpochNs"], |row| base = row.integer("utcEpochNs"));
        let base = base.filter(|&base| base > 0 && !self.are_times_absolute).unwrap_or(0);
        let facts = facts(database);
        let number = |name: &str| facts.get(name)?.trim().parse::<i32>().ok().filter(|&number| number >= 0);
        // The environment is that of nsys, so with several processes it is their launcher's.
        let launcher = LAUNCHERS.iter().find(|(rank, _)| number(rank).is_some() && self.captures.len() == 1);
        let devices = Devices::read(database);
        for capture in &mut stage.captures {
            capture.base = Some(Nanos(base));
            capture.rank = launcher.and_then(|(rank, _)| number(rank));
            let process = &mut capture.process;
            process.world_size = launcher.and_then(|(_, size)| number(size));
            process.host = facts.get("Hostname").cloned();
            if let Some(version) = facts.get("EXPORT_PRODUCT_VERSION") {
                process.versions.insert("nsys".to_owned(), version.clone());
            }
            process.devices = devices.visible_to(capture.pid);
        }
        database.scan("MPI_RANKS", &["globalTid", "rank"], |row| {
            if let Some(((capture, _), rank)) = self.caller(row).zip(row.small("rank").filter(|&rank| rank >= 0)) {
                stage.capture(capture).rank = Some(rank);
            }
        });
        if let Some(first) = stage.captures.first_mut() {
            first.count("events_were_left_out_because_their_export_has_over_1024_processes", self.left_out);
        }
    }
}

#[inline]
fn process_of(row: &Row, column: &str) -> i64 {
    row.integer(column).unwrap_or(0) >> ID_BITS
}

/// The few settings and variables that are wanted, by name.
fn facts(database: &Database) -> BTreeMap<String, String> {
    let mut facts = BTreeMap::new();
    for table in ["TARGET_INFO_SYSTEM_ENV", "META_DATA_CAPTURE", "META_DATA_EXPORT", "EXPORT_META_DATA"] {
        database.scan(table, &["name", "value"], |row| {
            let Some((name, value)) = row.text("name").zip(row.bytes("value")) else { return };
            let value = String::from_utf8_lossy(value);
            if matches!(&*name, "Hostname" | "EXPORT_PRODUCT_VERSION") {
                facts.extend(row.text("value").map(|value| (name.to_string(), value.into_owned())));
            } else if name.to_ascii_lowercase().contains("environment") {
                let variables = value.split([';', '\n']).filter_map(|variable| variable.split_once('='));
                let wanted =
                    variables.filter(|(name, _)| LAUNCHERS.iter().any(|(rank, size)| [rank, size].contains(&name)));
                facts.extend(wanted.map(|(name, value)| (name.to_owned(), value.trim_matches('"').to_owned())));
            }
        });
    }
    facts
}

struct Devices {
    /// By the host's number for each. `index` is CUDA's, where the export gives one.
    gpus: BTreeMap<i64, Device>,
    /// By process and its own number for a GPU, which `CUDA_VISIBLE_DEVICES` changes.
    visible: BTreeMap<(Option<i64>, i32), i64>,
}

impl Devices {
    fn read(database: &Database) -> Self {
        let mut gpus = BTreeMap::new();
        let mut visible = BTreeMap::new();
        let columns =
            ["id", "cuDevice", "name", "uuid", "busLocation", "totalMemory", "smCount", "computeMajor", "computeMinor"];
        database.scan("TARGET_INFO_GPU", &columns, |row| {
            let Some(id) = row.small("id") else { return };
            if gpus.len() >= MAX_DEVICES {
                return;
            }
            let text = |column| row.text(column).map(|text| text.chars().take(256).collect());
            let version = row.small("computeMajor").zip(row.small("computeMinor"));
            let device = Device {
                index: row.small("cuDevice").unwrap_or(id),
                name: text("name"),
                uuid: text("uuid"),
                pci_address: text("busLocation"),
                memory_bytes: row.integer("totalMemory"),
                multiprocessors: row.small("smCount"),
                compute_capability: version.map(|(major, minor)| format!("{major}.{minor}")),
            };
            gpus.insert(id.into(), device);
        });
        database.scan("TARGET_INFO_CUDA_DEVICE", &["pid", "cudaId", "gpuId"], |row| {
            visible.extend(row.small("cudaId").map(|index| (row.integer("pid"), index)).zip(row.integer("gpuId")));
        });
        Self { gpus, visible }
    }

    fn visible_to(&self, pid: Option<i64>) -> Vec<Device> {
        let visible = self.visible.range((pid, 0)..=(pid, MAX_DEVICES as i32));
        let mapped: Vec<_> =
            visible.filter_map(|(&(_, index), gpu)| Some(Device { index, ..self.gpus.get(gpu)?.clone() })).collect();
        if mapped.is_empty() { self.gpus.values().cloned().collect() } else { mapped }
    }
}
