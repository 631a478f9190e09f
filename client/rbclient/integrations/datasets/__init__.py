"""The formats behind `files.import_rows` and `export_rows`. Nothing here is public."""
