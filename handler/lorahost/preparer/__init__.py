"""The preparer process: turns an adapter as a trainer saved it into a prepared adapter.

A tenant's files are parsed here, where neither a crash nor a busy loop can reach the server.
`lorahost check` runs the same code in its own process.
"""
