//! The arguments that NCCL attaches to its NVTX ranges: bytes with a schema, or JSON.

use rustc_hash::FxHashMap;

use super::database::Database;

const FIELDS: [&str; 6] = ["NCCL communicator ID", "No. of ranks", "Rank", "Message size [bytes]", "Peer rank", "Root"];
/// The domain, the schema, and the size and place of the payload.
const HEADER_BYTES: usize = 32;

#[derive(Clone, Copy, Default)]
pub(super) struct Payload {
    pub communicator: Option<u64>,
    pub size: Option<i32>,
    /// The caller's own place in the communicator.
    pub place: Option<i32>,
    pub bytes: Option<i64>,
    /// The place of the other side, or of the root.
    pub peer: Option<i32>,
}

/// By domain and schema, the offset and the width of each of [`FIELDS`].
pub(super) struct Schemas(FxHashMap<(i64, i64), [Option<Field>; FIELDS.len()]>);
type Field = (usize, usize);

impl Schemas {
    pub(super) fn read(database: &Database) -> Self {
        let mut schemas = Self(FxHashMap::default());
        database.scan("NVTX_PAYLOAD_SCHEMA_ENTRIES", &["domainId", "schemaId", "type", "name", "offset"], |row| {
            let field = row.text("name").and_then(|name| FIELDS.iter().position(|&field| field == name));
            // NVTX's numbers for its integer types.
            let width = match row.integer("type") {
                Some(5 | 6 | 15 | 16) => 4,
                Some(7..=10 | 17 | 18 | 22) => 8,
                _ => return,
            };
            if let (Some(field), Some(key)) = (field, row.integer("domainId").zip(row.integer("schemaId"))) {
                let offset = u16::try_from(row.integer("offset").unwrap_or(0)).ok();
                schemas.0.entry(key).or_default()[field] = offset.map(|offset| (offset.into(), width));
            }
        });
        schemas
    }

    pub(super) fn decode(&self, binary: Option<&[u8]>, json: Option<&str>) -> Payload {
        let values = binary.and_then(|bytes| self.values(bytes)).or_else(|| {
            let json: serde_json::Value = serde_json::from_str(json?).ok()?;
            Some(FIELDS.map(|field| json[field].as_u64().or_else(|| json[field].as_str()?.parse().ok())))
        });
        let [communicator, size, place, bytes, peer, root] = values.unwrap_or_default();
        let [size, place, peer] = [size, place, peer.or(root)].map(|value| value?.try_into().ok());
        Payload { communicator, size, place, bytes: bytes.and_then(|bytes| bytes.try_into().ok()), peer }
    }

    fn values(&self, bytes: &[u8]) -> Option<[Option<u64>; FIELDS.len()]> {
        let number = |offset: usize, width: usize| {
            Some(bytes.get(offset..offset + width)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
        };
        let schema = self.0.get(&(number(0, 8)?.cast_signed(), number(8, 8)?.cast_signed()))?;
        Some(schema.map(|field| field.and_then(|(offset, width)| number(HEADER_BYTES + offset, width))))
    }
}
