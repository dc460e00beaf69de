"""The public functions of each op family."""
