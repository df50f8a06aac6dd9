//! The machinery that turns one declaration of a table into its row type, its columns and its Arrow schema.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::{ArrayRef, Int32Array, RecordBatch};
use arrow_schema::{DataType, Field, Schema, SchemaRef};

use crate::base::version::{FORMAT_VERSION, VERSION_KEY};
use crate::tables::cell::{Cell, Stored};
use crate::tables::column::Column;
use crate::tables::names::{NameId, Names};

#[derive(Debug)]
pub struct ColumnSpec {
    pub name: &'static str,
    pub type_name: &'static str,
    pub required: bool,
    pub meaning: &'static str,
    data_type: fn() -> DataType,
}

impl ColumnSpec {
    pub(crate) const fn holding<C: Cell>(name: &'static str, meaning: &'static str) -> Self {
        Self { name, type_name: C::Stored::TYPE_NAME, required: C::REQUIRED, meaning, data_type: C::Stored::data_type }
    }
}

#[derive(Debug)]
pub struct TableSpec {
    pub name: &'static str,
    pub meaning: &'static str,
    pub columns: &'static [ColumnSpec],
}

impl TableSpec {
    /// The columns that every table starts with. They are the same in all rows of a process, so memory omits them.
    pub const OWNER: &[ColumnSpec] = &[
        ColumnSpec::holding::<i32>("rank", "Global rank"),
        ColumnSpec::holding::<NameId>("process", "Name of the process that wrote the row"),
    ];

    pub fn schema(&self) -> SchemaRef {
        let field = |column: &ColumnSpec| Field::new(column.name, (column.data_type)(), !column.required);
        let fields: Vec<_> = Self::OWNER.iter().chain(self.columns).map(field).collect();
        let metadata = HashMap::from([(VERSION_KEY.to_owned(), FORMAT_VERSION.to_string())]);
        Arc::new(Schema::new_with_metadata(fields, metadata))
    }
}

/// One process's rows of one table, as columns.
pub trait Table: Default {
    type Row: Copy;
    const SPEC: &TableSpec;

    fn len(&self) -> usize;
    fn row(&self, row: usize) -> Self::Row;
    fn push(&mut self, row: Self::Row);
    fn truncate(&mut self, rows: usize);
    /// Keeps these rows, in this order.
    fn reorder(&mut self, order: &[usize]);
    /// Lets the columns that `sample` fills grow to so many rows without being moved.
    fn make_room_for(&mut self, sample: &Self, rows: usize);
    /// Appends these rows of another table, in this order, and moves them to this table's pool of names.
    fn append_rows(&mut self, other: &Self, rows: &[usize], rename: &mut impl FnMut(NameId) -> NameId);
    /// Moves the table to another pool of names.
    fn rename(&mut self, rename: &mut impl FnMut(NameId) -> NameId);
    fn step_column(&mut self) -> &mut Column<Option<i64>>;
    fn arrays(&self, names: &Names) -> Vec<ArrayRef>;
    fn append_columns(&mut self, batch: &RecordBatch, names: &mut Names) -> Result<(), String>;
    fn lacks_required(&self, row: usize) -> bool;

    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn rows(&self) -> impl DoubleEndedIterator<Item = Self::Row> + ExactSizeIterator {
        (0..self.len()).map(|row| self.row(row))
    }

    fn retain(&mut self, mut keep: impl FnMut(&Self::Row) -> bool) {
        self.reorder(&(0..self.len()).filter(|&row| keep(&self.row(row))).collect::<Vec<_>>());
    }

    /// Appends a whole batch or none of it. Returns how many rows were left out for a null in a required column.
    fn append(&mut self, batch: &RecordBatch, names: &mut Names) -> Result<usize, String> {
        let first = self.len();
        self.append_columns(batch, names).inspect_err(|_| self.truncate(first))?;
        let added = first..self.len();
        if !added.clone().any(|row| self.lacks_required(row)) {
            return Ok(0);
        }
        let whole: Vec<_> = added.filter(|&row| !self.lacks_required(row)).map(|row| self.row(row)).collect();
        self.truncate(first);
        for &row in &whole {
            self.push(row);
        }
        Ok(batch.num_rows() - whole.len())
    }

    fn to_batch(&self, rank: i32, process: &str, names: &Names) -> RecordBatch {
        let process = arrow_array::DictionaryArray::new(
            Int32Array::from_value(0, self.len()),
            Arc::new(arrow_array::StringArray::from(vec![process])),
        );
        let mut arrays: Vec<ArrayRef> = vec![Arc::new(Int32Array::from_value(rank, self.len())), Arc::new(process)];
        arrays.extend(self.arrays(names));
        RecordBatch::try_new(Self::SPEC.schema(), arrays).expect("the arrays and the schema come from one declaration")
    }
}

/// Something to do with each table in turn.
pub(crate) trait TableVisitor {
    fn visit<T: Table>(&mut self, table: &mut T, names: &mut Names);
}

