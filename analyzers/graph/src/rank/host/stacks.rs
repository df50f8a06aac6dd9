//! Python's stack at each moment of the main thread: exactly where an import has every call, and else from samples.

use std::cmp::Reverse;
use std::ops::Range;

use marey_format::internal::{NameId, Names, Nanos, RankTime, Table, Tables, words};
use rustc_hash::FxHashMap;
use typed_index_collections::TiVec;

use crate::base::{index_types, intersection, length};
use crate::rank::extent::extent;

index_types! {
    /// One of a process's distinct stacks.
    pub struct StackIndex;
}

/// A Python function. In a sample the line is the one that was running, and in an import the function's first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub name: &'a str,
    /// `None` for a function that is written in C.
    pub file: Option<&'a str>,
    pub line: Option<u32>,
}

#[derive(Debug, Default)]
pub struct Stacks {
    nodes: TiVec<StackIndex, Node>,
    /// Disjoint, and in order.
    periods: Vec<Period>,
    /// In order. Empty if there are periods.
    samples: Vec<StackSample>,
    /// In order. The stacks of other threads, where one held the GIL.
    gil_holders: Vec<StackSample>,
}

/// The frames in `text`, one on each line, inside those of the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Node {
    caller: Option<StackIndex>,
    text: NameId,
}

#[derive(Debug)]
struct Period {
    time: Range<RankTime>,
    stack: StackIndex,
}

#[derive(Debug)]
pub struct StackSample {
    pub time: RankTime,
    pub stands_for: Nanos,
    pub stack: StackIndex,
}

impl Stacks {
    pub fn read(tables: &Tables, main_thread: Option<i64>) -> Self {
        let mut builder = Builder::default();
        builder.add_calls(tables, main_thread);
        if builder.stacks.periods.is_empty() {
            builder.add_samples(tables);
        }
        builder.stacks
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub(crate) fn are_sampled(&self) -> bool {
        !self.samples.is_empty()
    }

    /// The stacks during `time`, each with the time that it stands for.
    pub fn within(&self, time: Range<RankTime>) -> impl Iterator<Item = (StackIndex, Nanos)> {
        let Range { start, end } = time;
        let periods = &self.periods[self.periods.partition_point(|period| period.time.end <= start)..];
        let periods = periods.iter().take_while(move |period| period.time.start < end);
        let samples = samples_within(&self.samples, start..end).iter();
        let exact = periods.map(move |period| (period.stack, length(&intersection(&period.time, &(start..end)))));
        exact.chain(samples.map(|sample| (sample.stack, sample.stands_for)))
    }

    pub(crate) fn gil_holders_within(&self, time: Range<RankTime>) -> &[StackSample] {
        samples_within(&self.gil_holders, time)
    }

    /// Outermost first.
    pub fn frames<'a>(&self, stack: StackIndex, names: &'a Names) -> Vec<Frame<'a>> {
        let outwards = std::iter::successors(Some(stack), |&inner| self.nodes[inner].caller);
        let lines = outwards.flat_map(|stack| names[self.nodes[stack].text].lines().rev());
        let mut frames: Vec<_> = lines.map(Frame::parse).collect();
        frames.reverse();
        frames
    }
}

fn samples_within(samples: &[StackSample], time: Range<RankTime>) -> &[StackSample] {
    let later = &samples[samples.partition_point(|sample| sample.time < time.start)..];
    &later[..later.partition_point(|sample| sample.time < time.end)]
}

impl<'a> Frame<'a> {
    /// Reads marey's `load (data.py:12)`, or torch.profiler's `data.py(12): load`. Any other text is only a name.
    pub fn parse(text: &'a str) -> Self {
        let as_recorded = || {
            let (name, place) = text.strip_suffix(')')?.split_once(" (")?;
            let (file, line) = place.rsplit_once(':')?;
            Some(Self { name, file: Some(file), line: Some(line.parse().ok()?) })
        };
        let as_imported = || {
            let (place, name) = text.split_once("): ")?;
            let (file, line) = place.rsplit_once('(')?;
            Some(Self { name, file: Some(file), line: Some(line.parse().ok()?) })
        };
        as_recorded().or_else(as_imported).unwrap_or(Self { name: text, file: None, line: None })
    }
}

