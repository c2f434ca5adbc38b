"""The kernels: Python functions that emit the code of one op each."""
