"""The Lab view, whose tools reproduce a failure and narrow it down. `workbench` holds what its tabs share."""
