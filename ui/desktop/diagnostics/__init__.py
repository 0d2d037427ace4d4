"""The Diagnostics view and the report."""
