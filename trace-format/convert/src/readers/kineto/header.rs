//! What the outermost object says of the process. The rest of it, which may name people and jobs, is not kept.

use std::collections::BTreeMap;

use marey_format::internal::{Device, Group, Nanos};
use serde_json::Value;

use crate::json::decimal::integer;
use crate::round_trip::manifest;
use crate::stage::MAX_MEMBERS;
use crate::stage::{CaptureId, Stage};

/// The libraries whose versions Kineto writes. A job's own `*_version` keys are its private metadata.
const COMPONENTS: &[&str] = &[
    "cupti",
    "cuda_runtime",
    "cuda_driver",
    "roctracer",
    "rocprofiler-sdk",
    "hip_runtime",
    "hip_driver",
    "xpupti",
    "pti",
    "level_zero",
    "sycl_compiler",
];

/// In one member of the header. Each takes up to 700 bytes in memory, so a member with more is left out.
const MAX_CONTAINERS: usize = 1_000_000;

#[derive(Default)]
pub(super) struct Header {
    base: Option<Nanos>,
    distributed: Value,
    devices: Value,
    host: Option<String>,
    versions: BTreeMap<String, String>,
    /// Only in marey's own exports.
    pub manifest: Option<String>,
}

impl Header {
    pub(super) fn note(&mut self, key: &[u8], json: &str) {
        let value = || {
            if memchr::memchr2_iter(b'[', b'{', json.as_bytes()).count() > MAX_CONTAINERS {
                return Value::Null;
            }
            let value = serde_json::from_str(json).unwrap_or_default();
            // `add_metadata` stores JSON as a string.
            Value::as_str(&value).and_then(|inner| serde_json::from_str(inner).ok()).unwrap_or(value)
        };
        match key {
            b"baseTimeNanoseconds" => self.base = integer(json.as_bytes()).map(Nanos),
            b"distributedInfo" => self.distributed = value(),
            b"deviceProperties" | b"computeProperties" => self.devices = value(),
            _ if key == manifest::KEY.as_bytes() => self.manifest = Some(json.to_owned()),
            b"host_name" => self.host = text(&value()),
            _ => {
                let component = str::from_utf8(key).ok().and_then(|key| key.strip_suffix("_version"));
                let component = component.filter(|component| COMPONENTS.contains(component));
                self.versions.extend(component.and_then(|name| Some((name.to_owned(), text(&value())?))));
            }
        }
    }

    pub(super) fn describe(self, stage: &mut Stage, id: CaptureId, is_whole: bool) {
        let Self { base, distributed, devices, host, mut versions, .. } = self;
        let configs = distributed["pg_config"].as_array().map_or(&[][..], Vec::as_slice);
        let world_size = small(&distributed["world_size"]).filter(|&size| size > 0);
        let groups = groups(configs, world_size);
        let lists_all = small(&distributed["pg_count"]).is_none_or(|count| count == 1);
        let only_group = match &groups[..] {
            [(name, _)] if lists_all => Some(stage.texts.intern(name)),
            _ => None,
        };
        versions.extend(text(&distributed["nccl_version"]).map(|version| ("nccl".to_owned(), version)));

        let capture = stage.capture(id);
        capture.base = base.or(is_whole.then_some(Nanos(0)));
        capture.rank = small(&distributed["rank"]).filter(|&rank| rank >= 0);
        let process = &mut capture.process;
        (process.world_size, process.host, process.versions) = (world_size, host, versions);
        process.devices = devices.as_array().into_iter().flatten().filter_map(device).collect();
        for (name, group) in groups {
            if !group.ranks.is_empty() || !process.groups.contains_key(&name) {
                process.groups.insert(name, group);
            }
        }
        capture.only_group = only_group.filter(|_| process.groups.len() == 1);
    }
}

/// It stops once they have too many members, for which the import then refuses the file.
fn groups(configs: &[Value], world_size: Option<i32>) -> Vec<(String, Group)> {
    let mut groups = Vec::new();
    let mut members = 0;
    for (name, group) in configs.iter().filter_map(|config| group(config, world_size)) {
        members += group.ranks.len();
        groups.push((name, group));
        if members > MAX_MEMBERS {
            break;
        }
    }
    groups
}

fn group(config: &Value, world_size: Option<i32>) -> Option<(String, Group)> {
    let mut ranks: Vec<_> = config["ranks"].as_array().into_iter().flatten().filter_map(small).collect();
    // Some versions list no ranks for a group that has them all.
    if let Some(size) = small(&config["pg_size"]).filter(|&size| ranks.is_empty() && Some(size) == world_size) {
        ranks = super::calls::evenly_spaced(0, 1, size.into()).unwrap_or_default();
    }
    let (backend, description) = (text(&config["backend_config"]), text(&config["pg_desc"]));
    Some((text(&config["pg_name"])?, Group { ranks: ranks.into(), backend, description }))
}

fn device(properties: &Value) -> Option<Device> {
    let version = small(&properties["computeMajor"]).zip(small(&properties["computeMinor"]));
    Some(Device {
        index: small(&properties["id"])?,
        name: text(&properties["name"]),
        memory_bytes: properties["totalGlobalMem"].as_i64(),
        multiprocessors: small(&properties["numSms"]),
        compute_capability: version.map(|(major, minor)| format!("{major}.{minor}")),
        ..Device::default()
    })
}

fn small(value: &Value) -> Option<i32> {
    integer(text(value)?.as_bytes())?.try_into().ok()
}

fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}
