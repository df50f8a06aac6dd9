//! The floating-point rate that matrix products, convolutions and attention achieve, and their place on the roofline.

use marey_format::internal::Nanos;
use marey_graph::counted_operators;

use crate::look::{Precisions, ratings_of};
use crate::tables::input::{Input, Labels, operator_time, span_labels, uses_a_gpu};
use crate::tables::result::{Column, Unit, Value, values};
use crate::tables::roofline::Roofline;
use crate::tables::summing::{Figures, Groups, Key, Row, Spec, Throughput};

pub(super) const SPEC: Spec = Spec {
    name: "flops",
    keys: &[Key::Start, Key::Name, Key::Kind, Key::Shapes, Key::Dtype, Key::Module, Key::Annotation],
    default_keys: &[Key::Name, Key::Shapes],
    needed_keys: &[],
    weight: Some("total_ns"),
    needs: "PyTorch's operators for matrix products, convolutions or attention",
    build: |request| request.sum(measure),
};

#[derive(Default)]
struct Flops {
    count: i64,
    /// `None` if no call's time is known.
    total: Option<Nanos>,
    flops: f64,
    /// How many calls have no count of FLOPs.
    unknown_count: i64,
    /// Of the calls that have both a count and a time.
    throughput: Throughput,
    roofline: Roofline,
}

fn measure(input: &Input, by: &[Key]) -> Vec<Row<Flops>> {
    input.note_if_light("`light` steps have no operators, so they are left out");
    let is_on_cpu = !uses_a_gpu(input);
    let mut groups = Groups::<Flops>::new(input, by);
    let operators = counted_operators(input.tables, input.tree());
    let precisions = Precisions::read(input.tables, input.tree(), &operators, input.kernels.iter_enumerated());
    let gpu = gpu_in_use(input);
    for operator in &operators {
        let labels =
            Labels { kind: Some(operator.kind()), dtype: operator.dtype(), ..span_labels(input, operator.span) };
        let Some(figures) = groups.figures_for(&labels) else { continue };
        if is_on_cpu {
            input.note(
                "with no device work in the trace, rates are over host time; they are wrong if a GPU went untraced",
            );
        }
        let time = operator_time(&input.tree()[operator.span], !is_on_cpu);
        figures.count += 1;
        figures.add_time(time);
        if let (Some(gpu), Some(time), Some(precision)) = (&gpu, time, precisions.of(operator)) {
            figures.roofline.merge(Roofline::of(operator, time, precision, gpu).unwrap_or_default());
        }
        match operator.flops {
            Some(flops) => {
                figures.flops += flops;
                figures.throughput.merge(Throughput { amount: flops, time: time.unwrap_or_default() });
            }
            None => {
                figures.unknown_count += 1;
                input.note("FLOPs are null where the trace lacks an operator's shapes, or arguments such as a stride");
            }
        }
    }
    groups.into_rows()
}

/// The ratings of the device that ran the first kernel.
fn gpu_in_use(input: &Input) -> Option<marey_gpus::Gpu> {
    let index = input.tables.kernels.device.get(input.kernels.first()?.row)?;
    ratings_of(input.process.devices.iter().find(|device| device.index == index)?)
}

impl Flops {
    fn add_time(&mut self, time: Option<Nanos>) {
        if let Some(time) = time {
            *self.total.get_or_insert_default() += time;
        }
    }
}

impl Figures for Flops {
    const COLUMNS: &[Column] = &[
        Column::new("count", Unit::Count, "count"),
        Column::new("total_ns", Unit::Time, "time"),
        Column::untitled("flops", Unit::Real),
        Column::new("flops_per_second", Unit::FlopRate, "rate"),
        Column::untitled("unknown_count", Unit::Count),
        Column::new("roof_share", Unit::Share, "of roof"),
        Column::untitled("bound", Unit::Text),
        Column::untitled("flops_per_byte", Unit::Real),
        Column::untitled("peak_flops_per_second", Unit::FlopRate),
        Column::untitled("peak_bytes_per_second", Unit::ByteRate),
    ];

    fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.add_time(other.total);
        self.flops += other.flops;
        self.unknown_count += other.unknown_count;
        self.throughput.merge(other.throughput);
        self.roofline.merge(other.roofline);
    }

    fn values(self) -> Vec<Value> {
        let flops = if self.unknown_count == 0 { Some(self.flops) } else { None };
        values![
            self.count,
            self.total,
            flops,
            self.throughput.per_second(),
            self.unknown_count,
            self.roofline.reached(),
            self.roofline.bound(),
            self.roofline.flops_per_byte(),
            self.roofline.peak_flops_per_second(),
            self.roofline.peak_bytes_per_second()
        ]
    }
}
