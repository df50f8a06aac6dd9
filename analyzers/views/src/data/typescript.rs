//! Holds the page's `types.d.ts` to the types in this folder.

use std::collections::BTreeMap;

use expect_test::expect_file;
use ts_rs::{Config, TS, TypeVisitor};

use super::overview::Overview;
use super::step::Step;

const HEADER: &str = "// Generated from analyzers/views/src/data. Do not edit: run\n\
                      // UPDATE_EXPECT=1 cargo test -p marey-views typescript\n";

/// The declarations of the types that have been visited, and of all that they use.
struct Declarations {
    config: Config,
    by_name: BTreeMap<String, String>,
}

impl TypeVisitor for Declarations {
    fn visit<T: TS + 'static + ?Sized>(&mut self) {
        // Only the types that derive `TS` have a file of their own. The others are built into TypeScript.
        if T::output_path().is_none() || self.by_name.contains_key(&T::ident(&self.config)) {
            return;
        }
        let declaration = format!("\n{}export {}\n", T::docs().unwrap_or_default(), T::decl(&self.config));
        self.by_name.insert(T::ident(&self.config), declaration);
        T::visit_dependencies(self);
    }
}

#[test]
fn the_pages_typescript_is_up_to_date() {
    // `JSON.parse` gives a number for any integer.
    let mut declarations = Declarations { config: Config::new().with_large_int("number"), by_name: BTreeMap::new() };
    declarations.visit::<Overview>();
    declarations.visit::<Step>();
    let mut text = HEADER.to_owned();
    for line in declarations.by_name.values().flat_map(|declaration| declaration.lines()) {
        text += line.trim_end();
        text += "\n";
    }
    expect_file!["../../../../py-bindings/python/marey/_analysis/page/types.d.ts"].assert_eq(&text);
}
