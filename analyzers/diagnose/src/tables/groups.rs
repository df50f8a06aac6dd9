//! Summing facts by their labels.

use marey_format::internal::{Nanos, RankTime};
use rustc_hash::FxHashMap;

use super::output::{Column, Unit, Value};
use super::view::View;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
}

impl Key {
    pub(super) fn column(self) -> Column {
        let plain = |name, unit| Column::new(name, unit, name);
        match self {
            Self::Rank => plain("rank", Unit::Id),
            Self::Step => plain("step", Unit::Id),
            Self::Start => Column::new("start_ns", Unit::Moment, "start"),
            Self::Device => plain("device", Unit::Id),
            Self::Stream => plain("stream", Unit::Id),
            Self::Thread => plain("thread", Unit::Id),
            Self::Size => Column::new("size_bytes", Unit::Bytes, "size"),
            Self::Name => plain("name", Unit::Text),
            Self::Kind => plain("kind", Unit::Text),
            Self::Cause => plain("cause", Unit::Text),
            Self::Op => plain("op", Unit::Text),
            Self::Group => Column::new("group_name", Unit::Text, "group"),
            Self::Operator => plain("operator", Unit::Text),
            Self::Shapes => plain("shapes", Unit::Text),
            Self::Dtype => plain("dtype", Unit::Text),
            Self::Module => plain("module", Unit::Text),
            Self::Annotation => plain("annotation", Unit::Text),
            Self::Kernels => plain("kernels", Unit::List),
        }
    }

    pub(super) fn word(self) -> &'static str {
        self.column().title
    }

    /// Rank, step and start come first, and divide a table into sections. The other keys keep the caller's order.
    pub(super) fn place(self) -> usize {
        (self as usize).min(Self::Device as usize)
    }

    pub(super) fn makes_sections(self) -> bool {
        matches!(self, Self::Rank | Self::Step | Self::Start)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Label<T> {
    Number(i64),
    Text(T),
    List(Vec<T>),
    Null,
}

/// All that is known of where one fact belongs.
#[derive(Clone, Default)]
pub(super) struct Labels<'a> {
    pub step: Option<i64>,
    pub start: Option<RankTime>,
    pub device: Option<i32>,
    pub stream: Option<i64>,
    pub thread: Option<i64>,
    pub size: Option<i64>,
    pub name: Option<&'a str>,
    /// Also a cause, and a collective's operation.
    pub kind: Option<&'a str>,
    pub group: Option<&'a str>,
    pub operator: Option<&'a str>,
    pub shapes: Option<&'a str>,
    pub dtype: Option<&'a str>,
    pub module: Option<&'a str>,
    pub annotation: Option<&'a str>,
    pub kernels: Vec<&'a str>,
}

/// The figures of one row, while they are being summed.
pub(crate) trait Measure: Default + Send {
    const COLUMNS: &[Column];
    /// The column by which rows are ordered, largest first. Its share follows it.
    const WEIGHT: Option<usize>;
    fn merge(&mut self, other: Self);
    fn values(self) -> Vec<Value>;
}

pub(crate) type Rows<M> = Vec<(Vec<Label<String>>, M)>;

pub(super) struct Groups<'a, M> {
    view: &'a View<'a>,
    by: &'a [Key],
    indices: FxHashMap<Vec<Label<&'a str>>, usize>,
    sought: Vec<Label<&'a str>>,
    pub measures: Vec<M>,
}

impl<'a, M: Default> Groups<'a, M> {
    pub(super) fn new(view: &'a View<'a>, by: &'a [Key]) -> Self {
        Self { view, by, indices: FxHashMap::default(), sought: Vec::new(), measures: Vec::new() }
    }

    /// `None` if the fact's step is not selected.
    pub(super) fn at(&mut self, labels: &Labels<'a>) -> Option<&mut M> {
        self.index(labels).map(|index| &mut self.measures[index])
    }

    pub(super) fn index(&mut self, labels: &Labels<'a>) -> Option<usize> {
        let step = self.view.step(labels.step);
        if !self.view.selects(step) {
            return None;
        }
        let number = |number: Option<i64>| number.map_or(Label::Null, Label::Number);
        let text = |text: Option<&'a str>| text.map_or(Label::Null, Label::Text);
        self.sought.clear();
        self.sought.extend(self.by.iter().map(|key| match key {
            Key::Rank => Label::Number(self.view.process.rank.into()),
            Key::Step => number(step),
            Key::Start => number(labels.start.map(|start| start.0)),
            Key::Device => number(labels.device.map(i64::from)),
            Key::Stream => number(labels.stream),
            Key::Thread => number(labels.thread),
            Key::Size => number(labels.size),
            Key::Name => text(labels.name),
            Key::Kind | Key::Cause | Key::Op => text(labels.kind),
            Key::Group => text(labels.group),
            Key::Operator => text(labels.operator),
            Key::Shapes => text(labels.shapes),
            Key::Dtype => text(labels.dtype),
            Key::Module => text(labels.module),
            Key::Annotation => text(labels.annotation),
            Key::Kernels => Label::List(labels.kernels.clone()),
        }));
        self.indices.get(&self.sought).copied().or_else(|| {
            self.indices.insert(self.sought.clone(), self.measures.len());
            self.measures.push(M::default());
            Some(self.measures.len() - 1)
        })
    }

    pub(super) fn finish(mut self) -> Rows<M> {
        let own = |label: Label<&str>| match label {
            Label::Number(number) => Label::Number(number),
            Label::Text(text) => Label::Text(text.to_owned()),
            Label::List(texts) => Label::List(texts.into_iter().map(str::to_owned).collect()),
            Label::Null => Label::Null,
        };
        let row = |(labels, index): (Vec<_>, usize)| {
            (labels.into_iter().map(own).collect(), std::mem::take(&mut self.measures[index]))
        };
        self.indices.into_iter().map(row).collect()
    }
}

/// Values that are kept, so that their median is exact.
#[derive(Default)]
pub(crate) struct Sample<T = Nanos>(pub Vec<T>);

impl<T: Ord + Copy> Sample<T> {
    pub(super) fn merge(&mut self, mut other: Self) {
        self.0.append(&mut other.0);
    }

    pub(super) fn least(&self) -> Option<T> {
        self.0.iter().copied().min()
    }

    pub(super) fn median(&self) -> Option<T> {
        marey_graph::median(self.0.iter().copied())
    }

    pub(super) fn most(&self) -> Option<T> {
        self.0.iter().copied().max()
    }
}

impl Sample {
    pub(crate) fn total(&self) -> Nanos {
        self.0.iter().copied().sum()
    }
}

/// `None` if no time passed.
pub(super) fn per_second(amount: f64, time: Nanos) -> Option<f64> {
    (time.0 > 0).then(|| amount * 1e9 / time.0 as f64)
}
