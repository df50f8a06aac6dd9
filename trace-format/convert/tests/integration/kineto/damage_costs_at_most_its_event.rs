use std::io::Write;

use flate2::write::GzEncoder;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::common::{Imported, import_one, try_import};

const BASE_NS: i64 = 1_700_000_000_000_000_000;
const MENDED: &str = "rank 0: 1 faults in the JSON were mended";

/// How a writer lays a file out: what follows a colon and a comma, and whether keys are sorted.
const LAYOUTS: [(&str, &str, bool); 4] =
    [(" ", "\n  ", false), ("", "", false), (" ", "\r\n\t", true), ("", " ", true)];

/// `name` goes between quotes and `args` between braces, both as they are.
fn event(layout: usize, micros: i64, name: &[u8], args: &[u8]) -> Vec<u8> {
    let (colon, comma, is_sorted) = LAYOUTS[layout];
    let time = format!("{}", 5_000_000_000 + micros);
    let (name, args) = ([b"\"", name, b"\""].concat(), [b"{", args, b"}"].concat());
    let mut members: Vec<(&str, &[u8])> = vec![
        ("ph", b"\"X\""),
        ("cat", b"\"python_function\""),
        ("name", &name),
        ("pid", b"1"),
        ("tid", b"1"),
        ("ts", time.as_bytes()),
        ("dur", b"1"),
        ("args", &args),
    ];
    if is_sorted {
        members.sort();
    }
    let members: Vec<_> =
        members.iter().map(|(key, value)| [format!("\"{key}\":{colon}").as_bytes(), value].concat()).collect();
    [b"{", &members.join(format!(",{comma}").as_bytes())[..], b"}"].concat()
}

fn file(layout: usize, events: &[Vec<u8>]) -> Vec<u8> {
    let tail = format!("], \"baseTimeNanoseconds\": {BASE_NS}, \"traceName\": \"t\"}}\n");
    let events = events.join(format!(",{}", LAYOUTS[layout].1).as_bytes());
    [b"{\"schemaVersion\": 1, \"traceEvents\": [", &events[..], tail.as_bytes()].concat()
}

/// Three events, of which the one at `place` is made by `damaged`.
fn around(layout: usize, place: i64, damaged: impl Fn(i64) -> Vec<u8>) -> Vec<u8> {
    let sound = |at| event(layout, at, b"sound", b"\"k\": [1, \"v\"]");
    file(layout, &[0, 1, 2].map(|at| if at == place { damaged(at) } else { sound(at) }))
}

