"""What every process knows of adapters: their sources, their prepared form, limits and the registry."""
