#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define UNROLL _Pragma("unroll")
#if defined(HOST_FEATURES) && defined(__clang__) && defined(__x86_64__)
#define X86
#define PRAGMA(text) _Pragma(#text)
#define INLINE static inline __attribute__((always_inline, target(HOST_FEATURES)))
// Inlined into a driver's own code, a function would lose its features.
#define OUTLINED static __attribute__((noinline, target(HOST_FEATURES), min_vector_width(512)))
#define NATIVE(clang, standard) clang
#define VECTORIZE(lanes, copies) PRAGMA(clang loop vectorize(assume_safety) \
    vectorize_width(lanes) interleave_count(copies))
#else
#define INLINE static inline
#define OUTLINED static
#define NATIVE(clang, standard) standard
#define VECTORIZE(lanes, copies)
#endif
