"""Code that runs in `lorahost shard`: loads one rank of a model at a time, with no workers."""
