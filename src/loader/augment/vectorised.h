#pragma once

// This compiles a function for AVX2 as well, and chooses at run time. Fused multiply-add is left
// out, since it would round otherwise than the plain version does.
#if defined(__x86_64__)
#define LOCKSTEP_VECTORISED [[gnu::target_clones("avx2", "default")]]
#else
#define LOCKSTEP_VECTORISED
#endif
