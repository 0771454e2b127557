"""The intermediate representations: dataflow graphs of primitives, and programs of steps."""
