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

pub(crate) use flow::{FlowNode, Lane, Leaves};
pub(crate) use overview::{
    Grid, Heat, HeatCell, HeatRow, Overview, RankTimeByKind, StepPoint, Strategy, Table, TableColumn, TimeByKind,
};
pub(crate) use step::{
    Band, Cell, CellPlace, Envelope, FlopRate, Ghost, HostBar, LaneName, Leg, MemoryLevel, Message, Path, Row, Step,
};
pub(crate) use units::{BandIndex, CellIndex, LeafIndex, RowIndex, TextIndex, Ticks, shortened};
