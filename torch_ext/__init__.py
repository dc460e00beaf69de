"""Fast gcd and prefix scans for PyTorch that give the same bits every time."""
