"""The outer step in slices, for runs whose trainers are their own verifiers.

A trainer cuts its contribution into `parts`, which its `delivery` tells the holders to fetch. A `holder` steps its
slices (`stepping`) and tells the voters its pieces. A voter's `assembly` makes the patch of them, and an `auditor`
checks them all. The rules are in `protocol.slice_book`, and the arithmetic in `loco.slices` and `loco.pieces`.
"""
