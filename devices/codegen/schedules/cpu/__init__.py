"""The schedules for CPUs: explicit vectors in long loops, over tiles that threads share out.

A fused kernel (`fused`) is one of three loop nests over blocks (`tiles`): `maps`, `along_rows` or
`across_rows`. In each, `runs` steps along one axis, `vectors` gives the values of a step, `caches`
fetches ahead and stores, and `staging` holds what is computed in one loop and used in another.
"""
