"""From an adapter as a trainer saved it to one prepared file, and where those files are kept."""
