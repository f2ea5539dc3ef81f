"""The supervisor: the daemon's main process. It owns the catalog, the pins and the listening sockets.

The supervisor is a single loop. Each pass acts on signals, lets the jobs start what is due, answers the
feeders' calls that were held back, and then waits for a message from any worker. Since one loop makes
every pin and every change to the catalog, neither needs a lock.

The loop must never block, so it touches only the state folder. The watcher and the builders read users'
files, and the few checks of the root that the supervisor needs run in background threads. With the
root on a hung volume, the daemon therefore still answers, and says what is wrong.

    loop            `serve`, and the loop itself
    workers         the watcher and the feeders; each job's builder belongs to `build/runner.py`
    listeners       the sockets that the feeders accept connections from
    service         the methods that feeders call
    calls           running those calls, and holding back the answers that must wait
    configuration   reading the configuration, and reloading it
    root_check      noticing that the root, the state folder or the socket has gone
    status          `shardfeed status` and the events; `metrics` has the same for Prometheus
    runs            the training runs, as their trainers report them
    wakeups         signals, and calls in background threads
    systemd         what systemd is told
    lifetime        ending when idle, for a daemon that a client started
"""
