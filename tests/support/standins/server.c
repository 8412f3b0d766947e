/* A stand-in for nvidia-cuda-mps-server, which cannot start without a GPU. The daemon lists it as INITIALIZING. */
#include <signal.h>
#include <unistd.h>

int main(void) {
    /* A background job inherits these as ignored, and `quit -t` could then not end it. */
    signal(SIGINT, SIG_DFL);
    signal(SIGQUIT, SIG_DFL);
    return pause();
}
