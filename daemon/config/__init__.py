"""shardfeed.toml, the configuration file in the data root.

`schema.py` declares each key once, as a field of a pydantic model with its default and its range.
`load.py` reads the file into a `Config`, checks the rules that span several keys, and turns each failure
into an error that names the key and a remedy. A root with no such file gets all the defaults.

A `Config` never changes. A reload makes a new one, which the supervisor hands to the jobs.
"""
