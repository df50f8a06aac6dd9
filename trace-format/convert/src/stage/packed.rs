//! For `#[serde(with)]`: the commonest rows as one piece of bytes, which is several times as fast as field by field.

use marey_format::internal::Packed;
use serde::{Deserialize, Deserializer, Serializer, de};

#[inline]
pub(super) fn serialize<R: Packed, S: Serializer>(row: &R, serializer: S) -> Result<S::Ok, S::Error> {
    row.pack(|bytes| serializer.serialize_bytes(bytes))
}

#[inline]
pub(super) fn deserialize<'de, R: Packed, D: Deserializer<'de>>(deserializer: D) -> Result<R, D::Error> {
    R::unpack(<&[u8]>::deserialize(deserializer)?).ok_or_else(|| de::Error::custom("a row is cut short"))
}