macro_rules! tables {
    ($(
        #[doc = $meaning:literal]
        $name:ident: $table:ident of $row:ident { $(#[doc = $doc:literal] $column:ident: $type:ty,)* }
    )*) => {
        $(
            #[doc = $meaning]
            #[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
            pub struct $row { $(#[doc = $doc] pub $column: $type,)* }

            impl crate::tables::packed::Packed for $row {
                #[inline(always)]
                fn pack<T>(&self, take: impl FnOnce(&[u8]) -> T) -> T {
                    const { assert!($table::SPEC.columns.len() <= u32::BITS as usize) };
                    let mut packer = crate::tables::packed::Packer::new();
                    $(packer.put(self.$column);)*
                    take(packer.finish())
                }
                #[inline(always)]
                fn unpack(bytes: &[u8]) -> Option<Self> {
                    let mut unpacker = crate::tables::packed::Unpacker::new(bytes)?;
                    Some(Self { $($column: unpacker.take()?,)* })
                }
            }

            #[derive(Clone, Debug, Default)]
            pub struct $table { $(pub $column: Column<$type>,)* }

            impl Table for $table {
                type Row = $row;
                const SPEC: &TableSpec = &TableSpec {
                    name: stringify!($name),
                    meaning: $meaning.trim_ascii(),
                    columns: &[$(ColumnSpec::holding::<$type>(stringify!($column), $doc.trim_ascii()),)*],
                };

                fn len(&self) -> usize {
                    self.step.iter().len()
                }
                #[inline]
                fn row(&self, row: usize) -> $row {
                    $row { $($column: self.$column.get(row),)* }
                }
                #[inline(always)]
                fn push(&mut self, row: $row) {
                    $(self.$column.push(row.$column);)*
                }
                fn truncate(&mut self, rows: usize) {
                    $(self.$column.truncate(rows);)*
                }
                fn reorder(&mut self, order: &[usize]) {
                    $(self.$column.reorder(order);)*
                }
                fn make_room_for(&mut self, sample: &Self, rows: usize) {
                    $(self.$column.make_room_for(&sample.$column, rows);)*
                }
                fn append_rows(&mut self, other: &Self, rows: &[usize], rename: &mut impl FnMut(NameId) -> NameId) {
                    $(self.$column.append_rows(&other.$column, rows, rename);)*
                }
                fn rename(&mut self, rename: &mut impl FnMut(NameId) -> NameId) {
                    $(self.$column.rename(rename);)*
                }
                fn step_column(&mut self) -> &mut Column<Option<i64>> {
                    &mut self.step
                }
                fn arrays(&self, names: &Names) -> Vec<ArrayRef> {
                    let mut nulls = crate::tables::null_columns::NullColumns::new(self.len());
                    vec![$(self.$column.to_array(names, &mut nulls),)*]
                }
                fn append_columns(&mut self, batch: &RecordBatch, names: &mut Names) -> Result<(), String> {
                    $(self.$column.append(stringify!($column), batch, names)?;)*
                    Ok(())
                }
                fn lacks_required(&self, row: usize) -> bool {
                    $(self.$column.lacks_required(row))||*
                }
            }
        )*

        /// Finds a table by its type.
        pub trait AmongTables: Table {
            /// It comes with the names that all of a process's tables share.
            fn among(tables: &mut Tables) -> (&mut Self, &mut Names);
        }

        $(impl AmongTables for $table {
            fn among(tables: &mut Tables) -> (&mut Self, &mut Names) {
                (&mut tables.$name, &mut tables.names)
            }
        })*

        pub const TABLES: &[&TableSpec] = &[$($table::SPEC,)*];

        /// All tables of one process, and the names that they share.
        #[derive(Clone, Debug, Default)]
        pub struct Tables {
            pub names: Names,
            $(pub $name: $table,)*
        }

        impl Tables {
            pub fn row_count(&self) -> usize {
                0 $(+ self.$name.len())*
            }

            pub(crate) fn rows_in(&self, table: &str) -> usize {
                match table {
                    $(stringify!($name) => self.$name.len(),)*
                    _ => 0,
                }
            }

            /// A copy of `steps` and these tables, with the rows of these steps and those outside any. `None` is all.
            pub(crate) fn select(&self, tables: Option<&[&str]>, steps: Option<&std::ops::Range<i64>>) -> Self {
                let is_kept = |step: Option<i64>| step.zip(steps).is_none_or(|(step, steps)| steps.contains(&step));
                let mut copy = Self { names: self.names.clone(), ..Self::default() };
                $(
                    let name = stringify!($name);
                    if name == "steps" || tables.is_none_or(|tables| tables.contains(&name)) {
                        let rows = (0..self.$name.len()).filter(|&row| is_kept(self.$name.step.get(row)));
                        copy.$name.append_rows(&self.$name, &rows.collect::<Vec<_>>(), &mut |name| name);
                    }
                )*
                copy
            }

            /// Empties the tables and keeps the names.
            pub fn clear(&mut self) {
                $(self.$name.truncate(0);)*
            }

            pub fn has_rows(&self, table: &str) -> bool {
                self.rows_in(table) > 0
            }

            /// The rows of the table of this name, as they are stored.
            pub fn batch(&self, table: &str, rank: i32, process: &str) -> Option<RecordBatch> {
                match table {
                    $(stringify!($name) => Some(self.$name.to_batch(rank, process, &self.names)),)*
                    _ => None,
                }
            }

            pub(crate) fn visit(&mut self, visitor: &mut impl TableVisitor) {
                $(visitor.visit(&mut self.$name, &mut self.names);)*
            }
        }
    };
}
pub(crate) use tables;
