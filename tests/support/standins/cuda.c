/* A stand-in for libcuda.so.1. It only has to resolve and load: no test runs a kernel. */

enum { NO_DEVICE = 100 };

int cuInit(unsigned flags) { (void)flags; return NO_DEVICE; }
