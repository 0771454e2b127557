"""Worker processes, for plain functions that hold the GIL.

The `device` has a thread for each job that runs. That thread packs the `call`, takes an idle
`worker` (`dispatch`), and waits while the process answers (`serving`). Large arrays travel in
`segments` of shared memory, and all else in `messages`, by `pickling`.
"""
