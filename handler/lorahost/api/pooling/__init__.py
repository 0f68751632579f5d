"""The requests of a server that embeds or classifies, in the formats of vLLM, TEI and DJL."""
