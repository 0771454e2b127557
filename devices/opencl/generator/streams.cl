// Large outputs bypass the cache, which saves reading each line before overwriting it. Only whole
// lines can, so a stream gathers consecutive runs in a small buffer and sends them on in lines.
#ifdef X86
typedef uint16 __attribute__((may_alias)) Line;
typedef struct {
  // The address that the buffer's first byte stands for, and the range of bytes that it holds.
  size_t base, start, end;
  Line lines[2 * 2048 / 64];
} Stream;

// Writes the bytes of one line from `start` up to `end`.
INLINE void send_part(uchar *to, const uchar *from, uchar start, uchar end) {
  MASKED(64) for (int at = 0; at < 64; at++) if (at >= start & at < end) to[at] = from[at];
}

// Sends what is held. An unfinished last line stays, at the buffer's front, unless `all`.
OUTLINED void send(Stream *stream, bool all) {
  const uchar *from = (const uchar *)stream->lines;
  uchar *to = (uchar *)stream->base;
  const size_t end = stream->end;
  size_t at = 0;
  if (stream->start) send_part(to, from, stream->start, LESSER(end, 64)), at = 64;
  for (; at + 64 <= end; at += 64)
    __builtin_nontemporal_store(stream->lines[at / 64], (Line *)(to + at));
  if (all) {
    if (at < end) send_part(to + at, from + at, 0, end - at);
  } else {
    stream->lines[0] = stream->lines[at / 64];
    stream->base += at, stream->start = 0, stream->end = end - at;
  }
}

// Where to write the `count` bytes, at most 2048, that belong at `place`.
INLINE global void *reserve(Stream *stream, global void *place, size_t count, bool bypass) {
  if (!bypass) return place;
  const size_t address = (size_t)place;
  if (address != stream->base + stream->end) {
    send(stream, true);
    stream->base = address / 64 * 64, stream->start = stream->end = address % 64;
  } else if (stream->end >= 512) {
    send(stream, false);
  }
  stream->end += count;
  return (global void *)((size_t)stream->lines + stream->end - count);
}

#define OPEN(stream) Stream stream; stream.base = stream.start = stream.end = 0
#define CLOSE(stream, bypass) if (bypass) send(&stream, true), __builtin_ia32_sfence()
#else
#define reserve(stream, place, count, bypass) (place)
#define OPEN(stream)
#define CLOSE(stream, bypass)
#endif
