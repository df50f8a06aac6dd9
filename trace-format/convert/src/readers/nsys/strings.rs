//! `StringIds`, which may hold millions of strings that no event here uses.

use std::rc::Rc;

use rusqlite::{OptionalExtension, Statement};
use rustc_hash::FxHashMap;

use super::database::{Database, Row, text_of};

const TABLE: &str = "StringIds";
const REMEMBERED_BYTES: usize = 16 << 20;

pub(super) struct Strings<'a> {
    database: &'a Database<'a>,
    /// Without one, `known` holds the whole table.
    index: Option<Statement<'a>>,
    known: FxHashMap<i64, Option<Rc<str>>>,
    bytes: usize,
}

impl<'a> Strings<'a> {
    pub(super) fn new(database: &'a Database) -> Self {
        let (index, mut known) = (database.index(TABLE), FxHashMap::default());
        if index.is_none() {
            database.scan(TABLE, &["id", "value"], |row| {
                known.extend(row.integer("id").map(|id| (id, row.text("value").map(Rc::from))));
            });
        }
        Self { database, index, known, bytes: 0 }
    }

    /// The string whose id is in this column.
    pub(super) fn of(&mut self, row: &Row, column: &str) -> Option<Rc<str>> {
        let id = row.integer(column)?;
        if let Some(known) = self.known.get(&id) {
            return known.clone();
        }
        let index = self.index.as_mut().filter(|_| self.database.spend(0))?;
        let read = |row: &rusqlite::Row| {
            let bytes = row.get_ref(0)?.as_bytes().ok().filter(|bytes| self.database.spend(bytes.len()));
            Ok(bytes.map(|bytes| Rc::<str>::from(text_of(bytes))))
        };
        let found = index.query_row([id], read).optional().inspect_err(|_| self.database.note_damage(TABLE));
        let text = found.ok().flatten().flatten();
        self.bytes += size_of::<(i64, Rc<str>)>() + text.as_deref().map_or(0, str::len);
        if self.bytes > REMEMBERED_BYTES {
            (self.known, self.bytes) = Default::default();
        }
        self.known.insert(id, text.clone());
        text
    }
}
