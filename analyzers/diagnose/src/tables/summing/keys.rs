//! The keys by which tables can be summed, and their values.

use crate::tables::result::{Column, Unit, Value};

/// Those that divide a table into sections come first, in the order of their columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Key {
    Rank,
    Step,
    Start,
    Device,
    Stream,
    Thread,
    Size,
    Name,
    Kind,
    Cause,
    Op,
    Group,
    Operator,
    Shapes,
    Dtype,
    Module,
    Annotation,
    Kernels,
    File,
    Line,
    Stack,
}

impl Key {
    /// As `--by` takes it.
    pub(super) fn word(self) -> &'static str {
        match self {
            Self::Rank => "rank",
            Self::Step => "step",
            Self::Start => "start",
            Self::Device => "device",
            Self::Stream => "stream",
            Self::Thread => "thread",
            Self::Size => "size",
            Self::Name => "name",
            Self::Kind => "kind",
            Self::Cause => "cause",
            Self::Op => "op",
            Self::Group => "group",
            Self::Operator => "operator",
            Self::Shapes => "shapes",
            Self::Dtype => "dtype",
            Self::Module => "module",
            Self::Annotation => "annotation",
            Self::Kernels => "kernels",
            Self::File => "file",
            Self::Line => "line",
            Self::Stack => "stack",
        }
    }

    pub(super) fn column(self) -> Column {
        let word = self.word();
        match self {
            Self::Rank | Self::Step | Self::Device | Self::Stream | Self::Thread | Self::Line => {
                Column::new(word, Unit::Id, word)
            }
            Self::Start => Column::new("start_ns", Unit::Moment, word),
            Self::Size => Column::new("size_bytes", Unit::Bytes, word),
            Self::Group => Column::new("group_name", Unit::Text, word),
            Self::Kernels | Self::Stack => Column::new(word, Unit::List, word),
            _ => Column::new(word, Unit::Text, word),
        }
    }

    pub(super) fn makes_sections(self) -> bool {
        matches!(self, Self::Rank | Self::Step | Self::Start)
    }
}

/// The value of one key. Rows are in the order of their labels, with nulls last.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Label<Text> {
    Number(i64),
    Text(Text),
    List(Vec<Text>),
    Null,
}

impl Label<&str> {
    pub(super) fn into_owned(self) -> Label<String> {
        match self {
            Self::Number(number) => Label::Number(number),
            Self::Text(text) => Label::Text(text.to_owned()),
            Self::List(texts) => Label::List(texts.into_iter().map(str::to_owned).collect()),
            Self::Null => Label::Null,
        }
    }
}

impl From<Label<String>> for Value {
    fn from(label: Label<String>) -> Self {
        match label {
            Label::Number(number) => Self::Integer(number),
            Label::Text(text) => Self::Text(text),
            Label::List(texts) => Self::List(texts),
            Label::Null => Self::Null,
        }
    }
}
