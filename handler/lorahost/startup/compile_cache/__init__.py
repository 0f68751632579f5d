"""option.compile_cache: what one replica compiled, kept in a folder or in S3 for the next."""
