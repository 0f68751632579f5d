"""The template renderer processes, which run tenants' chat templates under limits."""
