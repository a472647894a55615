"""From a user's file to arrays: `reading`, then `guessing` the `columns`, then `examples`.

Nothing here imports PyTorch, so a mistake in a file is reported at once.
"""
