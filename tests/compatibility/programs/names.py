"""Describes a module's public names."""

import importlib
import inspect

from tests.compatibility.programs import run

_PROTOCOLS = "__enter__", "__exit__", "__iter__", "__next__"


def parameters(function):
    return [
        [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(function).parameters.values()
    ]


def describe(name, value):
    if inspect.isfunction(value):
        yield name, {"parameters": parameters(value)}
    elif inspect.isclass(value):
        bases = [base.__name__ for base in value.__mro__[1:]]
        yield name, {"bases": bases, "fields": getattr(value, "_fields", None)}
        # Streams come from a client: nobody else can call their constructor.
        special = _PROTOCOLS if name == "Stream" else (*_PROTOCOLS, "__init__")
        for member in dir(value):
            if member in special or not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(value, member))
    else:
        yield name, {"value": value} if isinstance(value, str) else {}


def main(module, names=None):
    """With no `names`, those that the module exports or defines."""
    loaded = importlib.import_module(module)
    defined = [
        name
        for name, value in vars(loaded).items()
        if getattr(value, "__module__", None) == module and not name.startswith("_")
    ]
    exported = getattr(loaded, "__all__", None)
    described = {}
    for name in names or exported or defined:
        if hasattr(loaded, name) and (exported is None or name in exported):
            described |= describe(name, getattr(loaded, name))
    return described


if __name__ == "__main__":
    run(main)
