//! The main thread's time in each step, divided by what it was doing.

use marey_format::internal::{Nanos, Table, words};
use marey_graph::{AUTOGRAD_NODE, extent};

use crate::tables::input::{Claims, Input, Labels, claim_pauses, host_periods, waits_for_device};
use crate::tables::result::{Column, Unit, Value, values};
use crate::tables::summing::{Figures, Groups, Key, Row, Spec};

pub(super) const SPEC: Spec = Spec {
    name: "host",
    keys: &[Key::Kind],
    default_keys: &[Key::Rank, Key::Kind],
    needed_keys: &[],
    weight: Some("total_ns"),
    needs: "steps or host spans",
    build: |request| request.sum(measure),
};

// The kinds, besides the pauses, which are named as their spans are.
pub(crate) const SYNCHRONIZATION: &str = "synchronization";
pub(crate) const OPERATORS: &str = "operators";
pub(crate) const COMMUNICATION: &str = "communication";
pub(crate) const OTHER: &str = "other";

#[derive(Default)]
pub(crate) struct HostTime {
    pub total: Nanos,
}

pub(crate) fn measure(input: &Input, by: &[Key]) -> Vec<Row<HostTime>> {
    input.note_if_light("`light` steps have no operators, so their time counts as `other` or `communication`");
    let claims = activities(input);
    let mut groups = Groups::<HostTime>::new(input, by);
    for period in host_periods(input) {
        for part in claims.divide(&period.time, OTHER) {
            let labels = Labels { step: period.step, kind: Some(part.kind), ..Labels::default() };
            if let Some(figures) = groups.figures_for(&labels) {
                figures.total += part.length;
            }
        }
    }
    groups.into_rows()
}

fn activities(input: &Input) -> Claims {
    let main = input.main_thread();
    let mut claims = Claims::default();
    claim_pauses(input, &mut claims);
    claims.add(SYNCHRONIZATION, waits_for_device(input));

    // Only ATen's operators come before collectives. Others, such as `wait_tensor` and autograd's nodes, may be asleep
    // for a collective.
    claims
        .add(OPERATORS, input.span_times(words::OPERATOR, |thread, name| thread == main && name.starts_with("aten::")));
    let collectives_on_host = input.tables.collectives.rows().filter(|row| row.device.is_none());
    claims.add(COMMUNICATION, collectives_on_host.filter_map(|row| extent(row.start_ns?, row.duration_ns)));
    let is_training = |thread, name: &str| thread == main || name.starts_with(AUTOGRAD_NODE);
    claims.add(OPERATORS, input.span_times(words::OPERATOR, is_training));
    claims
}

impl Figures for HostTime {
    const COLUMNS: &[Column] = &[Column::new("total_ns", Unit::Time, "time")];

    fn merge(&mut self, other: Self) {
        self.total += other.total;
    }

    fn values(self) -> Vec<Value> {
        values![self.total]
    }
}
