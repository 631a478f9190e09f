"""Several served tables as one."""
