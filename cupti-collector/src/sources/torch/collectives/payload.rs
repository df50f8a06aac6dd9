//! Reading a collective's arguments.

use crate::sources::torch::abi::{TENSOR_TAG, Value};

/// Byte offsets that the self-test confirmed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    /// Where a `TensorImpl` holds the number of its type. The count of its elements comes just before.
    pub dtype: usize,
    pub list_tag: u32,
    /// Where a `ListImpl` holds the begin and the end of its values.
    pub list_items: usize,
    /// Where an `ivalue::Object` holds the begin of its slots. The first slot of a group's points to the
    /// `ProcessGroup`.
    pub object_slots: usize,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Payload {
    /// Negative if it is not known.
    pub bytes: i64,
    /// Of the first tensor.
    pub dtype: &'static str,
}

impl Layout {
    /// # Safety
    /// The value must be a live process group.
    pub(super) unsafe fn group_address(&self, group: &Value) -> usize {
        // SAFETY: the caller's promise.
        unsafe { ((group.payload + self.object_slots) as *const *const Value).read().read().payload }
    }

    /// Of a tensor, or of nested lists of them.
    ///
    /// # Safety
    /// The value must be live.
    pub(super) unsafe fn measure(&self, value: &Value) -> Payload {
        if value.tag == TENSOR_TAG {
            let place = value.payload + self.dtype;
            // SAFETY: a value that is tagged as a tensor points to a `TensorImpl`.
            let (elements, dtype) = unsafe { (((place - 8) as *const i64).read(), (place as *const u16).read()) };
            return element_type(dtype).map_or(Payload { bytes: -1, dtype: "" }, |(dtype, width)| Payload {
                bytes: elements.saturating_mul(width),
                dtype,
            });
        }
        let mut total = Payload::default();
        if value.tag != self.list_tag {
            return total;
        }
        // SAFETY: a value that is tagged as a list points to a `ListImpl`, whose values are live with it.
        unsafe {
            let [mut item, end] = ((value.payload + self.list_items) as *const [*const Value; 2]).read();
            while item < end {
                let Payload { bytes, dtype } = self.measure(&*item);
                total.bytes = if bytes < 0 || total.bytes < 0 { -1 } else { total.bytes.saturating_add(bytes) };
                total.dtype = if total.dtype.is_empty() { dtype } else { total.dtype };
                item = item.add(1);
            }
        }
        total
    }
}

/// PyTorch's name and the width, by the numbers of `c10::ScalarType`, which saved models depend on.
fn element_type(dtype: u16) -> Option<(&'static str, i64)> {
    Some(match dtype {
        0 => ("uint8", 1),
        1 => ("int8", 1),
        2 => ("int16", 2),
        3 => ("int32", 4),
        4 => ("int64", 8),
        5 => ("float16", 2),
        6 => ("float32", 4),
        7 => ("float64", 8),
        8 => ("complex32", 4),
        9 => ("complex64", 8),
        10 => ("complex128", 16),
        11 => ("bool", 1),
        15 => ("bfloat16", 2),
        23 => ("float8_e5m2", 1),
        24 => ("float8_e4m3fn", 1),
        25 => ("float8_e5m2fnuz", 1),
        26 => ("float8_e4m3fnuz", 1),
        27 => ("uint16", 2),
        28 => ("uint32", 4),
        29 => ("uint64", 8),
        44 => ("float8_e8m0fnu", 1),
        45 => ("float4_e2m1fn_x2", 1),
        _ => return None,
    })
}
