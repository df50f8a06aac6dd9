//! A row's columns as named values, and back. Writing and reading share these lists, so they cannot drift apart.

use marey_format::internal::{
    Allocation, Collective, DeviceSample, Kernel, LiveBlock, NameId, Nanos, RankTime, Span, StackSample, Step,
    Synchronization, ThreadTime,
};

use crate::json::decimal::integer;

#[derive(Clone, Copy)]
pub(crate) enum Value {
    Integer(i64),
    Time(RankTime),
    Text(NameId),
}

/// Interns the text of a JSON value.
pub(crate) type Intern<'a> = dyn FnMut(&[u8]) -> NameId + 'a;

pub(crate) trait Row: Copy + Default {
    const TABLE: &str;
    /// All but those that an event has a field for: its start, duration, name and category.
    #[cfg(test)]
    const COLUMNS: &[&str];

    fn step(&self) -> Option<i64>;
    fn start(&self) -> Option<RankTime>;
    fn duration(&self) -> Option<Nanos>;
    /// Nulls are left out.
    fn each(&self, visit: impl FnMut(&'static str, Value));
    /// A column that it does not have, or a value of another type, changes nothing.
    fn set(&mut self, column: &[u8], json: &[u8], intern: &mut Intern);
}

macro_rules! rows {
    ($($table:ident: $row:ident { $($column:ident)* })*) => {$(
        impl Row for $row {
            const TABLE: &str = stringify!($table);
            #[cfg(test)]
            const COLUMNS: &[&str] = &[$(stringify!($column),)*];

            fn step(&self) -> Option<i64> {
                self.step
            }
            fn start(&self) -> Option<RankTime> {
                self.start_ns.into()
            }
            fn duration(&self) -> Option<Nanos> {
                self.duration_ns
            }
            fn each(&self, mut visit: impl FnMut(&'static str, Value)) {
                $(if let Some(value) = self.$column.value() {
                    visit(stringify!($column), value);
                })*
            }
            fn set(&mut self, column: &[u8], json: &[u8], intern: &mut Intern) {
                $(if column == stringify!($column).as_bytes() {
                    self.$column = Cell::parse(json, intern).unwrap_or(self.$column);
                })*
            }
        }
    )*};
}

rows! {
    steps: Step {
        step detail thread cpu_ns run_queue_ns memory_allocated_bytes memory_peak_bytes
        recompilation_ns compilation_ns checkpoint_ns evaluation_ns gc_ns data_loading_ns device_detail
        memory_reserved_bytes host_tensor_bytes resident_bytes worker_bytes host_used_bytes
    }
    spans: Span {
        step thread correlation module shapes input_elements sequence external_id event_index record_function_id
        python_id python_parent_id args
    }
    kernels: Kernel {
        step device stream correlation operator module bytes grid block registers shared_bytes graph_node busy_ns
        kernel_count external_id args launch_ns
    }
    collectives: Collective {
        step group_name sequence bytes peer launch_ns correlation thread launch_id dtype tag device stream algorithm
        protocol communicator source group_rank peer_group_rank args
    }
    syncs: Synchronization { step correlation device stream awaited_stream awaited_correlation }
    thread_times: ThreadTime { step thread cpu_ns run_queue_ns }
    device_samples: DeviceSample {
        step device sm_clock_mhz memory_clock_mhz throttle_reasons temperature_celsius power_milliwatts
    }
    allocations: Allocation { step thread device address bytes allocated_bytes reserved_bytes event_index stack }
    stack_samples: StackSample { step worker_pid stack gil_holder }
    live_blocks: LiveBlock { step device address bytes category module stack }
}

trait Cell: Sized {
    fn value(self) -> Option<Value>;
    fn parse(json: &[u8], intern: &mut Intern) -> Option<Self>;
}

macro_rules! number {
    ($type:ty, $value:expr, $parse:expr) => {
        impl Cell for $type {
            fn value(self) -> Option<Value> {
                Some($value(self))
            }
            fn parse(json: &[u8], _: &mut Intern) -> Option<Self> {
                integer(json).and_then($parse)
            }
        }
    };
}
number!(i64, Value::Integer, Some);
number!(i32, |number: i32| Value::Integer(number.into()), |number| i32::try_from(number).ok());
number!(Nanos, |length: Nanos| Value::Integer(length.0), |number| Some(Nanos(number)));
number!(RankTime, Value::Time, |number| Some(RankTime(number)));

impl Cell for NameId {
    fn value(self) -> Option<Value> {
        Some(Value::Text(self))
    }
    fn parse(json: &[u8], intern: &mut Intern) -> Option<Self> {
        (json != b"null").then(|| intern(json))
    }
}

impl<C: Cell> Cell for Option<C> {
    fn value(self) -> Option<Value> {
        self?.value()
    }
    fn parse(json: &[u8], intern: &mut Intern) -> Option<Self> {
        Some(C::parse(json, intern))
    }
}
