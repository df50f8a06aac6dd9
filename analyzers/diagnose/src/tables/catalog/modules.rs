//! The time of each module, forwards and backwards, with that of the modules inside it.

use marey_format::internal::{Nanos, words};

use crate::tables::input::{Input, Labels};
use crate::tables::result::{Column, Unit, Value, values};
use crate::tables::summing::{Figures, Groups, Key, Row, Spec};

pub(super) const SPEC: Spec = Spec {
    name: "modules",
    keys: &[Key::Module],
    default_keys: &[Key::Module],
    needed_keys: &[Key::Module],
    // The rows overlap, so they have no shares.
    weight: None,
    needs: "modules, which `full` steps have, and profiles that were made with_stack=True",
    build: |request| {
        let mut table = request.sum(measure)?;
        table.sort_by("host_ns")?;
        Ok(table)
    },
};

/// The `self_` figures leave out the modules inside.
#[derive(Default)]
struct Modules {
    host: Nanos,
    self_host: Nanos,
    device: Nanos,
    self_device: Nanos,
}

fn measure(input: &Input, by: &[Key]) -> Vec<Row<Modules>> {
    input.note_if_light("`light` steps have no modules, so they are left out");
    let tree = input.tree();
    let spans = &input.tables.spans;
    let mut groups = Groups::<Modules>::new(input, by);
    for (index, span) in tree.nodes.iter_enumerated() {
        let module = tree.outwards(index).find_map(|outer| spans.module.get(tree[outer].row));
        let Some(path) = input.text(module) else { continue };
        // A kernel counts both for its launch and for the operator around that.
        let device = if input.span_kind(index) == words::API { Nanos(0) } else { span.self_device_time };
        for module in paths_from_the_root(path) {
            let labels = Labels { step: spans.step.get(span.row), module: Some(module), ..Labels::default() };
            let Some(figures) = groups.figures_for(&labels) else { continue };
            figures.host += span.self_time;
            figures.device += device;
            if module == path {
                figures.self_host += span.self_time;
                figures.self_device += device;
            }
        }
    }
    groups.into_rows()
}

/// `model`, `model.layers` and `model.layers.3` for the last of these.
fn paths_from_the_root(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('.').map(|(dot, _)| &path[..dot]).chain([path])
}

impl Figures for Modules {
    const COLUMNS: &[Column] = &[
        Column::new("host_ns", Unit::Time, "host"),
        Column::new("self_host_ns", Unit::Time, "self"),
        Column::new("device_ns", Unit::Time, "device"),
        Column::new("self_device_ns", Unit::Time, "self"),
    ];

    fn merge(&mut self, other: Self) {
        self.host += other.host;
        self.self_host += other.self_host;
        self.device += other.device;
        self.self_device += other.self_device;
    }

    fn values(self) -> Vec<Value> {
        values![self.host, self.self_host, self.device, self.self_device]
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::words;
    use marey_sketch::script;

    use crate::testing::table;

    #[test]
    fn a_module_includes_its_children() {
        let job = script::record(1, |job| {
            job.span(words::MODULE, "net", |job| {
                job.run(1.0);
                for layer in ["net.layers.0", "net.layers.1"] {
                    job.span(words::MODULE, layer, |job| job.operator("aten::mm", "gemm", 3.0));
                }
            });
            job.sync();
        });
        expect![[r#"
              module          host    self  device    self
              net           1.0 ms  1.0 ms  6.0 ms       0
              net.layers     20 us       0  6.0 ms       0
              net.layers.0   10 us   10 us  3.0 ms  3.0 ms
              net.layers.1   10 us   10 us  3.0 ms  3.0 ms
        "#]]
        .assert_eq(&table("modules", job));
    }
}
