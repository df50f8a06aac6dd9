//! Kernels, copies, memsets and whole CUDA graphs, named as torch.profiler names them.

use marey_format::internal::{Kernel, NameId, words};
use marey_format::stored::WHOLE_GRAPHS;
use rustc_hash::FxHashMap;

use super::context::{Export, times};
use super::database::{Database, Row};
use crate::readers::communication::carried_by;
use crate::stage::UNTIMED;
use crate::stage::{Call, Memo};

const KERNELS: &str = "CUPTI_ACTIVITY_KIND_KERNEL";
const COPIES: &str = "CUPTI_ACTIVITY_KIND_MEMCPY";
const MEMSETS: &str = "CUPTI_ACTIVITY_KIND_MEMSET";
const GRAPHS: &str = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE";
pub(super) const TABLES: [&str; 4] = [KERNELS, COPIES, MEMSETS, GRAPHS];

const COMMON: &[&str] = &["start", "end", "globalPid", "deviceId", "streamId", "correlationId", "graphNodeId"];
const GRID: [&str; 3] = ["gridX", "gridY", "gridZ"];
const BLOCK: [&str; 3] = ["blockX", "blockY", "blockZ"];
const NAMES: [&str; 3] = ["demangledName", "shortName", "mangledName"];
const RESOURCES: [&str; 3] = ["registersPerThread", "staticSharedMemory", "dynamicSharedMemory"];
const DIRECTIONS: &[&str] = &[
    "Unknown", "HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP", "HtoD", "DtoH", "DtoD",
];
const MEMORIES: &[&str] = &["Pageable", "Pinned", "Device", "Array", "Managed", "Device Static", "Managed Static"];

pub(super) fn read(database: &Database, export: &mut Export) {
    let (mut names, mut shapes) = (Memo::default(), FxHashMap::default());
    scan(database, export, KERNELS, &[NAMES, GRID, BLOCK, RESOURCES].concat(), |row, export, kernel| {
        let name = NAMES.iter().find_map(|column| export.strings.of(row, column));
        let (name, texts) = (name.as_deref().unwrap_or("unnamed kernel"), &mut export.stage.texts);
        let (name, op) = names.get(name.as_bytes(), || (texts.intern(name), carried_by(name)));
        let [grid, block] = [GRID, BLOCK].map(|columns| {
            let [x, y, z] = columns.map(|column| row.small(column));
            let [x, y, z] = [x?, y?, z?];
            Some(*shapes.entry([x, y, z]).or_insert_with(|| texts.intern(&format!("[{x},{y},{z}]"))))
        });
        let [registers, fixed, dynamic] = RESOURCES.map(|column| row.small(column));
        let shared_bytes = fixed.and_then(|fixed| fixed.checked_add(dynamic.unwrap_or(0)));
        (Kernel { kind: words::KERNEL, name, grid, block, registers, shared_bytes, ..kernel }, op)
    });
    scan(database, export, COPIES, &["bytes", "copyKind", "srcKind", "dstKind"], |row, export, kernel| {
        let [from, to] = ["srcKind", "dstKind"].map(|column| word(MEMORIES, row, column));
        let name = export.stage.texts.intern(&format!("Memcpy {} ({from} -> {to})", word(DIRECTIONS, row, "copyKind")));
        (Kernel { kind: words::MEMCPY, name, bytes: row.integer("bytes"), ..kernel }, None)
    });
    scan(database, export, MEMSETS, &["bytes", "memKind"], |row, export, kernel| {
        let name = export.stage.texts.intern(&format!("Memset ({})", word(MEMORIES, row, "memKind")));
        (Kernel { kind: words::MEMSET, name, bytes: row.integer("bytes"), ..kernel }, None)
    });
    scan(database, export, GRAPHS, &[], |row, export, kernel| {
        let capture = export.processes.owner(row).map(|id| export.stage.capture(id));
        if let Some(capture) = capture.filter(|capture| !capture.process.warnings.iter().any(|it| it == WHOLE_GRAPHS)) {
            capture.warn(WHOLE_GRAPHS);
        }
        (Kernel { kind: words::BUSY, name: export.stage.texts.intern("CUDA graph"), ..kernel }, None)
    });
}

/// `complete` gives the row, and the operation that it carries if it communicates.
fn scan(
    database: &Database,
    export: &mut Export,
    table: &'static str,
    columns: &[&'static str],
    mut complete: impl FnMut(&Row, &mut Export, Kernel) -> (Kernel, Option<NameId>),
) {
    database.scan(table, &[COMMON, columns].concat(), |row| {
        let Some(capture) = export.processes.owner(row) else { return };
        let Some((start, duration_ns @ Some(_))) = times(row) else {
            return export.stage.capture(capture).count(UNTIMED, 1);
        };
        let common = Kernel {
            start_ns: Some(start),
            duration_ns,
            device: row.small("deviceId"),
            stream: row.id("streamId"),
            correlation: row.id("correlationId"),
            graph_node: row.integer("graphNodeId").filter(|&node| node != 0),
            ..Kernel::default()
        };
        let (kernel, op) = complete(row, export, common);
        let call = op.map(Call::new).map(|mut call| {
            call.row.source = Some(words::KERNEL);
            call
        });
        export.stage.kernel(capture, kernel, call);
    });
}

fn word(words: &[&'static str], row: &Row, column: &str) -> &'static str {
    row.integer(column).and_then(|at| words.get(usize::try_from(at).ok()?)).unwrap_or(&"Unknown")
}
