"""What all jobs have in common: rebuilding what has changed, retrying, and running builders.

A **job** keeps something in step with its input files. Each thing that it builds is a **target**, and
the target's **fingerprint** stands for the files and settings that it is built from. When the watcher
reports a change, the `Scheduler` has the job's `JobRunner` call `reconcile`. That compares
fingerprints, and yields a **task** for each target that is out of date. The runner sends the task to
the job's **builder**, a process of its own, and passes the outcome back.

    job        what a job declares, and when it is due
    builds     what a job calls to build its targets
    product    what clients may ask of the things that a job keeps in service
    outputs    a job that also keeps files outside the store
    writers    the inputs that a program still has open
    target     the rules for rebuilding and retrying, with no I/O

This package imports no job. The jobs are in `daemon/jobs`.
"""
