# The data files.
