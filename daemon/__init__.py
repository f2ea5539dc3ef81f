"""The daemon. It watches a data root, builds what lands there, and feeds batches to trainers.

The daemon is several processes, so that a crash or a hung disk in one part does not stop the others:

    files --> watcher --> supervisor --> builders --> store --> feeders --> trainers

The **watcher** lists the input files, and reports when they have changed. The **supervisor** then
has each job bring its results up to date. A job does that by sending tasks to a **builder**, which
reads the inputs and writes immutable objects to the store. **Feeders** hold the trainers' connections.
They ask the supervisor which snapshot a stream reads, and then read its batches from the store and
the shards. The supervisor starts all the other processes, and replaces any that dies or hangs.

Each part imports only the parts on the lines below its own:

    cli                          the `shardfeed` command
    supervisor                   the main process and its loop
    jobs, feeder                 what is built; and how it is served
    build, corpus                what all jobs share; and what jobs and feeders both know of shards
    store, watching, config      the state folder; the watcher; shardfeed.toml
    workers, file_io             child processes; reading inputs and writing large files
    problems, npy, clock         messages for users; .npy headers; clocks and back-off
"""
