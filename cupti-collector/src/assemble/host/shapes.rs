//! An operator's inputs as text, worked out once for each distinct list.

use std::sync::Arc;

use marey_format::internal::NameId;
use marey_format::stored::MISSING_SHAPES;
use rustc_hash::FxHashMap;

use crate::assemble::output::Output;
use crate::events::host::InputTag;

/// Bounds memory when a job's shapes never repeat. Past it, operators keep their count of elements.
const MAX_SHAPES: usize = 100_000;

#[derive(Default)]
pub(crate) struct Shapes {
    known: FxHashMap<Arc<[i32]>, Inputs>,
    /// An operator often has the inputs of the one that it has called.
    latest: Option<(Arc<[i32]>, Inputs)>,
}

#[derive(Clone, Copy)]
pub(crate) struct Inputs {
    pub shapes: Option<NameId>,
    pub args: Option<NameId>,
    pub elements: i64,
}

impl Shapes {
    /// `dims` holds each tensor's rank and then its sizes, and after all tensors any tagged arguments.
    #[inline]
    pub(crate) fn describe(&mut self, dims: &[i32], output: &mut Output) -> Inputs {
        if let Some((latest, inputs)) = &self.latest
            && latest.iter().eq(dims)
        {
            return *inputs;
        }
        if let Some((known, &inputs)) = self.known.get_key_value(dims) {
            self.latest = Some((known.clone(), inputs));
            return inputs;
        }
        self.describe_new(dims, output)
    }

    #[cold]
    fn describe_new(&mut self, dims: &[i32], output: &mut Output) -> Inputs {
        let (tensors, tagged) = sizes_of_tensors(dims);
        let count = |sizes: &&[i32]| sizes.iter().map(|&size| i64::from(size)).fold(1, i64::saturating_mul);
        let elements = tensors.iter().map(count).fold(0, i64::saturating_add);
        if self.known.len() >= MAX_SHAPES {
            output.lose(MISSING_SHAPES, 1);
            return Inputs { shapes: None, args: None, elements };
        }
        let names = &mut output.tables.names;
        let shapes = Some(names.intern(&format!("{tensors:?}").replace(' ', "")));
        let args = (!tagged.is_empty()).then(|| names.intern(&arguments_as_json(tagged)));
        let inputs = Inputs { shapes, args, elements };
        self.known.insert(dims.into(), inputs);
        inputs
    }
}

/// And the numbers that follow them.
fn sizes_of_tensors(mut dims: &[i32]) -> (Vec<&[i32]>, &[i32]) {
    let mut tensors = Vec::new();
    while let Some((&rank, after_rank)) = dims.split_first()
        && let Some((sizes, rest)) = after_rank.split_at_checked(rank as usize)
    {
        tensors.push(sizes);
        dims = rest;
    }
    (tensors, dims)
}

/// With torch.profiler's keys and spelling, so that one reader serves recordings and imports.
fn arguments_as_json(mut tagged: &[i32]) -> String {
    let mut types = Vec::new();
    let mut values = Vec::new();
    while let [tag, position, count, after_count @ ..] = tagged
        && let Some((numbers, rest)) = after_count.split_at_checked(*count as usize)
    {
        tagged = rest;
        let position = *position as usize;
        types.resize(position + 1, "");
        values.resize(position + 1, String::new());
        let truth = |&number: &i32| if number == 0 { "False" } else { "True" };
        match (InputTag::from_number(*tag), numbers) {
            (Some(InputTag::Dtype), &[dtype]) => types[position] = dtype_name(dtype),
            (Some(InputTag::Integer), [number]) => values[position] = number.to_string(),
            (Some(InputTag::Boolean), [number]) => values[position] = truth(number).to_owned(),
            (Some(InputTag::Integers), _) => values[position] = format!("{numbers:?}"),
            (Some(InputTag::Booleans), _) => {
                values[position] = format!("[{}]", numbers.iter().map(truth).collect::<Vec<_>>().join(", "));
            }
            _ => {}
        }
    }
    serde_json::json!({"Input type": types, "Concrete Inputs": values}).to_string()
}

/// By the numbers of `c10::ScalarType`.
fn dtype_name(dtype: i32) -> &'static str {
    match dtype {
        1 => "signed char",
        3 => "int",
        4 => "long int",
        5 => "c10::Half",
        6 => "float",
        7 => "double",
        11 => "bool",
        15 => "c10::BFloat16",
        23 => "c10::Float8_e5m2",
        24 => "c10::Float8_e4m3fn",
        _ => "",
    }
}
