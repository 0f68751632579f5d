"""The handler behind every protocol: from an adapter's name to a version, and on to the engine."""
