"""The shards job, which turns a folder of token shards into val.bin and the corpus.

The job has three stages, and each works from the results of those before it:

1. `survey_stage` has a builder examine each shard that is new or has changed.
2. `val` has a builder join the shards' heads into val.bin. It reads no shard.
3. `corpus` stores the list of shards that token streams may read, each with its hold-out.

Between the last two, a job of its own indexes each shard (`index`). val.bin does not wait for that.

These terms are used throughout the package:

- A **survey** is what was learned from opening one shard: where its tokens lie, their digest, its
  head, and any warnings. The catalog keeps each shard's last good survey, so an unchanged shard is
  never opened again.
- A **head** is a shard's first `val.docs_per_source` documents, which go to validation.
- A **piece** is a run of documents in the store, already in val.bin's encoding. The survey stores each
  head as a piece, and val.bin is one piece for each source, end to end.
- A **source** is one part of val.bin: a shard, or all the shards that `val.group_by` puts together.
- A **series** is a set of shards whose names differ only in their numbers, such as `web_0.bin` and
  `web_1.bin`. Writers cut a series by size, so only its first shard surely begins with a document.
- A **companion** is a file that describes the shard beside it, such as Megatron's `.idx`, or a mask.

The modules, in the order in which a shard meets them:

    job           runs the three stages
    folder        which files are shards, and why the others are passed over
    val_sources   which shards `[val]` takes, and as which sources
    survey_stage  stage 1: decides which shards to survey, and keeps the results
    survey_task   the survey of one shard, which runs in a builder
    formats/      one module for each file format; its opening says how to add one
    contents/     what a shard's bytes show: documents, separator, token width, loss mask
    history       what a new survey takes over from earlier ones
    prefixes      digests by which a shard is recognised after it has grown and been renamed
    val/          stage 2: val.bin and val.json
    index/        the job that reads each shard through
    corpus        stage 3: the list of shards for token streams
    facts         what feeders are told about the shards besides that list
    repeats       reports a problem that many shards share only once
"""
