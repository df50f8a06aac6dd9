//! Sheets as people save them, against what each must read as.

use serde_json::{Value, json};

use super::delimited::parse;
use super::schema::{Row, Schema};
use super::*;

fn schema(fields: Value) -> Schema {
    Schema { fields: serde_json::from_value(fields).unwrap(), most_rows: 4 }
}

fn steps() -> Schema {
    schema(json!([
        {"name": "ranks", "kind": "whole", "is_needed": true, "headings": ["ranks"]},
        {"name": "step_s", "kind": "time", "is_needed": true, "headings": ["step"], "qualifiers": ["time", "per"],
         "hints": ["step", "steps"]},
    ]))
}

fn jobs() -> Schema {
    schema(json!([
        {"name": "job", "kind": "text", "is_needed": true, "headings": ["job"]},
        {"name": "memory", "kind": "size", "headings": ["memory"], "qualifiers": ["total", "per", "gpu"],
         "hints": ["memory"]},
    ]))
}

/// The values of each row and then the warnings, or the refusal.
fn read(schema: &Schema, text: &str) -> String {
    let sheet = match parse("t", text, schema) {
        Ok(sheet) => sheet,
        Err(error) => return error.to_string(),
    };
    let values = |row: &Row| {
        let values = schema.fields.iter().filter_map(|field| row.get(&field.name));
        values.map(|value| value.to_string().replace('"', "")).collect::<Vec<_>>().join(" ")
    };
    sheet.rows.iter().map(values).chain(sheet.warnings).collect::<Vec<_>>().join("|")
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    for text in [
        "ranks,step_s\n2,0.5\n1024,1.25\n",
        "sep=;\nOur runs;\n;\nRanks;Step_S\n2;0,5\n\n1.024;1,250\n",
        "Step (ms)\tRANKS\n500\t2.0\n1,250.0\t1,024\n",
        "ranks, step_s,\n2,\"0,5\",\nranks,step_s\n1 024,\"1,25E+00\",\n",
        "| ranks | step time |\n|---|--:|\n| 2 | 500 ms |\n| 1024 | 1.25s |\n",
        "ranks,ms/step\n2,500\n1024,1250\n",
        "ranks,stepms\n2,500\n1024,1250\n",
        "ranks,Time per step in µs\n2,5e5\n1024,1250000\n",
    ] {
        assert_eq!(read(&steps(), text), "2 0.5|1024 1.25", "{text}");
    }
}

#[test]
fn a_unit_is_read_from_the_heading_or_the_cell() {
    for (title, cell, bytes) in [
        ("memory (MB)", "100", 100e6),
        ("memory.total [MiB]", "100", 104_857_600.0),
        ("memory.total [MiB]", "100 MiB", 104_857_600.0),
        ("MemoryMiB", "100", 104_857_600.0),
        ("memory_bytes", "100", 100.0),
        ("Memory (GB per GPU)", "1.5", 1.5e9),
        ("memory in kilobytes", "2", 2e3),
        ("memory (MB)", "2 GB", 2e9),
    ] {
        assert_eq!(read(&jobs(), &format!("job,{title}\na,{cell}")), format!("a {bytes:.1}"), "{title}");
    }
}

#[test]
fn bits_and_bytes_are_told_apart_or_refused() {
    for unit in ["Gbit", "Gbit/s", "gbps", "Gb/s", "GBIT/S", "gigabits per second"] {
        assert_eq!(Kind::LinkRate.unit_factor(unit), Some(125e6), "{unit}");
    }
    for unit in ["GB/s", "GBps", "gbyte/s"] {
        assert_eq!(Kind::LinkRate.unit_factor(unit), Some(1e9), "{unit}");
    }
    for unit in ["gb/s", "GBPS", "G", "ms"] {
        assert_eq!(Kind::LinkRate.unit_factor(unit), None, "{unit}");
    }
    assert_eq!(Kind::MemoryRate.unit_factor("gb_per_second"), Some(1e9));
    assert_eq!(Kind::Size.unit_factor("Gbit"), None);
}

