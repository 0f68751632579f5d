"""From an adapter's name to its version: registered names, and names loaded on demand."""
