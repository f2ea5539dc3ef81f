"""The job that compiles calibration sets into snapshots.

A **set** is three files (`names`): lines of token ids, and the teacher's embeddings of those lines as
queries and as documents. When they change, a builder first takes a digest of each (`contents`). From those,
the job decides whether the three belong together, or a new version is still landing (`landing`). If they
do, a builder compiles them into one file (`compiler`):

1. `token_file` parses the lines, and `padding` finds any padding in them.
2. `lines` strips each line down to its **text**, which has no padding and no bos.
3. `embeddings` reads the two archives, and scales their rows to unit length.

A row that a trainer gets is a prefix, the text, eos, and then pad. Those ids are the set's **framing**
(`framing`). Their defaults are those of the **original loader**, the script that calibration streams
replace, and apply only to a set that has that loader's bos and eos.

What streams and `status` are told of a set follows from its `SetState` (`set_state`).

A set can also be a folder of tables, which `parts` builds one at a time.
"""
