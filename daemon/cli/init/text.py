"""What `init` chooses for a root with text: `[shards]` from the tokenizer, and `[val]` from the files."""

import glob
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path

from shardfeed.daemon.cli.init.document import Choice
from shardfeed.daemon.cli.init.shards import MOST_DOCUMENTS, NARROW_IDS
from shardfeed.daemon.cli.init.val import (
    MOST_SOURCES,
    WANTED_SHARE,
    group_by_choices,
    meant_for_validation,
    reserved_choices,
)
from shardfeed.daemon.jobs.records.names import PLAIN_TEXT, type_of
from shardfeed.daemon.jobs.records.reader import read_records
from shardfeed.daemon.jobs.shards.val_sources import select_sources
from shardfeed.daemon.jobs.text.documents import text_columns
from shardfeed.daemon.jobs.text.names import shard_of, text_of
from shardfeed.daemon.jobs.tokenizer.loader import LoadedTokenizer
from shardfeed.daemon.problems import InputError
from shardfeed.protocol.text import listed

_BY_FOLDER = r"^([^/]+)/"
_BY_FOLDER_OR_ENDING = r"^[^/]+(?=/)|[^.]+(?=\.bin$)"
_LARGEST_SAMPLED_BYTES, _USUAL_DOCUMENT_BYTES = 64 << 20, 2048
_LARGEST_SHARE_OF_A_SOURCE = 0.25


def tokenizer_choices(tokenizer: LoadedTokenizer) -> Iterator[Choice]:
    size = max(tokenizer.backend.get_vocab().values()) + 1
    dtype = "uint16" if size <= NARROW_IDS else "uint32"
    yield Choice("shards.dtype", dtype, f"The tokenizer has {size:,} ids.")
    if (eos := tokenizer.pipeline.eos) is None:
        evidence = (
            "The tokenizer has no eos token. Set this to the id that should end each document."
        )
        yield Choice("shards.separator", None, evidence, is_sure=False)
    else:
        evidence = f"The tokenizer's eos token is {tokenizer.backend.id_to_token(eos)}."
        yield Choice("shards.separator", eos, evidence)


def text_val_choices(folder: Path, texts: Mapping[str, int], shards: list[str]) -> Iterator[Choice]:
    """Choose `[val]`. `texts` has each text file's size, and `shards` are those of other programs."""
    sizes = {shard_of(name): size for name, size in sorted(texts.items())}
    names = sorted([*sizes, *shards])
    reserved = meant_for_validation(names)
    grouping = next(_group_by_choices(list(texts), names), None)
    yield from filter(None, [grouping])
    yield from reserved_choices(reserved, names)
    trained = sizes.keys() - reserved
    sources = dict(select_sources(trained, ["*"], [], grouping and str(grouping.value)).sources)
    documents = {
        source: _count_documents(folder, {str(text_of(name)): sizes[name] for name in own})
        for source, own in sources.items()
    }
    if lone := [sources[source][0] for source, count in documents.items() if count == 1]:
        evidence = (
            f"Each of these is its source's only document, so it is trained on: {listed(lone)}."
        )
        yield Choice("val.exclude", list(map(glob.escape, lone)), evidence)
    if others := {source: count for source, count in documents.items() if count > 1}:
        yield _head_size_choice(
            others, {one: sum(map(sizes.__getitem__, sources[one])) for one in others}
        )


def _group_by_choices(texts: list[str], shards: list[str]) -> Iterator[Choice]:
    if not texts:
        evidence = (
            "There is no text yet. Each folder of text that lands will be a source, and loose files "
            "will be grouped by their endings."
        )
        yield Choice("val.group_by", _BY_FOLDER_OR_ENDING, evidence)
        return
    loose = [name for name in texts if "/" not in name]
    if len(loose) > MOST_SOURCES or any(map(_is_one_document, loose)):
        pattern, how = _BY_FOLDER_OR_ENDING, "By their folders, or else their endings"
    elif len(loose) < len(texts):
        pattern, how = _BY_FOLDER, "By their folders"
    else:
        yield from group_by_choices(shards)
        return
    sources = [source for source, _ in select_sources(shards, ["*"], [], pattern).sources]
    yield Choice("val.group_by", pattern, f"{how}, the files are these sources: {listed(sources)}.")


def _head_size_choice(documents: Mapping[str, int], sizes: Mapping[str, int]) -> Choice:
    """Hold out about the wanted share of the text, and no great part of any one source."""
    share_of_one = sum([sizes[source] / documents[source] for source in sizes]) / sum(
        sizes.values()
    )
    most = min(MOST_DOCUMENTS, int(_LARGEST_SHARE_OF_A_SOURCE * min(documents.values())))
    count = max(1, min(most, round(WANTED_SHARE / share_of_one)))
    evidence = f"That holds about {count * share_of_one:.2%} of the text out of training."
    return Choice("val.docs_per_source", count, evidence)


def _count_documents(folder: Path, sizes: Mapping[str, int]) -> int:
    """Estimate a source's documents. Its smallest file of records shows how long they are."""
    of_records = {name: size for name, size in sizes.items() if size and not _is_one_document(name)}
    plain = sum(map(_is_one_document, sizes))
    if not of_records:
        return plain
    smallest, document_bytes = min(of_records, key=sizes.__getitem__), float(_USUAL_DOCUMENT_BYTES)
    if sizes[smallest] <= _LARGEST_SAMPLED_BYTES:
        read: list[int] = []
        pieces = read_records(folder / smallest, text_columns(None), read.append)
        with suppress(InputError, OSError), closing(pieces):  # tokenizing will report the fault
            if (first := next(pieces, None)) and first.records and sum(read):
                document_bytes = sum(read) / len(first.records)
    return plain + max(len(of_records), round(sum(of_records.values()) / document_bytes))


def _is_one_document(name: str) -> bool:
    file_type = type_of(name)
    return file_type is not None and file_type.kind == PLAIN_TEXT
