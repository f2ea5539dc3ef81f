"""What was written against the release keeps working, and what it stored opens whole.

"Old" is the released commit, and "new" is this checkout. Wherever it can, a test takes what is
right from the old one. Being a package, this folder stops its shared daemons when its tests end.
"""
