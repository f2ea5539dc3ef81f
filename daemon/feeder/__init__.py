"""Feeders: the processes that hold the trainers' connections and send them batches.

All feeders accept from the same listening sockets, so the kernel spreads the connections among them. A
feeder stores nothing that a trainer cannot send again. If one dies, its trainers reconnect and go on.

One connection is a **peer**. A trainer opens each segment of its stream with two requests. `resolve`
finds or makes the pin that names the segment's snapshot. `subscribe` starts a **subscription**, which
sends batches for as long as the trainer grants **credit**, a limit on how many may be sent.

Only the feeder's loop touches the socket. Whatever may block runs in a **lane**: a queue with a pool of
threads, for one sort of work. A peer has one piece of work under way at a time, and a subscription is
served in **turns** of a few batches, so no trainer can crowd out the others.

    loop              the process: it receives messages, and hands out work
    router, peer      the socket; and what is remembered about one connection
    lane              the threads
    requests          answering each type of request, through `resolve`, `subscription` and `queries`
    segments          what each kind of stream does to choose and start a segment
    host, cache       what `segments` may ask of the daemon; and doing that once for all ranks
    control           the messages to and from the supervisor, which `supervisor_link` carries
"""
