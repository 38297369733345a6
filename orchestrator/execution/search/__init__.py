"""Trials side by side: `agenda` decides, Ray Tune runs, and `ledger` records."""
