"""What the adapters take in place of a stream: a function that opens one, once the ranks are known."""

import inspect
from collections.abc import Callable, Mapping

from shardfeed.clients.stream import Stream
from shardfeed.clients.torch import Loader
from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.streams.world import World

StreamFactory = Callable[..., Stream]
EvaluationStreams = StreamFactory | Mapping[str, StreamFactory]
_TRAINING = 'functools.partial(client.tokens, 1024, 8, epochs=None, run="r1")'
_VALIDATION = 'functools.partial(client.validation, 1024, 8, run="r1")'


class LoaderFactory:
    """Makes loaders from a user's function, and checks the streams that it opens.

    `argument` is the name under which the user passed the function, for error messages.
    """

    def __init__(self, function: StreamFactory, argument: str, *, trains: bool) -> None:
        self._function, self._argument, self._trains = function, argument, trains
        self._evaluations: dict[World, Loader] = {}
        try:
            inspect.signature(function).bind_partial(rank=0, world_size=1)
        except (TypeError, ValueError):
            raise self._usage_error(
                "takes a function that opens a stream when it is called with rank= and "
                f"world_size=, not {function!r:.80}"
            ) from None

    def loader(self, world: World, wrap: Callable[[Stream], Loader] = Loader) -> Loader:
        """Return a loader for this rank, made by `wrap`.

        A training gets a new loader each time. An evaluation's loader is kept, so that every evaluation
        reads the same data.
        """
        if self._trains:
            return wrap(self._open(world))
        if world not in self._evaluations:
            self._evaluations[world] = loader = wrap(self._open(world))
            loader.starts_again = True
        return self._evaluations[world]

    def _open(self, world: World) -> Stream:
        stream = self._function(rank=world.rank, world_size=world.size)
        if not isinstance(stream, Stream):
            raise self._usage_error(f"gave {stream!r:.80}, which is not a stream")
        if stream.options.world != world:
            raise self._usage_error(
                f"was called for rank {world.rank} of {world.size}, and gave {stream!r}"
            )
        if self._trains and stream.settings.is_validation:
            raise self._usage_error("gave a validation stream, which must not be trained on")
        if not self._trains and stream.options.epochs is None:
            raise self._usage_error(
                "gave a stream with epochs=None, so an evaluation would never end"
            )
        return stream

    def _usage_error(self, what: str) -> UsageError:
        line = f"{self._argument}={_TRAINING if self._trains else _VALIDATION}"
        return UsageError(f"{self._argument} {what}. Write: {line}")


def checked_names(streams: Mapping[str, StreamFactory], argument: str) -> dict[str, StreamFactory]:
    """Check and return a dict of evaluation streams, whose keys become part of their metrics' names."""
    if not streams or not all(isinstance(name, str) and name for name in streams):
        raise UsageError(
            f"{argument} is a dict with the keys {list(streams)!r:.80}, and needs one name or more. "
            f'Write: {argument}={{"web": {_VALIDATION}}}'
        )
    return dict(streams)
