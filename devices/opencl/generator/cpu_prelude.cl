#ifdef X86
#define SCALAR PRAGMA(clang loop vectorize(disable) interleave(disable) unroll(disable))
#define FETCH(address) __builtin_prefetch((const void *)(address))
#else
#define SCALAR
#define FETCH(address)
#endif
// For a loop whose body is under a condition. Before 13, Clang would load for every lane anyway.
#if defined(X86) && __clang_major__ >= 13
#define MASKED(lanes) VECTORIZE(lanes, 1)
#else
#define MASKED(lanes) SCALAR
#endif
