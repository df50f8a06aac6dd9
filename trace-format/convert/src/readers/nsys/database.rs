//! A database that somebody else wrote. Only plain columns of plain tables are read, so nothing in it runs, and one
//! table at a time, so the work is linear in its size.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::path::Path;

use rusqlite::config::DbConfig;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OpenFlags, Statement};

use crate::base::progress::Progress;

/// Longer text is cut.
const MAX_TEXT_BYTES: usize = 64 << 10;
/// Pages that point to each other make a table endless, so reading ends after this many times the file's size.
const PASSES: u64 = 16;
const LEAST_ROW_BYTES: u64 = 8;
/// A table that is not one of these is run by a module.
const HARMLESS: [&str; 5] = ["CREATE TABLE", "CREATE INDEX", "CREATE UNIQUE INDEX", "CREATE VIEW", "CREATE TRIGGER"];

pub(super) struct Database<'a> {
    connection: Connection,
    tables: BTreeSet<String>,
    allowance: Cell<u64>,
    damaged: RefCell<BTreeSet<&'static str>>,
    progress: &'a Progress,
}

/// A column that the export lacks, or a value of another type, reads as null.
pub(super) struct Row<'a> {
    columns: &'a [&'static str],
    values: &'a [ValueRef<'a>],
}

impl<'a> Database<'a> {
    /// The error is a reason for skipping the file.
    pub(super) fn open(path: &Path, progress: &'a Progress) -> Result<Self, String> {
        let size = path.metadata().map_or(0, |file| file.len());
        let unreadable = |error| format!("its database cannot be read ({error}); export it again");
        let (connection, schema) = connect(path).map_err(unreadable)?;
        if !schema.iter().all(|(_, sql)| HARMLESS.iter().any(|start| sql.starts_with(start))) {
            return Err("it has a virtual table or a damaged schema, as no export does; export it again".to_owned());
        }
        let tables = schema.into_iter().filter(|(_, sql)| sql.starts_with(HARMLESS[0])).map(|(name, _)| name).collect();
        Ok(Self { connection, tables, allowance: Cell::new(PASSES * size), damaged: RefCell::default(), progress })
    }

    /// A table that is absent has no rows. One that is damaged ends at the damage.
    pub(super) fn scan(&self, table: &'static str, columns: &[&'static str], take: impl FnMut(&Row)) {
        if self.tables.contains(table) && self.try_scan(table, columns, take) != Ok(true) {
            self.note_damage(table);
        }
    }

    fn try_scan(&self, table: &str, columns: &[&'static str], mut take: impl FnMut(&Row)) -> rusqlite::Result<bool> {
        let stored = self.columns(table)?;
        let select = |&column: &&str| match stored.iter().any(|(name, _)| name == column) {
            true => format!("\"{column}\""),
            false => "null".to_owned(),
        };
        let selected = columns.iter().map(select).collect::<Vec<_>>().join(",");
        let mut statement = self.connection.prepare(&format!("select {selected} from {table} not indexed"))?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            let values = (0..columns.len()).map(|at| row.get_ref(at)).collect::<Result<Vec<_>, _>>()?;
            let bytes = values.iter().map(|&value| bytes_of(value).map_or(0, <[u8]>::len)).sum();
            if !self.spend(bytes) || self.progress.check().is_err() {
                return Ok(false);
            }
            take(&Row { columns, values: &values });
        }
        Ok(true)
    }

    /// A query for a row's `value` by its `id`, if that is the key which the table is stored by.
    pub(super) fn index(&self, table: &'static str) -> Option<Statement<'_>> {
        let columns = self.tables.contains(table).then(|| self.columns(table).ok())??;
        let is_keyed = columns.iter().all(|(name, is_key)| *is_key == (name == "id"));
        let has_both = ["id", "value"].iter().all(|wanted| columns.iter().any(|(name, _)| name == wanted));
        let query = format!("select value from {table} where rowid = ?1 and id = ?1");
        (is_keyed && has_both).then(|| self.connection.prepare(&query).ok())?
    }

    /// With whether each is an integer key. Generated columns, which are code, are not listed.
    fn columns(&self, table: &str) -> rusqlite::Result<Vec<(String, bool)>> {
        let mut statement = self.connection.prepare(&format!("pragma table_info({table})"))?;
        let describe = |row: &rusqlite::Row| {
            let is_key = row.get::<_, i64>(5)? > 0 && row.get::<_, String>(2)?.eq_ignore_ascii_case("integer");
            Ok((row.get(1)?, is_key))
        };
        statement.query_map([], describe)?.collect()
    }

    /// Counts a row that was read. False once too much has been.
    pub(super) fn spend(&self, bytes: usize) -> bool {
        self.allowance.set(self.allowance.get().saturating_sub(LEAST_ROW_BYTES + bytes as u64));
        self.allowance.get() > 0
    }

    pub(super) fn note_damage(&self, table: &'static str) {
        self.damaged.borrow_mut().insert(table);
    }

    /// Returns the tables that could not be read to their end.
    pub(super) fn close(self) -> Vec<&'static str> {
        self.damaged.into_inner().into_iter().collect()
    }
}

