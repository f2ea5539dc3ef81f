"""The job that builds calibration sets in parts: each folder `sets/NAME` is a set.

A **part** is a table of texts and vectors, or a matrix with the texts of the same stem. Each part
is compiled alone, into a file of its own. A version of the set is then a small **manifest**, which lists
the parts' files. So a part that lands costs about its own size, however large the set is.

    names         which files make up which part
    job           keeps each set's manifest up to date; it runs in the supervisor
    part_builds   decides which parts to build, and keeps the results
    compiler      builds one part; `vectors` and `rows` read its two halves
    manifest      which of the built parts make up the set, and how its rows are framed
    view          what streams and `status` are told of a set

The calibration job answers the streams' questions about all sets, and passes on those about these.
"""
