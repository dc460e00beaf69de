"""The public functions of each op family, with their vmap rules."""
