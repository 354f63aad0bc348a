"""The public interface as plain data, so that a release's can be kept and compared."""

import dataclasses
import inspect

import typer

import oblivion
from oblivion.cli.main import app


def arguments(function):
    return {
        name: [x.kind.name, None if x.default is x.empty else repr(x.default)]
        for name, x in inspect.signature(function).parameters.items()
    }


def members(cls):
    """What a class of ours adds to those of Transformers and PyTorch, or changes in them."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("oblivion")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    return {x: arguments(getattr(cls, x)) if inspect.isroutine(getattr(cls, x)) else None for x in sorted(names)}


def describe():
    names = {name: getattr(oblivion, name) for name in oblivion.__all__}
    classes = {name: x for name, x in names.items() if isinstance(x, type)}
    return {
        "functions": {name: arguments(x) for name, x in names.items() if inspect.isfunction(x)},
        "classes": {name: members(x) for name, x in classes.items()},
        "fields": {
            name: [field.name for field in dataclasses.fields(x)]
            for name, x in classes.items()
            if dataclasses.is_dataclass(x)
        },
        "commands": {
            name: {" ".join(x.opts + x.secondary_opts): [x.required, repr(x.default)] for x in command.params}
            for name, command in typer.main.get_command(app).commands.items()
        },
    }
