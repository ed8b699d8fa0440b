#pragma once

namespace lockstep {

/// Has the process keep freed memory for its next tensors, and ask for huge pages under them. A
/// step frees and allocates the same activations again, and the kernel would otherwise fault in and
/// zero each of their pages every time. Unless `of_any_size`, tensors of over 32 MiB still go back,
/// which lowers the peak where sizes do not repeat. Call it before other threads allocate tensors.
void keep_cpu_pages(bool of_any_size);
/// Gives the kept memory back, and has the process free and allocate in the usual way again.
void release_cpu_pages();

}  // namespace lockstep
