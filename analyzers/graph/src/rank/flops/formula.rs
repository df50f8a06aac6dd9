//! The formula for each operator's floating-point operations.

use super::inputs::{Inputs, elements};

const MATMUL: &str = "matmul";
const CONVOLUTION: &str = "convolution";
const ATTENTION: &str = "attention";

/// The numbers are positions among an operator's arguments. Tensors come first in all of these operators, so a
/// recording, which lists only tensors, has them in the same places as an import.
#[derive(Clone, Copy)]
pub(super) enum Formula {
    Product {
        left: usize,
    },
    Convolution,
    ConvolutionBackward,
    /// The backward pass before PyTorch 1.11.
    CudnnBackward,
    Attention {
        query: usize,
        is_causal: usize,
    },
    /// The operator is of this kind, and its inputs do not say how much work it is.
    Unknown(&'static str),
}

impl Formula {
    pub(super) fn for_operator(name: &str) -> Option<Self> {
        if name.starts_with("flash_attn::") || name.starts_with("flash_attn_3::") {
            return Some(Self::Unknown(ATTENTION));
        }
        let name = name.strip_prefix("aten::")?;
        if let Some(backend) = name.strip_prefix("_scaled_dot_product_") {
            return Self::for_attention(backend);
        }
        Some(match name.trim_end_matches('_') {
            "mm" | "bmm" | "mv" | "dot" | "_int_mm" | "_scaled_mm" => Self::Product { left: 0 },
            "addmm" | "baddbmm" | "addbmm" | "addmv" | "_addmm_activation" => Self::Product { left: 1 },
            "_grouped_mm" | "_scaled_grouped_mm" => Self::Unknown(MATMUL),
            "convolution" | "_convolution" => Self::Convolution,
            "convolution_backward" => Self::ConvolutionBackward,
            "cudnn_convolution_backward" => Self::CudnnBackward,
            "cudnn_convolution_transpose_backward" | "miopen_convolution_backward" => Self::Unknown(CONVOLUTION),
            "_flash_attention_forward" | "_flash_attention_backward" => Self::Unknown(ATTENTION),
            "_efficient_attention_forward" | "_efficient_attention_backward" => Self::Unknown(ATTENTION),
            _ => return None,
        })
    }

    fn for_attention(backend: &str) -> Option<Self> {
        Some(match backend {
            "flash_attention" | "flash_attention_for_cpu" => Self::Attention { query: 0, is_causal: 4 },
            "efficient_attention" | "cudnn_attention" => Self::Attention { query: 0, is_causal: 6 },
            "flash_attention_for_cpu_backward" => Self::Attention { query: 1, is_causal: 7 },
            "flash_attention_backward" | "efficient_attention_backward" => Self::Attention { query: 1, is_causal: 11 },
            "cudnn_attention_backward" => Self::Attention { query: 1, is_causal: 14 },
            // These are made of products, which count for themselves.
            "attention_math" | "attention" => return None,
            _ => Self::Unknown(ATTENTION),
        })
    }

    pub(super) fn kind(self) -> &'static str {
        match self {
            Self::Product { .. } => MATMUL,
            Self::Convolution | Self::ConvolutionBackward | Self::CudnnBackward => CONVOLUTION,
            Self::Attention { .. } => ATTENTION,
            Self::Unknown(kind) => kind,
        }
    }

    pub(super) fn dtype(self, inputs: &Inputs) -> Option<&str> {
        inputs.dtype(if let Self::Product { left } = self { left } else { 0 })
    }

