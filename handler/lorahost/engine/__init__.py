"""The only code that imports vLLM. `runtime` and `plan` do not, and are used before it is imported."""
