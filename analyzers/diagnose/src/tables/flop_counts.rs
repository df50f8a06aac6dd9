//! Floating-point operations from an operator's inputs. A multiplication and its addition are two.

use serde_json::Value;

/// What the inputs of a matrix product, a convolution or an attention say of its work.
#[derive(Clone, Debug)]
pub struct Arithmetic {
    pub flops: Option<f64>,
    /// Those that it reads and writes at least.
    pub elements: Option<f64>,
    pub dtype: Option<String>,
}

impl Arithmetic {
    pub fn is_done_by(operator: &str) -> bool {
        Formula::of(operator).is_some()
    }

    /// From a span's columns. `None` for any other operator.
    pub fn of(operator: &str, shapes: Option<&str>, args: Option<&str>) -> Option<Self> {
        let (formula, inputs) = (Formula::of(operator)?, Inputs::parse(shapes, args));
        let flops = formula.count(&inputs, std::iter::empty());
        let read: f64 = (0..inputs.shapes.len()).filter_map(|at| inputs.shape(at)).map(elements).sum();
        let written = match formula {
            Formula::Product(left) => {
                flops.zip(inputs.shape(left).and_then(<[_]>::last)).map(|(all, inner)| all / 2.0 / inner)
            }
            _ => inputs.shape(0).map(elements),
        };
        let elements = written.map(|written| read + written).filter(|count| count.is_finite());
        Some(Self { flops, elements, dtype: formula.dtype(&inputs).map(str::to_owned) })
    }
}

/// Positions count an operator's arguments. Tensors come first in all of these, so a recording, which lists only
/// tensors, has them in the same places as an import.
#[derive(Clone, Copy)]
pub(super) enum Formula {
    /// With the position of the left factor.
    Product(usize),
    Convolution,
    ConvolutionBackward,
    /// The backward pass before PyTorch 1.11.
    CudnnBackward,
    Attention {
        query: usize,
        is_causal: usize,
    },
    /// It is of this kind, and its inputs do not say how much work it is.
    Unknown(&'static str),
}

#[derive(Default)]
pub(super) struct Inputs {
    shapes: Vec<Option<Vec<f64>>>,
    types: Vec<String>,
    /// As Python would print them.
    values: Vec<String>,
}

impl Inputs {
    pub(super) fn parse(shapes: Option<&str>, args: Option<&str>) -> Self {
        let [shapes, args] =
            [shapes, args].map(|text| serde_json::from_str::<Value>(text.unwrap_or("")).unwrap_or_default());
        let texts = |key: &str| {
            args[key].as_array().into_iter().flatten().map(|text| text.as_str().unwrap_or("").to_owned()).collect()
        };
        let shapes = shapes.as_array().into_iter().flatten().map(sizes).collect();
        Self { shapes, types: texts("Input type"), values: texts("Concrete Inputs") }
    }

    fn shape(&self, at: usize) -> Option<&[f64]> {
        self.shapes.get(at)?.as_deref().filter(|shape| !shape.is_empty())
    }

    fn value(&self, at: usize) -> Option<Value> {
        serde_json::from_str(&self.values.get(at)?.to_ascii_lowercase()).ok()
    }
}

fn sizes(list: &Value) -> Option<Vec<f64>> {
    list.as_array()?.iter().map(|size| size.as_u64().map(|size| size as f64)).collect()
}

impl Formula {
    pub(super) fn of(name: &str) -> Option<Self> {
        if name.starts_with("flash_attn::") || name.starts_with("flash_attn_3::") {
            return Some(Self::Unknown("attention"));
        }
        let name = name.strip_prefix("aten::")?;
        if let Some(backend) = name.strip_prefix("_scaled_dot_product_") {
            let (query, is_causal) = match backend {
                "flash_attention" | "flash_attention_for_cpu" => (0, 4),
                "efficient_attention" | "cudnn_attention" => (0, 6),
                "flash_attention_for_cpu_backward" => (1, 7),
                "flash_attention_backward" | "efficient_attention_backward" => (1, 11),
                "cudnn_attention_backward" => (1, 14),
                // It is made of products, which count for themselves.
                "attention_math" | "attention" => return None,
                _ => return Some(Self::Unknown("attention")),
            };
            return Some(Self::Attention { query, is_causal });
        }
        Some(match name.trim_end_matches('_') {
            "mm" | "bmm" | "mv" | "dot" | "_int_mm" | "_scaled_mm" => Self::Product(0),
            "addmm" | "baddbmm" | "addbmm" | "addmv" | "_addmm_activation" => Self::Product(1),
            "_grouped_mm" | "_scaled_grouped_mm" => Self::Unknown("matmul"),
            "convolution" | "_convolution" => Self::Convolution,
            "convolution_backward" => Self::ConvolutionBackward,
            "cudnn_convolution_backward" => Self::CudnnBackward,
            "cudnn_convolution_transpose_backward" | "miopen_convolution_backward" => Self::Unknown("convolution"),
            "_flash_attention_forward" | "_flash_attention_backward" => Self::Unknown("attention"),
            "_efficient_attention_forward" | "_efficient_attention_backward" => Self::Unknown("attention"),
            _ => return None,
        })
    }

