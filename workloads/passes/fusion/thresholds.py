"""The size limits of a fused kernel."""

#: Beyond these a kernel builds slowly, or has more arguments than OpenCL promises room for.
MAX_VALUES = 200
MAX_BUFFERS = 24
MAX_PARAMETERS = 48

#: The longest row that is still in cache when a later pass comes back to it.
MAX_ROW_LENGTH = 32768
#: The same for rows that are strided in memory, of which hundreds are processed together.
MAX_COLUMN_LENGTH = 64
