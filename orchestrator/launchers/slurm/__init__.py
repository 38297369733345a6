"""Runs jobs through Slurm: the client on a login node, and the batch process of each job."""
