"""The builder's survey of a root's one shard, with no daemon."""

from dataclasses import replace

from shardfeed.daemon.config.schema import Shards
from shardfeed.daemon.jobs.shards.folder import sort_files, watch_spec
from shardfeed.daemon.jobs.shards.other_inputs import OtherInputs
from shardfeed.daemon.jobs.shards.survey import SurveyRequest, SurveySettings, survey_shards
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.watching.scan import scan
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.streams.validation.format import tokens_in
from tests.support import shards
from tests.support.root import SEP


def survey(root, files=None, **changes):
    """The survey, and the bytes that it gives val.bin."""
    shards.put(root, files or {})
    folder, store = root / "tokenized", Store(root.path)
    found = sort_files(scan(watch_spec(folder, Shards(), OtherInputs())).files, Shards()).shards
    settings = replace(SurveySettings("uint16", SEP, False, False, 5), **changes)
    orders = [SurveyRequest(name, look, settings) for name, look in found.items()]
    ((result, failure),) = survey_shards(Progress(), folder, store, orders)
    if failure:
        raise failure
    return result, result.head and tokens_in(store.read(result.head.piece))
