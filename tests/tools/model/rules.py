"""What a token stream's settings ask for, as the manual says it and without the product's code."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase


@dataclass(frozen=True)
class Rule:
    seq_len: int
    stages: list = field(default_factory=list)
    """Pairs of a count of tokens and a dict of weights. A stream with no mix has none."""
    exhausted: str | None = None

    @classmethod
    def of(cls, settings):
        if not (mix := settings.get("mix")):
            return cls(settings["seq_len"])
        stages = [(0, mix)] if isinstance(mix, dict) else mix
        return cls(settings["seq_len"], stages, settings.get("exhausted", "repeat"))

    @property
    def may_repeat(self):
        return self.exhausted == "repeat"

    @property
    def keys(self):
        return list(dict.fromkeys(key for _, weights in self.stages for key in weights)) or ["*"]

    def source_of(self, name):
        """The key that a shard belongs to, or None."""
        keys = sorted(self.keys, key=lambda key: key == "*")
        return next((key for key in keys if fnmatchcase(name, key)), None)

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
