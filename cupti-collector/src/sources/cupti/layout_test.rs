//! `tests/double/layout.json` holds what this crate believes of CUPTI. The test beside it compares that with the
//! headers.

use std::collections::BTreeMap;

use cupti_sys::records::fields_read;
use cupti_sys::{CONSTANTS, CUPTI_ACTIVITY_KIND_DRIVER};
use serde::{Deserialize, Serialize};

use super::calls::FUNCTIONS;

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/double/layout.json");

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct Layout {
    constants: BTreeMap<String, u32>,
    /// By `struct.field`.
    offsets: BTreeMap<String, usize>,
    sizes: BTreeMap<String, usize>,
    /// The names of functions, by `RUNTIME.id` or `DRIVER.id`.
    calls: BTreeMap<String, String>,
}

#[test]
fn the_layout_that_is_compared_with_the_headers_is_the_one_in_use() {
    let mut layout = Layout::default();
    for &(name, value) in CONSTANTS {
        layout.constants.insert(name.to_owned(), value);
    }
    for field in fields_read() {
        let name = format!("{}.{}", field.record, field.path);
        layout.offsets.insert(name.clone(), field.offset);
        layout.sizes.insert(name, field.size);
    }
    for function in FUNCTIONS {
        let api = if function.kind == CUPTI_ACTIVITY_KIND_DRIVER { "DRIVER" } else { "RUNTIME" };
        for id in function.ids {
            layout.calls.insert(format!("{api}.{id}"), function.name.to_owned());
        }
    }
    if std::env::var_os("UPDATE_EXPECT").is_some() {
        std::fs::write(FILE, serde_json::to_string_pretty(&layout).unwrap() + "\n").unwrap();
    }
    let stored: Layout = serde_json::from_str(&std::fs::read_to_string(FILE).unwrap()).unwrap();
    assert_eq!(stored, layout, "layout.json is out of date; run this test with UPDATE_EXPECT=1");
}
