"""The watcher: it finds out which input files exist, and when they have stopped changing.

Each job describes its files with a `WatchSpec`. The watcher process scans them, and sends the supervisor
a **listing**: the name and stamp of each file, and what could not be examined. Scans are the only source
of truth. They run on a timer, and file events only bring the next one forward, since NFS, links and a
full event queue all lose events.

A file that is being written must not be built from. So a file that has come, changed or gone is marked
as unsettled in the listing. It has **settled** once it has been still for `watch.settle_seconds`.

A scan also notes each **gate**: a file's mode, or that of a folder above it, that keeps some users from
an input. The job's outputs are then closed to those same users.

    listing        what a job asks for and what it is told
    scan           making a listing
    gates          finding the gates, and who may pass them all
    settle_timer   deciding when a file has settled, with no I/O
    events         file events, on Linux and macOS
    watcher        the process, with a thread for each `WatchSpec`
"""
