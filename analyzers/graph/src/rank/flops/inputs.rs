//! An operator's inputs, from the columns `shapes` and `args` of its span.

use serde_json::Value;

/// Each list has one entry for each argument, as far as the trace goes.
#[derive(Default)]
pub(super) struct Inputs {
    shapes: Vec<Option<Vec<f64>>>,
    types: Vec<String>,
    /// As Python would print them.
    values: Vec<String>,
}

impl Inputs {
    /// A column that is missing, or is not JSON, says nothing of the inputs.
    pub(super) fn parse(shapes: Option<&str>, args: Option<&str>) -> Self {
        let shapes = parse_json(shapes);
        let args = parse_json(args);
        Self {
            shapes: items(&shapes).map(sizes).collect(),
            types: texts(&args["Input type"]),
            values: texts(&args["Concrete Inputs"]),
        }
    }

    /// `None` for an argument that is no tensor, or a tensor with no dimension.
    pub(super) fn shape(&self, position: usize) -> Option<&[f64]> {
        self.shapes.get(position)?.as_deref().filter(|shape| !shape.is_empty())
    }

    /// The elements of all the tensors.
    pub(super) fn elements(&self) -> f64 {
        (0..self.shapes.len()).filter_map(|position| self.shape(position)).map(elements).sum()
    }

    pub(super) fn dtype(&self, position: usize) -> Option<&str> {
        let name = self.types.get(position)?.trim_start_matches("c10::");
        (!name.is_empty()).then_some(name)
    }

    /// The value of an argument that is a number, a boolean or a list of those.
    pub(super) fn value(&self, position: usize) -> Option<Value> {
        serde_json::from_str(&self.values.get(position)?.to_ascii_lowercase()).ok()
    }

    pub(super) fn flag(&self, position: usize) -> Option<bool> {
        self.value(position)?.as_bool()
    }

    /// A convolution's stride, padding or dilation along one axis. One number stands for all axes.
    pub(super) fn setting(&self, position: usize, axis: usize) -> Option<f64> {
        match *sizes(&self.value(position)?)? {
            [for_all] => Some(for_all),
            ref for_each => for_each.get(axis).copied(),
        }
    }
}

pub(super) fn elements(shape: &[f64]) -> f64 {
    shape.iter().product()
}

fn parse_json(text: Option<&str>) -> Value {
    serde_json::from_str(text.unwrap_or_default()).unwrap_or_default()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn texts(list: &Value) -> Vec<String> {
    items(list).map(|text| text.as_str().unwrap_or_default().to_owned()).collect()
}

fn sizes(list: &Value) -> Option<Vec<f64>> {
    list.as_array()?.iter().map(|size| Some(size.as_u64()? as f64)).collect()
}
