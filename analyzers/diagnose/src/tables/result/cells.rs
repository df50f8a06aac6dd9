//! Columns, and the values in them.

use marey_format::internal::Nanos;
use serde::Serialize;

#[derive(Clone, Copy, Debug)]
pub struct Column {
    /// The key in JSON.
    pub name: &'static str,
    pub unit: Unit,
    /// The heading in a terminal. `None` if a terminal has no room for the column.
    pub(crate) title: Option<&'static str>,
}

impl Column {
    pub(crate) const fn new(name: &'static str, unit: Unit, title: &'static str) -> Self {
        Self { name, unit, title: Some(title) }
    }

    /// A column that the text leaves out.
    pub(crate) const fn untitled(name: &'static str, unit: Unit) -> Self {
        Self { name, unit, title: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Id,
    Count,
    Time,
    /// Nanoseconds on the rank's own clock.
    Moment,
    Bytes,
    Real,
    Share,
    ByteRate,
    FlopRate,
    Text,
    List,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Value {
    Null,
    Integer(i64),
    Real(f64),
    Text(String),
    List(Vec<String>),
}

/// Like `vec!`, for items of any types that convert to [`Value`].
macro_rules! values {
    ($($value:expr),* $(,)?) => { vec![$(Value::from($value)),*] };
}
pub(crate) use values;

impl Value {
    pub fn integer(&self) -> Option<i64> {
        match *self {
            Self::Integer(number) => Some(number),
            _ => None,
        }
    }
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Self::Integer(number)
    }
}

impl From<usize> for Value {
    fn from(count: usize) -> Self {
        Self::Integer(count as i64)
    }
}

impl From<Nanos> for Value {
    fn from(length: Nanos) -> Self {
        Self::Integer(length.0)
    }
}

impl From<f64> for Value {
    fn from(number: f64) -> Self {
        Self::Real(number)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl<T: Into<Self>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, T::into)
    }
}
