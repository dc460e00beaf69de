"""Predicts the bytes and the time of verified schedules, for `python -m torch_ext simulate`."""
