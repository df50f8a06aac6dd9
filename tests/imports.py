"""Which modules of a Rust crate or of the Python package import which.

In a crate, `#[cfg(test)]` code is left out. In Python every import counts, wherever it stands.

A module is a tuple of names from the package's root, which is `()`.
"""

import ast
import re
from pathlib import Path

import tree_sitter
import tree_sitter_rust

_RUST = tree_sitter.Parser(tree_sitter.Language(tree_sitter_rust.language()))
_NOT_CODE = {"line_comment", "block_comment", "string_literal", "raw_string_literal"}


def module_files(root: Path, suffix: str):
    """Each module under `root`, with its file."""
    files = {}
    for file in sorted(root.rglob(f"*{suffix}")):
        names = file.relative_to(root).with_suffix("").parts
        files[names[:-1] if names[-1] in ("mod", "lib", "__init__") else names] = file
    return files


def rust_imports(source: Path):
    """The pairs of a module and one that it imports."""
    files = module_files(source, ".rs")
    pairs = set()
    unread = [()]
    while unread:
        module = unread.pop()
        paths, children = [], []
        _read_rust(_RUST.parse(files[module].read_bytes()).root_node, paths, children)
        unread += [(*module, child) for child in children]
        for path in paths:
            if (absolute := _from_root(path, module, children)) is not None:
                pairs.add((module, _module_holding(absolute, files)))
    return {(importer, imported) for importer, imported in pairs if importer != imported}


def _read_rust(node, paths, children):
    is_test = False
    for child in node.named_children:
        if child.type == "attribute_item":
            is_test = is_test or child.text == b"#[cfg(test)]"
        elif child.type in _NOT_CODE:
            continue
        elif is_test:
            is_test = False
        elif child.type == "mod_item" and child.child_by_field_name("body") is None:
            children.append(child.child_by_field_name("name").text.decode())
        elif child.type == "use_declaration":
            paths += _used_paths(child.child_by_field_name("argument"))
        elif child.type in ("scoped_identifier", "scoped_type_identifier"):
            paths.append(_names(child))
        elif child.type == "token_tree":  # a macro's arguments, which are not parsed
            paths += [path.split("::") for path in re.findall(r"\b(?:crate|super)(?:::\w+)+", child.text.decode())]
        elif child.type != "visibility_modifier":
            _read_rust(child, paths, children)


def _used_paths(node):
    if node.type == "use_list":
        return [path for item in node.named_children for path in _used_paths(item)]
    if node.type == "scoped_use_list":
        prefix = _names(node.child_by_field_name("path"))
        return [prefix + rest for rest in _used_paths(node.child_by_field_name("list"))]
    return [_names(node)]


def _names(node):
    return re.findall(r"\w+", node.text.decode().partition(" as ")[0])


def _from_root(path, module, children):
    """None for a path into another crate."""
    first, *rest = path
    if first == "crate":
        return tuple(rest)
    if first == "super":
        return _from_root(rest if rest[:1] == ["super"] else ["self", *rest], module[:-1], [])
    if first == "self":
        return (*module, *rest)
    return (*module, *path) if first in children else None


def python_imports(package: Path):
    """The pairs of a module and one that it imports."""
    files = module_files(package, ".py")
    pairs = set()
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                dotted = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file} has a relative import"
                dotted = [f"{node.module}.{alias.name}" for alias in node.names]
            else:
                continue
            for first, *rest in (name.split(".") for name in dotted):
                if first == package.name and rest[:1] != ["_native"]:
                    pairs.add((module, _module_holding(tuple(rest), files)))
    return {(importer, imported) for importer, imported in pairs if importer != imported}


def _module_holding(path, files):
    while path not in files:
        path = path[:-1]
    return path


def between_siblings(pairs):
    """Each import as one between two entries of the innermost folder that holds both its ends.

    An entry is a file or a whole folder. A folder's own `mod.rs` or `__init__.py` is the entry with the folder's name.
    """
    lifted = {}
    for importer, imported in sorted(pairs):
        shared = 0
        while importer[shared : shared + 1] == imported[shared : shared + 1]:
            shared += 1
        folder = importer[:shared]
        lifted.setdefault(folder, {}).setdefault(importer[: shared + 1], set()).add(imported[: shared + 1])
    return lifted
