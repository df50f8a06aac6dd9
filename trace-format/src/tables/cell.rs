//! How one value is held in memory, and how a column of them crosses to and from Arrow.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::downcast_integer_array;
use arrow_array::types::{Int32Type, Int64Type};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, DictionaryArray, PrimitiveArray, StringArray};
use arrow_buffer::{ArrowNativeType, BooleanBuffer, NullBuffer};
use arrow_schema::DataType;
use rustc_hash::FxHashMap;

use crate::base::time::{Nanos, RankTime};
use crate::tables::names::{NameId, Names};

/// A value as stored. Null is one reserved value, so that a nullable column is a plain vector.
pub trait Stored: Copy + PartialEq + std::fmt::Debug {
    const NULL: Self;
    const TYPE_NAME: &str;
    fn data_type() -> DataType;
    /// In the low bytes.
    fn to_bits(self) -> u64;
    fn from_bits(bits: u64) -> Self;
    fn to_array(values: &[Self], names: &Names) -> ArrayRef;
    fn rename(&mut self, _: &mut impl FnMut(NameId) -> NameId) {}
    /// Appends an array that any tool may have written. False if its type cannot be read as this one.
    fn extend(values: &mut Vec<Self>, array: &dyn Array, names: &mut Names) -> bool;
}

/// The type of a field of a row.
pub trait Cell: Copy {
    type Stored: Stored;
    const REQUIRED: bool;
    fn store(self) -> Self::Stored;
    fn load(stored: Self::Stored) -> Self;
}

macro_rules! cell {
    ($type:ty, $stored:ty, $store:expr, $load:expr) => {
        impl Cell for $type {
            type Stored = $stored;
            const REQUIRED: bool = true;
            #[inline]
            fn store(self) -> $stored {
                $store(self)
            }
            #[inline]
            fn load(stored: $stored) -> Self {
                $load(stored)
            }
        }
    };
}
cell!(i32, i32, std::convert::identity, std::convert::identity);
cell!(i64, i64, std::convert::identity, std::convert::identity);
cell!(NameId, NameId, std::convert::identity, std::convert::identity);
cell!(Nanos, i64, |value: Nanos| value.0, Nanos);
cell!(RankTime, i64, |value: RankTime| value.0, RankTime);

impl<C: Cell> Cell for Option<C> {
    type Stored = C::Stored;
    const REQUIRED: bool = false;
    #[inline]
    fn store(self) -> C::Stored {
        self.map_or(Stored::NULL, C::store)
    }
    #[inline]
    fn load(stored: C::Stored) -> Self {
        (stored != Stored::NULL).then(|| C::load(stored))
    }
}

fn nulls<S: Stored>(values: &[S]) -> Option<NullBuffer> {
    // Unlike `any`, this has no early exit, and so is vectorised.
    let has_null = values.iter().fold(false, |has_null, &value| has_null | (value == S::NULL));
    has_null.then(|| BooleanBuffer::collect_bool(values.len(), |row| values[row] != S::NULL).into())
}

/// The array's values are the last ones.
fn mark_nulls<S: Stored>(values: &mut [S], array: &dyn Array) {
    let first = values.len() - array.len();
    if let Some(nulls) = array.nulls() {
        (!nulls.inner()).set_indices().for_each(|row| values[first + row] = S::NULL);
    }
}

