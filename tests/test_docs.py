"""The manual's links lead somewhere, it names all that is public, and what it quotes exists."""

import re
from pathlib import Path

import click
import pytest
from commands import command, in_process
from manual import PAGES, ROOT, anchors, blocks

import marey
from marey._cli import app
from marey._cli.help import REFERENCE

CONTEXT = click.Context(app)
COMMANDS = {name: app.get_command(CONTEXT, name) for name in app.list_commands(CONTEXT)}
MANUAL = "".join(page.read_text() for page in PAGES)
TROUBLESHOOTING = (ROOT / "docs/troubleshooting.md").read_text()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page: Path) -> None:
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page() -> None:
    readme, *pages = PAGES
    assert [page.name for page in pages if f"(docs/{page.name}" not in readme.read_text()] == []


def test_what_the_manual_says_to_install_and_make_exists() -> None:
    lines = [typed.line for block in blocks("sh", "console") for typed in block.commands()]
    targets = {line.split()[1] for line in lines if line.startswith("make ")} | set(
        re.findall(r"`make ([\w-]+)", MANUAL)
    )
    assert {"demo", "test"} <= targets <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))
    declared = (ROOT / "pyproject.toml").read_text().split("[project.optional-dependencies]")[1].split("\n\n")[0]
    assert set(re.findall(r"(?:marey|'\.)\[(\w+)\]", MANUAL)) == set(re.findall(r"^(\w+) =", declared, re.M))
    rust = re.findall(r'rust-version = "(.*)"', (ROOT / "Cargo.toml").read_text())
    assert set(re.findall(r"Rust (\d\.\d+)", MANUAL)) == set(rust)


def test_every_command_option_and_public_name_is_in_the_manual() -> None:
    options = {option for it in COMMANDS.values() for parameter in it.params for option in parameter.opts[:1]}
    wanted = [f"marey {name}" for name in COMMANDS] + [it for it in options if it.startswith("--") and it != "--output"]
    assert [words for words in wanted if words not in MANUAL] == []
    names = [f"marey.{name}" for name in marey.__all__] + [f"trace.{it}" for it in vars(marey.Trace) if it[0] != "_"]
    assert [name for name in names if name not in (ROOT / "docs/python.md").read_text()] == []


def test_troubleshooting_has_every_kind_of_warning() -> None:
    [source] = ROOT.glob("trace-format/src/**/warning.rs")
    variants = re.findall(r"^    (\w+),$", source.read_text().split("pub enum WarningKind")[1].split("}")[0], re.M)
    kinds = {re.sub(r"(?<!^)(?=[A-Z])", "_", variant).lower() for variant in variants}
    assert set(re.findall(r'^\| ".*" \| `(\w+)` \|', TROUBLESHOOTING, re.M)) == kinds


def test_troubleshooting_quotes_what_marey_says() -> None:
    files = [
        file
        for crate in ("analyzers", "cupti-collector", "trace-format")
        for file in ROOT.glob(f"{crate}/**/src/**/*.rs")
    ]
    code = "".join(file.read_text() for file in [*files, *ROOT.glob("py-bindings/python/**/*.py")])
    # The name of a loss is printed with spaces, and a long message may go on in the next line.
    messages = re.sub(r"\\\n *", "", code).replace("_", " ")
    quotes = re.findall(r'^\| "(.*?)" \|', TROUBLESHOOTING, re.M)
    assert len(quotes) > 20
    assert [quote for quote in quotes if quote not in messages] == []


def test_the_help_lists_the_everyday_commands_first() -> None:
    sections = command("--help").stdout.split("\n\n")
    groups = {text.split(":")[0]: re.findall(r"^  ([a-z-]+)  ", text, re.M) for text in sections if ":\n" in text}
    del groups["Options"]
    assert next(iter(groups.items())) == ("Everyday", ["record", "analyze", "report"])
    assert sorted(name for names in groups.values() for name in names) == sorted(COMMANDS)
    assert command("--version").stdout == f"marey {marey.__version__}\n"


def test_help_fits_80_columns_and_a_pipe(capsys: pytest.CaptureFixture[str], monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("COLUMNS", "80")
    for words in [[], *([name] for name in COMMANDS)]:
        assert in_process(*words, "--help") == 0
        printed = capsys.readouterr().out
        assert re.findall(r"[\x1b{}]|<[a-z]|\.{4}|[a-z,]\.\.\.", printed) == [], words
        assert max(map(len, printed.splitlines())) <= 80, words


def test_each_reference_ends_its_commands_help(capsys: pytest.CaptureFixture[str]) -> None:
    files = sorted(Path(REFERENCE).iterdir())
    assert Path(REFERENCE, "analyze.txt") in files
    for file in files:
        in_process(file.stem, "--help")
        assert capsys.readouterr().out.endswith(file.read_text())
