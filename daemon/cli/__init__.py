"""The command line. It is the only part of the daemon that may import the clients.

`main` declares every command with its options, and turns failures into messages and exit codes. A
command with more to do has a module of its own, which `main` imports only when that command runs.

    init/                              `shardfeed init`
    inspection/                        `shardfeed inspect`
    status_view                        `shardfeed status`
    detached                           `shardfeed serve`, when a client has started it
    build, tokenize, show              the commands of those names
    demo, keygen, c_source             likewise
    decoders                           ids as text, for `show` and `inspect`
    terminal                           plain lines, the log and the progress bars
    screen                             wrapped and coloured lines, and tables

File names and documents come from users, and may hold control characters. So show them only through
`terminal` or `screen`, which escape them.
"""
