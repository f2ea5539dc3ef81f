"""The library that trainers import.

A `Client` opens a `Stream`. The stream holds its own `Position`, and the daemon remembers nothing
about it but the run's pins. To read a segment, the stream has a `Subscriber` open it at the daemon,
and gets a **feed** of its steps. The feed is either the socket or the **shortcut**, by which a trainer
on the daemon's host reads the files itself. After any failure the stream subscribes again from its
position, which is also how it resumes from a checkpoint.

`transport` carries the requests, with retries and failover. `mlx`, `torch`, `transformers` and
`lightning` fit a stream to those frameworks. `c` is the C reader of the encoder file.
"""
