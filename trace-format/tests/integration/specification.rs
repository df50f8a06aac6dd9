//! `docs/format.md` says what the code does.

use marey_format::internal::{ColumnSpec, Process, TABLES, TableSpec};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/format.md");

fn columns(columns: &[ColumnSpec]) -> String {
    let line = |column: &ColumnSpec| {
        let required = if column.required { "yes" } else { "" };
        format!("| `{}` | {} | {required} | {} |\n", column.name, column.type_name, column.meaning)
    };
    format!(
        "| Column | Type | Required | Meaning |\n|---|---|---|---|\n{}",
        columns.iter().map(line).collect::<String>()
    )
}

#[test]
fn the_tables_on_the_page_are_the_schema() {
    let mut expected = format!("Every table begins with these two columns.\n\n{}", columns(TableSpec::OWNER));
    for table in TABLES {
        expected += &format!("\n### `{}`\n\n{}\n\n{}", table.name, table.meaning, columns(table.columns));
    }
    let page = std::fs::read_to_string(PAGE).unwrap();
    let (head, tables) = page.split_once("## Tables\n\n").unwrap();
    if std::env::var_os("UPDATE_EXPECT").is_some() {
        return std::fs::write(PAGE, format!("{head}## Tables\n\n{expected}")).unwrap();
    }
    assert!(tables == expected, "docs/format.md differs from the schema; run this test with UPDATE_EXPECT=1");
}

#[test]
fn the_page_describes_every_field_of_a_process() {
    let page = std::fs::read_to_string(PAGE).unwrap();
    let section = page.split("\n## ").find(|section| section.starts_with("Processes")).unwrap();
    let mut described: Vec<_> =
        section.lines().filter_map(|line| Some(line.strip_prefix("| `")?.split_once('`')?.0)).collect();
    described.sort_unstable();
    let process = serde_json::to_value(Process::default()).unwrap();
    let mut fields: Vec<_> = process.as_object().unwrap().keys().collect();
    fields.sort_unstable();
    assert_eq!(described, fields);
}
