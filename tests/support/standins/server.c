/* A stand-in for nvidia-cuda-mps-server, which cannot start without a GPU. The daemon lists it as INITIALIZING. */
#include <unistd.h>

int main(void) { return pause(); }
