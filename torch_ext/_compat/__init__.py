"""Every use of torch's private Python names, and every workaround for a fault of torch's.

A file has one subject. Its docstring says why the public API does not do, and ends with a line such
as "Needed for: torch 2.11 to 2.12". A test in tests/compat/ runs torch without the workaround, and
fails once a release in that range no longer needs it. For a private name, the test fails once the
name is gone.

This file imports nothing, so that a subject loads only with the feature that uses it. To ask which
torch is running, use `version.TORCH`.
"""
