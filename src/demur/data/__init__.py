"""Input data: directories, tables, arrays and PyTorch datasets; classes, patients, cleaning and splits."""
