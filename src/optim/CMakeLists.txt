lockstep_library(optim PLAIN *_kernel.cpp TORCH *.cpp DEPENDS config)
# A fused multiply-add would round a vector loop differently from its scalar tail.
target_compile_options(lockstep_optim_plain PRIVATE -ffp-contract=off)
