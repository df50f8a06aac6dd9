//! Nsight Systems exports and Flight Recorder dumps, with bytes or values changed at random, either import as a valid
//! trace or are refused by name. `PROPTEST_CASES` and `MAREY_FUZZ_SEED` turn these into a fuzzer.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use marey_convert::{Error, Progress, import};
use marey_format::Trace;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use rusqlite::Connection;
use serde_json::{Value, json};

const EXPORT: &str = "
    pragma page_size = 512; pragma synchronous = off; begin;
    create table StringIds (id integer primary key, value);
    insert into StringIds values (1, 'ncclDevKernel_SendRecv'), (2, 'cudaLaunchKernel_v7000'), (3, 'ncclSend');
    create table CUPTI_ACTIVITY_KIND_KERNEL (start, end, globalPid, deviceId, streamId, correlationId, demangledName,
        gridX, gridY, gridZ, staticSharedMemory, dynamicSharedMemory);
    with recursive n(i) as (select 1 union all select i + 1 from n where i < 40)
    insert into CUPTI_ACTIVITY_KIND_KERNEL select 100 * i + 50, 100 * i + 90, 1 << 24, 0, 7, i, 1, 1, 1, 1, 8, 8 from n;
    create table CUPTI_ACTIVITY_KIND_MEMCPY (start, end, globalPid, bytes, copyKind, srcKind, dstKind);
    insert into CUPTI_ACTIVITY_KIND_MEMCPY values (5, 9, 1 << 24, 64, 1, 1, 2);
    create table CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
    insert into CUPTI_ACTIVITY_KIND_RUNTIME values (130, 132, 1 << 24, 1, 2), (230, 232, 1 << 24, 2, 2);
    create table CUPTI_ACTIVITY_KIND_CUDA_EVENT (globalPid, streamId, correlationId, eventId, eventSyncId);
    insert into CUPTI_ACTIVITY_KIND_CUDA_EVENT values (1 << 24, 7, 1, 4, 1);
    create table CUPTI_ACTIVITY_KIND_SYNCHRONIZATION (start, end, globalPid, correlationId, syncType, eventId);
    insert into CUPTI_ACTIVITY_KIND_SYNCHRONIZATION values (230, 232, 1 << 24, 2, 2, 4);
    create table NVTX_PAYLOAD_SCHEMA_ENTRIES (domainId, schemaId, type, name, offset);
    insert into NVTX_PAYLOAD_SCHEMA_ENTRIES values (0, 0, 18, 'NCCL communicator ID', null),
        (0, 0, 5, 'No. of ranks', 8), (0, 0, 5, 'Rank', 12), (0, 0, 22, 'Message size [bytes]', 8);
    create table NVTX_EVENTS (start, end, globalTid, eventType, text, textId, binaryData);
    insert into NVTX_EVENTS values (0, 500, 1 << 24, 59, 'ProfilerStep#1', null, null),
        (90, 150, 1 << 24, 59, 'nccl:all_to_all, op_id = 2, sizes = [[2]]', null, null),
        (100, 101, 1 << 24, 59, 'ncclGroupStart', null, null), (102, 103, 1 << 24, 59, null, 3, zeroblob(48)),
        (120, 140, 1 << 24, 59, 'ncclGroupEnd', null, null),
        (220, 240, 1 << 24, 59, 'ncclReduceScatter', null, unhex(hex(zeroblob(40)) || '0100000000000000'));
    create table TARGET_INFO_SESSION_START_TIME (utcEpochNs);
    insert into TARGET_INFO_SESSION_START_TIME values (1700000000000000000);
    create table TARGET_INFO_GPU (id, name); insert into TARGET_INFO_GPU values (0, 'H100');
    create table TARGET_INFO_CUDA_DEVICE (pid, cudaId, gpuId); insert into TARGET_INFO_CUDA_DEVICE values (1, 0, 0);
    create table MPI_RANKS (globalTid, rank); insert into MPI_RANKS values (1 << 24, 0);
    commit;";
