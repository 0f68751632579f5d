"""Who the callers are: tenants, their keys, and the file that lists them."""
