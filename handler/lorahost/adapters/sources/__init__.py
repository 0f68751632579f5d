"""Where users' adapters are, and copying their files from there. Imports no torch."""
