"""Ingestion of files from DICOM C-STORE, a watched directory and uploads into the case store."""
