"""The Diagnostics view, and the dialog that makes a bug report."""
