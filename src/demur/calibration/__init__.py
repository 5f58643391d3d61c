"""Conformal calibration: held-out scores, their corrections, screening and recalibration."""
