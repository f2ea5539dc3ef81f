"""Whether a status document still says all that the release's said. It may say more."""

# Of these, only the type must stay: they differ from run to run, or are words for people.
VARYING = {
    *("pid", "started", "built", "builds", "failures", "served", "store"),
    *("samples_per_second", "waiting", "progress", "place", "cause", "remedy", "message"),
}


def lost(old, new, varying=VARYING):
    """What `new` lacks of `old`, at any depth, with each root's path left out."""
    if "workers" in old:  # builders come and go
        old = old | {"workers": [one for one in old["workers"] if one["role"] != "builder"]}
    return list(_lost(_rootless(old, old["root"]), _rootless(new, new["root"]), varying, ()))


def lost_in_upgrade(before, after):
    """The same for one root, which keeps its times of building, though not its trainers."""
    return lost(before | {"subscribers": []}, after, VARYING - {"built"})


def _lost(old, new, varying, path):
    place = ".".join(path)
    if type(old) is not type(new):
        yield f"{place} was {old!r}, and is {new!r}"
    elif isinstance(old, dict):
        for key, value in old.items():
            if key in new:
                yield from _lost(value, new[key], varying, (*path, key))
            else:
                yield f"{'.'.join((*path, key))} is missing"
    elif isinstance(old, list):
        for row in old:
            tries = [list(_lost(row, other, varying, path)) for other in new]
            yield from min(tries, key=len, default=[f"{place} lacks {row!r}"])
    elif old != new and varying.isdisjoint(path):
        yield f"{place} was {old!r}, and is {new!r}"


def _rootless(value, root):
    if isinstance(value, dict):
        return {key: _rootless(item, root) for key, item in value.items()}
    if isinstance(value, list):
        return [_rootless(item, root) for item in value]
    return value.replace(root, "ROOT") if isinstance(value, str) else value
