"""The interpreter's server, which runs inside a sandbox as the package `ramet_interpreter`.

It imports nothing of Ramet's. Each context is a kernel: a process that takes requests on a socket, writes its output
to stdout and stderr, and answers in lines of JSON: `ready` once, and for each request `number_of_executions`, any
`result` and `error` as the SDK reads them, and `done`.
"""

PORT = 49999