#[derive(Default)]
struct Builder {
    stacks: Stacks,
    known: FxHashMap<Node, StackIndex>,
    /// The calls that have begun and not ended, outermost first.
    open: Vec<Period>,
    /// The periods reach until here.
    covered_until: Option<RankTime>,
}

impl Builder {
    fn stack(&mut self, caller: Option<StackIndex>, text: NameId) -> StackIndex {
        let node = Node { caller, text };
        *self.known.entry(node).or_insert_with(|| self.stacks.nodes.push_and_get_key(node))
    }

    fn add_calls(&mut self, tables: &Tables, main_thread: Option<i64>) {
        let spans = &tables.spans;
        let mut calls = Vec::new();
        for row in 0..spans.len() {
            if spans.kind.get(row) == words::PYTHON
                && spans.thread.get(row) == main_thread
                && let Some(time) = extent(spans.start_ns.get(row), spans.duration_ns.get(row))
            {
                calls.push((time, spans.name.get(row)));
            }
        }
        calls.sort_by_key(|(time, _)| (time.start, Reverse(time.end)));
        for (time, name) in calls {
            self.advance_to(time.start);
            let stack = self.stack(self.open.last().map(|caller| caller.stack), name);
            self.open.push(Period { time, stack });
        }
        self.advance_to(RankTime(i64::MAX));
    }

    /// Gives the time until `now` to whichever call is innermost.
    fn advance_to(&mut self, now: RankTime) {
        while let Some(innermost) = self.open.last() {
            let start = self.covered_until.unwrap_or(innermost.time.start);
            let end = innermost.time.end.min(now);
            if start < end {
                self.stacks.periods.push(Period { time: start..end, stack: innermost.stack });
                self.covered_until = Some(end);
            }
            if innermost.time.end > now {
                break;
            }
            self.open.pop();
        }
        self.covered_until = Some(now);
    }

    /// While the thread waits for a loader's worker, it is the worker's stack that says what takes the time.
    fn add_samples(&mut self, tables: &Tables) {
        let mut rows: Vec<_> = tables.stack_samples.rows().collect();
        rows.sort_by_key(|row| (row.start_ns, row.worker_pid.is_none()));
        rows.dedup_by_key(|row| row.start_ns);
        for row in rows {
            let stack = self.stack(None, row.stack);
            let stands_for = row.duration_ns.unwrap_or_default().max(Nanos(0));
            self.stacks.samples.push(StackSample { time: row.start_ns, stands_for, stack });
            if let Some(holder) = row.gil_holder {
                let stack = self.stack(None, holder);
                self.stacks.gil_holders.push(StackSample { time: row.start_ns, stands_for, stack });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use marey_format::internal::Span;

    use super::*;

    #[test]
    fn each_moment_belongs_to_the_innermost_call() {
        let mut tables = Tables::default();
        for (name, start, end) in [("a.py(1): outer", 0, 100), ("a.py(7): inner", 20, 50), ("<built-in sum>", 30, 40)] {
            let name = tables.names.intern(name);
            let duration_ns = Some(Nanos(end - start));
            tables.spans.push(Span {
                kind: words::PYTHON,
                name,
                start_ns: RankTime(start),
                duration_ns,
                ..Span::default()
            });
        }
        let stacks = Stacks::read(&tables, None);
        let innermost = |stack| stacks.frames(stack, &tables.names).last().unwrap().name;
        let seen: Vec<_> =
            stacks.within(RankTime(10)..RankTime(60)).map(|(stack, time)| (innermost(stack), time.0)).collect();
        assert_eq!(seen, [("outer", 10), ("inner", 10), ("<built-in sum>", 10), ("inner", 10), ("outer", 10)]);
    }

    #[test]
    fn frames_are_read_in_both_spellings() {
        let expected = Frame { name: "load", file: Some("my (old) data.py"), line: Some(12) };
        assert_eq!(Frame::parse("load (my (old) data.py:12)"), expected);
        assert_eq!(Frame::parse("my (old) data.py(12): load"), expected);
    }
}
