"""The backend's Python side, which runs when a group is created and never during a collective."""
