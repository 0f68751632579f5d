"""What the commands of `lorahost` do."""