    pub(super) fn kind(self) -> &'static str {
        match self {
            Self::Product(_) => "matmul",
            Self::Convolution | Self::ConvolutionBackward | Self::CudnnBackward => "convolution",
            Self::Attention { .. } => "attention",
            Self::Unknown(kind) => kind,
        }
    }

    pub(super) fn dtype(self, inputs: &Inputs) -> Option<&str> {
        let at = if let Self::Product(left) = self { left } else { 0 };
        Some(inputs.types.get(at)?.trim_start_matches("c10::")).filter(|name| !name.is_empty())
    }

    /// `inside` names the operators that this one called.
    pub(super) fn count<'a>(self, inputs: &Inputs, inside: impl Iterator<Item = &'a str>) -> Option<f64> {
        let count = match self {
            Self::Product(left) => product(inputs.shape(left)?, inputs.shape(left + 1)?)?,
            Self::Convolution => convolution(inputs)?,
            Self::ConvolutionBackward => {
                let mask = inputs.value(10)?;
                let passes = u8::from(mask[0].as_bool()?) + u8::from(mask[1].as_bool()?);
                let swept = inputs.shape(usize::from(inputs.value(7)?.as_bool()?))?;
                f64::from(passes) * sweep(swept, inputs.shape(2)?)?
            }
            Self::CudnnBackward => {
                let passes = inside.filter(|name| name.starts_with("aten::cudnn_convolution_backward_")).count();
                (1..=2).contains(&passes).then_some(passes as f64)? * sweep(inputs.shape(1)?, inputs.shape(2)?)?
            }
            Self::Attention { query, is_causal } => attention(inputs, query, inputs.value(is_causal)?.as_bool()?)?,
            Self::Unknown(_) => return None,
        };
        Some(count).filter(|count| count.is_finite())
    }
}

fn elements(shape: &[f64]) -> f64 {
    shape.iter().product()
}

fn product(left: &[f64], right: &[f64]) -> Option<f64> {
    let (inner, columns) = match *right {
        [inner] => (inner, 1.0),
        [.., inner, columns] => (inner, columns),
        [] => return None,
    };
    (left.last() == Some(&inner)).then(|| 2.0 * elements(left) * columns)
}

/// Each element of `swept`, the output or a transposed convolution's input, meets one filter.
fn sweep(swept: &[f64], weight: &[f64]) -> Option<f64> {
    (swept.len() == weight.len() && swept.get(1) == weight.first())
        .then(|| 2.0 * elements(swept) * elements(&weight[1..]))
}

fn convolution(inputs: &Inputs) -> Option<f64> {
    let (input, weight) = (inputs.shape(0)?, inputs.shape(1)?);
    if inputs.value(6)?.as_bool()? {
        return sweep(input, weight);
    }
    // One number stands for all dimensions.
    let setting = |at: usize, axis: usize| match *sizes(&inputs.value(at)?)? {
        [all] => Some(all),
        ref each => each.get(axis).copied(),
    };
    let mut output = vec![input[0], weight[0]];
    for (axis, (size, filter)) in input.iter().zip(weight).skip(2).enumerate() {
        let (stride, padding, dilation) = (setting(3, axis)?, setting(4, axis)?, setting(5, axis)?);
        let room = size + 2.0 * padding - dilation * (filter - 1.0) - 1.0;
        output.push((room >= 0.0).then(|| (room / stride).floor() + 1.0)?);
    }
    sweep(&output, weight)
}

fn attention(inputs: &Inputs, query: usize, is_causal: bool) -> Option<f64> {
    let (&[batch, heads, queries, width], &[_, _, keys, value_width]) =
        (inputs.shape(query)?, inputs.shape(query + 2)?)
    else {
        return None;
    };
    let pairs = match is_causal {
        false => queries * keys,
        true if queries == keys => queries * (queries + 1.0) / 2.0,
        // Backends put the triangle in different corners.
        true => return None,
    };
    // The backward pass, whose first input is a gradient, computes the scores again and then four more products.
    let widths = if query == 0 { width + value_width } else { 3.0 * width + 2.0 * value_width };
    Some(2.0 * batch * heads * pairs * widths)
}
