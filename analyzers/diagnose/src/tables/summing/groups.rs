//! Sums the facts of one recording by their labels.

use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;

use super::keys::{Key, Label};
use crate::tables::input::{Input, Labels};

/// The figures of each combination of labels that has been met so far.
pub(crate) struct Groups<'a, F> {
    input: &'a Input<'a>,
    by: &'a [Key],
    indices: FxHashMap<Vec<Label<&'a str>>, GroupIndex>,
    figures: Vec<F>,
    /// The labels that were last looked up. This is kept so that a look-up allocates nothing.
    sought: Vec<Label<&'a str>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct GroupIndex(usize);

pub(crate) struct Row<F> {
    /// One for each key.
    pub labels: Vec<Label<String>>,
    pub figures: F,
}

impl<'a, F: Default> Groups<'a, F> {
    pub(crate) fn new(input: &'a Input<'a>, by: &'a [Key]) -> Self {
        Self { input, by, indices: FxHashMap::default(), figures: Vec::new(), sought: Vec::new() }
    }

    /// The figures to which a fact with these labels adds. `None` if the fact's step is not selected.
    pub(crate) fn figures_for(&mut self, labels: &Labels<'a>) -> Option<&mut F> {
        let index = self.index_for(labels)?;
        Some(&mut self[index])
    }

    /// Like [`Self::figures_for`], for a table that must know which facts share a row.
    pub(crate) fn index_for(&mut self, labels: &Labels<'a>) -> Option<GroupIndex> {
        if !self.input.selects(labels.step) {
            return None;
        }
        self.sought.clear();
        self.sought.extend(self.by.iter().map(|&key| label(self.input, labels, key)));
        if let Some(&index) = self.indices.get(&self.sought) {
            return Some(index);
        }
        let index = GroupIndex(self.figures.len());
        self.indices.insert(self.sought.clone(), index);
        self.figures.push(F::default());
        Some(index)
    }

    /// In no particular order.
    pub(crate) fn into_rows(mut self) -> Vec<Row<F>> {
        let mut rows = Vec::with_capacity(self.figures.len());
        for (labels, index) in self.indices {
            let labels = labels.into_iter().map(Label::into_owned).collect();
            rows.push(Row { labels, figures: std::mem::take(&mut self.figures[index.0]) });
        }
        rows
    }
}

impl<F> Index<GroupIndex> for Groups<'_, F> {
    type Output = F;

    fn index(&self, index: GroupIndex) -> &F {
        &self.figures[index.0]
    }
}

impl<F> IndexMut<GroupIndex> for Groups<'_, F> {
    fn index_mut(&mut self, index: GroupIndex) -> &mut F {
        &mut self.figures[index.0]
    }
}

#[inline]
fn label<'a>(input: &Input, labels: &Labels<'a>, key: Key) -> Label<&'a str> {
    let number = |number: Option<i64>| number.map_or(Label::Null, Label::Number);
    let text = |text: Option<&'a str>| text.map_or(Label::Null, Label::Text);
    match key {
        Key::Rank => Label::Number(input.process.rank.into()),
        Key::Step => number(input.step_number(labels.step)),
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
        Key::File => text(labels.file),
        Key::Line => number(labels.line.map(i64::from)),
        Key::Stack => Label::List(labels.stack.clone()),
        Key::Kernels => Label::List(labels.kernels.clone()),
    }
}
