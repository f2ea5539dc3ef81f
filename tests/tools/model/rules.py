"""What a token stream's settings ask for, as the manual says it and without the product's code."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase


@dataclass(frozen=True)
class Rule:
    seq_len: int
    stages: list = field(default_factory=list)
    """Pairs of a count of tokens and a dict of weights. A stream with no mix has none."""
    exhausted: str | None = None
    pack: bool = False

    @classmethod
    def of(cls, settings):
        seq_len, pack = settings["seq_len"], settings.get("pack", False)
        if not (mix := settings.get("mix")):
            return cls(seq_len, pack=pack)
        stages = [(0, mix)] if isinstance(mix, dict) else mix
        return cls(seq_len, stages, settings.get("exhausted", "repeat"), pack)

    @property
    def may_repeat(self):
        return self.exhausted == "repeat"

    @property
    def keys(self):
        return list(dict.fromkeys(key for _, weights in self.stages for key in weights)) or ["*"]

    def source_of(self, name):
        """The key that a shard belongs to, or None."""
        return next((key for key in self._keys_as_tried() if fnmatchcase(name, key)), None)

    def source_of_copies(self, names):
        """Equal shards belong to the first key that reads any of them."""
        keys = {self.source_of(name) for name in names if self.reads(name)}
        return next((key for key in self._keys_as_tried() if key in keys), None)

    def reads(self, name):
        key = self.source_of(name)
        return not self.stages or any(weights.get(key) for _, weights in self.stages)

    def weights_at(self, rows):
        """The weights of the stage that follows so many rows."""
        return [weights for tokens, weights in self.stages if tokens <= rows * self.seq_len][-1]

    def with_weight_moved(self, key, to):
        """The stages, with that key's weight given to another key, or to none."""
        stages = []
        for tokens, before in self.stages:
            weights = {name: weight for name, weight in before.items() if name != key}
            if key in before:
                weights |= {to: weights.get(to, 0) + before[key]} if to else {key: 0}
            stages.append((tokens, weights))
        return stages

    def without(self, key):
        """The stages, with a first key of weight 0 that takes these shards from the others."""
        return [(at, {key: 0, **weights}) for at, weights in self.stages or [(0, {"*": 1})]]

    def _keys_as_tried(self):
        return sorted(self.keys, key=lambda key: key == "*")
