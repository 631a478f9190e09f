"""The mapped table: its schema, its bytes, its files and its kernels."""
