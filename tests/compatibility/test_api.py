"""A program that uses the released names and arguments runs as it did."""

from importlib.util import find_spec

import pytest

from tests.compatibility.running import ask

pytestmark = pytest.mark.slow

MLX = pytest.mark.skipif(
    not (find_spec("mlx") and find_spec("mlx.data")), reason="mlx-data is not installed"
)
TORCH = pytest.mark.skipif(not find_spec("torch"), reason="torch is not installed")


def broken_calls(old, new):
    """How a call that fits the `old` parameters could fail, or mean something else, with `new`."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in now:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = now.pop(name)
        if kind == "POSITIONAL_OR_KEYWORD" and (new_place, new_kind) != (place, kind):
            yield f"{name} has moved"
        if default not in (None, new_default):
            yield f"{name} has another default"
    for name, (_, kind, default) in now.items():
        if default is None and not kind.startswith("VAR_"):
            yield f"{name} is new, and required"


@pytest.mark.parametrize(
    "module",
    ["shardfeed", "shardfeed.clients.mlx", pytest.param("shardfeed.clients.torch", marks=TORCH)],
)
def test_every_name_takes_what_it_took(sides, module):
    old = ask(sides["old"], "names", module=module)
    new = ask(sides["new"], "names", module=module, names=[name for name in old if "." not in name])
    assert old
    assert old.keys() - new.keys() == set()
    for name, was in old.items():
        now = new[name]
        assert not list(broken_calls(was.get("parameters", []), now.get("parameters", []))), name
        assert set(was.get("bases", [])) <= set(now.get("bases", [])), name
        assert (now.get("fields"), now.get("value")) == (was.get("fields"), was.get("value")), name


@pytest.fixture(scope="module")
def released(sides, daemons):
    return ask(sides["old"], "user", root=daemons["old"].root)


@pytest.mark.parametrize(("client", "daemon"), [("old", "new"), ("new", "old"), ("new", "new")])
def test_a_program_gets_what_it_got(sides, daemons, released, client, daemon):
    assert all(released["errors"].values())
    assert ask(sides[client], "user", root=daemons[daemon].root) == released


@pytest.mark.parametrize(
    "adapter", [pytest.param("mlx", marks=MLX), pytest.param("torch", marks=TORCH)]
)
def test_an_adapter_gives_what_it_gave_and_takes_its_old_state(sides, daemons, adapter):
    old = ask(sides["old"], "adapters", adapter=adapter, root=daemons["old"].root)
    request = {"adapter": adapter, "root": daemons["new"].root, "state": old["state"]}
    assert all(old["batches"])
    assert ask(sides["new"], "adapters", **request)["batches"] == old["batches"]
