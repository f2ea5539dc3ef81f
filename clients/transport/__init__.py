"""How a client's requests reach a daemon, with retries and failover.

An **endpoint** is one way to a daemon: a data root, a socket's path, or a TCP address. A client may
have several, whose daemons are **replicas** of each other. Only the first endpoint makes pins. A
**route** is the list of endpoints, with the keys and the timeout.

Each stream, and the client itself, sends its requests through a `Channel`. The channel holds one
`Connection` to one endpoint, and throws it away at any failure. Every request can safely be repeated,
so the channel then asks `Failover` where to try next, until the timeout has passed. A thread that
waits never blocks for longer than a **slice**, a fraction of a second. Between slices it looks at the
clock, and at whether another thread has called `close`.

    endpoints    parsing a client's target into a route
    channel      requests, answers and retries
    connection   one ZeroMQ socket, and whether bytes are moving on it
    byte_counts  the kernel's counts of those bytes
    failover     which endpoint to ask, and when to give up, with no I/O
    clock        which time counts against the timeout, with no I/O
    guard        closing a channel that another thread is using
    autostart    starting a daemon on a root that has none
"""
