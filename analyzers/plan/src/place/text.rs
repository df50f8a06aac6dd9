//! A placement as text.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use marey_text::{bytes, count, paragraph, table, time};

use super::placement::{Placement, TorchDevice};
use super::request::Objective;
use crate::base::write_assumptions;

impl Display for Placement {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        paragraph(out, "", &headline(self))?;
        writeln!(out)?;
        write_devices(out, self)?;
        if let (Some(spec), Some(stages)) = (&self.split_spec, &self.stages) {
            write_split_spec(out, spec, stages)?;
        }
        if let Some(map) = &self.device_map {
            write_device_map(out, map)?;
        }
        write_assumptions(out, &self.assumptions)
    }
}

fn headline(placement: &Placement) -> String {
    let what = match (placement.objective, placement.microbatches) {
        (Objective::Latency, _) => "one step".to_owned(),
        (_, Some(1)) => "a step of one microbatch".to_owned(),
        (_, Some(microbatches)) => format!("a step of {microbatches} microbatches"),
        (_, None) => "each batch of a full pipeline".to_owned(),
    };
    let step = time(placement.predicted_step_ns);
    let even = time(placement.even_step_ns);
    let unfit = if placement.even_fits { "" } else { ", and does not fit" };
    format!("Placed as below, {what} takes {step}. An even split takes {even}{unfit}.")
}

fn write_devices(out: &mut Formatter, placement: &Placement) -> fmt::Result {
    let is_of_a_model = placement.microbatches.is_some() || placement.device_map.is_some();
    let noun = if is_of_a_model { "layer" } else { "node" };
    let mut rows = Vec::new();
    for used in &placement.devices {
        let held = placement.layers.iter().filter(|layer| layer.device == used.device).count();
        rows.push([
            used.device.clone(),
            count(held, noun),
            time(used.load_ns),
            bytes(used.memory_bytes),
            time(used.even_load_ns),
            bytes(used.even_memory_bytes),
            used.capacity_bytes.map(bytes).unwrap_or_default(),
        ]);
    }
    table(out, ["<device", "holds", "load", "memory", "even load", "even memory", "limit"], rows)
}

/// As Python, like the device map. Debug's quoting is Python's too, for any name that a module can have.
fn write_split_spec(out: &mut Formatter, spec: &BTreeMap<String, &str>, stages: &[String]) -> fmt::Result {
    if spec.is_empty() {
        return Ok(());
    }
    writeln!(out, "\nsplit_spec = {{  # the stages go to {}", stages.join(", "))?;
    for (path, side) in spec {
        writeln!(out, "    {path:?}: SplitPoint.{side},")?;
    }
    writeln!(out, "}}")
}

fn write_device_map(out: &mut Formatter, map: &BTreeMap<String, TorchDevice>) -> fmt::Result {
    if !map.values().any(|device| matches!(device, TorchDevice::Gpu(_))) {
        return Ok(());
    }
    let mut entries = Vec::new();
    for (path, device) in map {
        entries.push(match device {
            TorchDevice::Gpu(number) => format!("{path:?}: {number}"),
            TorchDevice::Cpu(name) => format!("{path:?}: {name:?}"),
        });
    }
    writeln!(out)?;
    paragraph(out, "device_map = ", &format!("{{{}}}", entries.join(", ")))
}
