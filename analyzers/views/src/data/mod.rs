//! The JSON that the page reads, as plain data. Nothing here knows how it is worked out.
//!
//! The page's `types.d.ts` is generated from these types. After changing one, run `UPDATE_EXPECT=1 cargo test -p
//! marey-views typescript`.

mod flow;
mod overview;
mod step;
#[cfg(test)]
mod typescript;
mod units;

pub(crate) use flow::{FlowNode, Lane, Leaf, Leaves};
pub(crate) use overview::{
    AverageStep, Flame, FlameNode, Grid, Heat, HeatCell, HeatRow, InnerOperator, Overview, StackSource, StepPoint,
    Strategy, Table, TableColumn,
};
pub(crate) use step::{
    Band, Cell, CellPlace, Envelope, FlopRate, Gap, GapCause, Ghost, Highlight, HostBar, LaneName, Leg, MemoryLevel,
    Message, Path, Row, StackBar, Step,
};
pub(crate) use units::{BandIndex, CellIndex, LeafIndex, RowIndex, TextIndex, Ticks, shortened};
