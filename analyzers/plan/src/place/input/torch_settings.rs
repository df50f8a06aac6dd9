//! A placement of a model's layers, in the forms that PyTorch and accelerate take.

use std::collections::{BTreeMap, BTreeSet};

use typed_index_collections::TiVec;

use super::layers::{LayerId, Model, prefixes};
use crate::place::problem::{DeviceId, is_contiguous, run_starts};

/// For `torch.distributed.pipelining`: module paths, each with the side at which to split. `None` unless each device
/// takes one run of layers, and each run begins where a stage can.
pub(crate) fn split_spec(model: &Model, devices: &TiVec<LayerId, DeviceId>) -> Option<BTreeMap<String, &'static str>> {
    if !is_contiguous(&devices.raw) {
        return None;
    }
    let mut spec = BTreeMap::new();
    for layer in run_starts(devices) {
        let point = model.layers[layer].split_point.as_ref()?;
        spec.insert(point.path.clone(), point.side);
    }
    Some(spec)
}

/// For accelerate: the outermost modules that lie on one device, and any parameter that those leave out. `None` if one
/// process cannot run the placement.
pub(crate) fn device_map(model: &Model, devices: &TiVec<LayerId, DeviceId>) -> Option<BTreeMap<String, DeviceId>> {
    if model.bonds().into_iter().any(|[one, other]| devices[one] != devices[other]) {
        return None;
    }
    let leaves = leaves(model, devices);
    let mut devices_within = BTreeMap::<&str, BTreeSet<DeviceId>>::new();
    for leaf in &leaves {
        for prefix in prefixes(leaf.path) {
            devices_within.entry(prefix).or_default().insert(leaf.device);
        }
    }
    let mut map = BTreeMap::new();
    for leaf in &leaves {
        let outermost = prefixes(leaf.path).find(|prefix| devices_within[prefix].len() == 1)?;
        map.insert(outermost.to_owned(), leaf.device);
    }
    Some(map)
}

/// A module or a parameter that must be on a certain device.
struct Leaf<'a> {
    path: &'a str,
    device: DeviceId,
}

fn leaves<'a>(model: &'a Model, devices: &TiVec<LayerId, DeviceId>) -> Vec<Leaf<'a>> {
    let mut layer_counts = BTreeMap::<&str, usize>::new();
    for layer in &model.layers {
        *layer_counts.entry(&layer.path).or_default() += 1;
    }
    let mut leaves = Vec::new();
    for (layer, &device) in model.layers.iter().zip(devices) {
        // A module with no weights that is called in several places runs wherever its input is.
        if !layer.is_glue && layer_counts[layer.path.as_str()] == 1 {
            leaves.push(Leaf { path: &layer.path, device });
        }
    }
    for (parameter, readers) in model.graph.parameters.iter().zip(&model.readers) {
        for name in &parameter.names {
            let is_owner = |&&id: &&LayerId| !model.layers[id].is_glue && is_within(name, &model.layers[id].path);
            if let Some(&layer) = readers.iter().find(is_owner).or(readers.first()) {
                leaves.push(Leaf { path: name, device: devices[layer] });
            }
        }
    }
    leaves
}

fn is_within(path: &str, outer: &str) -> bool {
    prefixes(path).any(|prefix| prefix == outer)
}