macro_rules! stored_integer {
    ($type:ty, $arrow:ty, $name:literal) => {
        impl Stored for $type {
            const NULL: Self = <$type>::MIN;
            const TYPE_NAME: &str = $name;

            fn data_type() -> DataType {
                <$arrow>::DATA_TYPE
            }

            #[inline]
            fn to_bits(self) -> u64 {
                self as u64
            }

            #[inline]
            fn from_bits(bits: u64) -> Self {
                bits as Self
            }

            fn to_array(values: &[Self], _: &Names) -> ArrayRef {
                Arc::new(PrimitiveArray::<$arrow>::new(values.to_vec().into(), nulls(values)))
            }

            fn extend(values: &mut Vec<Self>, array: &dyn Array, _: &mut Names) -> bool {
                if let Some(same) = array.as_primitive_opt::<$arrow>() {
                    values.extend_from_slice(same.values());
                    mark_nulls(values, array);
                    return true;
                }
                let fit = |value: Option<i64>| value.and_then(|value| value.try_into().ok()).unwrap_or(Self::NULL);
                downcast_integer_array!(
                    array => values.extend(array.iter().map(|value| fit(value.and_then(|value| value.to_i64())))),
                    // pandas turns an integer column with nulls into floats. Past 2^53 they have lost digits.
                    DataType::Float64 => {
                        let floats = array.as_primitive::<arrow_array::types::Float64Type>();
                        let present = |value: Option<f64>| value.filter(|value| !value.is_nan());
                        if floats.iter().filter_map(present).any(|v| v.fract() != 0.0 || v.abs() > 2f64.powi(53)) {
                            return false;
                        }
                        values.extend(floats.iter().map(|value| fit(present(value).map(|value| value as i64))));
                    },
                    _ => return false
                );
                true
            }
        }
    };
}
stored_integer!(i32, Int32Type, "int32");
stored_integer!(i64, Int64Type, "int64");

impl Stored for NameId {
    const NULL: Self = NameId(u32::MAX);
    const TYPE_NAME: &str = "string";

    fn data_type() -> DataType {
        DataType::Dictionary(Box::new(DataType::Int32), Box::new(DataType::Utf8))
    }

    #[inline]
    fn to_bits(self) -> u64 {
        self.0.into()
    }

    #[inline]
    fn from_bits(bits: u64) -> Self {
        Self(bits as u32)
    }

    fn to_array(values: &[Self], names: &Names) -> ArrayRef {
        let (mut used, mut key_of) = (Vec::new(), FxHashMap::default());
        let mut previous = (Self::NULL, 0);
        let keys = values.iter().map(|&id| {
            if id != previous.0 && id != Self::NULL {
                let key = key_of.entry(id).or_insert_with(|| {
                    used.push(&names[id]);
                    used.len() as i32 - 1
                });
                previous = (id, *key);
            }
            previous.1
        });
        let keys = PrimitiveArray::<Int32Type>::new(keys.collect(), nulls(values));
        Arc::new(DictionaryArray::new(keys, Arc::new(StringArray::from(used))))
    }

    #[inline]
    fn rename(&mut self, rename: &mut impl FnMut(NameId) -> NameId) {
        if *self != Self::NULL {
            *self = rename(*self);
        }
    }

    fn extend(values: &mut Vec<Self>, array: &dyn Array, names: &mut Names) -> bool {
        if let Some(dictionary) = array.as_any_dictionary_opt() {
            let mut ids = Vec::new();
            if !Self::extend(&mut ids, dictionary.values(), names) {
                return false;
            }
            let id = |key: Option<usize>| key.and_then(|key| ids.get(key).copied()).unwrap_or(Self::NULL);
            let keys = dictionary.keys();
            downcast_integer_array!(
                keys => values.extend(keys.values().iter().map(|key| id(key.to_usize()))),
                _ => return false
            );
            mark_nulls(values, keys);
            return true;
        }
        let mut intern = |text: Option<&str>| text.map_or(Self::NULL, |text| names.intern(text));
        match array.data_type() {
            DataType::Utf8 => values.extend(array.as_string::<i32>().iter().map(intern)),
            DataType::LargeUtf8 => values.extend(array.as_string::<i64>().iter().map(intern)),
            DataType::Utf8View => values.extend(array.as_string_view().iter().map(intern)),
            DataType::Binary => {
                let texts = array.as_binary::<i32>().iter();
                values.extend(texts.map(|bytes| intern(bytes.map(String::from_utf8_lossy).as_deref())));
            }
            _ => return false,
        }
        true
    }
}