#[test]
fn what_is_not_used_is_named() {
    assert_eq!(
        read(&steps(), ",step,ranks,step_ms,note,\n0,7,2,500,,\nmeasured in May\nTotal,,2,500\n"),
        "2 0.5|t: the columns \"note\", \"step\", number 1 are not used; marey reads ranks, step_s\
         |t, line 3: \"measured in May\" is taken for a remark or a total, and left out\
         |t, line 4: \"Total\" is taken for a remark or a total, and left out"
    );
}

#[test]
fn units_may_have_a_line_of_their_own() {
    assert_eq!(read(&steps(), "ranks,step\n-,[ms]\n2,500\n"), "2 0.5|t, line 2: it is taken for the columns' units");
    assert!(read(&steps(), "ranks,step_s\n,ms\n2,500\n").starts_with("t, line 2: it gives step_s the unit \"ms\""));
}

#[test]
fn a_name_alone_is_a_row() {
    assert_eq!(read(&jobs(), "job,memory\nmean,1B\nresnet,\nbert large\n"), "mean 1.0|resnet|bert large");
}

#[test]
fn what_cannot_be_read_for_sure_is_refused_with_its_cause() {
    for (text, message) in [
        ("ranks;step_s\n\n2;1.250\n", "t, line 3: step_s is \"1.250\", which may"),
        ("ranks;step\n2;0,5\n2;1.250 s\n", "t, line 2: step_s is \"0,5\", which has no unit"),
        ("ranks;step_s\n2;0,5\n2;1.250 s\n", "t, line 3: step_s is \"1.250 s\", which may"),
        ("ranks,step_s\n2,0,5\n", "t, line 2: it has more cells"),
        ("ranks,step_s\n2.5,1\n", "t, line 2: ranks is \"2.5\", which is not whole"),
        ("ranks,step_s\n4 8,1\n", "t, line 2: ranks is \"4 8\", which is no number"),
        ("ranks,step_s\n1e30,1\n", "t, line 2: ranks is \"1e30\", which is out of range"),
        ("ranks,step_s\n2,fast\n", "t, line 2: step_s is \"fast\", which is no number"),
        ("ranks,step_s\n2,1 GB\n", "t, line 2: step_s is \"1 GB\", whose unit is unknown"),
        ("ranks,step_s\n2,\n", "t, line 2: it has no step_s"),
        ("ranks,date\n2,1\n", "t: it has no column for step_s"),
        ("ranks,steps\n2,1\n", "t: the column \"steps\" may give step_s"),
        ("ranks,step/s\n2,1\n", "t: the column \"step/s\" may give step_s"),
        ("ranks,step_time_min\n2,1\n", "t: the column \"step_time_min\" may give step_s"),
        ("ranks,step_s,step_ms\n2,1,1\n", "t: several columns give step_s"),
        ("2,1\n", "t: it has no heading"),
        ("2,1\nranks,step_s\n4,1\n", "t, line 1: it looks like a row"),
        ("ranks,step_s,note\n2,1,\"old\n4,1\n", "t, line 2: a quote in it is not closed"),
        ("ranks,step_s,note\n2,1,\"old\n4,1,\"new\n", "t, line 2: a quote in it is not closed"),
        ("ranks,step_s\n1,1\n2,1\n3,1\n4,1\n5,1\n", "t: it is over the limit of 4 rows"),
        (&format!("ranks,step_s\n1,1{}", ",".repeat(MAX_COLUMNS)), "t, line 2: it is over the limit of 16384 columns"),
    ] {
        assert!(read(&steps(), text).starts_with(message), "{message}: {}", read(&steps(), text));
    }
}

#[test]
fn a_column_that_may_be_a_memory_limit_is_never_passed_over() {
    for (title, cell) in [("memory.free [MiB]", "1"), ("memroy", "1"), ("Speicher (MiB)", "1"), ("limit", "1 GB")] {
        let found = read(&jobs(), &format!("job,{title}\na,{cell}"));
        assert!(found.starts_with(&format!("t: the column \"{title}\" may give memory")), "{found}");
    }
    assert!(read(&jobs(), "job,memory,total memory (MB)\na,1GB,1").starts_with("t: several columns give memory"));
}
