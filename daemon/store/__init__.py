"""The state folder, where the daemon keeps all that must outlast it.

    folder      the folder's format version, and who may read it
    lock        the lock that gives the folder one owner
    objects     the **store**: immutable files that are named by their digests
    inventory   the supervisor's record of which objects are sound, and when each was last used
    catalog     what was built from which files, in SQLite; `format_1` reads the first release's rows
    pins        the snapshot that each segment of each run reads
    outputs     the files that the daemon keeps current outside the store, such as val.bin

Builders write an object under a temporary name and then rename it, so a reader never sees part of one.
Only the supervisor opens the catalog and the pins. The current objects and the catalog can be built
again from the inputs, so damage to them costs time. Pins cannot, so each is synced to disk before any
trainer is told of it.
"""
