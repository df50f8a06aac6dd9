//! A placement as text.

use std::fmt::{self, Display, Formatter};

use marey_text::{bytes, count, paragraph, table, time};

use super::{Objective, Placement, TorchDevice};
use crate::predict::text::assumptions;

impl Display for Placement {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let what = match (self.objective, self.microbatches) {
            (Objective::Latency, _) => "one step".to_owned(),
            (_, Some(1)) => "a step of one microbatch".to_owned(),
            (_, Some(microbatches)) => format!("a step of {microbatches} microbatches"),
            (_, None) => "each batch of a full pipeline".to_owned(),
        };
        let unfit = if self.even_fits { "" } else { ", and does not fit" };
        let (step, even) = (time(self.predicted_step_ns), time(self.even_step_ns));
        paragraph(out, "", &format!("Placed as below, {what} takes {step}. An even split takes {even}{unfit}."))?;
        writeln!(out)?;
        let rows = self.devices.iter().map(|it| {
            let held = self.layers.iter().filter(|layer| layer.device == it.device).count();
            let (noun, capacity) = (
                if self.microbatches.is_some() || self.device_map.is_some() { "layer" } else { "node" },
                it.capacity_bytes.map(bytes),
            );
            let figures = [(it.load_ns, it.memory_bytes), (it.even_load_ns, it.even_memory_bytes)];
            let [[load, memory], [even_load, even_memory]] = figures.map(|(load, memory)| [time(load), bytes(memory)]);
            [it.device.clone(), count(held, noun), load, memory, even_load, even_memory, capacity.unwrap_or_default()]
        });
        table(out, ["<device", "holds", "load", "memory", "even load", "even memory", "limit"], rows)?;
        // Debug's quoting is Python's too, for any name that a module can have.
        if let Some((spec, stages)) =
            self.split_spec.as_ref().zip(self.stages.as_ref()).filter(|(spec, _)| !spec.is_empty())
        {
            writeln!(out, "\nsplit_spec = {{  # the stages go to {}", stages.join(", "))?;
            spec.iter().try_for_each(|(path, point)| writeln!(out, "    {path:?}: SplitPoint.{point},"))?;
            writeln!(out, "}}")?;
        }
        if let Some(map) = &self.device_map {
            let entry = |(path, device): (&String, &TorchDevice)| match device {
                TorchDevice::Gpu(index) => format!("{path:?}: {index}"),
                TorchDevice::Cpu(name) => format!("{path:?}: {name:?}"),
            };
            if map.values().any(|device| matches!(device, TorchDevice::Gpu(_))) {
                writeln!(out)?;
                paragraph(
                    out,
                    "device_map = ",
                    &format!("{{{}}}", map.iter().map(entry).collect::<Vec<_>>().join(", ")),
                )?;
            }
        }
        assumptions(out, &self.assumptions)
    }
}
