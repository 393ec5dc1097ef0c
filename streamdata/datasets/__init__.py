"""`Dataset`: shards, a selection of their samples, shares of a mix, and where the named sources are.

A `Source` is shards end to end, or a selection from them. A `Blend` is sources with their shares of an
epoch. `Dataset` is the face that a blend shows to users. None of them knows of order or ranks.
"""
