"""Utilities that are independent of images and guards: output files, the console and `torchrun`."""
