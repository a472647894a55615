"""From a user's files to arrays: `reading` fills a `sheet` of text, `guessing` decides about its
`columns`, and `dataset` encodes them as `examples`. Sheet and examples are both kept on disk.

Nothing here imports PyTorch, so a mistake in a file is reported at once.
"""
