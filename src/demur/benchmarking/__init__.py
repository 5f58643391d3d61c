"""Benchmarks of training recipes and OOD detectors, specified by TOML protocol files."""
