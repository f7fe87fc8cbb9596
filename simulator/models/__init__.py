"""Click models. This file imports nothing, so that the optimizers can be listed without NumPy."""