/// Returns the damaged event's name and arguments, if it was kept.
fn survivor(imported: &Imported, place: i64) -> Option<(String, String)> {
    let start = |at: i64| BASE_NS + (5_000_000_000 + at) * 1000;
    let events = imported.events();
    for at in (0..3).filter(|&at| at != place) {
        assert!(events.contains(&("sound".to_owned(), start(at), r#"{"k":[1,"v"]}"#.to_owned())), "{events:?}");
    }
    events.into_iter().find(|event| event.1 == start(place)).map(|(name, _, args)| (name, args))
}

#[track_caller]
fn check(name: &[u8], args: &[u8], expected: (&str, &str)) {
    for (layout, place) in [(0, 1), (1, 2), (2, 0), (3, 2)] {
        let imported = import_one(around(layout, place, |at| event(layout, at, name, args)));
        assert_eq!(survivor(&imported, place), Some((expected.0.to_owned(), expected.1.to_owned())), "layout {layout}");
        assert_eq!(imported.warnings, [MENDED], "layout {layout}");
    }
}

#[test]
fn bare_quotes_stay_in_their_string() {
    for name in
        [r#"say "hi""#, r#"3" pipe"#, r#"{"a": "b", "c": "d"}(4): f"#, r#"f("a", "b")"#, r#"x"}, {"y"#, r#"{"ts": 1}"#]
    {
        check(name.as_bytes(), b"", (name, ""));
    }
    check(b"f", br#""code": "print("a")", "n": 1"#, ("f", r#"{"code":"print(\"a\")","n":1}"#));
    check(b"f", br#""inputs": ["a "b"", "c"]"#, ("f", r#"{"inputs":["a \"b\"","c"]}"#));
    check(b"f", br#""my "key"": 1"#, ("f", r#"{"my \"key\"":1}"#));
}

#[test]
fn doubled_quotes_become_single() {
    check(br#""f""#, b"", ("f", ""));
    check(b"f", br#""group": ""default"", "none": """""#, ("f", r#"{"group":"default","none":""}"#));
}

#[test]
fn bare_backslashes_are_backslashes() {
    for name in [r"src\net\xform.py(8): f", r"a\utils.py", r"torch\nn\functional.py(1): relu", r"C:\logs\"] {
        check(name.as_bytes(), b"", (name, ""));
    }
    check(b"f", br#""path": "C:\logs\", "n": 1"#, ("f", r#"{"path":"C:\\logs\\","n":1}"#));
}

#[test]
fn control_bytes_are_kept_and_broken_utf8_is_replaced() {
    check(b"a\n\x00b", b"", ("a\n\0b", ""));
    check(b"caf\xE9", b"", ("caf\u{FFFD}", ""));
    check(b"f", b"\"k\xFF\": \"\t\"", ("f", "{\"k\u{FFFD}\":\"\\t\"}"));
}

#[test]
fn missing_values_commas_and_odd_numbers_are_mended() {
    check(b"f", br#""a": , "b": 1, "c": "#, ("f", r#"{"a":null,"b":1,"c":null}"#));
    check(b"f", br#""a": [1, 2, ], "b": 1,"#, ("f", r#"{"a":[1,2],"b":1}"#));
    check(b"f", br#", "a": 1,, "b": 2 "c": 3"#, ("f", r#"{"a":1,"b":2,"c":3}"#));
    check(
        b"f",
        br#""a": 1,93, "b": [1,2], "c": 1.234,5, "d": 1,234,567"#,
        ("f", r#"{"a":1.93,"b":[1,2],"c":1234.5,"d":1234567}"#),
    );
    check(b"f", br#""a": inf, "b": -nan, "c": 0x1f, "d": True"#, ("f", r#"{"a":null,"b":null,"c":"0x1f","d":true}"#));
}

#[test]
fn valid_escapes_are_no_damage() {
    let imported =
        import_one(around(0, 1, |at| event(0, at, br#"\"\u00e9\ud83d\ude00\\\n\/"#, br#""a": "x\", \"b\": \"y""#)));
    assert_eq!(survivor(&imported, 1), Some(("\"é😀\\\n/".to_owned(), r#"{"a":"x\", \"b\": \"y"}"#.to_owned())));
    assert_eq!(imported.warnings, [""; 0]);
}

#[test]
fn damage_between_events_and_in_the_header_loses_nothing() {
    let clean = String::from_utf8(around(1, 9, |_| unreachable!())).unwrap();
    let faults = [
        ("},{", "},,{"),
        ("},{", "}{"),
        ("}],", "},],"),
        ("\"t\"}", "\"t\",}"),
        ("\"t\"}", r#""C:\x\"}"#),
        ("1, ", r#"1, "note": "a "b", c", "#),
        ("1, ", r#"1, "note": , "#),
        ("1, ", r#"1, "note": two words, "#),
        ("1, ", r#"1, "note": {"a": 0,5,}, "#),
    ];
    for (from, to) in faults {
        let imported = import_one(clean.replacen(from, to, 1));
        assert_eq!(imported.events(), import_one(&clean).events(), "{to}");
        assert_eq!(imported.warnings.len(), 1, "{to}: {:?}", imported.warnings);
    }
}

#[test]
fn times_are_exact_and_impossible_ones_are_counted() {
    let kernel = |(ts, dur): (&str, &str)| format!(r#"{{"ph":"X","cat":"kernel","name":"k","ts":{ts},"dur":{dur}}}"#);
    let sound = [
        ("1700000000000000.001", "0"),
        ("\"1700000000000001\"", "1e-3"),
        ("1.700000000000002e15", "0.0025"),
        ("1700000000000003,5", "2,0035"),
    ];
    let late = "1700000000000009";
    let impossible =
        [("0", "0"), ("0", "5"), ("7", "5"), (late, "-1"), (late, "1.7e15"), ("1e30", "1"), (late, "null")];
    let events: Vec<_> = sound.into_iter().cycle().take(8).chain(impossible).map(kernel).collect();
    let imported = import_one(format!(r#"[{},{{"ph":"X","cat":"kernel","name":"k"}}]"#, events.join(",")));
    let kernels = &imported.recordings[0].tables.kernels;
    let mut times: Vec<_> = kernels
        .start_ns
        .iter()
        .flatten()
        .zip(kernels.duration_ns.iter().flatten())
        .map(|(a, b)| (a.0 - BASE_NS, b.0))
        .collect();
    times.dedup();
    assert_eq!(times, [(1, 0), (1000, 1), (2000, 2), (3500, 2004)]);
    assert!(imported.warnings[0].starts_with("rank 0: 8 events were left out because they had no time"));
}

#[test]
fn a_clock_that_counts_from_zero_keeps_its_first_event() {
    let imported = import_one(r#"[{"ph":"X","name":"a","ts":0,"dur":0},{"ph":"X","name":"b","ts":40,"dur":1}]"#);
    assert_eq!((imported.names(), imported.warnings), (vec!["a".to_owned(), "b".to_owned()], vec![]));
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn however_it_was_saved_a_file_reads_the_same() {
    let clean = around(0, 9, |_| unreachable!());
    let text = String::from_utf8(clean.clone()).unwrap();
    let utf16: Vec<_> = format!("\u{FEFF}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let reformatted = serde_json::to_vec_pretty(&serde_json::from_str::<serde_json::Value>(&text).unwrap()).unwrap();
    let (first, second) = clean.split_at(100);
    let variants = [
        format!("\u{FEFF}{}", text.replace('\n', "\r\n")).into_bytes(),
        gzip(&utf16),
        reformatted,
        [gzip(first), gzip(second)].concat(),
        zstd::encode_all(&clean[..], 1).unwrap(),
    ];
    for variant in variants {
        let imported = try_import(&[("no-ending", &variant)]).unwrap();
        assert_eq!((imported.events(), imported.warnings), (import_one(&clean).events(), vec![]));
    }
}

#[test]
fn a_file_cut_anywhere_keeps_every_whole_event() {
    for layout in [0, 3] {
        let events = [0, 1].map(|at| event(layout, at, b"sound", b"\"k\": \"v\""));
        let whole = file(layout, &events);
        let ends = events.each_ref().map(|event| memchr::memmem::find(&whole, event).unwrap() + event.len());
        for length in (ends[0] - 3..whole.len() - 1).step_by(1 + layout) {
            let imported = import_one(&whole[..length]);
            assert_eq!(imported.names(), vec!["sound"; ends.iter().filter(|&&end| end <= length).count()], "{length}");
            assert!(imported.warnings.iter().any(|warning| warning.contains("cut short")), "{length}");
        }
    }
}

#[test]
fn a_compressed_stream_cut_short_keeps_what_came_before() {
    let whole = file(1, &(0..20_000).map(|at| event(1, at, format!("f{at}").as_bytes(), b"")).collect::<Vec<_>>());
    for packed in [gzip(&whole), zstd::encode_all(&whole[..], 1).unwrap()] {
        let imported = import_one(&packed[..packed.len() / 2]);
        let names = imported.names();
        assert!((5000..15_000).contains(&names.len()), "{}", names.len());
        assert!(names.iter().enumerate().all(|(at, name)| *name == format!("f{at}")));
        assert_eq!(imported.warnings, ["rank 0: its file is cut short, so its later events are missing"]);
    }
}

#[test]
fn what_is_past_a_limit_is_refused() {
    let nested = format!("\"a\": {}{}", "[".repeat(100), "]".repeat(100));
    let endless = [&b"{\"traceEvents\": ["[..], &vec![b' '; 70 << 20]].concat();
    let cases = [
        (around(0, 1, |at| event(0, at, b"f", nested.as_bytes())), "nest over 64 deep"),
        (around(0, 1, |at| event(0, at, &vec![b'a'; 17 << 20], b"")), "a string is over 16 MiB"),
        (endless, "one event is over 64 MiB"),
    ];
    for (bytes, reason) in cases {
        let refusal = try_import(&[("big.json", &bytes)]).err().unwrap().to_string();
        assert!(refusal.contains("big.json") && refusal.contains(reason), "{refusal}");
    }
}

/// `PROPTEST_CASES` and `MAREY_FUZZ_SEED` turn these into a fuzzer.
fn config() -> Config {
    let seed = std::env::var("MAREY_FUZZ_SEED").map_or(1, |seed| seed.parse().unwrap());
    Config { rng_seed: RngSeed::Fixed(seed), failure_persistence: None, ..Config::default() }
}

fn rubbish(longest: usize) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![3 => prop::sample::select(&b"\"\"\"\\,:{}[] a1\n"[..]), 1 => any::<u8>()];
    prop::collection::vec(byte, 0..longest)
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn whatever_is_in_a_string_the_other_events_survive(
        layout in 0..4_usize, place in 0..3_i64, name in rubbish(12), value in rubbish(12)
    ) {
        let args = [b"\"k\": \"", &value[..], b"\""].concat();
        let imported = import_one(around(layout, place, |at| event(layout, at, &name, &args)));
        prop_assert!(survivor(&imported, place).is_some() || !imported.warnings.is_empty());
    }

    #[test]
    fn whatever_replaces_part_of_an_event_the_others_survive(
        layout in 0..4_usize, place in 0..3_i64, from in 1..90_usize, length in 0..20_usize, bytes in rubbish(6)
    ) {
        let damaged = |at| {
            let mut event = event(layout, at, b"f", b"\"k\": [1]");
            event.splice(from.min(event.len() - 1)..(from + length).min(event.len() - 1), bytes.clone());
            event
        };
        survivor(&import_one(around(layout, place, damaged)), place);
    }

    #[test]
    fn no_bytes_at_all_cause_a_panic_or_an_invalid_trace(edits in prop::collection::vec((0..1400_usize, 0..9_usize, rubbish(4)), 1..12)) {
        let mut bytes = super::rows_are_joined_up::job().into_bytes();
        for (from, length, replacement) in edits {
            let from = from * bytes.len() / 1400;
            bytes.splice(from..(from + length).min(bytes.len()), replacement);
        }
        if let Err(refusal) = try_import(&[("trace.json", &bytes)]) {
            assert!(matches!(refusal, marey_convert::Error::NotATrace { .. } | marey_convert::Error::Refused { .. }), "{refusal}");
        }
    }
}
