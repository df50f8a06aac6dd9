//! A table as JSON, with an object for each row.

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use super::cells::{Unit, Value};
use super::finished::SummaryTable;

impl Serialize for SummaryTable {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let rows: Vec<RowObject> = self.rows.iter().map(|values| RowObject { table: self, values }).collect();
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("table", self.name)?;
        map.serialize_entry("origin_ns", &self.origin.map(|origin| origin.to_string()))?;
        map.serialize_entry("rows", &rows)?;
        map.serialize_entry("rows_left_out", &self.rows_left_out)?;
        map.serialize_entry("warnings", &self.warnings.texts())?;
        map.serialize_entry("warning_details", &self.warnings.details())?;
        map.end()
    }
}

struct RowObject<'a> {
    table: &'a SummaryTable,
    values: &'a [Value],
}

impl Serialize for RowObject<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(self.values.len()))?;
        for (column, value) in self.table.columns.iter().zip(self.values) {
            match (column.unit, value) {
                (Unit::Moment, &Value::Integer(moment)) => {
                    map.serialize_entry(column.name, &self.table.since_origin(moment))?
                }
                _ => map.serialize_entry(column.name, value)?,
            }
        }
        map.end()
    }
}
