//! The time of the training thread by Python function, or by whole stack.

use marey_format::internal::Nanos;
use marey_graph::{Frame, StackIndex, Stacks};
use rustc_hash::FxHashMap;

use crate::tables::input::{Input, Labels};
use crate::tables::result::{Column, Unit, Value, values};
use crate::tables::summing::{Figures, Groups, Key, Row, Spec};

pub(super) const SPEC: Spec = Spec {
    name: "functions",
    keys: &[Key::Name, Key::File, Key::Line, Key::Stack],
    default_keys: &[Key::Name, Key::File],
    needed_keys: &[],
    weight: Some("self_ns"),
    needs: "Python's stacks, which recordings have, and profiles that were made with_stack=True",
    build: |request| request.sum(measure),
};

#[derive(Default)]
struct Functions {
    /// While it was the innermost frame.
    own: Nanos,
    total: Nanos,
}

fn measure(input: &Input, by: &[Key]) -> Vec<Row<Functions>> {
    let stacks = Stacks::read(input.tables, input.main_thread());
    let mut times = FxHashMap::<(Option<i64>, StackIndex), Nanos>::default();
    for step in input.marks.steps.iter().filter(|step| input.selects(Some(step.number.0))) {
        for (stack, time) in stacks.within(step.time.clone()) {
            *times.entry((Some(step.number.0), stack)).or_default() += time;
        }
    }

    let mut groups = Groups::<Functions>::new(input, by);
    for ((step, stack), time) in times {
        let frames = stacks.frames(stack, &input.tables.names);
        let mut counted = Vec::new();
        for depth in 1..=frames.len() {
            let callers = if by.contains(&Key::Stack) { &frames[..depth] } else { &[] };
            let Some(group) = groups.index_for(&labels(step, frames[depth - 1], callers)) else { continue };
            // A function that calls itself is in the stack for that time only once.
            if !counted.contains(&group) {
                counted.push(group);
                groups[group].total += time;
            }
            if depth == frames.len() {
                groups[group].own += time;
            }
        }
    }
    groups.into_rows()
}

fn labels<'a>(step: Option<i64>, frame: Frame<'a>, stack: &[Frame<'a>]) -> Labels<'a> {
    Labels {
        step,
        name: Some(frame.name),
        file: frame.file,
        line: frame.line,
        stack: stack.iter().map(|frame| frame.name).collect(),
        ..Labels::default()
    }
}

impl Figures for Functions {
    const COLUMNS: &[Column] =
        &[Column::new("self_ns", Unit::Time, "self"), Column::new("total_ns", Unit::Time, "total")];

    fn merge(&mut self, other: Self) {
        self.own += other.own;
        self.total += other.total;
    }

    fn values(self) -> Vec<Value> {
        values![self.own, self.total]
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::words;
    use marey_sketch::script;

    use crate::testing::table;

    #[test]
    fn a_function_that_calls_itself_counts_once() {
        let job = script::record(2, |job| {
            job.span(words::PYTHON, "train.py(1): walk", |job| {
                job.run(1.0);
                job.span(words::PYTHON, "train.py(1): walk", |job| job.call(words::PYTHON, "data.py(7): decode", 4.0));
            });
        });
        expect![[r#"
              name    file        self  share   total
              decode  data.py   8.0 ms    80%  8.0 ms
              walk    train.py  2.0 ms    20%   10 ms
        "#]]
        .assert_eq(&table("functions", job));
    }
}