const CELLS: &[&str] = &[
    "null",
    "-1",
    "0",
    "1",
    "59",
    "2147483647",
    "4294967296",
    "9223372036854775807",
    "-9223372036854775808",
    "1e300",
    "''",
    "'ncclGroupEnd'",
    "'ncclGroupStart'",
    "'nccl:send 0->9'",
    "'ProfilerStep#4294967295'",
    "x'ff00'",
];

static SAMPLES: LazyLock<[Vec<u8>; 3]> = LazyLock::new(|| {
    let scratch = tempfile::tempdir().unwrap();
    Connection::open(scratch.path().join("export")).unwrap().execute_batch(EXPORT).unwrap();
    [fs::read(scratch.path().join("export")).unwrap(), pickle(&dump()), dump().to_string().into_bytes()]
});

fn dump() -> Value {
    let entry = |id: i64, name: &str, state: &str| {
        json!({
            "record_id": id, "pg_id": 0, "process_group": ["0", "default_pg"], "collective_seq_id": 1,
            "p2p_seq_id": id.min(1), "profiling_name": name, "time_created_ns": 1_700_000_000_000_000_000 + id,
            "input_sizes": [[2, 3]], "input_dtypes": ["Float"], "output_sizes": [[6]], "output_dtypes": ["Float"],
            "state": state, "time_discovered_started_ns": null, "duration_ms": 0.5, "retired": false,
            "time_discovered_completed_ns": 1_700_000_000_001_000_000_i64,
            "frames": [{"name": "main", "filename": "train.py", "line": 3}],
        })
    };
    json!({
        "version": "2.10",
        "pg_config": {"0": {"desc": "default_pg", "ranks": "[0, 1]"}},
        "pg_status": {"0": {"last_enqueued_collective": 1, "last_completed_collective": 1}},
        "entries": [
            entry(0, "nccl:all_reduce", "completed"),
            entry(1, "nccl:send 0->1", "scheduled"),
            entry(2, "nccl:recv 0<-1", "scheduled"),
            entry(3, "nccl:coalesced", "started"),
        ],
    })
}

fn pickle(value: &Value) -> Vec<u8> {
    fn text(text: &str) -> Vec<u8> {
        [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes(), b"\x94"].concat()
    }
    fn encode(value: &Value) -> Vec<u8> {
        match value {
            Value::Null => b"N".to_vec(),
            Value::Bool(truth) => vec![0x89 - u8::from(*truth)],
            Value::Number(number) => match number.as_i64() {
                Some(whole) => [b"\x8A\x08", &whole.to_le_bytes()[..]].concat(),
                None => [b"G", &number.as_f64().unwrap().to_be_bytes()[..]].concat(),
            },
            Value::String(string) => text(string),
            Value::Array(items) => [b"]\x94(", &items.iter().flat_map(encode).collect::<Vec<_>>()[..], b"e"].concat(),
            Value::Object(members) => {
                let members: Vec<_> =
                    members.iter().flat_map(|(key, value)| [text(key), encode(value)].concat()).collect();
                [b"}\x94(", &members[..], b"u"].concat()
            }
        }
    }
    [b"\x80\x04", &encode(value)[..], b"."].concat()
}

fn pointers(value: &Value, path: String, found: &mut Vec<String>) {
    match value {
        Value::Array(items) => {
            items.iter().enumerate().for_each(|(at, it)| pointers(it, format!("{path}/{at}"), found))
        }
        Value::Object(members) => members.iter().for_each(|(key, it)| pointers(it, format!("{path}/{key}"), found)),
        _ => {}
    }
    found.push(path);
}

