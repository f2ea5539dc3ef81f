"""What users' programs rely on: names, signatures, commands, keys, `status --json` and metrics.

Each function describes one part as a flat dict, from a thing's name to a line of text about it.
"""

import importlib
import inspect
import json
from contextlib import ExitStack
from itertools import count

from pydantic import ValidationError
from typer.main import get_command

from shardfeed.daemon.cli.main import app
from shardfeed.daemon.config.schema import Sections
from tests.stored.results import open_stream
from tests.stored.roots import PLAIN, add_every_input, configure, in_run, jobs_with
from tests.support import tokenizers
from tests.support.daemon import serving, shardfeed, until
from tests.support.metrics import metrics, with_metrics

MODULES = {
    "shardfeed": None,
    "shardfeed.clients.mlx": None,
    "shardfeed.clients.torch": "torch",
    "shardfeed.clients.transformers": "accelerate",
    "shardfeed.clients.lightning": "lightning",
}
"""The public modules, each with the optional package that it needs."""
_SPECIAL_METHODS = "__init__", "__enter__", "__exit__", "__iter__", "__next__", "__len__"
_SAMPLE_VALUES = False, True, 0, 3, 2.5, "text", ["text"], [3]


def names(module_name):
    """The names that a module exports or, if it has no `__all__`, those that it defines."""
    module = importlib.import_module(module_name)
    public = getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module_name and not name.startswith("_")
    ]
    return dict(line for name in public for line in _describe(name, getattr(module, name)))


def _is_ours(kind):
    return kind.__module__.startswith("shardfeed")


def _describe(name, value):
    if inspect.isfunction(value):
        signature = inspect.signature(value)
        bare = [one.replace(annotation=one.empty) for one in signature.parameters.values()]
        yield name, str(inspect.Signature(bare))
    elif inspect.isclass(value):
        bases = ", ".join(base.__name__ for base in value.__bases__)
        yield name, " ".join([f"class({bases})", *getattr(value, "_fields", ())])
        for member in {key for kind in filter(_is_ours, value.__mro__) for key in vars(kind)}:
            is_public = member in _SPECIAL_METHODS or not member.startswith("_")
            # Streams come from a client, and nobody else can call their constructor.
            if is_public and (name, member) != ("Stream", "__init__"):
                yield from _describe(f"{name}.{member}", getattr(value, member))
    else:
        yield name, repr(value) if isinstance(value, str) and name != "__version__" else "attribute"


def commands():
    """Each command's arguments in their order, and each flag with its default."""
    group, described = get_command(app), {}
    for name, command in {"shardfeed": group, **group.commands}.items():
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        described[name] = " ".join(
            one.name if one.required else f"[{one.name}={one.default}]" for one in arguments
        )
        for option in (one for one in command.params if one not in arguments):
            for flag in (*option.opts, *option.secondary_opts):
                described[f"{name} {flag}"] = f"default {option.default}"
    return described


def configuration():
    """Each key's default, and which of a few values of each type the key takes."""
    described = {}
    for section, defaults in Sections().model_dump().items():
        for key, default in defaults.items():
            taken = [value for value in _SAMPLE_VALUES if _takes(section, key, value)]
            shown = "by the cores" if key == "feeders" else json.dumps(default)
            described[f"{section}.{key}"] = f"default {shown}, takes {json.dumps(taken)}"
    return described


def _takes(section, key, value):
    try:
        Sections.model_validate({section: {key: value}})
    except ValidationError:
        return False
    return True


def monitoring(root):
    """The types in `status --json`, and the metrics with their labels, from a busy daemon."""
    add_every_input(with_metrics(configure(root)))
    (root / "tokenizer/tokenizer.json").unlink()  # it lands later, so that its build can be watched
    with serving(root) as daemon, ExitStack() as stack:
        for stream in PLAIN.values():
            next(stack.enter_context(open_stream(daemon.client, **in_run(stream, "job"))))
        until(
            lambda: sum(bool(one["step"]) for one in daemon.status()["subscribers"]) == len(PLAIN)
        )
        progress = _progress_of_a_build(daemon)
        root.land("tokenized/short.bin", b"odd")
        until(lambda: "val" in jobs_with("error", daemon))
        daemon.settle()
        status = json.loads(shardfeed("status", root, "--json").stdout)
        status["jobs"]["bpe"]["progress"] = progress
        status["problems"] = [one for one in status["problems"] if "short.bin" in one["message"]]
        # The metrics are refreshed once a second.
        until(lambda: metrics(root).get(("gauge", "shardfeed_problems", ("level", "error"))))
        samples = metrics(root)
    return {
        "status": dict(_types("status", status)),
        "metrics": {
            name: " ".join([kind, *(label for label, _ in labels)])
            for kind, name, *labels in samples
        },
    }


def _progress_of_a_build(daemon):
    """Land a tokenizer, and return the progress of its build. If that is missed, land another."""
    numbers = count()

    def caught():
        job = daemon.status()["jobs"]["bpe"]
        if job["state"] != "building":
            tokenizers.save(daemon.root, tokenizers.byte_level(f"text {next(numbers)}"))
            until(lambda: daemon.status()["jobs"]["bpe"] != job)
        return job.get("progress")

    return until(caught, what="a build's progress")


def _types(path, value):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _types(f"{path}.{key}", item)
    elif isinstance(value, list) and value:
        for item in value:
            yield from _types(f"{path}[]", item)
    else:
        yield path, "number" if type(value) in (int, float) else type(value).__name__
