"""Out-of-distribution (OOD) detectors. Every score is higher for OOD than for in-distribution (ID) images."""
