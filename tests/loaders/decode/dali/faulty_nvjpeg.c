// A stand-in for nvJPEG that refuses to open the hardware decoder, and passes all else on to REAL_LIBRARY.
//
// nvImageCodec asks with nvjpegCreateEx whether a GPU has that decoder, and opens it with nvjpegCreateExV2. A GPU
// without one refuses both. A GPU whose driver has no room left (HAS_HARDWARE) may refuse only the second.

#include <dlfcn.h>

enum { HARDWARE_BACKEND = 3, ARCH_MISMATCH = 7 };
typedef int Create(int backend, void *device_allocator, void *pinned_allocator, unsigned flags, void *handle);

static Create *real(const char *name) { return (Create *)dlsym(dlopen(REAL_LIBRARY, RTLD_NOW), name); }

int nvjpegCreateEx(int backend, void *device_allocator, void *pinned_allocator, unsigned flags, void *handle) {
    if (backend == HARDWARE_BACKEND && !HAS_HARDWARE) return ARCH_MISMATCH;
    return real("nvjpegCreateEx")(backend, device_allocator, pinned_allocator, flags, handle);
}

int nvjpegCreateExV2(int backend, void *device_allocator, void *pinned_allocator, unsigned flags, void *handle) {
    if (backend == HARDWARE_BACKEND) return ARCH_MISMATCH;
    return real("nvjpegCreateExV2")(backend, device_allocator, pinned_allocator, flags, handle);
}