impl Row<'_> {
    #[inline]
    fn value(&self, column: &str) -> ValueRef<'_> {
        let at = self.columns.iter().position(|&name| name == column).expect("the scan asked for this column");
        self.values[at]
    }

    #[inline]
    pub(super) fn integer(&self, column: &str) -> Option<i64> {
        self.value(column).as_i64().ok()
    }

    pub(super) fn small(&self, column: &str) -> Option<i32> {
        self.integer(column)?.try_into().ok()
    }

    /// CUPTI's word for none is written with a sign or without.
    pub(super) fn id(&self, column: &str) -> Option<i64> {
        self.integer(column).filter(|&id| id != -1 && id != i64::from(u32::MAX))
    }

    pub(super) fn bytes(&self, column: &str) -> Option<&[u8]> {
        bytes_of(self.value(column))
    }

    pub(super) fn text(&self, column: &str) -> Option<Cow<'_, str>> {
        self.bytes(column).map(text_of)
    }
}

pub(super) fn text_of(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_TEXT_BYTES)])
}

fn bytes_of(value: ValueRef<'_>) -> Option<&[u8]> {
    match value {
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => Some(bytes),
        _ => None,
    }
}

/// Returns the name and the definition of all that the database holds.
fn connect(path: &Path) -> rusqlite::Result<(Connection, Vec<(String, String)>)> {
    const MAX_DEFINITIONS: usize = 1 << 14;
    let escaped: String = path.as_os_str().as_encoded_bytes().iter().map(|byte| format!("%{byte:02X}")).collect();
    // An immutable file is not locked, and no journal beside it is read or made.
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(format!("file:{escaped}?immutable=1"), flags)?;
    for (setting, value) in [
        (DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW, false),
        (DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false),
        (DbConfig::SQLITE_DBCONFIG_TRUSTED_SCHEMA, false),
        // It allows no write here. It makes SQLite open a file that is shorter than its header says.
        (DbConfig::SQLITE_DBCONFIG_WRITABLE_SCHEMA, true),
    ] {
        connection.set_db_config(setting, value)?;
    }
    connection.pragma_update(None, "cell_size_check", true)?;
    let schema: Vec<_> = connection
        .prepare("select name, substr(sql, 1, 32) from sqlite_master where sql is not null")?
        .query_map([], |row| Ok((row.get(0)?, row.get::<_, String>(1)?.to_ascii_uppercase())))?
        .take(MAX_DEFINITIONS)
        .collect::<Result<_, _>>()?;
    if schema.len() == MAX_DEFINITIONS { Err(rusqlite::Error::InvalidQuery) } else { Ok((connection, schema)) }
}
