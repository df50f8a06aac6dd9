//! Looking for known values in PyTorch's objects, whose layout is not known yet.

use super::abi::Value;
use crate::base::own_memory::OwnMemory;

/// Where a `ListImpl` holds the begin and the end of its values, and those values.
pub(super) struct FoundPair {
    pub offset: usize,
    pub values: [Value; 2],
}

impl OwnMemory {
    pub(super) fn holds(&self, address: usize, words: &[usize]) -> bool {
        words.iter().enumerate().all(|(index, &expected)| self.word(address.wrapping_add(8 * index)) == Some(expected))
    }

    pub(super) fn value(&self, values: usize, index: usize) -> Option<Value> {
        let address = values.wrapping_add(index * size_of::<Value>());
        Some(Value { payload: self.word(address)?, tag: self.word(address.wrapping_add(8))? as u32 })
    }

    /// Searches a list that is known to have two values of one type, with these payloads.
    pub(super) fn find_pair(&self, list: Value, payloads: [usize; 2]) -> Option<FoundPair> {
        (0..48).step_by(8).find_map(|offset| {
            let begin = self.word(list.payload.wrapping_add(offset))?;
            let values = [self.value(begin, 0)?, self.value(begin, 1)?];
            let has_two = self.holds(list.payload + offset + 8, &[begin + 2 * size_of::<Value>()]);
            let is_found = has_two && values.map(|value| value.payload) == payloads && values[0].tag == values[1].tag;
            is_found.then_some(FoundPair { offset, values })
        })
    }

    /// Where a `TensorImpl` holds the number of its type, which follows the count of its elements. Both tensors have
    /// 105 elements; the first is a float32 and the second a float64.
    pub(super) fn find_dtype(&self, tensors: [usize; 2]) -> Option<usize> {
        const ELEMENTS: usize = 3 * 5 * 7;
        const FLOAT_AND_DOUBLE: [u16; 2] = [6, 7];
        (8..256).step_by(8).find(|offset| {
            let types = tensors.map(|tensor| self.word(tensor + offset).map(|word| word as u16));
            tensors.iter().all(|tensor| self.holds(tensor + offset - 8, &[ELEMENTS]))
                && types == FLOAT_AND_DOUBLE.map(Some)
        })
    }
}
