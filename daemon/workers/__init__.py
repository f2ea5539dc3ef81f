"""Starting worker processes, talking to them, and noticing when they die or hang.

A **worker** is a child process of the supervisor: the watcher, a builder or a feeder. Its `Role` names
the module whose `run(link, progress)` it calls. The supervisor never holds a process directly. It holds
a **slot**, which keeps one worker of a role running: when that worker exits, falls silent or stops making
progress, the slot ends it and starts another, after a back-off.

    slot        the rules for starting and replacing one worker, with no I/O
    pool        waiting on all the slots at once, for the supervisor's loop
    process     a child process, as the supervisor sees it
    child       the entry point of that process
    link        the pickled messages between the two
    heartbeat   the reports by which a worker shows that it is alive
"""