    /// `inside` names the operators that this one called.
    pub(super) fn flops<'a>(self, inputs: &Inputs, inside: impl Iterator<Item = &'a str>) -> Option<f64> {
        let flops = match self {
            Self::Product { left } => product(inputs.shape(left)?, inputs.shape(left + 1)?)?,
            Self::Convolution => convolution(inputs)?,
            Self::ConvolutionBackward => convolution_backward(inputs)?,
            Self::CudnnBackward => cudnn_backward(inputs, inside)?,
            Self::Attention { query, is_causal } => attention(inputs, query, inputs.flag(is_causal)?)?,
            Self::Unknown(_) => return None,
        };
        flops.is_finite().then_some(flops)
    }

    /// The share of the operations that are the model's own.
    pub(super) fn model_share(self, inputs: &Inputs) -> f64 {
        let Self::Attention { query: query @ 1.., .. } = self else { return 1.0 };
        let width = |position| inputs.shape(position).and_then(<[_]>::last).copied().unwrap_or(1.0);
        let forward = width(query) + width(query + 2);
        2.0 * forward / (2.0 * forward + width(query))
    }

    /// How many elements the operator reads and writes at least.
    pub(super) fn elements_moved(self, inputs: &Inputs, flops: Option<f64>) -> Option<f64> {
        let written = match self {
            Self::Product { left } => flops? / 2.0 / inputs.shape(left)?.last()?,
            _ => elements(inputs.shape(0)?),
        };
        let moved = inputs.elements() + written;
        moved.is_finite().then_some(moved)
    }
}

fn product(left: &[f64], right: &[f64]) -> Option<f64> {
    let (inner, columns) = match *right {
        [inner] => (inner, 1.0),
        [.., inner, columns] => (inner, columns),
        [] => return None,
    };
    (left.last() == Some(&inner)).then(|| 2.0 * elements(left) * columns)
}

/// Each element of `swept` meets one filter. That is the output, or a transposed convolution's input.
fn sweep(swept: &[f64], weight: &[f64]) -> Option<f64> {
    let fits = swept.len() == weight.len() && swept.get(1) == weight.first();
    fits.then(|| 2.0 * elements(swept) * elements(&weight[1..]))
}

/// The arguments are `input, weight, bias, stride, padding, dilation, transposed`.
fn convolution(inputs: &Inputs) -> Option<f64> {
    let input = inputs.shape(0)?;
    let weight = inputs.shape(1)?;
    if inputs.flag(6)? {
        return sweep(input, weight);
    }
    let mut output = vec![input[0], weight[0]];
    for (axis, (size, filter)) in input.iter().zip(weight).skip(2).enumerate() {
        let stride = inputs.setting(3, axis)?;
        let padding = inputs.setting(4, axis)?;
        let dilation = inputs.setting(5, axis)?;
        let room = size + 2.0 * padding - dilation * (filter - 1.0) - 1.0;
        if room < 0.0 {
            return None;
        }
        output.push((room / stride).floor() + 1.0);
    }
    sweep(&output, weight)
}

/// The first arguments are `grad_output, input, weight`. The mask says which gradients are wanted.
fn convolution_backward(inputs: &Inputs) -> Option<f64> {
    const TRANSPOSED: usize = 7;
    const OUTPUT_MASK: usize = 10;
    let mask = inputs.value(OUTPUT_MASK)?;
    let passes = u8::from(mask[0].as_bool()?) + u8::from(mask[1].as_bool()?);
    let swept = inputs.shape(if inputs.flag(TRANSPOSED)? { 1 } else { 0 })?;
    Some(f64::from(passes) * sweep(swept, inputs.shape(2)?)?)
}

/// It calls one operator for each gradient that is wanted.
fn cudnn_backward<'a>(inputs: &Inputs, inside: impl Iterator<Item = &'a str>) -> Option<f64> {
    let passes = inside.filter(|name| name.starts_with("aten::cudnn_convolution_backward_")).count();
    if !(1..=2).contains(&passes) {
        return None;
    }
    Some(passes as f64 * sweep(inputs.shape(1)?, inputs.shape(2)?)?)
}

fn attention(inputs: &Inputs, query: usize, is_causal: bool) -> Option<f64> {
    let &[batch, heads, queries, width] = inputs.shape(query)? else { return None };
    let &[_, _, keys, value_width] = inputs.shape(query + 2)? else { return None };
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
