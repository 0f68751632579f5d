"""The only code that imports vLLM. Each folder holds the code of one kind of process.

`frontend` runs in the server, `worker` in vLLM's workers, `sharding` in `lorahost shard`, and
`template_renderer` in processes of its own. The files beside them are shared by several.
"""
