"""Modules import one way. docs/architecture.md says why."""

import graphlib
import itertools
import subprocess
import sys
from pathlib import Path

import imports
import pytest

ROOT = Path(__file__).parent.parent
PYTHON = "py-bindings/python/marey"
CRATES = sorted(
    str(file.parent.relative_to(ROOT)) for depth in ("*", "*/*") for file in ROOT.glob(f"{depth}/src/lib.rs")
)
PACKAGES = [*CRATES, PYTHON]


def imports_of(package):
    return (imports.python_imports if package == PYTHON else imports.rust_imports)(ROOT / package)


def files_of(package):
    return imports.module_files(ROOT / package, ".py" if package == PYTHON else ".rs")


def circles(pairs):
    found = []
    for graph in imports.between_siblings(pairs).values():
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            found.append(" <- ".join("/".join(module) or "the root" for module in error.args[1]))
    return found


def test_circles_are_found_between_files_and_between_folders(tmp_path):
    sources = {
        "lib.rs": "mod a; mod b; mod c; mod d;",
        "a/mod.rs": "mod one; mod two;",
        "a/one.rs": "use crate::b::{self, Thing};",
        "a/two.rs": "// use super::one::Comment;\n#[cfg(test)]\nmod tests { use crate::c::Thing; }",
        "b.rs": 'fn f() { format!("{}", crate::a::two::g()); }',
        "c.rs": "use crate::a::two::Thing;",
        "d/mod.rs": "mod inner; pub use inner::Thing; struct Outer;",
        "d/inner.rs": "struct Thing(super::Outer);",
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(circles(imports.rust_imports(tmp_path))) == ["a <- b <- a", "d <- d/inner <- d"]


@pytest.mark.parametrize("package", PACKAGES)
def test_no_package_has_a_circle(package):
    assert circles(imports_of(package)) == []


@pytest.mark.parametrize(
    ("package", "folder", "shared"),
    [
        ("analyzers/diagnose/src", "rules/job", ""),
        ("analyzers/diagnose/src", "rules/rank", ""),
        ("analyzers/diagnose/src", "tables/catalog", ""),
        ("analyzers/plan/src", "", "base measure model"),
        ("cupti-collector/src", "sources", ""),
        ("trace-format/convert/src", "readers", "communication plain_data torch_labels"),
        (PYTHON, "_plan", "inputs learned moves quantities sampler schemas"),
    ],
)
def test_rules_tables_planners_sources_and_readers_do_not_know_each_other(package, folder, shared):
    """Each can be added or removed alone. `shared` names the entries of the folder that any of them may import."""
    folder = tuple(folder.split("/")) if folder else ()
    assert folder in files_of(package)
    graph = imports.between_siblings(imports_of(package)).get(folder, {})
    allowed = {(*folder, name) for name in shared.split()}
    assert {entry: used - allowed for entry, used in graph.items() if entry != folder and used - allowed} == {}


def test_the_collectors_writer_knows_no_source():
    pairs = imports_of("cupti-collector/src")
    users = {importer[:1] for importer, imported in pairs if imported[:1] == ("sources",)}
    assert users == {(), ("gpu",), ("recorder",), ("replay",), ("sources",)}


@pytest.mark.parametrize("package", PACKAGES)
def test_every_module_opens_by_saying_what_it_is_for(package):
    files = [file for file in files_of(package).values() if file.name != "bindings.rs"]  # bindgen writes that one
    assert [str(file) for file in files if not file.read_text().startswith(("//!", '"""'))] == []


def are_a_letter_apart(first, second):
    short, long = sorted([first, second], key=len)
    without_a_letter = {long[:at] + long[at + 1 :] for at in range(len(long))}
    if len(short) == len(long):
        return sum(a != b for a, b in zip(short, long, strict=True)) == 1
    return short in without_a_letter


@pytest.mark.parametrize("package", PACKAGES)
def test_no_two_files_have_names_a_letter_apart(package):
    names = sorted({module[-1] for module in files_of(package) if module})
    assert [pair for pair in itertools.combinations(names, 2) if are_a_letter_apart(*pair)] == []


def test_a_recorded_process_imports_only_the_recording_half(tmp_path):
    job = (
        "import sys, marey\n"
        "for _ in range(3): marey.step()\n"
        "print(*sorted({name.split('.')[1] for name in sys.modules if name.startswith('marey.')}))"
    )
    command = [sys.executable, "-m", "marey", "record", "-o", tmp_path / "run", "--", sys.executable, "-c", job]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["_common", "_native", "_record"]
