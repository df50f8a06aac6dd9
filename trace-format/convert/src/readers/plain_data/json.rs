//! JSON into a document. PyTorch writes dumps with a JSON library, so they need no mending.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use super::document::{Document, Fault, Id, MAX_DEPTH};

/// The caller limits the bytes, and so the document's size.
pub(crate) fn parse(bytes: &[u8]) -> Result<Document, Fault> {
    let (mut document, mut limit) = (Document::new(), None);
    let text = String::from_utf8_lossy(bytes);
    let mut json = serde_json::Deserializer::from_str(&text);
    let root = Builder { document: &mut document, limit: &mut limit, depth: 0 }.deserialize(&mut json);
    let root = root.and_then(|root| json.end().map(|()| root));
    let root = root.map_err(|error| limit.unwrap_or(Fault::Damaged(error.to_string())))?;
    Ok(document.finish(root, bytes.len()))
}

struct Builder<'a> {
    document: &'a mut Document,
    limit: &'a mut Option<Fault>,
    depth: usize,
}

impl Builder<'_> {
    fn inner(&mut self) -> Builder<'_> {
        Builder { document: self.document, limit: self.limit, depth: self.depth + 1 }
    }
}

impl<'de> DeserializeSeed<'de> for Builder<'_> {
    type Value = Id;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Id, D::Error> {
        if self.depth > MAX_DEPTH {
            return Err(D::Error::custom(self.limit.insert(Fault::TOO_DEEP)));
        }
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Builder<'_> {
    type Value = Id;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("any value")
    }

    fn visit_unit<E: Error>(self) -> Result<Id, E> {
        Ok(Id::NULL)
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<Id, E> {
        Ok(self.document.add_integer(value.into()))
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<Id, E> {
        Ok(self.document.add_integer(value))
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<Id, E> {
        Ok(self.document.add_integer(value.cast_signed()))
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<Id, E> {
        Ok(self.document.add_float(value))
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<Id, E> {
        Ok(self.document.add_text(value))
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Id, A::Error> {
        let mut ids = Vec::new();
        while let Some(id) = items.next_element_seed(self.inner())? {
            ids.push(id);
        }
        Ok(self.document.add_container(&ids, false))
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<Id, A::Error> {
        let mut ids = Vec::new();
        while let Some(key) = members.next_key_seed(self.inner())? {
            ids.extend([key, members.next_value_seed(self.inner())?]);
        }
        Ok(self.document.add_container(&ids, true))
    }
}
