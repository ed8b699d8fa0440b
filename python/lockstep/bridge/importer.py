"""Imports the user's own modules from text that it keeps, so that a run records what it ran."""

import ast
import contextlib
import importlib.abc
import importlib.util
import linecache
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

_NOT_OWN = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])


def is_own_file(path: Path) -> bool:
    """Whether this is the user's source, and not part of Python, lockstep or a package."""
    installed = {"site-packages", "dist-packages"}.intersection(path.parts)
    return path.suffix == ".py" and not installed and not any(map(path.is_relative_to, _NOT_OWN))


@dataclass(frozen=True)
class Source:
    file: Path
    """Where the user keeps it."""
    text: bytes
    copy: Path | None = None
    """The run's copy, if the text is from there."""

    @property
    def is_package(self) -> bool:
        return self.file.name == "__init__.py"


class _Loader(importlib.abc.InspectLoader):
    def __init__(self, source: Source) -> None:
        self._source = source

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(self._source.text)

    def exec_module(self, module: ModuleType) -> None:
        shown = str(self._source.copy or self._source.file)
        code = compile(self._source.text, shown, "exec", dont_inherit=True)
        # A traceback then shows these lines, whatever has become of the file.
        lines = self.get_source("").splitlines(keepends=True)
        linecache.cache[shown] = (len(self._source.text), None, lines, shown)
        exec(code, module.__dict__)


class Importer(importlib.abc.MetaPathFinder):
    """Puts `folders` first on the search path until `close`, which forgets what it imported."""

    def __init__(self, folders: Sequence[Path], named: Sequence[str]) -> None:
        """`named` lists the modules that the run is known to use."""
        self._named = named
        self.folders = list(folders)
        self.sources: dict[str, Source] = {}
        """The modules in use, by name."""
        self.copies: dict[str, Source] = {}
        """A run's copies, which stand in place of the files."""
        self._imported: list[str] = []
        self._before = sys.modules.copy()
        sys.meta_path.insert(0, self)
        sys.path[:0] = map(str, self.folders)
        importlib.invalidate_caches()

    def close(self) -> None:
        sys.meta_path.remove(self)
        for folder in self.folders:
            with contextlib.suppress(ValueError):
                sys.path.remove(str(folder))
        for name in self._imported:
            parts = name.split(".")
            # A package that has no file of its own would keep the module as an attribute.
            for end in range(len(parts), 0, -1):
                if (outer := ".".join(parts[:end])) in self._before:
                    if end < len(parts):
                        vars(self._before[outer]).pop(parts[end], None)
                    break
                sys.modules.pop(outer, None)
        for source in self.sources.values():
            linecache.cache.pop(str(source.copy or source.file), None)

    def locate(self, name: str) -> Path | None:
        """Returns the module's file below the folders, if it has one."""
        for folder in self.folders:
            path = folder.joinpath(*name.split("."))
            for file in (path / "__init__.py", Path(f"{path}.py")):
                if file.is_file() and is_own_file(file):
                    return file
        return None

    def read(self, name: str, file: Path | None = None) -> Source | None:
        """Returns a module's text, which from now on stays as it is."""
        if name not in self.sources:
            if name in self.copies:
                self.sources[name] = self.copies[name]
            elif (file := file or self.locate(name)) is not None and file.is_file():
                self.sources[name] = Source(file, file.read_bytes())
        return self.sources.get(name)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        parent = fullname.rpartition(".")[0]
        has_copy = any(f"{name}.".startswith(f"{fullname}.") for name in self.copies)
        below_ours = any(
            Path(entry).is_relative_to(folder) and is_own_file(Path(entry, "a.py"))
            for entry in path or ()
            for folder in self.folders
        )
        if fullname in sys.builtin_module_names or (parent and not (has_copy or below_ours)):
            return None
        if (source := self.read(fullname)) is not None:
            spec = importlib.util.spec_from_file_location(
                fullname,
                source.file,
                loader=_Loader(source),
                submodule_search_locations=[str(source.file.parent)] if source.is_package else None,
            )
        elif has_copy and not any(
            other.find_spec(fullname, path) for other in sys.meta_path if other is not self
        ):
            # The package had no file of its own, and its folder is gone.
            spec = ModuleSpec(fullname, None, is_package=True)
        else:
            return None
        self._imported.append(fullname)
        return spec

    def import_file(self, file: Path) -> ModuleType | None:
        """Imports it under its own name if that is free, so that its neighbours can too."""
        name = file.stem
        there = getattr(sys.modules.get(name), "__file__", None) or self.locate(name)
        taken = there is not None and Path(there).resolve() != file.resolve()
        if taken or "." in name or name in sys.stdlib_module_names:
            number = self.folders.index(file.parent) if file.parent in self.folders else 0
            name = f"{name.replace('.', '_')}_{number}_"
        return importlib.import_module(name) if self.read(name, file) else None

    def gather(self) -> None:
        """Adds to `sources` the user's modules that are loaded, and those that may yet be.

        Beyond the folders, it follows imports into packages such as editable installs.
        """
        loaded: dict[str, dict[str, Path]] = {}
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if not isinstance(file, str) or "site-packages" in file or name == "__mp_main__":
                continue
            if not is_own_file(path := Path(file).absolute()):
                continue
            if name == "__main__":
                self.read(path.stem, path)
            elif any(map(path.is_relative_to, self.folders)):
                self.read(name, path)
            else:
                loaded.setdefault(name.partition(".")[0], {})[name] = path
        wanted = list(self._named)
        scanned: set[str] = set()
        while wanted or self.sources.keys() - scanned:
            for imported in wanted:
                for name, path in loaded.pop(imported.partition(".")[0], {}).items():
                    self.read(name, path)
                if imported not in sys.modules:
                    self.read(imported)
            names = self.sources.keys() - scanned
            wanted = [found for name in names for found in _imports(name, self.sources[name])]
            scanned |= names


def _imports(name: str, source: Source) -> Iterator[str]:
    """Yields every name that the import statements may mean, those in functions too."""
    try:
        tree = ast.parse(source.text)
    except (SyntaxError, ValueError):
        return  # Importing it says so, if anything ever does.
    package = name.split(".")[: None if source.is_package else -1]
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        start: list[str] = []
        if isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            start += node.module.split(".") if node.module else []
        for alias in node.names:
            parts = start + alias.name.split(".")
            yield from (".".join(parts[: end + 1]) for end in range(len(parts)))
