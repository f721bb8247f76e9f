"""A hash of an arm's code and of all the values that it names, which is the same in every process.

Two lambdas of one loop share their text, so the text alone would not do. The walk is pickle's own.
"""

import contextlib
import dis
import hashlib
import importlib.util
import io
import os
import pickle
import sys
import types
from typing import Any

import torch

from stagebench import user_code
from stagebench.runner.saving.digests import file_digest, tensor_bytes
from stagebench.training.interface import nested_code

# A script that calls another program changes with these. Other files that it names may be its logs.
_SOURCES = (".py", ".sh", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".json")
_LONGEST_COMMAND = 10_000


def fingerprint(value: Any) -> str:
    walker = _Walker(shape := io.BytesIO())
    walker.dump(value)
    walker.atoms.update(shape.getvalue())
    return walker.atoms.hexdigest()


class _Walker(pickle.Pickler):
    def __init__(self, shape: io.BytesIO) -> None:
        super().__init__(shape, protocol=4)
        self.atoms = hashlib.sha256()

    def persistent_id(self, value: Any) -> Any:
        """Takes out what pickle would write in a way that depends on the process."""
        if isinstance(value, str | os.PathLike):
            self.atoms.update(ascii([str(value), *_named_by(str(value))]).encode())
        elif type(value) is bytes:
            self.atoms.update(hashlib.sha256(value).digest())
        elif type(value) in (set, frozenset):
            self.atoms.update(ascii(sorted(map(fingerprint, value))).encode())
        else:
            return None
        return 0

    def reducer_override(self, value: Any) -> Any:
        """As the state of a dict, since a state may lead back to its object."""
        if value is dict:
            return NotImplemented
        if isinstance(value, types.FunctionType):
            return dict, (), _function_parts(value)
        if isinstance(value, type):
            members = [item for item in vars(value).items() if item[0][:2] != "__" or callable(item[1])]
            is_own = any(_is_users(getattr(each, "__code__", None)) for _, each in members) or _is_local(
                value
            )
            return (
                dict,
                (),
                [value.__qualname__, *([value.__bases__, members] if is_own else [value.__module__])],
            )
        if isinstance(value, types.ModuleType):
            file = str(vars(value).get("__file__"))
            is_own = file.endswith(".py") and user_code.origin(file) == user_code.USER
            members = [item for item in vars(value).items() if item[0][:2] != "__"] if is_own else []
            return dict, (), [value.__name__, members]
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            return dict, (), [str(value.dtype), tuple(value.shape), tensor_bytes(value).tobytes()]
        if isinstance(value, staticmethod | classmethod | property):
            return dict, (), [value.fget if isinstance(value, property) else value.__func__]
        with contextlib.suppress(Exception):
            if not isinstance(recipe := value.__reduce_ex__(4), str):
                return dict, (), [*recipe[:3], *(list(items or ()) for items in recipe[3:5])]
        # A built-in function, one behind a cache, or something like a lock.
        return dict, (), [type(value), getattr(value, "__name__", None), getattr(value, "__wrapped__", None)]


def _named_by(text: str) -> list[str | None]:
    """The environment variable of that name, and the source files among its words."""
    if len(text) > _LONGEST_COMMAND or not text.isprintable():
        return []
    files = [word for word in (text, *text.split()) if word.endswith(_SOURCES) and os.path.isfile(word)]
    return [os.environ.get(text), *map(file_digest, files)]


def _function_parts(function: types.FunctionType) -> list[Any]:
    parts: list[Any] = []
    for cell in function.__closure__ or ():  # a package's decorator keeps the user's function there
        with contextlib.suppress(ValueError):  # not assigned yet
            parts.append(cell.cell_contents)
    if not _is_users(function.__code__):
        return [function.__globals__.get("__name__"), function.__code__.co_qualname, parts]
    for code in nested_code(function.__code__):
        constants = [each for each in code.co_consts if not isinstance(each, types.CodeType)]
        parts += [code.co_code, code.co_names, code.co_varnames, constants]
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and instruction.argval != "__name__":
                parts.append(function.__globals__.get(instruction.argval))
            elif instruction.opname == "IMPORT_NAME" and instruction.argval:
                with contextlib.suppress(ValueError):  # a running script has no spec
                    spec = importlib.util.find_spec(instruction.argval.partition(".")[0])
                    parts.append(spec and spec.origin)
    return [*parts, function.__defaults__, function.__kwdefaults__]


def _is_users(code: Any) -> bool:
    return isinstance(code, types.CodeType) and user_code.origin(code.co_filename) == user_code.USER


def _is_local(cls: type) -> bool:
    """Whether no installed module has the class, as with one that holds nothing but settings."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", "<nowhere>")
    return cls.__module__.partition(".")[0] not in sys.stdlib_module_names and (
        user_code.origin(str(file)) == user_code.USER
    )
