"""Jobs, from submission to settlement: record, fuse, plan, place, dispatch, settle."""
