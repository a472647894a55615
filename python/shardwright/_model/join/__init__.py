"""`model.join()`: ranks with unequal numbers of batches."""
