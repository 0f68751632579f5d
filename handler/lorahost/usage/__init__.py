"""The usage log: one line for each request, stored in a folder or S3 prefix, and summed for a bill."""
