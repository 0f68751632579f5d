"""The grammar processes, which compile callers' grammars and compute their token masks under limits."""