/// The number of collectives, or `None` if the file was refused.
fn check(prepare: impl FnOnce(&Path)) -> Option<usize> {
    let scratch = tempfile::tempdir().unwrap();
    let [file, out] = ["dump_0", "out"].map(|name| scratch.path().join(name));
    prepare(&file);
    match import(&[file], &out, &Progress::default()) {
        Ok(()) => {
            let trace = Trace::open(&out).unwrap();
            let recordings: Vec<_> = (0..trace.processes().len()).map(|at| trace.read(at).unwrap()).collect();
            assert_eq!(recordings.iter().flat_map(|it| &it.damage).next(), None);
            Some(trace.events("collectives").unwrap().rows.len())
        }
        Err(error) => {
            assert!(
                matches!(error, Error::NotATrace { .. } | Error::Refused { .. } | Error::Overlap { .. }),
                "{error}"
            );
            assert!(error.to_string().contains("dump_0"), "{error}");
            // The folder is a draft, which its caller removes.
            assert!(Trace::open(&out).is_err());
            None
        }
    }
}

fn config() -> Config {
    let seed = std::env::var("MAREY_FUZZ_SEED").map_or(1, |seed| seed.parse().unwrap());
    let cases = if std::env::var_os("PROPTEST_CASES").is_some() { Config::default().cases } else { 48 };
    Config { cases, rng_seed: RngSeed::Fixed(seed), failure_persistence: None, ..Config::default() }
}

#[test]
fn the_samples_import_as_they_are() {
    let counts = SAMPLES.each_ref().map(|bytes| check(|file| fs::write(file, bytes).unwrap()));
    assert_eq!(counts, [Some(40), Some(3), Some(3)]);
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn changed_bytes(edits in prop::collection::vec((any::<Index>(), any::<u8>()), 1..6), cut in any::<Option<Index>>()) {
        for sample in &*SAMPLES {
            let mut bytes = sample.clone();
            edits.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
            bytes.truncate(cut.filter(|_| edits.len() < 3).map_or(usize::MAX, |cut| cut.index(sample.len())));
            check(|file| fs::write(file, bytes).unwrap());
        }
    }

    #[test]
    fn changed_cells(edits in prop::collection::vec((any::<Index>(), 1..7, select(CELLS)), 1..12)) {
        check(|file| {
            fs::write(file, &SAMPLES[0]).unwrap();
            let database = Connection::open(file).unwrap();
            let query = "select t.name, c.name from sqlite_master t, pragma_table_info(t.name) c where not c.pk";
            let mut statement = database.prepare(query).unwrap();
            let columns = statement.query_map([], |row| Ok((row.get(0)?, row.get(1)?))).unwrap();
            let columns: Vec<(String, String)> = columns.map(Result::unwrap).collect();
            let update = |(at, every, value): &(Index, i32, &str)| {
                let (table, column) = at.get(&columns);
                format!("update {table} set \"{column}\" = {value} where rowid % {every} = 1 % {every};")
            };
            let updates: String = edits.iter().map(update).collect();
            database.execute_batch(&format!("pragma synchronous = off; begin; {updates} commit;")).unwrap();
        });
    }

    #[test]
    fn changed_values(edits in prop::collection::vec(any::<(Index, Index)>(), 1..8)) {
        let odd = json!([
            null, -1, 0, 1, i64::MAX, i64::MIN, 1e300, "", "nccl:coalesced", "gloo:recv 9<-?", "[2147483647, -1]",
            "completed", [], {}, [[i64::MAX, i64::MAX]]
        ]);
        let (mut changed, mut places) = (dump(), Vec::new());
        pointers(&changed, String::new(), &mut places);
        for (place, value) in edits {
            if let Some(target) = changed.pointer_mut(place.get(&places).as_str()) {
                *target = value.get(odd.as_array().unwrap()).clone();
            }
        }
        let [pickled, written] = [pickle(&changed), changed.to_string().into_bytes()];
        let counts = [pickled, written].map(|bytes| check(|file| fs::write(file, bytes).unwrap()));
        prop_assert!(counts[0] == counts[1] || counts.contains(&None), "the two forms differ: {counts:?}");
    }
}
