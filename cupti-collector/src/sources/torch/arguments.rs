//! The types and the scalar arguments of the operators whose FLOPs depend on them.

use super::abi::{self, ArgumentLayout, Value};
use crate::events::host::InputTag;

/// Strides, paddings and masks have at most three entries.
const LONGEST_LIST: usize = 3;

/// Products, convolutions and attention.
#[inline]
pub(super) fn are_wanted(operator: &[u8]) -> bool {
    let Some(name) = operator.strip_prefix(b"aten::") else { return false };
    let name = name.strip_prefix(b"_").unwrap_or(name);
    name.ends_with(b"mm") || name.starts_with(b"convolution") || name.starts_with(b"scaled_dot_product_")
}

/// Writes each argument as its tag, its position, a count and so many numbers. Returns how much of `dims` that took.
/// What does not fit, or is of another type, is left out.
///
/// # Safety
/// The layout must have been confirmed, and the values must be the live inputs of an operator.
pub(super) unsafe fn read_arguments(values: &[Value], layout: &ArgumentLayout, dims: &mut [i32]) -> usize {
    let mut used = 0;
    for (position, value) in values.iter().enumerate() {
        let mut numbers = [0; LONGEST_LIST];
        // SAFETY: the caller's promise.
        let Some((tag, count)) = (unsafe { read_value(value, layout, &mut numbers) }) else { continue };
        let Some(slots) = dims.get_mut(used..used + 3 + count) else { break };
        slots[..3].copy_from_slice(&[tag as i32, position as i32, count as i32]);
        slots[3..].copy_from_slice(&numbers[..count]);
        used += slots.len();
    }
    used
}

/// # Safety
/// As for [`read_arguments`].
unsafe fn read_value(
    value: &Value,
    layout: &ArgumentLayout,
    numbers: &mut [i32; LONGEST_LIST],
) -> Option<(InputTag, usize)> {
    if value.tag == abi::TENSOR_TAG {
        // SAFETY: a value that is tagged as a tensor points to a `TensorImpl`, in which the self-test found the type.
        numbers[0] = unsafe { ((value.payload + layout.dtype) as *const u16).read() }.into();
        return Some((InputTag::Dtype, 1));
    }
    if value.tag != layout.list_tag {
        numbers[0] = scalar(value, layout)?;
        return Some((if value.tag == layout.bool_tag { InputTag::Boolean } else { InputTag::Integer }, 1));
    }
    // SAFETY: a value that is tagged as a list points to a `ListImpl`, in which the self-test found a vector of values.
    let items = unsafe {
        let [begin, end] = ((value.payload + layout.list_items) as *const [usize; 2]).read();
        let count = end.checked_sub(begin)? / size_of::<Value>();
        if !(1..=LONGEST_LIST).contains(&count) {
            return None;
        }
        std::slice::from_raw_parts(begin as *const Value, count)
    };
    for (number, item) in numbers.iter_mut().zip(items) {
        *number = scalar(item, layout)?;
    }
    Some((if items[0].tag == layout.bool_tag { InputTag::Booleans } else { InputTag::Integers }, items.len()))
}

/// A symbolic integer has another tag, and so is never evaluated.
fn scalar(value: &Value, layout: &ArgumentLayout) -> Option<i32> {
    if value.tag == layout.bool_tag {
        // Only the first byte of the payload is set.
        return Some(i32::from(value.payload as u8 != 0));
    }
    (value.tag == layout.int_tag).then(|| i32::try_from(value.payload as i64).ok())?
}
