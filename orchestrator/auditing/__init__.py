"""Finds wrong labels and near duplicates in a dataset, from features of its images."""
